/* An endpoint's life: opening, joining the other ranks, and leaving them in good order. */
#include "bcol/verbs/verbs.h"
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { JOIN_SECONDS = 8 };

#define NOTICE_TIME (1000 * VERBS_MS)
#define FAILED_DRAIN_TIME (1500 * VERBS_MS)

static void destroy(struct verbs_endpoint *ep)
{
    bcol_verbs_watch_stop(ep);
    bcol_verbs_drop_deferred(ep);
    bcol_verbs_mailbox_close(ep);
    for (int rank = 0; ep->peers && rank < ep->size; rank++)
        if (ep->peers[rank])
            bcol_verbs_peer_free(ep->peers[rank]);
    bcol_verbs_rails_stop(ep);
    bcol_verbs_memory_close(ep);
    bcol_verbs_rails_close(ep);
    pthread_mutex_destroy(&ep->lock);
    free(ep->addresses);
    free(ep->peers);
    free(ep->ports);
    free(ep);
}

static lmngr_status allocate_tables(struct verbs_endpoint *ep)
{
    ep->addresses = calloc((size_t)ep->size, sizeof *ep->addresses);
    ep->peers = calloc((size_t)ep->size, sizeof(struct verbs_peer *));
    ep->ports = calloc((size_t)1 << LMCOLL_PORT_INDEX_BITS, sizeof(struct verbs_port *));
    if (!ep->addresses || !ep->peers || !ep->ports)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the addresses of %d ranks", ep->size);
    return LMNGR_OK;
}

static uint32_t random_token(void)
{
    uint32_t token;
    if (getrandom(&token, sizeof token, GRND_NONBLOCK) != sizeof token)
        token = (uint32_t)lmi_now_ns() ^ (uint32_t)getpid() << 10;
    return token;
}

/* Whatever a limit could refuse is taken now, while the team can still choose another transport. */
static lmngr_status endpoint_open(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint)
{
    struct verbs_endpoint *ep = malloc(sizeof *ep);
    if (!ep)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a verbs endpoint");
    *ep = (struct verbs_endpoint){.base = {&bcol_verbs},
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .rank = setup->rank,
                                  .size = setup->size,
                                  .pool = setup->pool,
                                  .stop_fd = -1};
    lmngr_status status = bcol_verbs_rails_open(ep);
    if (status == LMNGR_OK)
        status = allocate_tables(ep);
    if (status == LMNGR_OK)
        status = bcol_verbs_memory_open(ep);
    if (status == LMNGR_OK)
        status = bcol_verbs_mailbox_open(ep);
    if (status != LMNGR_OK) {
        destroy(ep);
        return status;
    }
    ep->address.token = random_token();
    ep->address.layout = VERBS_LAYOUT;
    ep->address.ethernet = ep->rails[0].attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    memcpy(address, &ep->address, sizeof ep->address);
    *endpoint = &ep->base;
    return LMNGR_OK;
}

static lmngr_status check_addresses(const struct verbs_endpoint *ep)
{
    for (int rank = 0; rank < ep->size; rank++) {
        if (ep->addresses[rank].layout != VERBS_LAYOUT)
            return LMI_FAIL(LMNGR_ERR_MISMATCH, "rank %d speaks another verbs protocol; use one release of lmngr",
                            rank);
        if (ep->addresses[rank].ethernet != ep->address.ethernet)
            return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                            "of ranks %d and %d one chose InfiniBand and one RoCE; set LMNGR_VERBS_DEVICES", ep->rank,
                            rank);
    }
    return LMNGR_OK;
}

/* If every rank reaches its successor on every rail, the ring is whole. */
static lmngr_status reach(struct verbs_endpoint *ep, int rank)
{
    static const char remedy[] = "LMNGR_VERBS_DEVICES and LMNGR_VERBS_GID_INDEX choose other ports and addresses";
    struct verbs_peer *peer = bcol_verbs_peer(ep, rank);
    uint64_t deadline = lmi_now_ns() + JOIN_SECONDS * (1000 * VERBS_MS);
    if (!peer)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a connection to rank %d", rank);
    while (peer->fate == VERBS_ALIVE && peer->stage != VERBS_READY) {
        if (lmi_now_ns() > deadline)
            return LMI_FAIL(LMNGR_ERR_TIMEOUT, "rank %d did not answer on %s within %d s; %s", rank, ep->rails[0].name,
                            JOIN_SECONDS, remedy);
        bcol_verbs_greet(peer);
        verbs_pause(ep);
        bcol_verbs_read_mail(ep);
    }
    for (unsigned rail = 0; rail < peer->rail_count; rail++)
        bcol_verbs_probe(peer, rail);
    for (bcol_verbs_poll(ep); peer->fate == VERBS_ALIVE && peer->pending; bcol_verbs_poll(ep))
        verbs_pause(ep);
    if (peer->fate == VERBS_ALIVE)
        return LMNGR_OK;
    bcol_verbs_explain(peer);
    return LMI_FAIL(LMNGR_ERR_PEER, "%s; %s", lmngr_last_error(), remedy);
}

static lmngr_status endpoint_join(lmcoll_endpoint *endpoint, const void *addresses)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    memcpy(ep->addresses, addresses, (size_t)ep->size * sizeof *ep->addresses);
    lmngr_status status = check_addresses(ep);
    if (status != LMNGR_OK || ep->size == 1)
        return status;
    pthread_mutex_lock(&ep->lock);
    status = bcol_verbs_watch_start(ep);
    if (status == LMNGR_OK)
        status = reach(ep, ep->neighbours[0]);
    pthread_mutex_unlock(&ep->lock);
    return status;
}

static void describe_rail(const struct verbs_rail *rail, FILE *out)
{
    char gid[INET6_ADDRSTRLEN];
    const char *kind = rail->attr.link_layer != IBV_LINK_LAYER_ETHERNET ? "InfiniBand"
                       : rail->gid.gid_type == IBV_GID_TYPE_ROCE_V2     ? "RoCE v2"
                                                                        : "RoCE v1";
    inet_ntop(AF_INET6, rail->gid.gid.raw, gid, sizeof gid);
    fprintf(out, "verbs: rail %s, %s, GID %u (%s), MTU %d\n", rail->name, kind, rail->gid.gid_index, gid,
            128 << rail->attr.active_mtu);
}

static void endpoint_describe(lmcoll_endpoint *endpoint, char *text, size_t room)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    if (room == 0)
        return;
    text[0] = '\0';
    FILE *out = fmemopen(text, room, "w");
    if (!out)
        return;
    pthread_mutex_lock(&ep->lock);
    for (unsigned i = 0; i < ep->rail_count; i++)
        describe_rail(&ep->rails[ep->order[i]], out);
    if (ep->rail_count < ep->rails_chosen)
        fprintf(out, "verbs: only %u of %u rails fit the pool; raise ulimit -l or LMNGR_MAX_PINNED\n", ep->rail_count,
                ep->rails_chosen);
    if (ep->direct_limit != SIZE_MAX)
        fprintf(out, "verbs: messages over %zu KiB are staged; raise ulimit -l or LMNGR_MAX_PINNED\n",
                lmi_max(ep->direct_limit, VERBS_EAGER_LIMIT) >> 10);
    if (ep->refusals)
        fprintf(out, "verbs: %zu buffers were staged, the first because %s\n", ep->refusals, ep->refusal);
    pthread_mutex_unlock(&ep->lock);
    fclose(out);
    text[room - 1] = '\0';
}

/* Waits until the devices of living peers have all that was sent. After a failure a peer may be stuck for good. */
static void drain(struct verbs_endpoint *ep)
{
    uint64_t deadline = lmi_now_ns() + FAILED_DRAIN_TIME;
    for (int rank = 0; rank < ep->size; rank++) {
        const struct verbs_peer *peer = ep->peers[rank];
        while (peer && peer->fate == VERBS_ALIVE && peer->pending && !(ep->any_failed && lmi_now_ns() > deadline)) {
            verbs_pause(ep);
            bcol_verbs_poll(ep);
        }
    }
}

/* On every rail, so that on each it comes before any failure that the closing causes. */
static void say_farewell(struct verbs_endpoint *ep)
{
    struct verbs_note note = {.header = {.kind = VERBS_FAREWELL, .sender = (uint32_t)ep->rank},
                              .neighbours = {(uint32_t)ep->neighbours[0], (uint32_t)ep->neighbours[1]}};
    for (int rank = 0; rank < ep->size; rank++) {
        struct verbs_peer *peer = ep->peers[rank];
        for (unsigned rail = 0; peer && peer->stage >= VERBS_LISTENING && rail < peer->rail_count; rail++)
            bcol_verbs_post_note(peer, rail, &note, NULL);
    }
}

static void endpoint_close(lmcoll_endpoint *endpoint)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    pthread_mutex_lock(&ep->lock);
    ep->closing = true;
    for (uint64_t deadline = lmi_now_ns() + NOTICE_TIME; ep->notices && lmi_now_ns() < deadline; verbs_pause(ep)) {
        bcol_verbs_poll(ep);
        bcol_verbs_read_mail(ep);
    }
    bcol_verbs_poll(ep);
    drain(ep);
    say_farewell(ep);
    drain(ep);
    pthread_mutex_unlock(&ep->lock);
    destroy(ep);
}

const lmcoll_module bcol_verbs = {.name = "verbs",
                                  .send = bcol_verbs_send,
                                  .peek = bcol_verbs_peek,
                                  .release = bcol_verbs_release,
                                  .cancel = bcol_verbs_cancel,
                                  .broken = bcol_verbs_broken,
                                  .fail = bcol_verbs_fail,
                                  .address_len = sizeof(struct verbs_address),
                                  .open = endpoint_open,
                                  .join = endpoint_join,
                                  .describe = endpoint_describe,
                                  .close = endpoint_close,
                                  .port_open = bcol_verbs_port_open,
                                  .port_close = bcol_verbs_port_close,
                                  .link_open = bcol_verbs_link_open,
                                  .link_close = bcol_verbs_link_close};
