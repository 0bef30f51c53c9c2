#include "lmngr/rcache/owned.h"

#include "lmngr/core/fork.h"
#include "lmngr/rcache/releases.h"
#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct lmi_ranges set;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

LMI_ON_FORK(LMI_FORK_LEAVES, lock, unlock, unlock)

void lmi_owned_add(struct lmi_owned *owned)
{
    lock();
    lmi_ranges_insert(&set, &owned->range);
    unlock();
}

void lmi_owned_remove(struct lmi_owned *owned)
{
    lock();
    lmi_ranges_remove(&set, &owned->range);
    unlock();
    lmi_releases_announce(owned->range.start, owned->range.end);
}

bool lmi_owned_find(uintptr_t start, uintptr_t end, struct lmi_owned *found)
{
    lock();
    struct lmi_range *range = lmi_ranges_next_containing(&set, start, end, NULL);
    bool holds = range;
    if (holds)
        *found = *LMI_CONTAINER(range, struct lmi_owned, range);
    unlock();
    return holds;
}
