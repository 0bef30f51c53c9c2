/* Registering within the limits: the cache's own, the pinned budget, and those that a context reveals by refusing. */
#include "lmngr/core/budget.h"
#include "lmngr/rcache/job.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/reclaim.h"
#include <errno.h>

/* Widening is bounded, or a buffer sent piece by piece would be registered again from its start for each piece. */
enum { WIDEN_FACTOR = 4, WIDEN_FREELY = 1024 * 1024 };

static size_t saturating_product(size_t a, size_t b)
{
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static size_t cache_cost(uint32_t contexts, size_t len)
{
    return saturating_product(len, (size_t)__builtin_popcount(contexts));
}

static size_t budget_cost(const struct job *job, uint32_t contexts, size_t len)
{
    size_t cost = 0;
    if (!job->adopted && job->memory.kind == LMNGR_MEMORY_HOST)
        EACH_SLOT (slot, contexts)
            cost += lmi_nc_pinned_cost(job->ncs[slot], len);
    return cost;
}

static bool fits(size_t used, size_t more, size_t limit)
{
    return more <= limit && used <= limit - more;
}

lmngr_status lmi_job_check_limits(const struct job *job, uint32_t contexts, size_t len)
{
    if (cache_cost(contexts, len) > job->cache->max_bytes)
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "%zu bytes over %d contexts can never fit the cache's limit of %zu; raise max_bytes or "
                        "LMNGR_RCACHE_MAX_BYTES, or register less at once",
                        cache_cost(contexts, len), __builtin_popcount(contexts), job->cache->max_bytes);
    size_t cost = budget_cost(job, contexts, len);
    lmngr_status status = cost ? lmi_budget_check(0, cost) : LMNGR_OK;
    if (status != LMNGR_ERR_EXHAUSTED)
        return status;
    /* Other threads change both figures, so the caches' share is read on both sides of the total. */
    size_t cached = lmi_pins_cost();
    size_t used = lmi_budget_used();
    cached = lmi_max(cached, lmi_pins_cost());
    return fits(used - lmi_min(used, cached), cost, lmi_budget_limit()) ? LMNGR_OK : status;
}

size_t lmi_job_max_reg_bytes(const struct job *job)
{
    size_t most = SIZE_MAX;
    EACH_SLOT (slot, job->request.contexts)
        most = lmi_min(most, job->ncs[slot]->ops.max_reg_bytes);
    return most;
}

size_t lmi_job_widest(const struct job *job)
{
    size_t len = lmi_page_up(job->request.end) - lmi_page_down(job->request.start);
    return lmi_min(lmi_max(saturating_product(len, WIDEN_FACTOR), WIDEN_FREELY), lmi_job_max_reg_bytes(job));
}

bool lmi_cache_shed(lmngr_rcache *cache)
{
    lmi_cache_lock(cache);
    lmi_cache_evict(cache);
    return lmi_cache_unlock_and_reap(cache);
}

/* One attempt's search for room. */
struct search {
    lmngr_rcache *cache;
    bool may_evict;
    struct lmi_reap_wait wait; /* marked before the attempt that found no room */
};

/* True if another attempt is worth making. Room may also be on its way from another thread's deregistration. */
static bool make_room(struct search *search, bool in_any_cache)
{
    if (!search->may_evict)
        return false;
    bool hopeful =
        lmi_cache_shed(search->cache) || (in_any_cache && lmi_rcache_reclaim()) || lmi_reap_await(&search->wait);
    lmi_reap_mark(&search->wait);
    return hopeful;
}

static bool try_reserve(lmngr_rcache *cache, struct entry *entry, size_t bytes)
{
    lmi_cache_lock(cache);
    bool room = fits(cache->bytes, bytes, cache->max_bytes) && (entry->counted || cache->entries < cache->max_entries);
    if (room) {
        cache->bytes += bytes;
        cache->entries += !entry->counted;
        entry->counted = true;
    }
    lmi_cache_unlock(cache);
    return room;
}

static lmngr_status reserve(struct search *search, struct entry *entry, size_t bytes, size_t cost)
{
    lmngr_rcache *cache = search->cache;
    /* The budget is charged segment by segment. Looking first spares the work of failing at the last context. */
    for (lmngr_status status; (status = lmi_budget_check(0, cost)) != LMNGR_OK;)
        if (status != LMNGR_ERR_EXHAUSTED || !make_room(search, true))
            return status;
    while (!try_reserve(cache, entry, bytes))
        if (!make_room(search, false))
            return LMI_FAIL(LMNGR_ERR_EXHAUSTED,
                            "the cache has no room now for %zu more bytes: %zu entries and %zu bytes are held; put "
                            "registrations back, or raise its max_entries or max_bytes",
                            bytes, (size_t)cache->entries, (size_t)cache->bytes);
    return LMNGR_OK;
}

/* Devices disagree on how to say "full", so this lists the errors that blame the request. */
static bool may_be_full(lmngr_status status, int error)
{
    if (status != LMNGR_ERR_REGISTER)
        return status == LMNGR_ERR_EXHAUSTED;
    return error != EFAULT && error != EACCES && error != EPERM && error != EINVAL && error != EOPNOTSUPP &&
           error != EBADF;
}

static lmngr_status add_pin(struct search *search, lmngr_nc *nc, const lmngr_region *region, struct pin **pins)
{
    struct pin *pin = lmi_pin_new(nc, region->len, lmi_min(region->len, nc->ops.max_reg_bytes));
    if (!pin)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the handles of %zu bytes", region->len);
    pin->next = *pins;
    *pins = pin;
    while (pin->segments * pin->segment_len < pin->len) {
        lmngr_status status = lmi_pin_extend(pin, region);
        if (status != LMNGR_OK && !(may_be_full(status, errno) && make_room(search, true)))
            return status;
    }
    return LMNGR_OK;
}

static lmngr_status add_pins(const struct job *job, struct search *search, const struct entry *entry, uint32_t contexts,
                             struct pin **pins)
{
    lmngr_region region = job->memory;
    if (region.fd >= 0)
        region.offset += entry->place.start - (uintptr_t)region.addr;
    region.addr = (void *)entry->place.start;
    region.len = entry_len(entry);
    region.access = entry->access;
    EACH_SLOT (slot, contexts) {
        lmngr_status status = add_pin(search, job->ncs[slot], &region, pins);
        if (status != LMNGR_OK)
            return status;
    }
    return LMNGR_OK;
}

lmngr_status lmi_job_pin(struct job *job, struct entry *entry, uint32_t contexts, bool may_evict, struct pin **pins)
{
    struct search search = {.cache = job->cache, .may_evict = may_evict};
    lmi_reap_mark(&search.wait);
    contexts &= ~job->lent;
    size_t bytes = cache_cost(contexts, entry_len(entry));
    lmngr_status status = job->lent && !contexts
                              ? LMNGR_OK
                              : reserve(&search, entry, bytes, budget_cost(job, contexts, entry_len(entry)));
    if (status != LMNGR_OK)
        return status;
    *pins = job->adopted;
    if (job->adopted) {
        job->adopted = NULL;
        return LMNGR_OK;
    }
    status = add_pins(job, &search, entry, contexts, pins);
    if (status == LMNGR_OK)
        status = lmi_job_pin_loans(job, entry_len(entry), pins);
    if (status != LMNGR_OK) {
        lmi_pins_free(job->cache, *pins);
        job->cache->bytes -= bytes;
    }
    return status;
}
