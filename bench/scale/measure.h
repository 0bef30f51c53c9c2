/* The calls that are counted: each collective with equal blocks of 32-bit integers. */
#ifndef SCALE_MEASURE_H
#define SCALE_MEASURE_H

#include "simulator.h"

/* The first rank of a node that has others on both sides, as most have in a scan. */
static inline int measure_root(int size, int per_node)
{
    return size / per_node / 3 * per_node;
}

struct measured_call {
    lmcoll_args args;
    size_t send_len, recv_len;
};

/* `len` is that of the vector, or of one block, and a multiple of 4. The call has no buffers or arrays yet. */
struct measured_call measure_describe(const struct sim_rank *self, lmcoll_collective collective, size_t len);

/* Gives the call what it lacks. Its buffers take no memory until they are written. */
void measure_equip(struct measured_call *call, int size);
void measure_free(struct measured_call *call);

/* Runs the call, checks its result, and counts it. */
struct sim_counts measure(const struct sim_rank *self, lmcoll_collective collective, size_t len);

#endif
