#include "lmngr/rcache/share.h"

#include "lmngr/core/fork.h"
#include "lmngr/rcache/reclaim.h"
#include "lmngr/rcache/releases.h"
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct lmi_ranges listed;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

/* The child has neither the registrations nor, as a rule, the memory. */
static void forget_all(void)
{
    while (listed.root) {
        LMI_CONTAINER(listed.root, struct lmi_share, range)->listed = false;
        lmi_ranges_remove(&listed, listed.root);
    }
    unlock();
}

LMI_ON_FORK(LMI_FORK_LEAVES, lock, unlock, forget_all)

lmngr_status lmi_share_register(lmngr_nc *nc, const lmngr_region *region, struct lmi_share **share)
{
    struct lmi_share *made = malloc(sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to record a registration with context \"%s\"", nc->name);
    uintptr_t start = (uintptr_t)region->addr;
    *made = (struct lmi_share){
        .nc = nc, .region = *region, .range = {.start = start, .end = start + region->len}, .holders = 1};
    lmngr_status status = lmi_nc_register(nc, region, &made->handle);
    if (status == LMNGR_OK)
        *share = made;
    else
        free(made);
    return status;
}

void lmi_share_list(struct lmi_share *share, lmngr_watch *watch, uint64_t generation)
{
    lock();
    share->watch = watch;
    share->generation = generation;
    share->listed = true;
    lmi_ranges_insert(&listed, &share->range);
    unlock();
}

void lmi_share_withdraw(struct lmi_share *share)
{
    lock();
    bool borrowed = share->listed && share->holders > 1;
    if (share->listed)
        lmi_ranges_remove(&listed, &share->range);
    share->listed = false;
    unlock();
    if (borrowed) {
        lmi_releases_recall(share->range.start, share->range.end);
        lmi_rcache_cleanup_all();
    }
}

struct lmi_share *lmi_share_find(const lmngr_nc *nc, uintptr_t start, uintptr_t end, unsigned access)
{
    struct lmi_share *found = NULL;
    lock();
    LMI_EACH_CONTAINING (range, &listed, start, end) {
        struct lmi_share *share = LMI_CONTAINER(range, struct lmi_share, range);
        if (share->nc == nc && !(access & ~share->region.access) &&
            !(share->watch && lmngr_watch_released(share->watch))) {
            found = share;
            found->holders++;
            break;
        }
    }
    unlock();
    return found;
}

lmngr_status lmi_share_drop(struct lmi_share *share)
{
    if (--share->holders > 0)
        return LMNGR_OK;
    lmngr_status status = lmi_nc_deregister_region(share->nc, share->handle, &share->region);
    free(share);
    return status;
}
