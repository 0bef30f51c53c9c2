/* Staging that the two ends of a link swap: whoever has read a buffer keeps it, and writes its own next chunk there.
 *
 * A core writes lines that it has just read about twice as fast as lines that another core read last. A swapped buffer
 * also needs no acknowledgement. A sender that holds none goes on through its port's staging, so a receiver that never
 * answers holds nobody up.
 *
 * A buffer is an extent of the port that made it. The other end holds that port's area, which keeps it from reuse. */
#ifndef BCOL_SHM_SWAPPING_H
#define BCOL_SHM_SWAPPING_H

#include "bcol/shm/ring.h"

/* Up to here it is faster to write where the reader expects a message, since the reader polls that place too. */
enum { SHM_SWAPPED_ABOVE = 512 };

/* Gives the link a buffer if its peer sends such messages too, and the limits allow another. */
void bcol_shm_add_swap_buffer(struct shm_link *link);

/* For a port that is freed: lets other teams make as many buffers as the link made. */
void bcol_shm_forget_swap_buffers(struct shm_link *link);

/* Takes the buffer that was read last, or gives NULL if the link holds none. */
static inline const struct shm_swap_buffer *shm_take_swap_buffer(struct shm_link *link)
{
    struct shm_swapping *swapping = &link->swapping;
    if (swapping->held == 0)
        bcol_shm_add_swap_buffer(link);
    return swapping->held > 0 ? &swapping->buffers[--swapping->held] : NULL;
}

/* NULL for a channel to a group. */
static inline struct shm_link *shm_link_of(const struct shm_port *port, const struct shm_sender *sender)
{
    return sender->channel.slot < port->count ? port->members[sender->channel.slot].link : NULL;
}

void bcol_shm_keep_swap_buffer(struct shm_link *link, unsigned kind);

/* Takes a line whose payload has been read, and keeps its buffer if that is swapped. */
BCOL_INLINE void shm_take_and_keep(struct shm_link *link, struct shm_receiver *receiver)
{
    unsigned kind = shm_kind_of(atomic_load_explicit(&receiver->next->flag, memory_order_relaxed));
    if (LMI_UNLIKELY(kind > SHM_INLINE_BYTES) && receiver == &link->in &&
        shm_read_once(&receiver->next->staged.message_len) > SHM_SWAPPED_ABOVE)
        bcol_shm_keep_swap_buffer(link, kind);
    shm_take(link, receiver);
}

#endif
