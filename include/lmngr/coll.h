/* Collectives over shared memory, RDMA or the host's own network. No MPI is needed.
 *
 * All ranks of a team start the same collectives in the same order. One thread at a time may start collectives on a
 * team, and one at a time may use a request. Different teams, and different requests of one team, may be used at once.
 */
#ifndef LMNGR_COLL_H
#define LMNGR_COLL_H

#include <lmngr/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct lmngr_pool;
typedef struct lmcoll_team lmcoll_team;
typedef struct lmcoll_request lmcoll_request;

/* ---- Teams ---- */

/** How the ranks of a new team first reach each other. Used only while the team is created. */
typedef struct lmcoll_bootstrap {
    size_t struct_size;
    void *arg;
    /** Starts gathering `len` bytes from every rank into `recv`, in rank order. Returns LMNGR_OK if that is already
     *  done, LMNGR_PENDING with *request set, or an error. */
    lmngr_status (*allgather_start)(void *arg, const void *send, void *recv, size_t len, void **request);
    /** Called until it returns something other than LMNGR_PENDING, which ends the request. */
    lmngr_status (*allgather_test)(void *arg, void *request);
} lmcoll_bootstrap;

/** The send should not finish before its receive has begun. lmngr may ask for it, to bound what a slow peer queues. */
#define LMCOLL_SEND_SYNCHRONOUS 1U

/** The host takes any number of sends to one peer at once, and sends them in order, as MPI does. Without it, a
 *  rank that fails while a send is pending tells that peer only when it next calls lmngr. */
#define LMCOLL_P2P_QUEUES_SENDS 1U

/** The host's own messages, for the "p2p" transport. Peers are ranks of the first team, also for its subteams.
 *  Messages between two ranks with one tag arrive in order, and both ends give the same length, of 1 byte to 1 GiB.
 *  send and recv return as allgather_start does. Any thread that uses one of the teams may call these.
 *  With each peer, at most one receive is pending, and at most one send unless `flags` allows more.
 *  Each lmcoll_team_create() needs a space of tags of its own, such as a communicator. */
typedef struct lmcoll_p2p {
    size_t struct_size;
    void *arg;
    lmngr_status (*send)(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **request);
    lmngr_status (*recv)(void *arg, int peer, int tag, void *data, size_t len, void **request);
    lmngr_status (*test)(void *arg, void *request);
    /** Optional: gives a request up. Afterwards the host must not write to a receive's buffer. It may go on reading a
     *  send's, which is never freed. */
    void (*cancel)(void *arg, void *request);
    /** The largest tag. A first team and all its subteams use just one. 0 means 32767. */
    size_t max_tag;
    size_t flags;
} lmcoll_p2p;

/** A thread of the library's moves the team's requests while the program computes, as LMNGR_PROGRESS_THREAD=1 asks.
 *  It calls the host's p2p callbacks, the bootstrap of a team that is being made, and users' operations. */
#define LMCOLL_TEAM_PROGRESS_THREAD 1U
/** There is no such thread, whatever LMNGR_PROGRESS_THREAD says, since the callbacks cannot be called from one. */
#define LMCOLL_TEAM_NO_THREAD 2U
/** The team also carries tagged messages. All ranks set it, or none. */
#define LMCOLL_TEAM_TAGGED 4U
/** A launcher ends the job when a rank dies, so modules need not probe idle peers. */
#define LMCOLL_TEAM_WATCHED 8U
/** The `progress` callback moves no traffic and only watches a wait, as for Ctrl-C. So ranks yield and sleep as they
 *  would without it. */
#define LMCOLL_TEAM_SLEEPS 16U

/** Zero means the default. The structs that it points to are copied. Subteams inherit all of it. */
typedef struct lmcoll_team_params {
    size_t struct_size;
    int rank, size;
    const lmcoll_bootstrap *bootstrap; /**< Needed unless size is 1. */
    const lmcoll_p2p *p2p;             /**< Without it, nodes reach each other by RDMA or TCP. */
    /** A pool to borrow blocks from, which must outlive the team. The team appends its own contexts and removes
     *  them at the end. By default the team has a pool of its own, of LMNGR_LIST_SIZE blocks of LMNGR_BLOCK_SIZE. */
    struct lmngr_pool *pool;
    /** Called throughout every wait, so that the host's other traffic keeps moving. With it, a rank sleeps only
     *  under LMNGR_WAIT=sleep or when ranks outnumber their cgroup's CPU quota. */
    void (*progress)(void *arg);
    void *progress_arg;
    const char *node_id; /**< Overrides LMNGR_NODE_ID. */
    const char *cpus;    /**< Overrides LMNGR_CPUS. */
    size_t timeout_ms;   /**< Overrides LMNGR_TIMEOUT: a collective that makes no progress for so long fails. */
    size_t flags;
    const char *interfaces; /**< Overrides LMNGR_TCP_INTERFACES. */
    /** A team of this process, failed or not, whose connections and registrations the new team takes over, with the
     *  interfaces that they use. The survivors of a shrink name theirs when a new process joins them. It must last
     * until the new team is made, and then works on until it is destroyed. */
    lmcoll_team *predecessor;
} lmcoll_team_params;

/** Every rank calls it, and either all succeed or all fail with the reason of the first rank that could not go on.
 *  @retval LMNGR_ERR_MISMATCH Ranks differ in block size, library layout or an option that they must share.
 *  @retval LMNGR_ERR_UNSUPPORTED No allowed transport joins all ranks. */
LMNGR_API lmngr_status lmcoll_team_create(const lmcoll_team_params *params, lmcoll_team **team);

/** Makes a team of `size` ranks of `parent`; its rank i is the parent's rank ranks[i]. Only they call it, and the
 *  bootstrap spans only them, in the new order. It shares the parent's pool and connections, so it costs one small
 *  allgather. Any thread may call it while the parent is in use. All succeed or all fail, also if one's list differs,
 *  repeats a rank or names one that the parent lacks. But a call fails alone, without using the bootstrap, if it has a
 *  NULL argument, a parent that is not made, or a sound list that leaves the caller out. */
LMNGR_API lmngr_status lmcoll_team_create_subset(lmcoll_team *parent, const int *ranks, int size,
                                                 const lmcoll_bootstrap *bootstrap, lmcoll_team **team);

/** Makes the same subteam with no exchange and no waiting, in under a microsecond. Its members pass the same parent,
 *  list and `number`, and never that combination again; any value will do, such as a count of the teams derived so far.
 *  Members that differ wait for each other until their timeout.
 *
 *  Each member calls it when it likes, on any thread: also after the others have sent to it, aborted the team or
 *  destroyed it. One that would neither send nor receive need not call it. The team outlives its parent if need be.
 *  A failure is this rank's alone, and the others are not told. A message that is never received, or an abort that a
 *  member never sees, keeps a little memory until the first team and all its subteams are gone.
 *  @retval LMNGR_ERR_UNSUPPORTED The first team uses a module from outside, whose ranks must exchange ids. All ranks
 *  get this for every subteam; use lmcoll_team_create_subset().
 *  @retval LMNGR_ERR_ARG The list repeats a rank, names one that the parent lacks, or leaves the caller out; or a
 *  team that this rank still has was derived with the same arguments. */
LMNGR_API lmngr_status lmcoll_team_derive(lmcoll_team *parent, const int *ranks, int size, uint64_t number,
                                          lmcoll_team **team);

/* lmcoll_team_create() and lmcoll_team_create_subset() without waiting for any rank. The team can be given requests and
 * blocking calls at once: its creation is the first of its requests, and moves as they do. If the creation fails, or a
 * collective behind it reaches the team's timeout, they all fail and the team can only be destroyed. Ranks may differ
 * in which form they call. A creation times out by itself only for a first team with LMCOLL_TEAM_WATCHED, after at
 * least 5 s, since ranks may start minutes apart. Only time spent waiting or polling counts.
 *
 * A subteam of several ranks starts its one allgather before the call returns, so a host may keep that in order with
 * its own collectives. More follow only to share why a rank has failed.
 *
 * The bootstrap's `arg` must last until lmcoll_team_test() stops giving LMNGR_PENDING, or the team is destroyed. An
 * allgather that is pending then is tested no more, and its buffers are never freed, since it may still write to them.
 * Such a subteam's ports in an outside module, of which a rank has 32,768, stay taken as long as the first team's. */
LMNGR_API lmngr_status lmcoll_team_post(const lmcoll_team_params *params, lmcoll_team **team);
LMNGR_API lmngr_status lmcoll_team_post_subset(lmcoll_team *parent, const int *ranks, int size,
                                               const lmcoll_bootstrap *bootstrap, lmcoll_team **team);

/** LMNGR_PENDING while a posted team is being made, and then what lmcoll_team_create() would have returned. */
LMNGR_API lmngr_status lmcoll_team_test(lmcoll_team *team);

/** Sets this rank's timeout for the team's collectives, those in flight included; 0 means none. Any thread may call it
 *  at any time. Subteams start with their parent's. */
LMNGR_API lmngr_status lmcoll_team_set_timeout(lmcoll_team *team, size_t timeout_ms);

/** Fails the team: its calls and requests end with LMNGR_ERR_ABORTED. Any thread may call it, also while another waits
 *  on the team, and it may call the team's callbacks. `reason` may be NULL.
 *
 *  Other ranks get LMNGR_ERR_PEER, which names this one, when they next wait on the team.
 *
 *  A team that is being made goes on being made, so that the others hear of the abort, and lmcoll_team_test() then
 *  gives LMNGR_ERR_ABORTED. If it is destroyed before that, they are not told. */
LMNGR_API lmngr_status lmcoll_team_abort(lmcoll_team *team, const char *reason);

/** Makes a team of the ranks that are left, in their old order, with no bootstrap. Every survivor calls it once. It
 * aborts `team`, which must still be destroyed, and whose lmcoll_team_info then lists the ranks that were left out.
 *
 *  It leaves out the dead, and with a timeout also the ranks that stay silent for so long. All that get a team get the
 *  same members. One of those may have died meanwhile; the new team then fails, and can be shrunk in turn.
 *  @retval LMNGR_ERR_PEER This rank was left out, or those that it reaches are too few to be sure that no others go on.
 *  They must outnumber the missing ranks, or match them and have the lowest rank; a rank counts as missing unless a
 *  survivor on its node has seen it die. To go on regardless, name the survivors to lmcoll_team_derive().
 *  @retval LMNGR_ERR_UNSUPPORTED As for lmcoll_team_derive().
 *  @retval LMNGR_ERR_LIMIT The team has more than 8,192 ranks. */
LMNGR_API lmngr_status lmcoll_team_shrink(lmcoll_team *team, lmcoll_team **shrunk);

/** Frees this rank's part of a team, failed or not; teams and subteams may go in any order. The last of them waits
 *  until peers have taken what this rank sent, or until its timeout; a peer that comes later then gets an error.
 *  @retval LMNGR_ERR_STATE The team still has requests, or is being made and has not been aborted. */
LMNGR_API lmngr_status lmcoll_team_destroy(lmcoll_team *team);

typedef struct lmcoll_team_info {
    size_t struct_size;
    int rank, size;
    int nodes;              /**< Groups of ranks that share memory. */
    int levels;             /**< Of the hierarchy. */
    const char *transports; /**< Those in use, such as "shm,verbs"; empty for one rank. */
    const char *notes;      /**< A line for each rail chosen, and for each faster path that is lost and why. */
    int gone_count;         /**< The length of `gone`. */
    /** The ranks that are gone, in ascending order. Of a team that has been shrunk: all that were left out. Of another
     *  that has failed: the rank whose death failed it, if this rank knows of one. */
    const int *gone;
} lmcoll_team_info;

/** What it points to lasts until the team is next queried or destroyed. */
LMNGR_API lmngr_status lmcoll_team_query(lmcoll_team *team, lmcoll_team_info *info);

/* ---- Data ---- */

typedef enum lmcoll_type {
    LMCOLL_BYTE = 0, /**< Reduces as LMCOLL_UINT8 does. */
    LMCOLL_INT8,
    LMCOLL_UINT8,
    LMCOLL_INT16,
    LMCOLL_UINT16,
    LMCOLL_INT32,
    LMCOLL_UINT32,
    LMCOLL_INT64,
    LMCOLL_UINT64,
    LMCOLL_FLOAT16,
    LMCOLL_BFLOAT16,
    LMCOLL_FLOAT,
    LMCOLL_DOUBLE,
    LMCOLL_LONG_DOUBLE,
    LMCOLL_FLOAT128, /**< IEEE binary128, as Fortran's REAL*16. */
    LMCOLL_COMPLEX_FLOAT,
    LMCOLL_COMPLEX_DOUBLE,
    LMCOLL_COMPLEX_LONG_DOUBLE,
    LMCOLL_COMPLEX_FLOAT128,
    /* For LMCOLL_MINLOC and LMCOLL_MAXLOC: a C struct of a value and then an index, with its padding. */
    LMCOLL_INT16_INT32,
    LMCOLL_INT32_INT32,
    LMCOLL_INT64_INT32,
    LMCOLL_FLOAT_INT32,
    LMCOLL_DOUBLE_INT32,
    LMCOLL_LONG_DOUBLE_INT32,
    LMCOLL_FLOAT_FLOAT,
    LMCOLL_DOUBLE_DOUBLE
} lmcoll_type;

/** Integers wrap. Logical operations give 0 or 1. MIN and MAX give NaN if either value is NaN, and take -0 to be
 *  less than +0; MINLOC and MAXLOC choose values likewise, and of equal ones (or two NaNs) take the lower index.
 *  A NaN in a result is the positive quiet one, and a complex product is (ac - bd) + (ad + bc)i, unfused. */
typedef enum lmcoll_op {
    LMCOLL_SUM = 0,
    LMCOLL_PROD,
    LMCOLL_MIN,
    LMCOLL_MAX,
    LMCOLL_LAND,
    LMCOLL_LOR,
    LMCOLL_LXOR,
    LMCOLL_BAND,
    LMCOLL_BOR,
    LMCOLL_BXOR,
    LMCOLL_MINLOC,
    LMCOLL_MAXLOC,
    LMCOLL_AVG /**< The sum, divided by the team's size. For real and complex floating types, and not in scans. */
} lmcoll_op;

/** Sets out[i] = left[i] op right[i], where `left` comes from the lower ranks. `out` may be `left` or `right`. */
typedef void lmcoll_combine_fn(void *out, const void *left, const void *right, size_t count, void *arg);

#define LMCOLL_OP_COMMUTATIVE 1U

/** An associative operation of the caller's. Unless it is commutative, operands are combined in rank order. */
typedef struct lmcoll_user_op {
    size_t struct_size;
    lmcoll_combine_fn *combine;
    void *arg;
    size_t element_size;
    size_t flags;
} lmcoll_user_op;

/* ---- Collectives ---- */

typedef enum lmcoll_collective {
    LMCOLL_BARRIER = 0,
    LMCOLL_BCAST,
    LMCOLL_REDUCE,
    LMCOLL_ALLREDUCE,
    LMCOLL_GATHER,
    LMCOLL_GATHERV,
    LMCOLL_SCATTER,
    LMCOLL_SCATTERV,
    LMCOLL_ALLGATHER,
    LMCOLL_ALLGATHERV,
    LMCOLL_ALLTOALL,
    LMCOLL_ALLTOALLV,
    LMCOLL_REDUCE_SCATTER,
    LMCOLL_REDUCE_SCATTER_BLOCK,
    LMCOLL_SCAN,
    LMCOLL_EXSCAN,
    LMCOLL_NEIGHBOR_ALLTOALLV
} lmcoll_collective;

/** Whom a rank exchanges blocks with in LMCOLL_NEIGHBOR_ALLTOALLV, whose counts and displacements follow these lists.
 *  A rank may appear several times, this one too: the nth block for it meets its nth from here. A negative rank
 *  stands for nobody. Blocks that are sent may overlap. */
typedef struct lmcoll_neighbors {
    size_t source_count, destination_count;
    const int *sources, *destinations;
} lmcoll_neighbors;

/** Stands where MPI_IN_PLACE would: as `recv` at the root of a scatter, and otherwise as `send`. */
#define LMCOLL_IN_PLACE ((void *)1)

/** One collective. Each means what it does in MPI, and ignores the fields that MPI's would lack or ignore.
 *  Counts and displacements are in elements. Where data is only moved, ranks need agree only on the bytes.
 *
 *  GATHERV, SCATTERV, ALLTOALLV and NEIGHBOR_ALLTOALLV involve only pairs of ranks that have bytes for each other,
 *  so a rank with nothing to send or receive may leave the call out, except under LMNGR_CHECK.
 *
 *  In those, and in BCAST, GATHER, SCATTER and ALLTOALL, a receiver may offer more room than another rank sends, and
 *  the rest of the room is untouched. An ALLTOALL allows that only up to 4 KiB among up to 16 ranks. A BCAST does
 *  not if a module from outside offers broadcasts, or LMNGR_ALGORITHM forces "split" or "scatter_allgather". */
typedef struct lmcoll_args {
    size_t struct_size;
    lmcoll_collective collective;
    int root;
    const void *send;
    void *recv; /**< Also a broadcast's one buffer. */
    /** The vector's length, or that of one rank's block. In GATHERV, SCATTERV and ALLGATHERV, this rank's own. */
    size_t count;
    lmcoll_type type;
    lmcoll_op op;
    const lmcoll_user_op *user_op; /**< If set, it replaces `type` and `op`. */
    const size_t *send_counts;     /**< SCATTERV and ALLTOALLV. */
    const ptrdiff_t *send_displs;
    const size_t *recv_counts; /**< GATHERV, ALLGATHERV, ALLTOALLV and, without displacements, REDUCE_SCATTER. */
    const ptrdiff_t *recv_displs;
    const lmcoll_neighbors *neighbors; /**< Copied, but not its arrays. */
    /** Optional, with an entry for each block that this rank receives. The entry of a block that arrives shorter than
     *  its room is set to the bytes that did, and the others are left alone. */
    size_t *received;
} lmcoll_args;

/** Runs a collective to its end, after those already started on the team.
 *  @retval LMNGR_ERR_ARG Nothing was sent, and the team is as it was.
 *  @retval LMNGR_ERR_MISMATCH LMNGR_CHECK found that ranks disagree. All get this, and the team is as it was.
 *  @retval LMNGR_ERR_TRUNCATED A block of up to 4 KiB was longer than its room, which is full. The team goes on.
 *  After any other error, such as LMNGR_ERR_PEER or LMNGR_ERR_TIMEOUT, the team can only be shrunk or destroyed. */
LMNGR_API lmngr_status lmcoll_run(lmcoll_team *team, const lmcoll_args *args);

/* Short forms of lmcoll_run(). Those that only move data take a length in bytes. */
LMNGR_API lmngr_status lmcoll_barrier(lmcoll_team *team);
LMNGR_API lmngr_status lmcoll_bcast(lmcoll_team *team, void *data, size_t len, int root);
LMNGR_API lmngr_status lmcoll_reduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                                     lmcoll_op op, int root);
LMNGR_API lmngr_status lmcoll_allreduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                                        lmcoll_op op);
LMNGR_API lmngr_status lmcoll_allgather(lmcoll_team *team, const void *send, void *recv, size_t len);
LMNGR_API lmngr_status lmcoll_alltoall(lmcoll_team *team, const void *send, void *recv, size_t len);

/* ---- Requests ---- */

/** Makes a persistent request, to be started any number of times. It sends nothing. `args` and its user_op are
 *  copied; buffers and arrays must last until the request is freed. */
LMNGR_API lmngr_status lmcoll_request_create(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **request);

/** Starts a request that is not in flight. A team's requests finish in the order of their starts. */
LMNGR_API lmngr_status lmcoll_request_start(lmcoll_request *request);

/** A non-blocking collective: lmcoll_request_create() and lmcoll_request_start() in one. */
LMNGR_API lmngr_status lmcoll_post(lmcoll_team *team, const lmcoll_args *args, lmcoll_request **request);

/** LMNGR_PENDING, or what lmcoll_run() would have returned. Testing or waiting on any team moves the requests of
 *  all teams in the process, so a user's operation may be called on any thread that does so. */
LMNGR_API lmngr_status lmcoll_request_test(lmcoll_request *request);
LMNGR_API lmngr_status lmcoll_request_wait(lmcoll_request *request);

/** As lmcoll_request_wait(), but it gives LMNGR_PENDING after about `timeout_ms`, and the request goes on. */
LMNGR_API lmngr_status lmcoll_request_wait_for(lmcoll_request *request, size_t timeout_ms);

/** Has done(arg, status) called each time that the request finishes, on the thread that moved it, which may be inside
 *  lmcoll_request_start(). Set it while the request is not in flight. The callback runs with no lock held and with
 *  lmngr_last_error() set. It may free or restart the request and start others on its team, from any thread, but must
 *  not wait. Once a request has a callback, only that may say when the request is to be freed. */
LMNGR_API lmngr_status lmcoll_request_notify(lmcoll_request *request, void (*done)(void *arg, lmngr_status status),
                                             void *arg);

/** Moves the requests of all teams once, for a host's own progress loop. Any thread may call it, also from inside a
 *  callback. It gives the number of teams on which anything moved, and costs one load while nothing is in flight. */
LMNGR_API int lmcoll_progress(void);

/** @retval LMNGR_ERR_STATE It is in flight. */
LMNGR_API lmngr_status lmcoll_request_free(lmcoll_request *request);

/* ---- Tagged messages, on a team with LMCOLL_TEAM_TAGGED ---- */

#define LMCOLL_ANY_RANK (-1)
#define LMCOLL_ANY_TAG (-1)

/** Both start a request, which is independent of the team's collectives. Tags are from 0 up. Messages between two
 *  ranks that a receive could match arrive in order. A send of any length may not finish until its peer posts a receive
 *  from this rank. A message longer than its receive fills it and gives LMNGR_ERR_TRUNCATED. One that is left
 *  when the team is destroyed reaches no other team. A receive from any rank outlasts a death while another rank could
 *  send. The team's timeout and the stall warning do not apply. */
LMNGR_API lmngr_status lmcoll_post_send(lmcoll_team *team, const void *data, size_t len, int peer, int tag,
                                        lmcoll_request **request);
LMNGR_API lmngr_status lmcoll_post_recv(lmcoll_team *team, void *data, size_t len, int peer, int tag,
                                        lmcoll_request **request);

typedef struct lmcoll_envelope {
    size_t struct_size;
    int peer, tag;
    size_t len; /**< As sent. */
} lmcoll_envelope;

/** What a finished receive matched. */
LMNGR_API lmngr_status lmcoll_request_envelope(lmcoll_request *request, lmcoll_envelope *envelope);

#ifdef __cplusplus
}
#endif
#endif
