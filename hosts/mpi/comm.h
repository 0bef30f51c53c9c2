/* From a communicator to its team. */
#ifndef HOSTS_MPI_COMM_H
#define HOSTS_MPI_COMM_H

#include "hosts/mpi/front.h"

/* Records are reused and never freed, so any pointer in the cache can be followed, and its handle says whether it is
 * still the right one. MPI lets one thread at a time call collectives on a communicator; that thread owns the rest. */
struct dropin_comm {
    _Alignas(LMI_CACHE_LINE) MPI_Comm _Atomic handle; /* 0 while the record is idle */
    lmcoll_team *team;
    int rank, size;
    uint32_t direct;           /* a bit for each collective that may take the short path */
    int *world_ranks;          /* set while the team is still to be made */
    enum dropin_reason reason; /* why there is neither a team nor a plan for one */
    struct dropin_comm *next, *next_idle;
};

enum { DROPIN_COMM_CACHE_BITS = 12 };
extern __attribute__((visibility("hidden"))) struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

/* The record of a communicator, or NULL if it takes dropin_comm_find() to tell. */
static inline struct dropin_comm *dropin_comm_cached(MPI_Comm handle)
{
    /* Both acquires pair with remember(). */
    struct dropin_comm *comm = atomic_load_explicit(
        &dropin_comm_cache[dropin_handle_hash((uintptr_t)handle, DROPIN_COMM_CACHE_BITS)], memory_order_acquire);
    if (LMI_LIKELY(comm && atomic_load_explicit(&comm->handle, memory_order_acquire) == handle))
        return comm;
    return NULL;
}

/* Gives the communicator's record, without involving other ranks. Or else gives DROPIN_FORWARD, or an MPI error
 * class. */
int dropin_comm_find(struct dropin_call *call, struct dropin_comm **comm);

/* Makes the team if it is still to be made, which is collective. All ranks get one, or else all get a reason. */
bool dropin_comm_join(struct dropin_comm *comm);

/* Takes over the world's team, from which the others are made. With NULL, everything is forwarded for `reason`. */
void dropin_comms_start(lmcoll_team *team, enum dropin_reason reason);

/* Destroys every team. Later calls are forwarded. */
void dropin_comms_stop(void);

#endif
