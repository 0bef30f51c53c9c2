/* The table of lmngr against the host, in the layout of the OSU Micro-Benchmarks or as CSV. */
#include "bench.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct totals {
    double log_speedups;
    int cells, wrong;
};

static void print_preamble(const struct options *options)
{
    if (options->csv) {
        printf("collective,bytes,lmngr_us,host_us,speedup%s%s\n", options->full ? ",min_us,max_us,iterations" : "",
               options->validate ? ",validation" : "");
        return;
    }
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int len;
    MPI_Get_library_version(version, &len);
    printf("# lmngr %s against %.*s; %d ranks, buffers from %s\n", LMNGR_RELEASE, (int)strcspn(version, ",\n"), version,
           ranks, options->alloc_mem ? "MPI_Alloc_mem" : "the heap");
}

static void print_heading(lmcoll_collective collective, const struct options *options)
{
    printf("\n# %s\n%-10s%18s", collective_name(collective), "# Size", "Avg Latency(us)");
    if (options->full)
        printf("%18s%18s%12s", "Min Latency(us)", "Max Latency(us)", "Iterations");
    printf("%18s%10s%s\n", "Host Latency(us)", "Speed-up", options->validate ? "  Validation" : "");
}

static void print_row(size_t bytes, const struct contender pair[2], long iterations, const struct options *options)
{
    const char *verdict = pair->wrong ? "Fail" : "Pass";
    double speedup = pair[1].avg_us / pair->avg_us;
    if (options->csv) {
        printf("%s,%zu,%.3f,%.3f,%.3f", collective_name(pair->cell->collective), bytes, pair->avg_us, pair[1].avg_us,
               speedup);
        if (options->full)
            printf(",%.3f,%.3f,%ld", pair->min_us, pair->max_us, iterations);
        if (options->validate)
            printf(",%s", verdict);
    } else {
        printf("%-10zu%18.3f", bytes, pair->avg_us);
        if (options->full)
            printf("%18.3f%18.3f%12ld", pair->min_us, pair->max_us, iterations);
        printf("%18.3f%10.2f", pair[1].avg_us, speedup);
        if (options->validate)
            printf("%12s", verdict);
    }
    putchar('\n');
}

static void print_mean(const struct totals *totals, const struct options *options)
{
    double mean = exp(totals->log_speedups / totals->cells);
    if (options->csv)
        printf("geomean,,,,%.3f%s%s\n", mean, options->full ? ",,," : "", options->validate ? "," : "");
    else
        printf("\n# Geometric mean of the speed-ups: %.2f\n", mean);
}

static void compare_cell(lmcoll_collective collective, size_t bytes, const struct options *options,
                         struct totals *totals)
{
    struct cell cell = cell_create(collective, bytes);
    struct contender pair[] = {contender_for(&cell, &ours, options->validate), contender_for(&cell, &host, false)};
    long iterations = race(pair, 2, options);
    if (rank == 0)
        print_row(bytes, pair, iterations, options);
    totals->log_speedups += log(pair[1].avg_us / pair->avg_us);
    totals->cells++;
    totals->wrong += pair->wrong;
    cell_destroy(&cell);
}

/* A reduction starts at the first whole number of elements. */
static size_t first_size(lmcoll_collective collective, const struct options *options)
{
    return lmi_align_up(options->min_bytes, collective_unit(collective));
}

static void compare_collective(lmcoll_collective collective, const struct options *options, struct totals *totals)
{
    if (rank == 0 && !options->csv)
        print_heading(collective, options);
    if (collective == LMCOLL_BARRIER)
        compare_cell(collective, 0, options, totals);
    else
        for (size_t bytes = first_size(collective, options); bytes <= options->max_bytes; bytes *= options->factor)
            compare_cell(collective, bytes, options, totals);
}

/* The bytes that each buffer needs. */
static size_t check_sizes(lmcoll_collective collective, const struct options *options)
{
    if (collective == LMCOLL_BARRIER)
        return 1;
    if (first_size(collective, options) > options->max_bytes)
        quit(EXIT_USAGE, "%s sums floats, so -m must include a multiple of 4 bytes", collective_name(collective));
    size_t bytes = options->max_bytes * collective_blocks(collective);
    if (bytes > INT_MAX)
        quit(EXIT_USAGE, "%s needs buffers of %zu bytes on %d ranks; lower -m to keep them under 2 GiB",
             collective_name(collective), bytes, ranks);
    return bytes;
}

int run_comparison(const struct options *options)
{
    bool all = options->command == COMMAND_ALL;
    int first = all ? 0 : options->command, last = all ? COLLECTIVE_COUNT - 1 : options->command;
    size_t room = 0;
    for (int i = first; i <= last; i++)
        room = lmi_max(room, check_sizes((lmcoll_collective)i, options));
    sides_allocate(room, options->alloc_mem);
    if (rank == 0)
        print_preamble(options);
    struct totals totals = {0};
    for (int i = first; i <= last; i++)
        compare_collective((lmcoll_collective)i, options, &totals);
    sides_free(options->alloc_mem);
    if (totals.wrong)
        quit(EXIT_FAILURE, "%d of %d rows had wrong results", totals.wrong, totals.cells);
    if (rank == 0)
        print_mean(&totals, options);
    return EXIT_SUCCESS;
}
