/* Talk among the ranks of a team that does not exist yet, over the host's allgather. */
#ifndef COLL_EXCHANGE_H
#define COLL_EXCHANGE_H

#include "lmngr/core/error.h"
#include <lmngr/coll.h>

/* Changes with anything that ranks send each other or share. */
enum { COLL_LAYOUT = 1 };

struct coll_exchange {
    lmcoll_bootstrap host;
    int rank, size;
    char *records; /* what the last gather brought, in rank order */
    size_t room;   /* for each rank */
    bool broken;   /* the host failed, so ranks can no longer agree */
    /* Enough to agree on a failure without allocating, which may be what failed. */
    _Alignas(max_align_t) char small[32 * 1024];
};

/* Fails, without a word to the other ranks, only if the arguments give no way to reach them. */
lmngr_status coll_exchange_open(struct coll_exchange *exchange, const lmcoll_bootstrap *bootstrap, int rank, int size);
void coll_exchange_close(struct coll_exchange *exchange);

/* Makes room for records of `len` bytes. Ranks must agree that it worked before they gather such. */
lmngr_status coll_exchange_reserve(struct coll_exchange *exchange, size_t len);

lmngr_status coll_gather(struct coll_exchange *exchange, const void *record, size_t len);

/* Gives every rank the status, and the last error, of the first rank whose own is a failure. */
lmngr_status coll_agree(struct coll_exchange *exchange, lmngr_status own);

#endif
