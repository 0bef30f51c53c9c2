/* Messages between a pair: in the line itself, through staging in chunks, or by a rendezvous. */
#include "bcol/shm/rendezvous.h"
#include "bcol/shm/staging.h"
#include "bcol/shm/swapping.h"
#include "bcol/shm/tuner.h"

/* A receiver asks for such a short payload at once, and for one as long behind it. */
enum { PREFETCHED_UP_TO = 512 };

/* To map a peer's pool, not counting those that it did not answer. */
enum { MOST_ATTEMPTS = 3 };

static struct shm_link *link_of(const lmcoll_message *message)
{
    return (struct shm_link *)message->link;
}

static lmcoll_message *next_reader(const lmcoll_message *first, const lmcoll_message *reader)
{
    return first->state == SHM_STAGING_FOR_TWINS ? bcol_hints(reader)->twin : NULL;
}

static bool maps_our_blocks(const struct shm_link *link)
{
    if (atomic_load_explicit(&link->peer->maps_our_blocks, memory_order_relaxed))
        return true;
    /* Pairs with map_blocks(). */
    bool maps = atomic_load_explicit(&link->reader.ack->maps_blocks, memory_order_acquire);
    if (maps)
        atomic_store(&link->peer->maps_our_blocks, true);
    return maps;
}

/* Twins that all wait for staging which others hold go on apart, each through its own reserve. */
static lmngr_status use_reserve(lmcoll_message *message, struct shm_room *room)
{
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader))
        if (!shm_is_taken(&link_of(reader)->out, link_of(reader)->out.sent))
            return LMNGR_PENDING;
    for (lmcoll_message *reader = next_reader(message, message); reader; reader = bcol_hints(reader)->twin)
        reader->state = SHM_STAGING;
    message->state = SHM_STAGING;
    return bcol_shm_reserve(link_of(message)->port, &link_of(message)->out, room);
}

/* Handing a chunk over costs as much as copying several KiB, so chunks are as long as they can be, and all alike. */
static size_t chunk_len(const lmcoll_message *message, size_t longest)
{
    size_t left = message->len - message->done;
    if (link_of(message)->transfer == SHM_BY_HALVES)
        longest = lmi_min(longest, lmi_align_up(message->len / 2, BCOL_SHORT_BYTES));
    if (left <= longest)
        return left;
    return lmi_align_up(left / ((left - 1) / longest + 1), LMI_CACHE_LINE);
}

/* Copies the next chunk, once for all who get the same bytes, and stamps their lines. */
static void write_chunk(lmcoll_message *message, char *out, size_t len)
{
    struct shm_link *link = link_of(message);
    bool is_timed = bcol_hints(message)->is_timed, is_short = message->len <= BCOL_SHORT_BYTES;
    const struct shm_stamp stamp = shm_stamp_now(link, message);
    if (link->transfer == SHM_BY_MEMORY)
        bcol_copy_streaming(out, message->data + message->done, len);
    else
        bcol_shm_write_staging(len > BCOL_SHORT_BYTES ? &link->out.long_writing : &link->out.short_writing,
                               is_short && shm_may_stream(link->port), out, message->data + message->done, len);
    uint32_t spent_ns = is_timed ? (uint32_t)lmi_min(lmi_now_ns() - stamp.began_ns, UINT32_MAX) : 0;
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader)) {
        struct shm_line *line = link_of(reader)->out.next;
        line->staged.stamp = stamp;
        line->staged.spent_ns = spent_ns;
        line->staged.transfer = link->transfer;
    }
}

static lmngr_status stage_chunk(lmcoll_message *message, struct shm_staging *staging)
{
    struct shm_port *port = link_of(message)->port;
    size_t len = chunk_len(message, staging->piece_bytes);
    struct shm_room room;
    lmngr_status status = shm_staging_room(port, staging, len, &room);
    if (status == LMNGR_PENDING) {
        status = use_reserve(message, &room);
        len = lmi_min(len, BCOL_SHORT_BYTES);
    }
    BCOL_TRY(status);
    write_chunk(message, room.at, len);
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader)) {
        shm_post_staged(port, &link_of(reader)->out, room, len, message->len, message->signature);
        reader->done += len;
    }
    return message->done == message->len ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status swap_chunk(lmcoll_message *message, const struct shm_swap_buffer *buffer)
{
    struct shm_link *link = link_of(message);
    size_t len = chunk_len(message, SHM_SWAP_BYTES);
    write_chunk(message, buffer->at, len);
    shm_post_chunk(&link->out, SHM_SWAPPED, buffer->offset, len, message->len, message->signature);
    message->done += len;
    link->swapped_len += len;
    return message->done == message->len ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status stage(lmcoll_message *message)
{
    struct shm_link *link = link_of(message);
    struct shm_port *port = link->port;
    bool is_long = message->len > BCOL_SHORT_BYTES, uses_blocks = is_long;
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader))
        BCOL_TRY(shm_room(port, &link_of(reader)->out));
    bool may_swap = is_long && !next_reader(message, message);
    const struct shm_swap_buffer *buffer = may_swap ? shm_take_swap_buffer(link) : NULL;
    if (buffer)
        return swap_chunk(message, buffer);
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader))
        uses_blocks = uses_blocks && maps_our_blocks(link_of(reader));
    if (!uses_blocks)
        return stage_chunk(message, &port->spare);
    struct shm_staging *staging = bcol_shm_claim_staging(port, message->done == link->swapped_len);
    lmngr_status status = stage_chunk(message, staging);
    bcol_shm_unclaim_staging(port, staging);
    return status;
}

static lmngr_status begin_send(struct shm_link *link, lmcoll_message *message)
{
    BCOL_TRY(shm_room(link->port, &link->out));
    shm_prefetch_burst(&link->out);
    if (message->len <= SHM_INLINE_BYTES) {
        shm_post_inline(&link->out, message->data, message->len, message->signature);
        return LMNGR_OK;
    }
    if (message->len <= BCOL_SHORT_BYTES && !bcol_hints(message)->twin) {
        BCOL_TRY(bcol_shm_post_short(link->port, &link->out, message->data, message->len, message->signature));
        /* An earlier twin that still waits for room must not send this message again. */
        message->state = SHM_STAGING;
        return LMNGR_OK;
    }
    bool is_long = message->len > BCOL_SHORT_BYTES;
    link->transfer = is_long ? bcol_shm_choose_transfer(link, message) : SHM_BY_STAGING;
    link->swapped_len = 0;
    if (is_long && link->transfer != SHM_BY_MEMORY &&
        bcol_shm_start_rendezvous(link, message, link->transfer >= SHM_BY_PULL))
        return LMNGR_PENDING;
    /* Twins that went ahead while this link had no room stay on their own. */
    for (lmcoll_message *reader = message; bcol_hints(reader)->twin; reader = bcol_hints(reader)->twin) {
        if (bcol_hints(reader)->twin->state != SHM_NEW) {
            bcol_hints(reader)->twin = NULL;
            break;
        }
        bcol_hints(reader)->twin->state = SHM_STAGED_BY_TWIN;
        link_of(bcol_hints(reader)->twin)->transfer = link->transfer;
    }
    message->state = SHM_STAGING_FOR_TWINS;
    return stage(message);
}

lmngr_status bcol_shm_send(lmcoll_message *message)
{
    switch (message->state) {
    case SHM_NEW:
        return begin_send(link_of(message), message);
    case SHM_IN_RENDEZVOUS:
        return bcol_shm_serve_rendezvous(link_of(message), message);
    case SHM_STAGED_BY_TWIN:
        return message->done == message->len ? LMNGR_OK : LMNGR_PENDING;
    default:
        return stage(message);
    }
}

/* Whether peer->blocks is mapped, now or already. */
static bool attach_blocks(struct shm_peer *peer, size_t timeout_ms)
{
    if (peer->blocks || peer->blocks_key.len == 0 || peer->attempts >= MOST_ATTEMPTS)
        return peer->blocks != NULL;
    void *at;
    char *none = NULL;
    lmngr_status status = net_local_attach(&peer->process, &peer->blocks_key, 0, peer->blocks_key.len, timeout_ms, &at);
    if (status != LMNGR_OK)
        peer->attempts += status != LMNGR_ERR_TIMEOUT;
    else if (!atomic_compare_exchange_strong(&peer->blocks, &none, at))
        lmngr_shm_detach(&peer->blocks_key, at);
    return status == LMNGR_OK;
}

/* Until we say that we have mapped its pool, a peer stages in the segment. */
static void map_blocks(struct shm_link *link)
{
    struct shm_ack *ack = link->in.ack;
    if (!atomic_load_explicit(&ack->maps_blocks, memory_order_relaxed) &&
        attach_blocks(link->peer, shm_timeout_ms(link->port)))
        atomic_store_explicit(&ack->maps_blocks, true, memory_order_release);
}

lmngr_status bcol_shm_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct shm_link *link = link_of(message);
    if (message->state != SHM_NEW)
        return bcol_shm_peek_rendezvous(link, message, bytes, len);
    uint64_t flag;
    BCOL_TRY(shm_poll(link, &link->in, &flag));
    /* The rest of a burst then comes while this message is handled. */
    __builtin_prefetch(&link->in.ring[(link->in.taken + 2) & link->in.ring_mask]);
    unsigned kind = shm_kind_of(flag);
    message->signature = shm_signature_of(flag);
    message->sent_len = shm_message_len(&link->in, kind);
    if (message->sent_len > BCOL_SHORT_BYTES) {
        if (message->done == 0)
            map_blocks(link);
        bcol_shm_note_line(link, message, kind == SHM_RENDEZVOUS);
    }
    if (kind == SHM_RENDEZVOUS)
        return bcol_shm_peek_rendezvous(link, message, bytes, len);
    *bytes = shm_payload(link, &link->in, kind, len);
    if (kind == SHM_IN_SEGMENT && *len <= PREFETCHED_UP_TO)
        for (size_t i = 0; i < 2 * *len; i += LMI_CACHE_LINE)
            __builtin_prefetch((const char *)((uintptr_t)*bytes + i));
    return *bytes && *len <= message->sent_len - message->done ? LMNGR_OK : bcol_shm_bad_line(link);
}

static void order_reads(void)
{
#ifndef __SANITIZE_THREAD__ /* which gcc cannot combine with fences */
    atomic_thread_fence(memory_order_acquire);
#endif
}

lmngr_status bcol_shm_release(lmcoll_message *message)
{
    struct shm_link *link = link_of(message);
    if (message->state != SHM_NEW) {
        if (message->done < message->sent_len)
            return LMNGR_OK;
        bcol_shm_finish_rendezvous(link, message);
    }
    /* A sender that gives up says so before its buffers and blocks can change; pairs with bcol_shm_fail(). */
    order_reads();
    if (LMI_UNLIKELY(atomic_load_explicit(&link->port->area->failure, memory_order_relaxed) != 0))
        return LMI_FAIL(LMNGR_ERR_PEER, "rank %d's message was withdrawn", link->peer->rank);
    shm_take_and_keep(link, &link->in);
    return LMNGR_OK;
}

void bcol_shm_cancel(lmcoll_message *message)
{
    if (message->state == SHM_READING || message->state == SHM_HELPED)
        bcol_shm_abandon_rendezvous(link_of(message), message);
}

bool bcol_shm_has_arrival(lmcoll_link *base)
{
    struct shm_link *link = (struct shm_link *)base;
    uint64_t flag;
    return shm_poll(link, &link->in, &flag) == LMNGR_OK;
}
