/* An agent, its peers and their connections. The agent's lock guards all of it.
 *
 * Whatever happens to a peer only changes fields and marks the peer as changed. Connections and peers are freed, and
 * done() and failed() are called, later, when the agent settles. So no caller finds its objects gone. */
#ifndef NET_STATE_H
#define NET_STATE_H

#include "net/net.h"
#include "net/protocol/wire.h"
#include <stdatomic.h>

/* The best first. */
enum net_network_index { NET_BY_VERBS, NET_BY_HOST, NET_BY_OFI, NET_BY_TCP, NET_NETWORKS };

struct net_frame {
    struct net_frame *next;      /* among the peer's numbered frames */
    struct net_frame *next_out;  /* among those that its connection has yet to write */
    struct net_connection *conn; /* NULL until it is given one, and again if that is lost */
    uint64_t end;                /* the connection's count of bytes after it */
    size_t len;
    bool is_in_window;
    struct net_wire *wire;
    net_done_fn *done;
    void *arg;
    char *recalled;
    size_t count;
    struct iovec pieces[]; /* the first has the wire and the header */
};

/* A frame from its first byte until it is delivered. */
struct net_incoming {
    struct net_arrival arrival;
    struct net_incoming *next, *previous; /* by number */
    struct net_connection *conn;          /* the only one that may write its payload */
    struct net_wire wire;
    bool has_begun, is_complete;
    struct iovec spill;   /* holds a payload that came before its turn */
    size_t piece, offset; /* where the next byte goes */
    _Alignas(8) char header[];
};

enum net_stage {
    NET_AWAITS_HELLO,
    NET_AWAITS_CHALLENGE,
    NET_AWAITS_JOIN,
    NET_AWAITS_WELCOME,
    NET_AWAITS_CARD,
    NET_AWAITS_LINK,
    NET_AWAITS_BYTES,
    NET_UP
};

struct net_connection {
    struct net_stream *stream;
    struct net_agent *agent;
    struct net_peer *peer; /* NULL while it is a stranger's */
    struct net_connection *next;
    enum net_network_index network;
    enum net_stage stage;
    lmngr_status loss;                          /* once set, nothing more is read or written */
    bool is_ours;                               /* this end called */
    bool has_answer, owes_answer, came_by_host; /* of cards */
    uint32_t generation;
    unsigned nth;
    uint64_t nonces[2];

    /* Counts of bytes: confirmed <= written <= queued. */
    struct net_frame *first_out, *last_out;
    uint64_t queued, written, confirmed;
    uint64_t awaited; /* the end of the last frame that the peer will acknowledge */
    uint64_t asked;   /* `awaited` when an acknowledgement was last asked for at once */
    bool is_blocked;
    uint64_t sample_from, sample_to, sample_ns; /* a measurement of its speed, unless sample_to is 0 */

    struct net_wire wire;
    size_t have; /* bytes of the frame in hand */
    struct net_incoming *incoming;
    uint64_t received;
    unsigned owed_frames, owed_ticks; /* since the last acknowledgement */
    bool owes_ack, owes_ack_now;

    /* The detector's. A time of 0 means that it is not so now. */
    uint64_t seen_received, seen_progress;
    uint64_t heard_ns, pinged_ns, quiet_ns, silent_ns, witnessed_ns;
};

/* One rail to one peer. */
struct net_path {
    struct net_connection *conn; /* NULL unless it is up */
    uint64_t next_call_ns, silenced_ns, measured_ns;
    uint32_t generation;                /* the highest so far; a later connection replaces an earlier one */
    uint32_t ns_per_kib;                /* 0 until it is measured */
    uint8_t next_nth, refusals, rounds; /* of calling each place where the peer may be */
    uint8_t known_nth;                  /* 1 + the place that has answered before */
    uint8_t patience_shift;
    bool is_declined, is_absent; /* for good; the latter because one side lacks the rail */
    bool is_failing;             /* it has been noted as failed, and has not returned */
};

struct net_peer {
    struct net_agent *agent;
    void *slot;
    size_t holds;
    lmngr_status status;
    bool is_own_fault;

    struct net_connection *conns;
    struct net_connection *route; /* for short frames; NULL while nothing can carry them */
    unsigned route_rails;         /* connections that are up on its network */
    unsigned polls, heard_rail;

    /* first <= first_unsent, and no frame before `unassigned` lacks a connection. */
    struct net_frame *first, *last, *first_unsent, *unassigned;
    uint32_t next_number, acknowledged, left;
    size_t window_bytes;
    struct net_rma *first_rma, *last_rma;

    struct net_incoming *first_in, *last_in;
    uint32_t expected;
    size_t spilled;

    bool is_changed, is_on_agenda, has_fast_ticks, is_buried;
    bool wants_calls, wants_ticks; /* its paths, or its place on the agenda, need a look */
    bool has_sent, is_stalled, was_busy, had_tcp;
    bool is_gone; /* but what it sent through the host may yet be read */
    struct net_peer *next_changed, *next_on_agenda, *next_in_bucket;
    uint64_t key, session, known_session;
    uint64_t watched_ns, heard_ns, unreached_ns, stranded_ns, received_at_watch;
    lmngr_status trouble; /* why its last path was declined */
    bool is_own_trouble;
    char *why; /* the last thing that went wrong */
    struct net_address address;
    struct net_path paths[NET_NETWORKS][NET_MOST_RAILS];
};

struct net_rail_history {
    size_t failures, returns;
    char *first_reason;
};

struct net_agent {
    pthread_mutex_t lock;
    struct net_params params;
    lmcoll_p2p host;
    struct net_peer *first_changed;
    bool strangers_changed, is_forked;
    /* Transports: those that may carry frames, those of them that do so now, and those that make connections now. */
    unsigned carriers, routes, allowed;

    struct net_slot {
        struct net_network network;
        enum { NET_ABSENT, NET_DEFERRED, NET_OPEN } state;
        char *why_absent, *why_declined;
        bool has_reached; /* so a refusal means a death, and not a firewall */
        size_t declined;
        struct net_rail_history history[NET_MOST_RAILS];
    } slots[NET_NETWORKS];

    struct net_peer **buckets, *agenda;
    struct net_peer *forgotten; /* failed, and still held; by next_in_bucket */
    size_t bucket_count, peer_count;
    uint64_t sessions;
    struct net_connection *strangers; /* the newest first */
    /* A frame that is not numbered has arrived whole. */
    void (*take_control)(struct net_connection *conn, const struct net_wire *wire, const void *header);

    uint64_t timeout_ns, next_tick_ns;
    int epoll_fd; /* -1 if it has only the host, and so no use for the thread */
    atomic_uint polls, services;
    atomic_bool is_readable;
    /* The thread's; see thread.c. */
    int wake_fd; /* the thread's own; -1 until it serves the agent */
    _Atomic uint64_t wakes_ns;
    unsigned seen_polls, seen_services;
    struct net_agent *next;

    struct net_address address;
    struct iovec batch[NET_MOST_PIECES];
};

static inline unsigned net_transport_of(enum net_network_index network)
{
    return (unsigned)NET_VERBS << network;
}

static inline enum net_network_index net_index_of(unsigned transport)
{
    return (enum net_network_index)__builtin_ctz(transport / NET_VERBS);
}

static inline const struct net_driver *net_driver_of(const struct net_connection *conn)
{
    return conn->stream->network->driver;
}

static inline struct net_path *net_path_of(const struct net_connection *conn)
{
    return &conn->peer->paths[conn->network][conn->stream->rail];
}

static inline uint64_t net_patience_ns(const struct net_connection *conn)
{
    return net_driver_of(conn)->patience_ns << net_path_of(conn)->patience_shift;
}

static inline bool net_is_up(const struct net_connection *conn)
{
    return conn->stage == NET_UP && conn->loss == LMNGR_OK;
}

static inline bool net_is_alive(const struct net_peer *peer)
{
    return peer->status == LMNGR_OK && !peer->is_gone;
}

static inline void net_mark(struct net_peer *peer)
{
    if (peer->is_changed)
        return;
    peer->is_changed = true;
    peer->next_changed = peer->agent->first_changed;
    peer->agent->first_changed = peer;
}

/* ---- loss.c ---- */

/* Keeps the last error as the peer's latest trouble. */
void net_note_trouble(struct net_peer *peer);
/* Ends a connection, with the last error as the reason. `status` is as for net_events.lost. */
void net_lose(struct net_connection *conn, lmngr_status status);
/* Ends one that has merely been replaced. */
void net_drop(struct net_connection *conn);
/* Ends the connection of a peer that has sent what no agent sends, and gives that peer up. */
__attribute__((cold)) void net_reject(struct net_connection *conn, const char *what);
/* Notes for net_describe() that a rail has failed, unless that is known, with the last error as the reason. */
void net_note_rail_failure(struct net_peer *peer, enum net_network_index index, unsigned rail);

/* ---- output.c ---- */

/* Sends a frame that is not numbered. Without memory the connection is lost. */
void net_send_control(struct net_connection *conn, enum net_kind kind, const void *header, size_t len);
void net_send_fence(struct net_peer *peer, struct net_fence fence);
void net_flush(struct net_connection *conn);
void net_take_acknowledgement(struct net_connection *conn, const struct net_wire *wire);
/* After a connection has come up or gone. */
void net_choose_route(struct net_peer *peer);
/* Gives waiting frames to connections, writes them, and releases those that have arrived. */
void net_advance_output(struct net_peer *peer);
/* Before a connection is freed: its numbered frames wait for another. */
void net_reclaim_output(struct net_connection *conn);
/* After the peer's failure, and the end of its connections. */
void net_end_output(struct net_peer *peer);

/* ---- input.c ---- */

void net_input(struct net_connection *conn, const char *bytes, size_t len);
size_t net_input_room(const struct net_connection *conn, struct iovec *room, size_t most);
void net_input_placed(struct net_connection *conn, size_t len);
/* As their counterparts above. */
void net_reclaim_input(struct net_connection *conn);
void net_end_input(struct net_peer *peer);

/* ---- rma.c ---- */

void net_rma_finished(struct net_connection *conn, struct net_rma *rma, bool succeeded);
void net_advance_rma(struct net_peer *peer);

#endif
