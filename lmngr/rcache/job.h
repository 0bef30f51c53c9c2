/* One get or insert that could not be served without the lock. */
#ifndef LMI_JOB_H
#define LMI_JOB_H

#include "lmngr/rcache/cache.h"
#include "lmngr/rcache/owned.h"

struct job {
    lmngr_rcache *cache;
    struct request request;
    enum guard guard;
    enum lmi_verdict verdict;          /* anything but LMI_WATCHED leaves no entry behind */
    struct lmi_owned owned;            /* what backs the memory; fd is -1 if nothing is known to */
    lmngr_nc *ncs[LMNGR_MAX_CONTEXTS]; /* held, in the slots of request.contexts */
    struct pin *adopted;               /* an insert's registration, until an entry has it */
};

#define EACH_SLOT(slot, contexts)                                                                                      \
    for (uint32_t left_ = (contexts), slot; left_ && ((slot) = (uint32_t)__builtin_ctz(left_), true);                  \
         left_ &= left_ - 1)

/* LMNGR_ERR_LIMIT if `len` bytes in these contexts can never fit, or LMNGR_ERR_EXHAUSTED if no eviction would help. */
lmngr_status lmi_job_check_limits(const struct job *job, uint32_t contexts, size_t len);

/* The most bytes worth registering for the request, when it is widened to an entry that is already there. */
size_t lmi_job_widest(const struct job *job);

/* The most bytes that each of the request's contexts takes in one registration. */
size_t lmi_job_max_reg_bytes(const struct job *job);

/* Makes the pins of a held entry for those contexts, and counts them against the cache's limits. */
lmngr_status lmi_job_pin(struct job *job, struct entry *entry, uint32_t contexts, bool may_evict, struct pin **pins);

/* Deregisters at least one idle entry of the cache, if it has any. */
bool lmi_cache_shed(lmngr_rcache *cache);

#endif
