/* The shortest collectives beside the least that any barrier must do: each of two ranks writes its own cache line and
 * spins on the other's. */
#include "bench.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* Processors fetch lines in pairs. A line's address decides how far it travels, so each batch takes new ones. */
struct flag {
    _Alignas(2 * LMI_CACHE_LINE) atomic_long value;
};

enum { FLAG_PAIRS = BATCHES + 1, SPINS_BEFORE_YIELD = 1 << 14 };

static struct flag (*flags)[2];

static void exchange(struct flag *pair, long value)
{
    atomic_store_explicit(&pair[rank].value, value, memory_order_release);
    for (int spins = 0; atomic_load_explicit(&pair[!rank].value, memory_order_acquire) < value;)
        if (spins < SPINS_BEFORE_YIELD)
            spins++;
        else
            sched_yield();
}

static uint64_t exchange_batch(struct contender *self, long calls)
{
    struct flag *pair = flags[self->step++];
    exchange(pair, 1);
    uint64_t start = lmi_now_ns();
    for (long i = 0; i < calls; i++)
        exchange(pair, i + 2);
    return lmi_now_ns() - start;
}

static MPI_Win share_flags(void)
{
    MPI_Comm node;
    int neighbours, unit;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Comm_free(&node);
    if (ranks != 2 || neighbours != 2)
        quit(EXIT_USAGE, "floor needs exactly 2 ranks, on one node");
    MPI_Win window;
    MPI_Aint bytes = (FLAG_PAIRS + 1) * sizeof *flags;
    char *base;
    MPI_Win_allocate_shared(rank == 0 ? bytes : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &base);
    flags = (void *)lmi_align_up((uintptr_t)base, sizeof **flags);
    for (int i = 0; i < FLAG_PAIRS; i++)
        atomic_store(&flags[i][rank].value, 0);
    host.Barrier(host.world);
    return window;
}

void print_ratios(const struct contender *contenders, const char *const *names, int count, const char *heading,
                  bool csv)
{
    if (csv)
        puts("operation,us,ratio");
    else
        printf("%-20s%18s%24s\n", "# Operation", "Avg Latency(us)", heading);
    for (int i = 0; i < count; i++)
        printf(csv ? "%s,%.3f,%.3f\n" : "%-20s%18.3f%24.2f\n", names[i], contenders[i].avg_us,
               contenders[i].avg_us / contenders->avg_us);
}

int run_floor(const struct options *options)
{
    enum { BYTES = 8 };
    static const char *const names[] = {"flag_exchange", "barrier", "allreduce", "host_barrier", "host_allreduce"};
    MPI_Win window = share_flags();
    sides_allocate(BYTES, options->alloc_mem);
    struct cell barrier = cell_create(BARRIER, BLOCKING, 0), allreduce = cell_create(ALLREDUCE, BLOCKING, BYTES);
    struct contender contenders[] = {
        {.batch = exchange_batch, .cell = &barrier}, contender_for(&barrier, &ours, false),
        contender_for(&allreduce, &ours, false),     contender_for(&barrier, &host, false),
        contender_for(&allreduce, &host, false),
    };
    race(contenders, LMI_COUNT(contenders), options);
    if (rank == 0)
        print_ratios(contenders, names, LMI_COUNT(contenders), "Ratio to flag exchange", options->csv);
    cell_destroy(&barrier);
    cell_destroy(&allreduce);
    sides_free(options->alloc_mem);
    MPI_Win_free(&window);
    return EXIT_SUCCESS;
}
