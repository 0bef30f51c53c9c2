/* How the collectives that only move data divide their buffers. */
#ifndef HOSTS_MPI_WORK_SHAPES_H
#define HOSTS_MPI_WORK_SHAPES_H

#include "hosts/mpi/front.h"

enum dropin_shape {
    DROPIN_UNUSED,
    DROPIN_ONE,      /* one block */
    DROPIN_REPEATED, /* one block, for each rank */
    DROPIN_EQUAL,    /* a block of `count` for each rank, back to back */
    DROPIN_PLACED,   /* a block of counts[i] for each rank, at displs[i] */
    DROPIN_TYPED     /* the same, of types[i] and with displacements in bytes */
};

/* Here, so that a short path's entry is a constant. */
static const struct dropin_form {
    enum dropin_shape root_send, root_recv, send, recv;
} dropin_forms[DROPIN_COLLECTIVES] = {
    [LMCOLL_BCAST] = {DROPIN_ONE, DROPIN_UNUSED, DROPIN_UNUSED, DROPIN_ONE},
    [LMCOLL_GATHER] = {DROPIN_ONE, DROPIN_EQUAL, DROPIN_ONE, DROPIN_UNUSED},
    [LMCOLL_GATHERV] = {DROPIN_ONE, DROPIN_PLACED, DROPIN_ONE, DROPIN_UNUSED},
    [LMCOLL_SCATTER] = {DROPIN_EQUAL, DROPIN_ONE, DROPIN_UNUSED, DROPIN_ONE},
    [LMCOLL_SCATTERV] = {DROPIN_PLACED, DROPIN_ONE, DROPIN_UNUSED, DROPIN_ONE},
    [LMCOLL_ALLGATHER] = {DROPIN_ONE, DROPIN_EQUAL, DROPIN_ONE, DROPIN_EQUAL},
    [LMCOLL_ALLGATHERV] = {DROPIN_ONE, DROPIN_PLACED, DROPIN_ONE, DROPIN_PLACED},
    [LMCOLL_ALLTOALL] = {DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL},
    [LMCOLL_ALLTOALLV] = {DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED},
    [DROPIN_ALLTOALLW] = {DROPIN_TYPED, DROPIN_TYPED, DROPIN_TYPED, DROPIN_TYPED},
    [DROPIN_NEIGHBOR_ALLGATHER] = {DROPIN_REPEATED, DROPIN_EQUAL, DROPIN_REPEATED, DROPIN_EQUAL},
    [DROPIN_NEIGHBOR_ALLGATHERV] = {DROPIN_REPEATED, DROPIN_PLACED, DROPIN_REPEATED, DROPIN_PLACED},
    [DROPIN_NEIGHBOR_ALLTOALL] = {DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL},
    [DROPIN_NEIGHBOR_ALLTOALLV] = {DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED},
    [DROPIN_NEIGHBOR_ALLTOALLW] = {DROPIN_TYPED, DROPIN_TYPED, DROPIN_TYPED, DROPIN_TYPED},
};

/* Whether the displacements are MPI_Aint, not int. */
static inline bool dropin_has_wide_displs(const struct dropin_call *call)
{
    return call->large || call->collective == DROPIN_NEIGHBOR_ALLTOALLW;
}

#endif
