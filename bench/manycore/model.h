#ifndef MANYCORE_MODEL_H
#define MANYCORE_MODEL_H

enum { DISTANCES = 3 }; /* within a last-level cache, within a package, between packages */

struct cost {
    double ns; /* from all ranks' common start until the last has finished */
    long lines[DISTANCES];
};

/* MODEL_FILE names a new file that all ranks share. MODEL_MACHINE has the cores in a cache, those in a package, and
 * the nanoseconds at each distance. A failure ends the process with a message. */
void model_open(int rank, int size);

/* Only the shared mappings that there were at the last such call are charged. */
void model_find_shared_memory(void);

/* All ranks call these around what is to be charged. */
void model_begin(void);
struct cost model_end(void);

#endif
