/* How the ranks of a new group meet through PyTorch's store. */
#ifndef LMTORCH_RENDEZVOUS_H
#define LMTORCH_RENDEZVOUS_H

#include "hosts/torch/group.h"

enum { LMTORCH_MOST_PARENTS = 4 };

/* What each rank first tells the others. */
struct lmtorch_greeting {
    uint64_t random;
    /* Groups whose connections the new group could share, and the sender's rank in each. Unused ids are 0. */
    struct {
        uint64_t id;
        int64_t rank;
    } parents[LMTORCH_MOST_PARENTS];
};

struct lmtorch_rendezvous {
    const lmtorch_group_params *params;
    uint64_t session; /* the same on all ranks, and in no other meeting; never 0 */
    lmcoll_bootstrap bootstrap;

    pthread_t caller;
    unsigned rounds;
    const void *send;
    void *recv;
    size_t len;
    /* Of the first allgather that failed, since a team's creation reports that in its own words. */
    lmngr_status failure;
    char error[LMI_ERROR_BYTES];
};

/* Never 0. */
uint64_t lmtorch_hash(const void *bytes, size_t len);

/* Gathers all ranks' greetings, and sets `session` and `bootstrap`. It fills in own->random. */
lmngr_status lmtorch_meet(struct lmtorch_rendezvous *meeting, const lmtorch_group_params *params,
                          struct lmtorch_greeting *own, struct lmtorch_greeting *all);

#endif
