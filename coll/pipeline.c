#include "coll/pipeline.h"

#include <stdlib.h>

static lmngr_status place_blocks(struct coll_pipeline *pipeline)
{
    struct bcol_task *task = &pipeline->call.task;
    if (!pipeline->displs && !(pipeline->displs = malloc((size_t)task->size * sizeof *pipeline->displs)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %d displacements; free some", task->size);
    coll_sum_counts(task->in.counts, task->size, pipeline->displs);
    task->in.displs = pipeline->displs;
    return LMNGR_OK;
}

/* The first segment is the longest. */
static void measure_scratch(struct coll_pipeline *pipeline, const lmcoll_team *team, size_t *lens)
{
    const struct coll_plan *plan = &pipeline->plan;
    for (const struct coll_stage *stage = plan->stages; stage < plan->stages + plan->count; stage++) {
        struct bcol_task task;
        coll_make_task(&task, team, &pipeline->call, plan, stage, 0, NULL);
        lens[stage->lane] =
            lmi_max(lens[stage->lane], lmi_align_up(stage->algorithm->scratch_len(&task), LMI_CACHE_LINE));
    }
}

static lmngr_status take_scratch(struct coll_pipeline *pipeline, const lmcoll_team *team)
{
    size_t lens[COLL_LANES] = {0}, sums_len = pipeline->plan.sum_slots * pipeline->plan.segment_len;
    measure_scratch(pipeline, team, lens);
    bool sums_in_pool =
        sums_len > 0 && team->routes.network && coll_borrow_block(team->context, sums_len, &pipeline->block);
    size_t lanes_len = lens[COLL_NODE_LANE] + lens[COLL_NETWORK_LANE], len = lanes_len + (sums_in_pool ? 0 : sums_len);
    char *scratch = pipeline->small_scratch;
    if (len > sizeof pipeline->small_scratch) {
        lmngr_status status = coll_take_scratch(team->context, len, &pipeline->work);
        if (status != LMNGR_OK)
            return status;
        scratch = pipeline->work;
    }
    pipeline->lanes[COLL_NODE_LANE].scratch = scratch;
    pipeline->lanes[COLL_NETWORK_LANE].scratch = scratch + lens[COLL_NODE_LANE];
    pipeline->sums = sums_len == 0 ? NULL : sums_in_pool ? lmngr_block_addr(pipeline->block) : scratch + lanes_len;
    return LMNGR_OK;
}

static void return_scratch(struct coll_pipeline *pipeline, const lmcoll_team *team)
{
    if (pipeline->work)
        coll_return_scratch(team->context, pipeline->work);
    if (pipeline->block)
        lmngr_free(pipeline->block);
    pipeline->work = NULL;
    pipeline->block = NULL;
}

lmngr_status coll_pipeline_start(struct coll_pipeline *pipeline, lmcoll_team *team, struct coll_way way)
{
    pipeline->way = way;
    if (team->shm)
        bcol_shm_set_way(team->shm, way.shm);
    pipeline->failed_peer = -1;
    lmngr_status status = pipeline->call.collective == LMCOLL_REDUCE_SCATTER ? place_blocks(pipeline) : LMNGR_OK;
    if (status != LMNGR_OK)
        return status;
    coll_make_plan(&pipeline->plan, team, &pipeline->call, way.method);
    return pipeline->plan.segments > 0 ? take_scratch(pipeline, team) : LMNGR_OK;
}

/* The stage whose task comes next in the lane, if that task may start. */
static struct coll_stage *next_stage(struct coll_plan *plan, enum coll_lane lane)
{
    struct coll_stage *next = NULL, *end = plan->stages + plan->count;
    for (struct coll_stage *stage = plan->stages; stage < end; stage++)
        if (stage->lane == lane && stage->segments_done < plan->segments &&
            (!next || stage->segments_done + stage->position < next->segments_done + next->position))
            next = stage;
    if (next == plan->stages)
        return plan->sum_slots == 0 || next->segments_done < end[-1].segments_done + plan->sum_slots ? next : NULL;
    return next && next[-1].segments_done > next->segments_done ? next : NULL;
}

static lmngr_status advance_lane(struct coll_pipeline *pipeline, lmcoll_team *team, enum coll_lane lane, bool *moved)
{
    struct bcol_walk *walk = &pipeline->lanes[lane].walk;
    if (!walk->pattern) {
        struct coll_stage *stage = pipeline->lanes[lane].stage = next_stage(&pipeline->plan, lane);
        if (!stage)
            return LMNGR_PENDING;
        coll_make_task(&walk->task, team, &pipeline->call, &pipeline->plan, stage, stage->segments_done,
                       pipeline->sums);
        walk->task.scratch = pipeline->lanes[lane].scratch;
        bool is_staged = pipeline->way.shm.single_copy_from == SIZE_MAX;
        bcol_walk_start(walk, stage->algorithm->pattern, stage->group, &team->routes, pipeline->way.streaming,
                        is_staged ? BCOL_SHM_CHUNK_BYTES : BCOL_SHM_SLICE_BYTES);
    }
    lmngr_status status = bcol_walk_advance(walk, moved);
    if (status == LMNGR_OK) {
        pipeline->lanes[lane].stage->segments_done++;
        *moved = true;
    } else if (status != LMNGR_PENDING) {
        pipeline->failed_peer = walk->failed_peer;
    }
    return status;
}

lmngr_status coll_pipeline_advance(struct coll_pipeline *pipeline, lmcoll_team *team, bool *moved)
{
    const struct coll_plan *plan = &pipeline->plan;
    const struct coll_stage *last = &plan->stages[plan->count - 1];
    for (bool task_ended = true; last->segments_done < plan->segments;) {
        if (!task_ended)
            return LMNGR_PENDING;
        task_ended = false;
        for (enum coll_lane lane = 0; lane < (plan->count > 1 ? COLL_LANES : last->lane + 1); lane++) {
            lmngr_status status = advance_lane(pipeline, team, lane, moved);
            if (status < 0)
                return status;
            task_ended |= status == LMNGR_OK;
        }
    }
    return_scratch(pipeline, team);
    return LMNGR_OK;
}

void coll_pipeline_cancel(struct coll_pipeline *pipeline, lmcoll_team *team)
{
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++)
        bcol_walk_cancel(&pipeline->lanes[lane].walk);
    return_scratch(pipeline, team);
}

void coll_pipeline_free(struct coll_pipeline *pipeline)
{
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++)
        bcol_walk_free(&pipeline->lanes[lane].walk);
    free(pipeline->displs);
}
