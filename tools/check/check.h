/* lmngr-check: checks a cluster's rails and collectives, and times lmngr beside the host MPI. */
#ifndef TOOLS_CHECK_H
#define TOOLS_CHECK_H

#include "lmngr/core/options.h"
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
#define CHECK_FUNCTIONS(X)                                                                                             \
    X(Barrier) X(Bcast) X(Reduce) X(Allreduce) X(Gather) X(Gatherv) X(Scatter) X(Scatterv) X(Allgather) X(Allgatherv)  \
    X(Alltoall) X(Alltoallv) X(Reduce_scatter) X(Reduce_scatter_block) X(Scan) X(Exscan)                               \
    X(Ibarrier) X(Ibcast) X(Ireduce) X(Iallreduce) X(Igather) X(Igatherv) X(Iscatter) X(Iscatterv) X(Iallgather)       \
    X(Iallgatherv) X(Ialltoall) X(Ialltoallv) X(Ireduce_scatter) X(Ireduce_scatter_block) X(Iscan) X(Iexscan)          \
    X(Comm_dup) X(Comm_split) X(Comm_split_type) X(Comm_free) X(Test) X(Wait)
/* clang-format on */

/* lmngr's functions, or the host's own. All that the check needs for itself goes to the host's. */
struct side {
#define FIELD(name) __typeof__(MPI_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    CHECK_FUNCTIONS(FIELD)
#undef FIELD
};

extern struct side ours, host;
extern int rank, ranks, nodes;
extern bool is_crowded;  /* some machine has more ranks than cores for them */
extern MPI_Comm leaders; /* each node's first rank; MPI_COMM_NULL on the others */

/* Ends the job if there is no memory. */
void *allocate(size_t bytes);

/* findings.c. Only rank 0's findings are printed. */
void start_watchdog(size_t limit_ms);
/* Begins a step, which ends the job with `remedy` if it outlasts the limit. */
__attribute__((format(printf, 2, 3))) void step(const char *remedy, const char *format, ...);
__attribute__((format(printf, 2, 3))) void failed(const char *remedy, const char *format, ...);
/* A function that gave a wrong result, and so must be left to the host in all jobs. */
void insist_on_forwarding(const char *function);
/* A function, or some of its sizes, that the host runs faster on so many nodes. `sizes` may be empty. */
void suggest_forwarding(const char *function, const char *sizes);
/* Prints the findings, and gives the exit status. */
int conclude(bool timed_everything);

/* network.c. Collective. */
void check_network(void);

/* collectives.c */
enum { COLLECTIVES = 16 };

struct call {
    int collective;
    bool is_posted; /* the non-blocking form, and then MPI_Wait */
    int count;      /* of the vector, or of one rank's block */
    int root;
    uint32_t *in, *out;
    int *counts, *displs;
};

const char *function_name(const struct call *call);
bool has_data(int collective);
bool rules_take_sizes(int collective);
/* How many times `count` elements its largest buffer has. */
size_t blocks_of(int collective);
void prepare_call(struct call *call);
int run_call(const struct side *side, const struct call *call);
bool is_right(const struct call *call);

/* timing.c. Collective. False if it had to stop early. */
bool check_collectives(size_t largest);

#endif
