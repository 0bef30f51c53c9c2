#include "measure.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define BIT(name) (1U << LMCOLL_##name)

enum {
    GATHERS = BIT(GATHER) | BIT(GATHERV),
    SCATTERS = BIT(SCATTER) | BIT(SCATTERV),
    ALLGATHERS = BIT(ALLGATHER) | BIT(ALLGATHERV),
    ALLTOALLS = BIT(ALLTOALL) | BIT(ALLTOALLV),
    REDUCE_SCATTERS = BIT(REDUCE_SCATTER) | BIT(REDUCE_SCATTER_BLOCK),
    COUNTED = BIT(GATHERV) | BIT(SCATTERV) | BIT(ALLGATHERV) | BIT(ALLTOALLV) | BIT(REDUCE_SCATTER)
};

static bool is_one_of(lmcoll_collective collective, unsigned set)
{
    return set >> collective & 1;
}

struct measured_call measure_describe(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    int root = measure_root(self->size, self->per_node);
    bool is_root = self->rank == root;
    bool sends_all = is_one_of(collective, ALLTOALLS | REDUCE_SCATTERS | (is_root ? SCATTERS : 0));
    bool receives_all = is_one_of(collective, ALLTOALLS | ALLGATHERS | (is_root ? GATHERS : 0));
    bool has_result =
        (is_root || !is_one_of(collective, GATHERS | BIT(REDUCE))) && (collective != LMCOLL_EXSCAN || self->rank > 0);
    size_t all = (size_t)self->size * len, own = has_result ? len : 0;
    return (struct measured_call){.args = {.struct_size = sizeof(lmcoll_args),
                                           .collective = collective,
                                           .root = root,
                                           .count = len / sizeof(uint32_t),
                                           .type = LMCOLL_UINT32},
                                  .send_len = sends_all ? all : len,
                                  .recv_len = receives_all ? all : own};
}

static size_t buffers_len(const struct measured_call *call)
{
    return call->send_len + call->recv_len + 1;
}

void measure_equip(struct measured_call *call, int size)
{
    lmcoll_args *args = &call->args;
    size_t entries = is_one_of(args->collective, COUNTED) ? (size_t)size : 1;
    size_t *counts = malloc(entries * sizeof *counts);
    ptrdiff_t *displs = malloc(entries * sizeof *displs);
    char *buffers =
        mmap(NULL, buffers_len(call), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (!counts || !displs || buffers == MAP_FAILED) {
        fprintf(stderr, "no room for buffers of %zu bytes; ask for fewer bytes or ranks\n", buffers_len(call));
        exit(1);
    }
    madvise(buffers, buffers_len(call), MADV_NOHUGEPAGE);
    for (size_t i = 0; i < entries; i++) {
        counts[i] = args->count;
        displs[i] = (ptrdiff_t)(i * args->count);
    }
    args->send = buffers;
    args->recv = buffers + call->send_len;
    args->send_counts = args->recv_counts = counts;
    args->send_displs = args->recv_displs = displs;
}

void measure_free(struct measured_call *call)
{
    munmap((void *)call->args.send, buffers_len(call));
    free((void *)call->args.send_counts);
    free((void *)call->args.send_displs);
}

static uint32_t input(size_t rank, size_t index)
{
    return (uint32_t)((rank + 1) * (2 * index + 1));
}

static uint32_t sum_of_first(size_t ranks, size_t index)
{
    return (uint32_t)(ranks * (ranks + 1) / 2) * input(0, index);
}

static uint32_t result(const struct sim_rank *self, const lmcoll_args *args, size_t index)
{
    size_t rank = (size_t)self->rank, count = args->count;
    if (is_one_of(args->collective, GATHERS | ALLGATHERS))
        return input(index / count, index % count);
    if (is_one_of(args->collective, ALLTOALLS))
        return input(index / count, rank * count + index % count);
    if (is_one_of(args->collective, SCATTERS | REDUCE_SCATTERS))
        index += rank * count;
    if (is_one_of(args->collective, SCATTERS | BIT(BCAST)))
        return input((size_t)args->root, index);
    if (is_one_of(args->collective, BIT(SCAN) | BIT(EXSCAN)))
        return sum_of_first(rank + (args->collective == LMCOLL_SCAN), index);
    return sum_of_first((size_t)self->size, index);
}

struct sim_counts measure(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    struct measured_call call = measure_describe(self, collective, len);
    measure_equip(&call, self->size);
    uint32_t *recv = call.args.recv, *send = collective == LMCOLL_BCAST ? recv : (uint32_t *)call.args.send;
    for (size_t i = 0; i < call.send_len / sizeof *send; i++)
        send[i] = input((size_t)self->rank, i);
    sim_require(lmcoll_run(self->team, &call.args));
    for (size_t i = 0; call.args.count > 0 && i < call.recv_len / sizeof *recv; i++) {
        if (recv[i] != result(self, &call.args, i)) {
            fprintf(stderr, "rank %d of %d has a wrong result of collective %d\n", self->rank, self->size, collective);
            exit(1);
        }
    }
    measure_free(&call);
    return sim_count();
}
