/* Timing one piece of work through the host and through lmngr, in batches that alternate within one run. */
#ifndef BENCH_PMPI_COMPARE_H
#define BENCH_PMPI_COMPARE_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

/* clang-format off */
#define SIDE_FUNCTIONS(X)                                                                                              \
    X(Barrier) X(Allreduce) X(Bcast) X(Gather) X(Alltoall) X(Iallreduce) X(Wait) X(Waitall) X(Send) X(Recv)           \
    X(Alltoallv) X(Comm_dup) X(Comm_idup) X(Comm_split) X(Comm_create_group) X(Comm_free) X(Win_lock) X(Win_unlock)
/* clang-format on */

struct side {
    bool is_host;
#define MEMBER(name) __typeof__ (&MPI_##name)(name);
    SIDE_FUNCTIONS(MEMBER)
#undef MEMBER
};

struct row {
    const char *name;
    void (*once)(const struct side *side, size_t size);
    size_t size;
    int rounds;   /* in a batch */
    double limit; /* for lmngr's time over the host's, give or take 0.1 us */
};

/* Prints a line for each row whose name contains `filter`, and gives how many were over their limits. */
int compare_rows(const struct row *rows, size_t count, const char *filter);

#endif
