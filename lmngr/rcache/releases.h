/* The process's journal of released memory. The monitor, the wrappers and allocators write it, and each cache
 * reads it at its own pace. A writer waits only for other writers, and none of them allocates, frees or unmaps. */
#ifndef LMI_RELEASES_H
#define LMI_RELEASES_H

#include "lmngr/core/process.h"
#include "lmngr/core/ranges.h"
#include <semaphore.h>
#include <stdatomic.h>

enum { LMI_RELEASES_AT_ONCE = 16, LMI_ALARM_DEPTH = 32 };

struct lmi_release {
    uintptr_t start, end;
};

/* Twice the number of releases so far, plus one while a writer is at work. A reader that has caught up with this
 * value knows of every release whose call has returned. */
extern __attribute__((visibility("hidden"))) _Atomic uint64_t lmi_release_clock;

/* Differs between a process and its forked child, where the journal also appears to have overflowed. Never 0. */
static inline unsigned lmi_fork_epoch(void)
{
    return lmi_fork_count() + 1;
}

/* At most LMI_RELEASES_AT_ONCE adds go between a begin and its end. */
void lmi_releases_begin(void);
void lmi_releases_add(uintptr_t start, uintptr_t end);
void lmi_releases_end(void);

/* All three in one. */
void lmi_releases_announce(uintptr_t start, uintptr_t end);

/* Makes caches drop their entries over memory that stays as it is, so no watch is told. */
void lmi_releases_recall(uintptr_t start, uintptr_t end);

/* The clock, once any writer now at work has finished. */
uint64_t lmi_releases_settle(void);

/* The release that followed the even clock value `at`. False if it has been overwritten. */
bool lmi_releases_read(uint64_t at, struct lmi_release *release);

/* A range that writers mark themselves, so that it is never affected by an overflow of the journal. */
struct lmi_alarm {
    struct lmi_range range;
    atomic_bool rang;
    sem_t *bell;  /* posted at each release; may be NULL */
    size_t count; /* of releases not yet taken; beyond the depth, the whole range counts as released */
    struct lmi_release releases[LMI_ALARM_DEPTH];
};

void lmi_alarm_set(struct lmi_alarm *alarm);
void lmi_alarm_cancel(struct lmi_alarm *alarm);
size_t lmi_alarm_take(struct lmi_alarm *alarm, struct lmi_release releases[LMI_ALARM_DEPTH]);

/* One step of a wait for another thread, which may need this core. *round starts at 0. */
void lmi_give_way(unsigned *round);

#endif
