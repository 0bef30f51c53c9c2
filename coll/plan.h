/* A call as a flat list of stages, each one algorithm over one group, that its segments pass through in turn. */
#ifndef COLL_PLAN_H
#define COLL_PLAN_H

#include "coll/call.h"

/* COLL_SUM is where a leader keeps what its ranks have reduced, on its way to the next level. */
enum coll_buffer { COLL_SEND, COLL_RECV, COLL_SUM };

/* Stages within the node and on the network run at the same time, each lane doing one task at once. */
enum coll_lane { COLL_NODE_LANE, COLL_NETWORK_LANE, COLL_LANES };

struct coll_stage {
    lmcoll_collective collective;
    const struct bcol_algorithm *algorithm;
    const struct bcol_group *group;
    int root;
    enum coll_buffer from, to;
    enum coll_lane lane;
    /* The same on all ranks. A lane takes tasks in order of segment + position, and then of position, so ranks never
     * wait for each other in a circle. */
    size_t position;
    size_t segments_done;
};

struct coll_plan {
    struct coll_stage stages[2 * COLL_MAX_LEVELS];
    int count;
    size_t segment_len, segments;
    size_t sum_slots; /* segments that COLL_SUM holds at once; 0 if it is not used */
};

/* `tuned` replaces BCOL_DIRECT or BCOL_SPLIT, which give the same bits, unless it is COLL_NOT_FORCED. */
void coll_make_plan(struct coll_plan *plan, const lmcoll_team *team, const struct coll_call *call, uint8_t tuned);

/* The algorithm for a call whose plan would be its own task over the whole team, as it stands; otherwise NULL. */
const struct bcol_algorithm *coll_plan_at_a_glance(const lmcoll_team *team, const struct coll_call *call);

/* What a stage does with one segment; all of the task but its scratch. */
void coll_make_task(struct bcol_task *task, const lmcoll_team *team, const struct coll_call *call,
                    const struct coll_plan *plan, const struct coll_stage *stage, size_t segment, char *sums);

#endif
