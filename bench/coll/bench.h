/* lmcoll-bench times the drop-in and the host MPI side by side. */
#ifndef BENCH_H
#define BENCH_H

#include "lmngr/core/base.h"
#include <lmngr/coll.h>
#include <mpi.h>

enum { EXIT_USAGE = 2 };

/* clang-format off */
enum collective {
    BARRIER, BCAST, REDUCE, ALLREDUCE, GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV,
    REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCAN, EXSCAN, ALLTOALLW,
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV, NEIGHBOR_ALLTOALLW,
    COLLECTIVE_COUNT
};
/* clang-format on */

enum form { BLOCKING, NONBLOCKING, PERSISTENT, FORM_COUNT };

extern int rank, ranks;

/* All ranks call these. Rank 0 prints the message, and all exit. */
_Noreturn void quit(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool on_any_rank(bool condition);

/* ---- options.c ---- */

enum { MOST_DIMENSIONS = 4 };

struct options {
    enum { COMMAND_COMPARE, COMMAND_FLOOR, COMMAND_NATIVE, COMMAND_DERIVE, COMMAND_HALO, COMMAND_IN_FLIGHT } command;
    bool chosen[FORM_COUNT][COLLECTIVE_COUNT];
    size_t min_bytes, max_bytes, factor;
    long iterations, warmup; /* -1 leaves them to the size */
    long dimensions, test_calls;
    bool full, validate, csv, alloc_mem, overlap;
};

bool answer_help(int argc, char **argv);
struct options parse_options(int argc, char **argv);

/* ---- sides.c ---- */

/* X(blocking name, non-blocking name, the parameters that all three forms have) */
/* clang-format off */
#define SENT const void *, int, MPI_Datatype
#define SENT_V const void *, const int *, const int *, MPI_Datatype
#define SENT_W(displacement) const void *, const int *, const displacement *, const MPI_Datatype *
#define RECEIVED void *, int, MPI_Datatype
#define RECEIVED_V void *, const int *, const int *, MPI_Datatype
#define RECEIVED_W(displacement) void *, const int *, const displacement *, const MPI_Datatype *
#define REDUCED const void *, void *, int, MPI_Datatype, MPI_Op
#define SIDE_COLLECTIVES(X)                                                                                            \
    X(Barrier, Ibarrier, MPI_Comm)                                                                                     \
    X(Bcast, Ibcast, RECEIVED, int, MPI_Comm)                                                                          \
    X(Reduce, Ireduce, REDUCED, int, MPI_Comm)                                                                         \
    X(Allreduce, Iallreduce, REDUCED, MPI_Comm)                                                                        \
    X(Gather, Igather, SENT, RECEIVED, int, MPI_Comm)                                                                  \
    X(Gatherv, Igatherv, SENT, RECEIVED_V, int, MPI_Comm)                                                              \
    X(Scatter, Iscatter, SENT, RECEIVED, int, MPI_Comm)                                                                \
    X(Scatterv, Iscatterv, SENT_V, RECEIVED, int, MPI_Comm)                                                            \
    X(Allgather, Iallgather, SENT, RECEIVED, MPI_Comm)                                                                 \
    X(Allgatherv, Iallgatherv, SENT, RECEIVED_V, MPI_Comm)                                                             \
    X(Alltoall, Ialltoall, SENT, RECEIVED, MPI_Comm)                                                                   \
    X(Alltoallv, Ialltoallv, SENT_V, RECEIVED_V, MPI_Comm)                                                             \
    X(Reduce_scatter, Ireduce_scatter, const void *, void *, const int *, MPI_Datatype, MPI_Op, MPI_Comm)              \
    X(Reduce_scatter_block, Ireduce_scatter_block, REDUCED, MPI_Comm)                                                  \
    X(Scan, Iscan, REDUCED, MPI_Comm)                                                                                  \
    X(Exscan, Iexscan, REDUCED, MPI_Comm)                                                                              \
    X(Alltoallw, Ialltoallw, SENT_W(int), RECEIVED_W(int), MPI_Comm)                                                   \
    X(Neighbor_allgather, Ineighbor_allgather, SENT, RECEIVED, MPI_Comm)                                               \
    X(Neighbor_allgatherv, Ineighbor_allgatherv, SENT, RECEIVED_V, MPI_Comm)                                           \
    X(Neighbor_alltoall, Ineighbor_alltoall, SENT, RECEIVED, MPI_Comm)                                                 \
    X(Neighbor_alltoallv, Ineighbor_alltoallv, SENT_V, RECEIVED_V, MPI_Comm)                                           \
    X(Neighbor_alltoallw, Ineighbor_alltoallw, SENT_W(MPI_Aint), RECEIVED_W(MPI_Aint), MPI_Comm)
#define SIDE_HELPERS(X) X(Alloc_mem) X(Free_mem) X(Start) X(Test) X(Wait) X(Request_free)                                 \
    X(Isend) X(Irecv) X(Waitall) X(Comm_dup) X(Comm_free)
/* clang-format on */
#define COLLECTIVE_FIELDS(name, iname, ...)                                                                            \
    int (*(name))(__VA_ARGS__), (*(iname))(__VA_ARGS__, MPI_Request *),                                                \
        (*name##_init)(__VA_ARGS__, MPI_Info, MPI_Request *);
#define HELPER_FIELD(name) __typeof__(MPI_##name) *(name);

/* Each side has buffers of its own, so that what one does to their pages does not help the other. */
struct side {
    SIDE_COLLECTIVES(COLLECTIVE_FIELDS)
    SIDE_HELPERS(HELPER_FIELD)
    MPI_Comm world, grid;
    unsigned char *in, *out;
};

extern struct side ours, host;

/* Of this rank in the periodic grid, in the order of a neighbourhood collective's blocks. */
extern int neighbors[2 * MOST_DIMENSIONS], neighbor_count;

void sides_open(const struct options *options);
void sides_close(void);
void sides_allocate(size_t bytes, bool alloc_mem);
void sides_free(bool alloc_mem);
void refuse_if_forwarded(const char *name, enum form form);

/* ---- collectives.c ---- */

/* One form of one collective at one size. */
struct cell {
    enum collective collective;
    enum form form;
    int count; /* in one rank's block */
    int *counts, *displs;
    MPI_Aint *wide_displs;
    MPI_Datatype *types;
    MPI_Request *persistent; /* for each root in turn: ours, and then the host's */
};

const char *collective_name(enum collective collective, enum form form); /* lasts until the next call */
size_t collective_unit(enum collective collective);                      /* bytes in an element */
size_t collective_blocks(enum collective collective);                    /* in its longer buffer */

struct cell cell_create(enum collective collective, enum form form, size_t bytes);
void cell_destroy(struct cell *cell);
/* Starts a call that is not blocking. */
MPI_Request cell_start(const struct cell *cell, const struct side *side, int root);
/* Runs a call of any form to its end. */
void cell_call(const struct cell *cell, const struct side *side, int root);
void cell_touch(const struct cell *cell, const struct side *side, int root, long step);
bool cell_is_right(const struct cell *cell, const struct side *side, int root);

/* ---- timing.c ---- */

enum { BATCHES = 9 };

/* Something to time. `batch` makes so many calls and returns their nanoseconds. */
struct contender {
    uint64_t (*batch)(struct contender *self, long calls);
    void (*call)(const struct contender *self, int root); /* optional: stands in for cell_call() */
    const struct cell *cell;
    const struct side *side;
    bool validate, wrong; /* whether to check a result after each batch, and what that found */
    long step;
    long work, test_calls; /* of overlap.c */
    double batch_us[BATCHES];
    double avg_us, min_us, max_us; /* over the ranks, of each one's median batch */
};

struct contender contender_for(const struct cell *cell, const struct side *side, bool validate);

/* Times the contenders in alternating batches, and returns how many calls each made in them. */
long race(struct contender *contenders, int count, const struct options *options);

/* ---- overlap.c ---- */

struct overlap {
    double overall_us, compute_us, percent;
};

/* Measures how much of each side's call, whose time is in `pair`, hides behind as long a computation. */
void measure_overlap(const struct contender pair[2], const struct options *options, struct overlap overlaps[2]);

/* ---- compare.c, floor.c, native.c and tagged.c ---- */

int run_comparison(const struct options *options);
int run_floor(const struct options *options);
int run_native(const struct options *options);
int run_derive(const struct options *options);
int run_halo(const struct options *options);
int run_in_flight(const struct options *options);

/* A team of all ranks, whom MPI only introduces. */
lmcoll_team *native_team(size_t flags);
/* Ends the job unless a call to lmngr has succeeded. */
void check(lmngr_status status);

/* Prints each time and its ratio to the first. */
void print_ratios(const struct contender *contenders, const char *const *names, int count, const char *heading,
                  bool csv);

#endif
