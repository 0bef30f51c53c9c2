/* How each collective is called, which bytes it reads and writes, and what it must give. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum who { NOBODY, EVERYONE, ROOT, NOT_ROOT, NOT_FIRST };
enum blocks { ONE, EACH, NEIGHBORS };
enum terms { MOVES, ALL_RANKS, UP_TO_MINE, BELOW_MINE }; /* whose inputs a result sums */

static const struct shape {
    const char *name;
    enum who senders;
    enum blocks sent;
    enum who receivers;
    enum blocks received;
    enum terms terms;
} shapes[COLLECTIVE_COUNT] = {
    [BARRIER] = {"barrier", NOBODY, ONE, NOBODY, ONE, MOVES},
    [BCAST] = {"bcast", ROOT, ONE, NOT_ROOT, ONE, MOVES},
    [REDUCE] = {"reduce", EVERYONE, ONE, ROOT, ONE, ALL_RANKS},
    [ALLREDUCE] = {"allreduce", EVERYONE, ONE, EVERYONE, ONE, ALL_RANKS},
    [GATHER] = {"gather", EVERYONE, ONE, ROOT, EACH, MOVES},
    [GATHERV] = {"gatherv", EVERYONE, ONE, ROOT, EACH, MOVES},
    [SCATTER] = {"scatter", ROOT, EACH, EVERYONE, ONE, MOVES},
    [SCATTERV] = {"scatterv", ROOT, EACH, EVERYONE, ONE, MOVES},
    [ALLGATHER] = {"allgather", EVERYONE, ONE, EVERYONE, EACH, MOVES},
    [ALLGATHERV] = {"allgatherv", EVERYONE, ONE, EVERYONE, EACH, MOVES},
    [ALLTOALL] = {"alltoall", EVERYONE, EACH, EVERYONE, EACH, MOVES},
    [ALLTOALLV] = {"alltoallv", EVERYONE, EACH, EVERYONE, EACH, MOVES},
    [REDUCE_SCATTER] = {"reduce_scatter", EVERYONE, EACH, EVERYONE, ONE, ALL_RANKS},
    [REDUCE_SCATTER_BLOCK] = {"reduce_scatter_block", EVERYONE, EACH, EVERYONE, ONE, ALL_RANKS},
    [SCAN] = {"scan", EVERYONE, ONE, EVERYONE, ONE, UP_TO_MINE},
    [EXSCAN] = {"exscan", EVERYONE, ONE, NOT_FIRST, ONE, BELOW_MINE},
    [ALLTOALLW] = {"alltoallw", EVERYONE, EACH, EVERYONE, EACH, MOVES},
    [NEIGHBOR_ALLGATHER] = {"neighbor_allgather", EVERYONE, ONE, EVERYONE, NEIGHBORS, MOVES},
    [NEIGHBOR_ALLGATHERV] = {"neighbor_allgatherv", EVERYONE, ONE, EVERYONE, NEIGHBORS, MOVES},
    [NEIGHBOR_ALLTOALL] = {"neighbor_alltoall", EVERYONE, NEIGHBORS, EVERYONE, NEIGHBORS, MOVES},
    [NEIGHBOR_ALLTOALLV] = {"neighbor_alltoallv", EVERYONE, NEIGHBORS, EVERYONE, NEIGHBORS, MOVES},
    [NEIGHBOR_ALLTOALLW] = {"neighbor_alltoallw", EVERYONE, NEIGHBORS, EVERYONE, NEIGHBORS, MOVES},
};

/* As the OSU Micro-Benchmarks name them. */
const char *collective_name(enum collective collective, enum form form)
{
    static char name[64];
    snprintf(name, sizeof name, "%s%s%s", form == NONBLOCKING ? "i" : "", shapes[collective].name,
             form == PERSISTENT ? "_persistent" : "");
    return name;
}

size_t collective_unit(enum collective collective)
{
    return shapes[collective].terms == MOVES ? 1 : sizeof(float);
}

static size_t count_blocks(enum blocks blocks)
{
    return (size_t)(blocks == EACH ? ranks : blocks == NEIGHBORS ? neighbor_count : 1);
}

size_t collective_blocks(enum collective collective)
{
    return lmi_max(count_blocks(shapes[collective].sent), count_blocks(shapes[collective].received));
}

static size_t elements(const struct cell *cell, enum who who, enum blocks blocks, int root)
{
    bool takes_part = who == EVERYONE || who == (rank == root ? ROOT : NOT_ROOT) || (who == NOT_FIRST && rank > 0);
    return takes_part ? (size_t)cell->count * count_blocks(blocks) : 0;
}

/* Small whole numbers, whose sums are exact in any order. */
static int input(int of_rank, size_t i, int root)
{
    return (int)((i + i / 251 + 37 * (size_t)of_rank + 11 * (size_t)root) % 251) + 1;
}

static void fill(const struct cell *cell, const struct side *side, int root)
{
    const struct shape *shape = &shapes[cell->collective];
    size_t count = elements(cell, EVERYONE, shape->sent, root);
    for (size_t i = 0; i < count; i++) {
        if (shape->terms == MOVES)
            side->in[i] = (unsigned char)input(rank, i, root);
        else
            ((float *)side->in)[i] = (float)input(rank, i, root);
    }
    memset(side->out, 0, elements(cell, EVERYONE, shape->received, root) * collective_unit(cell->collective));
}

#define CALL(name, iname, ...)                                                                                         \
    (cell->form == BLOCKING      ? side->name(__VA_ARGS__)                                                             \
     : cell->form == NONBLOCKING ? side->iname(__VA_ARGS__, request)                                                   \
                                 : side->name##_init(__VA_ARGS__, MPI_INFO_NULL, request))

/* Makes the one MPI call that names the collective. */
static int issue(const struct cell *cell, const struct side *side, int root, MPI_Request *request)
{
    void *in = side->in, *out = side->out;
    const int n = cell->count, *counts = cell->counts, *displs = cell->displs;
    const MPI_Aint *wide = cell->wide_displs;
    const MPI_Datatype *types = cell->types;
    MPI_Datatype bytes = MPI_BYTE;
    MPI_Comm world = side->world, grid = side->grid;
    /* clang-format off */
    switch (cell->collective) {
    case BARRIER: return CALL(Barrier, Ibarrier, world);
    case BCAST: return CALL(Bcast, Ibcast, rank == root ? in : out, n, bytes, root, world);
    case REDUCE: return CALL(Reduce, Ireduce, in, out, n, MPI_FLOAT, MPI_SUM, root, world);
    case ALLREDUCE: return CALL(Allreduce, Iallreduce, in, out, n, MPI_FLOAT, MPI_SUM, world);
    case GATHER: return CALL(Gather, Igather, in, n, bytes, out, n, bytes, root, world);
    case GATHERV: return CALL(Gatherv, Igatherv, in, n, bytes, out, counts, displs, bytes, root, world);
    case SCATTER: return CALL(Scatter, Iscatter, in, n, bytes, out, n, bytes, root, world);
    case SCATTERV: return CALL(Scatterv, Iscatterv, in, counts, displs, bytes, out, n, bytes, root, world);
    case ALLGATHER: return CALL(Allgather, Iallgather, in, n, bytes, out, n, bytes, world);
    case ALLGATHERV: return CALL(Allgatherv, Iallgatherv, in, n, bytes, out, counts, displs, bytes, world);
    case ALLTOALL: return CALL(Alltoall, Ialltoall, in, n, bytes, out, n, bytes, world);
    case ALLTOALLV: return CALL(Alltoallv, Ialltoallv, in, counts, displs, bytes, out, counts, displs, bytes, world);
    case REDUCE_SCATTER: return CALL(Reduce_scatter, Ireduce_scatter, in, out, counts, MPI_FLOAT, MPI_SUM, world);
    case REDUCE_SCATTER_BLOCK:
        return CALL(Reduce_scatter_block, Ireduce_scatter_block, in, out, n, MPI_FLOAT, MPI_SUM, world);
    case SCAN: return CALL(Scan, Iscan, in, out, n, MPI_FLOAT, MPI_SUM, world);
    case EXSCAN: return CALL(Exscan, Iexscan, in, out, n, MPI_FLOAT, MPI_SUM, world);
    case ALLTOALLW: return CALL(Alltoallw, Ialltoallw, in, counts, displs, types, out, counts, displs, types, world);
    case NEIGHBOR_ALLGATHER: return CALL(Neighbor_allgather, Ineighbor_allgather, in, n, bytes, out, n, bytes, grid);
    case NEIGHBOR_ALLGATHERV:
        return CALL(Neighbor_allgatherv, Ineighbor_allgatherv, in, n, bytes, out, counts, displs, bytes, grid);
    case NEIGHBOR_ALLTOALL: return CALL(Neighbor_alltoall, Ineighbor_alltoall, in, n, bytes, out, n, bytes, grid);
    case NEIGHBOR_ALLTOALLV:
        return CALL(Neighbor_alltoallv, Ineighbor_alltoallv, in, counts, displs, bytes, out, counts, displs, bytes, grid);
    default:
        return CALL(Neighbor_alltoallw, Ineighbor_alltoallw, in, counts, wide, types, out, counts, wide, types, grid);
    }
    /* clang-format on */
}

/* A persistent request keeps its root, so there is one for each. */
static int count_persistent(const struct cell *cell)
{
    const struct shape *shape = &shapes[cell->collective];
    return cell->form != PERSISTENT ? 0 : shape->senders == ROOT || shape->receivers == ROOT ? ranks : 1;
}

static MPI_Request *persistent_request(const struct cell *cell, const struct side *side, int root)
{
    return &cell->persistent[2 * (root < count_persistent(cell) ? root : 0) + (side == &host)];
}

static void *allocate(size_t count, size_t size)
{
    void *array = calloc(count, size);
    if (on_any_rank(!array) || !array)
        quit(EXIT_FAILURE, "out of memory");
    return array;
}

struct cell cell_create(enum collective collective, enum form form, size_t bytes)
{
    size_t blocks = collective_blocks(collective);
    struct cell cell = {.collective = collective,
                        .form = form,
                        .count = (int)(bytes / collective_unit(collective)),
                        .counts = allocate(blocks, sizeof(int)),
                        .displs = allocate(blocks, sizeof(int)),
                        .wide_displs = allocate(blocks, sizeof(MPI_Aint)),
                        .types = allocate(blocks, sizeof(MPI_Datatype)),
                        .persistent = allocate(2 * (size_t)ranks, sizeof(MPI_Request))};
    for (int block = 0; block < (int)blocks; block++) {
        cell.counts[block] = cell.count;
        cell.wide_displs[block] = cell.displs[block] = block * cell.count;
        cell.types[block] = MPI_BYTE;
    }
    fill(&cell, &ours, 0);
    fill(&cell, &host, 0);
    /* Under MPICH, the host keeps a new communicator's non-blocking calls until a blocking one has been made. */
    if (form == NONBLOCKING && shapes[collective].received == NEIGHBORS)
        ours.Neighbor_allgather(ours.in, 1, MPI_BYTE, ours.out, 1, MPI_BYTE, ours.grid);
    for (int root = 0; root < count_persistent(&cell); root++) {
        issue(&cell, &ours, root, persistent_request(&cell, &ours, root));
        issue(&cell, &host, root, persistent_request(&cell, &host, root));
    }
    return cell;
}

void cell_destroy(struct cell *cell)
{
    for (int root = 0; root < count_persistent(cell); root++) {
        ours.Request_free(persistent_request(cell, &ours, root));
        host.Request_free(persistent_request(cell, &host, root));
    }
    free(cell->counts);
    free(cell->displs);
    free(cell->wide_displs);
    free(cell->types);
    free(cell->persistent);
}

MPI_Request cell_start(const struct cell *cell, const struct side *side, int root)
{
    MPI_Request request = MPI_REQUEST_NULL;
    if (cell->form == NONBLOCKING) {
        issue(cell, side, root, &request);
        return request;
    }
    side->Start(persistent_request(cell, side, root));
    return *persistent_request(cell, side, root);
}

void cell_call(const struct cell *cell, const struct side *side, int root)
{
    if (cell->form == BLOCKING) {
        issue(cell, side, root, NULL);
    } else {
        MPI_Request request = cell_start(cell, side, root);
        side->Wait(&request, MPI_STATUS_IGNORE);
    }
}

/* Reads each cache line of the last output and writes each of the next input, as an application would. Left alone,
 * the input would stay in every reader's cache, and nothing would have to travel. */
void cell_touch(const struct cell *cell, const struct side *side, int root, long step)
{
    const struct shape *shape = &shapes[cell->collective];
    size_t unit = collective_unit(cell->collective);
    size_t read = unit * elements(cell, shape->receivers, shape->received, (root ? root : ranks) - 1);
    size_t written = unit * elements(cell, shape->senders, shape->sent, root);
    volatile unsigned char *in = side->in, *out = side->out;
    for (size_t i = 0; i < read; i += LMI_CACHE_LINE)
        (void)out[i];
    for (size_t i = 0; i < written; i += LMI_CACHE_LINE)
        in[i] = (unsigned char)step;
}

static int expected(const struct shape *shape, size_t count, int block, size_t i, int root)
{
    /* A neighbour sends here from its block for the opposite direction. */
    if (shape->received == NEIGHBORS)
        return input(neighbors[block], (shape->sent == NEIGHBORS ? (size_t)(block ^ 1) * count : 0) + i, root);
    size_t from = (shape->sent == EACH ? (size_t)rank * count : 0) + i;
    if (shape->terms == MOVES)
        return input(shape->received == EACH ? block : root, from, root);
    int sum = 0, terms = shape->terms == ALL_RANKS ? ranks : shape->terms == UP_TO_MINE ? rank + 1 : rank;
    for (int r = 0; r < terms; r++)
        sum += input(r, from, root);
    return sum;
}

bool cell_is_right(const struct cell *cell, const struct side *side, int root)
{
    const struct shape *shape = &shapes[cell->collective];
    size_t count = (size_t)cell->count, received = elements(cell, shape->receivers, shape->received, root);
    bool wrong = false;
    fill(cell, side, root);
    cell_call(cell, side, root);
    for (size_t start = 0, block = 0; start < received; start += count, block++)
        for (size_t i = 0; i < count; i++) {
            float got = shape->terms == MOVES ? (float)side->out[start + i] : ((float *)side->out)[start + i];
            wrong |= got != (float)expected(shape, count, (int)block, i, root);
        }
    return !on_any_rank(wrong);
}
