/* Runs MPI collectives one at a time under the model, checks each result, and prints the median cost. */
#include "model.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum collective { BARRIER, BCAST, REDUCE, ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL };
enum { MOST_BYTES = 1 << 20, MOST_CALLS = 9 };

static const char *const names[] = {"barrier", "bcast", "reduce", "allreduce", "r-scatter", "allgather", "alltoall"};

/* By length. A reduce-scatter's is that of all its blocks. */
static const struct cell {
    enum collective collective;
    int bytes;
} cells[] = {
    {BARRIER, 0},   {BCAST, 8},         {REDUCE, 8},         {ALLREDUCE, 8},          {ALLGATHER, 8},
    {ALLTOALL, 8},  {BCAST, 2048},      {REDUCE, 2048},      {ALLREDUCE, 2048},       {ALLGATHER, 2048},
    {BCAST, 65536}, {ALLREDUCE, 65536}, {BCAST, MOST_BYTES}, {ALLREDUCE, MOST_BYTES}, {REDUCE_SCATTER, MOST_BYTES}};

static int rank, ranks, *in, *out;

static void run(enum collective collective, int count, int root)
{
    switch (collective) {
    case BARRIER:
        MPI_Barrier(MPI_COMM_WORLD);
        break;
    case BCAST:
        MPI_Bcast(out, count, MPI_INT, root, MPI_COMM_WORLD);
        break;
    case REDUCE:
        MPI_Reduce(in, out, count, MPI_INT, MPI_SUM, root, MPI_COMM_WORLD);
        break;
    case ALLREDUCE:
        MPI_Allreduce(in, out, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(in, out, count / ranks, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case ALLGATHER:
        MPI_Allgather(in, count, MPI_INT, out, count, MPI_INT, MPI_COMM_WORLD);
        break;
    default:
        MPI_Alltoall(in, count, MPI_INT, out, count, MPI_INT, MPI_COMM_WORLD);
    }
}

static int result(enum collective collective, int block, int root)
{
    if (collective == BCAST)
        return 2 * root;
    return collective >= ALLGATHER ? block + root : ranks * (ranks - 1) / 2 + ranks * root;
}

static struct cost charge(const struct cell *cell, int root)
{
    enum collective collective = cell->collective;
    int count = cell->bytes / (int)sizeof *in, total = collective >= ALLGATHER ? count * ranks : count;
    for (int i = 0; i < total; i++) {
        in[i] = rank + root;
        out[i] = collective == BCAST && rank == root ? 2 * root : -1;
    }
    model_begin();
    run(collective, count, root);
    struct cost cost = model_end();
    total = collective == REDUCE_SCATTER ? count / ranks : total;
    for (int i = 0; i < total && (collective != REDUCE || rank == root); i++) {
        if (out[i] != result(collective, i / count, root)) {
            fprintf(stderr, "%s: element %d is wrong on rank %d\n", names[collective], i, rank);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return cost;
}

static int by_time(const void *left, const void *right)
{
    double a = ((const struct cost *)left)->ns, b = ((const struct cost *)right)->ns;
    return (a > b) - (a < b);
}

static struct cost median_cost(const struct cell *cell)
{
    int calls = cell->bytes > 4096 ? 3 : MOST_CALLS, warm_ups = cell->bytes > 4096 ? 2 : 40;
    struct cost costs[MOST_CALLS];
    /* A first call may map memory, which the model must then learn of. */
    charge(cell, 0);
    model_find_shared_memory();
    for (int i = 0; i < warm_ups; i++)
        charge(cell, 0);
    for (int i = 0; i < calls; i++) {
        int root = i * 37 % ranks;
        charge(cell, root);
        model_find_shared_memory();
        charge(cell, root);
        costs[i] = charge(cell, root);
    }
    qsort(costs, (size_t)calls, sizeof *costs, by_time);
    return costs[calls / 2];
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long largest = argc > 1 ? strtol(argv[1], NULL, 10) : MOST_BYTES;
    in = aligned_alloc(4096, MOST_BYTES);
    out = aligned_alloc(4096, MOST_BYTES);
    if (!in || !out) {
        fputs("no memory for the vectors\n", stderr);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    model_open(rank, ranks);
    for (const struct cell *cell = cells; cell < cells + sizeof cells / sizeof *cells && cell->bytes <= largest;
         cell++) {
        struct cost cost = median_cost(cell);
        if (rank == 0)
            printf("%s %d %.3f %ld %ld %ld\n", names[cell->collective], cell->bytes, cost.ns / 1e3, cost.lines[0],
                   cost.lines[1], cost.lines[2]);
    }
    return MPI_Finalize();
}
