#include "coll/engine.h"

#include "coll/failure.h"
#include "coll/recurring.h"
#include <stdlib.h>
#include <string.h>

static lmngr_status create_engine(lmcoll_team *team)
{
    team->engine = aligned_alloc(_Alignof(struct coll_engine), sizeof *team->engine);
    if (!team->engine)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a collective's state; free some");
    memset(team->engine, 0, sizeof *team->engine);
    return team->context->settings.check ? coll_check_create(team->size, &team->engine->check) : LMNGR_OK;
}

/* A collective of the library's own. Like every start here, it gives LMNGR_PENDING or an error. */
static lmngr_status start_own(lmcoll_team *team, const lmcoll_args *args)
{
    struct coll_pipeline *pipeline = &team->engine->pipeline;
    lmngr_status status = coll_read_call(&pipeline->call, team, args);
    if (status == LMNGR_OK)
        status = coll_pipeline_start(pipeline, team, coll_usual_way(team, &pipeline->call));
    return status == LMNGR_OK ? LMNGR_PENDING : status;
}

static lmngr_status start_call(lmcoll_team *team, const struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    engine->phase = COLL_RUNNING;
    if (engine->contest)
        engine->trial_start_ns = lmi_now_ns();
    engine->pipeline.call = *call;
    lmngr_status status = coll_pipeline_start(&engine->pipeline, team, engine->way);
    return status == LMNGR_OK ? LMNGR_PENDING : status;
}

static lmngr_status choose_way(lmcoll_team *team, const struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    if (team->shm)
        coll_note_buffers(call);
    lmngr_status status = coll_tuner_choose(&engine->tuner, team, call, &engine->way, &engine->contest);
    if (status != LMNGR_OK)
        return status;
    if (!engine->contest)
        return start_call(team, call);
    engine->phase = COLL_LINING_UP;
    return start_own(team, &(lmcoll_args){.collective = LMCOLL_BARRIER});
}

static lmngr_status go_on_checking(lmcoll_team *team, const struct coll_call *call)
{
    lmcoll_args next;
    team->engine->phase = COLL_CHECKING;
    lmngr_status status = coll_check_step(team->engine->check, call, team->engine->check_step++, &next);
    if (status == LMNGR_PENDING)
        return start_own(team, &next);
    return status == LMNGR_OK ? choose_way(team, call) : status;
}

/* Starts what follows the phase that has ended; LMNGR_OK if nothing does. */
static lmngr_status next_phase(lmcoll_team *team, const struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    lmcoll_args vote;
    switch (engine->phase) {
    case COLL_IDLE:
        engine->check_step = 0;
        return engine->check ? go_on_checking(team, call) : choose_way(team, call);
    case COLL_CHECKING:
        return go_on_checking(team, call);
    case COLL_LINING_UP:
        return start_call(team, call);
    case COLL_RUNNING:
        if (!engine->contest ||
            !coll_tuner_record(engine->contest, lmi_now_ns() - engine->trial_start_ns, call->largest, &vote))
            return LMNGR_OK;
        engine->phase = COLL_VOTING;
        return start_own(team, &vote);
    default:
        coll_tuner_decide(engine->contest);
        return LMNGR_OK;
    }
}

static void begin_wait(lmcoll_team *team, const struct coll_call *call)
{
    team->wait.collective = call->collective;
    team->wait.short_peers = team->wait.polls = 0;
    team->wait.warned = false;
}

struct bcol_walk *coll_engine_start_walk(lmcoll_team *team, const struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    if (!engine || engine->check || team->failure != LMNGR_OK || call->largest == 0)
        return NULL;
    const struct bcol_algorithm *algorithm = coll_plan_at_a_glance(team, call);
    if (!algorithm || algorithm->scratch_len(&call->task) > sizeof engine->pipeline.small_scratch)
        return NULL;
    begin_wait(team, call);
    struct bcol_walk *walk = &engine->pipeline.lanes[COLL_NODE_LANE].walk;
    walk->task = call->task;
    walk->task.scratch = engine->pipeline.small_scratch;
    bcol_walk_start(walk, algorithm->pattern, &team->hierarchy.all, &team->routes, false, SIZE_MAX);
    return walk;
}

static lmngr_status begin(lmcoll_team *team, const struct coll_call *call)
{
    begin_wait(team, call);
    lmngr_status status = team->engine ? LMNGR_OK : create_engine(team);
    return status == LMNGR_OK ? next_phase(team, call) : status;
}

lmngr_status coll_engine_advance(lmcoll_team *team, const struct coll_call *call, bool *moved)
{
    if (LMI_UNLIKELY(team->failure != LMNGR_OK))
        return coll_repeat_failure(team);
    lmngr_status status = team->engine && team->engine->phase != COLL_IDLE ? LMNGR_PENDING : begin(team, call);
    while (status == LMNGR_PENDING) {
        struct coll_pipeline *pipeline = &team->engine->pipeline;
        status = coll_pipeline_advance(pipeline, team, moved);
        if (status == LMNGR_PENDING)
            return status;
        if (LMI_UNLIKELY(status != LMNGR_OK))
            return coll_fail(team, status, pipeline->failed_peer);
        status = next_phase(team, call);
    }
    if (LMI_UNLIKELY(status != LMNGR_OK && status != LMNGR_ERR_MISMATCH))
        return coll_fail(team, status, -1);
    team->engine->phase = COLL_IDLE;
    return status;
}

void coll_engine_cancel(lmcoll_team *team)
{
    if (team->engine)
        coll_pipeline_cancel(&team->engine->pipeline, team);
}

void coll_engine_free(lmcoll_team *team)
{
    if (!team->engine)
        return;
    coll_pipeline_free(&team->engine->pipeline);
    coll_tuner_free(team->engine->tuner);
    free(team->engine->check);
    free(team->engine);
}
