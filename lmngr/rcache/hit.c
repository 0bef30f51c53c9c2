/* The path that takes no lock: hints, hits and puts. */
#include "lmngr/rcache/cache.h"
#include "lmngr/rcache/monitor.h"
#include "lmngr/rcache/releases.h"
#include <sys/mman.h>

/* A request is hinted by the 4 KiB that it starts in. A large entry is hinted by the 2 MiB as well, so that a request
 * at a new offset finds it. */
enum { FINE = 12, COARSE = 21, LARGE_ENTRY = 32 * 1024, WAYS = 8, TICKETS_PER_BUCKET = 4, FIRST_TICKETS = 64 };

/* A few large entries can need more hints than their tickets brought room for. */
enum { MOST_BUCKETS_FOR_HINTS = 1 << 14 };

/* A hint is one word, since a hit in a large cache waits mostly for memory: a ticket's line number above a tag. Keys
 * that share a bucket and a tag only displace each other. */
enum { FRONT_PER_BUCKET = 2 * TICKETS_PER_BUCKET, TAG_BITS = 16, TAG_MASK = (1 << TAG_BITS) - 1 };

struct bucket {
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t hints[WAYS];
};

/* Each shelf doubles the cache's tickets, and brings room for the hints of all tickets so far. Older shelves stay
 * until the cache is destroyed, since a hit may still be reading them. */
struct shelf {
    struct shelf *older;
    size_t bytes;
    /* Copies of fine hints, in the order of their pages. Buffers that lie together then take few cache lines. */
    _Atomic uint64_t *front;
    size_t front_mask;
    size_t buckets;            /* a power of two */
    unsigned shift;            /* 64 - log2(buckets) */
    size_t displaced;          /* hints overwritten for want of room */
    uint32_t (*origins)[WAYS]; /* the top half of each hint's key, by which a larger shelf places it */
    struct bucket table[];
};

static _Thread_local unsigned own_lane; /* plus one */

static __attribute__((noinline)) unsigned deal_lane(void)
{
    static atomic_uint dealt;
    return own_lane = atomic_fetch_add(&dealt, 1) % CACHE_LANES + 1;
}

static inline unsigned current_lane(void)
{
    unsigned lane = own_lane;
    return (LMI_LIKELY(lane) ? lane : deal_lane()) - 1;
}

unsigned lmi_cache_lane(void)
{
    return current_lane();
}

static inline uint64_t hint_key(const struct request *request, unsigned grain)
{
    uint64_t place = request->start >> grain;
    if (request->flags & LMNGR_GET_EXACT)
        place = request->start + request->end * 0xa0761d6478bd642fU;
    else if (is_stable(request) && grain == FINE) /* each range has a stable ticket of its own */
        place += ((request->end - 1) >> grain) * 0xa0761d6478bd642fU;
    uint64_t kind = (uint64_t)request->contexts << 32 | request->lane << 16 | request->access << 8 | grain;
    return place * 0x9e3779b97f4a7c15U + kind * 0xd6e8feb86659fd93U;
}

static inline uint64_t tag_of(uint64_t key)
{
    return key >> 24 & TAG_MASK;
}

static inline lmngr_reg *ticket_of(uint64_t hint)
{
    return (lmngr_reg *)(uintptr_t)((hint >> TAG_BITS) * LMI_CACHE_LINE);
}

static inline uint64_t hint_of(uint64_t key, const lmngr_reg *ticket)
{
    return (uint64_t)((uintptr_t)ticket / LMI_CACHE_LINE) << TAG_BITS | tag_of(key);
}

/* The golden ratio keeps the stretches of successive lanes apart. */
static inline _Atomic uint64_t *front_slot(const struct shelf *shelf, const struct request *request)
{
    uint64_t kind = request->lane + ((uint64_t)request->contexts << 16 | request->access << 8);
    return &shelf->front[((request->start >> FINE) + (kind * 0x9e3779b97f4a7c15U >> shelf->shift) * FRONT_PER_BUCKET) &
                         shelf->front_mask];
}

static inline lmngr_reg *hinted(struct shelf *shelf, uint64_t key)
{
    struct bucket *bucket = &shelf->table[key >> shelf->shift];
    for (unsigned way = 0; way < WAYS; way++) {
        uint64_t hint = atomic_load_explicit(&bucket->hints[way], memory_order_acquire);
        if ((hint & TAG_MASK) == tag_of(key))
            return ticket_of(hint);
    }
    return NULL;
}

static unsigned way_for(struct shelf *shelf, struct bucket *bucket, uint64_t key)
{
    for (unsigned way = 0; way < WAYS; way++)
        if ((bucket->hints[way] & TAG_MASK) == tag_of(key))
            return way;
    for (unsigned way = 0; way < WAYS; way++) {
        lmngr_reg *ticket = ticket_of(bucket->hints[way]);
        if (!ticket || !(ticket->state & TICKET_USABLE))
            return way;
    }
    return (unsigned)(shelf->displaced++ % WAYS);
}

static void add_hint(struct shelf *shelf, uint64_t key, lmngr_reg *ticket)
{
    struct bucket *bucket = &shelf->table[key >> shelf->shift];
    unsigned way = way_for(shelf, bucket, key);
    shelf->origins[key >> shelf->shift][way] = (uint32_t)(key >> 32);
    /* Publishes the ticket's shelf; pairs with hinted(). */
    atomic_store_explicit(&bucket->hints[way], hint_of(key, ticket), memory_order_release);
}

/* Or every thread would need the lock once more for each entry that it knows. */
static void inherit_hints(struct shelf *shelf)
{
    const struct shelf *older = shelf->older;
    for (size_t i = 0; older && i < older->buckets * WAYS; i++) {
        uint64_t hint = older->table[i / WAYS].hints[i % WAYS];
        uint32_t origin = older->origins[i / WAYS][i % WAYS];
        size_t bucket = ((uint64_t)origin << 32) >> shelf->shift, way = 0;
        if (!hint)
            continue;
        while (shelf->table[bucket].hints[way]) /* it has room, since all its hints come from one bucket */
            way++;
        shelf->origins[bucket][way] = origin;
        atomic_store_explicit(&shelf->table[bucket].hints[way], hint, memory_order_relaxed);
    }
}

static bool is_large(const lmngr_reg *ticket)
{
    return atomic_load_explicit(&ticket->end, memory_order_relaxed) -
               atomic_load_explicit(&ticket->start, memory_order_relaxed) >=
           LARGE_ENTRY;
}

void lmi_hint_add(lmngr_rcache *cache, const struct request *request, lmngr_reg *ticket)
{
    struct shelf *shelf = cache->shelf;
    if (!(request->flags & LMNGR_GET_EXACT) && !(ticket->traits & TRAIT_STABLE) && is_large(ticket)) {
        const lmngr_reg *rival = hinted(shelf, hint_key(request, COARSE));
        add_hint(shelf, hint_key(request, COARSE), ticket);
        if (!rival)
            return;
    }
    add_hint(shelf, hint_key(request, FINE), ticket);
    atomic_store_explicit(front_slot(shelf, request), hint_of(hint_key(request, FINE), ticket), memory_order_release);
}

static bool is_crowded(const struct shelf *shelf)
{
    return shelf->displaced > shelf->buckets && shelf->buckets < MOST_BUCKETS_FOR_HINTS;
}

static struct shelf *new_shelf(size_t buckets, size_t count, lmngr_reg **tickets)
{
    size_t bytes = sizeof(struct shelf) + buckets * sizeof(struct bucket) + count * sizeof(lmngr_reg) +
                   buckets * (sizeof(uint32_t[WAYS]) + sizeof(uint64_t[FRONT_PER_BUCKET]));
    struct shelf *shelf = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (shelf == MAP_FAILED)
        return NULL;
    madvise(shelf, bytes, MADV_HUGEPAGE); /* or a hit in a large cache misses the TLB twice */
    shelf->bytes = bytes;
    shelf->buckets = buckets;
    shelf->shift = 64 - (unsigned)__builtin_ctzll(buckets);
    *tickets = (lmngr_reg *)(shelf->table + buckets);
    shelf->front = (void *)(*tickets + count);
    shelf->front_mask = buckets * FRONT_PER_BUCKET - 1;
    shelf->origins = (void *)(shelf->front + buckets * FRONT_PER_BUCKET);
    for (size_t i = 0; i + 1 < count; i++)
        (*tickets)[i].next = &(*tickets)[i + 1];
    return shelf;
}

lmngr_status lmi_cache_lock_with_spare(lmngr_rcache *cache)
{
    for (lmi_cache_lock(cache); !cache->spares || is_crowded(cache->shelf); lmi_cache_lock(cache)) {
        struct shelf *older = cache->shelf;
        size_t buckets = older ? 2 * older->buckets : FIRST_TICKETS / TICKETS_PER_BUCKET;
        size_t count = older && !cache->spares ? older->buckets * TICKETS_PER_BUCKET : FIRST_TICKETS;
        lmi_cache_unlock(cache);
        lmngr_reg *tickets;
        struct shelf *shelf = new_shelf(buckets, count, &tickets);
        if (!shelf)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu more cache entries", count);
        lmi_cache_lock(cache);
        if (cache->shelf == older) {
            shelf->older = older;
            inherit_hints(shelf);
            tickets[count - 1].next = cache->spares;
            cache->spares = tickets;
            cache->shelf = shelf;
            break;
        }
        lmi_cache_unlock(cache);
        munmap(shelf, shelf->bytes);
    }
    return LMNGR_OK;
}

void lmi_cache_free_shelves(lmngr_rcache *cache)
{
    for (struct shelf *shelf = cache->shelf, *older; shelf; shelf = older) {
        older = shelf->older;
        munmap(shelf, shelf->bytes);
    }
}

/* A stable hold takes memory that is trusted anyway, or else a stable ticket for just its pages. */
static inline bool suits_stability(const lmngr_rcache *cache, const struct request *request, uintptr_t start,
                                   uintptr_t end, uint32_t traits)
{
    if (!is_stable(request))
        return !(traits & TRAIT_STABLE);
    if (traits & TRAIT_STABLE)
        return touches_every_page(cache, request, start, end);
    return !(traits & (TRAIT_GUARDED | TRAIT_VIEW));
}

/* The ticket may be closed and recycled at any moment. If the final exchange succeeds, it was not. */
static inline __attribute__((always_inline)) bool take(lmngr_rcache *cache, lmngr_reg *ticket,
                                                       const struct request *request)
{
    if (!ticket)
        return false;
    /* Pairs with the release that made it usable, in index.c. */
    uint64_t state = atomic_load_explicit(&ticket->state, memory_order_acquire);
    uint32_t traits = atomic_load_explicit(&ticket->traits, memory_order_relaxed);
    uintptr_t start = atomic_load_explicit(&ticket->start, memory_order_relaxed);
    uintptr_t end = atomic_load_explicit(&ticket->end, memory_order_relaxed);
    if (!serves(request, start, end, traits) || !(state & TICKET_USABLE) || (state & TICKET_HOLDS) == TICKET_HOLDS ||
        (request->contexts & ~atomic_load_explicit(&ticket->contexts, memory_order_acquire)) ||
        !suits_stability(cache, request, start, end, traits))
        return false;
    /* In this order. A release is first on its way to the monitor, then being written to the journal, then in it, and
     * at last applied to the ticket, so the checks cannot all miss it. */
    if ((traits & TRAIT_GUARDED) && !lmi_monitor_quiet())
        return false;
    if (atomic_load(&lmi_release_clock) != atomic_load_explicit(&cache->tidy, memory_order_acquire))
        return false;
    return atomic_compare_exchange_strong_explicit(&ticket->state, &state, state + 1, memory_order_acq_rel,
                                                   memory_order_relaxed);
}

static inline __attribute__((always_inline)) lmngr_reg *take_hinted(lmngr_rcache *cache, struct shelf *shelf,
                                                                    const struct request *request)
{
    uint64_t key = hint_key(request, FINE);
    _Atomic uint64_t *slot = front_slot(shelf, request);
    uint64_t hint = atomic_load_explicit(slot, memory_order_acquire);
    if (LMI_LIKELY((hint & TAG_MASK) == tag_of(key) && take(cache, ticket_of(hint), request)))
        return ticket_of(hint);
    lmngr_reg *ticket = hinted(shelf, key);
    if (take(cache, ticket, request)) {
        if (!hint) /* a new shelf's front starts empty */
            atomic_store_explicit(slot, hint_of(key, ticket), memory_order_release);
        return ticket;
    }
    ticket = hinted(shelf, hint_key(request, COARSE));
    return take(cache, ticket, request) ? ticket : NULL;
}

static inline __attribute__((always_inline)) lmngr_reg *hit(lmngr_rcache *cache, struct shelf *shelf,
                                                            const struct request *request)
{
    struct lane *lane = &cache->lanes[request->lane];
    /* Pairs with the store below, by another thread of this lane. */
    lmngr_reg *ticket = atomic_load_explicit(&lane->recent, memory_order_acquire);
    if (!take(cache, ticket, request)) {
        if (!(ticket = take_hinted(cache, shelf, request)))
            return NULL;
        atomic_store_explicit(&lane->recent, ticket, memory_order_release);
    }
    count_one(&lane->hits);
    return ticket;
}

static inline __attribute__((always_inline)) lmngr_status
get(lmngr_rcache *cache, const void *addr, size_t len, unsigned access, const lmngr_get_params *params, lmngr_reg **reg)
{
    struct request request = {.start = (uintptr_t)addr,
                              .end = (uintptr_t)addr + len,
                              .access = access,
                              .flags = (unsigned)params->flags,
                              .lane = current_lane()};
    struct shelf *shelf = cache ? atomic_load_explicit(&cache->shelf, memory_order_acquire) : NULL;
    if (LMI_LIKELY(shelf && reg && addr && request.start < request.end && access - 1 < LMI_KNOWN_ACCESS &&
                   !(params->flags & ~(size_t)(LMNGR_GET_EXACT | LMNGR_GET_FIND | LMNGR_GET_STABLE)) &&
                   select_contexts(cache, params->ncs, params->nc_count, &request.contexts))) {
        lmngr_reg *ticket = hit(cache, shelf, &request);
        if (LMI_LIKELY(ticket)) {
            *reg = ticket;
            return LMNGR_OK;
        }
    }
    return lmi_cache_miss(cache, addr, len, access, params, reg);
}

lmngr_status lmngr_rcache_get(lmngr_rcache *cache, const void *addr, size_t len, unsigned access, lmngr_reg **reg)
{
    static const lmngr_get_params defaults = {.struct_size = sizeof defaults};
    return get(cache, addr, len, access, &defaults, reg);
}

lmngr_status lmngr_rcache_get_with(lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                                   const lmngr_get_params *params, lmngr_reg **reg)
{
    lmngr_get_params copy;
    if (LMI_UNLIKELY(!params || params->struct_size != sizeof copy || (params->nc_count && !params->ncs))) {
        lmngr_status status = lmi_read_get_params(&copy, params);
        if (status != LMNGR_OK)
            return status;
        params = &copy;
    }
    return get(cache, addr, len, access, params, reg);
}

static __attribute__((noinline)) void finish_put(lmngr_rcache *cache, lmngr_reg *ticket, uint64_t state)
{
    lmi_cache_lock(cache);
    lmi_ticket_idle(cache, ticket, state);
    lmi_cache_unlock_and_reap(cache);
}

void lmngr_rcache_put(lmngr_reg *reg)
{
    if (!reg)
        return;
    if (LMI_UNLIKELY(!(atomic_load_explicit(&reg->state, memory_order_relaxed) & TICKET_HOLDS))) {
        lmi_warn("lmngr_rcache_put: ignored a put of a registration that is not held");
        return;
    }
    lmngr_rcache *cache = reg->lane->cache;
    uint64_t state = lmi_ticket_end_hold(reg);
    if (LMI_UNLIKELY(lmi_was_last_hold(state)))
        finish_put(cache, reg, state);
}
