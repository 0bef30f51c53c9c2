/* Messages over a shared-memory link: in the line itself, through staging in chunks, or by an offer. */
#include "bcol/shm/mailbox.h"
#include "bcol/shm/offer.h"
#include "bcol/shm/staging.h"

/* The receiver starts on one chunk while the sender writes the next. */
enum { SHORTEST_CHUNK = BCOL_SHM_SHORT_BYTES, CHUNKS_PER_MESSAGE = 2 };

static struct shm_link *link_of(const lmcoll_message *message)
{
    return (struct shm_link *)message->link;
}

lmngr_status bcol_shm_bad_line(const struct shm_link *link)
{
    return LMI_FAIL(LMNGR_ERR_PEER,
                    "a message from rank %d is not the one expected, so the ranks' calls differ; "
                    "LMNGR_CHECK=1 shows how",
                    link->peer->rank);
}

static lmcoll_message *next_reader(const lmcoll_message *first, const lmcoll_message *reader)
{
    return first->state == SHM_STAGING_FOR_TWINS ? reader->twin : NULL;
}

/* Copies one chunk into staging, once for all who get the same bytes. */
static void stage_chunk(lmcoll_message *message, struct shm_staging *staging)
{
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader))
        if (!shm_has_room(link_of(reader)))
            return;
    size_t chunk = lmi_align_up(message->len / CHUNKS_PER_MESSAGE, SHORTEST_CHUNK);
    chunk = lmi_min(lmi_min(chunk, BCOL_SHM_CHUNK_BYTES), staging->piece_bytes);
    size_t len = lmi_min(message->len - message->done, chunk);
    char *room = shm_staging_room(link_of(message)->port, staging, len);
    if (!room)
        return;
    bcol_copy_to_shared(room, message->data + message->done, len);
    shm_use_staging(staging, len);
    for (lmcoll_message *reader = message; reader; reader = next_reader(message, reader)) {
        shm_post_staged(link_of(reader), staging, room, len);
        reader->done += len;
    }
}

static lmngr_status stage(lmcoll_message *message, bool is_new)
{
    struct shm_port *port = link_of(message)->port;
    if (message->len <= BCOL_SHM_SHORT_BYTES) {
        stage_chunk(message, &port->spare);
    } else {
        struct shm_staging *staging = bcol_shm_claim_staging(port, is_new);
        stage_chunk(message, staging);
        bcol_shm_unclaim_staging(port, staging);
    }
    return message->done == message->len ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status begin_send(struct shm_link *link, lmcoll_message *message)
{
    if (!shm_has_room(link))
        return LMNGR_PENDING;
    if (message->len <= SHM_INLINE_BYTES) {
        shm_post_inline(link, message->data, message->len);
        return LMNGR_OK;
    }
    if (message->len > BCOL_SHM_SHORT_BYTES && bcol_shm_offer(link, message))
        return LMNGR_PENDING;
    /* Twins that went ahead while this link had no room stay on their own. */
    for (lmcoll_message *reader = message; reader->twin; reader = reader->twin) {
        if (reader->twin->state != SHM_NEW) {
            reader->twin = NULL;
            break;
        }
        reader->twin->state = SHM_STAGED_BY_TWIN;
    }
    message->state = SHM_STAGING_FOR_TWINS;
    return stage(message, true);
}

static lmngr_status shm_send(lmcoll_message *message)
{
    switch (message->state) {
    case SHM_NEW:
        return begin_send(link_of(message), message);
    case SHM_OFFERED:
        return bcol_shm_serve_offer(link_of(message), message);
    case SHM_STAGED_BY_TWIN:
        return message->done == message->len ? LMNGR_OK : LMNGR_PENDING;
    default:
        return stage(message, false);
    }
}

static lmngr_status shm_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct shm_link *link = link_of(message);
    unsigned kind = message->state == SHM_NEW ? shm_arrival(link) : SHM_OFFER;
    if (kind == 0)
        return LMNGR_PENDING;
    if (kind == SHM_OFFER)
        return bcol_shm_peek_offer(link, message, bytes, len);
    *bytes = shm_payload(link, kind, len);
    return *bytes && *len <= message->len - message->done ? LMNGR_OK : bcol_shm_bad_line(link);
}

static void shm_order_reads(void)
{
#ifndef __SANITIZE_THREAD__ /* which gcc cannot combine with fences */
    atomic_thread_fence(memory_order_acquire);
#endif
}

static lmngr_status shm_release(lmcoll_message *message)
{
    struct shm_link *link = link_of(message);
    if (message->state != SHM_NEW) {
        if (message->done < message->len)
            return LMNGR_OK;
        bcol_shm_finish_offer(link, message);
    }
    /* A sender that gives up says so before its buffers and blocks can change; pairs with bcol_shm_fail(). */
    shm_order_reads();
    if (LMI_UNLIKELY(atomic_load_explicit(&link->port->header->failure, memory_order_relaxed) != 0))
        return LMI_FAIL(LMNGR_ERR_PEER, "rank %d's message was withdrawn", link->peer->rank);
    shm_take(link);
    return LMNGR_OK;
}

static void shm_cancel(lmcoll_message *message)
{
    if (message->state == SHM_READING || message->state == SHM_HELPED)
        bcol_shm_abandon_offer(link_of(message), message);
}

static bool shm_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    const struct shm_link *link = (struct shm_link *)base;
    const struct shm_link *blocker = link->port->blocker;
    const struct shm_link *dead = !lmngr_shm_owner_alive(&link->peer->address.areas)                 ? link
                                  : blocker && !lmngr_shm_owner_alive(&blocker->peer->address.areas) ? blocker
                                                                                                     : NULL;
    /* Read last: a rank that left because the team failed said why before it did. */
    uint64_t reported = atomic_load(&link->port->header->failure);
    if (reported != 0)
        memcpy(failure, &reported, sizeof *failure);
    else if (dead)
        *failure = (lmcoll_failure){dead->peer->rank, LMNGR_ERR_PEER};
    return reported != 0 || dead;
}

bool bcol_shm_has_arrival(lmcoll_link *link)
{
    return shm_arrival((struct shm_link *)link) != 0;
}

const lmcoll_module bcol_shm = {.name = "shm",
                                .send = shm_send,
                                .peek = shm_peek,
                                .release = shm_release,
                                .cancel = shm_cancel,
                                .broken = shm_broken};
