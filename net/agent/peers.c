/* The table of an agent's peers, and the beginning and end of peers and their connections. */
#include "net/agent/agent.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_BUCKETS = 16 };

/* Keys are ranks or random, so their low bits spread well. */
static struct net_peer **bucket_of(const struct net_agent *agent, uint64_t key)
{
    return &agent->buckets[key & (agent->bucket_count - 1)];
}

struct net_peer *net_look_up(const struct net_agent *agent, uint64_t key)
{
    struct net_peer *peer = agent->buckets ? *bucket_of(agent, key) : NULL;
    while (peer && peer->key != key)
        peer = peer->next_in_bucket;
    return peer;
}

static void insert(struct net_peer *peer)
{
    peer->next_in_bucket = *bucket_of(peer->agent, peer->key);
    *bucket_of(peer->agent, peer->key) = peer;
}

static bool make_room(struct net_agent *agent)
{
    if (agent->peer_count < agent->bucket_count)
        return true;
    size_t old_count = agent->bucket_count, count = lmi_max(FIRST_BUCKETS, 2 * old_count);
    struct net_peer **old = agent->buckets, **buckets = calloc(count, sizeof(struct net_peer *));
    if (!buckets)
        return false;
    agent->buckets = buckets;
    agent->bucket_count = count;
    for (size_t i = 0; i < old_count; i++) {
        for (struct net_peer *peer = old[i], *next; peer; peer = next) {
            next = peer->next_in_bucket;
            insert(peer);
        }
    }
    free(old);
    return true;
}

/* The host's connection needs no call and no proof, so it exists from the start. */
static void connect_by_host(struct net_peer *peer)
{
    struct net_network *network = &peer->agent->slots[NET_BY_HOST].network;
    struct net_stream *stream;
    lmngr_status status = network->driver->connect(network, 0, &peer->address, 0, &stream);
    struct net_connection *conn = status == LMNGR_OK ? net_add_connection(peer->agent, peer, stream, NET_UP) : NULL;
    if (conn)
        net_bring_up(conn);
    else
        net_fail(peer, LMNGR_ERR_NOMEM);
    if (!conn && status == LMNGR_OK)
        network->driver->disconnect(stream);
}

struct net_peer *net_add_peer(struct net_agent *agent, uint64_t key, const struct net_address *address)
{
    struct net_peer *peer = make_room(agent) ? calloc(1, sizeof *peer) : NULL;
    if (!peer) {
        lmi_set_error("no memory for a connection to %s; free some", address->name);
        return NULL;
    }
    peer->agent = agent;
    peer->key = key;
    peer->address = *address;
    peer->session = ++agent->sessions;
    peer->next_number = peer->acknowledged = peer->left = peer->expected = NET_FIRST_NUMBER;
    peer->holds = 1; /* the table's */
    insert(peer);
    agent->peer_count++;
    if (agent->slots[NET_BY_HOST].state == NET_OPEN)
        connect_by_host(peer);
    return peer;
}

static void unlink_from(struct net_peer **entry, const struct net_peer *peer, size_t next_offset)
{
    while (*entry && *entry != peer)
        entry = (struct net_peer **)(void *)((char *)*entry + next_offset);
    if (*entry)
        *entry = *(struct net_peer **)(void *)((char *)*entry + next_offset);
}

void net_forget(struct net_peer *peer)
{
    if (net_look_up(peer->agent, peer->key) != peer)
        return;
    unlink_from(bucket_of(peer->agent, peer->key), peer, offsetof(struct net_peer, next_in_bucket));
    peer->agent->peer_count--;
}

lmngr_status net_find_peer(struct net_agent *agent, const void *bytes, size_t len, struct net_peer **found)
{
    struct net_address address;
    NET_TRY(net_address_read(bytes, len, &address));
    struct net_peer *peer = net_look_up(agent, address.id);
    if (peer && peer->status != LMNGR_OK && !net_is_team(agent)) {
        net_forget(peer);
        peer = NULL;
    }
    if (!peer && !(peer = net_add_peer(agent, address.id, &address)))
        return LMNGR_ERR_NOMEM;
    /* It may have another rank in a later team. */
    if (net_is_team(agent))
        memcpy(peer->address.name, address.name, sizeof address.name);
    net_hold(peer);
    *found = peer;
    return LMNGR_OK;
}

void net_hold(struct net_peer *peer)
{
    peer->holds++;
}

static void free_peer(struct net_peer *peer)
{
    struct net_agent *agent = peer->agent;
    if (peer->is_changed)
        unlink_from(&agent->first_changed, peer, offsetof(struct net_peer, next_changed));
    unlink_from(&agent->forgotten, peer, offsetof(struct net_peer, next_in_bucket));
    free(peer->why);
    free(peer);
}

void net_release(struct net_peer *peer)
{
    if (--peer->holds == 0)
        free_peer(peer);
}

void *net_agent_arg(const struct net_peer *peer)
{
    return peer->agent->params.arg;
}

void **net_peer_slot(struct net_peer *peer)
{
    return &peer->slot;
}

const struct net_address *net_peer_address(const struct net_peer *peer)
{
    return &peer->address;
}

unsigned net_route(const struct net_peer *peer)
{
    return peer->route ? net_transport_of(peer->route->network) : 0;
}

void net_mourn(struct net_peer *peer)
{
    if (!peer->paths[NET_BY_HOST][0].conn) {
        net_fail(peer, LMNGR_ERR_PEER);
        return;
    }
    net_note_trouble(peer);
    peer->is_gone = true;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (conn->network != NET_BY_HOST)
            net_drop(conn);
}

void net_bury(struct net_peer *peer)
{
    struct net_agent *agent = peer->agent;
    if (peer->is_buried)
        return;
    peer->is_buried = true;
    if (peer->is_on_agenda)
        unlink_from(&agent->agenda, peer, offsetof(struct net_peer, next_on_agenda));
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        net_drop(conn);
    while (peer->conns)
        net_free_connection(&peer->conns);
    net_end_input(peer);
    net_end_output(peer);
    net_advance_rma(peer);
    if (agent->params.handlers->failed)
        agent->params.handlers->failed(peer);
    if (net_is_team(agent))
        return;
    net_forget(peer);
    peer->next_in_bucket = agent->forgotten;
    agent->forgotten = peer;
    net_release(peer);
}

void net_free_peers(struct net_agent *agent)
{
    for (struct net_peer *peer = agent->forgotten, *next; peer; peer = next) {
        next = peer->next_in_bucket;
        free_peer(peer);
    }
    for (size_t i = 0; i < agent->bucket_count; i++) {
        for (struct net_peer *peer = agent->buckets[i], *next; peer; peer = next) {
            next = peer->next_in_bucket;
            free_peer(peer);
        }
    }
    free(agent->buckets);
}

/* ---- Connections ---- */

struct net_connection *net_add_connection(struct net_agent *agent, struct net_peer *peer, struct net_stream *stream,
                                          enum net_stage stage)
{
    struct net_connection *conn = malloc(sizeof *conn), **list = peer ? &peer->conns : &agent->strangers;
    if (!conn) {
        lmi_set_error("no memory for a connection; free some");
        return NULL;
    }
    *conn = (struct net_connection){
        .stream = stream,
        .agent = agent,
        .peer = peer,
        .next = *list,
        .network = (enum net_network_index)(NET_CONTAINER(stream->network, struct net_slot, network) - agent->slots),
        .stage = stage};
    if (peer) {
        peer->wants_ticks = true;
        net_mark(peer);
    }
    return *list = stream->owner = conn;
}

void net_free_connection(struct net_connection **entry)
{
    struct net_connection *conn = *entry;
    *entry = conn->next;
    net_reclaim_input(conn);
    net_reclaim_output(conn);
    net_driver_of(conn)->disconnect(conn->stream);
    free(conn);
}

void net_bring_up(struct net_connection *conn)
{
    struct net_peer *peer = conn->peer;
    struct net_slot *slot = &peer->agent->slots[conn->network];
    struct net_path *path = net_path_of(conn);
    for (struct net_connection *other = peer->conns; other; other = other->next)
        if (other != conn && net_path_of(other) == path)
            net_drop(other);
    /* A rail that answers the very next call was only slow, so it gets longer from now on. */
    bool was_slow = path->is_failing && lmi_now_ns() - path->silenced_ns < 4 * net_patience_ns(conn) && !path->rounds;
    slot->history[conn->stream->rail].returns += path->is_failing;
    *path = (struct net_path){.conn = conn,
                              .generation = net_is_before(path->generation, conn->generation) ? conn->generation
                                                                                              : path->generation,
                              .ns_per_kib = path->ns_per_kib,
                              .known_nth = conn->is_ours ? (uint8_t)(conn->nth + 1) : path->known_nth,
                              .patience_shift = was_slow ? (uint8_t)lmi_min(path->patience_shift + 1U, 6) : 0};
    slot->has_reached = true;
    conn->stage = NET_UP;
    peer->had_tcp |= conn->network == NET_BY_TCP;
    peer->wants_calls = peer->wants_ticks = true;
    net_choose_route(peer);
    net_mark(peer);
}

bool net_may_connect(const struct net_peer *peer, enum net_network_index index)
{
    const struct net_slot *slot = &peer->agent->slots[index];
    for (unsigned rail = 0; slot->state == NET_OPEN && rail < slot->network.rails; rail++)
        if (peer->paths[index][rail].conn || !peer->paths[index][rail].is_declined)
            return true;
    return slot->state == NET_DEFERRED;
}

/* RDMA needs another network to introduce it. */
static bool has_way(const struct net_peer *peer)
{
    bool is_introduced = peer->route != NULL;
    for (enum net_network_index index = NET_BY_HOST; index < NET_NETWORKS; index++) {
        if (!net_may_connect(peer, index))
            continue;
        if (peer->agent->carriers & net_transport_of(index))
            return true;
        is_introduced = true;
    }
    return is_introduced && net_may_connect(peer, NET_BY_VERBS);
}

void net_decline(struct net_peer *peer, enum net_network_index index, unsigned rail, lmngr_status status, bool is_own)
{
    struct net_slot *slot = &peer->agent->slots[index];
    struct net_path *path = &peer->paths[index][rail];
    path->is_declined = true;
    path->is_absent = status == LMNGR_ERR_NOT_FOUND;
    peer->wants_calls = true;
    net_mark(peer);
    if (rail == 0 || !path->is_absent) {
        net_note_trouble(peer);
        peer->trouble = path->is_absent ? LMNGR_ERR_UNSUPPORTED : status;
        peer->is_own_trouble = is_own;
    }
    if (rail == 0 && net_is_alive(peer) && peer->agent->carriers & net_transport_of(index) && slot->declined++ == 0)
        slot->why_declined = strdup(lmngr_last_error());
    if (has_way(peer) || peer->status != LMNGR_OK)
        return;
    net_fail(peer, LMI_FAIL(peer->trouble, "%s", peer->why ? peer->why : lmngr_last_error()));
    peer->is_own_fault = peer->is_own_trouble;
}
