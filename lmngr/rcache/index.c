/* The life of entries and their tickets, under the cache's lock. Nothing here allocates, frees or deregisters. */
#include "lmngr/rcache/cache.h"
#include "lmngr/rcache/releases.h"

/* A time later than every put so far, and earlier than every put to come. */
static uint64_t tick(lmngr_rcache *cache)
{
    for (uint64_t left = cache->lanes_used; left; left &= left - 1)
        cache->clock = lmi_max(cache->clock, cache->lanes[__builtin_ctzll(left)].clock);
    cache->clock++;
    for (uint64_t left = cache->lanes_used; left; left &= left - 1)
        atomic_store_explicit(&cache->lanes[__builtin_ctzll(left)].clock, cache->clock, memory_order_relaxed);
    return cache->clock;
}

/* Its release pairs with take() in hit.c. */
static void open_ticket(const lmngr_rcache *cache, lmngr_reg *ticket)
{
    const struct entry *entry = ticket->entry;
    atomic_store_explicit(&ticket->contexts, entry->contexts, memory_order_release);
    bool lingers = entry->guard == BY_STABLE_HOLD ? !(ticket->traits & TRAIT_STABLE) : cache->leave_pinned;
    atomic_fetch_or_explicit(&ticket->state,
                             TICKET_OPEN | (entry->stage == READY ? TICKET_USABLE : 0) | (lingers ? TICKET_LINGERS : 0),
                             memory_order_release);
}

/* Stops hits, and returns how many tickets are held. The last put of each of those will come to lmi_ticket_idle(). */
static size_t close_tickets(struct entry *entry)
{
    size_t busy = 0;
    EACH_TICKET (ticket, entry) {
        busy += (atomic_fetch_and(&ticket->state, ~(TICKET_OPEN | TICKET_USABLE | TICKET_LINGERS)) & TICKET_HOLDS) != 0;
        atomic_fetch_add(&ticket->state, TICKET_GENERATION);
    }
    return busy;
}

/* A lane takes spares a page at a time, or the prefetcher would take lines from the other lanes' cores. */
static lmngr_reg *take_spare(lmngr_rcache *cache, struct lane *lane)
{
    enum { BATCH = 64 };
    if (!lane->spares) {
        lmngr_reg *last = lane->spares = cache->spares;
        for (int count = 1; count < BATCH && last->next; count++)
            last = last->next;
        cache->spares = last->next;
        last->next = NULL;
    }
    lmngr_reg *ticket = lane->spares;
    lane->spares = ticket->next;
    return ticket;
}

static lmngr_reg *new_ticket(lmngr_rcache *cache, struct entry *entry, unsigned lane, uint32_t traits)
{
    lmngr_reg *ticket = take_spare(cache, &cache->lanes[lane]);
    ticket->next = entry->tickets;
    entry->tickets = ticket;
    ticket->entry = entry;
    ticket->lane = &cache->lanes[lane];
    atomic_store_explicit(&ticket->start, entry->place.start, memory_order_relaxed);
    atomic_store_explicit(&ticket->end, entry->place.end, memory_order_relaxed);
    atomic_store_explicit(&ticket->traits, traits, memory_order_relaxed);
    atomic_store_explicit(&ticket->last_put, 0, memory_order_relaxed);
    if (!(cache->lanes_used >> lane & 1)) {
        cache->lanes_used |= UINT64_C(1) << lane;
        ticket->lane->clock = cache->clock;
    }
    open_ticket(cache, ticket);
    return ticket;
}

lmngr_reg *lmi_entry_hold(lmngr_rcache *cache, struct entry *entry, const struct request *request)
{
    uint32_t traits = entry_traits(entry) | (entry->guard == BY_STABLE_HOLD && is_stable(request) ? TRAIT_STABLE : 0U);
    lmngr_reg *ticket = entry->tickets;
    while (ticket && (ticket->lane != &cache->lanes[request->lane] || ticket->traits != traits ||
                      (ticket->state & TICKET_HOLDS) > TICKET_HOLDS / 2))
        ticket = ticket->next;
    if (!ticket)
        ticket = new_ticket(cache, entry, request->lane, traits);
    atomic_fetch_add(&ticket->state, 1);
    return ticket;
}

lmngr_reg *lmi_entry_begin(lmngr_rcache *cache, struct entry *entry, const struct request *request)
{
    entry->epoch = cache->epoch;
    entry->stage = BUILDING;
    lmi_ranges_insert(&cache->index, &entry->place);
    return lmi_entry_hold(cache, entry, request);
}

bool lmi_entry_held(const struct entry *entry)
{
    EACH_TICKET (ticket, entry)
        if (ticket->state & TICKET_HOLDS)
            return true;
    return false;
}

static void bury_pin(lmngr_rcache *cache, struct pin *pin)
{
    pin->next = cache->dead_pins;
    cache->dead_pins = pin;
}

static void bury(lmngr_rcache *cache, struct entry *entry)
{
    for (lmngr_reg *ticket = entry->tickets, *next; ticket; ticket = next) {
        next = ticket->next;
        ticket->next = cache->spares;
        cache->spares = ticket;
    }
    for (struct pin *pin = entry->pins, *next; pin; pin = next) {
        next = pin->next;
        bury_pin(cache, pin);
    }
    entry->next_dead = cache->dead_entries;
    cache->dead_entries = entry;
    struct view *view = view_of(entry);
    if (is_device_view(view))
        lmi_ranges_remove(&cache->devices, &view->device_place);
    uint64_t state = view ? lmi_ticket_end_hold(view->base) : 0;
    if (lmi_was_last_hold(state))
        lmi_ticket_idle(cache, view->base, state);
}

static void retire_closed(lmngr_rcache *cache, struct entry *entry, size_t busy)
{
    lmi_ranges_remove(&cache->index, &entry->place);
    if (entry->stage == READY)
        lmi_ranges_remove(&cache->ages, &entry->age);
    entry->stage = RETIRED;
    entry->busy = busy;
    cache->retirements++;
    if (busy)
        cache->retired_held++;
    else
        bury(cache, entry);
    if (view_of(entry))
        lmi_view_retired(cache, view_of(entry));
}

void lmi_entry_retire(lmngr_rcache *cache, struct entry *entry)
{
    if (entry->stage != RETIRED && entry->epoch == cache->epoch)
        retire_closed(cache, entry, close_tickets(entry));
}

void lmi_ticket_idle(lmngr_rcache *cache, lmngr_reg *ticket, uint64_t state)
{
    struct entry *entry = ticket->entry;
    if (state & TICKET_OPEN) {
        /* Nothing kept the ticket from being recycled meanwhile, but these steps suit any entry. */
        if (!(ticket->state & TICKET_OPEN))
            return;
        if (view_of(entry))
            lmi_view_review(cache, view_of(entry));
        else if (!cache->leave_pinned && !lmi_entry_held(entry))
            lmi_entry_retire(cache, entry);
    } else if (entry->epoch == cache->epoch && --entry->busy == 0) {
        cache->retired_held--;
        bury(cache, entry);
    }
}

static bool has_pin(const struct entry *entry, const lmngr_nc *nc)
{
    for (const struct pin *pin = entry->pins; pin; pin = pin->next)
        if (pin->nc == nc)
            return true;
    return false;
}

void lmi_entry_attach(lmngr_rcache *cache, struct entry *entry, struct pin *pins)
{
    for (struct pin *pin = pins, *next; pin; pin = next) {
        next = pin->next;
        if (has_pin(entry, pin->nc)) { /* another thread was quicker */
            bury_pin(cache, pin);
            continue;
        }
        pin->next = entry->pins;
        entry->pins = pin;
        uint32_t slot;
        if (select_contexts(cache, &pin->nc, 1, &slot))
            entry->contexts |= slot;
        else /* removed meanwhile */
            lmi_entry_retire(cache, entry);
    }
    if (entry->stage == BUILDING) {
        entry->stage = READY;
        lmi_ranges_insert_key(&cache->ages, &entry->age, tick(cache));
    }
    if (entry->stage == READY)
        EACH_TICKET (ticket, entry)
            open_ticket(cache, ticket);
}

void lmi_entry_remove_context(lmngr_rcache *cache, struct entry *entry, unsigned slot)
{
    size_t busy = close_tickets(entry);
    entry->contexts &= ~(UINT32_C(1) << slot);
    if (busy || !entry->contexts || view_of(entry)) {
        retire_closed(cache, entry, busy);
        return;
    }
    struct pin *_Atomic *link = &entry->pins;
    struct pin *pin = *link;
    for (; pin->nc != cache->ncs[slot]; pin = *link)
        link = &pin->next;
    *link = pin->next;
    bury_pin(cache, pin);
    EACH_TICKET (ticket, entry)
        open_ticket(cache, ticket);
}

void lmi_cache_invalidate(lmngr_rcache *cache, uintptr_t start, uintptr_t end, unsigned spared)
{
    LMI_EACH_OVERLAP (place, &cache->index, start, end) {
        struct entry *entry = LMI_CONTAINER(place, struct entry, place);
        if (spared >> entry->guard & 1)
            continue;
        bool ready = entry->stage == READY && entry->counted;
        lmi_entry_retire(cache, entry);
        cache->invalidations += ready;
        cache->invalidated_held += ready && entry->busy;
    }
}

static bool has_dead(const lmngr_rcache *cache)
{
    return cache->dead_entries || cache->dead_pins;
}

static uint64_t last_put(const struct entry *entry)
{
    uint64_t latest = 0;
    EACH_TICKET (ticket, entry)
        latest = lmi_max(latest, ticket->last_put);
    return latest;
}

/* A put leaves its entry's place among the ages as it was, so the oldest are first moved to where they belong. A hit
 * may take an entry just as it is retired, and then the next must go. */
void lmi_cache_evict(lmngr_rcache *cache)
{
    uint64_t now = tick(cache);
    for (struct lmi_range *age; !has_dead(cache) && (age = lmi_ranges_next(&cache->ages, 0, now, NULL));) {
        struct entry *entry = LMI_CONTAINER(age, struct entry, age);
        uint64_t used = lmi_entry_held(entry) ? now : lmi_min(last_put(entry), now - 1);
        if (used <= age->start) {
            lmi_entry_retire(cache, entry);
            cache->evictions += entry->counted;
        } else {
            lmi_ranges_remove(&cache->ages, age);
            lmi_ranges_insert_key(&cache->ages, age, used);
        }
    }
}

/* The parent's registrations pin the parent's pages, and deregistering them here would take them from the parent. */
static void forget_parents_entries(lmngr_rcache *cache)
{
    LMI_EACH_OVERLAP (place, &cache->index, 0, UINTPTR_MAX)
        close_tickets(LMI_CONTAINER(place, struct entry, place));
    cache->index.root = cache->ages.root = cache->devices.root = NULL;
    cache->dead_entries = NULL;
    cache->dead_pins = NULL;
    cache->retired_held = cache->views = 0;
    cache->entries = 0;
    cache->bytes = 0;
    cache->epoch = lmi_fork_epoch();
}

static void apply_journal(lmngr_rcache *cache, uint64_t until)
{
    for (uint64_t at = cache->seen; at < until; at += 2) {
        struct lmi_release release;
        if (!lmi_releases_read(at, &release)) {
            uint64_t before = cache->retirements;
            lmi_cache_invalidate(cache, 0, UINTPTR_MAX, 1U << BY_HAND | 1U << BY_STABLE_HOLD);
            cache->overflows += cache->retirements != before;
            break;
        }
        lmi_cache_invalidate(cache, release.start, release.end, 1U << BY_HAND);
    }
    cache->seen = until;
}

void lmi_cache_lock(lmngr_rcache *cache)
{
    pthread_mutex_lock(&cache->lock);
    if (LMI_UNLIKELY(cache->epoch != lmi_fork_epoch()))
        forget_parents_entries(cache);
    uint64_t until = lmi_releases_settle();
    if (until != cache->seen)
        apply_journal(cache, until);
}

void lmi_cache_unlock(lmngr_rcache *cache)
{
    uint64_t tidy = has_dead(cache) ? UINT64_MAX : cache->seen;
    if (tidy != cache->tidy) /* Publishes the closing of tickets; pairs with take() in hit.c. */
        atomic_store_explicit(&cache->tidy, tidy, memory_order_release);
    pthread_mutex_unlock(&cache->lock);
}
