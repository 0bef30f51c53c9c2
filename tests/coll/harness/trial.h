/* One collective with its buffers, and what they must hold afterwards. */
#ifndef HARNESS_TRIAL_H
#define HARNESS_TRIAL_H

#include "values.h"

struct lmngr_allocator;

enum { COLLECTIVES = LMCOLL_EXSCAN + 1 };
extern const char *const collective_names[COLLECTIVES];

bool collective_reduces(lmcoll_collective collective);

/* The longest vector or block with which no buffer passes `most_bytes`. */
size_t longest_block(lmcoll_collective collective, int ranks, size_t most_bytes);

/* What all ranks agree on. */
struct shape {
    lmcoll_collective collective;
    int ranks, root;
    struct element element;
    size_t count; /* in a v-collective, about the largest */
    bool in_place;
    uint64_t seed;
};

/* No buffer passes about `most_bytes`. Lengths are often at or beside one where the library changes its method. */
struct shape shape_draw(lmcoll_collective collective, int ranks, size_t most_bytes, uint64_t *seed);

/* `count` bytes, which a reduction adds. */
struct shape shape_of_bytes(lmcoll_collective collective, int ranks, size_t count);

struct buffer {
    uint8_t *memory, *wanted; /* both of `len` bytes, guards included */
    size_t len, start;
    struct lmngr_allocator *allocator;
    size_t *counts;    /* one for each rank, in elements */
    ptrdiff_t *displs; /* from `start` */
};

struct trial {
    struct shape shape;
    int rank;
    lmcoll_args args;
    lmcoll_user_op user_op;
    struct buffer send, recv;
    size_t unit;  /* bytes in what this rank calls an element */
    bool is_idle; /* this rank may leave the call out */
    unsigned pass;
};

/* `seed` decides what is this rank's own affair: alignment, displacements, junk, and which buffers come from
 * `allocator`, if there is one. */
struct trial *trial_create(const struct shape *shape, int rank, uint64_t seed, struct lmngr_allocator *allocator);
void trial_destroy(struct trial *trial);

/* Each call puts new data in the buffers. */
void trial_fill(struct trial *trial);
void trial_check(const struct trial *trial, lmngr_status status);

/* Overwrites the buffers, which shows a peer that still reads them after the call has ended. */
void trial_spoil(struct trial *trial);

/* Creates, fills, runs, checks and destroys. */
void trial_run(lmcoll_team *team, const struct shape *shape, int rank, int passes);

#endif
