/* The reductions, for any datatype, operation and size. */
#include "hosts/mpi/work/work.h"

#include <string.h>

bool dropin_reduction_is_undefined(const struct dropin_call *call)
{
    uint32_t op = dropin_op_find(call->op)->bit;
    MPI_Datatype type = call->send.type;
    return op && !(dropin_type_find(type)->ops & op) && dropin_type_check(type) == MPI_SUCCESS &&
           !(dropin_type_reduces_as(type).ops & op);
}

/* ---- Windows ---- */

static void *flat_address(const struct dropin_work *work, uintptr_t origin)
{
    const struct dropin_layout *layout = work->reduction.layout;
    if (work->reduction.longest == 0)
        return NULL;
    return (void *)(origin + (uintptr_t)layout->parts[0].offset + work->done * layout->size);
}

static void place_window(struct dropin_work *work)
{
    const struct dropin_reduction *reduction = &work->reduction;
    for (int i = 0; i < reduction->blocks; i++)
        reduction->counts[i] =
            reduction->totals[i] > work->done ? lmi_min(reduction->totals[i] - work->done, work->window) : 0;
    work->args.count = reduction->counts[reduction->own];
    if (reduction->staged)
        return;
    work->args.send = reduction->in_place ? LMCOLL_IN_PLACE : flat_address(work, reduction->input);
    work->args.recv = reduction->in_place || reduction->has_output ? flat_address(work, reduction->output) : NULL;
}

bool dropin_reduction_advance(struct dropin_work *work)
{
    if ((work->done += work->window) >= work->reduction.longest)
        return false;
    place_window(work);
    return true;
}

/* A user's operation works on packed elements. A predefined one gets here with pairs whose padding must stay as it is
 * and need not exist after the last, and wants them laid out as in memory. */
static void stage_in(const struct dropin_reduction *reduction, size_t first, size_t count, char *staged)
{
    const struct dropin_layout *layout = reduction->layout;
    if (count == 0)
        return;
    if (reduction->stride == layout->size) {
        dropin_pack(layout, reduction->input, first * layout->size, count * layout->size, staged);
        return;
    }
    size_t last_padding = layout->part_count == 1 ? reduction->stride - layout->size : 0;
    size_t bytes = count * reduction->stride - last_padding;
    memcpy(staged, (const char *)reduction->input + first * reduction->stride, bytes);
    memset(staged + bytes, 0, last_padding);
}

/* In place, a result overwrites only input that this window or an earlier one has staged. */
void dropin_reduction_pack(const struct dropin_work *work)
{
    const struct dropin_reduction *reduction = &work->reduction;
    char *staged = (char *)work->args.send;
    size_t first = work->done;
    for (int i = 0; reduction->staged && i < reduction->blocks; i++) {
        stage_in(reduction, first, reduction->counts[i], staged);
        staged += reduction->counts[i] * reduction->stride;
        first += reduction->totals[i];
    }
}

void dropin_reduction_unpack(const struct dropin_work *work)
{
    const struct dropin_reduction *reduction = &work->reduction;
    const struct dropin_layout *layout = reduction->layout;
    size_t count = work->args.count;
    if (!reduction->staged || !reduction->has_output)
        return;
    if (reduction->stride == layout->size)
        dropin_unpack(layout, reduction->output, work->done * layout->size, count * layout->size, work->args.recv);
    else
        dropin_copy_pairs(layout, work->args.recv, (char *)reduction->output + work->done * reduction->stride, count);
}

static int take_staging(struct dropin_work *work)
{
    struct dropin_reduction *reduction = &work->reduction;
    /* The native reduce_scatter has no displacements, so it cannot take a window out of each block. */
    reduction->staged = reduction->longest > 0 && (!dropin_layout_is_flat(reduction->layout, SIZE_MAX) ||
                                                   (reduction->blocks > 1 && reduction->longest > work->window));
    if (!reduction->staged)
        return MPI_SUCCESS;
    size_t input = 0, output = lmi_min(reduction->longest, work->window) * reduction->stride;
    for (int i = 0; i < reduction->blocks; i++)
        input += lmi_min(reduction->totals[i], work->window) * reduction->stride;
    input = lmi_align_up(input, LMI_CACHE_LINE);
    char *staging = dropin_scratch_take(&work->scratch, input + output);
    if (!staging)
        return LMNGR_ERR_NOMEM;
    work->args.send = staging;
    work->args.recv = staging + input;
    return MPI_SUCCESS;
}

/* ---- Arguments ---- */

static int check_operation(MPI_Op op)
{
    if (op == MPI_OP_NULL || !op)
        return LMI_FAIL(MPI_ERR_OP, "the operation is MPI_OP_NULL");
    if (op == MPI_REPLACE || op == MPI_NO_OP)
        return LMI_FAIL(MPI_ERR_OP, "MPI_REPLACE and MPI_NO_OP are only for one-sided communication");
    return MPI_SUCCESS;
}

static int read_counts(struct dropin_work *work, const struct dropin_call *call, const struct dropin_comm *comm)
{
    struct dropin_reduction *reduction = &work->reduction;
    bool counted = call->collective == LMCOLL_REDUCE_SCATTER;
    bool scatters = counted || call->collective == LMCOLL_REDUCE_SCATTER_BLOCK;
    if (counted && !call->send.counts)
        return LMI_FAIL(MPI_ERR_ARG, "the array of counts is NULL");
    reduction->blocks = scatters ? comm->size : 1;
    reduction->own = scatters ? comm->rank : 0;
    if (!(reduction->totals = dropin_scratch_take(&work->scratch, 2 * (size_t)reduction->blocks * sizeof(size_t))))
        return LMNGR_ERR_NOMEM;
    work->args.recv_counts = reduction->counts = reduction->totals + reduction->blocks;
    for (int i = 0; i < reduction->blocks; i++) {
        MPI_Count count = counted ? dropin_count_at(call->send.counts, call->large, i) : call->send.count;
        if (count < 0)
            return LMI_FAIL(MPI_ERR_COUNT, "the count is %lld", (long long)count);
        reduction->totals[i] = reduction->layout->size > 0 ? (size_t)count : 0;
        reduction->longest = lmi_max(reduction->longest, reduction->totals[i]);
    }
    return MPI_SUCCESS;
}

static int read_buffers(struct dropin_reduction *reduction, const struct dropin_call *call, int rank)
{
    const void *send = call->send.address, *recv = call->recv.address;
    bool has_recv = call->collective != LMCOLL_REDUCE || rank == call->root;
    bool aliased = has_recv && send == recv && send;
    if (aliased && call->collective == LMCOLL_ALLREDUCE && call->send.count > 1)
        return LMI_FAIL(MPI_ERR_BUFFER, "the send and receive buffers are the same; pass MPI_IN_PLACE as the first");
    /* Open MPI lets the other cases of one buffer for both pass, and programs have come to rely on it. */
    reduction->in_place = aliased || (has_recv && send == MPI_IN_PLACE);
    reduction->has_output =
        has_recv && (call->collective != LMCOLL_EXSCAN || rank > 0) && reduction->totals[reduction->own] > 0;
    reduction->input = (uintptr_t)(reduction->in_place ? recv : send);
    reduction->output = (uintptr_t)recv;
    int error = reduction->longest == 0
                    ? MPI_SUCCESS
                    : dropin_buffer_check((void *)reduction->input, reduction->in_place ? "receive" : "send",
                                          reduction->longest, reduction->layout, false);
    if (error != MPI_SUCCESS || !reduction->has_output)
        return error;
    return dropin_buffer_check(recv, "receive", reduction->longest, reduction->layout, false);
}

static int read_operation(struct dropin_work *work, const struct dropin_call *call)
{
    struct dropin_reduction *reduction = &work->reduction;
    const struct dropin_op *op = dropin_op_find(call->op);
    bool may_be_packed = true;
    if (op->bit) {
        struct dropin_type type = dropin_type_reduces_as(call->send.type);
        work->args.type = (lmcoll_type)type.native;
        work->args.op = dropin_op_for_type(op, call->send.type);
        reduction->stride = (size_t)reduction->layout->extent;
        /* All ranks pass the same predefined type. */
        may_be_packed = type.flat_size == 0;
    } else {
        reduction->user = dropin_user_op_open(call, reduction->layout, reduction->longest, &work->scratch);
        if (!reduction->user)
            return LMNGR_ERR_NOMEM;
        work->args.user_op = &reduction->user->native;
        reduction->stride = reduction->user->native.element_size;
    }
    size_t window = may_be_packed ? dropin_work_window(call, reduction->blocks) : SIZE_MAX;
    work->window = window == SIZE_MAX ? SIZE_MAX : lmi_max(window / reduction->stride, 1);
    return MPI_SUCCESS;
}

int dropin_reduction_open(struct dropin_work *work, const struct dropin_call *call, const struct dropin_comm *comm)
{
    struct dropin_reduction *reduction = &work->reduction;
    int error;
    if ((error = check_operation(call->op)) != MPI_SUCCESS ||
        (error = dropin_type_get(call->send.type, &reduction->layout)) != MPI_SUCCESS ||
        (error = read_counts(work, call, comm)) != MPI_SUCCESS ||
        (error = read_buffers(reduction, call, comm->rank)) != MPI_SUCCESS)
        return error;
    if ((work->is_void = reduction->longest == 0 && !dropin_checks_empty_calls()))
        return MPI_SUCCESS;
    if ((error = read_operation(work, call)) != MPI_SUCCESS || (error = take_staging(work)) != MPI_SUCCESS)
        return error;
    place_window(work);
    return MPI_SUCCESS;
}

void dropin_reduction_close(const struct dropin_reduction *reduction)
{
    if (reduction->user)
        dropin_user_op_close(reduction->user);
    dropin_layout_release(reduction->layout);
}
