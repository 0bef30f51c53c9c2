/* The calls whose cost must grow slowly with the number of nodes. */
#ifndef SCALE_MEASURE_H
#define SCALE_MEASURE_H

#include "simulator.h"

/* Runs a barrier, or a bcast, reduce or allreduce of `len` bytes (a multiple of 4), checks it, and counts it. */
struct sim_counts measure(const struct sim_rank *self, lmcoll_collective collective, size_t len);

#endif
