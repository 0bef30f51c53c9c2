/* Talk among the ranks of a team that does not exist yet, over the host's allgather. Nothing here waits. */
#ifndef COLL_BOOTSTRAP_H
#define COLL_BOOTSTRAP_H

#include "lmngr/core/error.h"
#include <lmngr/coll.h>

/* Changes with anything that ranks send each other or share. */
enum { COLL_LAYOUT = 4 };

enum { COLL_REASON_BYTES = 384, COLL_REASON_PIECE = 64 };

struct coll_bootstrap {
    lmcoll_bootstrap host;
    int size;
    char *records; /* what the last gather brought, in rank order; this rank's own record follows them */
    size_t room;   /* for each rank */
    bool owns_records;
    bool broken; /* the host failed, so ranks can no longer agree */

    enum { COLL_GATHERING, COLL_AGREEING, COLL_SHARING_REASON } phase;
    lmngr_status status; /* of the host's allgather */
    void *request;
    int culprit;
    lmngr_status verdict;
    size_t shared;                                      /* of the culprit's reason */
    char reason[COLL_REASON_BYTES + COLL_REASON_PIECE]; /* this rank's own, until the culprit's replaces it */
    /* Enough to agree on a failure without allocating, which may be what failed. */
    _Alignas(max_align_t) char small[512];
};

/* Fails, without a word to the other ranks, only if the arguments give no way to reach them. */
lmngr_status coll_bootstrap_open(struct coll_bootstrap *bootstrap, const lmcoll_bootstrap *host, int size);
/* If a gather is still under way, its memory is left to the host. */
void coll_bootstrap_close(struct coll_bootstrap *bootstrap);

/* Whether the host may yet write to the records. */
static inline bool coll_bootstrap_is_busy(const struct coll_bootstrap *bootstrap)
{
    return bootstrap->status == LMNGR_PENDING;
}

/* Makes room for records of `len` bytes. Ranks must agree that it worked before they gather such. */
lmngr_status coll_bootstrap_reserve(struct coll_bootstrap *bootstrap, size_t len);
/* Whether there is room to agree, which is sure unless the team is large and memory has run out. */
bool coll_bootstrap_can_agree(const struct coll_bootstrap *bootstrap);

/* The place for this rank's record, which stays there until the next gather or agreement. */
void *coll_bootstrap_record(struct coll_bootstrap *bootstrap);
void coll_bootstrap_gather(struct coll_bootstrap *bootstrap, size_t len);

/* Gives every rank the status, and the last error, of the first rank whose own is a failure. */
void coll_bootstrap_agree(struct coll_bootstrap *bootstrap, lmngr_status own);

/* LMNGR_PENDING, and then the outcome of either. */
lmngr_status coll_bootstrap_test(struct coll_bootstrap *bootstrap);

#endif
