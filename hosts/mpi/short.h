/* The short paths of the blocking collectives: predefined types in ordinary buffers go straight to the native layer.
 * The general path makes the same native call where both apply, so ranks need not agree on the way. */
#ifndef HOSTS_MPI_SHORT_H
#define HOSTS_MPI_SHORT_H

#include "hosts/mpi/call.h"

#define DROPIN_INLINE static inline __attribute__((always_inline))

/* Nothing was done, and the call takes the general path. */
enum { DROPIN_NOT_SHORT = DROPIN_FORWARD + 1 };

DROPIN_INLINE int short_finish(const struct dropin_comm *comm, lmngr_status status)
{
    return LMI_LIKELY(status == LMNGR_OK) ? MPI_SUCCESS : dropin_call_failed(comm->handle, status);
}

DROPIN_INLINE bool short_is_ordinary(const void *buffer)
{
    return buffer && buffer != MPI_IN_PLACE;
}

/* The length of a block that the native layer can take as it is, or else 0. */
DROPIN_INLINE size_t short_bytes(const struct dropin_buffer *buffer)
{
    if (!short_is_ordinary(buffer->address) || (size_t)buffer->count > DROPIN_WINDOW)
        return 0;
    return (size_t)buffer->count * dropin_type_find(buffer->type)->flat_size;
}

DROPIN_INLINE int short_broadcast(const struct dropin_call *call, const struct dropin_comm *comm)
{
    size_t bytes = short_bytes(&call->recv);
    if (LMI_UNLIKELY(bytes == 0 || !dropin_fits_window(bytes, 1)))
        return DROPIN_NOT_SHORT;
    return short_finish(comm, lmcoll_bcast(comm->team, (void *)call->recv.address, bytes, call->root));
}

/* Gather, scatter, allgather and alltoall. */
DROPIN_INLINE int short_move_equal(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_collective collective = (lmcoll_collective)call->collective;
    bool sends = collective != LMCOLL_SCATTER || comm->rank == call->root;
    bool receives = collective != LMCOLL_GATHER || comm->rank == call->root;
    bool in_place = collective != LMCOLL_SCATTER && receives && call->send.address == MPI_IN_PLACE;
    size_t bytes = receives ? short_bytes(&call->recv) : short_bytes(&call->send);
    if (LMI_UNLIKELY(bytes == 0 || !dropin_fits_window(bytes, comm->size)))
        return DROPIN_NOT_SHORT;
    if (sends && receives && !in_place &&
        LMI_UNLIKELY(short_bytes(&call->send) != bytes || call->send.address == call->recv.address))
        return DROPIN_NOT_SHORT;
    const void *send = in_place ? LMCOLL_IN_PLACE : call->send.address;
    void *recv = (void *)call->recv.address;
    if (collective == LMCOLL_ALLGATHER)
        return short_finish(comm, lmcoll_allgather(comm->team, send, recv, bytes));
    if (collective == LMCOLL_ALLTOALL)
        return short_finish(comm, lmcoll_alltoall(comm->team, send, recv, bytes));
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = collective,
                        .root = call->root,
                        .send = send,
                        .recv = recv,
                        .count = bytes};
    return short_finish(comm, lmcoll_run(comm->team, &args));
}

/* The v-forms convert their arrays on the stack if there are few ranks. */
enum { SHORT_RANKS = 32, SHORT_WINDOW = DROPIN_ALL_WINDOWS / SHORT_RANKS };

struct short_blocks {
    size_t own, lengths[SHORT_RANKS];
    ptrdiff_t displs[SHORT_RANKS];
};

/* Describes the buffer in bytes, if the native layer can take it as it is and in one window. */
DROPIN_INLINE bool short_flatten(struct short_blocks *flat, const struct dropin_buffer *buffer, bool has_arrays,
                                 bool large, const struct dropin_comm *comm)
{
    size_t size = dropin_type_find(buffer->type)->flat_size;
    if (size == 0 || !short_is_ordinary(buffer->address))
        return false;
    if (!has_arrays) {
        flat->own = (size_t)buffer->count * size;
        return (size_t)buffer->count <= SHORT_WINDOW && flat->own <= SHORT_WINDOW;
    }
    if (!buffer->counts || !buffer->displs)
        return false;
    size_t bits = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        size_t count = (size_t)dropin_count_at(buffer->counts, large, rank);
        flat->lengths[rank] = count * size;
        flat->displs[rank] = (ptrdiff_t)((size_t)dropin_displ_at(buffer->displs, large, rank) * size);
        bits |= count | flat->lengths[rank];
    }
    flat->own = (size_t)dropin_count_at(buffer->counts, large, comm->rank) * size;
    return bits <= SHORT_WINDOW;
}

DROPIN_INLINE int short_move_placed(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_collective collective = (lmcoll_collective)call->collective;
    bool scatters = collective == LMCOLL_SCATTERV;
    bool receives = collective != LMCOLL_GATHERV || comm->rank == call->root;
    bool in_place = !scatters && receives && call->send.address == MPI_IN_PLACE;
    bool sends = !in_place && (!scatters || comm->rank == call->root);
    struct short_blocks from, to;
    from.own = to.own = 0;
    if (LMI_UNLIKELY(comm->size > SHORT_RANKS ||
                     (sends && !short_flatten(&from, &call->send, scatters || collective == LMCOLL_ALLTOALLV,
                                              call->large, comm)) ||
                     (receives && !short_flatten(&to, &call->recv, !scatters, call->large, comm)) ||
                     (sends && receives && (from.own != to.own || call->send.address == call->recv.address))))
        return DROPIN_NOT_SHORT;
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = collective,
                        .root = call->root,
                        .send = in_place ? LMCOLL_IN_PLACE : call->send.address,
                        .recv = (void *)call->recv.address,
                        .count = sends ? from.own : to.own,
                        .send_counts = from.lengths,
                        .send_displs = from.displs,
                        .recv_counts = to.lengths,
                        .recv_displs = to.displs};
    return short_finish(comm, lmcoll_run(comm->team, &args));
}

/* Sets all but the counts, if the native layer can take the reduction as it is. */
DROPIN_INLINE bool short_describe_reduction(lmcoll_args *args, const struct dropin_call *call,
                                            const struct dropin_comm *comm)
{
    const struct dropin_type *type = dropin_type_find(call->send.type);
    const struct dropin_op *op = dropin_op_find(call->op);
    const void *send = call->send.address, *recv = call->recv.address;
    bool receives = call->collective != LMCOLL_REDUCE || comm->rank == call->root;
    *args = (lmcoll_args){.struct_size = sizeof *args,
                          .collective = (lmcoll_collective)call->collective,
                          .root = call->root,
                          .send = send == MPI_IN_PLACE ? LMCOLL_IN_PLACE : send,
                          .recv = (void *)recv,
                          .count = (size_t)call->send.count,
                          .type = (lmcoll_type)type->native,
                          .op = op->native};
    return (type->ops & op->bit) && type->flat_size &&
           (receives ? send && send != recv && short_is_ordinary(recv) : short_is_ordinary(send));
}

/* All the reductions that take one count. */
DROPIN_INLINE int short_reduce(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_args args;
    if (LMI_UNLIKELY(call->send.count <= 0 || !short_describe_reduction(&args, call, comm)))
        return DROPIN_NOT_SHORT;
    if (call->collective == LMCOLL_ALLREDUCE)
        return short_finish(comm, lmcoll_allreduce(comm->team, args.send, args.recv, args.count, args.type, args.op));
    if (call->collective == LMCOLL_REDUCE)
        return short_finish(comm,
                            lmcoll_reduce(comm->team, args.send, args.recv, args.count, args.type, args.op, args.root));
    return short_finish(comm, lmcoll_run(comm->team, &args));
}

DROPIN_INLINE int short_reduce_scatter(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_args args;
    if (LMI_UNLIKELY(comm->size > SHORT_RANKS || !call->send.counts || !short_describe_reduction(&args, call, comm)))
        return DROPIN_NOT_SHORT;
    size_t counts[SHORT_RANKS];
    MPI_Count bits = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        MPI_Count count = dropin_count_at(call->send.counts, call->large, rank);
        counts[rank] = (size_t)count;
        bits |= count;
    }
    args.recv_counts = counts;
    return LMI_LIKELY(bits > 0) ? short_finish(comm, lmcoll_run(comm->team, &args)) : DROPIN_NOT_SHORT;
}

/* Gives an MPI error code or DROPIN_NOT_SHORT. With a constant collective, only its own case is compiled. */
DROPIN_INLINE int dropin_short_run(const struct dropin_call *call)
{
    const struct dropin_comm *comm = dropin_comm_cached(call->comm);
    if (LMI_UNLIKELY(!comm || !(comm->direct & 1U << call->collective) || (unsigned)call->root >= (unsigned)comm->size))
        return DROPIN_NOT_SHORT;
    switch (call->collective) {
    case LMCOLL_BARRIER:
        return short_finish(comm, lmcoll_barrier(comm->team));
    case LMCOLL_BCAST:
        return short_broadcast(call, comm);
    case LMCOLL_GATHER:
    case LMCOLL_SCATTER:
    case LMCOLL_ALLGATHER:
    case LMCOLL_ALLTOALL:
        return short_move_equal(call, comm);
    case LMCOLL_GATHERV:
    case LMCOLL_SCATTERV:
    case LMCOLL_ALLGATHERV:
    case LMCOLL_ALLTOALLV:
        return short_move_placed(call, comm);
    case LMCOLL_REDUCE:
    case LMCOLL_ALLREDUCE:
    case LMCOLL_REDUCE_SCATTER_BLOCK:
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        return short_reduce(call, comm);
    case LMCOLL_REDUCE_SCATTER:
        return short_reduce_scatter(call, comm);
    default:
        return DROPIN_NOT_SHORT;
    }
}

#endif
