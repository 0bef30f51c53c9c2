/* One rank of a team that is too large to make. It builds the library's schedules, takes calls through them and has the
 * algorithms list their rounds, but no message moves and no other rank exists. */
#ifndef SCALE_LISTING_H
#define SCALE_LISTING_H

#include "measure.h"

struct listed {
    struct sim_traffic traffic;
    size_t steps; /* rounds with a message on the network */
};

/* Such a team serves only list_call(). */
struct sim_rank listing_open(int nodes, int per_node, int rank);
void listing_close(const struct sim_rank *self);

/* As measure(), but `len` is a multiple of 8. */
struct listed list_call(const struct sim_rank *self, lmcoll_collective collective, size_t len);

#endif
