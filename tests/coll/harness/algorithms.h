/* Setting LMNGR_ALGORITHM so that, in turn, every algorithm of the library runs. */
#ifndef HARNESS_ALGORITHMS_H
#define HARNESS_ALGORITHMS_H

#include "require.h"

/* Call it once, first. Returns the most algorithms that a collective has. */
size_t learn_algorithms(void);

/* Forces each collective's algorithm number `turn` or, with a seed, any. */
void force_algorithms(size_t turn, uint64_t *seed);

#endif
