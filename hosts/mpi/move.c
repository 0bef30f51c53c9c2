/* The collectives that only move data, for any datatypes and sizes. */
#include "hosts/mpi/call.h"

#include <stdlib.h>

/* The sending or the receiving half of a call on this rank. */
struct stream {
    struct dropin_view view;
    size_t longest;  /* bytes in a block */
    char *staging;   /* for a window of each block; NULL if the native layer can use the program's buffer */
    size_t *lengths; /* of the blocks in the present window */
    ptrdiff_t *displs;
};

struct move {
    const struct dropin_comm *comm;
    lmcoll_collective native;
    int root;
    bool in_place;
    size_t window;
    struct stream send, recv;
};

static const struct form {
    enum dropin_blocks root_send, root_recv, send, recv;
    lmcoll_collective with_displs; /* the collective that can take a window out of each block */
} forms[] = {
    [LMCOLL_BCAST] = {DROPIN_ONE, DROPIN_UNUSED, DROPIN_UNUSED, DROPIN_ONE, LMCOLL_BCAST},
    [LMCOLL_GATHER] = {DROPIN_ONE, DROPIN_EQUAL, DROPIN_ONE, DROPIN_UNUSED, LMCOLL_GATHERV},
    [LMCOLL_GATHERV] = {DROPIN_ONE, DROPIN_PLACED, DROPIN_ONE, DROPIN_UNUSED, LMCOLL_GATHERV},
    [LMCOLL_SCATTER] = {DROPIN_EQUAL, DROPIN_ONE, DROPIN_UNUSED, DROPIN_ONE, LMCOLL_SCATTERV},
    [LMCOLL_SCATTERV] = {DROPIN_PLACED, DROPIN_ONE, DROPIN_UNUSED, DROPIN_ONE, LMCOLL_SCATTERV},
    [LMCOLL_ALLGATHER] = {DROPIN_ONE, DROPIN_EQUAL, DROPIN_ONE, DROPIN_EQUAL, LMCOLL_ALLGATHERV},
    [LMCOLL_ALLGATHERV] = {DROPIN_ONE, DROPIN_PLACED, DROPIN_ONE, DROPIN_PLACED, LMCOLL_ALLGATHERV},
    [LMCOLL_ALLTOALL] = {DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL, DROPIN_EQUAL, LMCOLL_ALLTOALLV},
    [LMCOLL_ALLTOALLV] = {DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED, DROPIN_PLACED, LMCOLL_ALLTOALLV},
};

static size_t block_bytes(const struct stream *stream, int block)
{
    if (stream->view.shape != DROPIN_PLACED)
        return stream->longest;
    return (size_t)dropin_view_count(&stream->view, block) * stream->view.element_size;
}

/* From the buffer's address to the block's first element. */
static ptrdiff_t block_offset(const struct stream *stream, int block)
{
    const struct dropin_view *view = &stream->view;
    if (view->shape != DROPIN_PLACED)
        return block * view->buffer->count * view->layout->extent;
    const void *displs = view->buffer->displs;
    return (view->large ? ((const MPI_Aint *)displs)[block] : ((const int *)displs)[block]) * view->layout->extent;
}

static size_t own_bytes(const struct stream *stream, int rank)
{
    return stream->view.shape == DROPIN_UNUSED ? 0 : block_bytes(stream, rank);
}

static int open_stream(struct stream *stream, const struct dropin_call *call, const struct dropin_comm *comm)
{
    int error = dropin_view_open(&stream->view, call, comm);
    stream->longest = stream->view.longest * stream->view.element_size;
    return error;
}

/* What a rank sends to itself is the one pair of sizes that it can compare. */
static int check_own_block(struct move *move)
{
    if (move->send.view.shape == DROPIN_UNUSED || move->recv.view.shape == DROPIN_UNUSED)
        return MPI_SUCCESS;
    size_t sent = own_bytes(&move->send, move->comm->rank), room = own_bytes(&move->recv, move->comm->rank);
    /* Hosts tolerate equal blocks with room to spare, and programs have come to rely on it. */
    if (sent < room && move->recv.view.shape == DROPIN_EQUAL)
        move->recv.longest = room = sent;
    if (sent == room)
        return MPI_SUCCESS;
    return LMI_FAIL(sent > room ? MPI_ERR_TRUNCATE : MPI_ERR_COUNT,
                    "rank %d sends itself %zu bytes but receives %zu; counts and datatypes must agree",
                    move->comm->rank, sent, room);
}

static int open_streams(struct move *move, const struct dropin_call *call)
{
    const struct form *form = &forms[call->collective];
    bool is_root = move->comm->rank == call->root, scatters = form->with_displs == LMCOLL_SCATTERV;
    struct dropin_view *send = &move->send.view, *recv = &move->recv.view;
    *send = (struct dropin_view){.buffer = &call->send, .shape = is_root ? form->root_send : form->send};
    *recv = (struct dropin_view){.buffer = &call->recv, .shape = is_root ? form->root_recv : form->recv};
    struct dropin_view *replaceable = scatters ? recv : send;
    move->in_place =
        send->shape != DROPIN_UNUSED && recv->shape != DROPIN_UNUSED && replaceable->buffer->address == MPI_IN_PLACE;
    if (move->in_place)
        replaceable->shape = DROPIN_UNUSED;
    int error = open_stream(&move->send, call, move->comm);
    if (error == MPI_SUCCESS)
        error = open_stream(&move->recv, call, move->comm);
    return error == MPI_SUCCESS ? check_own_block(move) : error;
}

static bool needs_staging(const struct stream *stream)
{
    const struct dropin_view *view = &stream->view;
    if (!view->layout || stream->longest == 0)
        return false;
    if (!dropin_layout_is_flat(view->layout, view->shape == DROPIN_ONE ? view->longest : SIZE_MAX))
        return true;
    bool has_room_to_spare = stream->longest != view->longest * view->element_size;
    return has_room_to_spare || (!view->buffer->address && view->layout->parts[0].offset == 0);
}

static size_t staging_bytes(const struct stream *stream, size_t window)
{
    size_t bytes = 0;
    if (needs_staging(stream))
        for (int block = 0; block < stream->view.blocks; block++)
            bytes += lmi_min(block_bytes(stream, block), window);
    return lmi_align_up(bytes, LMI_CACHE_LINE);
}

static bool take_memory(struct move *move, struct dropin_scratch *scratch)
{
    struct stream *send = &move->send, *recv = &move->recv;
    size_t send_bytes = staging_bytes(send, move->window), recv_bytes = staging_bytes(recv, move->window);
    size_t blocks = (size_t)send->view.blocks + (size_t)recv->view.blocks;
    char *memory =
        dropin_scratch_take(scratch, send_bytes + recv_bytes + blocks * (sizeof(size_t) + sizeof(ptrdiff_t)));
    if (!memory)
        return false;
    send->staging = send_bytes ? memory : NULL;
    recv->staging = recv_bytes ? memory + send_bytes : NULL;
    send->lengths = (size_t *)(memory + send_bytes + recv_bytes);
    recv->lengths = send->lengths + send->view.blocks;
    send->displs = (ptrdiff_t *)(send->lengths + blocks);
    recv->displs = send->displs + send->view.blocks;
    return true;
}

/* Sets the lengths and displacements of the window that starts `done` bytes into each block, and gives their base. */
static void *place_window(const struct stream *stream, size_t done, size_t window)
{
    size_t staged = 0;
    for (int block = 0; block < stream->view.blocks; block++) {
        size_t bytes = block_bytes(stream, block), length = bytes > done ? lmi_min(bytes - done, window) : 0;
        stream->lengths[block] = length;
        stream->displs[block] = stream->staging ? (ptrdiff_t)staged : length ? block_offset(stream, block) : 0;
        staged += length;
    }
    if (stream->staging || staged == 0)
        return stream->staging;
    return (void *)((uintptr_t)stream->view.buffer->address + (uintptr_t)stream->view.layout->parts[0].offset + done);
}

static uintptr_t block_origin(const struct stream *stream, int block)
{
    return (uintptr_t)stream->view.buffer->address + (uintptr_t)block_offset(stream, block);
}

static void pack_blocks(const struct stream *stream, int first, int end, size_t done)
{
    for (int block = first; stream->staging && block < end; block++)
        dropin_pack(stream->view.layout, block_origin(stream, block), done, stream->lengths[block],
                    stream->staging + stream->displs[block]);
}

static void unpack_blocks(const struct stream *stream, int except, size_t done)
{
    for (int block = 0; stream->staging && block < stream->view.blocks; block++)
        if (block != except)
            dropin_unpack(stream->view.layout, block_origin(stream, block), done, stream->lengths[block],
                          stream->staging + stream->displs[block]);
}

/* What the native layer calls `count`: the length of this rank's own block. */
static size_t own_length(const struct move *move)
{
    const struct stream *stream = move->send.view.shape != DROPIN_UNUSED ? &move->send : &move->recv;
    return stream->lengths[stream->view.shape == DROPIN_ONE ? 0 : move->comm->rank];
}

static lmngr_status move_window(const struct move *move, size_t done)
{
    const struct stream *send = &move->send, *recv = &move->recv;
    void *from = place_window(send, done, move->window), *to = place_window(recv, done, move->window);
    int rank = move->comm->rank;
    pack_blocks(send, 0, send->view.blocks, done);
    if (move->in_place && send->view.shape == DROPIN_UNUSED) {
        bool sends_all = forms[move->native].with_displs == LMCOLL_ALLTOALLV;
        pack_blocks(recv, sends_all ? 0 : rank, sends_all ? recv->view.blocks : rank + 1, done);
        from = LMCOLL_IN_PLACE;
    } else if (move->in_place) {
        to = LMCOLL_IN_PLACE;
    } else if (move->native == LMCOLL_BCAST && rank == move->root) {
        to = from;
    }
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = move->native,
                        .root = move->root,
                        .send = from,
                        .recv = to,
                        .count = own_length(move),
                        .send_counts = send->lengths,
                        .send_displs = send->displs,
                        .recv_counts = recv->lengths,
                        .recv_displs = recv->displs};
    lmngr_status status = lmcoll_run(move->comm->team, &args);
    if (status == LMNGR_OK)
        unpack_blocks(recv, move->in_place ? rank : -1, done);
    return status;
}

/* In GATHERV, SCATTERV and ALLTOALLV ranks differ in their longest block, and so in their number of windows. That is
 * in order: the two ends of each block agree on its windows, and those collectives involve nobody else. */
static int move_windows(struct move *move)
{
    size_t longest = lmi_max(move->send.longest, move->recv.longest);
    move->window = dropin_window(move->native == LMCOLL_BCAST ? 1 : move->comm->size);
    if (longest > move->window)
        move->native = forms[move->native].with_displs;
    struct dropin_scratch scratch;
    scratch.heap = NULL;
    if (!take_memory(move, &scratch))
        return LMNGR_ERR_NOMEM;
    lmngr_status status = move_window(move, 0);
    for (size_t done = move->window; status == LMNGR_OK && done < longest; done += move->window)
        status = move_window(move, done);
    free(scratch.heap);
    return status;
}

int dropin_move(const struct dropin_call *call, struct dropin_comm *comm)
{
    struct move move = {.comm = comm, .native = (lmcoll_collective)call->collective, .root = call->root};
    int result = open_streams(&move, call);
    if (result == MPI_SUCCESS)
        result = dropin_comm_join(comm) ? move_windows(&move) : DROPIN_FORWARD;
    dropin_view_close(&move.send.view);
    dropin_view_close(&move.recv.view);
    return result;
}
