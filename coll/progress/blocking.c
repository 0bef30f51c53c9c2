/* The blocking calls. Each short form reads its arguments with the collective a constant. */
#include "coll/progress/request.h"
#include "coll/schedule/run.h"

static __attribute__((noinline)) lmngr_status finish(lmcoll_team *team, struct coll_call *call)
{
    struct coll_patience patience = {0};
    team->stall = (struct coll_stall){0};
    for (uint32_t before = call->task.progress;; before = call->task.progress) {
        lmngr_status status = coll_advance(team, call, 0);
        if (status != LMNGR_PENDING)
            return status;
        if (call->task.progress != before) {
            patience = (struct coll_patience){0};
            team->stall.since_ns = 0;
        } else if (!coll_keeps_spinning(team, &patience)) {
            uint64_t now_ns = lmi_now_ns();
            BCOL_TRY(coll_watch(team, now_ns));
            coll_rest(team, &patience, now_ns, bcol_port_to_sleep_on(&team->routes));
        }
    }
}

/* Asked before the arguments are read, so that the compiler need not read them again after it. */
BCOL_INLINE bool has_requests(const lmcoll_team *team)
{
    /* Pairs with the end of the last request, after which the team's collectives are ours alone. */
    return atomic_load_explicit(&team->queued, memory_order_acquire) > 0;
}

BCOL_INLINE lmngr_status run(lmcoll_team *team, struct coll_call *call, bool has_queue)
{
    if (LMI_UNLIKELY(has_queue))
        return coll_run_behind_queue(team, call);
    coll_begin(team, call);
    lmngr_status status = coll_advance(team, call, team->spin_polls);
    return LMI_LIKELY(status != LMNGR_PENDING) ? status : finish(team, call);
}

lmngr_status lmcoll_run(lmcoll_team *team, const lmcoll_args *args)
{
    struct coll_call call;
    BCOL_TRY(coll_read_args(&call, team, args));
    return run(team, &call, has_requests(team));
}

BCOL_INLINE lmngr_status run_form(lmcoll_team *team, lmcoll_collective collective, const void *send, void *recv,
                                  size_t count, lmcoll_type type, lmcoll_op op, int root)
{
    if (LMI_UNLIKELY(!team))
        return LMI_FAIL(LMNGR_ERR_ARG, "a collective needs a team and its arguments");
    const lmcoll_args args = {
        .collective = collective, .root = root, .send = send, .recv = recv, .count = count, .type = type, .op = op};
    struct coll_call call;
    bool has_queue = has_requests(team);
    BCOL_TRY(coll_read_uncounted(&call, team, &args));
    return run(team, &call, has_queue);
}

lmngr_status lmcoll_barrier(lmcoll_team *team)
{
    return run_form(team, LMCOLL_BARRIER, NULL, NULL, 0, LMCOLL_BYTE, LMCOLL_SUM, 0);
}

lmngr_status lmcoll_bcast(lmcoll_team *team, void *data, size_t len, int root)
{
    return run_form(team, LMCOLL_BCAST, NULL, data, len, LMCOLL_BYTE, LMCOLL_SUM, root);
}

lmngr_status lmcoll_reduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                           lmcoll_op op, int root)
{
    return run_form(team, LMCOLL_REDUCE, send, recv, count, type, op, root);
}

lmngr_status lmcoll_allreduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                              lmcoll_op op)
{
    return run_form(team, LMCOLL_ALLREDUCE, send, recv, count, type, op, 0);
}

lmngr_status lmcoll_allgather(lmcoll_team *team, const void *send, void *recv, size_t len)
{
    return run_form(team, LMCOLL_ALLGATHER, send, recv, len, LMCOLL_BYTE, LMCOLL_SUM, 0);
}

lmngr_status lmcoll_alltoall(lmcoll_team *team, const void *send, void *recv, size_t len)
{
    return run_form(team, LMCOLL_ALLTOALL, send, recv, len, LMCOLL_BYTE, LMCOLL_SUM, 0);
}
