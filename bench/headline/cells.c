/* Times MPI's 16 collectives between two ranks, under whichever MPI it is built with. It knows nothing of lmngr.
 *
 *     cells heap|alloc_mem timed|quick [above:US|below:US] COLLECTIVE:BYTES...
 *
 * Each line has: collective, bytes in a block, microseconds a call, and the microseconds of a bare exchange of flags
 * just before and just after. Those two tell how far apart the cores were. With `above` or `below`, each cell first
 * waits a little for the exchange to take more or less than that. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RANKS = 2, PAGE = 4096, FLOATS_IN_A_LINE = 16, MOST_BATCHES = 5, LONGEST_BYTES = 16 << 20 };
enum { MOST_NAPS = 2000, NAP_NS = 300000 };

enum collective {
    BARRIER,
    BCAST,
    REDUCE,
    ALLREDUCE,
    SCAN,
    EXSCAN,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    REDUCE_SCATTER,
    REDUCE_SCATTER_BLOCK,
    COLLECTIVES
};

static const struct {
    const char *name;
    size_t blocks_in, blocks_out;
} shapes[COLLECTIVES] = {{"barrier", 0, 0},
                         {"bcast", 1, 1},
                         {"reduce", 1, 1},
                         {"allreduce", 1, 1},
                         {"scan", 1, 1},
                         {"exscan", 1, 1},
                         {"gather", 1, RANKS},
                         {"gatherv", 1, RANKS},
                         {"scatter", RANKS, 1},
                         {"scatterv", RANKS, 1},
                         {"allgather", 1, RANKS},
                         {"allgatherv", 1, RANKS},
                         {"alltoall", RANKS, RANKS},
                         {"alltoallv", RANKS, RANKS},
                         {"reduce_scatter", RANKS, 1},
                         {"reduce_scatter_block", RANKS, 1}};

struct cell {
    enum collective collective;
    size_t count; /* floats in a block */
    int calls;    /* in a batch */
    /* The clock costs as much as a short call, so those are timed together, with the touching between them. */
    bool is_timed_singly;
};

static int rank, batches = MOST_BATCHES;
static bool is_quick;
static float *input, *output;

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static int ascending(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[count / 2];
}

/* ---- The state of the machine ---- */

static struct flag {
    _Alignas(128) atomic_long turn;
} * flags;

static MPI_Win share_flags(void)
{
    MPI_Win window;
    MPI_Aint bytes = (RANKS + 1) * sizeof *flags;
    int unit;
    char *base;
    MPI_Win_allocate_shared(rank == 0 ? bytes : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &base);
    flags = (struct flag *)(void *)(base + -(uintptr_t)base % sizeof *flags);
    atomic_store(&flags[rank].turn, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    return window;
}

static void exchange_flags(void)
{
    static long turn;
    atomic_store_explicit(&flags[rank].turn, ++turn, memory_order_release);
    for (unsigned polls = 1; atomic_load_explicit(&flags[!rank].turn, memory_order_acquire) < turn; polls++)
        if (polls % (1U << 14) == 0)
            sched_yield();
}

static double time_exchange(void)
{
    double us[MOST_BATCHES];
    int exchanges = is_quick ? 1 : 200;
    for (int batch = 0; batch < batches; batch++) {
        exchange_flags();
        double start = microseconds();
        for (int i = 0; i < exchanges; i++)
            exchange_flags();
        us[batch] = (microseconds() - start) / exchanges;
    }
    return median(us, batches);
}

static double least_exchange_us, most_exchange_us = INFINITY;

/* A virtual machine's cores may be placed anew when they wake. If naps do not help once, none are taken again. */
static void seek_state(void)
{
    for (int naps = 0; least_exchange_us > 0 || most_exchange_us < INFINITY; naps++) {
        double us = time_exchange();
        MPI_Bcast(&us, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (us > least_exchange_us && us <= most_exchange_us)
            return;
        if (naps == MOST_NAPS) {
            least_exchange_us = 0;
            most_exchange_us = INFINITY;
        }
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS * (1L + naps % 7)}, NULL);
    }
}

/* ---- The collectives ---- */

static int call(const struct cell *cell, int root)
{
    const int count = (int)cell->count, counts[RANKS] = {count, count}, displs[RANKS] = {0, count};
    MPI_Comm comm = MPI_COMM_WORLD;
    switch (cell->collective) {
    case BARRIER:
        return MPI_Barrier(comm);
    case BCAST:
        return MPI_Bcast(rank == root ? input : output, count, MPI_FLOAT, root, comm);
    case REDUCE:
        return MPI_Reduce(input, output, count, MPI_FLOAT, MPI_SUM, root, comm);
    case ALLREDUCE:
        return MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, comm);
    case SCAN:
        return MPI_Scan(input, output, count, MPI_FLOAT, MPI_SUM, comm);
    case EXSCAN:
        return MPI_Exscan(input, output, count, MPI_FLOAT, MPI_SUM, comm);
    case GATHER:
        return MPI_Gather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, root, comm);
    case GATHERV:
        return MPI_Gatherv(input, count, MPI_FLOAT, output, counts, displs, MPI_FLOAT, root, comm);
    case SCATTER:
        return MPI_Scatter(input, count, MPI_FLOAT, output, count, MPI_FLOAT, root, comm);
    case SCATTERV:
        return MPI_Scatterv(input, counts, displs, MPI_FLOAT, output, count, MPI_FLOAT, root, comm);
    case ALLGATHER:
        return MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, comm);
    case ALLGATHERV:
        return MPI_Allgatherv(input, count, MPI_FLOAT, output, counts, displs, MPI_FLOAT, comm);
    case ALLTOALL:
        return MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, comm);
    case ALLTOALLV:
        return MPI_Alltoallv(input, counts, displs, MPI_FLOAT, output, counts, displs, MPI_FLOAT, comm);
    case REDUCE_SCATTER:
        return MPI_Reduce_scatter(input, output, counts, MPI_FLOAT, MPI_SUM, comm);
    default:
        return MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, comm);
    }
}

/* A program reads its results and writes new input. Otherwise both caches would keep a copy, and nothing would move. */
static void touch_buffers(const struct cell *cell, int step)
{
    volatile float *from = output, *to = input;
    for (size_t i = 0; i < cell->count * shapes[cell->collective].blocks_out; i += FLOATS_IN_A_LINE)
        (void)from[i];
    for (size_t i = 0; i < cell->count * shapes[cell->collective].blocks_in; i += FLOATS_IN_A_LINE)
        to[i] = (float)(step % 8);
}

/* The root alternates, so that neither rank can run ahead. Gives the slower rank's time. */
static double time_batch(const struct cell *cell)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double own = cell->is_timed_singly ? 0 : -microseconds(), other;
    for (int step = 0; step < cell->calls; step++) {
        touch_buffers(cell, step);
        if (cell->is_timed_singly) {
            MPI_Barrier(MPI_COMM_WORLD);
            own -= microseconds();
        }
        call(cell, step % RANKS);
        if (cell->is_timed_singly || step == cell->calls - 1)
            own += microseconds();
    }
    MPI_Sendrecv(&own, 1, MPI_DOUBLE, !rank, 0, &other, 1, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return (own > other ? own : other) / cell->calls;
}

static float sample(size_t of_rank, size_t i)
{
    return (float)(1 + i % 509 + 512 * of_rank);
}

/* With rank 1 as the root. */
static bool has_result(enum collective collective)
{
    return collective == BCAST ? rank == 0
                               : rank == 1 || (collective != REDUCE && collective != EXSCAN && collective != GATHER &&
                                               collective != GATHERV);
}

static float right_value(const struct cell *cell, size_t block, size_t i)
{
    size_t own = i + (shapes[cell->collective].blocks_in > 1 ? (size_t)rank * cell->count : 0);
    switch (cell->collective) {
    case BCAST:
    case SCATTER:
    case SCATTERV:
        return sample(1, own);
    case SCAN:
        return sample(0, own) + (rank == 1 ? sample(1, own) : 0);
    case REDUCE:
    case ALLREDUCE:
    case REDUCE_SCATTER:
    case REDUCE_SCATTER_BLOCK:
        return sample(0, own) + sample(1, own);
    default:
        return sample(block, own);
    }
}

static void check_result(const struct cell *cell)
{
    for (size_t i = 0; i < RANKS * cell->count; i++) {
        input[i] = sample((size_t)rank, i);
        output[i] = 0;
    }
    call(cell, 1);
    for (size_t block = 0; has_result(cell->collective) && block < shapes[cell->collective].blocks_out; block++) {
        for (size_t i = 0; i < cell->count; i++) {
            if (output[block * cell->count + i] != right_value(cell, block, i)) {
                fprintf(stderr, "%s of %zu floats gave a wrong result\n", shapes[cell->collective].name, cell->count);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
    }
}

static void measure(enum collective collective, size_t bytes)
{
    /* A library may spend its first calls on choosing a method. The longest cells get fewer, to save minutes. */
    int warming_calls = bytes <= 4 << 20 ? 32 : 16;
    int calls = bytes <= PAGE ? 1000 : bytes <= 64 << 10 ? 60 : bytes <= 1 << 20 ? 8 : 2;
    const struct cell cell = {collective, bytes / sizeof(float), is_quick ? 1 : calls, bytes > PAGE};
    double us[MOST_BATCHES];
    seek_state();
    for (int made = 0; !is_quick && made < warming_calls; made += calls)
        time_batch(&cell);
    double before = time_exchange();
    for (int batch = 0; batch < batches; batch++)
        us[batch] = time_batch(&cell);
    double after = time_exchange();
    check_result(&cell);
    if (rank == 0)
        printf("%s %zu %.4f %.4f %.4f\n", shapes[collective].name, bytes, median(us, batches), before, after);
}

static float *allocate(bool from_mpi)
{
    void *buffer = NULL;
    if (from_mpi)
        MPI_Alloc_mem(RANKS * LONGEST_BYTES, MPI_INFO_NULL, &buffer);
    else
        buffer = aligned_alloc(PAGE, RANKS * LONGEST_BYTES);
    if (buffer)
        return memset(buffer, 0, RANKS * LONGEST_BYTES);
    perror("cells");
    exit(1);
}

static void release(float *buffer, bool from_mpi)
{
    if (from_mpi)
        MPI_Free_mem(buffer);
    else
        free(buffer);
}

static __attribute__((noreturn)) void refuse(void)
{
    fputs("usage: mpirun -np 2 cells heap|alloc_mem timed|quick COLLECTIVE:BYTES..., of up to 16 MiB\n", stderr);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

static void measure_named(char *word)
{
    const char *name = strsep(&word, ":");
    if (word && (strcmp(name, "above") == 0 || strcmp(name, "below") == 0)) {
        *(strcmp(name, "above") == 0 ? &least_exchange_us : &most_exchange_us) = strtod(word, NULL);
        return;
    }
    enum collective collective = BARRIER;
    while (collective < COLLECTIVES && strcmp(shapes[collective].name, name) != 0)
        collective++;
    size_t bytes = word ? strtoul(word, NULL, 10) : SIZE_MAX;
    if (collective == COLLECTIVES || bytes > LONGEST_BYTES)
        refuse();
    measure(collective, bytes);
}

int main(int argc, char **argv)
{
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != RANKS || argc < 4)
        refuse();
    bool from_mpi = strcmp(argv[1], "alloc_mem") == 0;
    is_quick = strcmp(argv[2], "quick") == 0;
    batches = is_quick ? 1 : MOST_BATCHES;
    MPI_Win window = share_flags();
    input = allocate(from_mpi);
    output = allocate(from_mpi);
    for (int i = 3; i < argc; i++)
        measure_named(argv[i]);
    release(input, from_mpi);
    release(output, from_mpi);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
