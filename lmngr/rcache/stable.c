/* Stable holds, and gets inside them: finding a view that serves, or making one. See views.c. */
#include "lmngr/rcache/job.h"
#include "lmngr/rcache/mappings.h"
#include <stdlib.h>

/* How many of the views around a request are tried, so that a get costs the same among thousands. */
enum { MOST_CANDIDATES = 32 };

/* The views that contain a request. */
struct survey {
    struct view *serving; /* one to hand out as it is */
    struct view *around;
    struct view *donor; /* one whose base has registrations that will do */
};

/* Narrows the range to the part of the base that one handle of each context covers, along with the request. */
static bool narrow_to_base(const struct entry *base, const struct request *request, struct lmi_range *range)
{
    range->start = lmi_max(range->start, base->place.start);
    range->end = lmi_min(range->end, base->place.end);
    if (!base->split || (request->start == base->place.start && request->end == base->place.end))
        return true;
    for (const struct pin *pin = base->pins; pin; pin = pin->next) {
        uintptr_t start = request->start - (request->start - base->place.start) % pin->segment_len;
        range->start = lmi_max(range->start, start);
        range->end = lmi_min(range->end, start + pin->segment_len);
    }
    return request->end <= range->end;
}

static bool can_donate(const struct view *view, const struct request *request)
{
    const struct entry *base = view->base->entry;
    struct lmi_range range = view->entry.place;
    return !(request->contexts & ~view->entry.contexts) &&
           serves(request, base->place.start, base->place.end, entry_traits(base) & ~(uint32_t)TRAIT_SPLIT) &&
           narrow_to_base(base, request, &range);
}

static bool can_serve(const struct job *job, const struct view *view)
{
    const struct request *request = &job->request;
    const struct lmi_range *place = &view->entry.place;
    return !(request->contexts & ~view->entry.contexts) &&
           serves(request, place->start, place->end, entry_traits(&view->entry)) &&
           (!is_stable(request) || touches_every_page(job->cache, request, place->start, place->end));
}

/* A view that an earlier request for the same pages left. Missing it only costs another view. */
static struct view *find_twin(const struct job *job)
{
    const struct request *request = &job->request;
    const struct lmi_range before = {.start = request->flags & LMNGR_GET_EXACT ? request->start
                                                                               : lmi_page_down(request->start)};
    const struct lmi_range *after = &before;
    struct lmi_range *place;
    for (int seen = 0; seen < MOST_CANDIDATES &&
                       (place = lmi_ranges_next_containing(&job->cache->index, request->start, request->end, after));
         seen++, after = place) {
        struct view *view = view_of(LMI_CONTAINER(place, struct entry, place));
        if (view && can_serve(job, view))
            return view;
    }
    return NULL;
}

/* Inner views may be many and overlap, so it stops at the first donor, which is nearly always the outermost. Only a
 * find, which cannot register instead, goes through them all. */
static struct survey survey(const struct job *job)
{
    const struct request *request = &job->request;
    struct survey found = {0};
    if (job->cache->views == 0)
        return found;
    bool may_reuse = !(request->flags & LMNGR_GET_UNCACHED);
    if (may_reuse && (found.around = found.serving = find_twin(job)))
        return found;
    size_t seen = 0;
    LMI_EACH_CONTAINING (place, &job->cache->index, request->start, request->end) {
        struct view *view = view_of(LMI_CONTAINER(place, struct entry, place));
        if (!view)
            continue;
        found.around = found.around ? found.around : view;
        if (may_reuse && can_donate(view, request))
            return (struct survey){can_serve(job, view) ? view : NULL, view, view};
        if (++seen == MOST_CANDIDATES && !(request->flags & LMNGR_GET_FIND))
            break;
    }
    return found;
}

static bool is_same_device_memory(const struct view *view, const lmngr_region *memory)
{
    if (!view || view->memory.kind != memory->kind)
        return false;
    return memory->kind != LMNGR_MEMORY_DMABUF ||
           (view->memory.fd == memory->fd &&
            (uintptr_t)view->memory.addr - view->memory.offset == (uintptr_t)memory->addr - memory->offset);
}

void lmi_job_claim_device_range(const struct job *job)
{
    lmngr_rcache *cache = job->cache;
    const struct request *request = &job->request;
    if (is_same_device_memory(survey(job).around, &job->memory))
        return;
    LMI_EACH_OVERLAP (place, &cache->index, request->start, request->end) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        if (entry->stage == READY && !is_same_device_memory(view_of(entry), &job->memory))
            lmi_entry_retire(cache, entry);
    }
}

static bool describes(const lmngr_region *memory, const struct request *request)
{
    uintptr_t start = (uintptr_t)memory->addr;
    return start && start <= request->start && request->end <= start + memory->len;
}

static void shape(const struct job *job, struct view *view, const struct view *around)
{
    const struct request *request = &job->request;
    const struct entry *base = view->base->entry;
    struct entry *entry = &view->entry;
    entry->place.start = lmi_page_down(request->start);
    entry->place.end = lmi_page_up(request->end);
    if (around && !is_stable(request) && around->base->entry == base) /* a segment of a long one */
        entry->place = around->entry.place;
    narrow_to_base(base, request, &entry->place);
    entry->split = base->split && request->start == base->place.start && request->end == base->place.end;
    entry->wider = base->wider || entry_len(entry) != entry_len(base);
    entry->access = base->access;
    entry->guard = BY_STABLE_HOLD;
    for (const struct pin *pin = base->pins; pin; pin = pin->next) {
        uint32_t slot;
        if (select_contexts(job->cache, &pin->nc, 1, &slot))
            entry->contexts |= slot;
    }
}

/* Under the lock, with a spare ticket. The view takes over the hold on its base. */
static lmngr_reg *open_view(const struct job *job, struct view *view, lmngr_reg *base, struct view *around)
{
    lmngr_rcache *cache = job->cache;
    struct view *parent = around && around->parent ? around->parent : around;
    *view = (struct view){.base = base, .parent = parent, .memory = job->described ? job->memory : (lmngr_region){0}};
    shape(job, view, around);
    if (parent)
        LIST_INSERT_HEAD(&parent->children, view, sibling);
    if (is_device_view(view)) {
        view->device_place = view->entry.place;
        lmi_ranges_insert(&cache->devices, &view->device_place);
    }
    cache->views++;
    lmngr_reg *ticket = lmi_entry_begin(cache, &view->entry, &job->request);
    lmi_entry_attach(cache, &view->entry, NULL);
    lmi_hint_add(cache, &job->request, ticket);
    lmi_view_review(cache, view);
    return ticket;
}

lmngr_status lmi_job_view(struct job *job, lmngr_reg *base, lmngr_reg **reg)
{
    lmngr_rcache *cache = job->cache;
    struct view *view = malloc(sizeof *view);
    lmngr_status status = view ? lmi_cache_lock_with_spare(cache) : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an entry");
    if (status != LMNGR_OK) {
        free(view);
        lmngr_rcache_put(base);
        return status;
    }
    /* Afresh, since the lock was let go. Whichever view contains the request now vouches for it from now on. */
    struct view *around = survey(job).around;
    bool is_trusted = base->entry->stage == READY && base->entry->guard != BY_MONITOR && !job->described;
    bool wanted = job->donated || (!is_trusted && (around || is_stable(&job->request)));
    *reg = wanted ? open_view(job, view, base, around) : base;
    lmi_cache_unlock_and_reap(cache);
    if (!wanted)
        free(view);
    return LMNGR_OK;
}

lmngr_status lmi_job_get(struct job *job, lmngr_reg **reg)
{
    lmngr_rcache *cache = job->cache;
    struct survey found = survey(job);
    if (found.serving)
        return lmi_job_hit(job, &found.serving->entry, reg);
    if (found.around && !job->described && describes(&found.around->memory, &job->request))
        lmi_job_describe(job, &found.around->memory);
    if (job->memory.kind == LMNGR_MEMORY_HOST &&
        lmi_ranges_next(&cache->devices, job->request.start, job->request.end, NULL)) {
        lmi_cache_unlock_and_reap(cache);
        return LMI_FAIL(LMNGR_ERR_STATE,
                        "the %zu bytes at %p overlap device memory that is held, and lie in no one hold that the cache "
                        "still trusts; split the range, or describe it with lmngr_rcache_get_region()",
                        (size_t)(job->request.end - job->request.start), (void *)job->request.start);
    }
    job->viewed = is_stable(&job->request) || (found.around && !(job->request.flags & LMNGR_GET_UNCACHED));
    if (!job->viewed)
        return lmi_job_find_or_register(job, reg);
    lmngr_reg *base = found.donor ? found.donor->base : NULL;
    lmngr_status status = LMNGR_OK;
    if (base) {
        base->state++;
        job->donated = true;
        count_one(&cache->lanes[job->request.lane].hits);
        lmi_cache_unlock_and_reap(cache);
    } else {
        status = lmi_job_find_or_register(job, &base);
    }
    return status == LMNGR_OK ? lmi_job_view(job, base, reg) : status;
}
