/* The 16 collectives, blocking and not, on data whose right results each rank can work out alone. */
#include "tools/check/check.h"

enum {
    BARRIER,
    BCAST,
    REDUCE,
    ALLREDUCE,
    SCAN,
    EXSCAN,
    GATHER, /* from here on, a buffer has a block for each rank */
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    REDUCE_SCATTER,
    REDUCE_SCATTER_BLOCK
};

#define RANK_FACTOR 0x9e3779b1U
#define INDEX_FACTOR 0x85ebca6bU
#define UNTOUCHED 0xdeadbeefU

const char *function_name(const struct call *call)
{
    static const char *const names[COLLECTIVES] = {
        "ibarrier",  "ibcast",     "ireduce",         "iallreduce",
        "iscan",     "iexscan",    "igather",         "igatherv",
        "iscatter",  "iscatterv",  "iallgather",      "iallgatherv",
        "ialltoall", "ialltoallv", "ireduce_scatter", "ireduce_scatter_block"};
    return names[call->collective] + !call->is_posted;
}

bool has_data(int collective)
{
    return collective != BARRIER;
}

bool rules_take_sizes(int collective)
{
    return collective > BCAST && (collective < GATHER || collective > SCATTERV) && collective != ALLTOALLV;
}

size_t blocks_of(int collective)
{
    return collective >= GATHER ? (size_t)ranks : 1;
}

/* Element `index` of a rank's input. */
static uint32_t value(int owner, size_t index)
{
    return (uint32_t)(owner + 1) * RANK_FACTOR + (uint32_t)index * INDEX_FACTOR;
}

/* The same summed over the first `count` ranks. */
static uint32_t sum(int count, size_t index)
{
    return (uint32_t)((int64_t)count * (count + 1) / 2) * RANK_FACTOR +
           (uint32_t)count * (uint32_t)index * INDEX_FACTOR;
}

/* Where displacements are given, they put the blocks in reverse. */
static int place_of(const struct call *call, int block)
{
    int it = call->collective;
    return it == GATHERV || it == SCATTERV || it == ALLGATHERV || it == ALLTOALLV ? ranks - 1 - block : block;
}

void prepare_call(struct call *call)
{
    size_t len = blocks_of(call->collective) * (size_t)call->count;
    for (size_t i = 0; i < len; i++) {
        call->in[i] = value(rank, i);
        call->out[i] = call->collective == BCAST && rank == call->root ? call->in[i] : UNTOUCHED;
    }
    for (int block = 0; call->collective >= GATHER && block < ranks; block++) {
        call->counts[block] = call->count;
        call->displs[block] = place_of(call, block) * call->count;
    }
}

#define CALL(Name, name, ...) (call->is_posted ? side->I##name(__VA_ARGS__, request) : side->Name(__VA_ARGS__))

static int start_call(const struct side *side, const struct call *call, MPI_Request *request)
{
    const int count = call->count, root = call->root, *counts = call->counts, *displs = call->displs;
    uint32_t *in = call->in, *out = call->out;
    MPI_Datatype type = MPI_UINT32_T;
    MPI_Comm comm = MPI_COMM_WORLD;
    switch (call->collective) {
    case BARRIER:
        return CALL(Barrier, barrier, comm);
    case BCAST:
        return CALL(Bcast, bcast, out, count, type, root, comm);
    case REDUCE:
        return CALL(Reduce, reduce, in, out, count, type, MPI_SUM, root, comm);
    case ALLREDUCE:
        return CALL(Allreduce, allreduce, in, out, count, type, MPI_SUM, comm);
    case SCAN:
        return CALL(Scan, scan, in, out, count, type, MPI_SUM, comm);
    case EXSCAN:
        return CALL(Exscan, exscan, in, out, count, type, MPI_SUM, comm);
    case GATHER:
        return CALL(Gather, gather, in, count, type, out, count, type, root, comm);
    case GATHERV:
        return CALL(Gatherv, gatherv, in, count, type, out, counts, displs, type, root, comm);
    case SCATTER:
        return CALL(Scatter, scatter, in, count, type, out, count, type, root, comm);
    case SCATTERV:
        return CALL(Scatterv, scatterv, in, counts, displs, type, out, count, type, root, comm);
    case ALLGATHER:
        return CALL(Allgather, allgather, in, count, type, out, count, type, comm);
    case ALLGATHERV:
        return CALL(Allgatherv, allgatherv, in, count, type, out, counts, displs, type, comm);
    case ALLTOALL:
        return CALL(Alltoall, alltoall, in, count, type, out, count, type, comm);
    case ALLTOALLV:
        return CALL(Alltoallv, alltoallv, in, counts, displs, type, out, counts, displs, type, comm);
    case REDUCE_SCATTER:
        return CALL(Reduce_scatter, reduce_scatter, in, out, counts, type, MPI_SUM, comm);
    default:
        return CALL(Reduce_scatter_block, reduce_scatter_block, in, out, count, type, MPI_SUM, comm);
    }
}

int run_call(const struct side *side, const struct call *call)
{
    MPI_Request request;
    int error = start_call(side, call, &request);
    return error == MPI_SUCCESS && call->is_posted ? side->Wait(&request, MPI_STATUS_IGNORE) : error;
}

static uint32_t expected(const struct call *call, int block, size_t i)
{
    size_t own_part = (size_t)place_of(call, rank) * (size_t)call->count + i;
    switch (call->collective) {
    case BCAST:
        return value(call->root, i);
    case REDUCE:
    case ALLREDUCE:
        return sum(ranks, i);
    case SCAN:
    case EXSCAN:
        return sum(rank + (call->collective == SCAN), i);
    case SCATTER:
    case SCATTERV:
        return block ? UNTOUCHED : value(call->root, own_part);
    case ALLTOALL:
    case ALLTOALLV:
        return value(place_of(call, block), own_part);
    case REDUCE_SCATTER:
    case REDUCE_SCATTER_BLOCK:
        return block ? UNTOUCHED : sum(ranks, own_part);
    default:
        return value(place_of(call, block), i);
    }
}

bool is_right(const struct call *call)
{
    int it = call->collective;
    size_t count = (size_t)call->count;
    if (it == BARRIER || (it == EXSCAN && rank == 0) ||
        ((it == REDUCE || it == GATHER || it == GATHERV) && rank != call->root))
        return true;
    for (size_t block = 0; block < blocks_of(it); block++)
        for (size_t i = 0; i < count; i++)
            if (call->out[block * count + i] != expected(call, (int)block, i))
                return false;
    return true;
}
