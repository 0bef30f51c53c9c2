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
        printf("collective,bytes,lmngr_us,host_us,speedup%s%s%s\n", options->full ? ",min_us,max_us,iterations" : "",
               options->overlap ? ",overall_us,compute_us,overlap,host_overall_us,host_compute_us,host_overlap" : "",
               options->validate ? ",validation" : "");
        return;
    }
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int len;
    MPI_Get_library_version(version, &len);
    printf("# lmngr %s against %.*s; %d ranks, buffers from %s\n", LMNGR_RELEASE, (int)strcspn(version, ",\n"), version,
           ranks, options->alloc_mem ? "MPI_Alloc_mem" : "the heap");
}

static void print_heading(const char *name, const struct options *options)
{
    printf("\n# %s\n%-10s%18s", name, "# Size", "Avg Latency(us)");
    if (options->full)
        printf("%18s%18s%12s", "Min Latency(us)", "Max Latency(us)", "Iterations");
    printf("%18s%10s", "Host Latency(us)", "Speed-up");
    if (options->overlap)
        printf("%14s%14s%12s%18s%18s%17s", "Overall(us)", "Compute(us)", "Overlap(%)", "Host Overall(us)",
               "Host Compute(us)", "Host Overlap(%)");
    puts(options->validate ? "  Validation" : "");
}

static void print_overlaps(const struct overlap overlaps[2], bool csv)
{
    printf(csv ? ",%.3f,%.3f,%.1f,%.3f,%.3f,%.1f" : "%14.3f%14.3f%12.1f%18.3f%18.3f%17.1f", overlaps[0].overall_us,
           overlaps[0].compute_us, overlaps[0].percent, overlaps[1].overall_us, overlaps[1].compute_us,
           overlaps[1].percent);
}

static void print_row(size_t bytes, const struct contender pair[2], const struct overlap overlaps[2], long iterations,
                      const struct options *options)
{
    double speedup = pair[1].avg_us / pair->avg_us;
    if (options->csv) {
        printf("%s,%zu,%.3f,%.3f,%.3f", collective_name(pair->cell->collective, pair->cell->form), bytes, pair->avg_us,
               pair[1].avg_us, speedup);
        if (options->full)
            printf(",%.3f,%.3f,%ld", pair->min_us, pair->max_us, iterations);
    } else {
        printf("%-10zu%18.3f", bytes, pair->avg_us);
        if (options->full)
            printf("%18.3f%18.3f%12ld", pair->min_us, pair->max_us, iterations);
        printf("%18.3f%10.2f", pair[1].avg_us, speedup);
    }
    if (options->overlap)
        print_overlaps(overlaps, options->csv);
    if (options->validate)
        printf(options->csv ? ",%s" : "%12s", pair->wrong ? "Fail" : "Pass");
    putchar('\n');
}

static void print_mean(const struct totals *totals, const struct options *options)
{
    double mean = exp(totals->log_speedups / totals->cells);
    if (options->csv)
        printf("geomean,,,,%.3f%s%s%s\n", mean, options->full ? ",,," : "", options->overlap ? ",,,,,," : "",
               options->validate ? "," : "");
    else
        printf("\n# Geometric mean of the speed-ups: %.2f\n", mean);
}

static void compare_cell(enum collective collective, enum form form, size_t bytes, const struct options *options,
                         struct totals *totals)
{
    struct cell cell = cell_create(collective, form, bytes);
    struct contender pair[] = {contender_for(&cell, &ours, options->validate), contender_for(&cell, &host, false)};
    long iterations = race(pair, 2, options);
    struct overlap overlaps[2] = {0};
    if (options->overlap)
        measure_overlap(pair, options, overlaps);
    if (rank == 0)
        print_row(bytes, pair, overlaps, iterations, options);
    totals->log_speedups += log(pair[1].avg_us / pair->avg_us);
    totals->cells++;
    totals->wrong += pair->wrong;
    cell_destroy(&cell);
}

/* A reduction starts at the first whole number of elements. */
static size_t first_size(enum collective collective, const struct options *options)
{
    return lmi_align_up(options->min_bytes, collective_unit(collective));
}

static void compare_collective(enum collective collective, enum form form, const struct options *options,
                               struct totals *totals)
{
    if (rank == 0 && !options->csv)
        print_heading(collective_name(collective, form), options);
    if (collective == BARRIER)
        compare_cell(collective, form, 0, options, totals);
    else
        for (size_t bytes = first_size(collective, options); bytes <= options->max_bytes; bytes *= options->factor)
            compare_cell(collective, form, bytes, options, totals);
}

/* The bytes that each buffer needs. */
static size_t check_sizes(enum collective collective, enum form form, const struct options *options)
{
    if (collective == BARRIER)
        return 1;
    if (first_size(collective, options) > options->max_bytes)
        quit(EXIT_USAGE, "%s sums floats, so -m must include a multiple of 4 bytes", collective_name(collective, form));
    size_t bytes = options->max_bytes * collective_blocks(collective);
    if (bytes > INT_MAX)
        quit(EXIT_USAGE, "%s needs buffers of %zu bytes on %d ranks; lower -m to keep them under 2 GiB",
             collective_name(collective, form), bytes, ranks);
    return bytes;
}

int run_comparison(const struct options *options)
{
    size_t room = 0;
    for (enum form form = 0; form < FORM_COUNT; form++)
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (options->chosen[form][collective])
                room = lmi_max(room, check_sizes(collective, form, options));
    sides_allocate(room, options->alloc_mem);
    if (rank == 0)
        print_preamble(options);
    struct totals totals = {0};
    for (enum form form = 0; form < FORM_COUNT; form++)
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (options->chosen[form][collective])
                compare_collective(collective, form, options, &totals);
    sides_free(options->alloc_mem);
    if (totals.wrong)
        quit(EXIT_FAILURE, "%d of %d rows had wrong results", totals.wrong, totals.cells);
    if (rank == 0)
        print_mean(&totals, options);
    return EXIT_SUCCESS;
}
