/* Every algorithm, by the collective that it computes and its name in LMNGR_ALGORITHM. */
#ifndef BCOL_TABLE_H
#define BCOL_TABLE_H

#include "bcol/algorithms/round.h"

enum bcol_method {
    BCOL_DIRECT,
    BCOL_SPLIT,
    BCOL_KNOMIAL,
    BCOL_BINOMIAL,
    BCOL_DISSEMINATION,
    BCOL_DOUBLING,
    BCOL_HALVING,
    BCOL_SCATTER_ALLGATHER,
    BCOL_RING,
    BCOL_CHAIN,
    BCOL_PAIRWISE,
    BCOL_BRUCK,
    BCOL_RELAY,
    BCOL_NODE_RING,
    BCOL_METHOD_COUNT
};

struct bcol_algorithm {
    bcol_algorithm_fn *list_round; /* NULL if the method does not apply. Only BCOL_DIRECT takes a group of one */
    bcol_scratch_fn *scratch_len;
    bool keeps_rank_order; /* so it suits operations that do not commute */
};

extern const struct bcol_algorithm bcol_algorithms[BCOL_COLLECTIVE_COUNT][BCOL_METHOD_COUNT];
extern const char *const bcol_collective_names[BCOL_COLLECTIVE_COUNT];
extern const char *const bcol_method_names[BCOL_METHOD_COUNT];

#endif
