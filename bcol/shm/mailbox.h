/* Lines in and out of a link: no lock, system call or atomic read-modify-write. tests/model checks this protocol. */
#ifndef BCOL_SHM_MAILBOX_H
#define BCOL_SHM_MAILBOX_H

#include "bcol/copy.h"
#include "bcol/shm/state.h"

void bcol_shm_wake(struct shm_header *header);
lmngr_status bcol_shm_bad_line(const struct shm_link *link);
bool bcol_shm_next_piece(struct shm_port *port, struct shm_staging *staging);

/* No fence orders this load after the news, so a peer that is just falling asleep may be missed: see bcol_shm_sleep. */
BCOL_INLINE void shm_notify(const struct shm_link *link)
{
    if (LMI_UNLIKELY(atomic_load_explicit(&link->peer_header->asleep, memory_order_relaxed)))
        bcol_shm_wake(link->peer_header);
}

BCOL_INLINE void shm_note_taken(struct shm_link *link, uint32_t taken)
{
    uint32_t unacknowledged = (uint32_t)link->sent - taken;
    if (unacknowledged < link->sent - link->acknowledged)
        link->acknowledged = link->sent - unacknowledged;
}

/* Whether the peer has finished with lines up to `count`. Its receipt is read only if what we know falls short. */
BCOL_INLINE bool shm_is_taken(struct shm_link *link, uint64_t count)
{
    if (LMI_LIKELY(link->acknowledged >= count))
        return true;
    /* Pairs with shm_take(): the peer's reads come before we overwrite. */
    shm_note_taken(link, atomic_load_explicit(&link->peer_receipt->taken, memory_order_acquire));
    return link->acknowledged >= count;
}

BCOL_INLINE bool shm_has_room(struct shm_link *link)
{
    return shm_is_taken(link, link->sent - link->ring_mask);
}

/* The line that the next post publishes. Write it only after shm_has_room(). */
BCOL_INLINE struct shm_line *shm_next_line(const struct shm_link *link)
{
    return &link->out[(link->sent + 1) & link->ring_mask];
}

BCOL_INLINE void shm_publish(struct shm_link *link, struct shm_line *line, uint64_t flag)
{
    /* Publishes the line and what it refers to; pairs with shm_arrival(). */
    atomic_store_explicit(&line->flag, flag, memory_order_release);
    link->sent++;
    shm_notify(link);
}

BCOL_INLINE uint64_t shm_next_flag(const struct shm_link *link, size_t kind)
{
    return link->taken << 32 | kind << 16 | (uint16_t)(link->sent + 1);
}

/* A line's stores come back to back, so that its polling reader cannot take it away between them. */
BCOL_INLINE void shm_post_inline(struct shm_link *link, const char *data, size_t len)
{
    struct shm_line *line = shm_next_line(link);
    uint64_t flag = shm_next_flag(link, len);
    bcol_copy_short(line->payload, data, len);
    shm_publish(link, line, flag);
}

/* Room for `len` bytes, at most a piece, or NULL while peers are still reading it. shm_use_staging() claims it. */
BCOL_INLINE char *shm_staging_room(struct shm_port *port, struct shm_staging *staging, size_t len)
{
    if (staging->used + len > staging->piece_bytes && !bcol_shm_next_piece(port, staging))
        return NULL;
    return port->pieces[staging->current] + staging->used;
}

BCOL_INLINE void shm_use_staging(struct shm_staging *staging, size_t len)
{
    staging->used += lmi_align_up(len, LMI_CACHE_LINE);
}

/* `bytes` lie in the staging's current piece. */
BCOL_INLINE void shm_post_staged(struct shm_link *link, const struct shm_staging *staging, const char *bytes,
                                 size_t len)
{
    struct shm_line *line = shm_next_line(link);
    uint64_t flag = shm_next_flag(link, staging->kind);
    line->staged.offset = (uint64_t)(bytes - staging->region);
    line->staged.len = len;
    shm_publish(link, line, flag);
    link->last_in_piece[staging->current] = link->sent;
}

BCOL_INLINE const struct shm_line *shm_next_arrival(const struct shm_link *link)
{
    return &link->in[(link->taken + 1) & link->ring_mask];
}

/* The kind of the next line from the peer, or 0 if it has not come. */
BCOL_INLINE unsigned shm_arrival(struct shm_link *link)
{
    /* Pairs with shm_publish(). */
    uint64_t flag = atomic_load_explicit(&shm_next_arrival(link)->flag, memory_order_acquire);
    if ((uint16_t)flag != (uint16_t)(link->taken + 1))
        return 0;
    shm_note_taken(link, (uint32_t)(flag >> 32));
    return (uint16_t)(flag >> 16);
}

/* The bytes of a line that has arrived, or NULL if it is an offer or points outside the peer's memory. */
BCOL_INLINE const char *shm_payload(const struct shm_link *link, unsigned kind, size_t *len)
{
    const struct shm_line *line = shm_next_arrival(link);
    if (kind <= SHM_INLINE_BYTES) {
        *len = kind;
        return line->payload;
    }
    /* Read once, so that what is checked is what is used. */
    uint64_t offset = *(const volatile uint64_t *)&line->staged.offset;
    *len = *(const volatile uint64_t *)&line->staged.len;
    const struct shm_peer *peer = link->peer;
    uint64_t region_len = kind == SHM_IN_AREA ? peer->address.areas.len : peer->address.blocks.len;
    if ((kind != SHM_IN_AREA && kind != SHM_IN_BLOCK) || *len == 0 || offset > region_len || *len > region_len - offset)
        return NULL;
    return (kind == SHM_IN_AREA ? peer->areas : peer->blocks) + offset;
}

/* Where in spare staging `len` bytes go once `used` are taken. */
BCOL_INLINE size_t shm_spare_offset(size_t used, size_t len)
{
    bool fits = used % SHM_SPARE_PIECE_BYTES + len <= SHM_SPARE_PIECE_BYTES;
    return (fits ? used : lmi_align_up(used, SHM_SPARE_PIECE_BYTES)) % SHM_SPARE_BYTES;
}

/* Takes the lines of the next message, if it is as long as the last, from their reader's cache while there is time. */
BCOL_INLINE void shm_prefetch_for_sending(const struct shm_port *port, size_t len)
{
    const char *next =
        port->pieces[0] + shm_spare_offset(port->spare.current * SHM_SPARE_PIECE_BYTES + port->spare.used, len);
    for (size_t i = 0; i < len; i += LMI_CACHE_LINE)
        bcol_prefetch_to_write(next + i);
}

/* Polled along with the flag, a payload of a few lines arrives with it instead of after it. */
BCOL_INLINE void shm_prefetch_arrival(const struct shm_link *link, size_t len)
{
    const char *likely = link->peer_spare + shm_spare_offset(link->peer_spare_used, len);
    for (size_t i = 0; i < len; i += LMI_CACHE_LINE)
        __builtin_prefetch(likely + i);
}

BCOL_INLINE void shm_take(struct shm_link *link)
{
    /* Pairs with shm_is_taken(). */
    atomic_store_explicit(&link->receipt->taken, (uint32_t)++link->taken, memory_order_release);
    shm_notify(link);
}

#endif
