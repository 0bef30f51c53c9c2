/* The verbs module's own state; docs/verbs.md describes the protocol.
 *
 * One lock guards an endpoint and all that hangs from it, and whoever holds it handles the completions of every
 * team. Functions here expect it held, unless they are the module's callbacks or open or close something.
 * Only the service thread sends datagrams and makes connections, and it drops the lock for calls that may block. */
#ifndef BCOL_VERBS_VERBS_H
#define BCOL_VERBS_VERBS_H

#include "bcol/verbs/bounds.h"
#include "bcol/verbs/lock.h"
#include "bcol/verbs/wire.h"
#include <lmngr/rcache.h>
#include <stdlib.h>

enum {
    VERBS_QUEUE_DEPTH = 32,       /* work requests under way to one peer on one rail */
    VERBS_NUDGES = 16,            /* and probes behind them, when they are overdue */
    VERBS_EAGER_LIMIT = 32 << 10, /* the longest message that is never offered */
    VERBS_MIN_SLOT = 256
};

#define VERBS_MS UINT64_C(1000000)
#define VERBS_TICK (100 * VERBS_MS)

/* What has arrived of a message and waits for its receive. It lies in a slot, or on the heap. */
struct verbs_fragment {
    struct verbs_slot *slot;
    const char *bytes; /* NULL for an offer */
    uint64_t left;
    uint32_t len, signature;
    unsigned rail;
    /* The rest is set only for an offer. arrived <= requested <= len */
    uint64_t remote_addr;
    uint32_t remote_key, local_key;
    uint32_t requested, arrived;
    char *destination; /* NULL until its receive has begun */
    char *overflow;    /* the destination, if the receive has too little room */
    bool direct;       /* the destination is registered */
    lmngr_reg *reg;
};

/* A piece of a pool block. Some receive on one rail; the rest are spare, to stage sends and reads. */
struct verbs_slot {
    char *addr;
    uint32_t keys[VERBS_MAX_RAILS];
    struct verbs_slot *next;
    struct verbs_fragment fragment;
};

/* A work request under way, and what to do when it ends. */
struct verbs_op {
    struct verbs_peer *peer; /* NULL while it is idle */
    struct verbs_op *next;
    struct verbs_slot *slot;
    unsigned *busy;                  /* counts it, for whoever waits for its end */
    struct verbs_fragment *fragment; /* that it reads `len` bytes of, from `offset` on */
    uint32_t offset, len;
};

struct verbs_rail {
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct verbs_op *idle_ops, *ops;
    size_t op_count;
    unsigned holdable; /* receive slots that fragments may still keep; the others always go straight back */
    uint32_t inline_len;

    char device[IBV_SYSFS_NAME_MAX], name[IBV_SYSFS_NAME_MAX + 4]; /* the name is device:port */
    uint8_t port, reads, most_retries, traffic_class, service_level;
    uint16_t pkey, pkey_index;
    bool is_down;
    struct ibv_port_attr attr;
    struct ibv_gid_entry gid;
    struct ibv_context *context, *events; /* the same, unless the first is the application's */
    struct ibv_pd *pd;
    lmngr_nc *nc;
    bool is_borrowed, in_pool; /* the pool had the context already; it keeps it for this module */
    size_t receives, max_receives, max_letters;
    lmngr_pool *more_receives;
    struct verbs_batch *batches;
};

/* The connection to a peer on one rail. */
struct verbs_path {
    struct ibv_qp *qp;
    unsigned queued;
    size_t reading; /* bytes */
    uint64_t completed, completed_at_tick;
    uint64_t stalled_since, next_nudge;
};

/* Another rank, from the first time that it matters until the endpoint closes. */
struct verbs_peer {
    struct verbs_endpoint *endpoint;
    int rank;
    enum verbs_stage stage;
    enum verbs_fate fate;
    size_t inline_limit; /* shorter messages go inline; 0 unless it is ready and alive */
    unsigned rail_count, home_rail;
    uint32_t fragment_len;    /* the most that both ends' slots hold */
    unsigned slots;           /* spare slots that it holds */
    unsigned pending, probes; /* its ops and deferred notes, and the probes among them */
    atomic_bool proven;       /* it is alive, and has answered on every rail; read without the lock */
    bool admitted;            /* it counts against the bound on peers */
    bool flushed;             /* its queue pairs are in the error state */
    bool announced;           /* a bulletin tells of its death */
    char *why;                /* it is not alive; may be NULL */
    uint64_t suspect_until;   /* if not 0: it refused a key, and has not been heard from since */
    uint64_t next_inquiry;
    unsigned unanswered; /* inquiries about it */

    struct verbs_route mailbox; /* its queue pair is 0 until it is known */
    uint32_t token;             /* its node's */
    struct ibv_ah *ah;
    int route_error; /* of the last attempt to resolve one of its addresses */
    uint64_t unresolved_since, next_resolution, next_greeting, greeting_gap, admitted_at;
    struct verbs_peer *next_on_agenda, *next_connected;
    struct verbs_path paths[VERBS_MAX_RAILS];
};

struct verbs_link {
    lmcoll_link base;
    struct verbs_endpoint *endpoint;
    struct verbs_port *port;
    struct verbs_peer *peer; /* NULL if this rank does without verbs */
    /* These belong to the port's thread, and need no lock. */
    struct verbs_host_link *host;
    bool sends_by_host, receives_by_host;

    uint32_t remote_port, member;
    bool hopeless; /* it did not move although all that a lost peer sent had been taken in */
    /* retired <= credited <= sent, and sent <= credited + VERBS_WINDOW, modulo 2^32 */
    uint32_t sent, credited, retired;
    unsigned offers, sends_busy;
    lmngr_reg *offered[VERBS_WINDOW];
    bool taken[VERBS_WINDOW];
    /* reported <= consumed */
    uint32_t consumed, reported;
    unsigned reads_busy;
    bool withdrawn;
    struct verbs_fragment *inbox[VERBS_WINDOW];
};

struct verbs_port {
    lmcoll_port base;
    lmcoll_port *host;
    uint32_t id;
    int size, self; /* self is -1 until the first link opens */
    const int *ranks;
    const uint32_t *ids;
    struct verbs_link **links; /* by member; made by the first use or arrival */
    bool failed;
    lmcoll_failure failure;
};

/* Its first rank, the leader, opens its devices at once, and tells others where the rest of its ranks are. */
struct verbs_node {
    int leader, ranks;
    uint32_t token;
    struct verbs_route mailbox;
    unsigned carrier_count;
    int carriers[VERBS_MAX_RAILS]; /* local ranks, by rail */
};

struct verbs_settings {
    uint64_t timeout_ns;
    size_t max_qps, trial, relaxed_ordering;
    int traffic_class, service_level, pkey; /* or VERBS_AUTO */
};

enum verbs_way { VERBS_BY_VERBS, VERBS_BY_HOST, VERBS_WAYS };
enum { VERBS_TRIAL_SHORT = 8, VERBS_TRIAL_LONG = 256 << 10 };

/* Round trips between the slowest pair of nodes, by way. */
struct verbs_figures {
    uint64_t short_ns[VERBS_WAYS], long_ns[VERBS_WAYS];
};

enum verbs_activity {
    VERBS_DORMANT, /* it has had no network work */
    VERBS_ACTIVE,
    VERBS_UNUSED /* its devices could not be opened, or lost the trial */
};

struct verbs_endpoint {
    lmcoll_endpoint base;
    int rank, size;
    unsigned rail_count, polled_rails;
    struct verbs_rail *rails;
    struct verbs_peer **peers; /* by rank */
    struct verbs_port **ports; /* by an id's low bits */
    struct verbs_deferred *deferred;
    uint32_t slot_size;
    struct verbs_lock lock;

    struct verbs_settings settings;
    const lmcoll_place *places;
    struct verbs_node *nodes;
    int node_count;
    int32_t *local_pids; /* a leader's, by local rank; 0 for one that it cannot see */
    unsigned home_rail;
    bool has_carrier_for_each_rail;
    bool watched, joined;
    lmcoll_endpoint *host; /* the other way, or NULL */
    struct verbs_join *join;
    struct verbs_figures figures; /* zero if there was no trial */

    pthread_mutex_t activation; /* guards these two; taken before the lock */
    _Atomic enum verbs_activity activity;
    char why_unused[LMI_ERROR_BYTES];
    char fault[LMI_ERROR_BYTES]; /* empty unless an adapter has failed */
    unsigned rails_chosen;

    size_t max_peers, max_registrations;
    size_t admitted, connected, turned_away;
    struct verbs_peer *agenda; /* admitted, and not yet proven or lost */
    struct verbs_peer *first_connected;

    lmngr_pool *pool;
    lmngr_block **blocks;
    size_t block_count;
    struct verbs_slot *slots, *spare;
    unsigned spare_count;
    lmngr_rcache *cache;
    size_t cache_bytes;
    size_t direct_limit; /* the longest message whose buffer is worth registering */
    bool no_monitor;
    size_t refusals; /* to register a buffer */
    char refusal[LMI_ERROR_BYTES];
    struct verbs_lingering *lingering;

    struct verbs_mailbox *mailbox;
    struct verbs_route own_mailbox;
    uint32_t last_receipt;
    struct verbs_notice *notices, *bulletins;

    int neighbours[2]; /* a leader's, in the ring of leaders */
    bool ring_wanted;  /* someone has asked since they were last probed */
    unsigned deaths;

    bool any_failed, closing, said_farewell, stopping;
    uint64_t closing_since;
    int wake_fd; /* -1 unless the service thread runs */
    pthread_t service;
};

static inline struct verbs_endpoint *verbs_endpoint_of(const struct verbs_port *port)
{
    return (struct verbs_endpoint *)port->base.endpoint;
}

static inline struct verbs_port **verbs_port_entry(struct verbs_endpoint *ep, uint32_t id)
{
    return &ep->ports[id & ((1U << LMCOLL_PORT_INDEX_BITS) - 1)];
}

static inline struct verbs_node *verbs_node_of(const struct verbs_endpoint *ep, int rank)
{
    return &ep->nodes[ep->places[rank].node];
}

static inline bool verbs_is_leader(const struct verbs_endpoint *ep, int rank)
{
    return ep->places[rank].local_rank == 0;
}

/* The leader of the node that is `steps` further round the ring than the rank's. */
static inline int verbs_leader_at(const struct verbs_endpoint *ep, int rank, int steps)
{
    return ep->nodes[(ep->places[rank].node + ep->node_count + steps) % ep->node_count].leader;
}

static inline bool verbs_is_gone(const struct verbs_peer *peer)
{
    return peer && (peer->fate == VERBS_DEAD || peer->fate == VERBS_CLOSED);
}

/* settings.c */
lmngr_status bcol_verbs_read_settings(struct verbs_settings *settings);

/* endpoint.c. Without the lock: opens the devices and starts the thread, unless that was done or has failed before. */
lmngr_status bcol_verbs_activate(struct verbs_endpoint *ep);
/* Closes the devices for good; the host carries everything. */
void bcol_verbs_leave_to_host(struct verbs_endpoint *ep);

/* describe.c */
void bcol_verbs_describe(lmcoll_endpoint *endpoint, char *text, size_t room);

/* nodes.c: what is known of the job's layout. */
lmngr_status bcol_verbs_nodes_open(struct verbs_endpoint *ep);
void bcol_verbs_introduce(const struct verbs_endpoint *ep, struct verbs_address *address);
lmngr_status bcol_verbs_nodes_learn(struct verbs_endpoint *ep, const struct verbs_address *addresses);
size_t bcol_verbs_carriers(lmcoll_endpoint *endpoint, int node, int *local_ranks, size_t room);

/* join.c and trial.c */
struct verbs_trial;
lmngr_status bcol_verbs_join(lmcoll_endpoint *endpoint, const void *addresses);
void bcol_verbs_join_free(struct verbs_endpoint *ep);
lmngr_status bcol_verbs_trial_open(struct verbs_endpoint *ep, struct verbs_trial **opened);
/* All ranks call it until it stops giving LMNGR_PENDING, and then have the same figures. One whose verbs do not work
 * still takes its part, so that no other is left waiting. */
lmngr_status bcol_verbs_trial_run(struct verbs_trial *trial, bool verbs_work, struct verbs_figures *figures);
void bcol_verbs_trial_close(struct verbs_trial *trial);

/* rail.c: devices. Closing also undoes an opening that failed halfway, here and below. */
lmngr_status bcol_verbs_rails_open(struct verbs_endpoint *ep);
/* In two steps, around the return of the blocks that their receive queues point into. */
void bcol_verbs_rails_stop(struct verbs_endpoint *ep);
void bcol_verbs_rails_close(struct verbs_endpoint *ep);
/* Words the failure of a verbs call from errno. */
lmngr_status bcol_verbs_refused(const struct verbs_rail *rail, const char *call);
struct ibv_qp *bcol_verbs_create_qp(const struct verbs_rail *rail, uint32_t inline_len, struct verbs_peer *peer);
struct verbs_route bcol_verbs_route(const struct verbs_rail *rail, const struct ibv_qp *qp);
struct ibv_ah_attr bcol_verbs_path(const struct verbs_rail *rail, const struct verbs_route *to);

/* memory.c: slots, and the registration of messages. */
lmngr_status bcol_verbs_reserve_blocks(struct verbs_endpoint *ep);
/* Whether the pool can be registered on `count` more rails. */
bool bcol_verbs_can_pin_pool(const struct verbs_endpoint *ep, unsigned count);
lmngr_status bcol_verbs_memory_open(struct verbs_endpoint *ep);
void bcol_verbs_memory_close(struct verbs_endpoint *ep);
/* As the number of peers calls for. Drops the lock meanwhile. */
void bcol_verbs_add_receives(struct verbs_endpoint *ep);
bool bcol_verbs_pool_key(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, uint32_t *key);
/* Drops the lock meanwhile. NULL if the range must be staged. */
struct ibv_mr *bcol_verbs_pin(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, unsigned access,
                              lmngr_reg **reg);
/* Gives back a withdrawn offer's registration only after a while, since a late read would break the connection. */
void bcol_verbs_unpin_later(struct verbs_endpoint *ep, lmngr_reg *reg);
void bcol_verbs_unpin_due(struct verbs_endpoint *ep, uint64_t now);

static inline int verbs_post_receive(const struct verbs_endpoint *ep, unsigned rail, struct verbs_slot *slot)
{
    struct ibv_sge piece = {(uintptr_t)slot->addr, ep->slot_size, slot->keys[rail]};
    struct ibv_recv_wr request = {.wr_id = (uintptr_t)slot, .sg_list = &piece, .num_sge = 1}, *bad;
    return ibv_post_srq_recv(ep->rails[rail].srq, &request, &bad);
}

/* mailbox.c: the datagram queue pair, on rail 0. For the service thread. */
lmngr_status bcol_verbs_mailbox_open(struct verbs_endpoint *ep);
void bcol_verbs_mailbox_close(struct verbs_endpoint *ep);
/* False if the queue is full now. Otherwise the datagram may still be lost. May drop the lock. */
bool bcol_verbs_mail(struct verbs_peer *peer, struct verbs_datagram *datagram);
/* The next datagram from a rank of this job. */
bool bcol_verbs_collect(struct verbs_endpoint *ep, struct verbs_datagram *datagram);
/* It becomes readable when mail comes. Rearming gives false if the device is gone. */
int bcol_verbs_mailbox_fd(const struct verbs_endpoint *ep);
bool bcol_verbs_mailbox_rearm(struct verbs_endpoint *ep);

/* peer.c: connections. */
struct verbs_peer *bcol_verbs_peer(struct verbs_endpoint *ep, int rank); /* NULL without memory */
void bcol_verbs_peers_free(struct verbs_endpoint *ep);
/* Has the service thread connect to the peer, if the bound allows. */
void bcol_verbs_connect(struct verbs_peer *peer);
/* For the service thread. Takes each connection that is being made one step on, and gives when the next is due. */
uint64_t bcol_verbs_attend(struct verbs_endpoint *ep);
void bcol_verbs_greeted(struct verbs_peer *peer, const struct verbs_datagram *greeting);
/* Loses the peer, unless the error may pass, as that of a lost ARP reply does, and the timeout has not. */
void bcol_verbs_route_failed(struct verbs_peer *peer, unsigned rail, const char *call, int error);
void bcol_verbs_set_ready(struct verbs_peer *peer);
bool bcol_verbs_answered_everywhere(const struct verbs_peer *peer);
/* Only the first fate sticks. Unless the peer has closed, all that is under way to it ends. */
__attribute__((cold, format(printf, 3, 4))) void bcol_verbs_lose(struct verbs_peer *peer, enum verbs_fate fate,
                                                                 const char *format, ...);
/* Sets the last error to why the peer is lost. */
void bcol_verbs_explain(const struct verbs_peer *peer);

/* queue.c: work requests and completions. */
static inline bool verbs_can_post(const struct verbs_peer *peer, unsigned rail)
{
    return peer->fate == VERBS_ALIVE && peer->paths[rail].queued < VERBS_QUEUE_DEPTH &&
           peer->endpoint->rails[rail].idle_ops;
}

void bcol_verbs_post_failed(struct verbs_op *op, unsigned rail, int error);

/* Needs verbs_can_post(). A failure loses the peer. */
static inline void verbs_post(struct verbs_peer *peer, unsigned rail, struct ibv_send_wr *request, struct verbs_op op)
{
    struct verbs_rail *owner = &peer->endpoint->rails[rail];
    struct verbs_op *posted = owner->idle_ops;
    struct ibv_send_wr *bad;
    owner->idle_ops = posted->next;
    op.peer = peer;
    *posted = op;
    peer->paths[rail].queued++;
    peer->pending++;
    if (op.busy)
        ++*op.busy;
    request->wr_id = (uintptr_t)posted;
    int error = ibv_post_send(peer->paths[rail].qp, request, &bad);
    if (LMI_UNLIKELY(error))
        bcol_verbs_post_failed(posted, rail, error);
}

/* NULL if the peer has its share. The op that is posted with it gives it back. */
struct verbs_slot *bcol_verbs_take_slot(struct verbs_peer *peer);
/* Sends now, or as soon as there is room. `busy` may be NULL. */
void bcol_verbs_post_note(struct verbs_peer *peer, unsigned rail, const struct verbs_note *note, unsigned *busy);
/* The peer's device answers, whatever its process is doing. Anything under way serves as well. */
void bcol_verbs_probe(struct verbs_peer *peer, unsigned rail);
/* At each tick: hastens the repeat of what was lost. */
void bcol_verbs_nudge(struct verbs_endpoint *ep, uint64_t now);
void bcol_verbs_poll(struct verbs_endpoint *ep);
/* Polls until *busy is 0, and gives up the connection if that takes longer than `patience_ns`. */
void bcol_verbs_settle(struct verbs_peer *peer, const unsigned *busy, uint64_t patience_ns);
/* Ends every connection, and all that is under way. */
__attribute__((cold)) void bcol_verbs_adapter_failed(struct verbs_endpoint *ep, unsigned rail, const char *how);
void bcol_verbs_drop_deferred(struct verbs_endpoint *ep);

/* link.c: ports and links. */
lmngr_status bcol_verbs_port_open(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                  const uint32_t *ids, lmcoll_port **port);
void bcol_verbs_port_close(lmcoll_port *base);
lmngr_status bcol_verbs_link_open(lmcoll_port *base, int member, lmcoll_link **opened);
void bcol_verbs_link_close(lmcoll_link *base);
/* Takes in a message of `len` bytes. True if a fragment keeps the slot. */
bool bcol_verbs_arrived(struct verbs_peer *peer, unsigned rail, struct verbs_slot *slot, uint32_t len);

static inline void verbs_fragment_free(struct verbs_endpoint *ep, struct verbs_fragment *fragment)
{
    if (LMI_LIKELY(fragment->slot)) {
        ep->rails[fragment->rail].holdable++;
        verbs_post_receive(ep, fragment->rail, fragment->slot);
        return;
    }
    lmngr_rcache_put(fragment->reg);
    free(fragment->overflow);
    free(fragment);
}

/* message.c */
lmngr_status bcol_verbs_send(lmcoll_message *message);
lmngr_status bcol_verbs_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_verbs_release(lmcoll_message *message);
void bcol_verbs_cancel(lmcoll_message *message);

/* A message's state. */
enum { VERBS_SENDING = 1, VERBS_STAGED = 2, VERBS_ON_HOST = 4 };

/* host.c: a link's messages over the host's network. All without the lock. A send or peek that gives LMNGR_OK may
 * instead have moved its direction of the link to verbs, where the message is then still to be begun. */
lmngr_status bcol_verbs_host_open(struct verbs_link *link, int member);
void bcol_verbs_host_close(struct verbs_link *link);
lmngr_status bcol_verbs_host_send(lmcoll_message *message);
lmngr_status bcol_verbs_host_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_verbs_host_release(lmcoll_message *message);
void bcol_verbs_host_cancel(lmcoll_message *message);

/* news.c: what ranks tell each other by datagram. */
/* Has the service thread send the news once, or else repeat it until it is confirmed or the timeout has passed. */
void bcol_verbs_notify(struct verbs_endpoint *ep, int rank, struct verbs_news news, bool repeat);
void bcol_verbs_publish(struct verbs_endpoint *ep, struct verbs_news bulletin);
/* NULL unless the team is known to have failed. */
const struct verbs_news *bcol_verbs_team_bulletin(const struct verbs_endpoint *ep, struct verbs_team team);
/* For the service thread. The second gives when the next notice is due. */
void bcol_verbs_read_mail(struct verbs_endpoint *ep);
uint64_t bcol_verbs_send_notices(struct verbs_endpoint *ep);
void bcol_verbs_news_free(struct verbs_endpoint *ep);

/* liveness.c: who lives. */
void bcol_verbs_watch_ring(struct verbs_endpoint *ep);
void bcol_verbs_farewell(struct verbs_peer *peer, const uint32_t neighbours[2]);
/* What this rank can vouch for; VERBS_ALIVE if it knows no better. */
enum verbs_fate bcol_verbs_known_fate(const struct verbs_peer *peer);
void bcol_verbs_hear_fate(struct verbs_peer *sender, struct verbs_peer *subject, int32_t fate);
bool bcol_verbs_broken(lmcoll_link *base, lmcoll_failure *failure);
void bcol_verbs_fail(lmcoll_port *base, lmcoll_failure failure);

/* service.c: the thread. */
lmngr_status bcol_verbs_service_start(struct verbs_endpoint *ep);
void bcol_verbs_service_stop(struct verbs_endpoint *ep);
void bcol_verbs_wake(const struct verbs_endpoint *ep);

#endif
