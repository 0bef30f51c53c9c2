/* The steps of whole operations, for all that is not one line which is already there. */
#include "bcol/shm/group.h"

enum {
    PREFETCH_ARRIVING_UP_TO = 512,
    /* Between these, a sender that asks for lines early loses them to its polling reader before it has filled them. */
    PREFETCH_SENT_UP_TO = 256,
    PREFETCH_SENT_FROM = 2048
};

/* Takes the lines of the next message, if it is as long as the last, from their reader's cache while there is time. */
static void prefetch_for_sending(const struct shm_port *port, size_t len)
{
    const char *next =
        port->pieces[0] + shm_spare_offset(port->spare.current * BCOL_SHORT_BYTES + port->spare.used, len);
    for (size_t i = 0; i < len; i += LMI_CACHE_LINE)
        bcol_prefetch_to_write(next + i);
}

BCOL_INLINE lmngr_status post_short(struct shm_port *port, struct shm_sender *sender, const char *data, size_t len,
                                    uint32_t signature)
{
    BCOL_TRY(shm_room(port, sender));
    if (len <= SHM_INLINE_BYTES) {
        shm_post_inline(sender, data, len, signature);
        return LMNGR_OK;
    }
    struct shm_link *link = len > SHM_SWAPPED_ABOVE ? shm_link_of(port, sender) : NULL;
    const struct shm_swap_buffer *buffer = link ? shm_take_swap_buffer(link) : NULL;
    if (buffer) {
        bcol_prefetch_to_write(sender->next);
        bcol_shm_write_staging(&sender->short_writing, shm_may_stream(port), buffer->at, data, len);
        shm_post_chunk(sender, SHM_SWAPPED, buffer->offset, len, len, signature);
        return LMNGR_OK;
    }
    struct shm_room room;
    lmngr_status status = shm_staging_room(port, &port->spare, len, &room);
    BCOL_TRY(status == LMNGR_PENDING ? bcol_shm_reserve(port, sender, &room) : status);
    /* The flag's line then comes while the payload is written, and not after it. */
    if (len <= PREFETCH_SENT_UP_TO)
        bcol_prefetch_to_write(sender->next);
    if (len < SHM_SHORTEST_TIMED)
        bcol_copy_short(room.at, data, len);
    else
        bcol_shm_write_staging(&sender->short_writing, shm_may_stream(port), room.at, data, len);
    shm_post_staged(port, sender, room, len, len, signature);
    if (len <= PREFETCH_SENT_UP_TO || (len >= PREFETCH_SENT_FROM && bcol_shm_prefetches_next(&sender->short_writing)))
        prefetch_for_sending(port, len);
    return LMNGR_OK;
}

lmngr_status bcol_shm_post_short(struct shm_port *port, struct shm_sender *sender, const char *data, size_t len,
                                 uint32_t signature)
{
    return post_short(port, sender, data, len, signature);
}

lmngr_status bcol_shm_post_slowly(struct shm_group *group, struct shm_sender *sender, const lmcoll_task *task,
                                  const char *data, size_t len)
{
    lmngr_status status = post_short(group->port, sender, data, len, task->signature);
    if (status == LMNGR_PENDING)
        group->wait = (struct shm_wait){.sender = sender};
    return status;
}

/* Polled along with the flag, a payload of a few lines arrives with it instead of after it. */
lmngr_status bcol_shm_await_slowly(struct shm_source source, unsigned polls, size_t len)
{
    const struct shm_link *link = source.link;
    uintptr_t likely = (uintptr_t)link->peer_spare + shm_spare_offset(link->peer_spare_used, len);
    size_t prefetched = len > SHM_INLINE_BYTES && len <= PREFETCH_ARRIVING_UP_TO ? len : 0;
    for (; LMI_UNLIKELY(!source.receiver->ack); polls--) {
        lmngr_status status = bcol_shm_find_channel(source.link, source.receiver);
        if (status == LMNGR_OK)
            break;
        if (status != LMNGR_PENDING || polls == 0)
            return status;
        lmi_cpu_relax();
    }
    for (; !shm_arrival(source.receiver); polls--) {
        if (polls == 0)
            return LMNGR_PENDING;
        for (size_t i = 0; i < prefetched; i += LMI_CACHE_LINE)
            __builtin_prefetch((const char *)(likely + i));
        lmi_cpu_relax();
    }
    return LMNGR_OK;
}

lmngr_status bcol_shm_read_slowly(struct shm_source source, lmcoll_task *task, int block, size_t room,
                                  struct shm_arrival *arrival)
{
    uint64_t flag = shm_arrival(source.receiver);
    unsigned kind = shm_kind_of(flag);
    size_t len = 0;
    *arrival = (struct shm_arrival){NULL, shm_message_len(source.receiver, kind), room};
    BCOL_TRY(bcol_accept(task, block, shm_signature_of(flag), arrival->sent_len, &arrival->kept));
    arrival->bytes = shm_payload(source.link, source.receiver, kind, &len);
    return LMI_LIKELY(arrival->bytes && len == arrival->sent_len) ? LMNGR_OK : bcol_shm_bad_line(source.link);
}
