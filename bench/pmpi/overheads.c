/* What lmcoll-bench does not show: the cost of communicators, host progress, datatypes and users' operations, beside
 * the host in the same run: mpirun -np 2 lmngr-run overheads-openmpi Batches alternate between the two, and each figure
 * is a median. */
#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 31, DOUBLES = 8192 };

struct side {
    __typeof__(&MPI_Barrier) barrier;
    __typeof__(&MPI_Allreduce) allreduce;
    __typeof__(&MPI_Bcast) bcast;
    __typeof__(&MPI_Comm_free) comm_free;
};

static int rank, rounds = 200;
static MPI_Win window;
static MPI_Datatype strided;
static MPI_Op user_sum;
static double doubles[2 * DOUBLES];

static void dup_and_free(const struct side *side)
{
    for (int round = 0; round < rounds; round++) {
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        side->comm_free(&comm);
    }
}

static void dup_use_and_free(const struct side *side)
{
    for (int round = 0; round < rounds; round++) {
        MPI_Comm comm;
        int sum;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        side->allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, comm);
        side->comm_free(&comm);
    }
}

static void reach_waiting_rank(const struct side *side)
{
    long one = 1, before;
    for (int round = 0; rank == 0 && round < rounds; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_unlock(1, window);
    }
    side->barrier(MPI_COMM_WORLD);
}

static void reduce_alone(const struct side *side)
{
    for (int round = 0, sum; round < rounds; round++)
        side->allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_SELF);
}

static void locate_maximum(const struct side *side)
{
    struct {
        double value;
        int index;
    } mine = {rank, rank}, most;
    for (int round = 0; round < rounds; round++)
        side->allreduce(&mine, &most, 1, MPI_DOUBLE_INT, MPI_MAXLOC, MPI_COMM_WORLD);
}

static void add(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((double *)inout)[i] += ((double *)in)[i];
}

static void reduce_one_by_user(const struct side *side)
{
    for (int round = 0; round < rounds; round++)
        side->allreduce(doubles, doubles + DOUBLES, 1, MPI_DOUBLE, user_sum, MPI_COMM_WORLD);
}

static void reduce_many_by_user(const struct side *side)
{
    for (int round = 0; round < rounds; round++)
        side->allreduce(doubles, doubles + DOUBLES, DOUBLES, MPI_DOUBLE, user_sum, MPI_COMM_WORLD);
}

static void broadcast_strided(const struct side *side)
{
    for (int round = 0; round < rounds; round++)
        side->bcast(doubles, 1, strided, round % 2, MPI_COMM_WORLD);
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, BATCHES, sizeof *values, by_value);
    return values[BATCHES / 2];
}

static void compare(const char *name, void (*batch)(const struct side *), const struct side sides[2])
{
    double micros[2][BATCHES], ratios[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        for (int side = 0; side < 2; side++) {
            sides[0].barrier(MPI_COMM_WORLD);
            uint64_t start = lmi_now_ns();
            batch(&sides[side]);
            micros[side][i] = (double)(lmi_now_ns() - start) / 1e3 / rounds;
        }
        ratios[i] = micros[1][i] / micros[0][i];
    }
    if (rank == 0)
        printf("%-36s %9.3f %9.3f %6.2f\n", name, median(micros[0]), median(micros[1]), median(ratios));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    /* startup.sh times jobs that do no more than this. */
    if (argc > 1)
        return MPI_Finalize();
    int size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    void *host = dlopen(HOST_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    if (size < 2 || !host || !dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded")) {
        fprintf(stderr, "run this on 2 ranks or more, under lmngr-run\n");
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    const struct side sides[] = {
        {(__typeof__(&MPI_Barrier))dlsym(host, "MPI_Barrier"), (__typeof__(&MPI_Allreduce))dlsym(host, "MPI_Allreduce"),
         (__typeof__(&MPI_Bcast))dlsym(host, "MPI_Bcast"), (__typeof__(&MPI_Comm_free))dlsym(host, "MPI_Comm_free")},
        {MPI_Barrier, MPI_Allreduce, MPI_Bcast, MPI_Comm_free}};
    static long counter;
    MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0)
        printf("%-36s %9s %9s %6s\n", "microseconds", "host", "lmngr", "ratio");
    compare("dup, free", dup_and_free, sides);
    compare("dup, allreduce, free", dup_use_and_free, sides);
    compare("lock, fetch, unlock into a barrier", reach_waiting_rank, sides);
    compare("allreduce on MPI_COMM_SELF", reduce_alone, sides);
    compare("allreduce, MAXLOC of one pair", locate_maximum, sides);
    MPI_Op_create(add, 1, &user_sum);
    compare("allreduce, user's sum, 8 B", reduce_one_by_user, sides);
    rounds = 20;
    compare("allreduce, user's sum, 64 KiB", reduce_many_by_user, sides);
    MPI_Op_free(&user_sum);
    MPI_Type_vector(DOUBLES, 1, 2, MPI_DOUBLE, &strided);
    MPI_Type_commit(&strided);
    compare("bcast, every other double, 64 KiB", broadcast_strided, sides);
    MPI_Type_free(&strided);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
