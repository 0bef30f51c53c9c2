/* What lmngr knows of a communicator. */
#ifndef HOSTS_MPI_COMM_COMM_H
#define HOSTS_MPI_COMM_COMM_H

#include "hosts/mpi/comm/team.h"
#include "hosts/mpi/comm/topology.h"

/* Under LMNGR_FORWARD=auto, at most so many kinds of rounding reduction reach the host before the team takes over. */
enum { DROPIN_HOST_REDUCTIONS = 5 };

/* Records are reused and never freed, so any pointer in the cache can be followed, and its handle says whether it is
 * still the right one. MPI lets one thread at a time call collectives on a communicator; that thread owns the rest. */
struct dropin_comm {
    _Alignas(LMI_CACHE_LINE) MPI_Comm _Atomic handle; /* 0 while the record is idle */
    struct dropin_comm *next, *next_idle;
    /* From here on, an idle record is zeroed. */
    lmcoll_team *native; /* the team's, once a blocking call has found it made */
    int rank, size;
    uint32_t direct, posts_direct; /* a bit for each collective that needs no decision, blocking and not */
    enum dropin_reason reason;     /* why every call goes to the host, if it does */
    struct dropin_team *team;
    struct dropin_topology *topology;
    int *world_ranks, nodes; /* once it has been surveyed */

    /* For policy.c. All ranks keep these alike. */
    bool grown; /* the team takes the calls */
    int age;    /* the worth of the calls before that, until it pays for a team */
    int calls_since_paid;
    int host_reduction_count;
    struct dropin_host_reduction {
        int function;
        size_t bytes;
    } host_reductions[DROPIN_HOST_REDUCTIONS]; /* which the host has rounded once, and so must always */
};

enum { DROPIN_COMM_CACHE_BITS = 12 };
extern __attribute__((visibility("hidden"))) struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

/* The record of a communicator, or NULL if it takes dropin_comm_find() to tell. */
static inline struct dropin_comm *dropin_comm_cached(MPI_Comm handle)
{
    /* Both acquires pair with remember(). */
    struct dropin_comm *comm = atomic_load_explicit(
        &dropin_comm_cache[dropin_handle_hash((uintptr_t)handle, DROPIN_COMM_CACHE_BITS)], memory_order_acquire);
    if (LMI_LIKELY(comm && atomic_load_explicit(&comm->handle, memory_order_acquire) == handle && handle))
        return comm;
    return NULL;
}

/* Gives the record of the call's communicator, without involving other ranks. Or else gives DROPIN_FORWARD, or an MPI
 * error class. */
int dropin_comm_find(struct dropin_call *call, struct dropin_comm **comm);

/* Finds the communicator's ranks in the world and its nodes, or else sets its reason, alike on all ranks. It takes
 * hosts a time that grows as the square of the size. Gives an MPI error class. */
int dropin_comm_survey(struct dropin_comm *comm);

/* Takes over the world's team. With NULL, everything is forwarded for `reason`. */
void dropin_comms_start(struct dropin_team *team, enum dropin_reason reason);
bool dropin_comms_are_running(void);

/* Lets go of every team. Later calls are forwarded. */
void dropin_comms_stop(void);

#endif
