#include "coll/schedule/call.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

lmngr_status coll_bad_argument(lmcoll_collective collective, const char *format, ...)
{
    char cause[LMI_ERROR_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    return LMI_FAIL(LMNGR_ERR_ARG, "%s: %s", bcol_collective_names[collective], cause);
}

lmngr_status coll_read_average(struct coll_call *call, const lmcoll_team *team, lmcoll_type type, lmcoll_op op)
{
    if (op != LMCOLL_AVG)
        return COLL_BAD_ARGUMENT(call, "operation %d is no lmcoll_op", (int)op);
    if (!bcol_can_divide(type) || coll_is_one_of(call->task.collective, COLL_SCANS))
        return COLL_BAD_ARGUMENT(call, "AVG does not apply to %s; use SUM, and divide",
                                 bcol_can_divide(type) ? "a scan" : bcol_type_names[type]);
    call->averages = true;
    call->accumulates = bcol_is_half(type);
    call->task.type = (uint8_t)type;
    call->task.combine = team->kernels->combine[type][LMCOLL_SUM];
    return LMNGR_OK;
}

lmngr_status coll_read_user_op(struct coll_call *call, const lmcoll_user_op *user_op)
{
    lmcoll_user_op op;
    lmngr_status status = lmi_read_struct(&op, sizeof op, user_op, "lmcoll_user_op");
    if (status != LMNGR_OK)
        return status;
    if (!op.combine || op.element_size == 0)
        return COLL_BAD_ARGUMENT(call, "a user_op needs a combine function and an element_size");
    if (op.flags & ~(size_t)LMCOLL_OP_COMMUTATIVE)
        return COLL_BAD_ARGUMENT(call, "the user_op has flags %#zx; the only one is LMCOLL_OP_COMMUTATIVE", op.flags);
    call->task.op = LMCOLL_USER_OP;
    call->commutative = op.flags & LMCOLL_OP_COMMUTATIVE;
    call->task.combine = op.combine;
    call->task.combine_arg = op.arg;
    call->task.unit = op.element_size;
    return LMNGR_OK;
}

static lmngr_status read_len(struct coll_call *call, size_t count, size_t *len)
{
    if (__builtin_mul_overflow(count, call->task.unit, len) || *len > PTRDIFF_MAX / (size_t)call->task.size)
        return COLL_BAD_ARGUMENT(call, "a count of %zu is more than memory holds; is it negative?", count);
    call->largest = lmi_max(call->largest, *len);
    return LMNGR_OK;
}

static lmngr_status read_some_blocks(struct coll_call *call, lmcoll_blocks *blocks, const void *base, size_t number,
                                     const size_t *counts, const ptrdiff_t *displs, const char *side)
{
    if (number > 0 && (!counts || (!displs && call->task.collective != LMCOLL_REDUCE_SCATTER)))
        return COLL_BAD_ARGUMENT(call, "rank %d needs %s_counts%s", call->task.me,
                                 call->task.collective == LMCOLL_REDUCE_SCATTER ? "recv" : side,
                                 call->task.collective == LMCOLL_REDUCE_SCATTER ? "" : " and their displacements");
    *blocks = (lmcoll_blocks){(char *)base, 0, counts, displs};
    size_t most = 0, len;
    for (size_t i = 0; i < number; i++)
        most = lmi_max(most, counts[i]);
    lmngr_status status = read_len(call, most, &len);
    return status == LMNGR_OK ? coll_check_buffer(call, base, len, side) : status;
}

static lmngr_status read_blocks(struct coll_call *call, lmcoll_blocks *blocks, const void *base, const size_t *counts,
                                const ptrdiff_t *displs, const char *side)
{
    return read_some_blocks(call, blocks, base, (size_t)call->task.size, counts, displs, side);
}

/* A rank's own block: in `buffer`, or where it is among `blocks` if it has those and the call is in place. */
static lmngr_status read_own(struct coll_call *call, const lmcoll_blocks *blocks, const void *buffer, size_t count,
                             const char *side, char **own)
{
    lmcoll_task *task = &call->task;
    if (blocks && buffer == LMCOLL_IN_PLACE) {
        struct bcol_span block = bcol_block(task, blocks, task->me);
        *own = block.at;
        task->len = block.len;
        return LMNGR_OK;
    }
    if (blocks && count != blocks->counts[task->me])
        return COLL_BAD_ARGUMENT(call, "rank %d's own count is %zu, but its array of counts says %zu", task->me, count,
                                 blocks->counts[task->me]);
    *own = (char *)buffer;
    lmngr_status status = read_len(call, count, &task->len);
    return status == LMNGR_OK ? coll_check_buffer(call, buffer, task->len, side) : status;
}

static lmngr_status read_gather(struct coll_call *call, const lmcoll_args *args, bool collects)
{
    lmcoll_task *task = &call->task;
    lmngr_status status =
        collects ? read_blocks(call, &task->out, args->recv, args->recv_counts, args->recv_displs, "recv") : LMNGR_OK;
    char *own = NULL;
    if (status == LMNGR_OK)
        status = read_own(call, collects ? &task->out : NULL, args->send, args->count, "send", &own);
    task->send = own;
    return status;
}

static lmngr_status read_scatter(struct coll_call *call, const lmcoll_args *args)
{
    lmcoll_task *task = &call->task;
    bool is_root = task->me == task->root;
    lmngr_status status =
        is_root ? read_blocks(call, &task->in, args->send, args->send_counts, args->send_displs, "send") : LMNGR_OK;
    if (status != LMNGR_OK)
        return status;
    return read_own(call, is_root ? &task->in : NULL, args->recv, args->count, "recv", &task->recv);
}

static lmngr_status read_alltoall(struct coll_call *call, const lmcoll_args *args)
{
    lmcoll_task *task = &call->task;
    lmngr_status status = read_blocks(call, &task->out, args->recv, args->recv_counts, args->recv_displs, "recv");
    task->in_place = args->send == LMCOLL_IN_PLACE;
    task->in = task->out;
    if (status != LMNGR_OK || task->in_place)
        return status;
    status = read_blocks(call, &task->in, args->send, args->send_counts, args->send_displs, "send");
    if (status == LMNGR_OK && args->send_counts[task->me] != args->recv_counts[task->me])
        return COLL_BAD_ARGUMENT(call, "rank %d sends itself %zu elements but expects %zu", task->me,
                                 args->send_counts[task->me], args->recv_counts[task->me]);
    return status;
}

static lmngr_status read_reduce_scatter(struct coll_call *call, const lmcoll_args *args)
{
    lmcoll_task *task = &call->task;
    task->in_place = args->send == LMCOLL_IN_PLACE || args->send == args->recv;
    lmngr_status status = read_blocks(call, &task->in, task->in_place ? args->recv : args->send, args->recv_counts,
                                      NULL, task->in_place ? "recv" : "send");
    if (status != LMNGR_OK)
        return status;
    return read_own(call, NULL, args->recv, args->recv_counts[task->me], "recv", &task->recv);
}

/* Adds `sign` to *balance for each time that the list names this rank. */
static lmngr_status check_neighbors(struct coll_call *call, const int *ranks, size_t count, const char *name, int sign,
                                    long *balance)
{
    if (count > INT_MAX || (count > 0 && !ranks))
        return COLL_BAD_ARGUMENT(call, "rank %d's neighbors have a count of %zu, and need as many %s", call->task.me,
                                 count, name);
    for (size_t i = 0; i < count; i++) {
        if (ranks[i] >= call->task.size)
            return COLL_BAD_ARGUMENT(call, "%s[%zu] is %d; the team's ranks are 0 to %d", name, i, ranks[i],
                                     call->task.size - 1);
        *balance += ranks[i] == call->task.me ? sign : 0;
    }
    return LMNGR_OK;
}

static lmngr_status read_neighbors(struct coll_call *call, const lmcoll_args *args)
{
    if (!args->neighbors)
        return COLL_BAD_ARGUMENT(call, "rank %d needs its neighbors", call->task.me);
    const lmcoll_neighbors *lists = &call->neighbors;
    call->neighbors = *args->neighbors;
    call->task.neighbors = lists;
    long balance = 0;
    BCOL_TRY(check_neighbors(call, lists->sources, lists->source_count, "sources", 1, &balance));
    BCOL_TRY(check_neighbors(call, lists->destinations, lists->destination_count, "destinations", -1, &balance));
    if (balance != 0)
        return COLL_BAD_ARGUMENT(call, "rank %d must be among its sources as often as among its destinations",
                                 call->task.me);
    BCOL_TRY(read_some_blocks(call, &call->task.in, args->send, lists->destination_count, args->send_counts,
                              args->send_displs, "send"));
    return read_some_blocks(call, &call->task.out, args->recv, lists->source_count, args->recv_counts,
                            args->recv_displs, "recv");
}

lmngr_status coll_read_counted(struct coll_call *call, const lmcoll_args *args)
{
    call->largest = call->task.len = 0;
    switch (args->collective) {
    case LMCOLL_GATHERV:
        return read_gather(call, args, call->task.me == call->task.root);
    case LMCOLL_ALLGATHERV:
        return read_gather(call, args, true);
    case LMCOLL_SCATTERV:
        return read_scatter(call, args);
    case LMCOLL_ALLTOALLV:
        return read_alltoall(call, args);
    case LMCOLL_NEIGHBOR_ALLTOALLV:
        return read_neighbors(call, args);
    default:
        return read_reduce_scatter(call, args);
    }
}

lmngr_status coll_read_any_args(struct coll_call *call, lmcoll_team *team, const lmcoll_args *args)
{
    if (!team || !args)
        return LMI_FAIL(LMNGR_ERR_ARG, "a collective needs a team and its arguments");
    lmcoll_args ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, args, "lmcoll_args");
    return status == LMNGR_OK ? coll_read_call(call, team, &ours) : status;
}
