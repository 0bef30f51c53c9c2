/* A call as the program made it, and what all paths of a call share. */
#ifndef HOSTS_MPI_BASE_CALL_H
#define HOSTS_MPI_BASE_CALL_H

#include "hosts/mpi/base/functions.h"
#include "hosts/mpi/base/host.h"
#include <limits.h>

/* Why a call went to the host. */
enum dropin_reason {
    DROPIN_HANDLED, /* it did not */
#define REASON(name, text) DROPIN_##name,
#include "hosts/mpi/base/reasons.def"
#undef REASON
    DROPIN_REASONS
};

/* Neither an MPI error code nor an lmngr_status: the call is to be handed to the host, as it is on all ranks. */
enum { DROPIN_FORWARD = INT_MIN };

/* A buffer as the program describes it: blocks of `count` elements, or else of counts[i] at displs[i]. In the w-forms
 * block i is of types[i], and displacements are in bytes. */
struct dropin_buffer {
    const void *address;
    MPI_Datatype type;
    MPI_Count count;
    const void *counts, *displs;
    const MPI_Datatype *types;
};

struct dropin_call {
    int collective, form; /* as in functions.h */
    bool large;           /* the arrays hold MPI_Count and MPI_Aint, not int */
    int root;
    MPI_Op op;
    MPI_Comm comm;
    struct dropin_buffer send, recv;
    /* Set for the report. */
    enum dropin_reason reason;
    size_t bytes;
};

/* Only dropin_start() writes them. */
extern __attribute__((visibility("hidden"))) struct dropin_settings {
    bool checking, reproducible;
    int ranks;     /* of the world */
    bool threaded; /* MPI_THREAD_MULTIPLE */
    /* On some rank, a request that needs the host's messages stands still in calls such as MPI_Comm_split: the host has
     * no hook in its progress, and no other thread may call it. */
    bool progress_has_gaps;
} dropin_settings;

/* Open MPI keeps an empty call from a component on ranks that pass a count of 0, but not on those with an empty type.
 */
#ifdef DROPIN_COMPONENT
#define DROPIN_SEES_EMPTY_CALLS 0
#else
#define DROPIN_SEES_EMPTY_CALLS 1
#endif

static inline int dropin_forward(struct dropin_call *call, enum dropin_reason reason)
{
    call->reason = reason;
    return DROPIN_FORWARD;
}

static inline bool dropin_is_reduction(int collective)
{
    return collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE ||
           (collective >= LMCOLL_REDUCE_SCATTER && collective <= LMCOLL_EXSCAN);
}

static inline bool dropin_is_neighborhood(int collective)
{
    return collective >= DROPIN_NEIGHBOR_ALLTOALLV && collective <= DROPIN_NEIGHBOR_ALLTOALLW;
}

static inline MPI_Count dropin_count_at(const void *counts, bool large, int index)
{
    return large ? ((const MPI_Count *)counts)[index] : ((const int *)counts)[index];
}

static inline MPI_Aint dropin_displ_at(const void *displs, bool large, int index)
{
    return large ? ((const MPI_Aint *)displs)[index] : ((const int *)displs)[index];
}

/* The native call's arguments, as far as all collectives have them. Every field is named, since GCC would otherwise
 * clear the struct with a string instruction that is slow to start. */
static inline __attribute__((always_inline)) lmcoll_args dropin_native_args(const struct dropin_call *call)
{
    return (lmcoll_args){.struct_size = sizeof(lmcoll_args),
                         .collective = call->collective == DROPIN_ALLTOALLW       ? LMCOLL_ALLTOALLV
                                       : dropin_is_neighborhood(call->collective) ? LMCOLL_NEIGHBOR_ALLTOALLV
                                                                                  : (lmcoll_collective)call->collective,
                         .root = call->root,
                         .send = call->send.address == MPI_IN_PLACE ? LMCOLL_IN_PLACE : call->send.address,
                         .recv = (void *)call->recv.address,
                         .count = 0,
                         .type = LMCOLL_BYTE,
                         .op = LMCOLL_SUM,
                         .user_op = NULL,
                         .send_counts = NULL,
                         .send_displs = NULL,
                         .recv_counts = NULL,
                         .recv_displs = NULL,
                         .neighbors = NULL,
                         .received = NULL};
}

/* The native layer moves only contiguous bytes, and no rank knows whether the others must pack theirs. So in a blocking
 * call all ranks cut each block's packed stream into windows of the same size, one native call for each. */
enum { DROPIN_WINDOW = 4 << 20, DROPIN_ALL_WINDOWS = 32 << 20 };

/* Whether a block surely fits in one window, in a buffer of so many. */
static inline bool dropin_fits_window(size_t bytes, int blocks)
{
    return bytes <= DROPIN_WINDOW && bytes * (size_t)blocks <= DROPIN_ALL_WINDOWS;
}

/* ---- errors.c ---- */

/* A failure is an MPI error class or a negative lmngr_status, with lmngr_last_error() set. */

/* Says what the user must know of it, hands it to the communicator's error handler, and gives its class. */
__attribute__((cold)) int dropin_call_failed(int function, MPI_Comm handle, int failure);

/* The same for a request, whose handler is the front end's to call. */
__attribute__((cold)) int dropin_request_failed(lmngr_status status);

#endif
