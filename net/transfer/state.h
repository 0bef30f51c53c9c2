/* The objects of <lmngr/transfer.h>.
 *
 * The agent's lock guards every field that is not constant or atomic, and every function here needs it unless it says
 * otherwise. The network's callbacks hold it already. It is never held across a copy within the host. */
#ifndef NET_TRANSFER_STATE_H
#define NET_TRANSFER_STATE_H

#include "lmngr/core/ranges.h"
#include "net/transfer/gates.h"
#include "net/transfer/table.h"
#include "net/transfer/wire.h"
#include <lmngr/transfer.h>
#include <sys/queue.h>

TAILQ_HEAD(transfers, lmngr_transfer);

struct lmngr_agent {
    /* The lock is this and then the network's, whose callbacks hold only that. After the close it is this alone. */
    pthread_mutex_t outer_lock;
    struct net_agent *net;        /* NULL once closed */
    pthread_rwlock_t registering; /* taken before the lock; keeps the close away while a region is made or freed */
    lmngr_rcache *cache;          /* the network's; NULL if no rail has RDMA, and once closed */
    atomic_size_t holds;          /* its own handle, and those of its objects */
    bool is_closing;

    struct net_address address;
    uint64_t timeout_ms, node;
    unsigned forks;
    bool uses_single_copy;

    struct gates gates;
    struct table locals, remotes;
    struct lmi_ranges backings;
    LIST_HEAD(, lmngr_peer) peers; /* those that have not failed */

    /* The copier: the agent's thread, which does long copies within the host and times silent peers. */
    pthread_t copier;
    bool has_copier, copier_sleeps, is_ticking;
    _Atomic uint32_t copier_bell;
    uint64_t ticks;
    struct transfers copies; /* those with blocks that no thread has taken */

    int notification_fd, completion_fd;
    STAILQ_HEAD(, notification) notifications;
    struct transfers completions;
};

/* Shared memory in which regions lie. A peer on this host maps it once for all of them. */
struct backing {
    struct lmi_range range;
    size_t holds;
    lmngr_nc *shm;
    void *shm_handle; /* NULL if it is not shared */
    lmngr_shm_key key;
    lmngr_pool *pool; /* these two if the agent allocated it */
    lmngr_block *block;
};

enum region_stage { REGION_OPEN, REGION_REVOKING, REGION_REVOKED };

struct lmngr_local {
    lmngr_agent *agent;
    struct descriptor descriptor;
    lmngr_region memory; /* its len is the capacity */
    unsigned flags;
    size_t len;
    lmngr_pool *pool; /* if it grows with one */
    struct backing *backing;
    enum region_stage stage;

    struct extent *extents; /* from offset 0, as far as RDMA reaches it */
    struct registration {
        lmngr_reg *reg;
        bool is_own; /* not that of a region around this one */
        struct net_key local_key;
    } * registrations; /* one for each */
    size_t extent_count;

    LIST_HEAD(, grant) grants;
    LIST_HEAD(, lmngr_transfer) transfers; /* this process's own, while they are unfinished */
};

/* What a peer was given that reaches a region with no frame: a gate, keys or both. */
struct grant {
    lmngr_local *local;
    lmngr_peer *peer; /* held */
    uint64_t remote_id;
    bool has_keys, has_gate, is_revoked;
    uint32_t gate, generation;
    LIST_ENTRY(grant) of_local, of_peer;
};

/* A peer's backing, as this process has mapped it. */
struct mapping {
    struct lmi_range id; /* in the peer's `mappings` */
    lmngr_shm_key key;
    char *addr;
    size_t holds;
};

struct lmngr_peer {
    lmngr_agent *agent;
    struct net_peer *net; /* NULL once it has failed */
    size_t holds;         /* one of which is the connection's */
    struct net_address address;
    lmngr_status failure;
    char *reason;
    LIST_ENTRY(lmngr_peer) link;

    /* As the target of our transfers. */
    struct transfers unfinished, ready; /* the second have a frame or an RDMA slice to send */
    size_t unfinished_count;
    STAILQ_HEAD(, slice) awaiting; /* a REPLY each */
    size_t slices, slice_bytes;    /* on the network */
    size_t abandoned_puts;         /* of them; until they have landed, later blocks follow in frames */
    size_t unread_sent;            /* the cost of the notifications that it has not yet given credit for */
    uint64_t heard_tick;
    bool has_answered, has_awaited_rdma, is_pumping;
    LIST_HEAD(, lmngr_remote) remotes;
    struct lmi_ranges mappings;
    pid_t pid; /* 0 until single copy needs it */

    /* As an initiator. */
    LIST_HEAD(, grant) grants;
    lmngr_shm_key beacon;
    bool is_restartable;
    struct iovec *landing; /* the pieces of the PUT that is arriving */
    lmngr_status verdict;  /* on that PUT */
    size_t unread, credit; /* the cost of its notifications in our queue, and of those taken since the last CREDIT */
};

struct lmngr_remote {
    lmngr_peer *peer; /* held */
    size_t users;     /* unfinished transfers, and the thread that opens it */
    LIST_ENTRY(lmngr_remote) of_peer;
    uint64_t id;
    struct region_name name;
    lmngr_way wanted;
    struct opened_frame facts; /* constant once it is open, but for `len` */
    struct extent *extents;
    size_t extent_count, rma_slices;
    bool is_closed; /* its handle has been freed */
    bool is_revoked, owes_revoked;

    struct mapping *gates, *memory; /* either may be NULL */
    pid_t pid;                      /* 0 unless single copy works */
};

/* A transfer asks the owner about the region if it must, moves its blocks, and then sends its notification. */
enum transfer_stage { ASKING, COPYING, SENDING, NOTIFYING, FINISHED };

struct lmngr_transfer {
    lmngr_agent *agent;
    /* A futex word: FINISHED_BIT publishes the two fields below, and WAITED_BIT asks for a wake. */
    _Atomic uint32_t state;
    lmngr_status status;
    char *reason;

    /* Until it has finished. */
    lmngr_peer *peer;
    lmngr_local *local;
    lmngr_remote *remote;
    enum transfer_stage stage;
    lmngr_way way; /* while it is copying */
    bool writes, is_patient, must_restart;
    struct net_block *blocks; /* offsets in the two regions */
    size_t count;
    uint64_t bytes, remote_reach;
    size_t next_block, next_offset; /* the first byte that no slice has taken */
    size_t copying;                 /* threads */
    LIST_HEAD(, slice) slices;
    struct iovec notification; /* iov_base is NULL if it has none */
    bool has_notified;
    uint64_t born_tick;

    struct transfers *queue; /* the one that `in_queue` is in, or NULL */
    TAILQ_ENTRY(lmngr_transfer) in_queue, of_peer;
    LIST_ENTRY(lmngr_transfer) of_local;
    bool is_reported, is_freed;
    void *tag;
};

enum { FINISHED_BIT = 1, WAITED_BIT = 2 };

/* agent.c */
void lmi_agent_lock(lmngr_agent *agent);
void lmi_agent_unlock(lmngr_agent *agent);
/* Takes the lock, unless the agent is closed or a parent process's. */
lmngr_status lmi_agent_enter(lmngr_agent *agent);
/* These two need no lock. The last hold must end without it. */
bool lmi_agent_is_inherited(const lmngr_agent *agent);
void lmi_agent_release(lmngr_agent *agent);

/* copier.c */
lmngr_status lmi_copier_start(lmngr_agent *agent); /* without the lock, as the next */
void lmi_copier_stop(lmngr_agent *agent);
void lmi_copier_wake(lmngr_agent *agent);
/* Copies the next slice of a transfer that is copying. It drops the lock meanwhile. */
void lmi_copy_slice(lmngr_transfer *transfer);
/* Without the lock: sleeps while the word has that value, until at most the deadline. */
void lmi_futex_wait(_Atomic uint32_t *word, uint32_t value, uint64_t deadline_ns);
void lmi_futex_wake(_Atomic uint32_t *word);

static inline uint64_t deadline_after(uint64_t timeout_ms)
{
    return timeout_ms > UINT64_MAX / 4000000 ? UINT64_MAX : lmi_now_ns() + timeout_ms * 1000000;
}

/* memory.c */
/* Without the lock: makes the memory of lmngr_agent_alloc(). */
lmngr_status lmi_backing_alloc(size_t len, struct backing **backing);
/* Gives the region that backing, or finds one if it lies in shared memory. */
void lmi_backing_attach(lmngr_local *local, struct backing *allocated);
/* Without the lock. */
void lmi_backing_release(lmngr_agent *agent, struct backing *backing);
/* Registers the rest of the region for RDMA. It needs the lock, or `registering` for a region that nobody knows yet. */
lmngr_status lmi_local_extend(lmngr_local *local, struct registration *made);
/* Takes over the registration. */
void lmi_local_add_extent(lmngr_local *local, struct registration made);
void lmi_registration_end(struct registration *registration);
/* Follows a pool's growth. */
void lmi_local_refresh(lmngr_local *local);

/* regions.c; without the lock */
lmngr_status lmi_agent_revoke_all(lmngr_agent *agent);

/* owner.c */
/* These serve the frames of an initiator. */
void lmi_serve_open(lmngr_peer *peer, const struct open_frame *asked);
void lmi_serve_put_begin(lmngr_peer *peer, struct net_arrival *arrival);
void lmi_serve_put_end(lmngr_peer *peer, const struct net_arrival *arrival);
void lmi_serve_get(lmngr_peer *peer, const struct net_arrival *arrival);
void lmi_serve_release(lmngr_peer *peer, const struct frame *frame);
/* Starts to take the grant back. */
void lmi_grant_revoke(struct grant *grant);
/* Frees a revoked grant if nothing can use it any more. With `insist` it also looks for a dead or stopped peer. */
bool lmi_grant_settle(struct grant *grant, bool insist);

/* peers.c */
extern const struct net_handlers lmi_transfer_handlers;
void lmi_peer_drop(lmngr_peer *peer);
/* LMNGR_OK, or why nothing can be sent to it. */
lmngr_status lmi_peer_check(const lmngr_peer *peer);
/* Sends a frame that has no payload. If it cannot, the peer fails. */
void lmi_peer_send(lmngr_peer *peer, const void *header, size_t len);
void lmi_peer_reply(lmngr_peer *peer, lmngr_status status);
/* Gives up a peer that broke the protocol. */
void lmi_peer_reject(lmngr_peer *peer, const char *what);

/* remotes.c */
void lmi_remote_revoke(lmngr_remote *remote);
lmngr_way lmi_remote_way(const lmngr_remote *remote);
lmngr_status lmi_remote_closed(const lmngr_remote *remote);
void lmi_remote_learn(lmngr_remote *remote, const struct net_arrival *arrival);
void lmi_serve_revoke(lmngr_peer *peer, const struct frame *frame);
/* After a use has ended: answers the owner's REVOKE if no remote read or write is left, and frees a closed remote. */
void lmi_remote_settle(lmngr_remote *remote);

/* requests.c */
/* Asks the peer about the region, or with none greets it, and waits. Entered and left with the lock. */
lmngr_status lmi_transfer_ask(lmngr_peer *peer, lmngr_remote *remote, uint64_t timeout_ms);
void lmi_transfer_destroy(lmngr_transfer *transfer);
void lmi_transfer_enqueue(lmngr_transfer *transfer, struct transfers *queue); /* NULL takes it out of any */
/* Cuts the next blocks off the transfer, and returns their number. None lies outside `bounds`, unless that is NULL. */
struct bounds {
    uint64_t local_start, local_end, remote_start, remote_end;
};
size_t lmi_transfer_cut(lmngr_transfer *transfer, const struct bounds *bounds, struct net_block *blocks, size_t *bytes);
/* Starts no more of it. The last error is the reason, unless it has failed before. */
void lmi_transfer_fail(lmngr_transfer *transfer, lmngr_status status);
/* After a slice has ended or a failure: goes on to the next stage if this one is over. It may free the transfer. */
void lmi_transfer_advance(lmngr_transfer *transfer);
/* Fails it and takes its slices back from the network, so only threads that copy delay its end. Not for callbacks,
 * unless it has no slices. */
void lmi_transfer_abandon(lmngr_transfer *transfer, lmngr_status status);

/* slices.c */
/* Sends what the peer's window has room for. */
void lmi_slices_pump(lmngr_peer *peer);
void lmi_slices_abandon(lmngr_transfer *transfer);
void lmi_reply_begin(lmngr_peer *peer, struct net_arrival *arrival);
void lmi_reply_end(lmngr_peer *peer, const struct net_arrival *arrival);
/* For a peer that has failed. */
void lmi_slices_flush(lmngr_peer *peer);

/* queues.c */
void lmi_notification_begin(lmngr_peer *peer, struct net_arrival *arrival);
void lmi_notification_end(lmngr_peer *peer, const struct net_arrival *arrival, lmngr_status status);
void lmi_notifications_clear(lmngr_agent *agent);
/* Tells those who wait that the transfer has finished, or frees it if its handle has been freed. */
void lmi_transfer_deliver(lmngr_transfer *transfer);
void lmi_completion_remove(lmngr_transfer *transfer);

#endif
