/* Connections: a reliable queue pair on each rail, agreed by greetings between their two ends. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

enum {
    RETRY_FOR_EVER = 7, /* while the peer has no receive buffer */
    PSN_MASK = 0xffffff
};

#define FIRST_GREETING_GAP (10 * VERBS_MS)
#define LAST_GREETING_GAP (500 * VERBS_MS)

struct verbs_peer *bcol_verbs_peer(struct verbs_endpoint *ep, int rank)
{
    if (!ep->peers[rank] && (ep->peers[rank] = malloc(sizeof(struct verbs_peer)))) {
        const struct verbs_node *node = verbs_node_of(ep, rank);
        *ep->peers[rank] = (struct verbs_peer){.endpoint = ep, .rank = rank, .token = node->token};
        if (node->leader == rank)
            ep->peers[rank]->mailbox = node->mailbox;
    }
    return ep->peers[rank];
}

static void keep_rails(struct verbs_peer *peer, unsigned count)
{
    while (peer->rail_count > count)
        ibv_destroy_qp(peer->paths[--peer->rail_count].qp);
}

void bcol_verbs_peers_free(struct verbs_endpoint *ep)
{
    for (int rank = 0; ep->peers && rank < ep->size; rank++) {
        struct verbs_peer *peer = ep->peers[rank];
        if (!peer)
            continue;
        keep_rails(peer, 0);
        if (peer->ah)
            ibv_destroy_ah(peer->ah);
        free(peer->why);
        free(peer);
    }
    free(ep->peers);
    ep->peers = NULL;
    ep->agenda = ep->first_connected = NULL;
}

/* ---- Losing one ---- */

static struct verbs_news severance(const struct verbs_endpoint *ep)
{
    return (struct verbs_news){.kind = VERBS_FATE, .rank = ep->rank, .what = VERBS_SEVERED};
}

void bcol_verbs_lose(struct verbs_peer *peer, enum verbs_fate fate, const char *format, ...)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->fate == VERBS_ALIVE) {
        va_list args;
        va_start(args, format);
        if (vasprintf(&peer->why, format, args) < 0)
            peer->why = NULL;
        va_end(args);
        peer->fate = fate;
        peer->inline_limit = 0;
        peer->proven = false;
        ep->turned_away += fate == VERBS_SEVERED && peer->stage != VERBS_READY;
        if (fate == VERBS_SEVERED && peer->admitted) /* or it would take our silence for death */
            bcol_verbs_notify(ep, peer->rank, severance(ep), true);
    }
    /* A farewell may still have to be acknowledged. */
    if (fate == VERBS_CLOSED || peer->flushed || peer->stage < VERBS_LISTENING)
        return;
    peer->flushed = true;
    for (unsigned rail = 0; rail < peer->rail_count; rail++)
        ibv_modify_qp(peer->paths[rail].qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

void bcol_verbs_explain(const struct verbs_peer *peer)
{
    if (peer->why)
        lmi_set_error("%s", peer->why);
    else
        lmi_set_error("the connection to rank %d is lost", peer->rank);
}

/* ---- Queue pairs ---- */

static bool create_qps(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct ibv_qp *qps[VERBS_MAX_RAILS];
    unsigned count = 0;
    verbs_unlock(&ep->lock);
    while (count < ep->rail_count &&
           (qps[count] = bcol_verbs_create_qp(&ep->rails[count], ep->rails[count].inline_len, peer)))
        count++;
    if (count < ep->rail_count)
        bcol_verbs_refused(&ep->rails[count], "ibv_create_qp");
    verbs_lock(&ep->lock);
    for (; peer->rail_count < count; peer->rail_count++)
        peer->paths[peer->rail_count].qp = qps[peer->rail_count];
    if (count == ep->rail_count)
        peer->stage = VERBS_CREATED;
    else
        bcol_verbs_lose(peer, VERBS_SEVERED,
                        "cannot connect to rank %d besides %zu others: %s, or the adapter has no more queue pairs; "
                        "with p2p in LMNGR_TRANSPORTS the host's network would take over",
                        peer->rank, ep->connected, lmngr_last_error());
    return peer->fate == VERBS_ALIVE;
}

/* From any state, so that it can be tried again. */
static int connect_qp(const struct verbs_rail *rail, struct ibv_qp *qp, struct ibv_qp_attr attr)
{
    attr.qp_state = IBV_QPS_RESET;
    int error = qp->state == IBV_QPS_RESET ? 0 : ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = rail->port;
    attr.pkey_index = rail->pkey_index;
    if (!error)
        error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    attr.qp_state = IBV_QPS_RTR;
    if (!error)
        error = ibv_modify_qp(qp, &attr,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attr.qp_state = IBV_QPS_RTS;
    if (!error)
        error = ibv_modify_qp(qp, &attr,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                                  IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    return error;
}

static struct ibv_qp_attr connection(const struct verbs_peer *peer, const struct verbs_rail *rail,
                                     const struct verbs_route *to)
{
    const struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_patience patience = verbs_patience(ep->settings.timeout_ns, rail->most_retries);
    /* Probes are empty writes. No key that a peer is given allows any other. */
    return (struct ibv_qp_attr){.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                                .ah_attr = bcol_verbs_path(rail, to),
                                .path_mtu = (enum ibv_mtu)lmi_min(rail->attr.active_mtu, to->mtu),
                                .dest_qp_num = to->qp_number,
                                .rq_psn = peer->token & PSN_MASK,
                                .sq_psn = verbs_node_of(ep, ep->rank)->token & PSN_MASK,
                                .max_dest_rd_atomic = rail->reads,
                                .max_rd_atomic = (uint8_t)lmi_min(rail->reads, to->reads),
                                .min_rnr_timer = verbs_backoff_code(ep->admitted),
                                .timeout = patience.exponent,
                                .retry_cnt = patience.retries,
                                .rnr_retry = RETRY_FOR_EVER};
}

static void start_listening(struct verbs_peer *peer, size_t peers_slot_size)
{
    struct verbs_endpoint *ep = peer->endpoint;
    /* Whole elements of any type. */
    size_t slot_size = lmi_align_down(lmi_min(ep->slot_size, peers_slot_size), sizeof(struct verbs_header));
    peer->fragment_len = (uint32_t)(slot_size - sizeof(struct verbs_header));
    peer->home_rail = ep->home_rail < peer->rail_count ? ep->home_rail : 0;
    peer->stage = VERBS_LISTENING;
    peer->route_error = 0;
    peer->next_connected = ep->first_connected;
    ep->first_connected = peer;
    ep->connected++;
}

/* On RoCE the kernel resolves the peer's address here, which takes a second or more to fail. The next greeting
 * brings another try. */
static bool connect_qps(struct verbs_peer *peer, const struct verbs_datagram *greeting)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->route_error && lmi_now_ns() < peer->next_resolution)
        return false;
    keep_rails(peer, greeting->rail_count);
    for (unsigned i = 0; i < peer->rail_count; i++) {
        struct ibv_qp_attr attr = connection(peer, &ep->rails[i], &greeting->rails[i]);
        verbs_unlock(&ep->lock);
        int error = connect_qp(&ep->rails[i], peer->paths[i].qp, attr);
        verbs_lock(&ep->lock);
        if (error)
            bcol_verbs_route_failed(peer, i, "ibv_modify_qp", error);
        if (error || peer->fate != VERBS_ALIVE)
            return false;
    }
    start_listening(peer, greeting->slot_size);
    return true;
}

void bcol_verbs_route_failed(struct verbs_peer *peer, unsigned rail, const char *call, int error)
{
    struct verbs_endpoint *ep = peer->endpoint;
    uint64_t now = lmi_now_ns();
    bool may_pass = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH || error == ENODATA ||
                    error == EAGAIN || ep->rails[rail].is_down;
    if (!peer->route_error)
        peer->unresolved_since = now;
    peer->route_error = errno = error;
    peer->next_resolution = now + lmi_min(VERBS_TICK + (now - peer->unresolved_since) / 4, 2 * LAST_GREETING_GAP);
    if (peer->stage < VERBS_LISTENING && (!may_pass || now - peer->unresolved_since > ep->settings.timeout_ns))
        bcol_verbs_lose(peer, VERBS_SEVERED, "no route to rank %d from %s: %s: %m", peer->rank, ep->rails[rail].name,
                        call);
}

void bcol_verbs_set_ready(struct verbs_peer *peer)
{
    size_t inline_len = peer->fragment_len + sizeof(struct verbs_header);
    for (unsigned rail = 0; rail < peer->rail_count; rail++)
        inline_len = lmi_min(inline_len, peer->endpoint->rails[rail].inline_len);
    peer->stage = VERBS_READY;
    peer->inline_limit = peer->fate == VERBS_ALIVE ? inline_len - sizeof(struct verbs_header) + 1 : 0;
}

bool bcol_verbs_answered_everywhere(const struct verbs_peer *peer)
{
    bool answered = peer->stage == VERBS_READY;
    for (unsigned rail = 0; rail < peer->rail_count; rail++)
        answered &= peer->paths[rail].completed > 0;
    return answered;
}

/* ---- Greetings ---- */

static bool is_neighbour(const struct verbs_peer *peer)
{
    const struct verbs_endpoint *ep = peer->endpoint;
    return verbs_is_leader(ep, ep->rank) && (ep->neighbours[0] == peer->rank || ep->neighbours[1] == peer->rank);
}

/* Without another way the bound cannot hold, and only the device refuses. */
static bool admit(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->admitted || peer->fate != VERBS_ALIVE)
        return peer->fate == VERBS_ALIVE;
    if (ep->fault[0] || (ep->host && ep->admitted >= ep->max_peers && !is_neighbour(peer))) {
        bcol_verbs_lose(peer, VERBS_SEVERED, "%s", ep->fault[0] ? ep->fault : "this rank has its share of peers");
        return false;
    }
    ep->admitted++;
    peer->admitted = true;
    peer->admitted_at = lmi_now_ns();
    peer->next_on_agenda = ep->agenda;
    ep->agenda = peer;
    return true;
}

void bcol_verbs_connect(struct verbs_peer *peer)
{
    if (!peer->admitted && admit(peer))
        bcol_verbs_wake(peer->endpoint);
}

/* The jitter keeps many ranks that greet one from overflowing its mailbox in step. */
static void put_off(struct verbs_peer *peer)
{
    uint64_t first = FIRST_GREETING_GAP * (1 + (uint64_t)peer->endpoint->node_count / 128), now = lmi_now_ns();
    peer->greeting_gap = lmi_min(lmi_max(2 * peer->greeting_gap, first), LAST_GREETING_GAP);
    peer->next_greeting = now + peer->greeting_gap + now % peer->greeting_gap;
}

static bool send_greeting(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_datagram greeting = {.news.kind = VERBS_GREETING,
                                      .stage = (uint8_t)peer->stage,
                                      .rail_count = (uint8_t)peer->rail_count,
                                      .slot_size = (uint16_t)ep->slot_size};
    for (unsigned i = 0; i < peer->rail_count; i++)
        greeting.rails[i] = bcol_verbs_route(&ep->rails[i], peer->paths[i].qp);
    return bcol_verbs_mail(peer, &greeting);
}

static void take_step(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->stage == VERBS_READY) {
        for (unsigned rail = 0; rail < peer->rail_count; rail++)
            if (!peer->paths[rail].completed)
                bcol_verbs_probe(peer, rail);
    } else if (!peer->mailbox.qp_number) {
        bcol_verbs_notify(ep, verbs_leader_at(ep, peer->rank, 0),
                          (struct verbs_news){.kind = VERBS_INQUIRY, .rank = peer->rank}, false);
    } else if ((peer->stage == VERBS_UNCONNECTED && !create_qps(peer)) || !send_greeting(peer)) {
        return;
    }
    put_off(peer);
}

/* The host carries its messages meanwhile. If it turns up after all, its own greetings finish the connection. */
static bool is_given_up(const struct verbs_peer *peer, uint64_t now)
{
    const struct verbs_endpoint *ep = peer->endpoint;
    return ep->host && peer->stage != VERBS_READY && now - lmi_min(now, peer->admitted_at) > ep->settings.timeout_ns &&
           ep->joined && !is_neighbour(peer);
}

/* True if it needs nothing more. A connection that never came about gives its place to another. */
static bool conclude(struct verbs_peer *peer)
{
    if (peer->fate == VERBS_ALIVE) {
        peer->proven = bcol_verbs_answered_everywhere(peer);
        return peer->proven;
    }
    if (peer->stage < VERBS_LISTENING) {
        keep_rails(peer, 0);
        peer->endpoint->admitted--;
    }
    return true;
}

uint64_t bcol_verbs_attend(struct verbs_endpoint *ep)
{
    uint64_t now = lmi_now_ns(), next = UINT64_MAX;
    if (!ep->agenda || ep->closing)
        return next;
    /* Other threads only add to the head, so this survives the dropping of the lock. */
    for (struct verbs_peer *peer = ep->agenda; peer && !ep->stopping; peer = peer->next_on_agenda)
        if (peer->fate == VERBS_ALIVE && now >= peer->next_greeting && !is_given_up(peer, now))
            take_step(peer);
    bcol_verbs_poll(ep);
    for (struct verbs_peer **entry = &ep->agenda, *peer; (peer = *entry);) {
        if (conclude(peer)) {
            *entry = peer->next_on_agenda;
        } else {
            next = is_given_up(peer, now) ? next : lmi_min(next, peer->next_greeting);
            entry = &peer->next_on_agenda;
        }
    }
    return next;
}

void bcol_verbs_greeted(struct verbs_peer *peer, const struct verbs_datagram *greeting)
{
    struct verbs_endpoint *ep = peer->endpoint;
    enum verbs_stage before = peer->stage;
    if (ep->closing && before < VERBS_LISTENING)
        return;
    if (greeting->rail_count == 0 || greeting->rail_count > VERBS_MAX_RAILS || greeting->slot_size < VERBS_MIN_SLOT)
        bcol_verbs_lose(peer, VERBS_SEVERED, "rank %d sent a malformed greeting", peer->rank);
    if (!admit(peer)) {
        if (peer->fate == VERBS_SEVERED)
            bcol_verbs_notify(ep, peer->rank, severance(ep), false);
        return;
    }
    if ((peer->stage == VERBS_UNCONNECTED && !create_qps(peer)) ||
        (peer->stage == VERBS_CREATED && !connect_qps(peer, greeting)))
        return;
    if (greeting->stage >= VERBS_LISTENING)
        bcol_verbs_set_ready(peer);
    if (greeting->stage < VERBS_READY)
        send_greeting(peer);
    if (peer->stage == before)
        return;
    peer->admitted_at = lmi_now_ns();
    peer->next_greeting = peer->greeting_gap = 0;
    if (peer->stage != VERBS_READY)
        put_off(peer);
}
