/* Takes in what the drivers report, and settles the peers that it has changed. */
#include "net/agent/agent.h"

#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

enum { POLLS_PER_SERVICE = 16, EVENTS_AT_ONCE = 64, MOST_STRANGERS = 16 };

static void wake_thread_by(struct net_agent *agent, uint64_t ns)
{
    if (ns >= agent->wakes_ns || agent->wake_fd < 0)
        return;
    agent->wakes_ns = ns;
    eventfd_write(agent->wake_fd, 1);
}

static void tick_soon(struct net_agent *agent)
{
    agent->next_tick_ns = lmi_min(agent->next_tick_ns, lmi_now_ns() + NET_TICK);
    wake_thread_by(agent, agent->next_tick_ns);
}

/* ---- The drivers' events ---- */

/* Those that have not even shown a proof make room for each other. */
static bool accepted(struct net_stream *stream)
{
    struct net_agent *agent = NET_CONTAINER(stream->network->lock, struct net_agent, lock);
    size_t count = 0;
    for (struct net_connection *conn = agent->strangers; conn; conn = conn->next)
        if (conn->stage == NET_AWAITS_HELLO && conn->loss == LMNGR_OK && ++count >= MOST_STRANGERS)
            net_drop(conn);
    tick_soon(agent);
    return net_add_connection(agent, NULL, stream, NET_AWAITS_HELLO);
}

static void received(struct net_stream *stream, const char *bytes, size_t len)
{
    struct net_connection *conn = stream->owner;
    if (LMI_UNLIKELY(conn->stage == NET_AWAITS_BYTES && conn->loss == LMNGR_OK))
        net_bring_up(conn);
    net_input(conn, bytes, len);
}

static size_t room(struct net_stream *stream, struct iovec *pieces, size_t most)
{
    return net_input_room(stream->owner, pieces, most);
}

static void placed(struct net_stream *stream, size_t len)
{
    net_input_placed(stream->owner, len);
}

static void writable(struct net_stream *stream)
{
    struct net_connection *conn = stream->owner;
    conn->is_blocked = false;
    if (conn->peer)
        net_mark(conn->peer);
    else
        net_flush(conn);
}

static void lost(struct net_stream *stream, lmngr_status status)
{
    struct net_connection *conn = stream->owner;
    if (net_is_up(conn) && status == LMNGR_ERR_PEER && net_driver_of(conn)->link)
        net_note_rail_failure(conn->peer, conn->network, conn->stream->rail);
    net_lose(conn, status);
}

static void linked(struct net_stream *stream)
{
    if (stream->owner->loss == LMNGR_OK)
        net_take_link(stream->owner);
}

static void finished(struct net_stream *stream, void *token, bool succeeded)
{
    net_rma_finished(stream->owner, token, succeeded);
}

const struct net_events net_events = {accepted, received, room, placed, writable, lost, linked, finished};

/* ---- Settling ---- */

/* The host loses nothing, so its frames need an acknowledgement only for those that waited behind them. */
static void acknowledge(const struct net_peer *peer)
{
    struct net_connection *host = peer->paths[NET_BY_HOST][0].conn;
    if (host && host->owes_ack && peer->route && peer->route != host) {
        peer->route->owes_ack_now = true;
        host->owes_ack = false;
    }
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (conn->owes_ack_now && conn != host && net_is_up(conn))
            net_send_control(conn, NET_ACK, NULL, 0);
}

static void put_on_agenda(struct net_peer *peer)
{
    struct net_agent *agent = peer->agent;
    if (!peer->is_on_agenda) {
        peer->next_on_agenda = agent->agenda;
        agent->agenda = peer;
    }
    peer->is_on_agenda = peer->has_fast_ticks = true;
    tick_soon(agent);
}

static void settle_peer(struct net_peer *peer)
{
    if (LMI_UNLIKELY(peer->wants_calls) && peer->status == LMNGR_OK)
        net_make_calls(peer, lmi_now_ns());
    if (LMI_UNLIKELY(peer->status != LMNGR_OK)) {
        net_bury(peer);
        return;
    }
    net_advance_output(peer);
    if (peer->first_rma)
        net_advance_rma(peer);
    acknowledge(peer);
    if (peer->wants_ticks && !peer->has_fast_ticks && peer->agent->epoll_fd >= 0)
        put_on_agenda(peer);
    peer->wants_ticks = false;
}

static void settle(struct net_agent *agent)
{
    if (agent->is_forked)
        return;
    for (struct net_peer *peer; (peer = agent->first_changed);) {
        agent->first_changed = peer->next_changed;
        peer->is_changed = false;
        settle_peer(peer);
    }
    for (struct net_connection **entry = &agent->strangers; agent->strangers_changed && *entry;) {
        if ((*entry)->loss != LMNGR_OK)
            net_free_connection(entry);
        else
            entry = &(*entry)->next;
    }
    agent->strangers_changed = false;
    if (LMI_UNLIKELY(agent->slots[NET_BY_VERBS].network.needs_thread))
        wake_thread_by(agent, 0);
}

void net_lock(struct net_agent *agent)
{
    pthread_mutex_lock(&agent->lock);
}

/* The last error may be the one that the caller is about to return. */
static __attribute__((noinline)) void settle_keeping_error(struct net_agent *agent)
{
    char reason[LMI_ERROR_BYTES];
    memccpy(reason, lmngr_last_error(), '\0', sizeof reason);
    settle(agent);
    if (strcmp(reason, lmngr_last_error()) != 0)
        lmi_set_error("%s", reason);
}

void net_unlock(struct net_agent *agent)
{
    if (agent->first_changed || agent->strangers_changed)
        settle_keeping_error(agent);
    pthread_mutex_unlock(&agent->lock);
}

/* ---- Polling ---- */

static void count(atomic_uint *counter)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

static void poll_network(struct net_agent *agent, enum net_network_index index, struct net_stream *stream)
{
    struct net_slot *slot = &agent->slots[index];
    if (slot->state == NET_OPEN)
        slot->network.driver->poll(&slot->network, stream);
}

void net_serve(struct net_agent *agent, bool calls_host)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int ready = agent->epoll_fd < 0 ? 0 : epoll_wait(agent->epoll_fd, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < ready; i++) {
        struct net_watcher *watcher = events[i].data.ptr;
        watcher->ready(watcher, events[i].events);
    }
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++)
        if (index != NET_BY_HOST || calls_host)
            poll_network(agent, index, NULL);
    count(&agent->services);
    settle(agent);
    /* Unread input must not pass for silence. */
    uint64_t now_ns = agent->next_tick_ns == UINT64_MAX || ready == EVENTS_AT_ONCE ? 0 : lmi_now_ns();
    if (now_ns >= agent->next_tick_ns) {
        net_tick(agent, now_ns);
        settle(agent);
    }
}

/* A call on a connection where something is due is quicker than asking epoll first. The others are left to epoll. */
static void poll_peer(struct net_peer *peer, bool is_thorough)
{
    enum net_network_index route = peer->route ? peer->route->network : NET_BY_HOST;
    for (struct net_connection *conn = peer->conns; conn && route != NET_BY_HOST; conn = conn->next)
        if (conn->network == route && net_is_up(conn) &&
            (peer->route_rails == 1 || conn->stream->rail == peer->heard_rail || conn->have > 0 || conn->first_out ||
             conn->sample_to || peer->first_in || peer->first_rma))
            poll_network(peer->agent, route, conn->stream);
    const struct net_connection *host = peer->paths[NET_BY_HOST][0].conn;
    if (host && (route == NET_BY_HOST || is_thorough || peer->first_in || host->stream->pending > 0))
        poll_network(peer->agent, NET_BY_HOST, host->stream);
}

void net_progress(struct net_agent *agent, struct net_peer *peer)
{
    if (LMI_UNLIKELY(agent->is_forked))
        return;
    count(&agent->polls);
    bool is_thorough = !peer || !peer->route || ++peer->polls % POLLS_PER_SERVICE == 0 ||
                       atomic_load_explicit(&agent->is_readable, memory_order_relaxed);
    if (peer)
        poll_peer(peer, is_thorough);
    if (is_thorough) {
        atomic_store_explicit(&agent->is_readable, false, memory_order_relaxed);
        net_serve(agent, true);
    } else if (agent->first_changed) {
        settle(agent);
    }
}

uint64_t net_arm(struct net_agent *agent)
{
    uint64_t now_ns = lmi_now_ns(), ns = agent->next_tick_ns - lmi_min(now_ns, agent->next_tick_ns);
    for (struct net_slot *slot = agent->slots; slot < agent->slots + NET_NETWORKS; slot++)
        if (slot->state == NET_OPEN && slot->network.driver->arm)
            ns = lmi_min(ns, slot->network.driver->arm(&slot->network));
    return ns;
}

void net_sleep(struct net_agent *agent, uint64_t ns)
{
    net_lock(agent);
    ns = agent->is_forked ? ns : lmi_min(ns, net_arm(agent));
    net_unlock(agent);
    const struct timespec timeout = {(time_t)(ns / NET_SECOND), (long)(ns % NET_SECOND)};
    ppoll(&(struct pollfd){.fd = agent->epoll_fd, .events = POLLIN}, 1, &timeout, NULL);
    atomic_store_explicit(&agent->is_readable, true, memory_order_relaxed);
}
