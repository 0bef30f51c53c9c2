/* The patterns from which algorithms.c builds each algorithm. */
#ifndef BCOL_PATTERNS_H
#define BCOL_PATTERNS_H

#include "bcol/round.h"

/* direct.c: each member talks to every other that it has data for. Folds run from left to right in rank order. */
bcol_pattern bcol_direct_reduce, bcol_direct_allreduce, bcol_direct_scan, bcol_direct_exscan;
bcol_pattern bcol_direct_reduce_scatter, bcol_split_reduce, bcol_split_allreduce;
bcol_pattern bcol_direct_bcast, bcol_direct_gather, bcol_direct_scatter, bcol_direct_allgather;

/* exchange.c: every member has a different block for every other. */
bcol_pattern bcol_direct_alltoall, bcol_pairwise_alltoall, bcol_pairwise_reduce_scatter;

/* knomial.c */
bcol_pattern bcol_knomial_bcast, bcol_knomial_reduce, bcol_ordered_reduce;

/* doubling.c: the distance to the peer doubles in each round. */
bcol_pattern bcol_dissemination, bcol_doubling_allreduce, bcol_doubling_scan, bcol_doubling_exscan;

/* halving.c: ranges of parts in log(size) steps, with no byte sent twice. */
bcol_pattern bcol_halving_allreduce, bcol_halving_reduce, bcol_scatter_allgather;

/* ring.c: neighbours only. */
bcol_pattern bcol_ring_allreduce, bcol_ring_allgather, bcol_chain_scan, bcol_chain_exscan;

/* bruck.c: small blocks in log(size) steps, packed in scratch. */
bcol_pattern bcol_bruck_allgather, bcol_bruck_alltoall;

#endif
