/* The reductions, for any datatype, operation and size. */
#include "hosts/mpi/userop.h"

#include <stdlib.h>
#include <string.h>

struct reduction {
    const struct dropin_comm *comm;
    struct dropin_view input;
    struct dropin_view output; /* unused on a rank that gets no result */
    bool in_place;
    lmcoll_args args;
    size_t stride; /* of the native layer's elements */
    size_t window; /* in elements */
};

static struct dropin_type reducible_type(MPI_Datatype handle)
{
    const struct dropin_type *type = dropin_type_find(handle);
    return type->handle ? *type : dropin_type_of_fortran_kind(handle);
}

bool dropin_reduction_is_undefined(const struct dropin_call *call)
{
    uint32_t op = dropin_op_find(call->op)->bit;
    MPI_Datatype type = call->send.type;
    return op && dropin_type_check(type) == MPI_SUCCESS && !(reducible_type(type).ops & op);
}

static bool scatters(lmcoll_collective collective)
{
    return collective == LMCOLL_REDUCE_SCATTER || collective == LMCOLL_REDUCE_SCATTER_BLOCK;
}

static size_t elements_in(const struct dropin_view *view, int block)
{
    return view->element_size == 0 ? 0 : (size_t)dropin_view_count(view, block);
}

static size_t in_window(size_t count, size_t done, size_t window)
{
    return count > done ? lmi_min(count - done, window) : 0;
}

/* A user's operation works on packed elements. A predefined one gets here with pairs whose padding must stay as it is
 * and need not exist after the last, and wants them laid out as in memory. */
static void stage_in(const struct reduction *reduction, size_t first, size_t count, char *staged)
{
    const struct dropin_layout *layout = reduction->input.layout;
    uintptr_t origin = (uintptr_t)reduction->input.buffer->address;
    if (count == 0)
        return;
    if (reduction->stride == layout->size) {
        dropin_pack(layout, origin, first * layout->size, count * layout->size, staged);
        return;
    }
    size_t last_padding = layout->part_count == 1 ? reduction->stride - layout->size : 0;
    size_t bytes = count * reduction->stride - last_padding;
    memcpy(staged, (const char *)origin + first * reduction->stride, bytes);
    memset(staged + bytes, 0, last_padding);
}

static void stage_out(const struct reduction *reduction, size_t first, size_t count, char *staged)
{
    const struct dropin_layout *layout = reduction->output.layout;
    if (count == 0)
        return;
    char *packed = staged;
    /* The staged input is spent, so its room can hold the pairs without their padding. */
    if (reduction->stride != layout->size) {
        packed = (char *)reduction->args.send;
        dropin_pack(layout, (uintptr_t)staged, 0, count * layout->size, packed);
    }
    dropin_unpack(layout, (uintptr_t)reduction->output.buffer->address, first * layout->size, count * layout->size,
                  packed);
}

/* In place, a result overwrites only input that this window or an earlier one has staged. */
static lmngr_status reduce_staged_window(struct reduction *reduction, size_t *counts, size_t done)
{
    const struct dropin_view *input = &reduction->input;
    char *staged = (char *)reduction->args.send;
    size_t first = 0;
    for (int block = 0; block < input->blocks; block++) {
        counts[block] = in_window(elements_in(input, block), done, reduction->window);
        stage_in(reduction, first + done, counts[block], staged);
        staged += counts[block] * reduction->stride;
        first += elements_in(input, block);
    }
    reduction->args.count = counts[input->blocks == 1 ? 0 : reduction->comm->rank];
    lmngr_status status = lmcoll_run(reduction->comm->team, &reduction->args);
    if (status == LMNGR_OK && reduction->output.shape != DROPIN_UNUSED)
        stage_out(reduction, done, reduction->args.count, reduction->args.recv);
    return status;
}

static void *flat_address(const struct dropin_view *view, size_t done)
{
    if (!view->layout || view->element_size == 0)
        return NULL;
    return (void *)((uintptr_t)view->buffer->address + (uintptr_t)view->layout->parts[0].offset +
                    done * view->element_size);
}

static lmngr_status reduce_flat_window(struct reduction *reduction, size_t *counts, size_t done)
{
    const struct dropin_view *input = &reduction->input;
    for (int block = 0; block < input->blocks; block++)
        counts[block] = in_window(elements_in(input, block), done, reduction->window);
    lmcoll_args *args = &reduction->args;
    args->count = counts[input->blocks == 1 ? 0 : reduction->comm->rank];
    args->send = reduction->in_place ? LMCOLL_IN_PLACE : flat_address(input, done);
    args->recv = flat_address(reduction->in_place ? input : &reduction->output, done);
    return lmcoll_run(reduction->comm->team, args);
}

/* The native reduce_scatter has no displacements, so it cannot take a window out of each block. */
static bool needs_staging(const struct reduction *reduction)
{
    const struct dropin_view *input = &reduction->input;
    if (!input->layout || input->element_size == 0)
        return false;
    return !dropin_layout_is_flat(input->layout, SIZE_MAX) || (input->blocks > 1 && input->longest > reduction->window);
}

static int reduce_windows(struct reduction *reduction)
{
    const struct dropin_view *input = &reduction->input;
    bool staged = needs_staging(reduction);
    size_t input_bytes = 0, output_bytes = 0;
    if (staged) {
        for (int block = 0; block < input->blocks; block++)
            input_bytes += lmi_min(elements_in(input, block), reduction->window) * reduction->stride;
        input_bytes = lmi_align_up(input_bytes, LMI_CACHE_LINE);
        output_bytes = lmi_align_up(lmi_min(input->longest, reduction->window) * reduction->stride, LMI_CACHE_LINE);
    }
    struct dropin_scratch scratch;
    scratch.heap = NULL;
    char *memory = dropin_scratch_take(&scratch, input_bytes + output_bytes + (size_t)input->blocks * sizeof(size_t));
    if (!memory)
        return LMNGR_ERR_NOMEM;
    size_t *counts = (size_t *)(memory + input_bytes + output_bytes), done = 0;
    reduction->args.send = memory;
    reduction->args.recv = memory + input_bytes;
    reduction->args.recv_counts = counts;
    lmngr_status status;
    do {
        status = (staged ? reduce_staged_window : reduce_flat_window)(reduction, counts, done);
        done += reduction->window;
    } while (status == LMNGR_OK && input->element_size > 0 && done < input->longest);
    free(scratch.heap);
    return status;
}

static size_t window_elements(const struct reduction *reduction)
{
    return lmi_max(dropin_window(reduction->input.blocks) / reduction->stride, 1);
}

/* All ranks pass the same predefined type, so if it has no padding none of them needs windows. */
static int reduce_predefined(struct reduction *reduction, const struct dropin_op *op)
{
    const struct dropin_view *input = &reduction->input;
    struct dropin_type type = reducible_type(input->buffer->type);
    reduction->args.type = (lmcoll_type)type.native;
    reduction->args.op = op->native;
    reduction->stride = input->layout ? (size_t)input->layout->extent : 1;
    reduction->window = type.flat_size ? SIZE_MAX : window_elements(reduction);
    return reduce_windows(reduction);
}

static int reduce_by_user(struct reduction *reduction, MPI_Op op)
{
    struct dropin_user_op user;
    int result = dropin_user_op_open(&user, op, &reduction->input);
    reduction->args.user_op = &user.native;
    reduction->stride = user.native.element_size;
    reduction->window = window_elements(reduction);
    if (result == MPI_SUCCESS)
        result = reduce_windows(reduction);
    reduction->args.user_op = NULL;
    dropin_user_op_close(&user);
    return result;
}

static int check_handles(const struct dropin_call *call)
{
    if (call->op == MPI_OP_NULL || !call->op)
        return LMI_FAIL(MPI_ERR_OP, "the operation is MPI_OP_NULL");
    if (call->op == MPI_REPLACE || call->op == MPI_NO_OP)
        return LMI_FAIL(MPI_ERR_OP, "MPI_REPLACE and MPI_NO_OP are only for one-sided communication");
    return dropin_type_check(call->send.type);
}

/* `output` has the receive buffer, and is given this rank's count. */
static int open_views(struct reduction *reduction, const struct dropin_call *call, struct dropin_buffer *output)
{
    lmcoll_collective collective = (lmcoll_collective)call->collective;
    int rank = reduction->comm->rank;
    bool has_recv = collective != LMCOLL_REDUCE || rank == call->root;
    bool aliased = has_recv && call->send.address == call->recv.address && call->send.address;
    if (aliased && collective == LMCOLL_ALLREDUCE && call->send.count > 1)
        return LMI_FAIL(MPI_ERR_BUFFER, "the send and receive buffers are the same; pass MPI_IN_PLACE as the first");
    /* Open MPI lets the other cases of one buffer for both pass, and programs have come to rely on it. */
    reduction->in_place = aliased || (has_recv && call->send.address == MPI_IN_PLACE);
    reduction->input.buffer = reduction->in_place ? &call->recv : &call->send;
    reduction->input.shape = collective == LMCOLL_REDUCE_SCATTER ? DROPIN_COUNTED
                             : scatters(collective)              ? DROPIN_EQUAL
                                                                 : DROPIN_ONE;
    int error = dropin_view_open(&reduction->input, call, reduction->comm);
    if (error != MPI_SUCCESS)
        return error;
    output->count = dropin_view_count(&reduction->input, rank);
    reduction->output.buffer = output;
    reduction->output.shape = has_recv && (collective != LMCOLL_EXSCAN || rank > 0) ? DROPIN_ONE : DROPIN_UNUSED;
    return dropin_view_open(&reduction->output, call, reduction->comm);
}

int dropin_reduce(const struct dropin_call *call, struct dropin_comm *comm)
{
    struct reduction reduction = {.comm = comm,
                                  .args = {.struct_size = sizeof(lmcoll_args),
                                           .collective = (lmcoll_collective)call->collective,
                                           .root = call->root}};
    struct dropin_buffer output = call->recv;
    const struct dropin_op *op = dropin_op_find(call->op);
    int result = check_handles(call);
    if (result == MPI_SUCCESS)
        result = open_views(&reduction, call, &output);
    if (result == MPI_SUCCESS && !dropin_comm_join(comm))
        result = DROPIN_FORWARD;
    if (result == MPI_SUCCESS)
        result = op->bit ? reduce_predefined(&reduction, op) : reduce_by_user(&reduction, call->op);
    dropin_view_close(&reduction.input);
    dropin_view_close(&reduction.output);
    return result;
}
