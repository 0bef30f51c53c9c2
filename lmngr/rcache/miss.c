/* A get that no hint served: look in the index, add contexts to an entry, or build a new one. */
#include "lmngr/rcache/job.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/owned.h"
#include "lmngr/rcache/releases.h"
#include <stdlib.h>

/* While other threads keep releasing watched memory, registering afresh is quicker than waiting. A find must wait. */
enum { GET_PATIENCE_NS = 500000, FIND_PATIENCE_NS = 2000000000, CROWD_EVICTIONS = 8 };

static bool uses_monitor(const lmngr_rcache *cache)
{
    return cache->monitor_epoch == lmi_fork_epoch();
}

static bool join_monitor(lmngr_rcache *cache)
{
    if (uses_monitor(cache))
        return true;
    if (!cache->monitor_wanted || !lmi_monitor_acquire())
        return false;
    if (atomic_exchange(&cache->monitor_epoch, lmi_fork_epoch()) == lmi_fork_epoch())
        lmi_monitor_release();
    return true;
}

bool lmi_cache_settle(lmngr_rcache *cache, uint64_t patience_ns)
{
    return !uses_monitor(cache) || lmi_monitor_await_quiet(patience_ns);
}

lmngr_status lmi_read_get_params(lmngr_get_params *ours, const lmngr_get_params *theirs)
{
    lmngr_status status = lmi_read_struct(ours, sizeof *ours, theirs, "lmngr_get_params");
    if (status == LMNGR_OK && ours->nc_count && !ours->ncs)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_get_params.nc_count is %zu, but ncs is NULL", ours->nc_count);
    return status;
}

static lmngr_status check_request(const void *addr, size_t len, unsigned access, size_t flags)
{
    if (access == 0 || (access & ~LMI_KNOWN_ACCESS))
        return LMI_FAIL(LMNGR_ERR_ARG, "the access is %#x; give one or more of the LMNGR_ACCESS_ bits", access);
    if (flags & ~(size_t)(LMNGR_GET_EXACT | LMNGR_GET_UNCACHED | LMNGR_GET_FIND | LMNGR_GET_STABLE))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_get_params.flags is %#zx; use only the LMNGR_GET_ bits", flags);
    if ((flags & LMNGR_GET_UNCACHED) && (flags & LMNGR_GET_FIND))
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_GET_UNCACHED always registers and LMNGR_GET_FIND never does; pick one");
    return lmi_check_range(addr, len);
}

static bool is_host(const struct job *job)
{
    return job->memory.kind == LMNGR_MEMORY_HOST;
}

/* A registration that carries the description must not outlive it, so it leaves no entry but a view. */
void lmi_job_describe(struct job *job, const lmngr_region *memory)
{
    job->memory = *memory;
    job->described = true;
    if (job->verdict != LMI_NOT_WANTED)
        job->verdict = LMI_NOT_PRIVATE;
}

static lmngr_status begin_job(struct job *job, lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                              size_t flags, lmngr_reg **reg)
{
    if (!cache || !reg)
        return LMI_FAIL(LMNGR_ERR_ARG, "the cache, or the place for the registration, is NULL");
    lmngr_status status = check_request(addr, len, access, flags);
    if (status != LMNGR_OK)
        return status;
    uintptr_t start = (uintptr_t)addr;
    *job = (struct job){.cache = cache,
                        .request = {start, start + len, access, (unsigned)flags, 0, lmi_cache_lane()},
                        .guard = cache->by_hand ? BY_HAND : BY_MONITOR,
                        .memory = {.struct_size = sizeof job->memory, .fd = -1}};
    struct lmi_owned owned;
    if (lmi_owned_find(start, start + len, &owned)) {
        job->guard = BY_OWNER;
        job->memory.addr = (void *)owned.range.start;
        job->memory.len = owned.range.end - owned.range.start;
        job->memory.fd = owned.fd;
        job->memory.offset = owned.offset;
        job->memory.kind = owned.kind;
        job->forkable = owned.forkable;
    }
    if (flags & LMNGR_GET_UNCACHED)
        job->verdict = LMI_NOT_WANTED;
    else if (job->guard == BY_MONITOR &&
             !lmi_cache_settle(cache, flags & LMNGR_GET_FIND ? FIND_PATIENCE_NS : GET_PATIENCE_NS))
        job->verdict = lmi_monitor_running() ? LMI_BUSY : LMI_NO_MONITOR;
    return LMNGR_OK;
}

/* Takes the lock, with a spare ticket, and settles which contexts the job needs. */
static lmngr_status lock_for(struct job *job, lmngr_nc *const *ncs, size_t count)
{
    lmngr_status status = lmi_cache_lock_with_spare(job->cache);
    if (status != LMNGR_OK)
        return status;
    if (!select_contexts(job->cache, ncs, count, &job->request.contexts)) {
        lmi_cache_unlock(job->cache);
        return LMI_FAIL(LMNGR_ERR_ARG, "the cache lacks a context that was named; append it first");
    }
    EACH_SLOT (slot, job->request.contexts)
        job->ncs[slot] = job->cache->ncs[slot];
    return LMNGR_OK;
}

static void each_context(const struct job *job, void (*act)(lmngr_nc *nc))
{
    EACH_SLOT (slot, job->request.contexts)
        act(job->ncs[slot]);
}

/* An entry that serves the request, or else one that would with more contexts. */
static struct entry *look_up(const struct job *job)
{
    const struct request *request = &job->request;
    struct entry *partial = NULL;
    bool exact = request->flags & LMNGR_GET_EXACT;
    const struct lmi_range before = {.start = exact ? request->start : 0}, *after = &before;
    for (struct lmi_range *place;
         (place = lmi_ranges_next_containing(&job->cache->index, request->start, request->end, after)) &&
         (!exact || place->end == request->end);
         after = place) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        bool is_lent = entry->guard == BY_LENDER;
        if (entry->stage != READY || !(is_lent || (entry->guard == job->guard && job->verdict == LMI_WATCHED)) ||
            !serves(request, place->start, place->end, entry_traits(entry)))
            continue;
        if (!(request->contexts & ~entry->contexts))
            return entry;
        if (!is_lent && !(request->flags & LMNGR_GET_FIND) && (entry->split || entry_len(entry) <= lmi_job_widest(job)))
            partial = entry;
    }
    return partial;
}

/* Whether a new entry for the job could stand in for this one, if its range were wide enough. */
static bool can_replace(const struct job *job, const struct entry *entry)
{
    return entry->stage == READY && !entry->exact && entry->guard == job->guard &&
           !(entry->access & ~job->request.access) && !(entry->contexts & ~job->request.contexts);
}

/* Only pages of live entries are added. The event of a purge comes before its pages go, so other pages might be
 * pinned just before they are dropped, with no event to follow. No page gains rights that it did not have. */
static bool widen(const struct job *job, struct lmi_range *range)
{
    uintptr_t start = range->start, end = range->end;
    LMI_EACH_OVERLAP (place, &job->cache->index, start, end) {
        const struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        uintptr_t low = lmi_min(range->start, place->start), high = lmi_max(range->end, place->end);
        if (can_replace(job, entry) && entry->access == job->request.access && high - low <= lmi_job_widest(job)) {
            range->start = low;
            range->end = high;
        }
    }
    return range->start != start || range->end != end;
}

static void absorb(const struct job *job, const struct entry *wide)
{
    LMI_EACH_OVERLAP (place, &job->cache->index, wide->place.start, wide->place.end) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        if (entry != wide && can_replace(job, entry) && wide->place.start <= place->start &&
            place->end <= wide->place.end)
            lmi_entry_retire(job->cache, entry);
    }
}

/* Registers a held entry with those contexts, and hands it out. A failure ends the hold. */
static lmngr_status complete(struct job *job, lmngr_reg *ticket, uint32_t contexts, bool may_evict, lmngr_reg **reg)
{
    lmngr_rcache *cache = job->cache;
    struct entry *entry = ticket->entry;
    struct pin *pins = NULL;
    bool registers = !job->adopted && (!job->lent || job->lent != contexts);
    lmngr_status status = lmi_job_pin(job, entry, contexts, may_evict, &pins);
    lmi_cache_lock(cache);
    bool is_new = entry->stage == BUILDING;
    if (status == LMNGR_OK) {
        lmi_entry_attach(cache, entry, pins);
        cache->misses += registers;
        cache->verdicts[job->viewed ? LMI_WATCHED : job->verdict] += registers;
        if (entry->stage == READY && is_new && !entry->exact && !is_stable(&job->request))
            absorb(job, entry);
        if (entry->stage == READY)
            lmi_hint_add(cache, &job->request, ticket);
        *reg = ticket;
    } else if (is_new) {
        lmi_entry_retire(cache, entry);
    }
    lmi_cache_unlock_and_reap(cache);
    if (status != LMNGR_OK)
        lmngr_rcache_put(ticket);
    return status;
}

static void shape(const struct job *job, struct entry *entry)
{
    const struct request *request = &job->request;
    size_t most = job->adopted ? SIZE_MAX : lmi_job_max_reg_bytes(job);
    uintptr_t start = lmi_page_down(request->start), end = lmi_page_up(request->end);
    if (job->memory.addr) {
        start = lmi_max(start, (uintptr_t)job->memory.addr);
        end = lmi_min(end, (uintptr_t)job->memory.addr + job->memory.len);
    }
    /* Rounding must not make a range that fits one registration need two. */
    entry->exact = (request->flags & LMNGR_GET_EXACT) || end - start > most;
    entry->place.start = entry->exact ? request->start : start;
    entry->place.end = entry->exact ? request->end : end;
    entry->access = request->access;
    entry->guard = job->guard;
    entry->forkable = is_host(job) && (job->guard == BY_HAND || job->forkable);
    if (job->lent)
        lmi_job_fit_loans(job, entry);
    entry->split = entry_len(entry) > most;
}

/* Watches a new entry's memory, or else makes it an uncached one. False if it was widened and must be given up. */
static bool guard(struct job *job, struct entry *entry, bool widened, uint64_t retirements)
{
    enum lmi_verdict verdict = job->verdict;
    struct lmi_range checked = {.start = job->request.start, .end = job->request.end};
    if (verdict == LMI_WATCHED && job->guard == BY_MONITOR)
        verdict = lmi_span_add(&entry->span, &entry->place, &checked, &job->mappings);
    if (verdict == LMI_WATCHED && !widened)
        return true;
    lmi_cache_lock(job->cache);
    /* Had a neighbour gone before our span was there, its pages might be unwatched. */
    bool watched = verdict == LMI_WATCHED && job->cache->retirements == retirements;
    if (!watched)
        lmi_entry_retire(job->cache, entry);
    lmi_cache_unlock(job->cache);
    if (!widened)
        job->verdict = verdict;
    return watched || !widened;
}

/* *widened says whether it may be, and then whether it was. A widened entry evicts nothing. */
static lmngr_status build(struct job *job, const struct entry *shaped, bool *widened, lmngr_reg **reg)
{
    lmngr_rcache *cache = job->cache;
    struct entry *entry = malloc(sizeof *entry);
    lmngr_status status =
        entry ? lmi_cache_lock_with_spare(cache) : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an entry");
    if (status != LMNGR_OK) {
        free(entry);
        return status;
    }
    *entry = *shaped;
    *widened = *widened && widen(job, &entry->place);
    lmngr_reg *ticket = lmi_entry_begin(cache, entry, &job->request);
    if (!lmi_job_loans_stand(job))
        lmi_entry_retire(cache, entry);
    uint64_t retirements = cache->retirements;
    lmi_cache_unlock(cache);
    if (!guard(job, entry, *widened, retirements)) {
        lmngr_rcache_put(ticket);
        return LMNGR_ERR_STATE;
    }
    return complete(job, ticket, job->request.contexts, !*widened, reg);
}

static enum lmi_verdict prepare_to_watch(struct job *job)
{
    if (!job->cache->monitor_wanted)
        return LMI_NO_MONITOR;
    enum lmi_verdict verdict = lmi_span_check(job->request.start, job->request.end, &job->mappings);
    if (verdict == LMI_WATCHED && !join_monitor(job->cache))
        return LMI_NO_MONITOR;
    for (int i = 0; verdict == LMI_WATCHED && i < CROWD_EVICTIONS && lmi_spans_crowded(); i++)
        lmi_cache_shed(job->cache);
    return verdict;
}

static lmngr_status make_entry(struct job *job, lmngr_reg **reg)
{
    struct entry shaped = {.stage = BUILDING};
    shape(job, &shaped);
    bool is_known = job->guard == BY_OWNER || job->guard == BY_LENDER || !is_host(job);
    lmngr_status status = is_known ? LMNGR_OK : lmi_check_mapped(job->request.start, job->request.end);
    if (status == LMNGR_OK)
        status = lmi_job_check_limits(job, job->request.contexts & ~job->lent, entry_len(&shaped));
    if (status != LMNGR_OK)
        return status;
    if (job->verdict == LMI_WATCHED && job->guard == BY_MONITOR)
        job->verdict = prepare_to_watch(job);
    /* Stable holds may overlap by the thousand, and each keeps its own entry whatever is merged. */
    bool widened = job->verdict == LMI_WATCHED && !shaped.exact && job->guard != BY_LENDER && !is_stable(&job->request);
    status = build(job, &shaped, &widened, reg);
    if (status != LMNGR_OK && widened) {
        widened = false;
        status = build(job, &shaped, &widened, reg);
    }
    return status;
}

/* Entered with the lock, which it lets go of. */
static lmngr_status register_missing(struct job *job, struct entry *partial, lmngr_reg **reg)
{
    lmngr_reg *ticket = partial ? lmi_entry_hold(job->cache, partial, &job->request) : NULL;
    uint32_t missing = partial ? job->request.contexts & ~partial->contexts : 0;
    each_context(job, lmi_nc_hold);
    lmi_cache_unlock_and_reap(job->cache);
    lmngr_status status = LMNGR_ERR_NOT_FOUND;
    if (partial && lmi_job_check_limits(job, job->request.contexts, entry_len(partial)) == LMNGR_OK)
        status = complete(job, ticket, missing, true, reg);
    else
        lmngr_rcache_put(ticket);
    if (status != LMNGR_OK)
        status = make_entry(job, reg);
    lmi_job_return_loans(job);
    each_context(job, lmi_nc_drop);
    return status;
}

lmngr_status lmi_job_hit(const struct job *job, struct entry *entry, lmngr_reg **reg)
{
    lmngr_rcache *cache = job->cache;
    *reg = lmi_entry_hold(cache, entry, &job->request);
    lmi_hint_add(cache, &job->request, *reg);
    count_one(&cache->lanes[job->request.lane].hits);
    lmi_cache_unlock_and_reap(cache);
    return LMNGR_OK;
}

lmngr_status lmi_job_find_or_register(struct job *job, lmngr_reg **reg)
{
    const struct request *request = &job->request;
    bool may_reuse = job->verdict != LMI_NOT_WANTED;
    struct entry *entry = may_reuse ? look_up(job) : NULL;
    if (entry && !(request->contexts & ~entry->contexts))
        return lmi_job_hit(job, entry, reg);
    bool all_lent = may_reuse && lmi_job_borrow(job);
    if (all_lent || !(request->flags & LMNGR_GET_FIND)) {
        lmngr_status status = register_missing(job, job->lent ? NULL : entry, reg);
        if (status == LMNGR_OK && all_lent)
            count_one(&job->cache->lanes[request->lane].hits);
        return status;
    }
    lmi_cache_unlock_and_reap(job->cache);
    lmi_job_return_loans(job);
    return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "no entry covers the %zu bytes at %p with that access",
                    (size_t)(request->end - request->start), (void *)request->start);
}

lmngr_status lmi_cache_miss(lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                            const lmngr_get_params *params, lmngr_reg **reg)
{
    struct job job;
    lmngr_status status = begin_job(&job, cache, addr, len, access, params->flags, reg);
    if (status == LMNGR_OK)
        status = lock_for(&job, params->ncs, params->nc_count);
    return status == LMNGR_OK ? lmi_job_get(&job, reg) : status;
}

static lmngr_status begin_region_job(struct job *job, lmngr_rcache *cache, const lmngr_region *theirs, size_t flags,
                                     lmngr_region *ours, lmngr_reg **reg)
{
    if (!theirs)
        return LMI_FAIL(LMNGR_ERR_ARG, "the region is NULL");
    lmngr_status status = lmi_read_struct(ours, sizeof *ours, theirs, "lmngr_region");
    ours->struct_size = sizeof *ours;
    if (status == LMNGR_OK)
        status = lmi_region_check_kind(ours);
    return status == LMNGR_OK ? begin_job(job, cache, ours->addr, ours->len, ours->access, flags, reg) : status;
}

lmngr_status lmngr_rcache_get_region(lmngr_rcache *cache, const lmngr_region *region, const lmngr_get_params *params,
                                     lmngr_reg **reg)
{
    lmngr_get_params wanted;
    lmngr_region memory;
    struct job job;
    lmngr_status status = lmi_read_get_params(&wanted, params);
    if (status == LMNGR_OK)
        status = begin_region_job(&job, cache, region, wanted.flags | LMNGR_GET_STABLE, &memory, reg);
    if (status == LMNGR_OK)
        status = lock_for(&job, wanted.ncs, wanted.nc_count);
    if (status != LMNGR_OK)
        return status;
    if (memory.kind != LMNGR_MEMORY_HOST || memory.fd >= 0)
        lmi_job_describe(&job, &memory);
    if (memory.kind != LMNGR_MEMORY_HOST)
        lmi_job_claim_device_range(&job);
    return lmi_job_get(&job, reg);
}

struct adoption {
    lmngr_nc *nc;
    void *handle;
    void (*release)(void *arg, void *handle);
    void *arg;
};

static lmngr_status adopt(struct job *job, const lmngr_region *region, const struct adoption *given, lmngr_reg **reg)
{
    struct lmi_share *share = malloc(sizeof *share);
    struct pin *pin = job->adopted = share ? lmi_pin_new(given->nc, region->len, region->len) : NULL;
    if (!pin) {
        free(share);
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an entry");
    }
    *share = (struct lmi_share){.handle = given->handle, .nc = given->nc, .region = *region};
    pin->origin = ADOPTED;
    pin->shares[pin->segments++] = share;
    lmngr_status status = make_entry(job, reg);
    if (job->adopted)
        lmi_pins_free(job->cache, pin);
    if (status == LMNGR_OK && job->viewed)
        status = lmi_job_view(job, *reg, reg);
    if (status == LMNGR_OK) { /* only now, since a failure leaves the handle with the caller */
        pin->release = given->release;
        pin->arg = given->arg;
    }
    return status;
}

static lmngr_status insert(lmngr_rcache *cache, const lmngr_region *region, const struct adoption *given, size_t flags,
                           lmngr_reg **reg)
{
    if (!region || !given->nc || !given->handle)
        return LMI_FAIL(LMNGR_ERR_ARG, "the region, context or handle to insert is NULL");
    lmngr_region memory;
    struct job job;
    lmngr_status status = begin_region_job(&job, cache, region, LMNGR_GET_EXACT | flags, &memory, reg);
    if (status == LMNGR_OK)
        status = lock_for(&job, &given->nc, 1);
    if (status != LMNGR_OK)
        return status;
    job.viewed = is_stable(&job.request);
    if (memory.kind != LMNGR_MEMORY_HOST) {
        lmi_job_describe(&job, &memory);
        lmi_job_claim_device_range(&job);
    } else if (job.viewed) { /* so that a failure leaves no entry with the handle */
        job.verdict = LMI_NOT_WANTED;
    }
    lmi_cache_unlock_and_reap(cache);
    lmngr_reg *made;
    status = adopt(&job, &memory, given, &made);
    if (status == LMNGR_OK)
        *reg = made;
    return status;
}

lmngr_status lmngr_rcache_insert(lmngr_rcache *cache, const lmngr_region *region, lmngr_nc *nc, void *handle,
                                 void (*release)(void *arg, void *handle), void *arg, lmngr_reg **reg)
{
    return insert(cache, region, &(struct adoption){nc, handle, release, arg}, 0, reg);
}

lmngr_status lmngr_rcache_insert_stable(lmngr_rcache *cache, const lmngr_region *region, lmngr_nc *nc, void *handle,
                                        void (*release)(void *arg, void *handle), void *arg, lmngr_reg **reg)
{
    return insert(cache, region, &(struct adoption){nc, handle, release, arg}, LMNGR_GET_STABLE, reg);
}
