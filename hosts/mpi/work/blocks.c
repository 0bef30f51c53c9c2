/* Reads the buffers of the collectives that only move data. */
#include "hosts/mpi/work/work.h"

#include "hosts/mpi/work/shapes.h"
#include <string.h>

struct reader {
    const struct dropin_buffer *buffer;
    const char *role;
    enum dropin_shape shape;
    bool large, wide_displs;
    const int *neighbors; /* or NULL */
    int swap;
    /* The last datatype, whose layout a block holds. */
    MPI_Datatype type;
    struct dropin_layout *layout;
};

static int get_layout(struct reader *reader, MPI_Datatype type, struct dropin_layout **layout)
{
    if (reader->layout && type == reader->type) {
        *layout = dropin_layout_retain(reader->layout);
        return MPI_SUCCESS;
    }
    int error = dropin_type_get(type, layout);
    reader->type = type;
    reader->layout = *layout;
    return error;
}

static ptrdiff_t offset_of(const struct reader *reader, int index, ptrdiff_t extent)
{
    if (reader->shape < DROPIN_PLACED)
        return reader->shape == DROPIN_EQUAL ? index * reader->buffer->count * extent : 0;
    return dropin_displ_at(reader->buffer->displs, reader->wide_displs, index) *
           (reader->shape == DROPIN_TYPED ? 1 : extent);
}

static int read_block(struct reader *reader, int index, struct dropin_side *side, struct dropin_block *block)
{
    const struct dropin_buffer *buffer = reader->buffer;
    MPI_Count count =
        reader->shape >= DROPIN_PLACED ? dropin_count_at(buffer->counts, reader->large, index) : buffer->count;
    if (count <= 0)
        return count == 0
                   ? MPI_SUCCESS
                   : LMI_FAIL(MPI_ERR_COUNT, "the %s buffer has a count of %lld", reader->role, (long long)count);
    int error = get_layout(reader, reader->shape == DROPIN_TYPED ? buffer->types[index] : buffer->type, &block->layout);
    if (error == MPI_SUCCESS)
        error = dropin_buffer_check(buffer->address, reader->role, (size_t)count, block->layout,
                                    reader->shape == DROPIN_TYPED ||
                                        (reader->shape == DROPIN_PLACED && reader->wide_displs));
    if (error != MPI_SUCCESS)
        return error;
    block->origin = (uintptr_t)buffer->address + (uintptr_t)offset_of(reader, index, block->layout->extent);
    block->bytes = (size_t)count * block->layout->size;
    side->longest = lmi_max(side->longest, block->bytes);
    /* The native collectives without displacements want no gaps between blocks either. */
    size_t run = reader->shape == DROPIN_EQUAL && !reader->neighbors ? SIZE_MAX : (size_t)count;
    side->staged |= block->bytes > 0 && !dropin_layout_is_flat(block->layout, run);
    return MPI_SUCCESS;
}

static int read_side(struct reader *reader, int ranks, struct dropin_side *side, struct dropin_scratch *scratch)
{
    const struct dropin_buffer *buffer = reader->buffer;
    int count = reader->shape == DROPIN_UNUSED ? 0 : reader->shape == DROPIN_ONE ? 1 : ranks;
    if (count == 0)
        return MPI_SUCCESS;
    if (reader->shape >= DROPIN_PLACED &&
        (!buffer->counts || !buffer->displs || (reader->shape == DROPIN_TYPED && !buffer->types)))
        return LMI_FAIL(MPI_ERR_ARG, "the %s buffer's array of counts, displacements or datatypes is NULL",
                        reader->role);
    side->blocks = dropin_scratch_take(scratch, (size_t)count * (sizeof *side->blocks + 2 * sizeof(size_t)));
    if (!side->blocks)
        return LMNGR_ERR_NOMEM;
    side->lengths = (size_t *)(side->blocks + count);
    side->displs = (ptrdiff_t *)(side->lengths + count);
    side->repeats = reader->shape == DROPIN_REPEATED;
    int error = MPI_SUCCESS;
    for (int i = 0; error == MPI_SUCCESS && i < count; i++) {
        side->blocks[side->count++] = (struct dropin_block){0};
        if (!reader->neighbors || reader->neighbors[i] >= 0)
            error = read_block(reader, i ^ reader->swap, side, &side->blocks[i]);
    }
    return error;
}

static int find_neighbors(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm)
{
    int error = comm->topology ? MPI_SUCCESS : dropin_topology_read(call->comm, &comm->topology);
    if (error != MPI_SUCCESS)
        return error;
    size_t sources = (size_t)comm->topology->sources, destinations = (size_t)comm->topology->destinations;
    int *ranks = comm->topology->ranks;
    if (call->form != DROPIN_FORM_BLOCKING) {
        size_t bytes = (sources + destinations) * sizeof *ranks;
        if (!(ranks = dropin_scratch_take(&work->scratch, bytes)))
            return LMNGR_ERR_NOMEM;
        memcpy(ranks, comm->topology->ranks, bytes);
    }
    work->move.neighbors = dropin_topology_neighbors(comm->topology, ranks);
    work->args.neighbors = &work->move.neighbors;
    return MPI_SUCCESS;
}

int dropin_blocks_read(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm)
{
    struct dropin_move *move = &work->move;
    const struct dropin_form *form = &dropin_forms[call->collective];
    bool is_root = comm->rank == call->root;
    struct reader send = {.buffer = &call->send, .role = "send", .shape = is_root ? form->root_send : form->send};
    struct reader recv = {.buffer = &call->recv, .role = "receive", .shape = is_root ? form->root_recv : form->recv};
    send.large = recv.large = call->large;
    send.wide_displs = recv.wide_displs = dropin_has_wide_displs(call);
    int sources = comm->size, destinations = comm->size, error;
    if (dropin_is_neighborhood(call->collective)) {
        if ((error = find_neighbors(work, call, comm)) != MPI_SUCCESS)
            return error;
        sources = comm->topology->sources;
        destinations = comm->topology->destinations;
        recv.neighbors = move->neighbors.sources;
        send.neighbors = move->neighbors.destinations;
        send.swap = comm->topology->swap;
    } else if (send.shape != DROPIN_UNUSED && recv.shape != DROPIN_UNUSED) {
        struct reader *replaceable = recv.shape == DROPIN_ONE ? &recv : &send;
        if ((move->in_place = replaceable->buffer->address == MPI_IN_PLACE))
            replaceable->shape = DROPIN_UNUSED;
    }
    error = read_side(&send, destinations, &move->send, &work->scratch);
    return error == MPI_SUCCESS ? read_side(&recv, sources, &move->recv, &work->scratch) : error;
}
