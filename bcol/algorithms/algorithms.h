/* The algorithms that table.c lists. */
#ifndef BCOL_ALGORITHMS_H
#define BCOL_ALGORITHMS_H

#include "bcol/algorithms/round.h"

/* direct.c: each member talks to every other that it has data for. Folds run from left to right in rank order. */
bcol_algorithm_fn bcol_direct_reduce, bcol_direct_allreduce, bcol_direct_scan, bcol_direct_exscan;
bcol_algorithm_fn bcol_direct_reduce_scatter;
bcol_algorithm_fn bcol_direct_bcast, bcol_direct_gather, bcol_direct_scatter, bcol_direct_allgather;

/* alltoall.c: every member has a different block for each of its peers. */
bcol_algorithm_fn bcol_direct_alltoall, bcol_pairwise_alltoall, bcol_pairwise_reduce_scatter, bcol_direct_neighbors;

/* split.c: every member works on a part of the vector, level by level. */
bcol_algorithm_fn bcol_split_reduce, bcol_split_allreduce, bcol_split_bcast, bcol_split_allgather,
    bcol_split_reduce_scatter;
bcol_scratch_fn bcol_split_allgather_scratch, bcol_split_reduce_scatter_scratch;

/* relay.c: short blocks cross the network together, through the nodes' leaders. */
bcol_algorithm_fn bcol_relay_gather, bcol_relay_scatter, bcol_relay_alltoall;
bcol_scratch_fn bcol_relay_rooted_scratch, bcol_relay_alltoall_scratch;

/* knomial.c */
bcol_algorithm_fn bcol_knomial_bcast, bcol_knomial_reduce, bcol_knomial_allreduce, bcol_ordered_reduce;

/* doubling.c: the distance to the peer doubles in each round. */
bcol_algorithm_fn bcol_dissemination, bcol_doubling_allreduce, bcol_doubling_scan, bcol_doubling_exscan;

/* halving.c: ranges of parts in log(size) steps, with no byte sent twice. */
bcol_algorithm_fn bcol_halving_allreduce, bcol_halving_reduce, bcol_scatter_allgather;

/* ring.c: neighbours only. */
bcol_algorithm_fn bcol_ring_allreduce, bcol_ring_allgather, bcol_chain_scan, bcol_chain_exscan;

/* node_ring.c: a network step for each node, in which all its ranks take part. */
bcol_algorithm_fn bcol_node_ring_allgather, bcol_node_ring_reduce_scatter;
bcol_scratch_fn bcol_node_ring_reduce_scatter_scratch;

/* bruck.c: small blocks in log(size) steps, packed in scratch. */
bcol_algorithm_fn bcol_bruck_allgather, bcol_bruck_alltoall;

#endif
