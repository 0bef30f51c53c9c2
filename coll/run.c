/* The blocking calls. Each short form gets its own copy of the short path, with the collective a constant. */
#include "coll/request.h"
#include "coll/short.h"

static lmngr_status run_by_plan(lmcoll_team *team, const lmcoll_args *args)
{
    struct coll_call call;
    COLL_TRY(coll_read_args(&call, team, args));
    return coll_run_blocking(team, &call);
}

lmngr_status lmcoll_run(lmcoll_team *team, const lmcoll_args *args)
{
    if (LMI_UNLIKELY(!team || !args || args->struct_size != sizeof *args))
        return run_by_plan(team, args);
    struct coll_call call;
    COLL_TRY(coll_read_call(&call, team, args));
    return coll_may_be_short(team) && coll_fits_short(&call) ? coll_run_short(team, args->collective, &call.task)
                                                             : coll_run_blocking(team, &call);
}

/* It reads the arguments again, so that the short path can keep its own reading of them in registers. */
static __attribute__((noinline)) lmngr_status run_form_by_plan(lmcoll_team *team, lmcoll_collective collective,
                                                               const void *send, void *recv, size_t count,
                                                               lmcoll_type type, lmcoll_op op, int root)
{
    const lmcoll_args args = {sizeof args, collective, root, send, recv, count, type, op,
                              NULL,        NULL,       NULL, NULL, NULL, NULL,  NULL};
    struct coll_call call;
    if (!team)
        return run_by_plan(team, &args);
    COLL_TRY(coll_read_call(&call, team, &args));
    return coll_run_blocking(team, &call);
}

BCOL_INLINE lmngr_status run_form(lmcoll_team *team, lmcoll_collective collective, const void *send, void *recv,
                                  size_t count, lmcoll_type type, lmcoll_op op, int root)
{
    if (LMI_LIKELY(team && count <= BCOL_SHM_SHORT_BYTES && coll_may_be_short(team))) {
        const lmcoll_args args = {
            .collective = collective, .root = root, .send = send, .recv = recv, .count = count, .type = type, .op = op};
        struct coll_call call;
        COLL_TRY(coll_read_call(&call, team, &args));
        if (LMI_LIKELY(coll_fits_short(&call)))
            return coll_run_short(team, collective, &call.task);
    }
    return run_form_by_plan(team, collective, send, recv, count, type, op, root);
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
