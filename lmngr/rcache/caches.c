/* What is done to all of the process's caches at once: making room, cleaning up and forking. */
#include "lmngr/core/fork.h"
#include "lmngr/rcache/cache.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/reclaim.h"
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Of enum ibv_fork_status. */
enum { VERBS_FORK_DISABLED = 0, VERBS_FORK_UNNEEDED = 2 };

static pthread_mutex_t caches_lock = PTHREAD_MUTEX_INITIALIZER; /* taken before any cache's lock */
static lmngr_rcache *caches;
static int (*verbs_fork_status)(void); /* ibv_is_fork_initialized, of rdma-core 35 */
static bool (*_Atomic other_room)(void);

void lmi_caches_add(lmngr_rcache *cache)
{
    int (*status)(void) = dlsym(RTLD_DEFAULT, "ibv_is_fork_initialized");
    pthread_mutex_lock(&caches_lock);
    verbs_fork_status = LMNGR_WITH_VERBS ? status : NULL; /* otherwise it could be unloaded */
    cache->next = caches;
    caches = cache;
    pthread_mutex_unlock(&caches_lock);
}

void lmi_caches_remove(lmngr_rcache *cache)
{
    pthread_mutex_lock(&caches_lock);
    lmngr_rcache **link = &caches;
    while (*link != cache)
        link = &(*link)->next;
    *link = cache->next;
    pthread_mutex_unlock(&caches_lock);
}

/* Reaps the first cache that has something dead, after `prepare` if that is given. */
static bool reap_one(void (*prepare)(lmngr_rcache *cache))
{
    struct harvest harvest = {0};
    pthread_mutex_lock(&caches_lock);
    for (lmngr_rcache *cache = caches; cache && !harvest.entries && !harvest.pins; cache = cache->next) {
        lmi_cache_lock(cache);
        if (prepare)
            prepare(cache);
        harvest = lmi_cache_unlock_with_dead(cache);
    }
    pthread_mutex_unlock(&caches_lock);
    return lmi_reap(harvest);
}

bool lmi_rcache_reclaim(void)
{
    bool (*give_back)(void) = other_room;
    return reap_one(lmi_cache_evict) || (give_back && give_back());
}

void lmi_reclaim_also(bool (*give_back)(void))
{
    other_room = give_back;
}

void lmi_rcache_cleanup_all(void)
{
    enum { MOST_ROUNDS = 1024 }; /* other threads may keep a cache supplied */
    for (int round = 0; round < MOST_ROUNDS && reap_one(NULL);)
        round++;
    struct lmi_reap_wait wait = {0};
    lmi_reap_await(&wait);
}

/* ---- Fork ---- */

static void show_to_child(const struct entry *entry, bool kernel_copies)
{
    if (entry->guard != BY_MONITOR && !(kernel_copies && entry->forkable))
        return;
    uintptr_t start = lmi_page_down(entry->place.start);
    madvise((void *)start, lmi_page_up(entry->place.end) - start, MADV_DOFORK);
}

/* With RDMAV_FORK_SAFE or ibv_fork_init(), libibverbs keeps registered pages from a child, and an idle entry's may be
 * the heap's by now. A kernel that copies pinned pages at a fork, as any with a monitor does, needs no such care. */
static void show_entries_to_child(lmngr_rcache *cache, bool kernel_copies)
{
    LMI_EACH_OVERLAP (place, &cache->index, 0, UINTPTR_MAX)
        show_to_child(LMI_CONTAINER(place, struct entry, place), kernel_copies);
    for (const struct entry *entry = cache->dead_entries; entry; entry = entry->next_dead)
        show_to_child(entry, kernel_copies);
}

static void before_fork(void)
{
    bool any_entries = false;
    pthread_mutex_lock(&caches_lock);
    for (lmngr_rcache *cache = caches; cache; cache = cache->next) {
        pthread_mutex_lock(&cache->lock);
        any_entries |= cache->entries > 0 && cache->contexts;
    }
    int status = any_entries && verbs_fork_status ? verbs_fork_status() : VERBS_FORK_DISABLED;
    if (status != VERBS_FORK_DISABLED || getenv("RDMAV_FORK_SAFE") || getenv("IBV_FORK_SAFE"))
        for (lmngr_rcache *cache = caches; cache; cache = cache->next)
            show_entries_to_child(cache, status == VERBS_FORK_UNNEEDED);
}

static void unlock_all(void)
{
    for (lmngr_rcache *cache = caches; cache; cache = cache->next)
        pthread_mutex_unlock(&cache->lock);
    pthread_mutex_unlock(&caches_lock);
}

/* Entries are forgotten at a cache's next use, since most children never come to that. */
static void in_child(void)
{
    for (lmngr_rcache *cache = caches; cache; cache = cache->next)
        cache->reapers = 0;
    lmi_pins_forget_in_child();
    unlock_all();
}

LMI_ON_FORK(LMI_FORK_CACHES, before_fork, unlock_all, in_child)
