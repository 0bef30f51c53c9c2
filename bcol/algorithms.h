/* Every algorithm, by the collective that it computes and its name in LMNGR_ALGORITHM. */
#ifndef BCOL_ALGORITHMS_H
#define BCOL_ALGORITHMS_H

#include "bcol/round.h"

enum { BCOL_COLLECTIVE_COUNT = LMCOLL_EXSCAN + 1 };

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
    BCOL_METHOD_COUNT
};

struct bcol_algorithm {
    bcol_pattern *pattern; /* NULL if the method does not apply. Only BCOL_DIRECT takes a group of one */
    size_t (*scratch_len)(const struct bcol_task *task);
    bool keeps_rank_order; /* so it suits operations that do not commute */
};

extern const struct bcol_algorithm bcol_algorithms[BCOL_COLLECTIVE_COUNT][BCOL_METHOD_COUNT];
extern const char *const bcol_collective_names[BCOL_COLLECTIVE_COUNT];
extern const char *const bcol_method_names[BCOL_METHOD_COUNT];

#endif
