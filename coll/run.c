/* The blocking calls. Each short form gets its own copy of the short path, with the collective a constant. */
#include "coll/request.h"
#include "coll/short.h"

COLL_INLINE lmngr_status run(lmcoll_team *team, const lmcoll_args *args)
{
    if (LMI_UNLIKELY(!team))
        return LMI_FAIL(LMNGR_ERR_ARG, "a collective needs a team");
    struct coll_call call;
    COLL_TRY(coll_read_call(&call, team, args));
    return coll_is_short(team, &call) ? coll_run_short(team, &call) : coll_run_blocking(team, &call);
}

lmngr_status lmcoll_run(lmcoll_team *team, const lmcoll_args *args)
{
    if (LMI_LIKELY(args && args->struct_size == sizeof *args))
        return run(team, args);
    struct coll_call call;
    COLL_TRY(coll_read_args(&call, team, args));
    return coll_run_blocking(team, &call);
}

lmngr_status lmcoll_barrier(lmcoll_team *team)
{
    return run(team, &(lmcoll_args){.collective = LMCOLL_BARRIER});
}

lmngr_status lmcoll_bcast(lmcoll_team *team, void *data, size_t len, int root)
{
    return run(team, &(lmcoll_args){.collective = LMCOLL_BCAST, .recv = data, .count = len, .root = root});
}

lmngr_status lmcoll_reduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                           lmcoll_op op, int root)
{
    const lmcoll_args args = {
        .collective = LMCOLL_REDUCE, .send = send, .recv = recv, .count = count, .type = type, .op = op, .root = root};
    return run(team, &args);
}

lmngr_status lmcoll_allreduce(lmcoll_team *team, const void *send, void *recv, size_t count, lmcoll_type type,
                              lmcoll_op op)
{
    const lmcoll_args args = {
        .collective = LMCOLL_ALLREDUCE, .send = send, .recv = recv, .count = count, .type = type, .op = op};
    return run(team, &args);
}

lmngr_status lmcoll_allgather(lmcoll_team *team, const void *send, void *recv, size_t len)
{
    return run(team, &(lmcoll_args){.collective = LMCOLL_ALLGATHER, .send = send, .recv = recv, .count = len});
}

lmngr_status lmcoll_alltoall(lmcoll_team *team, const void *send, void *recv, size_t len)
{
    return run(team, &(lmcoll_args){.collective = LMCOLL_ALLTOALL, .send = send, .recv = recv, .count = len});
}
