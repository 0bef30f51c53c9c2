/* Prints the median time of each blocking call, for compare.py to set one front end against the other. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 9, LARGEST = 1 << 20 };
enum collective { BARRIER, BCAST, REDUCE, ALLREDUCE, ALLGATHER, ALLTOALL, COLLECTIVES };

static const char *const names[] = {"barrier", "bcast", "reduce", "allreduce", "allgather", "alltoall"};
static double *send, *recv;
static int rank, size;

/* The root moves, so that no rank runs ahead of the others. */
static void call(enum collective collective, int count, int root)
{
    if (collective == BARRIER)
        MPI_Barrier(MPI_COMM_WORLD);
    else if (collective == BCAST)
        MPI_Bcast(recv, count, MPI_DOUBLE, root, MPI_COMM_WORLD);
    else if (collective == REDUCE)
        MPI_Reduce(send, recv, count, MPI_DOUBLE, MPI_SUM, root, MPI_COMM_WORLD);
    else if (collective == ALLREDUCE)
        MPI_Allreduce(send, recv, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    else if (collective == ALLGATHER)
        MPI_Allgather(send, count, MPI_DOUBLE, recv, count, MPI_DOUBLE, MPI_COMM_WORLD);
    else
        MPI_Alltoall(send, count, MPI_DOUBLE, recv, count, MPI_DOUBLE, MPI_COMM_WORLD);
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static void measure(enum collective collective, int bytes)
{
    int calls = 4 + 4000000 / (4000 + bytes);
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0, root = 0; i < calls; i++, root = root + 1 < size ? root + 1 : 0)
            call(collective, bytes / (int)sizeof(double), root);
        times[batch] = (MPI_Wtime() - start) / calls;
    }
    qsort(times, BATCHES, sizeof *times, by_value);
    if (rank == 0)
        printf("%s %d %.4f\n", names[collective], bytes, times[BATCHES / 2] * 1e6);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    size_t count = (size_t)size * LARGEST / sizeof(double);
    send = aligned_alloc(4096, 2 * count * sizeof(double));
    if (!send)
        return MPI_Abort(MPI_COMM_WORLD, 1);
    recv = send + count;
    for (size_t i = 0; i < 2 * count; i++)
        send[i] = 1;
    measure(BARRIER, 0);
    static const int sizes[] = {8, 4096, LARGEST};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        for (enum collective collective = BCAST; collective < COLLECTIVES; collective++)
            measure(collective, sizes[i]);
    MPI_Finalize();
    return 0;
}
