/* Decides when to connect to a peer on each rail, and what it means if that fails.
 *
 * A round calls each place where the peer may be, a little apart, until one answers as that peer. Rounds are repeated
 * for as long as the peer is wanted, so a rail that returns is taken back. */
#include "net/agent/agent.h"

#define BETWEEN_PLACES (100 * NET_MS)
#define BETWEEN_ROUNDS (20 * NET_MS)

bool net_is_wanted(const struct net_peer *peer, uint64_t now_ns)
{
    /* Outside a team, a peer that has lost its connections must be found dead, or it would never be freed. */
    return net_is_alive(peer) &&
           (peer->first || peer->first_rma || now_ns < peer->watched_ns || (!net_is_team(peer->agent) && !peer->route));
}

static bool has_connection(const struct net_peer *peer, enum net_network_index index)
{
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        if (peer->paths[index][rail].conn)
            return true;
    return false;
}

/* A refusal could also be a firewall's, unless TCP is known to get through or is all that there is. */
static void take_refusal(struct net_peer *peer, enum net_network_index index)
{
    const struct net_agent *agent = peer->agent;
    bool has_other = agent->slots[NET_BY_HOST].state == NET_OPEN || agent->slots[NET_BY_OFI].state == NET_OPEN;
    if (index != NET_BY_TCP || has_connection(peer, index) ||
        (has_other && net_is_team(agent) && !agent->slots[index].has_reached))
        return;
    if (peer->known_session)
        lmi_set_error("%s has ended", peer->address.name);
    else
        lmi_set_error("%s has ended, or a firewall is in the way: %s", peer->address.name, peer->why ? peer->why : "");
    net_mourn(peer);
}

static void end_round(struct net_peer *peer, enum net_network_index index, unsigned rail, uint64_t now_ns)
{
    struct net_path *path = &peer->paths[index][rail];
    /* The first round may only have met the peer's own call. */
    if (path->rounds > 0 && has_connection(peer, index)) {
        lmi_set_error("%s", peer->why ? peer->why : "a call got no answer");
        net_note_rail_failure(peer, index, rail);
    }
    if (path->next_nth > 0 && path->refusals >= path->next_nth)
        take_refusal(peer, index);
    /* Linking an RDMA connection on a dead rail holds up the thread for a second, so that is tried seldom. */
    path->next_call_ns = now_ns + (BETWEEN_ROUNDS << lmi_min(path->rounds, index == NET_BY_VERBS ? 8 : 4));
    path->rounds = (uint8_t)lmi_min(path->rounds + 1U, UINT8_MAX);
    path->next_nth = path->refusals = 0;
}

static void free_lost(struct net_peer *peer)
{
    for (struct net_connection **entry = &peer->conns, *conn; (conn = *entry);) {
        if (conn->loss == LMNGR_OK) {
            entry = &conn->next;
            continue;
        }
        struct net_path *path = net_path_of(conn);
        if (conn->is_ours && conn->stage != NET_UP && !path->conn) {
            path->next_call_ns = 0;
            path->refusals = (uint8_t)(path->refusals + (conn->loss == LMNGR_ERR_NOT_FOUND));
            if (conn->loss == LMNGR_ERR_NOT_FOUND && path->known_nth == conn->nth + 1)
                take_refusal(peer, conn->network);
        }
        net_free_connection(entry);
    }
}

/* The furthest stage of the connections that are being made on the path; NET_AWAITS_HELLO if there is none. */
static enum net_stage stage_of(const struct net_peer *peer, const struct net_path *path)
{
    enum net_stage stage = NET_AWAITS_HELLO;
    for (const struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (conn->loss == LMNGR_OK && net_path_of(conn) == path && conn->stage > stage)
            stage = conn->stage;
    return stage;
}

static lmngr_status call(struct net_peer *peer, struct net_network *network, unsigned rail, struct net_path *path)
{
    struct net_stream *stream;
    NET_TRY(network->driver->connect(network, rail, &peer->address, path->next_nth, &stream));
    struct net_connection *conn =
        net_add_connection(peer->agent, peer, stream, network->driver->link ? NET_AWAITS_CARD : NET_AWAITS_CHALLENGE);
    if (!conn) {
        network->driver->disconnect(stream);
        return LMNGR_ERR_NOMEM;
    }
    conn->is_ours = true;
    conn->nth = path->next_nth;
    conn->generation = path->generation;
    (network->driver->link ? net_offer_card : net_say_hello)(conn);
    return LMNGR_OK;
}

static void advance_path(struct net_peer *peer, enum net_network_index index, unsigned rail, uint64_t now_ns)
{
    struct net_path *path = &peer->paths[index][rail];
    while (!path->conn && !path->is_declined && now_ns >= path->next_call_ns && net_is_alive(peer) &&
           stage_of(peer, path) <= NET_AWAITS_CHALLENGE) {
        path->generation += path->next_nth == 0;
        lmngr_status status = call(peer, &peer->agent->slots[index].network, rail, path);
        if (status == LMNGR_OK || status == LMNGR_ERR_PEER) {
            path->next_nth++;
            path->next_call_ns = status == LMNGR_OK ? now_ns + BETWEEN_PLACES : 0;
            if (status != LMNGR_OK)
                net_note_trouble(peer);
        } else if (status != LMNGR_ERR_NOT_FOUND || path->next_nth == 0) {
            net_decline(peer, index, rail, status, true);
        } else if (stage_of(peer, path) == NET_AWAITS_HELLO) {
            end_round(peer, index, rail, now_ns);
        } else {
            path->next_call_ns = now_ns + BETWEEN_PLACES;
        }
    }
}

/* Beside a network that needs no introduction, a team spends descriptors on TCP only for peers that keep it waiting. */
static bool needs_tcp(const struct net_peer *peer, uint64_t now_ns)
{
    const struct net_agent *agent = peer->agent;
    bool has_other = peer->paths[NET_BY_HOST][0].conn ||
                     (agent->slots[NET_BY_OFI].state == NET_OPEN && !peer->paths[NET_BY_OFI][0].is_declined);
    return !has_other || !net_is_team(agent) || peer->is_stalled || now_ns < peer->watched_ns;
}

/* Only a sender connects, since a card that goes through the host is read only by a peer that expects frames. */
static bool needs_verbs(const struct net_peer *peer)
{
    return peer->has_sent && net_courier(peer);
}

static void call_network(struct net_peer *peer, enum net_network_index index, uint64_t now_ns)
{
    struct net_agent *agent = peer->agent;
    if (!(agent->allowed & net_transport_of(index)) || (index == NET_BY_TCP && !needs_tcp(peer, now_ns)) ||
        (index == NET_BY_VERBS && !needs_verbs(peer)) ||
        (agent->slots[index].state == NET_ABSENT && peer->paths[index][0].is_declined))
        return;
    const struct net_network *network = net_use_network(agent, index);
    if (!network)
        net_decline(peer, index, 0, LMNGR_ERR_UNSUPPORTED, true);
    for (unsigned rail = 0; network && rail < network->rails; rail++)
        advance_path(peer, index, rail, now_ns);
}

void net_make_calls(struct net_peer *peer, uint64_t now_ns)
{
    peer->wants_calls = false;
    free_lost(peer);
    /* The far end of an agent's connection to itself has nobody to call. */
    if (peer->key != peer->address.id && !peer->conns)
        net_fail(peer, LMI_FAIL(LMNGR_ERR_PEER, "%s has closed its connection to itself", peer->address.name));
    if (peer->key != peer->address.id || !(net_is_wanted(peer, now_ns) || (net_is_alive(peer) && peer->was_busy)))
        return;
    peer->wants_ticks = true;
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++)
        call_network(peer, index, now_ns);
}

lmngr_status net_reach(struct net_peer *peer, unsigned transport)
{
    enum net_network_index index = net_index_of(transport);
    peer->wants_calls |= transport == NET_VERBS && !peer->has_sent;
    peer->has_sent |= transport == NET_VERBS;
    net_watch(peer);
    if (has_connection(peer, index))
        return LMNGR_OK;
    NET_TRY(net_peer_status(peer));
    return LMI_FAIL(net_may_connect(peer, index) ? LMNGR_PENDING : LMNGR_ERR_UNSUPPORTED, "%s does not answer%s%s",
                    peer->address.name, peer->why ? ": " : "", peer->why ? peer->why : "");
}
