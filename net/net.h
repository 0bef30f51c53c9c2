/* Agents, their peers, and the frames that they send each other: what collectives and transfers build on.
 *
 * Frames between two agents arrive once and in order, whichever rails and transports carry them, and whichever of those
 * fail meanwhile. One thread serves all agents of the process, so frames also move while the program makes no call.
 *
 * One lock guards an agent and its peers. Every function here needs it unless it says otherwise, and every callback
 * runs with it held. A callback may call anything that needs the lock, except net_progress() and net_rma_cancel().
 * No callback runs inside net_send(), net_rma() or net_fail(): their effects are delivered by net_unlock() at the
 * latest. */
#ifndef NET_NET_H
#define NET_NET_H

#include "net/driver/adapters.h"
#include "net/driver/address.h"
#include <lmngr/coll.h>
#include <lmngr/rcache.h>
#include <stdio.h>
#include <sys/uio.h>

struct net_agent;
struct net_peer;

/* The bits of LMNGR_TRANSPORTS. */
enum { NET_SHM = 1, NET_VERBS = 2, NET_HOST = 4, NET_OFI = 8, NET_TCP = 16 };

/* Limits of one frame. A peer that exceeds them is given up. */
enum { NET_LONGEST_HEADER = 32 << 10, NET_LONGEST_PAYLOAD = 4 << 20, NET_MOST_PIECES = 1024 };

/* ---- Receiving ---- */

struct net_arrival {
    const void *header; /* aligned to 8; it lasts until end() returns */
    size_t header_len, len;
    /* For begin() to set: where the payload's `len` bytes go. The pieces must last until end(), and bytes beyond them
     * are dropped. `pieces` starts out pointing to `piece`, which is empty. */
    const struct iovec *pieces;
    size_t count;
    struct iovec piece;
    void *arg;
};

struct net_handlers {
    /* A frame's header has come, and all earlier frames have ended, unless it was sent with NET_BEGINS_EARLY. */
    void (*begin)(struct net_peer *peer, struct net_arrival *arrival);
    /* Once for each begin(), in the order of the sends. The payload is in place, unless `status` is the peer's failure.
     */
    void (*end)(struct net_peer *peer, struct net_arrival *arrival, lmngr_status status);
    /* Optional. Once, after every end() and done() of that peer. Nothing of it touches our memory any more. */
    void (*failed)(struct net_peer *peer);
};

/* Drops the rest of the peer's payloads that have begun with this `arg`. Their end() sees a NULL arg. */
void net_discard(struct net_peer *peer, const void *arg);

/* ---- Agents ---- */

struct net_params {
    const struct net_handlers *handlers;
    void *arg;
    /* Those that may carry frames; the best that reaches a peer does. TCP runs in any case unless `has_no_sockets`, to
     * introduce RDMA connections and to see deaths. If no network is allowed, it carries frames on loopback. */
    unsigned transports;
    unsigned required;      /* net_open() fails without these; the loss of any other is only noted */
    unsigned deferred;      /* opened when a peer first needs them */
    bool has_no_sockets;    /* needs NET_HOST */
    const char *interfaces; /* if not NULL, it overrides LMNGR_TCP_INTERFACES */

    /* A team's agent has ranks. Its id has its rank in the low half and, unless a host finds peers by rank, a random
     * high half, which tells it from a rank of an earlier team. It remembers a failed peer. Any other agent forgets a
     * failed peer, so that the two can connect anew. */
    int rank, size; /* a size of 0 means no team */
    int local_rank, node_ranks;
    const lmcoll_p2p *host;
};

/* These two take no lock. A bad option gives LMNGR_ERR_ARG. Closing fails the remaining peers, with their callbacks,
 * and frees them all. It does not wait for frames to arrive: see net_is_drained(). */
lmngr_status net_open(const struct net_params *params, struct net_agent **opened);
void net_close(struct net_agent *agent);

void net_lock(struct net_agent *agent);
void net_unlock(struct net_agent *agent);

/* Constant, so it needs no lock. Whoever has these bytes can connect. */
const struct net_address *net_address(const struct net_agent *agent);

/* Takes in what has arrived, chiefly from `peer` unless that is NULL, and sends what waits. It may drop the lock
 * meanwhile. While a program keeps calling it, and for up to 10 ms afterwards, the thread leaves the agent alone. */
void net_progress(struct net_agent *agent, struct net_peer *peer);

/* Without the lock: sleeps for at most `ns`, or until net_progress() may have something to do. */
void net_sleep(struct net_agent *agent, uint64_t ns);

/* Whether every living peer has all that was sent to it. */
bool net_is_drained(struct net_agent *agent);

/* Writes a line for each rail, for each faster path that is lost, and for each rail that has failed. */
void net_describe(struct net_agent *agent, FILE *out);

/* Opens a deferred transport now, or says why the agent lacks it. */
lmngr_status net_require(struct net_agent *agent, unsigned transport);

/* Counts a transport's rails, and gives the NUMA node of each, or -1. Short frames prefer the home rail. */
unsigned net_list_rails(const struct net_agent *agent, unsigned transport, int numa_nodes[NET_MOST_RAILS]);
void net_set_home_rail(struct net_agent *agent, unsigned transport, unsigned rail);

/* Before the first peer of an agent with a host: the one tag that all its ranks use, and a random number of theirs. */
void net_set_host_tag(struct net_agent *agent, int tag, uint32_t token);

/* From now on only these transports carry frames and make connections. */
void net_restrict(struct net_agent *agent, unsigned transports);

/* Closes a transport for good, on which nothing is under way. The last error says why, for net_describe().
 * It drops the lock meanwhile. */
void net_withdraw(struct net_agent *agent, unsigned transport);

/* ---- Peers ---- */

/* Finds or makes the peer with that address, and holds it. It connects once it has something to do.
 * LMNGR_ERR_ARG means a damaged address, and LMNGR_ERR_MISMATCH one of another release. */
lmngr_status net_find_peer(struct net_agent *agent, const void *bytes, size_t len, struct net_peer **found);

/* A peer that connected to us first shows in begin(). Any peer is freed once it has failed and nobody holds it. */
void net_hold(struct net_peer *peer);
void net_release(struct net_peer *peer);

void *net_agent_arg(const struct net_peer *peer);
void **net_peer_slot(struct net_peer *peer);                             /* the user's own; NULL at first */
const struct net_address *net_peer_address(const struct net_peer *peer); /* with its `id` and its `name` */

/* LMNGR_OK while frames can be sent. Otherwise it sets the last error, which names the peer and the cause, and gives
 * LMNGR_ERR_PEER if the peer died, left or fell silent. net_is_own_fault() says which side met any other error. */
lmngr_status net_peer_status(const struct net_peer *peer);
bool net_is_own_fault(const struct net_peer *peer);

/* Gives the peer up, with the last error as the reason. Its connections close, so it learns of that. */
void net_fail(struct net_peer *peer, lmngr_status status);

/* Says that somebody waits for the peer: for the next second its death or silence is looked for. That is also so
 * while anything sent to it is unconfirmed. A peer that is stopped or busy is not taken for dead. */
void net_watch(struct net_peer *peer);

/* The transport that carries frames to the peer now, or 0 if none does yet. */
unsigned net_route(const struct net_peer *peer);
const char *net_transport_name(unsigned transport);

/* LMNGR_OK once some rail of that transport has answered, LMNGR_PENDING until then, or else why none ever will. Unless
 * it gives LMNGR_OK, the last error says what is missing. It implies net_watch(). */
lmngr_status net_reach(struct net_peer *peer, unsigned transport);

/* ---- Sending ---- */

typedef void net_done_fn(void *arg, lmngr_status status);

enum {
    NET_MORE = 1,         /* more frames follow, so this one may wait for them, until net_unlock() at the latest */
    NET_BEGINS_EARLY = 2, /* its begin() may come before earlier frames have ended, which spares a copy across rails */
    NET_UNHURRIED = 4     /* its done() may wait for that of a later frame, which spares an acknowledgement */
};

struct net_frame_params {
    const void *header; /* copied */
    size_t header_len;
    const struct iovec *pieces; /* the array is copied */
    size_t count;
    unsigned flags;
    /* Without `done` the payload is copied. With it the payload is sent from where it lies, which is the caller's
     * again when done() is called: after the peer's end(), or with the peer's failure. */
    net_done_fn *done;
    void *arg;
};

/* Queues a frame and starts to send it. The queue has no bound, so the caller keeps one. After an error nothing was
 * queued, and done() is not called. `number`, unless it is NULL, gets the frame's for net_has_left(). */
lmngr_status net_send(struct net_peer *peer, const struct net_frame_params *params, uint32_t *number);

/* Whether a frame and all before it arrive even if the program makes no further call. */
bool net_has_left(const struct net_peer *peer, uint32_t number);

/* Takes back the memory of the frames that were sent with this `arg`. They go on from a copy, and have no done(). */
void net_recall(struct net_peer *peer, const void *arg);

/* ---- Remote reads and writes ---- */

/* Registers memory on every rail that has remote reads and writes, or is NULL if none has. `longest`, unless NULL,
 * gets the longest buffer that is worth registering for one message. Put every hold before net_close(). The cache's
 * own calls do not need the agent's lock. */
lmngr_rcache *net_cache(struct net_agent *agent, size_t *longest);

/* The key for a peer, or else for this end. False if a rail has no single registration for the whole range. */
bool net_key_of(struct net_agent *agent, const lmngr_reg *reg, const void *addr, size_t len, bool is_remote,
                struct net_key *key);

/* Whether net_rma() can reach the peer now. That comes about a moment after the first frame to it. */
bool net_has_rma(const struct net_peer *peer);

struct net_block {
    uint64_t local, remote, len; /* two virtual addresses */
};

/* The caller fills in the first part and zeroes the rest. It all, and the blocks, must last until done(). */
struct net_rma {
    bool writes, keeps_to_home_rail;
    struct net_key local_key, remote_key;
    const struct net_block *blocks;
    size_t count;
    /* LMNGR_OK once all has landed. LMNGR_ERR_UNSUPPORTED if a rail failed or refused a key: move the blocks in frames
     * instead, which arrive after the last byte that the rail may still deliver. Otherwise the peer's failure. */
    net_done_fn *done;
    void *arg;

    struct net_rma *next;
    size_t block, offset, in_flight;
    uint64_t last_written;
    unsigned unflushed; /* a bit for each rail */
    bool has_failed;
};

/* Stripes the blocks over the rails, in no order among themselves or with frames. A write's key must allow reading. */
void net_rma(struct net_peer *peer, struct net_rma *rma);

/* Ends it without done(). Afterwards it touches no local memory, and no remote memory once a later frame has arrived.
 * Other operations on its rails may end with LMNGR_ERR_UNSUPPORTED. */
void net_rma_cancel(struct net_peer *peer, struct net_rma *rma);

#endif
