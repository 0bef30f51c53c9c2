#include "coll/schedule/run.h"

#include "coll/schedule/accumulate.h"
#include "coll/schedule/check.h"
#include "coll/schedule/huge_pages.h"
#include "coll/schedule/mismatch.h"
#include "coll/team/failure.h"
#include <stdlib.h>
#include <string.h>

void coll_set_slow_paths(lmcoll_team *team)
{
    unsigned own = COLL_BIT(REDUCE_SCATTER) | (coll_has_tolerant_bcast(team) ? 0 : COLL_BIT(BCAST));
    team->slow_paths = team->context->settings.check ? ~0U : own;
    /* Another thread may have aborted the team just now. */
    if (team->failure)
        team->slow_paths = ~0U;
}

static lmngr_status create_engine(lmcoll_team *team)
{
    struct coll_engine *engine = team->engine = calloc(1, sizeof *engine);
    if (!engine)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a collective's state; free some");
    coll_pipeline_init(&engine->pipeline, team);
    return team->context->settings.check ? coll_check_create(team->size, &engine->check) : LMNGR_OK;
}

static void sign(lmcoll_team *team, lmcoll_task *task)
{
    coll_count_call(team, task, task->collective, coll_next_signature(team, task));
}

/* Starts engine->inner, which is signed. Like every start here, it gives LMNGR_PENDING or an error. */
static lmngr_status start_inner(lmcoll_team *team)
{
    struct coll_engine *engine = team->engine;
    struct coll_call *inner = &engine->inner;
    struct coll_schedule *schedule;
    BCOL_TRY(coll_find_schedule(team, inner, &schedule));
    inner->run = schedule->run;
    inner->state = schedule->state;
    inner->task.progress = 0;
    inner->task.receipts = &team->receipts;
    team->receipts.received = inner->received;
    if (inner->largest > BCOL_SHORT_BYTES && team->routes.within_node && engine->phase == COLL_RUNNING)
        coll_note_buffers(inner);
    return LMNGR_PENDING;
}

/* A collective of the library's own. */
static lmngr_status start_own(lmcoll_team *team, const lmcoll_args *args)
{
    BCOL_TRY(coll_read_call(&team->engine->inner, team, args));
    sign(team, &team->engine->inner.task);
    return start_inner(team);
}

static lmngr_status place_blocks(lmcoll_team *team, lmcoll_blocks *blocks)
{
    struct coll_engine *engine = team->engine;
    if (!engine->displs && !(engine->displs = malloc((size_t)team->size * sizeof *engine->displs)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %d displacements; free some", team->size);
    ptrdiff_t sum = 0;
    for (int rank = 0; rank < team->size; sum += (ptrdiff_t)blocks->counts[rank++])
        engine->displs[rank] = sum;
    blocks->displs = engine->displs;
    return LMNGR_OK;
}

/* Every broadcast starts as a short one, so that ranks meet whatever room they offer. A long one sends its length. */
static lmngr_status announce(lmcoll_team *team)
{
    struct coll_engine *engine = team->engine;
    lmcoll_task *task = &engine->inner.task;
    engine->phase = COLL_ANNOUNCING;
    engine->announced_len = task->len;
    engine->inner.largest = task->len = task->me == task->root ? sizeof engine->announced_len : BCOL_SHORT_BYTES;
    if (task->me == task->root) {
        task->recv = (char *)&engine->announced_len;
        task->signature |= BCOL_ANNOUNCES;
    }
    return start_inner(team);
}

static lmngr_status follow_announcement(lmcoll_team *team, struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    size_t len = call->task.len;
    if (call->task.me != call->task.root) {
        bool is_long = team->receipts.unusual & BCOL_ANNOUNCED;
        if (is_long)
            memcpy(&engine->announced_len, call->task.recv, sizeof engine->announced_len);
        team->receipts.unusual = 0;
        lmcoll_task room = call->task;
        BCOL_TRY(bcol_accept(&room, room.root, room.signature, is_long ? engine->announced_len : engine->inner.task.len,
                             &len));
        if (!is_long)
            return LMNGR_OK;
    }
    engine->phase = COLL_RUNNING;
    engine->inner = *call;
    engine->inner.largest = engine->inner.task.len = len;
    engine->inner.task.exact = true;
    return start_inner(team);
}

static lmngr_status go_on_accumulating(lmcoll_team *team)
{
    struct coll_engine *engine = team->engine;
    lmcoll_args next;
    engine->phase = COLL_ACCUMULATING;
    if (coll_accumulate_step(engine->accumulator, &next) == LMNGR_OK)
        return LMNGR_OK;
    lmngr_status status = start_own(team, &next);
    engine->inner.task.exact = true; /* Ranks whose counts differ must not get a sum. */
    return status;
}

static lmngr_status start_call(lmcoll_team *team, struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    engine->inner = *call;
    if (call->accumulates && call->largest > 0) {
        BCOL_TRY(coll_accumulate_begin(&engine->accumulator, team, call));
        if (!coll_accumulate_in_order(engine->accumulator, &engine->inner))
            return go_on_accumulating(team);
    }
    sign(team, &call->task);
    engine->inner.task.signature = call->task.signature;
    engine->phase = COLL_RUNNING;
    if (call->task.collective == LMCOLL_REDUCE_SCATTER)
        BCOL_TRY(place_blocks(team, &engine->inner.task.in));
    if (call->task.collective == LMCOLL_BCAST && !coll_has_tolerant_bcast(team))
        engine->inner.task.exact = true;
    else if (call->task.collective == LMCOLL_BCAST && call->largest > BCOL_SHORT_BYTES)
        return announce(team);
    return start_inner(team);
}

static lmngr_status go_on_checking(lmcoll_team *team, struct coll_call *call)
{
    lmcoll_args next;
    team->engine->phase = COLL_CHECKING;
    lmngr_status status = coll_check_step(team->engine->check, call, team->engine->check_step++, &next);
    if (status == LMNGR_PENDING)
        return start_own(team, &next);
    return status == LMNGR_OK ? start_call(team, call) : status;
}

static void end_call(const lmcoll_team *team, const struct coll_call *call)
{
    if (call->averages && !call->accumulates && call->task.recv)
        bcol_divide((lmcoll_type)call->task.type, call->task.recv, call->task.len, team->size);
}

/* Starts what follows the phase that has ended; LMNGR_OK if nothing does. */
static lmngr_status next_phase(lmcoll_team *team, struct coll_call *call)
{
    struct coll_engine *engine = team->engine;
    switch (engine->phase) {
    case COLL_CHECKING:
        return go_on_checking(team, call);
    case COLL_ANNOUNCING:
        return follow_announcement(team, call);
    case COLL_ACCUMULATING:
        return go_on_accumulating(team);
    default:
        end_call(team, call);
        return LMNGR_OK;
    }
}

static lmngr_status first_phase(lmcoll_team *team, struct coll_call *call)
{
    if (LMI_UNLIKELY(team->failure))
        return LMNGR_ERR_STATE;
    if (LMI_UNLIKELY(!team->engine))
        BCOL_TRY(create_engine(team));
    team->engine->check_step = 0;
    return team->engine->check ? go_on_checking(team, call) : start_call(team, call);
}

/* The task's progress is odd from its start on. */
lmngr_status coll_run_slow_path(void *state, lmcoll_task *task)
{
    lmcoll_team *team = state;
    struct coll_call *call = (struct coll_call *)task;
    lmngr_status status = task->progress == 0 ? first_phase(team, call) : LMNGR_PENDING;
    for (task->progress |= 1; status == LMNGR_PENDING; status = next_phase(team, call)) {
        struct coll_call *inner = &team->engine->inner;
        uint32_t before = inner->task.progress;
        inner->task.polls = task->polls;
        status = inner->run(inner->state, &inner->task);
        if (inner->task.progress != before || status == LMNGR_OK)
            task->progress += 2;
        if (status == LMNGR_ERR_MISMATCH)
            return LMNGR_ERR_PEER;
        BCOL_TRY(status);
    }
    return status;
}

const struct coll_call *coll_running_call(const lmcoll_team *team)
{
    return team->call->run == coll_run_slow_path && team->engine ? &team->engine->inner : team->call;
}

size_t coll_list_awaited(const lmcoll_team *team, int *ranks, size_t room)
{
    const struct coll_call *call = coll_running_call(team);
    if (call->run == coll_run_pipeline)
        return coll_pipeline_awaited(&team->engine->pipeline, ranks, room);
    const struct coll_schedule *schedule = coll_kept_schedule(team, call);
    return coll_operation_awaited(&schedule->stages[0], &call->task, ranks, room);
}

static int culprit_of(const lmcoll_team *team)
{
    if (team->engine && team->engine->pipeline.schedule)
        return team->engine->pipeline.failed_peer;
    if (!team->receipts.unusual)
        return -1;
    if (team->call->task.collective == LMCOLL_NEIGHBOR_ALLTOALLV)
        return team->call->neighbors.sources[team->receipts.block];
    return team->call->task.collective == LMCOLL_BCAST && !(team->receipts.signature ^ team->call->task.signature)
               ? team->call->task.root
               : team->receipts.block;
}

lmngr_status coll_conclude(lmcoll_team *team, lmngr_status status)
{
    struct lmcoll_receipts *receipts = &team->receipts;
    const lmcoll_task *task = &team->call->task;
    const char *name = bcol_collective_names[task->collective];
    unsigned unusual = receipts->unusual;
    if (status == LMNGR_ERR_MISMATCH && team->call->run == coll_run_slow_path && !team->failure)
        return status;
    if (status == LMNGR_OK && unusual == BCOL_TRUNCATED) {
        receipts->unusual = 0;
        bool has_one_block = coll_is_one_of(task->collective, COLL_BIT(BCAST) | COLL_SCATTERS);
        int sender = has_one_block                                   ? task->root
                     : task->collective == LMCOLL_NEIGHBOR_ALLTOALLV ? team->call->neighbors.sources[receipts->block]
                                                                     : receipts->block;
        return LMI_FAIL(LMNGR_ERR_TRUNCATED, "%s: rank %d sent %zu bytes, and rank %d has room for %zu; give it more",
                        name, sender, receipts->sent_len, team->rank, receipts->room);
    }
    if (status == LMNGR_OK)
        return coll_fail(team,
                         LMI_FAIL(LMNGR_ERR_PEER, "rank %d sends more than %d bytes, and rank %d has room for %zu",
                                  task->root, BCOL_SHORT_BYTES, team->rank, team->call->largest),
                         -1);
    int culprit = culprit_of(team);
    if (unusual & BCOL_REJECTED)
        coll_describe_rejection(team, culprit, coll_running_call(team)->task.signature);
    if (status > 0)
        status = LMI_FAIL(LMNGR_ERR_SYSTEM, "a module is faulty: it gave %d, which is no status", (int)status);
    return coll_fail(team, status, unusual & BCOL_REJECTED ? -1 : culprit);
}

lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer)
{
    if (!team->abandoned) {
        coll_fail_in(team, bcol_collective_names[team->call->task.collective], status,
                     peer >= 0 && peer < team->size ? team->routes.to[peer].link : NULL);
        /* A module's operation may be using the pipeline's scratch. */
        coll_close_groups(team);
        if (team->engine)
            coll_pipeline_cancel(&team->engine->pipeline);
    }
    team->abandoned = true;
    team->receipts.unusual = 0;
    return coll_repeat_failure(team);
}

void coll_engine_free(lmcoll_team *team)
{
    if (!team->engine)
        return;
    coll_free_schedules(team);
    coll_pipeline_free(&team->engine->pipeline);
    coll_accumulator_free(team->engine->accumulator);
    free(team->engine->check);
    free(team->engine->displs);
    free(team->engine);
}
