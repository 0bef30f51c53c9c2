/* One collective on 32-bit words, in which each rank describes its buffers in a way of its own. Every word of every
 * buffer, gaps included, is compared with what scalar code says. */
#ifndef TESTS_MPI_TRIAL_H
#define TESTS_MPI_TRIAL_H

#include "tests/mpi/harness.h"
#include <lmngr/coll.h>

enum { MOST_RANKS = 16, GRAIN = 6 };

/* How a buffer is described. Those from CONTIGUOUS on need blocks that are multiples of GRAIN. */
enum style { PLAIN, STRIDED, BACKWARDS, FROM_BOTTOM, CONTIGUOUS, VECTOR, PERMUTED, ONE_ELEMENT, STYLES, ANY_STYLE };

/* The same on all ranks, but for `style`. */
struct trial {
    lmcoll_collective collective;
    MPI_Comm comm;
    int root;
    bool in_place;
    int words; /* in a block; the v-forms vary it from nothing to this */
    bool user_op;
    bool typed; /* an alltoallv is called as an alltoallw */
    enum form form;
    enum style style;
    uint64_t seed;
};

void run_trial(const struct trial *trial);

/* The same in two halves. The datatypes and the operation are freed in between, unless the call is persistent. */
struct run *begin_trial(const struct trial *trial);
MPI_Request *request_of(struct run *run);
void finish_trial(struct run *run);

/* A trial of up to `most_words`, drawn from a state that the communicator's ranks share. */
struct trial random_trial(uint64_t *state, MPI_Comm comm, int most_words);

/* An allreduce and a broadcast, which only the right team gets right. */
void use_comm(MPI_Comm comm, uint64_t seed);

/* ---- mixes.c ---- */

/* The program's own messages cross a collective, and a wildcard receive must get those and none of ours. One from
 * any rank could also get what a rank that is ahead sends in MPI_Intercomm_create. */
void run_across_messages(const struct trial *trial, bool from_any);

enum { MOST_IN_FLIGHT = 12 };

/* Finishes runs in an order of this rank's own, until `most` are left. */
void finish_down_to(struct run **runs, int *count, int most, uint64_t *own_state);

#endif
