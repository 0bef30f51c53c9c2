/* The modules verbs, p2p, ofi and tcp: a team's links as frames between the agents of its ranks. They differ only in
 * the transports that their agent opens. The agent's lock guards all of this.
 *
 *   table.c    finds ports and links by the numbers in a frame
 *   message.c  a link's messages: eager within a window, and otherwise by rendezvous
 *   port.c     ports and links, and what becomes of them when a team fails or a rank leaves
 *   leaders.c  which ranks of a node drive its rails
 *   trial.c    times verbs against the host
 *   module.c   opening and joining */
#ifndef BCOL_NET_STATE_H
#define BCOL_NET_STATE_H

#include "bcol/modules.h"
#include "bcol/task.h"
#include "net/net.h"

enum frame_kind {
    FRAME_DATA = 1, /* a fragment of a message */
    FRAME_OFFER,    /* the message can be read from the sender's memory; a struct offer follows */
    FRAME_GRANT,    /* its receive has begun, so the rest may be sent */
    FRAME_TAKEN,    /* it has been read */
    FRAME_CREDIT,
    FRAME_WAITING, /* the sender is stuck in the call `len`, and wants to hear if the team ends */
    FRAME_CLOSED,
    FRAME_FAILED /* a struct notice follows */
};

enum {
    FRAME_EAGER = 1, /* it counts against the window */
    FRAME_ASKS = 2   /* the message does not fit the window, so the sender awaits a FRAME_GRANT */
};

struct frame_header {
    uint16_t kind, flags;
    uint32_t signature;
    uint64_t port;
    uint32_t number;   /* of the message on its link */
    uint32_t consumed; /* the window's bytes that the sender has finished with in the other direction */
    uint64_t len, offset;
};

struct offer {
    uint64_t addr;
    struct net_key key;
};

struct notice {
    lmcoll_failure failure;
    char reason[240];
};

/* A link is found by its port's number and its peer's id. A port has NO_PEER. */
#define NO_PEER UINT64_MAX

struct table_entry {
    struct table_entry *next;
    uint64_t number, peer_id;
};

struct table {
    struct table_entry **buckets;
    size_t bucket_count, count;
};

struct fragment {
    struct fragment *next;
    struct frame_header header;
    const char *bytes; /* in `copy`, or already in the receive's buffer */
    size_t len;
    _Alignas(16) char copy[];
};

struct net_link {
    lmcoll_link base;
    struct table_entry entry;
    struct net_port *port;
    struct net_peer *peer;
    int rank; /* the peer's in the first team, once this rank has opened the link */
    struct net_link *next;

    /* Positions in the window, modulo 2^32: credited <= sent, and reported <= consumed. */
    uint32_t sent, credited, consumed, reported;

    uint32_t out_number, last_frame;
    size_t eager_len;  /* of the message in hand */
    unsigned borrowed; /* frames that the agent sends from the message's own memory */
    bool is_granted, is_taken;
    lmngr_reg *offered;

    uint32_t in_number;
    char *room; /* NULL unless a receive is under way */
    size_t room_len;
    bool keeps_to_home_rail, is_cancelled;
    struct fragment *first, *last;
    struct frame_header question; /* a FRAME_ASKS or FRAME_OFFER that awaits its receive; otherwise its kind is 0 */
    struct offer offer;
    struct reading *reading;

    bool has_asked, is_awaited, is_closed; /* by FRAME_WAITING from here and from there, and by FRAME_CLOSED */
    uint64_t own_call, peers_call;
};

/* One that peers have used before this rank has started it has only its hub, entry, links and failure. */
struct net_port {
    lmcoll_port base;
    struct net_hub *hub;
    struct table_entry entry;
    struct net_link *links;
    bool has_failed, is_announced, is_started;
    struct notice notice;
    uint64_t listened_ns;
    int size;
    const int *ranks; /* NULL for the first team's */
};

/* Numbers are well mixed, so a recent one is likely to be here still. */
enum { CLOSED_PORTS = 1024 };

struct closed_port {
    uint64_t number;
    lmcoll_failure failure; /* its status is 0 unless the team failed */
};

enum { TRIAL_VERBS, TRIAL_HOST, TRIAL_WAYS };
enum { TRIAL_SHORT = 8, TRIAL_LONG = 256 << 10 };

/* Round trips between the slowest pair of nodes, by way. */
struct trial_figures {
    uint64_t short_ns[TRIAL_WAYS], long_ns[TRIAL_WAYS];
};

/* What every rank learns of every other. A module exchanges only as much of it as its transports need. */
struct rank_record {
    uint32_t token, max_tag;
    uint8_t has_host, wants_trial, rails;
    int16_t numa_node; /* -1 unless it is bound within one */
    int16_t rail_numa_nodes[NET_MOST_RAILS];
    struct net_address address;
};

struct rail_leaders {
    unsigned count;
    int local_ranks[NET_MOST_RAILS];
};

/* An agent and the ports that its frames go to. The endpoints of a team and of its predecessor share one. */
struct net_hub {
    struct net_agent *agent;
    struct table table;
    struct closed_port closed[CLOSED_PORTS];
    bool had_failure;
    int holders, stayers; /* its endpoints, and those of them that have not begun to leave */
};

struct net_endpoint {
    lmcoll_endpoint base;
    const lmcoll_setup *setup;
    struct net_hub *hub;
    struct net_agent *agent; /* the hub's */
    unsigned transport;
    bool has_host, has_sockets, has_leader_for_each_rail;
    char *records; /* by rank, each of `record_len`; NULL if the host finds every peer */
    size_t record_len;
    struct rail_leaders *rail_leaders; /* by node; NULL without verbs */
    struct joining *joining;
    struct trial_figures figures; /* zero if there was no trial */
    uint64_t draining_ns;         /* when it began to leave, or 0 */
    bool is_last;                 /* no other endpoint of the hub was staying then */
};

static inline struct net_endpoint *endpoint_of(const struct net_port *port)
{
    return (struct net_endpoint *)port->base.endpoint;
}

/* ---- table.c ---- */

bool bcol_net_table_open(struct table *table);
struct net_port *bcol_net_find_port(const struct table *table, uint64_t number);
struct net_link *bcol_net_find_link(const struct table *table, uint64_t number, const struct net_peer *peer);
void bcol_net_enter(struct table *table, struct table_entry *entry);
void bcol_net_remove(struct table *table, const struct table_entry *entry);

/* ---- message.c. The module's callbacks take the lock, and the rest need it. ---- */

lmngr_status bcol_net_send(lmcoll_message *message);
lmngr_status bcol_net_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_net_release(lmcoll_message *message);
void bcol_net_cancel(lmcoll_message *message);
bool bcol_net_has_arrival(lmcoll_link *base);

/* Sends a frame with no payload. If it cannot, the peer has failed. */
void bcol_net_tell(struct net_peer *peer, const struct frame_header *header, const void *body, size_t len);
/* A frame of a message, or an answer to one. The link is NULL in the second if its port has been closed. */
void bcol_net_begin_frame(struct net_link *link, struct net_arrival *arrival);
void bcol_net_end_frame(struct net_link *link, struct net_arrival *arrival, lmngr_status status);
/* Afterwards nothing touches the buffers of its messages, and it keeps no fragment. */
void bcol_net_abandon(struct net_link *link);

/* ---- port.c ---- */

extern const struct net_handlers bcol_net_handlers;

/* With the lock. The agent keeps a team's peers to its end. */
lmngr_status bcol_net_peer(struct net_endpoint *endpoint, int rank, struct net_peer **peer);
void bcol_net_free_ports(struct net_hub *hub);

lmngr_status bcol_net_port_open(lmcoll_endpoint *endpoint, const struct bcol_port_setup *setup, lmcoll_port **opened);
lmngr_status bcol_net_port_start(lmcoll_port *base, uint64_t number);
void bcol_net_port_close(lmcoll_port *base);
void bcol_net_fail(lmcoll_port *base, lmcoll_failure failure);
lmngr_status bcol_net_link_open(lmcoll_port *base, int member, lmcoll_link **opened);
void bcol_net_link_close(lmcoll_link *link);
bool bcol_net_broken(lmcoll_link *base, lmcoll_failure *failure);
uint64_t bcol_net_compare_calls(lmcoll_link *base, uint64_t call);

/* ---- leaders.c ---- */

/* Gives each rail in turn a local rank of its own, on the rail's NUMA node if one is left there. */
struct rail_leaders bcol_net_match_rails(const int16_t *rail_numa_nodes, unsigned rails, const int16_t *rank_numa_nodes,
                                         int ranks);
/* Sets endpoint->rail_leaders, and the agent's home rail. */
lmngr_status bcol_net_choose_leaders(struct net_endpoint *endpoint, const char *records);
size_t bcol_net_carriers(lmcoll_endpoint *base, int node, int *local_ranks, size_t room);

/* ---- trial.c ---- */

struct trial;
/* `partner` is the rank to time round trips with, or -1. */
lmngr_status bcol_net_trial_open(struct net_endpoint *endpoint, int partner, struct trial **opened);
/* All ranks call it until it stops giving LMNGR_PENDING, and then have the same figures. One whose verbs do not work
 * still takes its part, so that no other is left waiting. */
lmngr_status bcol_net_trial_run(struct trial *trial);
void bcol_net_trial_close(struct trial *trial);

#endif
