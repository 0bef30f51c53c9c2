/* The collective functions of MPI, as LMNGR_FORWARD and the report name them. */
#ifndef HOSTS_MPI_BASE_FUNCTIONS_H
#define HOSTS_MPI_BASE_FUNCTIONS_H

#include <lmngr/coll.h>
#include <stdbool.h>

/* A collective is an lmcoll_collective, or one of these. */
enum {
    DROPIN_NEIGHBOR_ALLTOALLV = LMCOLL_NEIGHBOR_ALLTOALLV,
    DROPIN_NEIGHBOR_ALLGATHER,
    DROPIN_NEIGHBOR_ALLGATHERV,
    DROPIN_NEIGHBOR_ALLTOALL,
    DROPIN_NEIGHBOR_ALLTOALLW,
    DROPIN_ALLTOALLW,
    DROPIN_COLLECTIVES
};

/* A function is a collective plus its form, so a blocking one is just its collective. */
enum {
    DROPIN_FORM_BLOCKING = 0,
    DROPIN_FORM_POSTED = DROPIN_COLLECTIVES,
    DROPIN_FORM_PERSISTENT = 2 * DROPIN_COLLECTIVES,
    DROPIN_FUNCTIONS = 3 * DROPIN_COLLECTIVES
};

/* Such as "allreduce", "iallreduce" and "allreduce_init". */
extern const char *const dropin_function_names[DROPIN_FUNCTIONS];

/* A call's size is the bytes of its vector (bcast, reduce, allreduce and the scans) or of one rank's block. Where
 * blocks differ it is the longest: of all in allgatherv and reduce_scatter, and otherwise of those that the rank knows.
 * This says whether all ranks of a call therefore find the same size, if they keep to the standard. */
bool dropin_size_is_shared(int function);

#endif
