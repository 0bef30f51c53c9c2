#include "hosts/mpi/base/functions.h"

#define NAMES(collective, name)                                                                                        \
    [collective] = #name, [DROPIN_FORM_POSTED + (collective)] = "i" #name,                                             \
    [DROPIN_FORM_PERSISTENT + (collective)] = #name "_init"

const char *const dropin_function_names[DROPIN_FUNCTIONS] = {
    NAMES(LMCOLL_BARRIER, barrier),
    NAMES(LMCOLL_BCAST, bcast),
    NAMES(LMCOLL_REDUCE, reduce),
    NAMES(LMCOLL_ALLREDUCE, allreduce),
    NAMES(LMCOLL_GATHER, gather),
    NAMES(LMCOLL_GATHERV, gatherv),
    NAMES(LMCOLL_SCATTER, scatter),
    NAMES(LMCOLL_SCATTERV, scatterv),
    NAMES(LMCOLL_ALLGATHER, allgather),
    NAMES(LMCOLL_ALLGATHERV, allgatherv),
    NAMES(LMCOLL_ALLTOALL, alltoall),
    NAMES(LMCOLL_ALLTOALLV, alltoallv),
    NAMES(LMCOLL_REDUCE_SCATTER, reduce_scatter),
    NAMES(LMCOLL_REDUCE_SCATTER_BLOCK, reduce_scatter_block),
    NAMES(LMCOLL_SCAN, scan),
    NAMES(LMCOLL_EXSCAN, exscan),
    NAMES(DROPIN_NEIGHBOR_ALLTOALLV, neighbor_alltoallv),
    NAMES(DROPIN_NEIGHBOR_ALLGATHER, neighbor_allgather),
    NAMES(DROPIN_NEIGHBOR_ALLGATHERV, neighbor_allgatherv),
    NAMES(DROPIN_NEIGHBOR_ALLTOALL, neighbor_alltoall),
    NAMES(DROPIN_NEIGHBOR_ALLTOALLW, neighbor_alltoallw),
    NAMES(DROPIN_ALLTOALLW, alltoallw),
};

bool dropin_size_is_shared(int function)
{
    int collective = function % DROPIN_COLLECTIVES;
    return collective < DROPIN_NEIGHBOR_ALLTOALLV && collective != LMCOLL_GATHERV && collective != LMCOLL_SCATTERV &&
           collective != LMCOLL_ALLTOALLV;
}
