/* The inside of a registration cache.
 *
 * An entry is a range with a pin (its registrations) for each context. Threads are dealt into lanes, and what a get
 * returns is a ticket: one lane's count of holds on one entry. A hit follows a hint to its lane's ticket and raises
 * that count, so it takes no lock and writes no cache line that another lane reads. Tickets are recycled but never
 * freed, so a stale hint is harmless: a hit checks the ticket itself.
 *
 * Everything else happens under the cache's lock, which is never held across an allocation, a registration or a
 * release of memory. Whoever takes it first applies the journal of releases. An entry enters the index before its
 * memory is watched and is watched before it is registered, so no release can fall between those steps. */
#ifndef LMI_CACHE_H
#define LMI_CACHE_H

#include "lmngr/core/ranges.h"
#include "lmngr/rcache/share.h"
#include "lmngr/rcache/spans.h"
#include <lmngr/rcache.h>
#include <pthread.h>
#include <sys/queue.h>

enum { CACHE_LANES = 64 };

/* Where a pin's registrations came from. Only those that the cache made count against the pinned budget as its own,
 * and borrowed ones do not count against its limits either. */
enum origin { MADE, BORROWED, ADOPTED };

struct pin {
    struct pin *_Atomic next;
    lmngr_nc *nc; /* held */
    size_t len;   /* the entry's */
    enum origin origin;
    void (*release)(void *arg, void *handle); /* takes the place of deregistering an adopted one */
    void *arg;
    size_t segment_len, segments;
    struct lmi_share *shares[];
};

/* Who tells the cache that an entry's memory has been released. An entry that uses a pool's registration is dropped
 * when the pool deregisters. A stable hold lasts until its put. */
enum guard { BY_MONITOR, BY_OWNER, BY_HAND, BY_LENDER, BY_STABLE_HOLD };

/* Building and ready entries are in the index. Only ready ones are handed out. A retired one dies at its last put. */
enum stage { BUILDING, READY, RETIRED };

struct entry {
    struct lmi_range place; /* in the index */
    struct lmi_range age;   /* a time at or before its last put; among the ages while it is ready */
    struct lmi_span span;
    struct pin *_Atomic pins; /* read with no lock by holders, so it only grows while the entry is held */
    lmngr_reg *tickets;       /* at least one, and about one for each lane */
    size_t busy;              /* once it is retired: its tickets that are still held */
    struct entry *next_dead;
    uint32_t contexts; /* a bit for the slot of each pin's context */
    unsigned access, epoch;
    enum guard guard;
    enum stage stage;
    bool exact;    /* never merged or absorbed */
    bool split;    /* a pin may have several segments, so it serves only requests for its whole range */
    bool wider;    /* its registrations may reach beyond its range and rights, so it serves no exact get */
    bool forkable; /* a forked child should have its memory: it is neither a pool's nor a device's */
    bool counted;  /* in the cache's count of entries */
};

/* An entry whose guard is BY_STABLE_HOLD; see views.c. */
struct view {
    struct entry entry;  /* first, so that it is freed as an entry */
    lmngr_reg *base;     /* held */
    struct view *parent; /* a ready view with no parent, whose pages contain this one; or NULL */
    LIST_HEAD(, view) children;
    LIST_ENTRY(view) sibling;
    lmngr_region memory;           /* as its holder described it; addr is NULL if it did not */
    struct lmi_range device_place; /* among the cache's `devices`, if that is device memory */
};

static inline struct view *view_of(struct entry *entry)
{
    return entry->guard == BY_STABLE_HOLD ? (struct view *)entry : NULL;
}

static inline bool is_device_view(const struct view *view)
{
    return view && view->memory.kind != LMNGR_MEMORY_HOST;
}

#define EACH_TICKET(ticket, entry) for (lmngr_reg * (ticket) = (entry)->tickets; (ticket); (ticket) = (ticket)->next)

/* A ticket's state. The rest of the word is a generation, which advances whenever the ticket is closed. */
#define TICKET_HOLDS ((UINT64_C(1) << 28) - 1)
#define TICKET_OPEN (UINT64_C(1) << 28)    /* its entry is not retired */
#define TICKET_USABLE (UINT64_C(1) << 29)  /* a hit may take it */
#define TICKET_LINGERS (UINT64_C(1) << 30) /* its last put has nothing to do */
#define TICKET_GENERATION (UINT64_C(1) << 31)

/* A ticket's traits, beside the access bits. A view's stable tickets are for stable holds, and its others are not. */
enum {
    TRAIT_GUARDED = 1 << 16,
    TRAIT_SPLIT = 1 << 17,
    TRAIT_VIEW = 1 << 18,
    TRAIT_STABLE = 1 << 19,
    TRAIT_WIDER = 1 << 20
};

struct lmngr_reg {
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t state;
    _Atomic uintptr_t start, end; /* these four repeat the entry's, so that a hit reads one line */
    _Atomic uint32_t contexts, traits;
    _Atomic uint64_t last_put; /* by the lane's clock */
    struct lane *lane;
    struct entry *entry;
    lmngr_reg *next; /* of the entry's, or of the spares */
};

/* Updated with plain loads and stores: threads that share a lane may lose a tick or a count, and nothing worse. */
struct lane {
    _Alignas(LMI_CACHE_LINE) _Atomic uint64_t clock; /* ticks at each put; all lanes are brought level at a miss */
    _Atomic uint64_t hits;
    lmngr_reg *_Atomic recent; /* the last hit's ticket, which is tried before any hint */
    lmngr_rcache *cache;
    lmngr_reg *spares; /* under the lock */
};

struct lmngr_rcache {
    /* What a hit reads; written under the lock. */
    _Atomic uint64_t tidy; /* `seen`, or no value of the clock while there is something to reap */
    struct shelf *_Atomic shelf;
    _Atomic uint32_t contexts;
    uint32_t page_mask;
    lmngr_nc *_Atomic ncs[LMNGR_MAX_CONTEXTS];

    size_t max_bytes, max_entries;
    bool by_hand, leave_pinned, monitor_wanted;
    atomic_uint monitor_epoch; /* lmi_fork_epoch() if the cache is a user of the monitor */
    lmngr_rcache *next;        /* of the process's caches */

    _Alignas(LMI_CACHE_LINE) pthread_mutex_t lock; /* guards the rest, and entries */
    unsigned epoch;
    uint64_t seen; /* the journal's clock, as far as it has been applied */
    struct lmi_ranges index, ages;
    struct lmi_ranges devices;  /* the views of device memory, retired ones too while they are held */
    struct entry *dead_entries; /* these two await lmi_cache_unlock_and_reap() */
    struct pin *dead_pins;
    size_t retired_held, views;
    uint64_t retirements, clock, lanes_used;
    lmngr_reg *spares;
    uint64_t misses, evictions, invalidations, invalidated_held, overflows, verdicts[LMI_VERDICTS];
    atomic_size_t entries, bytes; /* raised under the lock before registering, and lowered after deregistering */
    atomic_size_t reapers;        /* threads that are deregistering what they took from the dead */
    atomic_int refusal;           /* the errno of a failed deregistration not yet reported */

    struct lane lanes[CACHE_LANES];
};

struct request {
    uintptr_t start, end;
    unsigned access;
    unsigned flags; /* LMNGR_GET_ bits */
    uint32_t contexts;
    unsigned lane;
};

static inline size_t entry_len(const struct entry *entry)
{
    return entry->place.end - entry->place.start;
}

static inline uint32_t entry_traits(const struct entry *entry)
{
    return entry->access | (entry->guard == BY_MONITOR ? TRAIT_GUARDED : 0U) | (entry->split ? TRAIT_SPLIT : 0U) |
           (entry->guard == BY_STABLE_HOLD ? TRAIT_VIEW : 0U) | (entry->wider ? TRAIT_WIDER : 0U);
}

static inline bool is_stable(const struct request *request)
{
    return request->flags & LMNGR_GET_STABLE;
}

/* Whether a stable hold of the request is one for all of [start, end), since memory changes only by whole pages. */
static inline bool touches_every_page(const lmngr_rcache *cache, const struct request *request, uintptr_t start,
                                      uintptr_t end)
{
    uintptr_t mask = cache->page_mask;
    return (request->start & ~mask) <= start && end - 1 <= ((request->end - 1) | mask);
}

/* Whether a range with these traits may be handed out for the request, contexts apart. */
static inline bool serves(const struct request *request, uintptr_t start, uintptr_t end, uint32_t traits)
{
    if ((request->flags & LMNGR_GET_EXACT) && (traits & (LMI_KNOWN_ACCESS | TRAIT_WIDER)) != request->access)
        return false;
    if (request->access & ~traits)
        return false;
    if ((request->flags & LMNGR_GET_EXACT) || (traits & TRAIT_SPLIT))
        return start == request->start && end == request->end;
    return request->start - start < end - start && request->end <= end; /* one branch fails for any other range */
}

/* The slots of the given contexts, or of all if `count` is 0. False if the cache lacks one. Needs no lock. */
static inline bool select_contexts(lmngr_rcache *cache, lmngr_nc *const *ncs, size_t count, uint32_t *contexts)
{
    *contexts = count ? 0 : atomic_load_explicit(&cache->contexts, memory_order_acquire);
    for (size_t i = 0; i < count; i++) {
        unsigned slot = 0;
        while (slot < LMNGR_MAX_CONTEXTS && atomic_load_explicit(&cache->ncs[slot], memory_order_acquire) != ncs[i])
            slot++;
        if (slot == LMNGR_MAX_CONTEXTS || !ncs[i])
            return false;
        *contexts |= UINT32_C(1) << slot;
    }
    return true;
}

static inline void count_one(_Atomic uint64_t *counter)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

/* The part of a put that needs no lock. Returns the state from just before. */
static inline uint64_t lmi_ticket_end_hold(lmngr_reg *ticket)
{
    struct lane *lane = ticket->lane;
    uint64_t now = atomic_load_explicit(&lane->clock, memory_order_relaxed) + 1;
    atomic_store_explicit(&lane->clock, now, memory_order_relaxed);
    atomic_store_explicit(&ticket->last_put, now, memory_order_relaxed);
    /* Ends this thread's use of the entry; pairs with close_tickets() in index.c. */
    return atomic_fetch_sub_explicit(&ticket->state, 1, memory_order_acq_rel);
}

/* Whether lmi_ticket_idle() must follow. */
static inline bool lmi_was_last_hold(uint64_t state)
{
    return (state & (TICKET_HOLDS | TICKET_LINGERS)) == 1;
}

/* hit.c */
unsigned lmi_cache_lane(void);
/* Lets later requests like this one find the ticket. Under the lock. */
void lmi_hint_add(lmngr_rcache *cache, const struct request *request, lmngr_reg *ticket);
/* Takes the lock with at least one spare ticket in hand. After a failure the lock is not held. */
lmngr_status lmi_cache_lock_with_spare(lmngr_rcache *cache);
void lmi_cache_free_shelves(lmngr_rcache *cache);

/* index.c; all but the first are called under the lock */
void lmi_cache_lock(lmngr_rcache *cache);
void lmi_cache_unlock(lmngr_rcache *cache);
/* Adds a zeroed entry whose range and kind are set, and holds it. Needs a spare ticket, as the next does. */
lmngr_reg *lmi_entry_begin(lmngr_rcache *cache, struct entry *entry, const struct request *request);
lmngr_reg *lmi_entry_hold(lmngr_rcache *cache, struct entry *entry, const struct request *request);
/* Gives a held entry the pins, and makes it ready unless it has been retired. */
void lmi_entry_attach(lmngr_rcache *cache, struct entry *entry, struct pin *pins);
void lmi_entry_remove_context(lmngr_rcache *cache, struct entry *entry, unsigned slot);
bool lmi_entry_held(const struct entry *entry);
void lmi_entry_retire(lmngr_rcache *cache, struct entry *entry);
/* Does what is left of a put that took the ticket's last hold; `state` is from just before. */
void lmi_ticket_idle(lmngr_rcache *cache, lmngr_reg *ticket, uint64_t state);
/* `spared` has a bit for each guard whose entries stay. */
void lmi_cache_invalidate(lmngr_rcache *cache, uintptr_t start, uintptr_t end, unsigned spared);
/* Retires idle entries, the one put longest ago first, until there is something to reap or none is left. */
void lmi_cache_evict(lmngr_rcache *cache);

/* views.c; all are called under the lock */
/* Retires the view if nothing vouches for it any more, and otherwise makes sure of hearing when that is so. */
void lmi_view_review(lmngr_rcache *cache, struct view *view);
void lmi_view_retired(lmngr_rcache *cache, struct view *view);
void lmi_views_retire_over(lmngr_rcache *cache, const struct entry *base);

/* caches.c: the process's caches */
void lmi_caches_add(lmngr_rcache *cache);
void lmi_caches_remove(lmngr_rcache *cache);

/* pins.c */
struct pin *lmi_pin_new(lmngr_nc *nc, size_t len, size_t segment_len);
/* Registers the pin's next segment, which starts at that many segments into the region. */
lmngr_status lmi_pin_extend(struct pin *pin, const lmngr_region *whole);
/* Deregisters and frees a list, and returns the bytes that it counted for in the cache. */
size_t lmi_pins_free(lmngr_rcache *cache, struct pin *pins);
/* The part of the pinned budget that all caches have. */
size_t lmi_pins_cost(void);
void lmi_pins_forget_in_child(void);
/* Unlocks the cache, and then deregisters and frees what has died in it. True if there was something. */
bool lmi_cache_unlock_and_reap(lmngr_rcache *cache);
/* The same in two steps, for a caller that has another lock to let go of in between. */
struct harvest {
    lmngr_rcache *cache;
    struct entry *entries;
    struct pin *pins;
};
struct harvest lmi_cache_unlock_with_dead(lmngr_rcache *cache);
bool lmi_reap(struct harvest harvest);

/* miss.c */
lmngr_status lmi_read_get_params(lmngr_get_params *ours, const lmngr_get_params *theirs);
lmngr_status lmi_cache_miss(lmngr_rcache *cache, const void *addr, size_t len, unsigned access,
                            const lmngr_get_params *params, lmngr_reg **reg);
/* Waits until the journal has every release that has taken effect. False if that took too long. */
bool lmi_cache_settle(lmngr_rcache *cache, uint64_t patience_ns);

#endif
