/* The collectives that only move data, for any datatypes and sizes.
 *
 * A receiver may offer more room than is sent, so only the sender knows how many windows a block has. It says that
 * another follows by sending one byte more than a window, which is then also the first of the next. In the collectives
 * with displacements, ranks differ in their number of windows. That is in order, since only the two ends of a block
 * are involved. */
#include "hosts/mpi/work/work.h"

static lmcoll_collective with_displs(lmcoll_collective collective)
{
    switch (collective) {
    case LMCOLL_GATHER:
        return LMCOLL_GATHERV;
    case LMCOLL_SCATTER:
        return LMCOLL_SCATTERV;
    case LMCOLL_ALLGATHER:
        return LMCOLL_ALLGATHERV;
    case LMCOLL_ALLTOALL:
        return LMCOLL_ALLTOALLV;
    default:
        return collective;
    }
}

static uintptr_t first_byte(const struct dropin_block *block)
{
    return block->origin + (uintptr_t)block->layout->parts[0].offset;
}

static int own_index(const struct dropin_side *side, int rank)
{
    return side->count == 1 ? 0 : rank;
}

/* ---- What hosts tolerate, and programs have come to rely on ---- */

/* The side with a single block is left out of the native call, and its block is copied here. */
static void copy_own_block_apart(struct dropin_move *move, bool scatters, size_t bytes)
{
    move->own_from = move->send.blocks[own_index(&move->send, move->rank)];
    move->own_to = move->recv.blocks[own_index(&move->recv, move->rank)];
    move->own_from.bytes = bytes;
    dropin_layout_retain(move->own_from.layout);
    dropin_layout_retain(move->own_to.layout);
    struct dropin_side *single = scatters ? &move->recv : &move->send;
    dropin_layout_release(single->blocks[0].layout);
    *single = (struct dropin_side){0};
    move->in_place = true;
}

/* What a rank sends to itself is the one pair of sizes that it can compare. */
static void reconcile_own_block(struct dropin_move *move, lmcoll_collective collective)
{
    struct dropin_side *send = &move->send, *recv = &move->recv;
    struct dropin_block *from = &send->blocks[own_index(send, move->rank)];
    struct dropin_block *to = &recv->blocks[own_index(recv, move->rank)];
    size_t sent = from->bytes, room = to->bytes;
    if (LMI_LIKELY(sent == room))
        return;
    move->truncates = sent > room;
    if (collective == LMCOLL_ALLGATHER || collective == LMCOLL_ALLTOALL) {
        /* These have one length for all blocks, and the others presumably send what this rank does. */
        for (int i = 0; i < recv->count; i++)
            recv->blocks[i].bytes = sent;
        recv->longest = sent;
        recv->staged = true;
        move->most_kept = room;
    } else if (with_displs(collective) == LMCOLL_ALLTOALLV) {
        from->bytes = to->bytes = lmi_min(sent, room);
    } else {
        copy_own_block_apart(move, with_displs(collective) == LMCOLL_SCATTERV, lmi_min(sent, room));
    }
}

static bool overlap(const struct dropin_block *from, const struct dropin_block *to)
{
    return from->bytes > 0 && to->bytes > 0 && first_byte(from) < first_byte(to) + to->bytes &&
           first_byte(to) < first_byte(from) + from->bytes;
}

/* Whether a block that arrives could overwrite one that is still to be sent. Both sides are flat. */
static bool sides_overlap(const struct dropin_move *move, const struct dropin_call *call)
{
    enum { MOST_PAIRS = 4096 };
    int sent = move->send.count, received = move->recv.count;
    if (sent > 1 && received > 1) {
        if (call->send.address != call->recv.address)
            return false;
        if ((size_t)sent * (size_t)received > MOST_PAIRS)
            return true;
    }
    for (int i = 0; i < sent; i++)
        for (int j = 0; j < received; j++)
            if (overlap(&move->send.blocks[i], &move->recv.blocks[j]))
                return true;
    return false;
}

/* Passing one's own block of the receive buffer was how programs gathered in place before MPI_IN_PLACE. */
static bool sends_from_own_block(const struct dropin_move *move, lmcoll_collective kind)
{
    const struct dropin_block *from = move->send.blocks, *to = &move->recv.blocks[own_index(&move->recv, move->rank)];
    return (kind == LMCOLL_GATHERV || kind == LMCOLL_ALLGATHERV) && from->bytes > 0 && to->bytes > 0 &&
           first_byte(from) == first_byte(to);
}

static void tolerate(struct dropin_move *move, const struct dropin_call *call, lmcoll_collective native)
{
    if (move->send.count > 0 && move->recv.count > 0 && !dropin_is_neighborhood(call->collective))
        reconcile_own_block(move, native);
    if (move->send.staged || move->recv.staged || LMI_LIKELY(!sides_overlap(move, call)))
        return;
    if (sends_from_own_block(move, with_displs(native)))
        copy_own_block_apart(move, false, 0);
    else
        move->recv.staged = true;
}

/* ---- Windows ---- */

static bool is_continued(const struct dropin_work *work, size_t length)
{
    return work->window != SIZE_MAX && length == work->window + 1;
}

/* Sets the lengths and displacements of the present window, at most `most` bytes of each block. Gives their base. */
static void *place_side(const struct dropin_side *side, size_t done, size_t most)
{
    uintptr_t base = (uintptr_t)side->staging;
    size_t staged = 0;
    for (int i = 0; i < side->count; i++) {
        const struct dropin_block *block = &side->blocks[i];
        side->lengths[i] = block->bytes > done ? lmi_min(block->bytes - done, most) : 0;
        side->displs[i] = (ptrdiff_t)staged;
        if (side->staged) {
            staged += side->repeats ? 0 : side->lengths[i];
        } else if (side->lengths[i] > 0) {
            base = base ? base : first_byte(block) + done;
            side->displs[i] = (ptrdiff_t)(first_byte(block) + done - base);
        }
    }
    return (void *)base;
}

static void place_window(struct dropin_work *work, size_t most)
{
    struct dropin_move *move = &work->move;
    lmcoll_args *args = &work->args;
    args->send = place_side(&move->send, work->done, most);
    args->recv = place_side(&move->recv, work->done, most);
    if (move->in_place && move->send.count == 0)
        args->send = LMCOLL_IN_PLACE;
    else if (move->in_place)
        args->recv = LMCOLL_IN_PLACE;
    else if (args->collective == LMCOLL_BCAST && move->send.count > 0)
        args->recv = (void *)args->send;
    const struct dropin_side *own = move->send.count > 0 ? &move->send : &move->recv;
    if (!args->neighbors)
        args->count = own->lengths[own_index(own, move->rank)];
}

static bool take_staging(struct dropin_side *side, size_t most, struct dropin_scratch *scratch)
{
    if (!side->staged)
        return true;
    size_t bytes = side->repeats ? lmi_min(side->longest, most) : 0;
    for (int i = 0; !side->repeats && i < side->count; i++)
        bytes += lmi_min(side->blocks[i].bytes, most);
    return (side->staging = dropin_scratch_take(scratch, bytes));
}

/* The first window must be the same native collective on ranks that disagree on whether blocks are long. Gives the most
 * that it takes of each. */
static size_t choose_windows(struct dropin_work *work, const struct dropin_call *call, int ranks)
{
    struct dropin_move *move = &work->move;
    size_t window = dropin_work_window(call, call->collective == LMCOLL_BCAST || work->args.neighbors ? 1 : ranks);
    if (LMI_LIKELY(lmi_max(move->send.longest, move->recv.longest) <= window))
        return SIZE_MAX;
    /* A root that has room to spare for its own short block expects short ones from the others too. */
    if (call->collective == LMCOLL_GATHER && move->own_from.bytes > 0 && move->own_from.bytes <= window)
        return SIZE_MAX;
    /* A scatter's receivers cannot tell, so they take all that fits, and its root cuts blocks only if it packs them. */
    bool scatters = call->collective == LMCOLL_SCATTER, is_root = move->rank == call->root;
    if (scatters && is_root && !move->send.staged && move->send.longest != window + 1)
        return SIZE_MAX;
    work->window = window;
    if (scatters) {
        move->send.staged = is_root;
        return is_root ? window + 1 : SIZE_MAX;
    }
    work->args.collective = with_displs(work->args.collective);
    /* The byte that two windows share must not be replaced before it is sent again. */
    move->recv.staged |= move->in_place && work->args.collective == LMCOLL_ALLTOALLV;
    return window + 1;
}

/* Where all blocks are equal, a rank that has nothing to move knows that no other has. */
static bool is_void(const struct dropin_move *move, const struct dropin_call *call, const struct dropin_comm *comm)
{
    int collective = call->collective;
    if (move->send.longest > 0 || move->recv.longest > 0 || dropin_checks_empty_calls())
        return false;
    if (collective == DROPIN_NEIGHBOR_ALLGATHER || collective == DROPIN_NEIGHBOR_ALLTOALL)
        return comm->topology->swap;
    /* A team counts these, so that a rank which waits for more than nothing cannot take the next call's data. */
    if (collective == LMCOLL_BCAST || collective == LMCOLL_GATHER || collective == LMCOLL_SCATTER)
        return !DROPIN_SEES_EMPTY_CALLS;
    return collective >= LMCOLL_ALLGATHER && collective <= LMCOLL_ALLTOALL;
}

int dropin_move_open(struct dropin_work *work, const struct dropin_call *call, struct dropin_comm *comm)
{
    struct dropin_move *move = &work->move;
    /* A lone rank's broadcast need not know where its data lies. */
    if (call->collective == LMCOLL_BCAST && comm->size == 1 && call->send.count > 0 && call->send.address &&
        call->send.address != MPI_IN_PLACE) {
        work->is_void = true;
        return dropin_type_check(call->send.type);
    }
    int error = dropin_blocks_read(work, call, comm);
    if (error != MPI_SUCCESS || (work->is_void = is_void(move, call, comm)))
        return error;
    tolerate(move, call, work->args.collective);
    size_t most = choose_windows(work, call, comm->size);
    if (!take_staging(&move->send, most, &work->scratch) || !take_staging(&move->recv, most, &work->scratch))
        return LMNGR_ERR_NOMEM;
    if ((move->recv.staged || work->window != SIZE_MAX) && move->recv.count > 0 &&
        !(move->received = dropin_scratch_take(&work->scratch, (size_t)move->recv.count * sizeof(size_t))))
        return LMNGR_ERR_NOMEM;
    work->args.send_counts = move->send.lengths;
    work->args.send_displs = move->send.displs;
    work->args.recv_counts = move->recv.lengths;
    work->args.recv_displs = move->recv.displs;
    work->args.received = move->received;
    place_window(work, most);
    return MPI_SUCCESS;
}

static void pack_blocks(const struct dropin_side *side, int first, int end, size_t done)
{
    for (int i = first; side->staged && i < end; i++) {
        if (side->lengths[i] == 0)
            continue;
        dropin_pack(side->blocks[i].layout, side->blocks[i].origin, done, side->lengths[i],
                    side->staging + side->displs[i]);
        if (side->repeats)
            break;
    }
}

static void copy_own_block(const struct dropin_move *move)
{
    dropin_copy(move->own_from.layout, move->own_from.origin, move->own_to.layout, move->own_to.origin,
                move->own_from.bytes);
}

void dropin_move_pack(struct dropin_work *work)
{
    const struct dropin_move *move = &work->move;
    const struct dropin_side *recv = &move->recv;
    if (move->own_from.bytes > 0 && work->done == 0)
        copy_own_block(move);
    pack_blocks(&move->send, 0, move->send.count, work->done);
    if (move->in_place && recv->staged) {
        bool sends_all = with_displs(work->args.collective) == LMCOLL_ALLTOALLV;
        pack_blocks(recv, sends_all ? 0 : move->rank, sends_all ? recv->count : move->rank + 1, work->done);
    }
    for (int i = 0; move->received && i < recv->count; i++)
        move->received[i] = recv->lengths[i];
}

void dropin_move_unpack(const struct dropin_work *work)
{
    const struct dropin_move *move = &work->move;
    const struct dropin_side *recv = &move->recv;
    if (!recv->staged || work->done >= move->most_kept)
        return;
    for (int i = 0; i < recv->count; i++) {
        size_t length = is_continued(work, move->received[i]) ? work->window : move->received[i];
        if (!move->in_place || i != move->rank)
            dropin_unpack(recv->blocks[i].layout, recv->blocks[i].origin, work->done,
                          lmi_min(length, move->most_kept - work->done), recv->staging + recv->displs[i]);
    }
}

static bool drop_finished(const struct dropin_work *work, const struct dropin_side *side, const size_t *lengths)
{
    bool more = false;
    for (int i = 0; i < side->count; i++) {
        if (is_continued(work, lengths[i]))
            more = true;
        else
            side->blocks[i].bytes = 0;
    }
    return more;
}

bool dropin_move_advance(struct dropin_work *work)
{
    struct dropin_move *move = &work->move;
    bool more_to_send = drop_finished(work, &move->send, move->send.lengths);
    if (!drop_finished(work, &move->recv, move->received) && !more_to_send)
        return false;
    work->args.collective = with_displs(work->args.collective);
    work->done += work->window;
    place_window(work, work->window + 1);
    return true;
}

void dropin_move_close(const struct dropin_move *move)
{
    for (int i = 0; i < move->send.count; i++)
        dropin_layout_release(move->send.blocks[i].layout);
    for (int i = 0; i < move->recv.count; i++)
        dropin_layout_release(move->recv.blocks[i].layout);
    dropin_layout_release(move->own_from.layout);
    dropin_layout_release(move->own_to.layout);
}
