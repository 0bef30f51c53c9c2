/* From a communicator to its team. */
#ifndef COLL_MPI_COMM_H
#define COLL_MPI_COMM_H

#include "coll/mpi/host.h"
#include "coll/mpi/report.h"

/* Records are reused and never freed, so any pointer in the cache can be followed, and its handle says whether it is
 * still the right one. MPI lets one thread at a time call collectives on a communicator; that thread owns the rest. */
struct coll_comm {
    _Alignas(LMI_CACHE_LINE) MPI_Comm _Atomic handle; /* 0 while the record is idle */
    lmcoll_team *team;                                /* NULL if collectives are forwarded, for `reason` */
    int rank, size;
    uint64_t handled[COLL_COLLECTIVES]; /* for all the communicators that have had this record */
    enum coll_reason reason;
    struct coll_comm *next, *next_idle;
};

enum { COLL_COMM_CACHE_BITS = 12 };
extern __attribute__((visibility("hidden"))) struct coll_comm *_Atomic coll_comm_cache[1 << COLL_COMM_CACHE_BITS];

/* The record of a communicator that has a team, or NULL if it takes coll_comm_find() to tell. */
static inline struct coll_comm *coll_comm_cached(MPI_Comm handle)
{
    /* Both acquires pair with remember(). */
    struct coll_comm *comm = atomic_load_explicit(
        &coll_comm_cache[coll_handle_hash((uintptr_t)handle, COLL_COMM_CACHE_BITS)], memory_order_acquire);
    if (LMI_LIKELY(comm && atomic_load_explicit(&comm->handle, memory_order_acquire) == handle && comm->team))
        return comm;
    return NULL;
}

/* Gives the communicator's record. The first call makes its team, and is collective. An MPI error that it returns
 * has been through the error handler. */
int coll_comm_find(MPI_Comm handle, struct coll_comm **comm);

/* Takes over the world's team, from which the others are made. With NULL, everything is forwarded for `reason`. */
void coll_comms_start(lmcoll_team *world, enum coll_reason reason);

/* Prints the report and destroys every team. Later calls are forwarded. */
void coll_comms_stop(void);

#endif
