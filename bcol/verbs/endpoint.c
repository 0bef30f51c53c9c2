/* An endpoint's life: opening, opening its devices when they are needed, and leaving the others in good order. */
#include "bcol/verbs/verbs.h"
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { PRIORITY = 60 };

#define NOTICE_TIME (1000 * VERBS_MS)
#define FAILED_DRAIN_TIME (1500 * VERBS_MS)
#define FAREWELL_TIME (3000 * VERBS_MS)

static uint32_t random_number(void)
{
    uint32_t number;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) != sizeof number)
        number = (uint32_t)lmi_now_ns() ^ (uint32_t)getpid() << 10;
    return number;
}

static void close_devices(struct verbs_endpoint *ep)
{
    bcol_verbs_service_stop(ep);
    bcol_verbs_drop_deferred(ep);
    bcol_verbs_news_free(ep);
    bcol_verbs_mailbox_close(ep);
    bcol_verbs_peers_free(ep);
    bcol_verbs_rails_stop(ep);
    bcol_verbs_memory_close(ep);
    bcol_verbs_rails_close(ep);
}

static lmngr_status open_devices(struct verbs_endpoint *ep)
{
    if (!(ep->peers = calloc((size_t)ep->size, sizeof(struct verbs_peer *))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks", ep->size);
    lmngr_status status = bcol_verbs_rails_open(ep);
    if (status == LMNGR_OK)
        status = bcol_verbs_memory_open(ep);
    if (status == LMNGR_OK)
        status = bcol_verbs_mailbox_open(ep);
    return status == LMNGR_OK ? bcol_verbs_service_start(ep) : status;
}

lmngr_status bcol_verbs_activate(struct verbs_endpoint *ep)
{
    if (ep->activity == VERBS_ACTIVE)
        return LMNGR_OK;
    lmngr_status status = LMNGR_ERR_SYSTEM;
    pthread_mutex_lock(&ep->activation);
    if (ep->activity == VERBS_DORMANT && (status = open_devices(ep)) == LMNGR_OK) {
        ep->activity = VERBS_ACTIVE;
    } else if (ep->activity == VERBS_DORMANT) {
        snprintf(ep->why_unused, sizeof ep->why_unused, "%s", lmngr_last_error());
        close_devices(ep);
        ep->activity = VERBS_UNUSED;
    }
    pthread_mutex_unlock(&ep->activation);
    return ep->activity == VERBS_ACTIVE ? LMNGR_OK : LMI_FAIL(status, "%s", ep->why_unused);
}

static void endpoint_close(lmcoll_endpoint *endpoint)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    bcol_verbs_join_free(ep);
    close_devices(ep);
    if (ep->host)
        bcol_p2p.close(ep->host);
    pthread_mutex_destroy(&ep->lock.mutex);
    pthread_mutex_destroy(&ep->activation);
    free(ep->nodes);
    free(ep->local_pids);
    free(ep->ports);
    free(ep);
}

/* A leader has network work in every job, and stands in for its node's other ranks until they have some too. */
static lmngr_status prepare(struct verbs_endpoint *ep, const lmcoll_setup *setup)
{
    lmngr_status status = bcol_verbs_read_settings(&ep->settings);
    if (status == LMNGR_OK)
        status = bcol_verbs_nodes_open(ep);
    if (status == LMNGR_OK && !(ep->ports = calloc((size_t)1 << LMCOLL_PORT_INDEX_BITS, sizeof(struct verbs_port *))))
        status = LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of teams");
    if (status == LMNGR_OK && setup->p2p)
        status = bcol_p2p.open(setup, NULL, &ep->host);
    if (status == LMNGR_OK)
        status = bcol_verbs_reserve_blocks(ep);
    if (status != LMNGR_OK || !verbs_is_leader(ep, ep->rank))
        return status;
    verbs_node_of(ep, ep->rank)->token = random_number();
    return bcol_verbs_activate(ep);
}

static lmngr_status endpoint_open(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint)
{
    struct verbs_endpoint *ep = malloc(sizeof *ep);
    if (!ep)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a verbs endpoint");
    *ep = (struct verbs_endpoint){.base = {&bcol_verbs},
                                  .lock.mutex = PTHREAD_MUTEX_INITIALIZER,
                                  .activation = PTHREAD_MUTEX_INITIALIZER,
                                  .rank = setup->rank,
                                  .size = setup->size,
                                  .places = setup->places,
                                  .node_count = setup->nodes,
                                  .watched = setup->team_flags & LMCOLL_TEAM_WATCHED,
                                  .pool = setup->pool,
                                  .wake_fd = -1};
    lmngr_status status = prepare(ep, setup);
    if (status != LMNGR_OK) {
        endpoint_close(&ep->base);
        return status;
    }
    struct verbs_address own = {0};
    bcol_verbs_introduce(ep, &own);
    memcpy(address, &own, sizeof own);
    *endpoint = &ep->base;
    return LMNGR_OK;
}

/* ---- Leaving ---- */

static bool all_have_arrived(const struct verbs_endpoint *ep, enum verbs_stage least)
{
    for (const struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
        if (peer->fate == VERBS_ALIVE && peer->stage >= least && peer->pending > peer->probes)
            return false;
    return true;
}

/* On every rail, so that on each it comes before any failure that the closing causes. */
static void say_farewell(struct verbs_endpoint *ep)
{
    struct verbs_note note = {.header = {.kind = VERBS_FAREWELL, .sender = (uint32_t)ep->rank},
                              .neighbours = {(uint32_t)ep->neighbours[0], (uint32_t)ep->neighbours[1]}};
    for (struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
        for (unsigned rail = 0; rail < peer->rail_count; rail++)
            bcol_verbs_post_note(peer, rail, &note, NULL);
}

/* Data gets the whole timeout to arrive. After a failure, though, a peer may be stuck for good. */
static bool drain(struct verbs_endpoint *ep, uint64_t now)
{
    if (!ep->closing)
        ep->closing_since = now;
    ep->closing = true;
    bcol_verbs_poll(ep);
    uint64_t waited = now - ep->closing_since;
    /* The other end of a connection that is half made may never listen. */
    if (ep->said_farewell)
        return all_have_arrived(ep, waited > VERBS_TICK ? VERBS_READY : VERBS_LISTENING) ||
               waited > (ep->any_failed ? NOTICE_TIME : FAREWELL_TIME);
    if (ep->any_failed && ep->notices && waited < NOTICE_TIME)
        return false;
    if (all_have_arrived(ep, VERBS_READY) || (ep->any_failed && waited > FAILED_DRAIN_TIME)) {
        say_farewell(ep);
        ep->said_farewell = true;
        ep->closing_since = now;
    }
    return false;
}

static bool endpoint_drained(lmcoll_endpoint *endpoint)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    if (ep->activity != VERBS_ACTIVE || !ep->joined)
        return true;
    verbs_lock(&ep->lock);
    bool drained = drain(ep, lmi_now_ns());
    verbs_unlock(&ep->lock);
    return drained;
}

#define MODULE(module_name)                                                                                            \
    {                                                                                                                  \
        .struct_size = sizeof(lmcoll_module), .version = LMCOLL_MODULE_VERSION, .priority = PRIORITY,                  \
        .name = (module_name), .flags = LMCOLL_MODULE_ENVELOPES, .address_len = sizeof(struct verbs_address),          \
        .open = endpoint_open, .join = bcol_verbs_join, .describe = bcol_verbs_describe,                               \
        .carriers = bcol_verbs_carriers, .drained = endpoint_drained, .close = endpoint_close,                         \
        .port_open = bcol_verbs_port_open, .port_close = bcol_verbs_port_close, .fail = bcol_verbs_fail,               \
        .link_open = bcol_verbs_link_open, .link_close = bcol_verbs_link_close, .send = bcol_verbs_send,               \
        .peek = bcol_verbs_peek, .release = bcol_verbs_release, .cancel = bcol_verbs_cancel,                           \
        .broken = bcol_verbs_broken                                                                                    \
    }

const lmcoll_module bcol_verbs = MODULE("verbs");

/* Giving way to the p2p module would change the carriers, and so let timing change the order of a reduction. */
void bcol_verbs_leave_to_host(struct verbs_endpoint *ep)
{
    static const lmcoll_module over_host = MODULE("p2p");
    close_devices(ep);
    ep->activity = VERBS_UNUSED;
    ep->base.module = &over_host;
}
