/* The verbs transport's own state; docs/verbs.md describes the protocol.
 *
 * One lock guards an endpoint and all that hangs from it, and whoever holds it handles the completions of every
 * team. Functions here expect it held, unless they open or close something. */
#ifndef BCOL_VERBS_VERBS_H
#define BCOL_VERBS_VERBS_H

#include "bcol/verbs/wire.h"
#include <lmngr/rcache.h>
#include <pthread.h>

enum {
    VERBS_QUEUE_DEPTH = 32, /* work requests under way to one peer on one rail */
    VERBS_RAIL_OPS = 256,   /* and to all peers */
    VERBS_MAX_RECEIVES = 32,
    VERBS_EAGER_LIMIT = 32 << 10, /* the longest message that is never offered */
    VERBS_MAX_SLOT = 8192,
    VERBS_MIN_SLOT = 256
};

#define VERBS_MS UINT64_C(1000000)

/* What has arrived of a message and waits for its receive. It lies in a slot, or on the heap. */
struct verbs_fragment {
    struct verbs_slot *slot;
    const char *bytes; /* NULL for an offer */
    uint64_t left;
    uint32_t len;
    unsigned rail;
    /* The rest is for an offer. arrived <= requested <= len */
    uint64_t remote_addr;
    uint32_t remote_key, local_key;
    uint32_t requested, arrived;
    bool placed, direct; /* its destination was considered; and is registered */
    lmngr_reg *reg;
};

/* A piece of a reserved pool block. Some receive on one rail; the rest are spare, to stage sends and reads. */
struct verbs_slot {
    char *addr;
    uint32_t keys[VERBS_MAX_RAILS];
    struct verbs_slot *next;
    struct verbs_fragment fragment;
};

/* A work request under way, and what to do when it ends. */
struct verbs_op {
    struct verbs_peer *peer;
    struct verbs_slot *slot;
    unsigned *busy;                  /* counts it, for a link whose message it touches */
    struct verbs_fragment *fragment; /* that it reads `len` bytes of, to `destination` */
    char *destination;
    uint32_t len;
    struct verbs_op *next;
};

struct verbs_rail {
    char name[IBV_SYSFS_NAME_MAX + 4]; /* device:port */
    uint8_t port;
    struct ibv_port_attr attr;
    struct ibv_gid_entry gid;
    uint8_t reads;
    uint32_t inline_len;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    lmngr_nc *nc;
    bool in_pool;
    unsigned holdable; /* receive slots that fragments may still keep; the others always go straight back */
    struct verbs_op *idle_ops, ops[VERBS_RAIL_OPS];
};

/* Another rank, from the first time that it matters until the endpoint closes. */
struct verbs_peer {
    struct verbs_endpoint *endpoint;
    int rank;
    enum verbs_stage stage;
    enum verbs_fate fate;
    char *why;              /* it is not alive; may be NULL */
    bool answered;          /* its device has, at least once */
    bool announced;         /* every rank is being told of its death */
    bool flushed;           /* its queue pairs are in the error state */
    uint64_t suspect_until; /* if not 0: it refused a key, and has not been heard from since */
    uint64_t next_greeting, greeting_gap;
    struct ibv_ah *ah;
    unsigned rail_count;
    uint8_t order[VERBS_MAX_RAILS]; /* nearest first */
    uint32_t fragment_len;          /* the most that both ends' slots hold */
    unsigned slots, pending;        /* spare slots that it holds; its ops and deferred notes */
    struct ibv_qp *qps[VERBS_MAX_RAILS];
    unsigned queued[VERBS_MAX_RAILS];
};

struct verbs_link {
    lmcoll_link base;
    struct verbs_port *port;
    struct verbs_peer *peer;
    uint32_t remote_port;
    bool hopeless; /* it did not move although all that a lost peer sent had been taken in */
    /* retired <= credited <= sent <= credited + VERBS_WINDOW, modulo 2^32 */
    uint32_t sent, credited, retired;
    unsigned offers, sends_busy;
    lmngr_reg *offered[VERBS_WINDOW];
    /* reported <= consumed */
    uint32_t consumed, reported;
    unsigned reads_busy;
    bool withdrawn;
    struct verbs_fragment *inbox[VERBS_WINDOW];
};

struct verbs_port {
    lmcoll_port base;
    uint32_t id;
    int size, self; /* self is -1 until the first link opens */
    const int *ranks;
    const uint32_t *ids;
    struct verbs_link **links; /* by member; made by the first use or arrival */
    bool failed;
    lmcoll_failure failure;
};

struct verbs_endpoint {
    lmcoll_endpoint base;
    pthread_mutex_t lock;
    int rank, size;
    struct verbs_address address, *addresses;
    struct verbs_peer **peers; /* by rank */
    struct verbs_port **ports; /* by an id's low bits */
    bool closing, any_failed;

    unsigned rail_count, rails_chosen;
    uint8_t order[VERBS_MAX_RAILS];
    struct verbs_rail *rails;
    struct verbs_deferred *deferred;

    lmngr_pool *pool;
    lmngr_block **blocks;
    size_t block_count;
    struct verbs_slot *slots, *spare;
    unsigned spare_count;
    uint32_t slot_size;
    lmngr_rcache *cache;
    size_t cache_bytes;
    size_t direct_limit; /* the longest message whose buffer is worth registering */
    size_t refusals;     /* to register a buffer */
    char refusal[LMI_ERROR_BYTES];
    struct verbs_lingering *lingering;

    struct verbs_mailbox *mailbox;
    struct verbs_notice *notices;
    uint32_t last_receipt;

    int stride, neighbours[2];
    unsigned deaths;
    int stop_fd; /* -1 unless the service thread runs */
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

/* NULL if it has closed since the peer learnt the id. */
static inline struct verbs_port *verbs_find_port(struct verbs_endpoint *ep, uint32_t id)
{
    struct verbs_port *port = *verbs_port_entry(ep, id);
    return port && port->id == id ? port : NULL;
}

/* Lets other threads and processes run, in a wait off the fast path. */
static inline void verbs_pause(struct verbs_endpoint *ep)
{
    pthread_mutex_unlock(&ep->lock);
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    pthread_mutex_lock(&ep->lock);
}

/* rail.c: devices. Closing also undoes an opening that failed halfway, here and below. */
lmngr_status bcol_verbs_rails_open(struct verbs_endpoint *ep);
/* In two steps, around the return of the blocks that their receive queues point into. */
void bcol_verbs_rails_stop(struct verbs_endpoint *ep);
void bcol_verbs_rails_close(struct verbs_endpoint *ep);
/* Words the failure of a verbs call from errno. */
lmngr_status bcol_verbs_refused(const struct verbs_rail *rail, const char *call);
struct verbs_route bcol_verbs_route(const struct verbs_rail *rail, const struct ibv_qp *qp);
struct ibv_ah_attr bcol_verbs_path(const struct verbs_rail *rail, const struct verbs_route *to);

/* memory.c: slots, and the registration of messages. */
unsigned bcol_verbs_affordable_rails(const struct verbs_endpoint *ep);
lmngr_status bcol_verbs_memory_open(struct verbs_endpoint *ep);
void bcol_verbs_memory_close(struct verbs_endpoint *ep);
int bcol_verbs_post_receive(struct verbs_endpoint *ep, unsigned rail, struct verbs_slot *slot);
bool bcol_verbs_pool_key(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, uint32_t *key);
/* Drops the lock meanwhile. NULL if the range must be staged. */
struct ibv_mr *bcol_verbs_pin(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, unsigned access,
                              lmngr_reg **reg);
/* Gives back a withdrawn offer's registration only after a while, since a late read would break the connection. */
void bcol_verbs_unpin_later(struct verbs_endpoint *ep, lmngr_reg *reg);
void bcol_verbs_unpin_due(struct verbs_endpoint *ep, uint64_t now);

/* mailbox.c: the datagram queue pair, on rail 0. */
lmngr_status bcol_verbs_mailbox_open(struct verbs_endpoint *ep);
void bcol_verbs_mailbox_close(struct verbs_endpoint *ep);
/* False if the queue is full now. */
bool bcol_verbs_mail(struct verbs_peer *peer, struct verbs_datagram *datagram);
/* The next datagram from a rank of this job. */
bool bcol_verbs_collect(struct verbs_endpoint *ep, struct verbs_datagram *datagram);
/* Without the lock: sleeps until mail comes or time is up. False once stop_fd is readable. */
bool bcol_verbs_await_mail(struct verbs_endpoint *ep, int timeout_ms);

/* peer.c: connections. */
struct verbs_peer *bcol_verbs_peer(struct verbs_endpoint *ep, int rank); /* NULL without memory */
void bcol_verbs_peer_free(struct verbs_peer *peer);
/* Called again and again until the peer is ready or lost. */
void bcol_verbs_greet(struct verbs_peer *peer);
void bcol_verbs_greeted(struct verbs_peer *peer, const struct verbs_datagram *greeting);
/* Only the first fate sticks. Unless the peer has closed, all that is under way to it ends. */
__attribute__((cold, format(printf, 3, 4))) void bcol_verbs_lose(struct verbs_peer *peer, enum verbs_fate fate,
                                                                 const char *format, ...);
/* Sets the last error to why the peer is lost. */
void bcol_verbs_explain(const struct verbs_peer *peer);

/* queue.c: work requests and completions. */
bool bcol_verbs_can_post(const struct verbs_peer *peer, unsigned rail);
/* NULL if the peer has its share. The op that is posted with it gives it back. */
struct verbs_slot *bcol_verbs_take_slot(struct verbs_peer *peer);
/* Needs bcol_verbs_can_post(). A failure loses the peer. */
void bcol_verbs_post(struct verbs_peer *peer, unsigned rail, struct ibv_send_wr *request, struct verbs_op op);
/* Sends now, or as soon as there is room. `busy` may be NULL. */
void bcol_verbs_post_note(struct verbs_peer *peer, unsigned rail, const struct verbs_note *note, unsigned *busy);
/* The peer's device answers, whatever its process is doing. */
void bcol_verbs_probe(struct verbs_peer *peer, unsigned rail);
void bcol_verbs_poll(struct verbs_endpoint *ep);
/* Polls until *busy is 0, and gives up the connection if that takes too long. */
void bcol_verbs_settle(struct verbs_peer *peer, const unsigned *busy);
void bcol_verbs_drop_deferred(struct verbs_endpoint *ep);

/* link.c: ports and links. */
lmngr_status bcol_verbs_port_open(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                  const uint32_t *ids, lmcoll_port **port);
void bcol_verbs_port_close(lmcoll_port *base);
lmngr_status bcol_verbs_link_open(lmcoll_port *base, int member, lmcoll_link **opened);
void bcol_verbs_link_close(lmcoll_link *link);
/* Takes in a message of `len` bytes. True if a fragment keeps the slot. */
bool bcol_verbs_arrived(struct verbs_peer *peer, unsigned rail, struct verbs_slot *slot, uint32_t len);
void bcol_verbs_fragment_free(struct verbs_endpoint *ep, struct verbs_fragment *fragment);
/* The caller sends it, so the credit in it counts as reported. */
struct verbs_header bcol_verbs_header(struct verbs_link *link, enum verbs_kind kind);

/* message.c: these take the lock themselves, as do those of link.c that the seam names. */
lmngr_status bcol_verbs_send(lmcoll_message *message);
lmngr_status bcol_verbs_peek(lmcoll_message *message, const char **bytes, size_t *len);
lmngr_status bcol_verbs_release(lmcoll_message *message);
void bcol_verbs_cancel(lmcoll_message *message);

/* watch.c: who lives, and the thread that keeps track. */
lmngr_status bcol_verbs_watch_start(struct verbs_endpoint *ep);
void bcol_verbs_watch_stop(struct verbs_endpoint *ep);
/* Handles datagrams, and sends the notices that are due. */
void bcol_verbs_read_mail(struct verbs_endpoint *ep);
/* Repeats the news until the peer confirms it or is gone. */
void bcol_verbs_notify(struct verbs_peer *peer, struct verbs_news news);
/* Asks those who were connected to it from the start whether it has gone. */
void bcol_verbs_inquire(struct verbs_peer *peer);
void bcol_verbs_farewell(struct verbs_peer *peer, const uint32_t neighbours[2]);
bool bcol_verbs_broken(lmcoll_link *base, lmcoll_failure *failure);
void bcol_verbs_fail(lmcoll_port *base, lmcoll_failure failure);

#endif
