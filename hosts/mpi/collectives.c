/* The blocking collectives. Predefined types in ordinary buffers go straight to the native layer, and all else through
 * dropin_call_run(), which makes the same native call where both apply: ranks need not agree on the way.
 *
 * This file is compiled a second time, with DROPIN_LARGE, for the _c forms. */
#include "hosts/mpi/call.h"

#if !DROPIN_LARGE || MPI_VERSION >= 4

#if DROPIN_LARGE
typedef MPI_Count count_type;
typedef MPI_Aint displ_type;
#define FORM(name) name##_c
#define ENTRY(name) PMPI_##name##_c
#else
typedef int count_type, displ_type;
#define FORM(name) name
#define ENTRY(name) PMPI_##name
#endif

#define INLINE static inline __attribute__((always_inline))

/* The result of `ours`, unless that says to call the host. */
#define OR_HOST(ours, name, ...)                                                                                       \
    __extension__({                                                                                                    \
        int code = (ours);                                                                                             \
        LMI_LIKELY(code != DROPIN_FORWARD) ? code : DROPIN_HOST(FORM(name))(__VA_ARGS__);                              \
    })

INLINE int finish(struct dropin_comm *comm, lmcoll_collective collective, lmngr_status status)
{
    comm->handled[collective]++;
    return LMI_LIKELY(status == LMNGR_OK) ? MPI_SUCCESS : dropin_call_failed(comm->handle, status);
}

INLINE bool is_rank(const struct dropin_comm *comm, int root)
{
    return (unsigned)root < (unsigned)comm->size;
}

INLINE bool is_ordinary(const void *buffer)
{
    return buffer && buffer != MPI_IN_PLACE;
}

/* The length of a block that the native layer can take as it is, or else 0. */
INLINE size_t flat_bytes(const void *buffer, count_type count, MPI_Datatype type)
{
    return is_ordinary(buffer) && (size_t)count <= DROPIN_WINDOW ? (size_t)count * dropin_type_find(type)->flat_size
                                                                 : 0;
}

static __attribute__((noinline)) int move_in_general(lmcoll_collective collective, const void *send,
                                                     count_type send_count, MPI_Datatype send_type, void *recv,
                                                     count_type recv_count, MPI_Datatype recv_type, int root,
                                                     MPI_Comm handle)
{
    struct dropin_call call = {.collective = collective,
                               .root = root,
                               .send = {.address = send, .type = send_type, .count = send_count},
                               .recv = {.address = recv, .type = recv_type, .count = recv_count}};
    return dropin_call_run(&call, handle);
}

INLINE lmngr_status move_flat(lmcoll_team *team, lmcoll_collective collective, const void *send, void *recv,
                              size_t bytes, int root)
{
    if (collective == LMCOLL_ALLGATHER)
        return lmcoll_allgather(team, send, recv, bytes);
    if (collective == LMCOLL_ALLTOALL)
        return lmcoll_alltoall(team, send, recv, bytes);
    lmcoll_args args = {
        .struct_size = sizeof args, .collective = collective, .root = root, .send = send, .recv = recv, .count = bytes};
    return lmcoll_run(team, &args);
}

/* Gather, scatter, allgather and alltoall. */
INLINE int move_blocks(lmcoll_collective collective, const void *send, count_type send_count, MPI_Datatype send_type,
                       void *recv, count_type recv_count, MPI_Datatype recv_type, int root, MPI_Comm handle)
{
    struct dropin_comm *comm = dropin_comm_cached(handle);
    if (LMI_LIKELY(comm && is_rank(comm, root))) {
        bool sends = collective != LMCOLL_SCATTER || comm->rank == root;
        bool receives = collective != LMCOLL_GATHER || comm->rank == root;
        bool in_place = collective != LMCOLL_SCATTER && receives && send == MPI_IN_PLACE;
        size_t bytes = receives ? flat_bytes(recv, recv_count, recv_type) : flat_bytes(send, send_count, send_type);
        if (LMI_LIKELY(bytes > 0 && dropin_fits_window(bytes, comm->size) &&
                       (!sends || in_place || flat_bytes(send, send_count, send_type) == bytes)))
            return finish(comm, collective,
                          move_flat(comm->team, collective, in_place ? LMCOLL_IN_PLACE : send, recv, bytes, root));
    }
    return move_in_general(collective, send, send_count, send_type, recv, recv_count, recv_type, root, handle);
}

INLINE int broadcast(void *buffer, count_type count, MPI_Datatype type, int root, MPI_Comm handle)
{
    struct dropin_comm *comm = dropin_comm_cached(handle);
    size_t bytes = comm ? flat_bytes(buffer, count, type) : 0;
    if (LMI_LIKELY(bytes > 0 && dropin_fits_window(bytes, 1) && is_rank(comm, root)))
        return finish(comm, LMCOLL_BCAST, lmcoll_bcast(comm->team, buffer, bytes, root));
    return move_in_general(LMCOLL_BCAST, buffer, count, type, buffer, count, type, root, handle);
}

/* The v-forms convert their arrays on the stack if there are few ranks. */
enum { FEW_RANKS = 32, FEW_RANKS_WINDOW = DROPIN_ALL_WINDOWS / FEW_RANKS };

struct flat_blocks {
    size_t own, lengths[FEW_RANKS];
    ptrdiff_t displs[FEW_RANKS];
};

/* Describes the buffer in bytes, if the native layer can take it as it is and in one window. */
INLINE bool flatten(struct flat_blocks *flat, struct dropin_buffer buffer, bool has_arrays,
                    const struct dropin_comm *comm)
{
    size_t size = dropin_type_find(buffer.type)->flat_size;
    if (size == 0 || !is_ordinary(buffer.address))
        return false;
    if (!has_arrays) {
        flat->own = (size_t)buffer.count * size;
        return (size_t)buffer.count <= FEW_RANKS_WINDOW && flat->own <= FEW_RANKS_WINDOW;
    }
    const count_type *counts = buffer.counts;
    const displ_type *displs = buffer.displs;
    if (!counts || !displs)
        return false;
    size_t bits = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        flat->lengths[rank] = (size_t)counts[rank] * size;
        flat->displs[rank] = (ptrdiff_t)((size_t)displs[rank] * size);
        bits |= (size_t)counts[rank] | flat->lengths[rank];
    }
    flat->own = (size_t)counts[comm->rank] * size;
    return bits <= FEW_RANKS_WINDOW;
}

INLINE int move_placed(lmcoll_collective collective, struct dropin_buffer send, struct dropin_buffer recv, int root,
                       MPI_Comm handle)
{
    struct dropin_comm *comm = dropin_comm_cached(handle);
    if (LMI_LIKELY(comm && comm->size <= FEW_RANKS && is_rank(comm, root))) {
        bool scatters = collective == LMCOLL_SCATTERV;
        bool receives = collective != LMCOLL_GATHERV || comm->rank == root;
        bool in_place = !scatters && receives && send.address == MPI_IN_PLACE;
        bool sends = !in_place && (!scatters || comm->rank == root);
        struct flat_blocks from, to;
        from.own = to.own = 0;
        if (LMI_LIKELY((!sends || flatten(&from, send, scatters || collective == LMCOLL_ALLTOALLV, comm)) &&
                       (!receives || flatten(&to, recv, !scatters, comm)) &&
                       (!sends || !receives || from.own == to.own))) {
            lmcoll_args args = {.struct_size = sizeof args,
                                .collective = collective,
                                .root = root,
                                .send = in_place ? LMCOLL_IN_PLACE : send.address,
                                .recv = (void *)recv.address,
                                .count = sends ? from.own : to.own,
                                .send_counts = from.lengths,
                                .send_displs = from.displs,
                                .recv_counts = to.lengths,
                                .recv_displs = to.displs};
            return finish(comm, collective, lmcoll_run(comm->team, &args));
        }
    }
    struct dropin_call call = {
        .collective = collective, .large = DROPIN_LARGE, .root = root, .send = send, .recv = recv};
    return dropin_call_run(&call, handle);
}

INLINE struct dropin_buffer one_block(const void *address, count_type count, MPI_Datatype type)
{
    return (struct dropin_buffer){.address = address, .type = type, .count = count};
}

INLINE struct dropin_buffer placed(const void *address, const count_type *counts, const displ_type *displs,
                                   MPI_Datatype type)
{
    return (struct dropin_buffer){.address = address, .type = type, .counts = counts, .displs = displs};
}

static __attribute__((noinline)) int reduce_in_general(lmcoll_collective collective, const void *send, void *recv,
                                                       count_type count, const count_type *counts, MPI_Datatype type,
                                                       MPI_Op op, int root, MPI_Comm handle)
{
    struct dropin_call call = {.collective = collective,
                               .large = DROPIN_LARGE,
                               .root = root,
                               .op = op,
                               .send = {.address = send, .type = type, .count = count, .counts = counts},
                               .recv = {.address = recv, .type = type, .count = count, .counts = counts}};
    return dropin_call_run(&call, handle);
}

INLINE lmngr_status reduce_flat(lmcoll_team *team, lmcoll_collective collective, const void *send, void *recv,
                                size_t count, lmcoll_type type, lmcoll_op op, int root)
{
    if (collective == LMCOLL_ALLREDUCE)
        return lmcoll_allreduce(team, send, recv, count, type, op);
    if (collective == LMCOLL_REDUCE)
        return lmcoll_reduce(team, send, recv, count, type, op, root);
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = collective,
                        .send = send,
                        .recv = recv,
                        .count = count,
                        .type = type,
                        .op = op};
    return lmcoll_run(team, &args);
}

INLINE bool is_native(const struct dropin_type *type, const struct dropin_op *op)
{
    return (type->ops & op->bit) && type->flat_size;
}

/* `send` may be MPI_IN_PLACE. */
INLINE bool are_ordinary(const void *send, const void *recv)
{
    return send && send != recv && is_ordinary(recv);
}

/* All the reductions that take one count. */
INLINE int reduce(lmcoll_collective collective, const void *send, void *recv, count_type count, MPI_Datatype datatype,
                  MPI_Op operation, int root, MPI_Comm handle)
{
    struct dropin_comm *comm = dropin_comm_cached(handle);
    if (LMI_LIKELY(comm && count > 0 && is_rank(comm, root))) {
        const struct dropin_type *type = dropin_type_find(datatype);
        const struct dropin_op *op = dropin_op_find(operation);
        bool receives = collective != LMCOLL_REDUCE || comm->rank == root;
        if (LMI_LIKELY(is_native(type, op) && (receives ? are_ordinary(send, recv) : is_ordinary(send))))
            return finish(comm, collective,
                          reduce_flat(comm->team, collective, send == MPI_IN_PLACE ? LMCOLL_IN_PLACE : send, recv,
                                      (size_t)count, (lmcoll_type)type->native, op->native, root));
    }
    return reduce_in_general(collective, send, recv, count, NULL, datatype, operation, root, handle);
}

INLINE bool widen_counts(size_t *wide, const count_type *counts, int size)
{
    count_type bits = 0;
    for (int rank = 0; rank < size; rank++) {
        wide[rank] = (size_t)counts[rank];
        bits |= counts[rank];
    }
    return bits >= 0;
}

INLINE int reduce_scatter(const void *send, void *recv, const count_type *counts, MPI_Datatype datatype,
                          MPI_Op operation, MPI_Comm handle)
{
    struct dropin_comm *comm = dropin_comm_cached(handle);
    const struct dropin_type *type = dropin_type_find(datatype);
    const struct dropin_op *op = dropin_op_find(operation);
    size_t wide[FEW_RANKS];
    if (LMI_UNLIKELY(!comm || comm->size > FEW_RANKS || !is_native(type, op) || !are_ordinary(send, recv) || !counts ||
                     !widen_counts(wide, counts, comm->size)))
        return reduce_in_general(LMCOLL_REDUCE_SCATTER, send, recv, 0, counts, datatype, operation, 0, handle);
    lmcoll_args args = {.struct_size = sizeof args,
                        .collective = LMCOLL_REDUCE_SCATTER,
                        .send = send == MPI_IN_PLACE ? LMCOLL_IN_PLACE : send,
                        .recv = recv,
                        .type = (lmcoll_type)type->native,
                        .op = op->native,
                        .recv_counts = wide};
    return finish(comm, LMCOLL_REDUCE_SCATTER, lmcoll_run(comm->team, &args));
}

#if !DROPIN_LARGE
INLINE int barrier(MPI_Comm handle)
{
    static const struct dropin_call call = {.collective = LMCOLL_BARRIER};
    struct dropin_comm *comm = dropin_comm_cached(handle);
    return LMI_LIKELY(comm) ? finish(comm, LMCOLL_BARRIER, lmcoll_barrier(comm->team)) : dropin_call_run(&call, handle);
}

LMI_SHARED int PMPI_Barrier(MPI_Comm comm)
{
    return OR_HOST(barrier(comm), Barrier, comm);
}
DROPIN_EXPORT(Barrier);
#endif

LMI_SHARED int ENTRY(Bcast)(void *buffer, count_type count, MPI_Datatype datatype, int root, MPI_Comm comm)
{
    return OR_HOST(broadcast(buffer, count, datatype, root, comm), Bcast, buffer, count, datatype, root, comm);
}
DROPIN_EXPORT(FORM(Bcast));

#define ROOTED_MOVE(name, collective)                                                                                  \
    LMI_SHARED int ENTRY(name)(const void *sendbuf, count_type sendcount, MPI_Datatype sendtype, void *recvbuf,        \
                               count_type recvcount, MPI_Datatype recvtype, int root, MPI_Comm comm)                   \
    {                                                                                                                  \
        return OR_HOST(                                                                                                \
            move_blocks(collective, sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm), name,     \
            sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, root, comm);                                   \
    }                                                                                                                  \
    DROPIN_EXPORT(FORM(name))

ROOTED_MOVE(Gather, LMCOLL_GATHER);
ROOTED_MOVE(Scatter, LMCOLL_SCATTER);

#define ROOTLESS_MOVE(name, collective)                                                                                \
    LMI_SHARED int ENTRY(name)(const void *sendbuf, count_type sendcount, MPI_Datatype sendtype, void *recvbuf,        \
                               count_type recvcount, MPI_Datatype recvtype, MPI_Comm comm)                             \
    {                                                                                                                  \
        return OR_HOST(move_blocks(collective, sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, 0, comm),   \
                       name, sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);                        \
    }                                                                                                                  \
    DROPIN_EXPORT(FORM(name))

ROOTLESS_MOVE(Allgather, LMCOLL_ALLGATHER);
ROOTLESS_MOVE(Alltoall, LMCOLL_ALLTOALL);

LMI_SHARED int ENTRY(Gatherv)(const void *sendbuf, count_type sendcount, MPI_Datatype sendtype, void *recvbuf,
                              const count_type recvcounts[], const displ_type displs[], MPI_Datatype recvtype, int root,
                              MPI_Comm comm)
{
    return OR_HOST(move_placed(LMCOLL_GATHERV, one_block(sendbuf, sendcount, sendtype),
                               placed(recvbuf, recvcounts, displs, recvtype), root, comm),
                   Gatherv, sendbuf, sendcount, sendtype, recvbuf, recvcounts, displs, recvtype, root, comm);
}
DROPIN_EXPORT(FORM(Gatherv));

LMI_SHARED int ENTRY(Scatterv)(const void *sendbuf, const count_type sendcounts[], const displ_type displs[],
                               MPI_Datatype sendtype, void *recvbuf, count_type recvcount, MPI_Datatype recvtype,
                               int root, MPI_Comm comm)
{
    return OR_HOST(move_placed(LMCOLL_SCATTERV, placed(sendbuf, sendcounts, displs, sendtype),
                               one_block(recvbuf, recvcount, recvtype), root, comm),
                   Scatterv, sendbuf, sendcounts, displs, sendtype, recvbuf, recvcount, recvtype, root, comm);
}
DROPIN_EXPORT(FORM(Scatterv));

LMI_SHARED int ENTRY(Allgatherv)(const void *sendbuf, count_type sendcount, MPI_Datatype sendtype, void *recvbuf,
                                 const count_type recvcounts[], const displ_type displs[], MPI_Datatype recvtype,
                                 MPI_Comm comm)
{
    return OR_HOST(move_placed(LMCOLL_ALLGATHERV, one_block(sendbuf, sendcount, sendtype),
                               placed(recvbuf, recvcounts, displs, recvtype), 0, comm),
                   Allgatherv, sendbuf, sendcount, sendtype, recvbuf, recvcounts, displs, recvtype, comm);
}
DROPIN_EXPORT(FORM(Allgatherv));

LMI_SHARED int ENTRY(Alltoallv)(const void *sendbuf, const count_type sendcounts[], const displ_type sdispls[],
                                MPI_Datatype sendtype, void *recvbuf, const count_type recvcounts[],
                                const displ_type rdispls[], MPI_Datatype recvtype, MPI_Comm comm)
{
    return OR_HOST(move_placed(LMCOLL_ALLTOALLV, placed(sendbuf, sendcounts, sdispls, sendtype),
                               placed(recvbuf, recvcounts, rdispls, recvtype), 0, comm),
                   Alltoallv, sendbuf, sendcounts, sdispls, sendtype, recvbuf, recvcounts, rdispls, recvtype, comm);
}
DROPIN_EXPORT(FORM(Alltoallv));

LMI_SHARED int ENTRY(Reduce)(const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype datatype, MPI_Op op,
                             int root, MPI_Comm comm)
{
    return OR_HOST(reduce(LMCOLL_REDUCE, sendbuf, recvbuf, count, datatype, op, root, comm), Reduce, sendbuf, recvbuf,
                   count, datatype, op, root, comm);
}
DROPIN_EXPORT(FORM(Reduce));

#define ROOTLESS_REDUCTION(name, collective, count)                                                                    \
    LMI_SHARED int ENTRY(name)(const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype datatype, MPI_Op op, \
                               MPI_Comm comm)                                                                          \
    {                                                                                                                  \
        return OR_HOST(reduce(collective, sendbuf, recvbuf, count, datatype, op, 0, comm), name, sendbuf, recvbuf,     \
                       count, datatype, op, comm);                                                                     \
    }                                                                                                                  \
    DROPIN_EXPORT(FORM(name))

ROOTLESS_REDUCTION(Allreduce, LMCOLL_ALLREDUCE, count);
ROOTLESS_REDUCTION(Reduce_scatter_block, LMCOLL_REDUCE_SCATTER_BLOCK, recvcount);
ROOTLESS_REDUCTION(Scan, LMCOLL_SCAN, count);
ROOTLESS_REDUCTION(Exscan, LMCOLL_EXSCAN, count);

LMI_SHARED int ENTRY(Reduce_scatter)(const void *sendbuf, void *recvbuf, const count_type recvcounts[],
                                     MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    return OR_HOST(reduce_scatter(sendbuf, recvbuf, recvcounts, datatype, op, comm), Reduce_scatter, sendbuf, recvbuf,
                   recvcounts, datatype, op, comm);
}
DROPIN_EXPORT(FORM(Reduce_scatter));

#endif
