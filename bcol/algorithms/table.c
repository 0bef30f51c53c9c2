#include "bcol/algorithms/table.h"

#include "bcol/algorithms/algorithms.h"

static size_t nothing(const lmcoll_task *task, const struct bcol_round *round)
{
    (void)task, (void)round;
    return 0;
}

static size_t vectors(const lmcoll_task *task, const struct bcol_round *round)
{
    (void)round;
    return BCOL_SCRATCH_VECTORS * bcol_vector_room(task);
}

static size_t all_blocks(const lmcoll_task *task, const struct bcol_round *round)
{
    (void)round;
    size_t len = 0;
    for (int member = 0; member < task->size; member++)
        len += bcol_block(task, &task->out, member).len;
    return len;
}

static size_t all_blocks_thrice(const lmcoll_task *task, const struct bcol_round *round)
{
    (void)round;
    return 3 * (size_t)task->size * task->len;
}

static size_t windows_if_in_place(const lmcoll_task *task, const struct bcol_round *round)
{
    return task->in_place ? (size_t)task->size * round->window_len : 0;
}

/* clang-format off */
#define ALLGATHERS [BCOL_DIRECT] = {bcol_direct_allgather, nothing, false}, \
                   [BCOL_SPLIT] = {bcol_split_allgather, bcol_split_allgather_scratch, false}, \
                   [BCOL_RING] = {bcol_ring_allgather, nothing, false}, \
                   [BCOL_NODE_RING] = {bcol_node_ring_allgather, nothing, false}, \
                   [BCOL_BRUCK] = {bcol_bruck_allgather, all_blocks, false}
#define ALLTOALLS [BCOL_DIRECT] = {bcol_direct_alltoall, windows_if_in_place, false}, \
                  [BCOL_PAIRWISE] = {bcol_pairwise_alltoall, windows_if_in_place, false}
#define REDUCE_SCATTERS [BCOL_DIRECT] = {bcol_direct_reduce_scatter, vectors, true}, \
                        [BCOL_SPLIT] = {bcol_split_reduce_scatter, bcol_split_reduce_scatter_scratch, true}, \
                        [BCOL_NODE_RING] = {bcol_node_ring_reduce_scatter, bcol_node_ring_reduce_scatter_scratch, \
                                            false}, \
                        [BCOL_PAIRWISE] = {bcol_pairwise_reduce_scatter, vectors, false}
/* clang-format on */

/* A barrier is an allreduce of one byte. */
const struct bcol_algorithm bcol_algorithms[BCOL_COLLECTIVE_COUNT][BCOL_METHOD_COUNT] = {
    [LMCOLL_BARRIER] = {[BCOL_DIRECT] = {bcol_direct_allreduce, vectors, false},
                        [BCOL_KNOMIAL] = {bcol_knomial_allreduce, vectors, false},
                        [BCOL_DISSEMINATION] = {bcol_dissemination, vectors, false}},
    [LMCOLL_BCAST] = {[BCOL_DIRECT] = {bcol_direct_bcast, nothing, false},
                      [BCOL_SPLIT] = {bcol_split_bcast, nothing, false},
                      [BCOL_KNOMIAL] = {bcol_knomial_bcast, nothing, false},
                      [BCOL_SCATTER_ALLGATHER] = {bcol_scatter_allgather, nothing, false}},
    [LMCOLL_REDUCE] = {[BCOL_DIRECT] = {bcol_direct_reduce, vectors, true},
                       [BCOL_SPLIT] = {bcol_split_reduce, vectors, true},
                       [BCOL_KNOMIAL] = {bcol_knomial_reduce, vectors, false},
                       [BCOL_BINOMIAL] = {bcol_ordered_reduce, vectors, true},
                       [BCOL_HALVING] = {bcol_halving_reduce, vectors, false}},
    [LMCOLL_ALLREDUCE] = {[BCOL_DIRECT] = {bcol_direct_allreduce, vectors, true},
                          [BCOL_SPLIT] = {bcol_split_allreduce, vectors, true},
                          [BCOL_KNOMIAL] = {bcol_knomial_allreduce, vectors, true},
                          [BCOL_DOUBLING] = {bcol_doubling_allreduce, vectors, true},
                          [BCOL_HALVING] = {bcol_halving_allreduce, vectors, false},
                          [BCOL_RING] = {bcol_ring_allreduce, vectors, false}},
    [LMCOLL_GATHER] = {[BCOL_DIRECT] = {bcol_direct_gather, nothing, false},
                       [BCOL_RELAY] = {bcol_relay_gather, bcol_relay_rooted_scratch, false}},
    [LMCOLL_GATHERV] = {[BCOL_DIRECT] = {bcol_direct_gather, nothing, false}},
    [LMCOLL_SCATTER] = {[BCOL_DIRECT] = {bcol_direct_scatter, nothing, false},
                        [BCOL_RELAY] = {bcol_relay_scatter, bcol_relay_rooted_scratch, false}},
    [LMCOLL_SCATTERV] = {[BCOL_DIRECT] = {bcol_direct_scatter, nothing, false}},
    [LMCOLL_ALLGATHER] = {ALLGATHERS},
    [LMCOLL_ALLGATHERV] = {ALLGATHERS},
    [LMCOLL_ALLTOALL] = {ALLTOALLS, [BCOL_BRUCK] = {bcol_bruck_alltoall, all_blocks_thrice, false},
                         [BCOL_RELAY] = {bcol_relay_alltoall, bcol_relay_alltoall_scratch, false}},
    [LMCOLL_ALLTOALLV] = {ALLTOALLS},
    [LMCOLL_REDUCE_SCATTER] = {REDUCE_SCATTERS},
    [LMCOLL_REDUCE_SCATTER_BLOCK] = {REDUCE_SCATTERS},
    [LMCOLL_SCAN] = {[BCOL_DIRECT] = {bcol_direct_scan, vectors, true},
                     [BCOL_DOUBLING] = {bcol_doubling_scan, vectors, true},
                     [BCOL_CHAIN] = {bcol_chain_scan, vectors, true}},
    [LMCOLL_EXSCAN] = {[BCOL_DIRECT] = {bcol_direct_exscan, vectors, true},
                       [BCOL_DOUBLING] = {bcol_doubling_exscan, vectors, true},
                       [BCOL_CHAIN] = {bcol_chain_exscan, vectors, true}},
    [LMCOLL_NEIGHBOR_ALLTOALLV] = {[BCOL_DIRECT] = {bcol_direct_neighbors, nothing, false}},
};

const char *const bcol_collective_names[BCOL_COLLECTIVE_COUNT] = {"barrier",
                                                                  "bcast",
                                                                  "reduce",
                                                                  "allreduce",
                                                                  "gather",
                                                                  "gatherv",
                                                                  "scatter",
                                                                  "scatterv",
                                                                  "allgather",
                                                                  "allgatherv",
                                                                  "alltoall",
                                                                  "alltoallv",
                                                                  "reduce_scatter",
                                                                  "reduce_scatter_block",
                                                                  "scan",
                                                                  "exscan",
                                                                  "neighbor_alltoallv"};

const char *const bcol_method_names[BCOL_METHOD_COUNT] = {
    "direct", "split", "knomial",  "binomial", "dissemination", "doubling", "halving", "scatter_allgather",
    "ring",   "chain", "pairwise", "bruck",    "relay",         "node_ring"};
