/* The one way to run a call, whether it blocks or not: coll_begin(), and then coll_advance() until it has ended.
 *
 * Most short calls are just their kept schedule. The rest take the slow path, which puts around that whatever they
 * need: a schedule's building, LMNGR_CHECK, the length of a long broadcast, the division of an average,
 * or the steps of a 16-bit sum. */
#ifndef COLL_RUN_H
#define COLL_RUN_H

#include "coll/schedule/pipeline.h"

struct coll_engine {
    struct coll_pipeline pipeline;
    struct coll_tiling *tilings;
    struct coll_schedule *schedules; /* all that the team has built */

    /* The slow path. */
    enum { COLL_CHECKING, COLL_ANNOUNCING, COLL_ACCUMULATING, COLL_RUNNING } phase;
    struct coll_call inner; /* the collective that it has in hand */
    struct coll_check *check;
    int check_step;
    struct coll_accumulator *accumulator;
    uint64_t announced_len;
    ptrdiff_t *displs; /* for REDUCE_SCATTER */
};

/* The state is the team. */
lmcoll_operation_fn coll_run_slow_path;

/* For any end but a plain success. Any error but LMNGR_ERR_MISMATCH and LMNGR_ERR_TRUNCATED has then failed the team.
 */
lmngr_status coll_conclude(lmcoll_team *team, lmngr_status status);

/* Says which collectives take the slow path. */
void coll_set_slow_paths(lmcoll_team *team);

/* Lists up to `room` ranks that the call in hand waits for, and gives their number. */
size_t coll_list_awaited(const lmcoll_team *team, int *ranks, size_t room);
/* The collective that is moving now: the call in hand, or one of its slow path's. */
const struct coll_call *coll_running_call(const lmcoll_team *team);

/* Fails the team for an error that the call in hand met, which the last error describes, and abandons that call. `peer`
 * is the rank whose link gave the error, or -1. */
lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer);

/* After the team's ports are closed. */
void coll_engine_free(lmcoll_team *team);

BCOL_INLINE uint32_t coll_next_signature(const lmcoll_team *team, const lmcoll_task *task)
{
    return bcol_signature(task->collective, team->sequence, task->root);
}

/* Ranks may leave a pairwise call out, so it does not count. */
BCOL_INLINE void coll_count_call(lmcoll_team *team, lmcoll_task *task, lmcoll_collective collective, uint32_t signature)
{
    task->signature = signature;
    if (!coll_is_one_of(collective, COLL_PAIRWISE))
        team->history[team->sequence++ % COLL_HISTORY] = signature;
}

BCOL_INLINE void coll_begin(lmcoll_team *team, struct coll_call *call)
{
    lmcoll_task *task = &call->task;
    lmcoll_collective collective = task->collective;
    const struct coll_schedule *schedule =
        LMI_LIKELY(call->largest <= BCOL_SHORT_BYTES && !call->averages && !call->accumulates)
            ? coll_kept_schedule(team, call)
            : NULL;
    task->progress = 0;
    task->receipts = &team->receipts;
    team->receipts.received = call->received;
    team->call = call;
    uint32_t signature = coll_next_signature(team, task);
    if (LMI_LIKELY(schedule &&
                   !coll_is_one_of(collective, atomic_load_explicit(&team->slow_paths, memory_order_relaxed)))) {
        coll_count_call(team, task, collective, signature);
        call->run = schedule->run;
        call->state = schedule->state;
    } else {
        call->run = coll_run_slow_path;
        call->state = team;
    }
}

/* It never waits, but for about `polls` looks at what is missing. call->task.progress changes if anything moves. */
BCOL_INLINE lmngr_status coll_advance(lmcoll_team *team, struct coll_call *call, unsigned polls)
{
    call->task.polls = polls;
    lmngr_status status = call->run(call->state, &call->task);
    return LMI_LIKELY(status == LMNGR_OK && !team->receipts.unusual) || status == LMNGR_PENDING
               ? status
               : coll_conclude(team, status);
}

#endif
