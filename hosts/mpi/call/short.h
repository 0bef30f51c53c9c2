/* The short paths: predefined types in ordinary buffers go straight to the native layer.
 * The general path makes the same native call where both apply, so ranks need not agree on the way. */
#ifndef HOSTS_MPI_CALL_SHORT_H
#define HOSTS_MPI_CALL_SHORT_H

#include "hosts/mpi/comm/comm.h"
#include "hosts/mpi/datatype/predefined.h"
#include "hosts/mpi/work/shapes.h"

/* Instrumenting a copy for each entry point would take minutes. */
#ifdef __SANITIZE_ADDRESS__
#define DROPIN_INLINE static inline
#else
#define DROPIN_INLINE static inline __attribute__((always_inline))
#endif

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

/* Describes a call that has no arrays, if the native layer can take it as it is. */
DROPIN_INLINE bool dropin_short_describe(lmcoll_args *args, const struct dropin_call *call,
                                         const struct dropin_comm *comm)
{
    *args = dropin_native_args(call);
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

/* The commonest of the calls in which the general path finds nothing to do. */
DROPIN_INLINE bool short_is_void(const struct dropin_call *call)
{
    if (call->send.count != 0 || call->recv.count != 0 || dropin_settings.checking)
        return false;
    if (call->collective == LMCOLL_ALLREDUCE)
        return dropin_type_find(call->send.type)->ops & dropin_op_find(call->op)->bit;
    return call->collective == LMCOLL_ALLGATHER || call->collective == LMCOLL_ALLTOALL;
}

DROPIN_INLINE int short_run_plain(const struct dropin_call *call, const struct dropin_comm *comm)
{
    lmcoll_args args;
    if (LMI_UNLIKELY(!dropin_short_describe(&args, call, comm)))
        return short_is_void(call) ? MPI_SUCCESS : DROPIN_NOT_SHORT;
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

/* Calls with arrays have them converted here, if there are few ranks or neighbours. */
enum { SHORT_RANKS = 32, SHORT_WINDOW = DROPIN_ALL_WINDOWS / SHORT_RANKS };

struct short_blocks {
    size_t bits; /* of all the counts and lengths */
    size_t lengths[SHORT_RANKS];
    ptrdiff_t displs[SHORT_RANKS];
};

struct dropin_short_arrays {
    lmcoll_neighbors neighbors;
    struct short_blocks from, to;
};

/* Describes so many blocks in bytes, if the native layer can take them as they are and in one window. Block i is the
 * program's block i ^ swap. */
DROPIN_INLINE bool short_flatten(struct short_blocks *flat, const struct dropin_call *call,
                                 const struct dropin_buffer *buffer, enum dropin_shape shape, int blocks, int swap)
{
    size_t size = shape == DROPIN_TYPED ? 1 : dropin_type_find(buffer->type)->flat_size, unit = size, bits = 0;
    if (size == 0 || blocks > SHORT_RANKS || !short_is_ordinary(buffer->address) ||
        (shape >= DROPIN_PLACED && (!buffer->counts || !buffer->displs)) || (shape == DROPIN_TYPED && !buffer->types))
        return false;
    for (int i = 0; i < blocks; i++) {
        size_t count = (size_t)buffer->count, displ = shape == DROPIN_EQUAL ? (size_t)(i ^ swap) * count : 0;
        if (shape >= DROPIN_PLACED) {
            count = (size_t)dropin_count_at(buffer->counts, call->large, i ^ swap);
            displ = (size_t)dropin_displ_at(buffer->displs, dropin_has_wide_displs(call), i ^ swap);
        }
        if (shape == DROPIN_TYPED && count != 0 && (size = dropin_type_find(buffer->types[i ^ swap])->flat_size) == 0)
            return false;
        flat->lengths[i] = count * size;
        flat->displs[i] = (ptrdiff_t)(displ * unit);
        bits |= count | count * size;
    }
    return (flat->bits = bits) <= SHORT_WINDOW;
}

/* Whether a rank's one block lies in any of the other side's. */
DROPIN_INLINE bool short_lies_among(const void *one, size_t len, const void *base, const struct short_blocks *blocks,
                                    int count)
{
    bool any = false;
    for (int i = 0; i < count; i++)
        any |= short_overlap(one, len, (const char *)base + blocks->displs[i], blocks->lengths[i]);
    return any && len > 0;
}

/* Gatherv, scatterv and allgatherv, in which one side has a single block. */
DROPIN_INLINE bool short_describe_lopsided(lmcoll_args *args, struct dropin_short_arrays *arrays,
                                           const struct dropin_call *call, const struct dropin_comm *comm)
{
    bool scatters = call->collective == LMCOLL_SCATTERV, to_all = call->collective == LMCOLL_ALLGATHERV;
    const struct dropin_buffer *one = scatters ? &call->recv : &call->send,
                               *many = scatters ? &call->send : &call->recv;
    struct short_blocks *single = scatters ? &arrays->to : &arrays->from, *all = scatters ? &arrays->from : &arrays->to;
    bool has_all = to_all || comm->rank == call->root, in_place = has_all && !scatters && one->address == MPI_IN_PLACE;
    if (comm->size > SHORT_RANKS || (!in_place && !short_flatten(single, call, one, DROPIN_ONE, 1, 0)) ||
        (has_all && !short_flatten(all, call, many, DROPIN_PLACED, comm->size, 0)))
        return false;
    args->count = in_place ? all->lengths[comm->rank] : single->lengths[0];
    /* The general path makes no native call for an empty allgatherv. */
    if (to_all && all->bits == 0)
        return false;
    return !has_all || in_place ||
           (args->count == all->lengths[comm->rank] &&
            !short_lies_among(one->address, args->count, many->address, all, comm->size));
}

/* Alltoallv and alltoallw. */
DROPIN_INLINE bool short_describe_pairs(struct dropin_short_arrays *arrays, const struct dropin_call *call,
                                        const struct dropin_comm *comm)
{
    enum dropin_shape shape = dropin_forms[call->collective].send;
    if (!short_flatten(&arrays->to, call, &call->recv, shape, comm->size, 0))
        return false;
    return call->send.address == MPI_IN_PLACE ||
           (call->send.address != call->recv.address &&
            short_flatten(&arrays->from, call, &call->send, shape, comm->size, 0) &&
            arrays->from.lengths[comm->rank] == arrays->to.lengths[comm->rank]);
}

DROPIN_INLINE bool short_describe_neighbors(lmcoll_args *args, struct dropin_short_arrays *arrays,
                                            const struct dropin_call *call, const struct dropin_topology *topology)
{
    const struct dropin_form *form = &dropin_forms[call->collective];
    if (!topology || call->send.address == call->recv.address)
        return false;
    arrays->neighbors = dropin_topology_neighbors(topology, topology->ranks);
    args->neighbors = &arrays->neighbors;
    return short_flatten(&arrays->from, call, &call->send, form->send, topology->destinations, topology->swap) &&
           short_flatten(&arrays->to, call, &call->recv, form->recv, topology->sources, 0);
}

DROPIN_INLINE bool short_describe_reduce_scatter(lmcoll_args *args, size_t *counts, const struct dropin_call *call,
                                                 const struct dropin_comm *comm)
{
    if (comm->size > SHORT_RANKS || !call->send.counts || !short_describe_reduction(args, call, comm))
        return false;
    MPI_Count bits = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        MPI_Count count = dropin_count_at(call->send.counts, call->large, rank);
        counts[rank] = (size_t)count;
        bits |= count;
    }
    return bits > 0;
}

DROPIN_INLINE bool dropin_short_needs_arrays(int collective)
{
    return collective == LMCOLL_GATHERV || collective == LMCOLL_SCATTERV || collective == LMCOLL_ALLGATHERV ||
           collective == LMCOLL_ALLTOALLV || collective == LMCOLL_REDUCE_SCATTER || collective > LMCOLL_EXSCAN;
}

/* The same as dropin_short_describe(), for those. */
DROPIN_INLINE bool dropin_short_describe_arrays(lmcoll_args *args, struct dropin_short_arrays *arrays,
                                                const struct dropin_call *call, const struct dropin_comm *comm)
{
    /* Tells the compiler that this rank's entries are among those that get filled. */
    if (comm->size < 1)
        return false;
    *args = dropin_native_args(call);
    args->send_counts = arrays->from.lengths;
    args->send_displs = arrays->from.displs;
    args->recv_counts = arrays->to.lengths;
    args->recv_displs = arrays->to.displs;
    if (dropin_is_neighborhood(call->collective))
        return short_describe_neighbors(args, arrays, call, comm->topology);
    if (call->collective == LMCOLL_REDUCE_SCATTER)
        return short_describe_reduce_scatter(args, arrays->to.lengths, call, comm);
    if (args->collective == LMCOLL_ALLTOALLV)
        return short_describe_pairs(arrays, call, comm);
    return (unsigned)call->root < (unsigned)comm->size && short_describe_lopsided(args, arrays, call, comm);
}

DROPIN_INLINE int short_run_any(const struct dropin_call *call, const struct dropin_comm *comm)
{
    if (!dropin_short_needs_arrays(call->collective))
        return short_run_plain(call, comm);
    lmcoll_args args;
    struct dropin_short_arrays arrays;
    return LMI_LIKELY(dropin_short_describe_arrays(&args, &arrays, call, comm)) ? lmcoll_run(comm->native, &args)
                                                                                : DROPIN_NOT_SHORT;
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
