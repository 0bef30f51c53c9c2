/* One get or insert that could not be served without the lock. */
#ifndef LMI_JOB_H
#define LMI_JOB_H

#include "lmngr/rcache/cache.h"

struct job {
    lmngr_rcache *cache;
    struct request request;
    enum guard guard;
    enum lmi_verdict verdict;                    /* anything but LMI_WATCHED leaves no entry behind */
    lmngr_region memory;                         /* what the range lies in; addr is NULL if nothing is known of it */
    struct lmi_range mappings;                   /* those to watch */
    bool forkable;                               /* as its owner says */
    bool described;                              /* by the caller, or by the holder of a view around it */
    bool viewed;                                 /* its result will be the base of a view */
    bool donated;                                /* that base is another view's */
    lmngr_nc *ncs[LMNGR_MAX_CONTEXTS];           /* held, in the slots of request.contexts */
    struct pin *adopted;                         /* an insert's registration, until an entry has it */
    uint32_t lent;                               /* the slots of `loans` */
    struct lmi_share *loans[LMNGR_MAX_CONTEXTS]; /* held */
    uint64_t loans_seen;                         /* the journal's clock before they were found */
};

#define EACH_SLOT(slot, contexts)                                                                                      \
    for (uint32_t left_ = (contexts), slot; left_ && ((slot) = (uint32_t)__builtin_ctz(left_), true);                  \
         left_ &= left_ - 1)

/* stable.c */
/* Entered with the lock and a spare ticket, and lets go of it. */
lmngr_status lmi_job_get(struct job *job, lmngr_reg **reg);
/* Hands out a view of a held entry, or the entry itself if it needs none. A failure ends the hold. */
lmngr_status lmi_job_view(struct job *job, lmngr_reg *base, lmngr_reg **reg);

/* Under the lock, for a job that describes device memory: drops the entries that take its range for anything else. */
void lmi_job_claim_device_range(const struct job *job);

/* miss.c */
/* These two are entered as lmi_job_get() is. */
lmngr_status lmi_job_hit(const struct job *job, struct entry *entry, lmngr_reg **reg);
lmngr_status lmi_job_find_or_register(struct job *job, lmngr_reg **reg);
void lmi_job_describe(struct job *job, const lmngr_region *memory);

/* borrow.c */
/* Under the lock: holds what pools and allocators lend that covers the request. True if that serves every context. */
bool lmi_job_borrow(struct job *job);
/* Under the lock: false if any of that has been recalled since. */
bool lmi_job_loans_stand(const struct job *job);
/* Fits a new entry's range and rights to the loans. */
void lmi_job_fit_loans(const struct job *job, struct entry *entry);
/* Adds a pin for each loan, which the job then no longer holds. */
lmngr_status lmi_job_pin_loans(struct job *job, size_t len, struct pin **pins);
void lmi_job_return_loans(struct job *job);

/* room.c */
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
