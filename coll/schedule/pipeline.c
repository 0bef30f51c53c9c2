#include "coll/schedule/pipeline.h"

#include "coll/schedule/run.h"
#include <string.h>

void coll_pipeline_init(struct coll_pipeline *pipeline, lmcoll_team *team)
{
    pipeline->team = team;
    pipeline->shared.kind = COLL_LANES;
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++) {
        pipeline->lanes[lane].scratch.kind = (int)lane;
        pipeline->lanes[lane].executor.routes = &team->routes;
    }
}

static void cut_into_segments(struct coll_pipeline *pipeline)
{
    const lmcoll_task *task = &pipeline->call->task;
    size_t segment_len = pipeline->schedule->segment_len;
    pipeline->segment_len = pipeline->len;
    pipeline->segments = 1;
    if (pipeline->len <= segment_len || (coll_is_one_of(task->collective, COLL_ALLTOALLS) && !task->in_place))
        return;
    bool reduces = coll_is_one_of(task->collective, COLL_REDUCTIONS);
    pipeline->segment_len = reduces ? lmi_max(segment_len / task->unit, 1) * task->unit : segment_len;
    pipeline->segments = (pipeline->len - 1) / pipeline->segment_len + 1;
}

static lmngr_status start(struct coll_pipeline *pipeline, const struct coll_schedule *schedule, const lmcoll_task *task)
{
    const struct coll_call *call = (const struct coll_call *)task;
    pipeline->schedule = schedule;
    pipeline->call = call;
    pipeline->failed_peer = -1;
    pipeline->send = task->send;
    pipeline->recv = task->recv;
    pipeline->len = call->largest;
    pipeline->signature = task->signature;
    pipeline->between = NULL;
    pipeline->slots = 0;
    for (int i = 0; i < COLL_MOST_STAGES; i++)
        pipeline->done[i] = 0;
    if (schedule->prepare && coll_is_one_of(task->collective, COLL_REDUCE_SCATTERS)) {
        size_t last = (size_t)task->size - 1;
        pipeline->len = task->in.counts ? ((size_t)task->in.displs[last] + task->in.counts[last]) * task->unit
                                        : (last + 1) * task->len;
        pipeline->send = task->in.base;
    }
    cut_into_segments(pipeline);
    return schedule->prepare ? schedule->prepare(pipeline) : LMNGR_OK;
}

static void end(struct coll_pipeline *pipeline)
{
    struct coll_context *context = pipeline->team->context;
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++)
        coll_return_scratch(context, &pipeline->lanes[lane].scratch);
    coll_return_scratch(context, &pipeline->shared);
    if (pipeline->block)
        lmngr_free(pipeline->block);
    pipeline->block = NULL;
    pipeline->schedule = NULL;
}

/* The stage whose task comes next in the lane, if that task may start; else -1. */
static int next_stage(const struct coll_pipeline *pipeline, enum coll_lane lane)
{
    const struct coll_stage *stages = pipeline->schedule->stages;
    const size_t *done = pipeline->done;
    int next = -1, count = pipeline->schedule->count;
    for (int i = 0; i < count; i++)
        if (stages[i].lane == lane && done[i] < pipeline->segments &&
            (next < 0 || done[i] + stages[i].position < done[next] + stages[next].position))
            next = i;
    if (next == 0)
        return pipeline->slots == 0 || done[0] < done[count - 1] + pipeline->slots ? 0 : -1;
    return next > 0 && done[next - 1] > done[next] ? next : -1;
}

BCOL_INLINE bool takes(const lmcoll_operation *operation, const lmcoll_task *task)
{
    /* A segment has whole elements, however long they are. */
    if (!operation->run ||
        (coll_is_one_of(task->collective, COLL_BIT(BCAST) | COLL_BIT(REDUCE) | COLL_BIT(ALLREDUCE)) &&
         task->len > operation->max_len))
        return false;
    return !coll_is_one_of(task->collective, COLL_REDUCTIONS) ||
           (operation->types >> task->type & operation->ops >> task->op & 1);
}

/* Bypassing the caches slows the caller's next read of a result that would have stayed in them. */
static bool outgrows_caches(const struct coll_call *call)
{
    enum { STREAMING_FROM = 32 << 20 };
    const lmcoll_task *task = &call->task;
    size_t blocks =
        coll_is_one_of(task->collective, COLL_GATHERS | COLL_ALLGATHERS | COLL_ALLTOALLS) ? (size_t)task->size : 1;
    return !coll_is_one_of(task->collective, COLL_REDUCTIONS) &&
           lmi_min(call->largest, STREAMING_FROM) * blocks >= STREAMING_FROM;
}

static lmngr_status start_algorithm(struct coll_pipeline *pipeline, struct coll_lane_state *lane, size_t segment)
{
    const struct coll_stage *stage = lane->stage;
    enum bcol_method method = stage->method;
    const struct bcol_algorithm *algorithm = &bcol_algorithms[stage->collective][method];
    struct bcol_executor *executor = &lane->executor;
    struct bcol_round *round = &executor->round;
    if (stage->collective == LMCOLL_ALLTOALL)
        lane->task.exact = method != BCOL_DIRECT || pipeline->len > BCOL_SHORT_BYTES;
    lane->task.exact |= pipeline->segments > 1;
    executor->copying.whole_len = pipeline->segments > 1 ? pipeline->len : 0;
    executor->copying.streaming = outgrows_caches(pipeline->call);
    executor->copying.by_carrier = stage->lane == COLL_NETWORK_LANE && pipeline->schedule->rail_leaders > 1;
    round->window_start = segment * pipeline->segment_len;
    round->window_len = pipeline->segment_len;
    round->radix = stage->radix;
    round->layout = stage->layout;
    round->tiling = stage->tiling;
    bcol_executor_start(executor, &lane->task, algorithm->list_round, stage->group);
    return coll_take_scratch(pipeline->team->context, &lane->scratch, algorithm->scratch_len(&lane->task, round),
                             &round->scratch);
}

_Static_assert(offsetof(lmcoll_task, neighbors) + sizeof(void *) == sizeof(lmcoll_task),
               "start_task() must copy a task's new fields");

/* Leaves lane->stage NULL if there is nothing to run. */
BCOL_INLINE lmngr_status start_task(struct coll_pipeline *pipeline, struct coll_lane_state *lane, int index)
{
    const struct coll_stage *stage = &pipeline->schedule->stages[index];
    lmcoll_task *task = &lane->task;
    const lmcoll_task *whole = &pipeline->call->task;
    /* A wide load over the call's progress, just written, would wait for every store before it to reach its reader. */
    memcpy(task, whole, offsetof(lmcoll_task, polls));
    task->progress = 0;
    task->signature = pipeline->signature;
    task->receipts = whole->receipts;
    task->neighbors = whole->neighbors;
    if (stage->group) {
        task->collective = stage->collective;
        task->size = stage->group->size;
        task->me = stage->group->me;
    }
    pipeline->status = LMNGR_OK;
    if (!stage->bind(pipeline, pipeline->done[index], task))
        return pipeline->status;
    lane->stage = stage;
    lane->is_operation = takes(&stage->operation, task);
    if (!lane->is_operation)
        return start_algorithm(pipeline, lane, pipeline->done[index]);
    if (!stage->has_envelopes)
        task->exact = true;
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status advance_task(struct coll_pipeline *pipeline, struct coll_lane_state *lane, lmcoll_task *call)
{
    const struct coll_stage *stage = lane->stage;
    lmcoll_task *task = &lane->task;
    uint32_t before = task->progress;
    /* A module that polls would keep the other lane waiting. */
    task->polls = pipeline->segments == 1 ? call->polls : 0;
    lmngr_status status =
        lane->is_operation ? stage->operation.run(stage->state, task) : bcol_executor_advance(&lane->executor);
    if (task->progress != before)
        call->progress += 2;
    if (LMI_UNLIKELY(status < 0 && !lane->is_operation))
        pipeline->failed_peer = lane->executor.failed_peer;
    else if (LMI_UNLIKELY(status < 0 && task->receipts->unusual & BCOL_REJECTED))
        pipeline->failed_peer = coll_member(stage->group, task->receipts->block);
    else if (LMI_UNLIKELY(status != LMNGR_OK) && lane->is_operation)
        status = bcol_judge_poll(coll_module_of(stage->port->endpoint), "an operation", status);
    BCOL_TRY(status);
    /* What a short broadcast's next stage passes on is what this one has brought. */
    if (task->collective == LMCOLL_BCAST && !task->exact) {
        pipeline->len = pipeline->segment_len = task->len;
        pipeline->signature = task->signature;
    }
    lane->stage = NULL;
    return LMNGR_OK;
}

/* LMNGR_OK if its task has ended. */
BCOL_INLINE lmngr_status advance_stage(struct coll_pipeline *pipeline, int index, lmcoll_task *call)
{
    struct coll_lane_state *lane = &pipeline->lanes[pipeline->schedule->stages[index].lane];
    if (!lane->stage)
        BCOL_TRY(start_task(pipeline, lane, index));
    if (lane->stage)
        BCOL_TRY(advance_task(pipeline, lane, call));
    pipeline->done[index]++;
    call->progress += 2;
    return LMNGR_OK;
}

/* Each lane in turn goes on for as long as its tasks end. */
static __attribute__((noinline)) lmngr_status overlap_stages(struct coll_pipeline *pipeline, lmcoll_task *call)
{
    const struct coll_schedule *schedule = pipeline->schedule;
    enum coll_lane lane = COLL_NODE_LANE;
    for (int idle_lanes = 0; pipeline->done[schedule->count - 1] < pipeline->segments;) {
        const struct coll_stage *running = pipeline->lanes[lane].stage;
        int index = running ? (int)(running - schedule->stages) : next_stage(pipeline, lane);
        lmngr_status status = index < 0 ? LMNGR_PENDING : advance_stage(pipeline, index, call);
        if (status < 0 || (status != LMNGR_OK && (++idle_lanes == COLL_LANES || schedule->count == 1)))
            return status;
        idle_lanes = status == LMNGR_OK ? 0 : idle_lanes;
        lane = lane == COLL_NODE_LANE && schedule->count > 1 ? COLL_NETWORK_LANE : COLL_NODE_LANE;
    }
    return LMNGR_OK;
}

/* With one segment there is nothing to overlap. */
BCOL_INLINE lmngr_status follow_stages(struct coll_pipeline *pipeline, lmcoll_task *call)
{
    for (int index = 0; index < pipeline->schedule->count; index++)
        if (pipeline->done[index] == 0)
            BCOL_TRY(advance_stage(pipeline, index, call));
    return LMNGR_OK;
}

/* The task's progress is odd from its start on. */
lmngr_status coll_run_pipeline(void *state, lmcoll_task *task)
{
    const struct coll_schedule *schedule = state;
    struct coll_pipeline *pipeline = &schedule->team->engine->pipeline;
    if (task->progress == 0) {
        task->progress = 1;
        BCOL_TRY(start(pipeline, schedule, task));
    }
    BCOL_TRY(pipeline->segments == 1 ? follow_stages(pipeline, task) : overlap_stages(pipeline, task));
    task->len = task->collective == LMCOLL_BCAST ? lmi_min(task->len, pipeline->len) : task->len;
    end(pipeline);
    return LMNGR_OK;
}

size_t coll_operation_awaited(const struct coll_stage *stage, const lmcoll_task *task, int *ranks, size_t room)
{
    const lmcoll_module *module = coll_module_of(stage->port->endpoint);
    size_t listed = module->awaited ? lmi_min(module->awaited(stage->state, task, ranks, room), room) : 0, count = 0;
    for (size_t i = 0; i < listed; i++)
        if (ranks[i] >= 0 && ranks[i] < task->size && ranks[i] != task->me)
            ranks[count++] = coll_member(stage->group, ranks[i]);
    return count;
}

size_t coll_pipeline_awaited(const struct coll_pipeline *pipeline, int *ranks, size_t room)
{
    size_t count = 0;
    for (const struct coll_lane_state *lane = pipeline->lanes; lane < pipeline->lanes + COLL_LANES; lane++)
        if (lane->stage)
            count += lane->is_operation ? coll_operation_awaited(lane->stage, &lane->task, ranks + count, room - count)
                                        : bcol_executor_awaited(&lane->executor, ranks + count, room - count);
    return count;
}

void coll_pipeline_cancel(struct coll_pipeline *pipeline)
{
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++) {
        bcol_executor_cancel(&pipeline->lanes[lane].executor);
        pipeline->lanes[lane].stage = NULL;
    }
    pipeline->schedule = NULL;
}

void coll_pipeline_free(struct coll_pipeline *pipeline)
{
    end(pipeline);
    for (enum coll_lane lane = 0; lane < COLL_LANES; lane++)
        bcol_executor_free(&pipeline->lanes[lane].executor);
}
