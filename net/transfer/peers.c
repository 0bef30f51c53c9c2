/* Peers: connecting, handing their frames to whoever serves them, and their failure. */
#include "net/transfer/state.h"
#include <stdlib.h>
#include <string.h>

static lmngr_peer *peer_of(lmngr_agent *agent, struct net_peer *net)
{
    void **slot = net_peer_slot(net);
    if (*slot)
        return *slot;
    lmngr_peer *peer = malloc(sizeof *peer);
    if (!peer) {
        net_fail(net, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a peer"));
        return NULL;
    }
    *peer = (lmngr_peer){.agent = agent, .net = net, .holds = 1, .address = *net_peer_address(net)};
    TAILQ_INIT(&peer->unfinished);
    TAILQ_INIT(&peer->ready);
    STAILQ_INIT(&peer->awaiting);
    LIST_INSERT_HEAD(&agent->peers, peer, link);
    return *slot = peer;
}

void lmi_peer_drop(lmngr_peer *peer)
{
    if (--peer->holds > 0)
        return;
    free(peer->reason);
    free(peer);
}

lmngr_status lmi_peer_check(const lmngr_peer *peer)
{
    if (peer->net)
        return net_peer_status(peer->net);
    return LMI_FAIL(peer->failure, "%s", peer->reason ? peer->reason : "a peer has failed");
}

void lmi_peer_send(lmngr_peer *peer, const void *header, size_t len)
{
    if (!peer->net || net_peer_status(peer->net) != LMNGR_OK)
        return;
    lmngr_status status = net_send(peer->net, &(struct net_frame_params){.header = header, .header_len = len}, NULL);
    if (status != LMNGR_OK)
        net_fail(peer->net, status);
}

void lmi_peer_reply(lmngr_peer *peer, lmngr_status status)
{
    lmi_peer_send(peer, &(struct frame){.kind = REPLY, .status = status}, sizeof(struct frame));
}

void lmi_peer_reject(lmngr_peer *peer, const char *what)
{
    net_fail(peer->net, LMI_FAIL(LMNGR_ERR_PEER, "it sent %s", what));
}

/* ---- The network's callbacks ---- */

/* 0 for a header that is too short for its kind. */
static uint32_t kind_of(const struct net_arrival *arrival)
{
    const struct frame *frame = arrival->header;
    if (arrival->header_len < sizeof *frame || (frame->kind == OPEN && arrival->header_len < sizeof(struct open_frame)))
        return 0;
    return frame->kind;
}

static void frame_begins(struct net_peer *net, struct net_arrival *arrival)
{
    lmngr_peer *peer = peer_of(net_agent_arg(net), net);
    if (!peer)
        return;
    peer->has_answered = true;
    if (kind_of(arrival) == PUT)
        lmi_serve_put_begin(peer, arrival);
    else if (kind_of(arrival) == REPLY)
        lmi_reply_begin(peer, arrival);
    else if (kind_of(arrival) == NOTIFY)
        lmi_notification_begin(peer, arrival);
}

static void frame_ends(struct net_peer *net, struct net_arrival *arrival, lmngr_status status)
{
    lmngr_peer *peer = *net_peer_slot(net);
    const struct frame *frame = arrival->header;
    if (peer && kind_of(arrival) == NOTIFY) {
        lmi_notification_end(peer, arrival, status);
        return;
    }
    if (!peer || status != LMNGR_OK)
        return;
    peer->heard_tick = peer->agent->ticks;
    switch (kind_of(arrival)) {
    case HELLO:
        lmi_peer_reply(peer, LMNGR_OK);
        break;
    case OPEN:
        lmi_serve_open(peer, arrival->header);
        break;
    case PUT:
        lmi_serve_put_end(peer, arrival);
        break;
    case GET:
        lmi_serve_get(peer, arrival);
        break;
    case REPLY:
        lmi_reply_end(peer, arrival);
        break;
    case REVOKE:
        lmi_serve_revoke(peer, frame);
        break;
    case CLOSE:
    case REVOKED:
        lmi_serve_release(peer, frame);
        break;
    case CREDIT:
        peer->unread_sent -= lmi_min(frame->value, peer->unread_sent);
        break;
    default:
        lmi_peer_reject(peer, "a frame that is none of a transfer's; it may be a team's agent");
    }
}

/* Its process may live on, and even be copying, so a gate that is not empty stays with its region. */
static void peer_failed(struct net_peer *net)
{
    lmngr_peer *peer = *net_peer_slot(net);
    if (!peer)
        return;
    peer->failure = net_peer_status(net);
    peer->reason = strdup(lmngr_last_error());
    peer->net = NULL;
    *net_peer_slot(net) = NULL;
    LIST_REMOVE(peer, link);
    lmi_slices_flush(peer);
    for (lmngr_transfer *transfer = TAILQ_FIRST(&peer->unfinished), *next; transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, of_peer);
        lmi_transfer_abandon(transfer, lmi_peer_check(peer));
    }
    for (struct grant *grant = LIST_FIRST(&peer->grants), *next; grant; grant = next) {
        next = LIST_NEXT(grant, of_peer);
        grant->has_keys = false;
        lmi_grant_revoke(grant);
        lmi_grant_settle(grant, true);
    }
    for (lmngr_remote *remote = LIST_FIRST(&peer->remotes); remote; remote = LIST_NEXT(remote, of_peer))
        lmi_remote_revoke(remote);
    free(peer->landing);
    peer->landing = NULL;
    lmi_peer_drop(peer);
}

const struct net_handlers lmi_transfer_handlers = {frame_begins, frame_ends, peer_failed};

/* ---- Handles ---- */

static lmngr_status connect_locked(lmngr_agent *agent, const void *address, size_t len, uint64_t timeout_ms,
                                   lmngr_peer **connected)
{
    struct net_peer *net;
    lmngr_status status = net_find_peer(agent->net, address, len, &net);
    if (status != LMNGR_OK)
        return status;
    lmngr_peer *peer = (status = net_peer_status(net)) == LMNGR_OK ? peer_of(agent, net) : NULL;
    net_release(net);
    if (!peer)
        return status == LMNGR_OK ? LMNGR_ERR_NOMEM : status;
    peer->holds++;
    if ((status = lmi_transfer_ask(peer, NULL, timeout_ms)) == LMNGR_OK) {
        agent->holds++;
        *connected = peer;
        return LMNGR_OK;
    }
    if (peer->net && !peer->has_answered && peer->unfinished_count == 0)
        net_fail(peer->net, status);
    lmi_peer_drop(peer);
    return status;
}

lmngr_status lmngr_agent_connect(lmngr_agent *agent, const void *address, size_t len, uint64_t timeout_ms,
                                 lmngr_peer **peer)
{
    if (!agent || !address || !peer)
        return LMI_FAIL(LMNGR_ERR_ARG, "the agent, the address or the place for the peer is NULL");
    lmngr_status status = lmi_agent_enter(agent);
    if (status != LMNGR_OK)
        return status;
    status = connect_locked(agent, address, len, timeout_ms, peer);
    lmi_agent_unlock(agent);
    return status;
}

void lmngr_peer_release(lmngr_peer *peer)
{
    if (!peer || lmi_agent_is_inherited(peer->agent))
        return;
    lmngr_agent *agent = peer->agent;
    lmi_agent_lock(agent);
    lmi_peer_drop(peer);
    lmi_agent_unlock(agent);
    lmi_agent_release(agent);
}

const char *lmngr_peer_name(const lmngr_peer *peer)
{
    return peer ? peer->address.name : "";
}

const void *lmngr_peer_address(const lmngr_peer *peer, size_t *len)
{
    if (len)
        *len = peer ? sizeof peer->address : 0;
    return peer ? &peer->address : NULL;
}
