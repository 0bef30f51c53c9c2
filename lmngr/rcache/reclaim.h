#ifndef LMI_RECLAIM_H
#define LMI_RECLAIM_H

#include <stdbool.h>
#include <stdint.h>

/* Deregisters at least one idle entry of some cache, to make room in the pinned budget. False if there is none. */
bool lmi_rcache_reclaim(void);

/* Has every cache deregister the idle entries whose memory was released or recalled, on this thread. */
void lmi_rcache_cleanup_all(void);

/* Sets a second source of room: a function that gives back some registered memory that nobody uses, if there is any. */
void lmi_reclaim_also(bool (*give_back)(void));

/* One search for room. Zero it, and mark it before each attempt. */
struct lmi_reap_wait {
    uint64_t mark, deadline;
    unsigned retries;
};
void lmi_reap_mark(struct lmi_reap_wait *wait);
/* Waits for deregistrations, in any cache, that had not ended at the mark. False if there were none, or if the search
 * has gone on too long. */
bool lmi_reap_await(struct lmi_reap_wait *wait);

#endif
