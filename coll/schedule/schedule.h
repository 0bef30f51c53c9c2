/* How a team runs one collective for one class of length: a list of stages that the call's segments pass through in
 * turn. Each stage is one module's whole operation on a group, or one algorithm over its messages. A schedule is built
 * at the first such call, and kept. */
#ifndef COLL_SCHEDULE_H
#define COLL_SCHEDULE_H

#include "coll/schedule/call.h"

/* Class 0 is empty, and class c > 0 has the lengths up to 2^(c - 1). */
enum { COLL_CLASSES = 65, COLL_MOST_STAGES = 4 };

/* Stages within the node and on the network run at the same time, each lane doing one task at once. */
enum coll_lane { COLL_NODE_LANE, COLL_NETWORK_LANE, COLL_LANES };

struct coll_pipeline;

/* Turns a copy of the call's task into the stage's task for a segment. False if that leaves this rank nothing to run;
 * a stage with no group does all its work here. */
typedef bool coll_bind_fn(struct coll_pipeline *pipeline, size_t segment, lmcoll_task *task);

struct coll_stage {
    coll_bind_fn *bind;
    lmcoll_collective collective;
    const struct bcol_group *group;
    enum coll_lane lane;
    /* The same on all ranks. A lane takes tasks in order of segment + position, and then of position, so ranks never
     * wait for each other in a circle. */
    size_t position;

    /* Used for the types and operations that it takes. */
    lmcoll_operation operation;
    const struct coll_port *port;
    void *state;
    bool has_envelopes;

    enum bcol_method method;
    int radix;
    const struct bcol_tiling *tiling;
    const struct bcol_layout *layout;
};

struct coll_schedule {
    /* A call is run(state, its task): the operation of a lone stage that needs nothing else, or else the pipeline. */
    lmcoll_operation_fn *run;
    void *state;

    lmcoll_team *team;
    lmngr_status (*prepare)(struct coll_pipeline *pipeline); /* optional; before the first stage */
    size_t segment_len;
    int rail_leaders;
    struct coll_schedule *next;
    int count;
    struct coll_stage stages[];
};

BCOL_INLINE unsigned coll_class_of(size_t len)
{
    return len <= 1 ? (unsigned)len : 65 - (unsigned)__builtin_clzll(len - 1);
}

BCOL_INLINE size_t coll_schedule_index(const struct coll_call *call)
{
    return 2 * coll_class_of(call->largest) + !call->commutative;
}

/* NULL if it has not been built. */
BCOL_INLINE struct coll_schedule *coll_kept_schedule(const lmcoll_team *team, const struct coll_call *call)
{
    struct coll_schedule **row = team->schedules[call->task.collective];
    return LMI_LIKELY(row) ? row[coll_schedule_index(call)] : NULL;
}

/* The team has its engine. */
lmngr_status coll_find_schedule(lmcoll_team *team, const struct coll_call *call, struct coll_schedule **found);
void coll_free_schedules(lmcoll_team *team);

/* Whether a broadcast's receivers may offer more room than the root sends. */
bool coll_has_tolerant_bcast(const lmcoll_team *team);

#endif
