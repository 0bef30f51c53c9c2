/* A collective's arguments, checked and put in one form. Inline, since the shortest calls take tens of nanoseconds. */
#ifndef COLL_CALL_H
#define COLL_CALL_H

#include "coll/team/team.h"

struct coll_call {
    /* The call as one task over the whole team. In REDUCE_SCATTER, whoever runs it fills in the displacements. */
    lmcoll_task task;
    size_t largest; /* bytes in the longest vector or block that this rank sends or receives */
    bool commutative, averages;
    bool accumulates; /* it is a 16-bit sum or average that schedule/accumulate.h runs */
    size_t *received;
    lmcoll_neighbors neighbors;
    /* What runs it, once it has begun. */
    lmcoll_operation_fn *run;
    void *state;
};

#define COLL_BIT(name) (1U << LMCOLL_##name)

BCOL_INLINE bool coll_is_one_of(lmcoll_collective collective, unsigned set)
{
    return (set >> collective & 1) != 0;
}

enum {
    COLL_REDUCE_SCATTERS = COLL_BIT(REDUCE_SCATTER) | COLL_BIT(REDUCE_SCATTER_BLOCK),
    COLL_SCANS = COLL_BIT(SCAN) | COLL_BIT(EXSCAN),
    COLL_REDUCTIONS = COLL_BIT(REDUCE) | COLL_BIT(ALLREDUCE) | COLL_SCANS | COLL_REDUCE_SCATTERS,
    COLL_GATHERS = COLL_BIT(GATHER) | COLL_BIT(GATHERV),
    COLL_SCATTERS = COLL_BIT(SCATTER) | COLL_BIT(SCATTERV),
    COLL_ALLGATHERS = COLL_BIT(ALLGATHER) | COLL_BIT(ALLGATHERV),
    COLL_ALLTOALLS = COLL_BIT(ALLTOALL) | COLL_BIT(ALLTOALLV),
    COLL_ROOTED = COLL_BIT(BCAST) | COLL_BIT(REDUCE) | COLL_GATHERS | COLL_SCATTERS,
    /* No rank knows all the lengths of these. */
    COLL_PAIRWISE = COLL_BIT(GATHERV) | COLL_BIT(SCATTERV) | COLL_BIT(ALLTOALLV) | COLL_BIT(NEIGHBOR_ALLTOALLV),
    COLL_COUNTED = COLL_PAIRWISE | COLL_BIT(ALLGATHERV) | COLL_BIT(REDUCE_SCATTER),
    /* A receiver may offer more room than is sent. */
    COLL_TOLERANT = COLL_PAIRWISE | COLL_BIT(BCAST) | COLL_GATHERS | COLL_SCATTERS | COLL_ALLTOALLS
};

/* Out of line: what is rare, or has a count for each rank. */
lmngr_status coll_bad_argument(lmcoll_collective collective, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));
lmngr_status coll_read_user_op(struct coll_call *call, const lmcoll_user_op *user_op);
lmngr_status coll_read_counted(struct coll_call *call, const lmcoll_args *args);
lmngr_status coll_read_average(struct coll_call *call, const lmcoll_team *team, lmcoll_type type, lmcoll_op op);

#define COLL_BAD_ARGUMENT(call, ...) (coll_bad_argument((call)->task.collective, __VA_ARGS__), LMNGR_ERR_ARG)

BCOL_INLINE lmngr_status coll_read_type(struct coll_call *call, const lmcoll_team *team, const lmcoll_args *args)
{
    bool reduces = coll_is_one_of(args->collective, COLL_REDUCTIONS);
    if (reduces && args->user_op)
        return coll_read_user_op(call, args->user_op);
    if (LMI_UNLIKELY((unsigned)args->type >= BCOL_TYPE_COUNT))
        return COLL_BAD_ARGUMENT(call, "type %d is no lmcoll_type", (int)args->type);
    call->task.unit = args->type == LMCOLL_BYTE ? 1 : bcol_type_sizes[args->type];
    if (!reduces)
        return LMNGR_OK;
    if (LMI_UNLIKELY((unsigned)args->op >= BCOL_OP_COUNT))
        return coll_read_average(call, team, args->type, args->op);
    call->task.type = (uint8_t)args->type;
    call->task.op = (uint8_t)args->op;
    /* The sum of two is rounded once as it is. */
    call->accumulates = bcol_is_half(args->type) && args->op == LMCOLL_SUM && team->size > 2;
    call->task.combine = team->kernels->combine[args->type][args->op];
    if (LMI_UNLIKELY(!call->task.combine))
        return COLL_BAD_ARGUMENT(call, "%s does not apply to %s; use another, or a user_op", bcol_op_names[args->op],
                                 bcol_type_names[args->type]);
    return LMNGR_OK;
}

BCOL_INLINE lmngr_status coll_check_buffer(const struct coll_call *call, const void *buffer, size_t len,
                                           const char *name)
{
    if (LMI_UNLIKELY((uintptr_t)buffer <= (uintptr_t)LMCOLL_IN_PLACE && len > 0))
        return COLL_BAD_ARGUMENT(call, "`%s` is %s on rank %d, which needs a buffer there", name,
                                 buffer ? "LMCOLL_IN_PLACE" : "NULL", call->task.me);
    return LMNGR_OK;
}

/* The buffers of a collective whose vectors or blocks all have one length. */
BCOL_INLINE lmngr_status coll_read_uniform(struct coll_call *call, const lmcoll_args *args)
{
    lmcoll_task *task = &call->task;
    lmcoll_collective collective = args->collective;
    size_t len, total;
    if (LMI_UNLIKELY(__builtin_mul_overflow(args->count, task->unit, &len) ||
                     __builtin_mul_overflow(len, (size_t)task->size, &total) || total > PTRDIFF_MAX))
        return COLL_BAD_ARGUMENT(call, "a count of %zu is more than memory holds; is it negative?", args->count);
    call->largest = task->len = task->in.len = task->out.len = len;
    /* Where data is only moved, ranks may count it in different types. */
    if (!coll_is_one_of(collective, COLL_REDUCTIONS))
        task->unit = 1;
    if (len == 0)
        return LMNGR_OK;

    bool is_root = task->me == task->root;
    bool sends = collective != LMCOLL_BCAST && (is_root || !coll_is_one_of(collective, COLL_SCATTERS));
    bool receives = is_root || !coll_is_one_of(collective, COLL_BIT(REDUCE) | COLL_GATHERS);
    task->send = sends ? args->send : args->recv;
    task->recv = receives ? args->recv : NULL;
    if (coll_is_one_of(collective, COLL_SCATTERS)) {
        if (is_root && args->recv == LMCOLL_IN_PLACE && (uintptr_t)args->send > (uintptr_t)LMCOLL_IN_PLACE)
            task->recv = (char *)task->send + (size_t)task->me * len;
    } else if (sends && receives && args->send == LMCOLL_IN_PLACE && args->recv) {
        bool own_block = coll_is_one_of(collective, COLL_GATHERS | COLL_ALLGATHERS);
        task->send = task->recv + (own_block ? (size_t)task->me * len : 0);
    }
    task->in_place = task->send == task->recv;
    task->in.base = (char *)task->send;
    task->out.base = task->recv;

    /* Rank 0 of an exscan gets no result. */
    receives &= collective != LMCOLL_EXSCAN || task->me > 0;
    lmngr_status status = receives ? coll_check_buffer(call, task->recv, len, "recv") : LMNGR_OK;
    return status == LMNGR_OK && sends ? coll_check_buffer(call, task->send, len, "send") : status;
}

/* All but the counts of a collective that has one for each rank. */
BCOL_INLINE lmngr_status coll_read_uncounted(struct coll_call *call, lmcoll_team *team, const lmcoll_args *args)
{
    bool rooted = coll_is_one_of(args->collective, COLL_ROOTED);
    /* Field by field, since a string instruction to clear the struct would take longer than all the rest. */
    lmcoll_task *task = &call->task;
    task->collective = args->collective;
    task->type = task->op = 0;
    task->exact = !coll_is_one_of(args->collective, COLL_TOLERANT);
    call->commutative = true;
    call->averages = call->accumulates = false;
    call->received = task->exact ? NULL : args->received;
    task->size = team->size;
    task->me = team->rank;
    task->root = rooted ? args->root : 0;
    task->combine = NULL;
    task->combine_arg = NULL;
    task->send = task->recv = NULL;
    task->in = task->out = (lmcoll_blocks){0};
    task->in_place = false;
    if (LMI_UNLIKELY(rooted && (unsigned)args->root >= (unsigned)team->size))
        return COLL_BAD_ARGUMENT(call, "root %d is not in the team, whose ranks are 0 to %d", args->root,
                                 team->size - 1);
    if (args->collective == LMCOLL_BARRIER) {
        call->largest = task->len = task->unit = 1;
        task->send = &team->tokens[0];
        task->recv = &team->tokens[1];
        task->op = LMCOLL_BOR;
        task->combine = team->kernels->combine[LMCOLL_BYTE][LMCOLL_BOR];
        return LMNGR_OK;
    }
    BCOL_TRY(coll_read_type(call, team, args));
    return coll_is_one_of(args->collective, COLL_COUNTED) ? LMNGR_OK : coll_read_uniform(call, args);
}

BCOL_INLINE lmngr_status coll_read_call(struct coll_call *call, lmcoll_team *team, const lmcoll_args *args)
{
    if (LMI_UNLIKELY((unsigned)args->collective >= BCOL_COLLECTIVE_COUNT))
        return LMI_FAIL(LMNGR_ERR_ARG, "collective %d is no lmcoll_collective", (int)args->collective);
    BCOL_TRY(coll_read_uncounted(call, team, args));
    return coll_is_one_of(args->collective, COLL_COUNTED) ? coll_read_counted(call, args) : LMNGR_OK;
}

/* For arguments of any release's size. */
lmngr_status coll_read_any_args(struct coll_call *call, lmcoll_team *team, const lmcoll_args *args);

BCOL_INLINE lmngr_status coll_read_args(struct coll_call *call, lmcoll_team *team, const lmcoll_args *args)
{
    return LMI_LIKELY(team && args && args->struct_size == sizeof *args) ? coll_read_call(call, team, args)
                                                                         : coll_read_any_args(call, team, args);
}

#endif
