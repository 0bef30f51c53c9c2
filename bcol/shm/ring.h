/* Lines into and out of a channel. In the steady state that takes no lock, system call or atomic read-modify-write.
 * tests/model checks this protocol. */
#ifndef BCOL_SHM_RING_H
#define BCOL_SHM_RING_H

#include "bcol/copy.h"
#include "bcol/shm/state.h"

void bcol_shm_sender_init(struct shm_sender *sender, struct shm_channel channel, struct shm_reader *readers, int count);
void bcol_shm_receiver_init(struct shm_receiver *receiver, struct shm_channel channel, int index);

/* Reads the acks of a channel that exists. */
void bcol_shm_read_acks(struct shm_sender *sender);
/* For a channel that looks full: makes it if need be. LMNGR_PENDING if it is full. */
lmngr_status bcol_shm_make_room(struct shm_port *port, struct shm_sender *sender);
/* Looks for a channel in the peer's directory. LMNGR_PENDING if it is not there yet. */
lmngr_status bcol_shm_find_channel(struct shm_link *link, struct shm_receiver *receiver);
__attribute__((cold)) lmngr_status bcol_shm_bad_line(const struct shm_link *link);

/* No fence orders this load after the store that it announces, so it may miss a peer that is just falling asleep: see
 * liveness.c. */
BCOL_INLINE void shm_notify(_Atomic uint32_t *asleep)
{
    if (LMI_UNLIKELY(atomic_load_explicit(asleep, memory_order_relaxed)))
        bcol_shm_wake(asleep);
}

/* ---- The owner ---- */

/* Whether all readers have finished with lines up to `count`. Acks are read only if what we know falls short. */
BCOL_INLINE bool shm_is_taken(struct shm_sender *sender, uint64_t count)
{
    if (LMI_UNLIKELY(sender->acknowledged < count))
        bcol_shm_read_acks(sender);
    return sender->acknowledged >= count;
}

/* For when all readers have been heard from in this task, in which we send at most one line. They have finished the
 * tasks before it, so in an exchange no ack is ever read. */
BCOL_INLINE void shm_infer_acks(struct shm_sender *sender)
{
    if (sender->acknowledged < sender->sent)
        sender->acknowledged = sender->sent - 1;
}

BCOL_INLINE bool shm_knows_of_room(const struct shm_sender *sender)
{
    return sender->sent - sender->acknowledged <= sender->ring_mask;
}

BCOL_INLINE lmngr_status shm_room(struct shm_port *port, struct shm_sender *sender)
{
    return LMI_LIKELY(shm_knows_of_room(sender)) ? LMNGR_OK : bcol_shm_make_room(port, sender);
}

/* For messages that come in bursts: asks for the line after the next, unless a reader may still need it. */
BCOL_INLINE void shm_prefetch_burst(const struct shm_sender *sender)
{
    if (sender->sent + 1 - sender->acknowledged <= sender->ring_mask)
        bcol_prefetch_to_write(&sender->ring[(sender->sent + 2) & sender->ring_mask]);
}

BCOL_INLINE uint64_t shm_next_flag(const struct shm_sender *sender, size_t kind, uint32_t signature)
{
    return (uint64_t)signature << 32 | kind << 16 | (uint16_t)(sender->sent + 1);
}

BCOL_INLINE void shm_publish(struct shm_sender *sender, struct shm_line *line, uint64_t flag)
{
    /* Publishes the line and what it refers to; pairs with shm_arrival(). */
    atomic_store_explicit(&line->flag, flag, memory_order_release);
    sender->next = &sender->ring[(++sender->sent + 1) & sender->ring_mask];
    shm_notify(sender->first_asleep);
    for (int i = 1; i < sender->reader_count; i++)
        shm_notify(sender->readers[i].asleep);
}

/* A line's stores come back to back, so that its polling reader cannot take it away between them. */
BCOL_INLINE void shm_post_inline(struct shm_sender *sender, const char *data, size_t len, uint32_t signature)
{
    struct shm_line *line = sender->next;
    uint64_t flag = shm_next_flag(sender, len, signature);
    bcol_copy_short(line->payload, data, len);
    shm_publish(sender, line, flag);
}

BCOL_INLINE void shm_post_chunk(struct shm_sender *sender, enum shm_kind kind, uint64_t offset, size_t len,
                                size_t message_len, uint32_t signature)
{
    struct shm_line *line = sender->next;
    uint64_t flag = shm_next_flag(sender, kind, signature);
    line->staged.message_len = message_len;
    line->staged.offset = offset;
    line->staged.len = len;
    shm_publish(sender, line, flag);
}

/* ---- A reader ---- */

BCOL_INLINE unsigned shm_kind_of(uint64_t flag)
{
    return (uint16_t)(flag >> 16);
}

BCOL_INLINE uint32_t shm_signature_of(uint64_t flag)
{
    return (uint32_t)(flag >> 32);
}

/* The flag of the next line, or 0 if it has not come. */
BCOL_INLINE uint64_t shm_arrival(const struct shm_receiver *receiver)
{
    /* Pairs with shm_publish(). */
    uint64_t flag = atomic_load_explicit(&receiver->next->flag, memory_order_acquire);
    return (uint16_t)flag == (uint16_t)(receiver->taken + 1) ? flag : 0;
}

/* One look for the next line, and for the channel if that has not been found. */
BCOL_INLINE lmngr_status shm_poll(struct shm_link *link, struct shm_receiver *receiver, uint64_t *flag)
{
    if (LMI_UNLIKELY(!receiver->ack))
        BCOL_TRY(bcol_shm_find_channel(link, receiver));
    return (*flag = shm_arrival(receiver)) ? LMNGR_OK : LMNGR_PENDING;
}

/* Read once, so that what is checked is what is used. */
BCOL_INLINE uint64_t shm_read_once(const uint64_t *field)
{
    return *(const volatile uint64_t *)field;
}

BCOL_INLINE size_t shm_message_len(const struct shm_receiver *receiver, unsigned kind)
{
    return kind <= SHM_INLINE_BYTES ? kind : shm_read_once(&receiver->next->staged.message_len);
}

/* The bytes of a line that has arrived, or NULL if it is a rendezvous or points outside what the peer shares. */
BCOL_INLINE const char *shm_payload(struct shm_link *link, const struct shm_receiver *receiver, unsigned kind,
                                    size_t *len)
{
    const struct shm_line *line = receiver->next;
    if (kind <= SHM_INLINE_BYTES) {
        *len = kind;
        return kind > 0 ? line->payload : NULL;
    }
    uint64_t offset = shm_read_once(&line->staged.offset);
    *len = shm_read_once(&line->staged.len);
    if (LMI_LIKELY(kind == SHM_IN_SEGMENT)) {
        const char *bytes = *len > 0 ? shm_segment_at(&link->port->endpoint->segment, offset, *len) : NULL;
        link->peer_spare = (const char *)((uintptr_t)bytes - offset % SHM_SPARE_BYTES);
        link->peer_spare_used = offset % SHM_SPARE_BYTES + lmi_align_up(*len, LMI_CACHE_LINE);
        return bytes;
    }
    if (kind == SHM_SWAPPED) {
        SHM_NOTE_ORDER(acquire, link->port->endpoint);
        return *len > 0 ? shm_segment_at(&link->port->endpoint->segment, offset, *len) : NULL;
    }
    const char *blocks = atomic_load_explicit(&link->peer->blocks, memory_order_acquire);
    uint64_t region_len = link->peer->blocks_key.len;
    return kind == SHM_IN_BLOCK && blocks && *len > 0 && offset <= region_len && *len <= region_len - offset
               ? blocks + offset
               : NULL;
}

BCOL_INLINE void shm_take(const struct shm_link *link, struct shm_receiver *receiver)
{
    uint64_t taken = ++receiver->taken;
    receiver->next = &receiver->ring[(taken + 1) & receiver->ring_mask];
    /* For a writer that runs ahead. If it does not, that line is still in our cache from the last lap. */
    __builtin_prefetch(&receiver->ring[(taken + 4) & receiver->ring_mask]);
    /* Pairs with bcol_shm_read_acks(): our reads come before the owner overwrites. */
    atomic_store_explicit(&receiver->ack->taken, (uint32_t)taken, memory_order_release);
    shm_notify(link->reader.asleep);
}

#endif
