/* Every collective on both sides of every length at which the library may change its method. */
#ifndef HARNESS_LADDER_H
#define HARNESS_LADDER_H

#include "job.h"

/* No buffer passes about `most_bytes`. Roots, types and operations are seeded. */
void ladder_run(struct rank *self, lmcoll_team *team, size_t most_bytes);

#endif
