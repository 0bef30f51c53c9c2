/* lmcoll-bench times the drop-in and the host MPI side by side. */
#ifndef BENCH_H
#define BENCH_H

#include "lmngr/core/base.h"
#include <lmngr/coll.h>
#include <mpi.h>

enum { EXIT_USAGE = 2, COLLECTIVE_COUNT = LMCOLL_EXSCAN + 1 };

extern int rank, ranks;

/* All ranks call these. Rank 0 prints the message, and all exit. */
_Noreturn void quit(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool on_any_rank(bool condition);

/* ---- options.c ---- */

enum { COMMAND_ALL = COLLECTIVE_COUNT, COMMAND_FLOOR };

struct options {
    int command; /* a collective, or one of the above */
    size_t min_bytes, max_bytes, factor;
    long iterations, warmup; /* -1 leaves them to the size */
    bool full, validate, csv, alloc_mem;
};

bool answer_help(int argc, char **argv);
struct options parse_options(int argc, char **argv);

/* ---- sides.c ---- */

/* clang-format off */
#define SIDE_COLLECTIVES(X)                                                                                            \
    X(Barrier) X(Bcast) X(Reduce) X(Allreduce) X(Gather) X(Gatherv) X(Scatter) X(Scatterv) X(Allgather) X(Allgatherv)  \
    X(Alltoall) X(Alltoallv) X(Reduce_scatter) X(Reduce_scatter_block) X(Scan) X(Exscan)
#define SIDE_FUNCTIONS(X) SIDE_COLLECTIVES(X) X(Alloc_mem) X(Free_mem)
/* clang-format on */
#define SIDE_FIELD(name) __typeof__(MPI_##name) *(name);

/* Each side has buffers of its own, so that what one does to their pages does not help the other. */
struct side {
    const char *name;
    SIDE_FUNCTIONS(SIDE_FIELD)
    unsigned char *in, *out;
};

extern struct side ours, host;

void sides_find(void);
void sides_allocate(size_t bytes, bool alloc_mem);
void sides_free(bool alloc_mem);
void refuse_if_forwarded(const char *collective);

/* ---- collectives.c ---- */

/* One collective at one size. */
struct cell {
    lmcoll_collective collective;
    int count; /* in one rank's block */
    int *counts, *displs;
};

const char *collective_name(lmcoll_collective collective);
size_t collective_unit(lmcoll_collective collective);   /* bytes in an element */
size_t collective_blocks(lmcoll_collective collective); /* in its longer buffer */

struct cell cell_create(lmcoll_collective collective, size_t bytes);
void cell_destroy(struct cell *cell);
void cell_call(const struct cell *cell, const struct side *side, int root);
void cell_touch(const struct cell *cell, const struct side *side, int root, long step);
bool cell_is_right(const struct cell *cell, const struct side *side, int root);

/* ---- timing.c ---- */

enum { BATCHES = 9 };

/* Something to time. `batch` makes so many calls and returns their nanoseconds. */
struct contender {
    uint64_t (*batch)(struct contender *self, long calls);
    const struct cell *cell;
    const struct side *side;
    bool validate, wrong; /* whether to check a result after each batch, and what that found */
    long step;
    double batch_us[BATCHES];
    double avg_us, min_us, max_us; /* over the ranks, of each one's median batch */
};

struct contender contender_for(const struct cell *cell, const struct side *side, bool validate);

/* Times the contenders in alternating batches, and returns how many calls each made in them. */
long race(struct contender *contenders, int count, const struct options *options);

/* ---- compare.c and floor.c ---- */

int run_comparison(const struct options *options);
int run_floor(const struct options *options);

#endif
