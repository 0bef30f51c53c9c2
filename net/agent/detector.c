/* Finds silent rails and dead peers, for every driver.
 *
 * A connection is quiet while it awaits an answer and gets none. That alone proves nothing, as the peer may be stopped
 * or busy. It is closed, so that its frames go another way, if the peer meanwhile answers twice on another connection,
 * or if the driver finds the far machine silent. A peer is dead when no connection has reached its machine for the
 * timeout, or when that machine refuses a call; see calls.c for the latter. */
#include "net/agent/agent.h"

#define SLOW_TICK (100 * NET_MS)
#define BETWEEN_PINGS NET_SECOND
#define LONGEST_SILENCE (2 * NET_SECOND)
#define FIRST_CALL_SILENCE (250 * NET_MS)
#define LONGEST_INTRODUCTION (8 * NET_SECOND)
#define LONGEST_STRANGER (10 * NET_SECOND)

void net_watch(struct net_peer *peer)
{
    /* All that a dead peer sent through the host has been read once two looks find nothing new. */
    const struct net_connection *host = peer->paths[NET_BY_HOST][0].conn;
    if (peer->is_gone && host && peer->received_at_watch == host->received + 1)
        net_fail(peer, LMNGR_ERR_PEER);
    peer->received_at_watch = peer->is_gone && host ? host->received + 1 : 0;
    peer->watched_ns = lmi_now_ns() + NET_SECOND;
    peer->wants_calls |= !peer->is_on_agenda;
    net_mark(peer);
}

static uint64_t since(uint64_t *start_ns, bool holds, uint64_t now_ns)
{
    *start_ns = !holds ? 0 : *start_ns ? *start_ns : now_ns;
    return holds ? now_ns - *start_ns : 0;
}

static bool is_watchable(const struct net_connection *conn)
{
    return conn->loss == LMNGR_OK && conn->network != NET_BY_HOST;
}

static bool awaits_answer(const struct net_connection *conn)
{
    return conn->stage != NET_UP || conn->confirmed < conn->awaited;
}

static void observe(struct net_connection *conn, uint64_t now_ns)
{
    bool is_heard = conn->received != conn->seen_received;
    if (is_heard)
        conn->heard_ns = conn->peer->heard_ns = now_ns;
    if (is_heard || conn->stream->progress != conn->seen_progress || !awaits_answer(conn))
        conn->quiet_ns = conn->witnessed_ns = conn->silent_ns = 0;
    conn->seen_received = conn->received;
    conn->seen_progress = conn->stream->progress;
    since(&conn->quiet_ns, awaits_answer(conn), now_ns);
    /* An acknowledgement waits one tick for a frame to travel with. */
    if (conn->stage == NET_UP && conn->owes_ack && conn->owed_ticks++ > 0)
        net_send_control(conn, NET_ACK, NULL, 0);
}

static void ping(struct net_connection *conn, uint64_t now_ns)
{
    conn->pinged_ns = now_ns;
    if (!conn->first_out)
        net_send_control(conn, NET_PING, NULL, 0);
}

/* Asks the other connections, and tells whether the peer has answered on them at two times a patience apart. */
static bool is_outlived(struct net_connection *conn, uint64_t now_ns)
{
    uint64_t patience_ns = net_patience_ns(conn), heard_ns = 0;
    for (struct net_connection *other = conn->peer->conns; other; other = other->next) {
        if (other == conn || !is_watchable(other) || other->stage != NET_UP)
            continue;
        heard_ns = lmi_max(heard_ns, other->heard_ns);
        if (!awaits_answer(other))
            ping(other, now_ns);
    }
    if (!conn->witnessed_ns && heard_ns >= conn->quiet_ns + patience_ns)
        conn->witnessed_ns = heard_ns;
    return conn->witnessed_ns && heard_ns >= conn->witnessed_ns + patience_ns;
}

/* A stream backs off while its packets are lost, so a new one gets through sooner once the outage ends. */
static uint64_t longest_silence(const struct net_connection *conn)
{
    uint64_t ns =
        conn->stage == NET_UP ? LONGEST_SILENCE : FIRST_CALL_SILENCE << lmi_min(net_path_of(conn)->rounds / 2U, 2);
    return lmi_max(ns, 8 * net_driver_of(conn)->patience_ns);
}

static void judge_connection(struct net_connection *conn, uint64_t now_ns)
{
    const struct net_driver *driver = net_driver_of(conn);
    struct net_peer *peer = conn->peer;
    uint64_t quiet_ns = conn->quiet_ns ? now_ns - conn->quiet_ns : 0;
    if (quiet_ns < net_patience_ns(conn))
        return;
    if (driver->link && conn->stage != NET_UP) {
        if (quiet_ns > LONGEST_INTRODUCTION && !conn->came_by_host)
            net_lose(conn, LMI_FAIL(LMNGR_ERR_PEER, "%s did not answer over %s", peer->address.name, driver->name));
        return;
    }
    peer->is_stalled = true;
    bool is_silent = !driver->is_silent || driver->is_silent(conn->stream);
    if (since(&conn->silent_ns, is_silent, now_ns) < longest_silence(conn) &&
        (conn->stage != NET_UP || !is_outlived(conn, now_ns)))
        return;
    lmi_set_error("%s did not answer over %s for %.0f ms", peer->address.name, driver->name, (double)quiet_ns / 1e6);
    if (conn->stage == NET_UP) {
        net_path_of(conn)->silenced_ns = now_ns;
        net_note_rail_failure(conn->peer, conn->network, conn->stream->rail);
    }
    net_lose(conn, LMNGR_ERR_PEER);
}

static void judge_peer(struct net_peer *peer, bool is_wanted, uint64_t now_ns)
{
    /* The host cannot tell, so it vouches for the peer unless TCP has been able to. */
    bool is_reached = peer->paths[NET_BY_HOST][0].conn && !peer->had_tcp, is_answering = false;
    for (const struct net_connection *conn = peer->conns; conn; conn = conn->next) {
        if (!is_watchable(conn) || conn->silent_ns)
            continue;
        is_reached |= conn->stage == NET_UP;
        /* The machine has taken the call, and the process may be stopped. */
        is_answering |= conn->stage < NET_AWAITS_CARD && net_driver_of(conn)->is_silent;
    }
    uint64_t timeout_ns = peer->agent->timeout_ns;
    bool is_stranded = peer->first && !peer->route && now_ns - peer->heard_ns < 3 * BETWEEN_PINGS;
    if ((since(&peer->unreached_ns, is_wanted && !is_reached, now_ns) < timeout_ns || is_answering) &&
        since(&peer->stranded_ns, is_wanted && is_stranded, now_ns) < timeout_ns)
        return;
    lmi_set_error("no answer from %s for %g s%s%.200s%s; if it lives, the network is down, and a longer "
                  "LMNGR_VERBS_TIMEOUT would have waited",
                  peer->address.name, (double)timeout_ns / 1e9, peer->why ? " (" : "", peer->why ? peer->why : "",
                  peer->why ? ")" : "");
    net_mourn(peer);
}

/* Gives the time until the peer's next tick, or UINT64_MAX if it needs none. */
static uint64_t tick_peer(struct net_peer *peer, uint64_t now_ns)
{
    bool is_wanted = net_is_wanted(peer, now_ns);
    uint64_t next_ns = is_wanted ? SLOW_TICK : UINT64_MAX, heard_ns = peer->heard_ns;
    peer->is_stalled = false;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (is_watchable(conn))
            observe(conn, now_ns);
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next) {
        if (!is_watchable(conn))
            continue;
        if (is_wanted && conn->stage == NET_UP &&
            now_ns - lmi_max(lmi_max(conn->heard_ns, conn->pinged_ns), conn->quiet_ns) > BETWEEN_PINGS)
            ping(conn, now_ns);
        judge_connection(conn, now_ns);
        if (conn->owes_ack || awaits_answer(conn))
            next_ns = lmi_min(next_ns, now_ns - conn->quiet_ns < NET_SECOND || !conn->quiet_ns ? NET_TICK : SLOW_TICK);
    }
    judge_peer(peer, is_wanted, now_ns);
    peer->was_busy = peer->heard_ns != heard_ns;
    net_make_calls(peer, now_ns);
    peer->wants_ticks = peer->was_busy = false;
    net_mark(peer);
    return peer->route ? next_ns : lmi_min(next_ns, is_wanted ? 4 * NET_TICK : UINT64_MAX);
}

void net_tick(struct net_agent *agent, uint64_t now_ns)
{
    uint64_t next_ns = agent->strangers ? NET_SECOND : UINT64_MAX;
    for (struct net_connection *conn = agent->strangers; conn; conn = conn->next)
        if (since(&conn->quiet_ns, true, now_ns) > LONGEST_STRANGER)
            net_drop(conn);
    for (struct net_peer **entry = &agent->agenda, *peer; (peer = *entry);) {
        uint64_t ns = net_is_alive(peer) ? tick_peer(peer, now_ns) : UINT64_MAX;
        next_ns = lmi_min(next_ns, ns);
        peer->is_on_agenda = ns != UINT64_MAX;
        peer->has_fast_ticks = ns == NET_TICK;
        if (peer->is_on_agenda)
            entry = &peer->next_on_agenda;
        else
            *entry = peer->next_on_agenda;
    }
    agent->next_tick_ns = next_ns == UINT64_MAX ? UINT64_MAX : now_ns + next_ns;
}
