/* The short paths: predefined types in ordinary buffers go straight to the native layer.
 * The general path makes the same native call where both apply, so ranks need not agree on the way. */
#ifndef HOSTS_MPI_SHORT_H
#define HOSTS_MPI_SHORT_H

#include "hosts/mpi/comm.h"
#include "hosts/mpi/predefined.h"

#define DROPIN_INLINE static inline __attribute__((always_inline))

/* Nothing was done, and the call takes the general path. */
enum { DROPIN_NOT_SHORT = DROPIN_FORWARD + 1 };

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

DROPIN_INLINE bool short_overlap(const void *left, size_t left_len, const void *right, size_t right_len)
{
    return (uintptr_t)left - (uintptr_t)right + left_len - 1 < left_len + right_len - 1;
}

DROPIN_INLINE bool short_describe_broadcast(lmcoll_args *args, const struct dropin_call *call)
{
    args->count = short_bytes(&call->recv);
    return args->count > 0 ? dropin_fits_window(args->count, 1) : DROPIN_SEES_EMPTY_CALLS && call->recv.count == 0;
}

/* Gather, scatter, allgather and alltoall. */
DROPIN_INLINE bool short_describe_equal(lmcoll_args *args, const struct dropin_call *call,
                                        const struct dropin_comm *comm)
{
    bool scatters = call->collective == LMCOLL_SCATTER;
    bool sends = !scatters || comm->rank == call->root;
    bool receives = call->collective != LMCOLL_GATHER || comm->rank == call->root;
    size_t bytes = args->count = receives ? short_bytes(&call->recv) : short_bytes(&call->send);
    if (LMI_UNLIKELY(bytes == 0 || !dropin_fits_window(bytes, comm->size)))
        return false;
    if (!sends || !receives || (!scatters && call->send.address == MPI_IN_PLACE))
        return true;
    size_t all = bytes * (size_t)comm->size;
    return short_bytes(&call->send) == bytes &&
           !short_overlap(call->send.address, scatters || call->collective == LMCOLL_ALLTOALL ? all : bytes,
                          call->recv.address, scatters ? bytes : all);
}

/* Sets all but the counts. */
DROPIN_INLINE bool short_describe_reduction(lmcoll_args *args, const struct dropin_call *call,
                                            const struct dropin_comm *comm)
{
    const struct dropin_type *type = dropin_type_find(call->send.type);
    const struct dropin_op *op = dropin_op_find(call->op);
    const void *send = call->send.address, *recv = call->recv.address;
    bool receives = call->collective != LMCOLL_REDUCE || comm->rank == call->root;
    args->type = (lmcoll_type)type->native;
    args->op = op->native;
    return (type->ops & op->bit) && type->flat_size &&
           (receives ? send && send != recv && short_is_ordinary(recv) : short_is_ordinary(send));
}

DROPIN_INLINE lmcoll_args short_arguments(const struct dropin_call *call)
{
    return (lmcoll_args){.struct_size = sizeof(lmcoll_args),
                         .collective = (lmcoll_collective)call->collective,
                         .root = call->root,
                         .send = call->send.address == MPI_IN_PLACE ? LMCOLL_IN_PLACE : call->send.address,
                         .recv = (void *)call->recv.address};
}

/* Describes a call that has no arrays, if the native layer can take it as it is. */
DROPIN_INLINE bool dropin_short_describe(lmcoll_args *args, const struct dropin_call *call,
                                         const struct dropin_comm *comm)
{
    *args = short_arguments(call);
    if (LMI_UNLIKELY((unsigned)call->root >= (unsigned)comm->size))
        return false;
    switch (call->collective) {
    case LMCOLL_BARRIER:
        return true;
    case LMCOLL_BCAST:
        return short_describe_broadcast(args, call);
    case LMCOLL_GATHER:
    case LMCOLL_SCATTER:
    case LMCOLL_ALLGATHER:
    case LMCOLL_ALLTOALL:
        return short_describe_equal(args, call, comm);
    case LMCOLL_REDUCE:
    case LMCOLL_ALLREDUCE:
    case LMCOLL_REDUCE_SCATTER_BLOCK:
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        args->count = (size_t)call->send.count;
        return call->send.count > 0 && short_describe_reduction(args, call, comm);
    default:
        return false;
    }
}

DROPIN_INLINE int short_run_plain(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_args args;
    if (LMI_UNLIKELY(!dropin_short_describe(&args, call, comm)))
        return DROPIN_NOT_SHORT;
    switch (call->collective) {
    case LMCOLL_BARRIER:
        return lmcoll_barrier(comm->native);
    case LMCOLL_BCAST:
        return lmcoll_bcast(comm->native, args.recv, args.count, args.root);
    case LMCOLL_ALLGATHER:
        return lmcoll_allgather(comm->native, args.send, args.recv, args.count);
    case LMCOLL_ALLTOALL:
        return lmcoll_alltoall(comm->native, args.send, args.recv, args.count);
    case LMCOLL_ALLREDUCE:
        return lmcoll_allreduce(comm->native, args.send, args.recv, args.count, args.type, args.op);
    case LMCOLL_REDUCE:
        return lmcoll_reduce(comm->native, args.send, args.recv, args.count, args.type, args.op, args.root);
    default:
        return lmcoll_run(comm->native, &args);
    }
}

/* The v-forms convert their arrays on the stack if there are few ranks. */
enum { SHORT_RANKS = 32, SHORT_WINDOW = DROPIN_ALL_WINDOWS / SHORT_RANKS };

struct short_blocks {
    bool is_empty;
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
    flat->is_empty = bits == 0;
    return bits <= SHORT_WINDOW;
}

/* Whether a rank's one block lies in any of the other side's. */
DROPIN_INLINE bool short_lies_among(const void *one, const void *base, const struct short_blocks *blocks, int count)
{
    bool any = false;
    for (int i = 0; i < count; i++)
        any |= short_overlap(one, blocks->own, (const char *)base + blocks->displs[i], blocks->lengths[i]);
    return any && blocks->own > 0;
}

DROPIN_INLINE int short_run_placed(const struct dropin_call *call, const struct dropin_comm *comm)
{
    bool scatters = call->collective == LMCOLL_SCATTERV, to_all = call->collective == LMCOLL_ALLTOALLV;
    bool receives = call->collective != LMCOLL_GATHERV || comm->rank == call->root;
    bool in_place = !scatters && receives && call->send.address == MPI_IN_PLACE;
    bool sends = !in_place && (!scatters || comm->rank == call->root);
    const void *send = call->send.address, *recv = call->recv.address;
    struct short_blocks from, to;
    from.own = to.own = 0;
    if (LMI_UNLIKELY(comm->size > SHORT_RANKS || (unsigned)call->root >= (unsigned)comm->size ||
                     (sends && !short_flatten(&from, &call->send, scatters || to_all, call->large, comm)) ||
                     (receives && !short_flatten(&to, &call->recv, !scatters, call->large, comm))))
        return DROPIN_NOT_SHORT;
    if (sends && receives &&
        LMI_UNLIKELY(from.own != to.own || (to_all     ? send == recv
                                            : scatters ? short_lies_among(recv, send, &from, comm->size)
                                                       : short_lies_among(send, recv, &to, comm->size))))
        return DROPIN_NOT_SHORT;
    /* The general path makes no native call for this. */
    if (call->collective == LMCOLL_ALLGATHERV && LMI_UNLIKELY(to.is_empty))
        return DROPIN_NOT_SHORT;
    lmcoll_args args = short_arguments(call);
    args.count = sends ? from.own : to.own;
    args.send_counts = from.lengths;
    args.send_displs = from.displs;
    args.recv_counts = to.lengths;
    args.recv_displs = to.displs;
    return lmcoll_run(comm->native, &args);
}

DROPIN_INLINE int short_run_reduce_scatter(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_args args = short_arguments(call);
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
    return LMI_LIKELY(bits > 0) ? lmcoll_run(comm->native, &args) : DROPIN_NOT_SHORT;
}

DROPIN_INLINE int short_run_any(const struct dropin_call *call, const struct dropin_comm *comm)
{
    switch (call->collective) {
    case LMCOLL_GATHERV:
    case LMCOLL_SCATTERV:
    case LMCOLL_ALLGATHERV:
    case LMCOLL_ALLTOALLV:
        return short_run_placed(call, comm);
    case LMCOLL_REDUCE_SCATTER:
        return short_run_reduce_scatter(call, comm);
    default:
        return short_run_plain(call, comm);
    }
}

/* Both give an MPI error code or DROPIN_NOT_SHORT. With a constant collective, only its own case is compiled. */
DROPIN_INLINE int dropin_short_run_on(const struct dropin_call *call, const struct dropin_comm *comm)
{
    int result = short_run_any(call, comm);
    if (LMI_LIKELY(result == LMNGR_OK))
        return MPI_SUCCESS;
    return result == DROPIN_NOT_SHORT ? result : dropin_call_failed(call->collective, comm->handle, result);
}

DROPIN_INLINE int dropin_short_run(const struct dropin_call *call)
{
    const struct dropin_comm *comm = dropin_comm_cached(call->comm);
    if (LMI_UNLIKELY(!comm || !(comm->direct & 1U << call->collective)))
        return DROPIN_NOT_SHORT;
    return dropin_short_run_on(call, comm);
}

#endif
