/* How each collective is called, which bytes it reads and writes, and what it must give. */
#include "bench.h"

#include <stdlib.h>
#include <string.h>

enum who { NOBODY, EVERYONE, ROOT, NOT_ROOT, NOT_FIRST };
enum blocks { ONE, EACH };
enum terms { MOVES, ALL_RANKS, UP_TO_MINE, BELOW_MINE }; /* whose inputs a result sums */

static const struct shape {
    const char *name;
    enum who senders;
    enum blocks sent;
    enum who receivers;
    enum blocks received;
    enum terms terms;
} shapes[COLLECTIVE_COUNT] = {
    [LMCOLL_BARRIER] = {"barrier", NOBODY, ONE, NOBODY, ONE, MOVES},
    [LMCOLL_BCAST] = {"bcast", ROOT, ONE, NOT_ROOT, ONE, MOVES},
    [LMCOLL_REDUCE] = {"reduce", EVERYONE, ONE, ROOT, ONE, ALL_RANKS},
    [LMCOLL_ALLREDUCE] = {"allreduce", EVERYONE, ONE, EVERYONE, ONE, ALL_RANKS},
    [LMCOLL_GATHER] = {"gather", EVERYONE, ONE, ROOT, EACH, MOVES},
    [LMCOLL_GATHERV] = {"gatherv", EVERYONE, ONE, ROOT, EACH, MOVES},
    [LMCOLL_SCATTER] = {"scatter", ROOT, EACH, EVERYONE, ONE, MOVES},
    [LMCOLL_SCATTERV] = {"scatterv", ROOT, EACH, EVERYONE, ONE, MOVES},
    [LMCOLL_ALLGATHER] = {"allgather", EVERYONE, ONE, EVERYONE, EACH, MOVES},
    [LMCOLL_ALLGATHERV] = {"allgatherv", EVERYONE, ONE, EVERYONE, EACH, MOVES},
    [LMCOLL_ALLTOALL] = {"alltoall", EVERYONE, EACH, EVERYONE, EACH, MOVES},
    [LMCOLL_ALLTOALLV] = {"alltoallv", EVERYONE, EACH, EVERYONE, EACH, MOVES},
    [LMCOLL_REDUCE_SCATTER] = {"reduce_scatter", EVERYONE, EACH, EVERYONE, ONE, ALL_RANKS},
    [LMCOLL_REDUCE_SCATTER_BLOCK] = {"reduce_scatter_block", EVERYONE, EACH, EVERYONE, ONE, ALL_RANKS},
    [LMCOLL_SCAN] = {"scan", EVERYONE, ONE, EVERYONE, ONE, UP_TO_MINE},
    [LMCOLL_EXSCAN] = {"exscan", EVERYONE, ONE, NOT_FIRST, ONE, BELOW_MINE},
};

const char *collective_name(lmcoll_collective collective)
{
    return shapes[collective].name;
}

size_t collective_unit(lmcoll_collective collective)
{
    return shapes[collective].terms == MOVES ? 1 : sizeof(float);
}

size_t collective_blocks(lmcoll_collective collective)
{
    return shapes[collective].sent == EACH || shapes[collective].received == EACH ? (size_t)ranks : 1;
}

static size_t elements(const struct cell *cell, enum who who, enum blocks blocks, int root)
{
    bool takes_part = who == EVERYONE || who == (rank == root ? ROOT : NOT_ROOT) || (who == NOT_FIRST && rank > 0);
    return takes_part ? (size_t)cell->count * (blocks == EACH ? (size_t)ranks : 1) : 0;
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

struct cell cell_create(lmcoll_collective collective, size_t bytes)
{
    int *arrays = calloc(2 * (size_t)ranks, sizeof *arrays);
    if (on_any_rank(!arrays) || !arrays)
        quit(EXIT_FAILURE, "out of memory");
    struct cell cell = {collective, (int)(bytes / collective_unit(collective)), arrays, arrays + ranks};
    for (int r = 0; collective_blocks(collective) > 1 && r < ranks; r++) {
        cell.counts[r] = cell.count;
        cell.displs[r] = r * cell.count;
    }
    fill(&cell, &ours, 0);
    fill(&cell, &host, 0);
    return cell;
}

void cell_destroy(struct cell *cell)
{
    free(cell->counts);
}

void cell_call(const struct cell *cell, const struct side *side, int root)
{
    void *in = side->in, *out = side->out;
    const int n = cell->count, *counts = cell->counts, *displs = cell->displs;
    MPI_Comm world = MPI_COMM_WORLD;
    /* clang-format off */
    switch (cell->collective) {
    case LMCOLL_BARRIER: side->Barrier(world); break;
    case LMCOLL_BCAST: side->Bcast(rank == root ? in : out, n, MPI_BYTE, root, world); break;
    case LMCOLL_REDUCE: side->Reduce(in, out, n, MPI_FLOAT, MPI_SUM, root, world); break;
    case LMCOLL_ALLREDUCE: side->Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, world); break;
    case LMCOLL_GATHER: side->Gather(in, n, MPI_BYTE, out, n, MPI_BYTE, root, world); break;
    case LMCOLL_GATHERV: side->Gatherv(in, n, MPI_BYTE, out, counts, displs, MPI_BYTE, root, world); break;
    case LMCOLL_SCATTER: side->Scatter(in, n, MPI_BYTE, out, n, MPI_BYTE, root, world); break;
    case LMCOLL_SCATTERV: side->Scatterv(in, counts, displs, MPI_BYTE, out, n, MPI_BYTE, root, world); break;
    case LMCOLL_ALLGATHER: side->Allgather(in, n, MPI_BYTE, out, n, MPI_BYTE, world); break;
    case LMCOLL_ALLGATHERV: side->Allgatherv(in, n, MPI_BYTE, out, counts, displs, MPI_BYTE, world); break;
    case LMCOLL_ALLTOALL: side->Alltoall(in, n, MPI_BYTE, out, n, MPI_BYTE, world); break;
    case LMCOLL_ALLTOALLV: side->Alltoallv(in, counts, displs, MPI_BYTE, out, counts, displs, MPI_BYTE, world); break;
    case LMCOLL_REDUCE_SCATTER: side->Reduce_scatter(in, out, counts, MPI_FLOAT, MPI_SUM, world); break;
    case LMCOLL_REDUCE_SCATTER_BLOCK: side->Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, world); break;
    case LMCOLL_SCAN: side->Scan(in, out, n, MPI_FLOAT, MPI_SUM, world); break;
    default: side->Exscan(in, out, n, MPI_FLOAT, MPI_SUM, world); break;
    }
    /* clang-format on */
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
