/* Making, changing, inspecting and destroying caches. */
#include "lmngr/rcache/cache.h"

#include "lmngr/core/options.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/releases.h"
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_NS = 2000000000 };

static lmngr_status no_cache(void)
{
    return LMI_FAIL(LMNGR_ERR_ARG, "the cache is NULL");
}

static lmngr_status read_limit(size_t given, enum lmi_option option, size_t *limit)
{
    lmngr_status status = given ? LMNGR_OK : lmi_option(option, &given);
    *limit = given ? given : SIZE_MAX;
    return status;
}

static lmngr_status configure(lmngr_rcache *cache, const lmngr_rcache_params *theirs)
{
    lmngr_rcache_params params;
    size_t leave_pinned = 0;
    lmngr_status status = lmi_read_struct(&params, sizeof params, theirs, "lmngr_rcache_params");
    if (status == LMNGR_OK && (params.flags & ~(size_t)(LMNGR_RCACHE_BY_HAND | LMNGR_RCACHE_UNPIN)))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_rcache_params.flags is %#zx; use only LMNGR_RCACHE_ bits", params.flags);
    if (status == LMNGR_OK)
        status = read_limit(params.max_bytes, LMI_OPT_RCACHE_MAX_BYTES, &cache->max_bytes);
    if (status == LMNGR_OK)
        status = read_limit(params.max_entries, LMI_OPT_RCACHE_MAX_ENTRIES, &cache->max_entries);
    if (status == LMNGR_OK)
        status = lmi_monitor_wanted(&cache->monitor_wanted);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_LEAVE_PINNED, &leave_pinned);
    cache->by_hand = params.flags & LMNGR_RCACHE_BY_HAND;
    cache->leave_pinned = leave_pinned && !(params.flags & LMNGR_RCACHE_UNPIN);
    return status;
}

lmngr_status lmngr_rcache_create(const lmngr_rcache_params *params, lmngr_rcache **cache)
{
    if (!cache)
        return LMI_FAIL(LMNGR_ERR_ARG, "the place for the new cache is NULL");
    lmngr_rcache *made = aligned_alloc(LMI_CACHE_LINE, sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a cache");
    memset(made, 0, sizeof *made);
    lmngr_status status = configure(made, params);
    if (status != LMNGR_OK) {
        free(made);
        return status;
    }
    pthread_mutex_init(&made->lock, NULL);
    made->epoch = lmi_fork_epoch();
    made->seen = lmi_releases_settle();
    for (size_t i = 0; i < CACHE_LANES; i++)
        made->lanes[i].cache = made;
    made->page_mask = (uint32_t)lmi_page_size() - 1;
    lmi_caches_add(made);
    *cache = made;
    return LMNGR_OK;
}

static size_t count_held(lmngr_rcache *cache)
{
    lmi_cache_lock(cache);
    size_t held = cache->retired_held;
    LMI_EACH_OVERLAP (place, &cache->index, 0, UINTPTR_MAX)
        held += lmi_entry_held(LMI_CONTAINER(place, struct entry, place));
    lmi_cache_unlock(cache);
    return held;
}

lmngr_status lmngr_rcache_destroy(lmngr_rcache *cache)
{
    if (!cache)
        return no_cache();
    size_t held = count_held(cache);
    if (held)
        return LMI_FAIL(LMNGR_ERR_STATE, "%zu of the cache's entries are still held; put them first", held);
    lmngr_status status = lmngr_rcache_flush(cache);
    if (status != LMNGR_OK)
        return status;
    lmi_caches_remove(cache);
    for (unsigned round = 0; cache->reapers;) /* in lmi_rcache_reclaim() */
        lmi_give_way(&round);
    for (size_t slot = 0; slot < LMNGR_MAX_CONTEXTS; slot++)
        if (cache->ncs[slot])
            lmi_nc_drop(cache->ncs[slot]);
    if (cache->monitor_epoch == lmi_fork_epoch())
        lmi_monitor_release();
    lmi_cache_free_shelves(cache);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
    return LMNGR_OK;
}

/* Ends a call that promises deregistration, some of which another thread may have taken on. */
static lmngr_status unlock_and_clean(lmngr_rcache *cache)
{
    lmi_cache_unlock_and_reap(cache);
    uint64_t deadline = cache->reapers ? lmi_now_ns() + PATIENCE_NS : 0;
    for (unsigned round = 0; cache->reapers && lmi_now_ns() < deadline;)
        lmi_give_way(&round);
    int refusal = atomic_exchange(&cache->refusal, 0);
    if (refusal)
        return LMI_FAIL(LMNGR_ERR_REGISTER,
                        "a context refused to deregister an entry (%s); its pages stay pinned, and the cache has "
                        "dropped it, so the call may be repeated",
                        strerror(refusal));
    return LMNGR_OK;
}

lmngr_status lmngr_rcache_append_nc(lmngr_rcache *cache, lmngr_nc *nc)
{
    if (!cache || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "the cache or the context to append is NULL");
    uint32_t present;
    lmi_cache_lock(cache);
    bool is_new = !select_contexts(cache, &nc, 1, &present);
    bool full = cache->contexts == UINT32_MAX;
    if (is_new && !full) {
        int slot = __builtin_ctz(~cache->contexts);
        lmi_nc_hold(nc);
        cache->ncs[slot] = nc;
        cache->contexts |= UINT32_C(1) << slot;
    }
    lmi_cache_unlock(cache);
    if (is_new && full)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a cache takes at most %d contexts; remove one first", LMNGR_MAX_CONTEXTS);
    return LMNGR_OK;
}

lmngr_status lmngr_rcache_remove_nc(lmngr_rcache *cache, lmngr_nc *nc)
{
    if (!cache || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "the cache or the context to remove is NULL");
    uint32_t bit;
    lmi_cache_lock(cache);
    if (!select_contexts(cache, &nc, 1, &bit)) {
        lmi_cache_unlock(cache);
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "the cache does not have that context");
    }
    unsigned slot = (unsigned)__builtin_ctz(bit);
    LMI_EACH_OVERLAP (place, &cache->index, 0, UINTPTR_MAX) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        if (entry->contexts & bit)
            lmi_entry_remove_context(cache, entry, slot);
    }
    cache->contexts &= ~bit;
    cache->ncs[slot] = NULL;
    lmngr_status status = unlock_and_clean(cache);
    lmi_nc_drop(nc);
    return status;
}

lmngr_status lmngr_rcache_find_all(lmngr_rcache *cache, const void *addr, size_t len, lmngr_reg **regs, size_t capacity,
                                   size_t *count)
{
    if (!cache || !count || (capacity && !regs))
        return LMI_FAIL(LMNGR_ERR_ARG, "the cache, or a place for what is found, is NULL");
    lmngr_status status = lmi_check_range(addr, len);
    if (status != LMNGR_OK)
        return status;
    bool settled = lmi_cache_settle(cache, PATIENCE_NS);
    size_t found = 0;
    lmi_cache_lock(cache);
    LMI_EACH_OVERLAP (place, &cache->index, (uintptr_t)addr, (uintptr_t)addr + len) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        /* A view's base stands for it, since any ticket of the view might count as a stable hold. */
        const struct view *view = view_of(entry);
        if (entry->stage != READY || (entry->guard == BY_MONITOR && !settled) ||
            (view && (view->parent || view->base->entry->stage == READY)))
            continue;
        if (found < capacity) {
            regs[found] = view ? view->base : entry->tickets; /* any lane's will do */
            regs[found]->state++;
        }
        found++;
    }
    lmi_cache_unlock(cache);
    *count = found;
    return LMNGR_OK;
}

void lmngr_rcache_delete(lmngr_reg *reg)
{
    if (!reg || !(reg->state & TICKET_HOLDS))
        return;
    lmngr_rcache *cache = reg->lane->cache;
    lmi_cache_lock(cache);
    struct entry *entry = view_of(reg->entry) ? view_of(reg->entry)->base->entry : reg->entry;
    lmi_views_retire_over(cache, entry);
    lmi_entry_retire(cache, entry);
    lmi_cache_unlock(cache);
}

lmngr_status lmngr_rcache_invalidate(lmngr_rcache *cache, const void *addr, size_t len)
{
    lmngr_status status = cache ? lmi_check_range(addr, len) : no_cache();
    if (status != LMNGR_OK)
        return status;
    lmi_cache_lock(cache);
    lmi_cache_invalidate(cache, (uintptr_t)addr, (uintptr_t)addr + len, 0);
    lmi_cache_unlock(cache);
    return LMNGR_OK;
}

lmngr_status lmngr_rcache_cleanup(lmngr_rcache *cache)
{
    if (!cache)
        return no_cache();
    lmi_cache_lock(cache);
    return unlock_and_clean(cache);
}

lmngr_status lmngr_rcache_flush(lmngr_rcache *cache)
{
    if (!cache)
        return no_cache();
    lmi_cache_lock(cache);
    LMI_EACH_OVERLAP (place, &cache->index, 0, UINTPTR_MAX)
        lmi_entry_retire(cache, LMI_CONTAINER(place, struct entry, place));
    return unlock_and_clean(cache);
}

lmngr_status lmngr_rcache_get_stats(lmngr_rcache *cache, lmngr_rcache_stats *stats)
{
    if (!cache)
        return no_cache();
    lmi_cache_lock(cache);
    lmngr_rcache_stats ours = {.entries = cache->entries,
                               .bytes = cache->bytes,
                               .misses = cache->misses,
                               .evictions = cache->evictions,
                               .invalidations = cache->invalidations,
                               .invalidated_held = cache->invalidated_held,
                               .overflows = cache->overflows,
                               .uncached = cache->misses - cache->verdicts[LMI_WATCHED],
                               .uncached_asked = cache->verdicts[LMI_NOT_WANTED],
                               .uncached_no_monitor = cache->verdicts[LMI_NO_MONITOR],
                               .uncached_not_private = cache->verdicts[LMI_NOT_PRIVATE],
                               .uncached_other_owner = cache->verdicts[LMI_OTHER_OWNER],
                               .uncached_watch_failed = cache->verdicts[LMI_WATCH_FAILED],
                               .uncached_busy = cache->verdicts[LMI_BUSY]};
    lmi_cache_unlock(cache);
    for (size_t i = 0; i < CACHE_LANES; i++)
        ours.hits += cache->lanes[i].hits;
    return lmi_write_struct(stats, &ours, sizeof ours, "lmngr_rcache_stats");
}
