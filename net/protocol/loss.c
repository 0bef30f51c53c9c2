/* Records that a connection or a peer is lost, and why. The agent acts on that when it settles. */
#include "net/protocol/state.h"

#include <stdlib.h>
#include <string.h>

void net_note_trouble(struct net_peer *peer)
{
    if (!net_is_alive(peer))
        return;
    free(peer->why);
    peer->why = strdup(lmngr_last_error());
}

void net_fail(struct net_peer *peer, lmngr_status status)
{
    if (peer->status != LMNGR_OK)
        return;
    net_note_trouble(peer);
    peer->status = status < 0 ? status : LMNGR_ERR_PEER;
    peer->is_own_fault = peer->status != LMNGR_ERR_PEER;
    net_mark(peer);
}

lmngr_status net_peer_status(const struct net_peer *peer)
{
    if (LMI_UNLIKELY(peer->agent->is_forked))
        return LMI_FAIL(LMNGR_ERR_STATE, "the connection to %s belongs to the process that this one was forked from",
                        peer->address.name);
    if (LMI_LIKELY(peer->status == LMNGR_OK))
        return LMNGR_OK;
    return peer->why ? LMI_FAIL(peer->status, "%s", peer->why)
                     : LMI_FAIL(peer->status, "the connection to %s is lost", peer->address.name);
}

bool net_is_own_fault(const struct net_peer *peer)
{
    return peer->is_own_fault;
}

static void end_connection(struct net_connection *conn, lmngr_status status)
{
    conn->loss = status;
    if (net_driver_of(conn)->stop)
        net_driver_of(conn)->stop(conn->stream);
    if (!conn->peer) {
        conn->agent->strangers_changed = true;
        return;
    }
    /* Writes that are still on their way could land after the frames that replace them. */
    if (conn->stage == NET_UP && net_driver_of(conn)->access && net_is_alive(conn->peer) &&
        conn->agent->allowed & net_transport_of(conn->network))
        net_send_fence(conn->peer, (struct net_fence){conn->stream->rail, conn->generation});
    if (net_path_of(conn)->conn == conn)
        net_path_of(conn)->conn = NULL;
    net_choose_route(conn->peer);
    conn->peer->wants_calls = true;
    net_mark(conn->peer);
}

void net_drop(struct net_connection *conn)
{
    if (conn->loss == LMNGR_OK)
        end_connection(conn, LMNGR_ERR_ABORTED);
}

void net_lose(struct net_connection *conn, lmngr_status status)
{
    struct net_peer *peer = conn->peer;
    if (conn->loss != LMNGR_OK)
        return;
    if (peer)
        net_note_trouble(peer);
    if (peer && status != LMNGR_ERR_PEER && status != LMNGR_ERR_NOT_FOUND)
        net_fail(peer, status);
    end_connection(conn, status);
}

void net_reject(struct net_connection *conn, const char *what)
{
    /* Until it has proved itself, it is just not the one that was called. */
    if (conn->stage < NET_AWAITS_WELCOME) {
        net_lose(conn, LMI_FAIL(LMNGR_ERR_NOT_FOUND, "another program answers at its address"));
        return;
    }
    net_fail(conn->peer,
             LMI_FAIL(LMNGR_ERR_PEER, "%s sent %s; it or the network is faulty", conn->peer->address.name, what));
    net_drop(conn);
}

void net_note_rail_failure(struct net_peer *peer, enum net_network_index index, unsigned rail)
{
    struct net_rail_history *history = &peer->agent->slots[index].history[rail];
    if (!peer->paths[index][rail].is_failing && history->failures++ == 0)
        history->first_reason = strdup(lmngr_last_error());
    peer->paths[index][rail].is_failing = true;
}
