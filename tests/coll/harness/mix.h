/* A seeded random mix of collectives, forms of call and subteams. */
#ifndef HARNESS_MIX_H
#define HARNESS_MIX_H

#include "job.h"
#include "trial.h"

enum { MIX_TEAMS = 3 };

struct mix {
    struct rank *self;
    size_t most_bytes;
    uint64_t seed; /* the same on all ranks */
    unsigned drawn;
    struct lmngr_mpool *mpool;
    struct lmngr_allocator *allocator;
    /* The first is the whole job. The others are NULL on ranks outside them. */
    struct mix_team {
        lmcoll_team *team;
        int rank, size;
    } teams[MIX_TEAMS];
};

/* Takes over `world`. With `shared_buffers`, some buffers come from an allocator of shared memory. */
void mix_open(struct mix *mix, struct rank *self, lmcoll_team *world, size_t most_bytes, bool shared_buffers);
void mix_close(struct mix *mix);

/* A few collectives, in flight together. Any 16 in a row are all different. */
void mix_round(struct mix *mix);

#endif
