/* Runs one call's plan, taking its segments through its stages. */
#ifndef COLL_PIPELINE_H
#define COLL_PIPELINE_H

#include "coll/plan.h"
#include "coll/scratch.h"
#include "coll/tuner.h"

struct coll_pipeline {
    struct coll_call call;
    struct coll_way way;
    struct coll_plan plan;
    struct {
        struct bcol_walk walk;
        struct coll_stage *stage; /* whose task the walk has */
        char *scratch;
    } lanes[COLL_LANES];
    int failed_peer; /* after an error: whose link gave it, or -1 */

    char *work;
    lmngr_block *block;
    char *sums;        /* in one of those two, or in small_scratch */
    ptrdiff_t *displs; /* for REDUCE_SCATTER */
    _Alignas(LMI_CACHE_LINE) char small_scratch[2048];
};

/* The caller has set pipeline->call. */
lmngr_status coll_pipeline_start(struct coll_pipeline *pipeline, lmcoll_team *team, struct coll_way way);

/* Sets *moved if anything did. After an error, call coll_pipeline_cancel(). */
lmngr_status coll_pipeline_advance(struct coll_pipeline *pipeline, lmcoll_team *team, bool *moved);

void coll_pipeline_cancel(struct coll_pipeline *pipeline, lmcoll_team *team);
void coll_pipeline_free(struct coll_pipeline *pipeline);

#endif
