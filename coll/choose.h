/* Which algorithm runs, and on how much at a time. Only what all ranks know may decide it. */
#ifndef COLL_CHOOSE_H
#define COLL_CHOOSE_H

#include "coll/call.h"

struct coll_shape {
    int size;
    bool within_node;
    bool ordered; /* operands must be combined in one fixed order of ranks */
    size_t len;   /* of the vector, or the largest block */
};

enum bcol_method coll_choose(const struct coll_settings *settings, lmcoll_collective collective,
                             const struct coll_shape *shape);

/* The most bytes of each vector or block that one task covers, for a call with one stage, and for one with several. */
size_t coll_flat_segment(const struct coll_call *call, enum bcol_method method, const struct coll_shape *shape);
size_t coll_pipeline_segment(int nodes);

/* Whether a call within one node is long enough to need every core, and not only the leaders'. */
bool coll_wants_every_core(const struct coll_call *call);

#endif
