#include "bench/pmpi/compare.h"

#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 31, HOST = 0, OURS = 1 };

static struct side sides[2];

/* lmngr takes the PMPI_ names too, so only the host library's own handle leads past it. */
static void find_sides(void)
{
    Dl_info info;
    void *host = NULL;
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (dladdr(dlsym(RTLD_DEFAULT, "PMPI_Get_library_version"), &info))
        host = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (size < 2 || !host || !dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded")) {
        fprintf(stderr, "run this on 2 ranks or more, under lmngr-run\n");
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    sides[HOST].is_host = true;
#define FIND(name)                                                                                                     \
    sides[HOST].name = (__typeof__(&MPI_##name))dlsym(host, "MPI_" #name);                                             \
    sides[OURS].name = MPI_##name;
    SIDE_FUNCTIONS(FIND)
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

/* Microseconds for each round, on the slowest rank. */
static double time_batch(const struct row *row, const struct side *side)
{
    sides[HOST].Barrier(MPI_COMM_WORLD);
    uint64_t start = lmi_now_ns();
    for (int round = 0; round < row->rounds; round++)
        row->once(side, row->size);
    double micros = (double)(lmi_now_ns() - start) / 1e3 / row->rounds;
    sides[HOST].Allreduce(MPI_IN_PLACE, &micros, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return micros;
}

static bool is_over_limit(const struct row *row, bool prints)
{
    double micros[2][BATCHES], ratios[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        micros[HOST][i] = time_batch(row, &sides[HOST]);
        micros[OURS][i] = time_batch(row, &sides[OURS]);
        ratios[i] = micros[OURS][i] / micros[HOST][i];
    }
    double host = median(micros[HOST]), ratio = median(ratios);
    bool is_over = (ratio - row->limit) * host > 0.1;
    if (prints)
        printf("%-44s %9.3f %9.3f %6.2f%s\n", row->name, host, median(micros[OURS]), ratio, is_over ? "  over" : "");
    return is_over;
}

int compare_rows(const struct row *rows, size_t count, const char *filter)
{
    int rank, over = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    find_sides();
    if (rank == 0)
        printf("%-44s %9s %9s %6s\n", "microseconds", "host", "lmngr", "ratio");
    for (const struct row *row = rows; row < rows + count; row++)
        over += strstr(row->name, filter) && is_over_limit(row, rank == 0);
    return over;
}
