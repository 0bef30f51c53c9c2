#include "measure.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t input(uint32_t rank, size_t index)
{
    return (rank + 1) * (2 * (uint32_t)index + 1);
}

static bool is_right(const struct sim_rank *self, const lmcoll_args *args, const uint32_t *vector)
{
    uint32_t size = (uint32_t)self->size, ranks = size % 2 ? (size + 1) / 2 * size : size / 2 * (size + 1);
    if (args->collective == LMCOLL_REDUCE && self->rank != args->root)
        return true;
    for (size_t i = 0; i < args->count; i++)
        if (vector[i] != (args->collective == LMCOLL_BCAST ? input((uint32_t)args->root, i) : ranks * input(0, i)))
            return false;
    return true;
}

struct sim_counts measure(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    uint32_t *vector = malloc(len + 1);
    int root = self->size / 3;
    const void *send = collective == LMCOLL_REDUCE && self->rank != root ? vector : LMCOLL_IN_PLACE;
    const lmcoll_args args = {sizeof args, collective, root, send, vector, len / sizeof *vector, .type = LMCOLL_UINT32};
    for (size_t i = 0; vector && i < args.count; i++)
        vector[i] = input((uint32_t)self->rank, i);
    sim_require(lmcoll_run(self->team, &args));
    if (!vector || !is_right(self, &args, vector)) {
        fprintf(stderr, "rank %d of %d has a wrong result of collective %d\n", self->rank, self->size, collective);
        exit(1);
    }
    free(vector);
    return sim_count();
}
