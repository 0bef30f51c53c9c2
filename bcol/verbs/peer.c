/* Connections: a reliable queue pair on each rail, agreed by greetings between their two ends. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ACK_TIMEOUT = 15,   /* 134 ms, so that 7 tries take about a second */
    RETRIES = 6,        /* Soft-RoCE takes 7 to mean for ever */
    RETRY_FOR_EVER = 7, /* while the peer has no receive buffer */
    BUFFER_WAIT = 8,    /* 0.16 ms between those tries */
    PSN_MASK = 0xffffff
};

#define FIRST_GREETING_GAP (10 * VERBS_MS)
#define LAST_GREETING_GAP (500 * VERBS_MS)

struct verbs_peer *bcol_verbs_peer(struct verbs_endpoint *ep, int rank)
{
    if (!ep->peers[rank] && (ep->peers[rank] = malloc(sizeof(struct verbs_peer))))
        *ep->peers[rank] = (struct verbs_peer){.endpoint = ep, .rank = rank, .greeting_gap = FIRST_GREETING_GAP};
    return ep->peers[rank];
}

static void keep_rails(struct verbs_peer *peer, unsigned count)
{
    while (peer->rail_count > count)
        ibv_destroy_qp(peer->qps[--peer->rail_count]);
}

void bcol_verbs_peer_free(struct verbs_peer *peer)
{
    keep_rails(peer, 0);
    if (peer->ah)
        ibv_destroy_ah(peer->ah);
    free(peer->why);
    free(peer);
}

void bcol_verbs_lose(struct verbs_peer *peer, enum verbs_fate fate, const char *format, ...)
{
    if (peer->fate == VERBS_ALIVE) {
        va_list args;
        va_start(args, format);
        if (vasprintf(&peer->why, format, args) < 0)
            peer->why = NULL;
        va_end(args);
        peer->fate = fate;
        if (fate == VERBS_SEVERED) /* or it would take our silence for death */
            bcol_verbs_notify(peer,
                              (struct verbs_news){.kind = VERBS_FATE, .rank = peer->endpoint->rank, .what = (int)fate});
    }
    /* A farewell may still have to be acknowledged. */
    if (fate == VERBS_CLOSED || peer->flushed)
        return;
    peer->flushed = true;
    for (unsigned rail = 0; rail < peer->rail_count; rail++)
        ibv_modify_qp(peer->qps[rail], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

void bcol_verbs_explain(const struct verbs_peer *peer)
{
    if (peer->why)
        lmi_set_error("%s", peer->why);
    else
        lmi_set_error("the connection to rank %d is lost", peer->rank);
}

static void give_up(struct verbs_peer *peer, unsigned rail, const char *call)
{
    bcol_verbs_refused(&peer->endpoint->rails[rail], call);
    bcol_verbs_lose(peer, VERBS_SEVERED, "cannot connect to rank %d: %s", peer->rank, lmngr_last_error());
}

static struct ibv_qp *create_qp(struct verbs_rail *rail, uint32_t inline_len)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = rail->cq,
        .recv_cq = rail->cq,
        .srq = rail->srq,
        .cap = {.max_send_wr = VERBS_QUEUE_DEPTH, .max_send_sge = 2, .max_inline_data = inline_len},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    struct ibv_qp *qp = ibv_create_qp(rail->pd, &attr);
    if (qp)
        rail->inline_len = inline_len;
    return qp;
}

static bool create_qps(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    for (unsigned i = 0; i < ep->rail_count; i++) {
        /* No query tells how much a device takes inline. */
        if (!(peer->qps[i] = create_qp(&ep->rails[i], ep->rails[i].inline_len)) &&
            !(peer->qps[i] = create_qp(&ep->rails[i], sizeof(struct verbs_note)))) {
            give_up(peer, i, "ibv_create_qp");
            return false;
        }
        peer->rail_count++;
    }
    peer->stage = VERBS_CREATED;
    return true;
}

static int connect_qp(struct verbs_peer *peer, unsigned index, const struct verbs_route *to)
{
    const struct verbs_endpoint *ep = peer->endpoint;
    const struct verbs_rail *rail = &ep->rails[index];
    struct ibv_qp *qp = peer->qps[index];
    /* Probes are empty writes. No key that a peer is given allows any other. */
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = rail->port,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                               .ah_attr = bcol_verbs_path(rail, to),
                               .path_mtu = (enum ibv_mtu)lmi_min(rail->attr.active_mtu, to->mtu),
                               .dest_qp_num = to->qp_number,
                               .rq_psn = ep->addresses[peer->rank].token & PSN_MASK,
                               .sq_psn = ep->address.token & PSN_MASK,
                               .max_dest_rd_atomic = rail->reads,
                               .max_rd_atomic = (uint8_t)lmi_min(rail->reads, to->reads),
                               .min_rnr_timer = BUFFER_WAIT,
                               .timeout = ACK_TIMEOUT,
                               .retry_cnt = RETRIES,
                               .rnr_retry = RETRY_FOR_EVER};
    int error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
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

static bool connect_qps(struct verbs_peer *peer, const struct verbs_datagram *greeting)
{
    struct verbs_endpoint *ep = peer->endpoint;
    keep_rails(peer, greeting->rail_count);
    for (unsigned i = 0, count = 0; i < ep->rail_count; i++)
        if (ep->order[i] < peer->rail_count)
            peer->order[count++] = ep->order[i];
    /* Whole elements of any type. */
    size_t slot_size = lmi_align_down(lmi_min(ep->slot_size, greeting->slot_size), sizeof(struct verbs_header));
    peer->fragment_len = (uint32_t)(slot_size - sizeof(struct verbs_header));
    for (unsigned i = 0; i < peer->rail_count; i++) {
        if ((errno = connect_qp(peer, i, &greeting->rails[i])) != 0) {
            give_up(peer, i, "ibv_modify_qp");
            return false;
        }
    }
    peer->stage = VERBS_LISTENING;
    return true;
}

static bool send_greeting(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_datagram greeting = {
        .news.kind = VERBS_GREETING, .stage = peer->stage, .rail_count = peer->rail_count, .slot_size = ep->slot_size};
    for (unsigned i = 0; i < peer->rail_count; i++)
        greeting.rails[i] = bcol_verbs_route(&ep->rails[i], peer->qps[i]);
    return bcol_verbs_mail(peer, &greeting);
}

void bcol_verbs_greet(struct verbs_peer *peer)
{
    uint64_t now = lmi_now_ns();
    if (peer->fate != VERBS_ALIVE || peer->stage == VERBS_READY || now < peer->next_greeting)
        return;
    if ((peer->stage == VERBS_UNCONNECTED && !create_qps(peer)) || !send_greeting(peer))
        return;
    if (peer->greeting_gap > 4 * FIRST_GREETING_GAP)
        bcol_verbs_inquire(peer);
    /* The jitter keeps many ranks that greet one from overflowing its mailbox in step. */
    peer->next_greeting = now + peer->greeting_gap + now % peer->greeting_gap;
    peer->greeting_gap = lmi_min(2 * peer->greeting_gap, LAST_GREETING_GAP);
}

void bcol_verbs_greeted(struct verbs_peer *peer, const struct verbs_datagram *greeting)
{
    if (peer->fate != VERBS_ALIVE || (peer->endpoint->closing && peer->stage < VERBS_LISTENING))
        return;
    if (greeting->rail_count == 0 || greeting->rail_count > VERBS_MAX_RAILS || greeting->slot_size < VERBS_MIN_SLOT) {
        bcol_verbs_lose(peer, VERBS_SEVERED, "rank %d sent a malformed greeting", peer->rank);
        return;
    }
    if ((peer->stage == VERBS_UNCONNECTED && !create_qps(peer)) ||
        (peer->stage == VERBS_CREATED && !connect_qps(peer, greeting)))
        return;
    if (greeting->stage >= VERBS_LISTENING)
        peer->stage = VERBS_READY;
    if (greeting->stage < VERBS_READY)
        send_greeting(peer);
}
