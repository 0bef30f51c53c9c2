/* A three-dimensional FFT on pencils, which transposes within the rows and then the columns of a grid of ranks:
 *
 *     mpirun -np 4 lmngr-run fft-openmpi [PART OF A ROW'S NAME]
 *
 * The ranks must be a power of two, up to 256. It fails if lmngr takes over 1.25 times as long as the host. */
#include "bench/pmpi/compare.h"
#include "lmngr/core/base.h"
#include <complex.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST = 128, MOST_IN_A_LINE = 16 };

struct plan {
    MPI_Comm row, column;
};

static int rank, rows, columns;
static double complex *data, *sent, *received, roots[LONGEST / 2];

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "fft: %s\n", what);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void transform_line(double complex *line, size_t n)
{
    for (size_t i = 1, reversed = 0; i < n; i++) {
        for (size_t bit = n / 2; !((reversed ^= bit) & bit);)
            bit /= 2;
        if (i < reversed) {
            double complex other = line[reversed];
            line[reversed] = line[i];
            line[i] = other;
        }
    }
    for (size_t half = 1; half < n; half *= 2)
        for (size_t first = 0; first < n; first += 2 * half)
            for (size_t i = 0; i < half; i++) {
                double complex *low = &line[first + i], turned = low[half] * roots[i * (LONGEST / 2 / half)];
                low[half] = *low - turned;
                *low += turned;
            }
}

/* The data is [outer][middle][n]. The middle axis is spread over `parts` ranks. This makes it whole and the last one,
 * and spreads the last in its place, as the first: [n / parts][outer][n]. */
static void transpose(const struct side *side, MPI_Comm comm, size_t parts, size_t outer, size_t n)
{
    size_t share = n / parts, block = outer * share * share;
    int counts[MOST_IN_A_LINE] = {0}, displs[MOST_IN_A_LINE] = {0};
    for (size_t part = 0, to = 0; part < parts; part++) {
        counts[part] = (int)block;
        displs[part] = (int)(part * block);
        for (size_t last = 0; last < share; last++)
            for (size_t line = 0; line < outer * share; line++)
                sent[to++] = data[line * n + part * share + last];
    }
    side->Alltoallv(sent, counts, displs, MPI_C_DOUBLE_COMPLEX, received, counts, displs, MPI_C_DOUBLE_COMPLEX, comm);
    for (size_t part = 0, from = 0; part < parts; part++)
        for (size_t line = 0; line < share * outer; line++)
            for (size_t middle = 0; middle < share; middle++)
                data[line * n + part * share + middle] = received[from++];
}

static void transform_lines(size_t n, size_t points)
{
    for (size_t first = 0; first < points; first += n)
        transform_line(data + first, n);
}

/* Ones everywhere become a single peak, in the first point of rank 0. */
static void transform(const struct side *side, const struct plan *plan, size_t n)
{
    size_t points = n * n * n / (size_t)(rows * columns);
    for (size_t i = 0; i < points; i++)
        data[i] = 1;
    transform_lines(n, points);
    transpose(side, plan->row, (size_t)columns, n / (size_t)rows, n);
    transform_lines(n, points);
    transpose(side, plan->column, (size_t)rows, n / (size_t)columns, n);
    transform_lines(n, points);
    require(cabs(data[0] - (double)(rank == 0 ? n * n * n : 0)) < 1e-3 && cabs(data[points - 1]) < 1e-3,
            "wrong result");
}

static struct plan make_plan(const struct side *side)
{
    struct plan plan;
    side->Comm_split(MPI_COMM_WORLD, rank / columns, rank, &plan.row);
    side->Comm_split(MPI_COMM_WORLD, rank % columns, rank, &plan.column);
    return plan;
}

static void transform_anew(const struct side *side, size_t n)
{
    struct plan plan = make_plan(side);
    transform(side, &plan, n);
    side->Comm_free(&plan.row);
    side->Comm_free(&plan.column);
}

static void transform_again(const struct side *side, size_t n)
{
    static struct plan plans[2];
    if (!plans[side->is_host].row)
        plans[side->is_host] = make_plan(side);
    transform(side, &plans[side->is_host], n);
}

static const struct row table[] = {
    {"16^3, on new communicators", transform_anew, 16, 10, 1.25},
    {"64^3, on new communicators", transform_anew, 64, 1, 1.25},
    {"16^3, on the same ones", transform_again, 16, 10, 1.25},
    {"64^3, on the same ones", transform_again, 64, 1, 1.25},
    {"128^3, on the same ones", transform_again, LONGEST, 1, 1.25},
};

int main(int argc, char **argv)
{
    int size, dims[] = {0, 0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, 2, dims);
    columns = dims[0];
    rows = dims[1];
    require(lmi_is_power_of_two((size_t)size) && columns <= MOST_IN_A_LINE, "use a power of two of ranks, up to 256");
    size_t points = (size_t)LONGEST * LONGEST * LONGEST / (size_t)size;
    require((data = calloc(3 * points, sizeof *data)), "there is no memory");
    sent = data + points;
    received = sent + points;
    for (size_t i = 0; i < LMI_COUNT(roots); i++)
        roots[i] = cexp(-2 * M_PI * (double complex)I * (double)i / LONGEST);
    int over = compare_rows(table, LMI_COUNT(table), argc > 1 ? argv[1] : "");
    free(data);
    MPI_Finalize();
    return over > 0;
}
