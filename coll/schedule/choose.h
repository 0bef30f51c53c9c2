/* Which algorithm runs, and on how much at a time. Only what all ranks know may decide it. */
#ifndef COLL_CHOOSE_H
#define COLL_CHOOSE_H

#include "coll/schedule/call.h"

struct coll_shape {
    int size;
    bool within_node;
    bool ordered;                           /* operands must be combined in one fixed order of ranks */
    int nodes, smallest_node, largest_node; /* of the whole team across nodes; else 0 */
    size_t len;                             /* of the vector, or the largest block */
};

/* Whether LMNGR_ALGORITHM names one that may be used. */
bool coll_is_forced(const struct coll_settings *settings, lmcoll_collective collective, const struct coll_shape *shape);

enum bcol_method coll_choose(const struct coll_settings *settings, lmcoll_collective collective,
                             const struct coll_shape *shape);
int coll_choose_radix(const struct coll_settings *settings, enum bcol_method method, const struct coll_shape *shape);

/* The most bytes of each vector or block that one task covers, for a call with one stage, and for one with several.
 * An alltoall is cut only if it is in place. */
size_t coll_flat_segment(lmcoll_collective collective, enum bcol_method method, const struct coll_shape *shape);
size_t coll_pipeline_segment(int nodes);

/* Whether an allgather across nodes is short enough to go through their leaders. */
bool coll_relays_allgather(size_t total_len);

#endif
