/* The parts of an agent, each of which uses only those above it here. All need the agent's lock unless they say not. */
#ifndef NET_AGENT_H
#define NET_AGENT_H

#include "net/protocol/state.h"

/* How often a busy agent looks at its clocks. */
#define NET_TICK (5 * NET_MS)

static inline bool net_is_team(const struct net_agent *agent)
{
    return agent->params.size > 0;
}

/* ---- networks.c: the drivers ---- */

/* Opens what the agent's params ask for, and gives each driver `events`. */
lmngr_status net_open_networks(struct net_agent *agent, const struct net_events *events);
void net_close_network(struct net_agent *agent, enum net_network_index index);
/* Opens a deferred one. NULL if the agent lacks it, and the last error then says why. */
struct net_network *net_use_network(struct net_agent *agent, enum net_network_index index);

/* ---- peers.c: the table of peers, and their connections ---- */

struct net_peer *net_look_up(const struct net_agent *agent, uint64_t key);
/* NULL without memory. */
struct net_peer *net_add_peer(struct net_agent *agent, uint64_t key, const struct net_address *address);
void net_forget(struct net_peer *peer);
/* Ends all that a failed peer has, with the callbacks. It may be freed. */
void net_bury(struct net_peer *peer);
/* At the agent's end. */
void net_free_peers(struct net_agent *agent);
/* The peer has died or left, as the last error says. */
void net_mourn(struct net_peer *peer);

/* `peer` is NULL for a stranger. Gives NULL without memory, and the stream is then still the caller's. */
struct net_connection *net_add_connection(struct net_agent *agent, struct net_peer *peer, struct net_stream *stream,
                                          enum net_stage stage);
/* Makes it the one connection of its rail. */
void net_bring_up(struct net_connection *conn);
void net_free_connection(struct net_connection **entry);
/* Whether some rail of that network reaches the peer, or may yet. */
bool net_may_connect(const struct net_peer *peer, enum net_network_index index);
/* That rail will not reach the peer, as the last error says. Without another way the peer fails. */
void net_decline(struct net_peer *peer, enum net_network_index index, unsigned rail, lmngr_status status, bool is_own);

/* ---- handshake.c: proving the secret, and introducing streams that cannot listen ---- */

void net_say_hello(struct net_connection *conn);
/* The connection over which cards can reach the peer now, or NULL. */
struct net_connection *net_courier(const struct net_peer *peer);
void net_offer_card(struct net_connection *conn);
void net_take_link(struct net_connection *conn);
void net_take_control(struct net_connection *conn, const struct net_wire *wire, const void *header);

/* ---- calls.c: when and where to connect ---- */

/* Whether anything depends on the peer now. */
bool net_is_wanted(const struct net_peer *peer, uint64_t now_ns);
/* Frees its lost connections, and makes those that are due. */
void net_make_calls(struct net_peer *peer, uint64_t now_ns);

/* ---- detector.c: silent rails and dead peers ---- */

/* Looks at every peer on the agenda, and sets the time of the next tick. */
void net_tick(struct net_agent *agent, uint64_t now_ns);

/* ---- progress.c ---- */

extern const struct net_events net_events;
/* Takes in all that has happened. Only the program's threads may call the host. */
void net_serve(struct net_agent *agent, bool calls_host);
/* Before a sleep: how long it may last, unless the epoll descriptor ends it. */
uint64_t net_arm(struct net_agent *agent);

/* ---- thread.c; without the lock ---- */

lmngr_status net_thread_add(struct net_agent *agent);
void net_thread_remove(struct net_agent *agent);
/* Between these two the thread is inside no driver. */
void net_thread_pause(void);
void net_thread_resume(void);

#endif
