/* Takes a call's segments through its schedule's stages. */
#ifndef COLL_PIPELINE_H
#define COLL_PIPELINE_H

#include "bcol/executor/executor.h"
#include "coll/schedule/schedule.h"
#include "coll/schedule/scratch.h"

struct coll_lane_state {
    const struct coll_stage *stage; /* whose task it has, or NULL */
    bool is_operation;
    lmcoll_task task;
    struct bcol_executor executor;
    struct coll_scratch scratch;
};

struct coll_pipeline {
    lmcoll_team *team;
    const struct coll_schedule *schedule; /* NULL between calls */
    const struct coll_call *call;
    lmngr_status status; /* a stage with no group reports here */
    int failed_peer;     /* after an error: the rank that it concerns, or -1 */

    /* The vector that is cut into segments. */
    const char *send;
    char *recv;
    size_t len, segment_len, segments;
    uint32_t signature;
    size_t done[COLL_MOST_STAGES];

    /* What one stage leaves for the next: `slots` segments, in a pool's block or in scratch. */
    char *between;
    size_t slots;
    lmngr_block *block;
    struct coll_scratch shared;

    struct coll_lane_state lanes[COLL_LANES];
};

/* The state is the schedule, and the task a coll_call's. After an error, call coll_pipeline_cancel(). */
lmcoll_operation_fn coll_run_pipeline;

void coll_pipeline_init(struct coll_pipeline *pipeline, lmcoll_team *team);
/* A module need not be able to cancel a message, so the scratch is kept until coll_pipeline_free(). */
void coll_pipeline_cancel(struct coll_pipeline *pipeline);
void coll_pipeline_free(struct coll_pipeline *pipeline);

/* Both list up to `room` ranks that the work in hand waits for, and give their number. */
size_t coll_pipeline_awaited(const struct coll_pipeline *pipeline, int *ranks, size_t room);
size_t coll_operation_awaited(const struct coll_stage *stage, const lmcoll_task *task, int *ranks, size_t room);

#endif
