/* A rank's index is a hash table with chains. Only the owner changes it, and peers read it with no lock, so a rank that
 * is stopped or dead holds nobody up. It works as Linux's hlist_nulls does with SLAB_TYPESAFE_BY_RCU:
 *
 * - An area's memory only ever becomes another area of the same rank, so a stale link still leads to an area.
 * - A reader first takes a hold, which fails on an area that has no holder, and then checks the number again.
 * - A chain ends in a marker of its bucket. A reader that a reused area has led into another chain starts again.
 *
 * Links are places in the segment, which are even, and markers are odd. A bucket that has never been used holds 0.
 * Publishing and looking up are sequentially consistent, which liveness.c relies on. */
#include "bcol/shm/areas.h"

#include "bcol/tree.h"
#include <string.h>

#define ONE_LEFT (UINT64_C(1) << 32)

static size_t area_len(int members)
{
    return offsetof(struct shm_area, channels) + (size_t)(members + BCOL_TREE_LEVELS) * sizeof(uint32_t);
}

static uint32_t bucket_of(uint64_t number)
{
    return (uint32_t)((number >> 32) * SHM_BUCKETS >> 32);
}

static uint32_t end_marker(uint32_t bucket)
{
    return 2 * bucket + 1;
}

static uint32_t place_of(const struct shm_port *port)
{
    return (uint32_t)(port->area_extent->offset / LMI_CACHE_LINE);
}

static struct shm_area *area_at(struct shm_endpoint *endpoint, uint32_t place)
{
    return (void *)shm_segment_at(&endpoint->segment, (uint64_t)place * LMI_CACHE_LINE, area_len(endpoint->count));
}

static _Atomic uint32_t *chain_of(const struct shm_port *port, int member)
{
    return &port->members[member].peer->index->buckets[bucket_of(port->number)];
}

/* ---- The owner ---- */

lmngr_status bcol_shm_take_area(struct shm_port *port)
{
    struct shm_endpoint *endpoint = port->endpoint;
    struct shm_extent *extent = endpoint->idle_areas;
    if (extent) {
        endpoint->idle_areas = extent->next;
    } else {
        BCOL_TRY(bcol_shm_take_extent(&endpoint->segment, area_len(endpoint->count), &extent));
        memset(extent->at, 0, offsetof(struct shm_area, channels));
    }
    port->area_extent = extent;
    struct shm_area *area = port->area = (void *)extent->at;
    atomic_store_explicit(&area->stuck_in, 0, memory_order_relaxed);
    atomic_store_explicit(&area->failure, 0, memory_order_relaxed);
    memset((void *)area->channels, 0, area_len(port->count) - offsetof(struct shm_area, channels));
    return LMNGR_OK;
}

bool bcol_shm_publish_area(struct shm_port *port)
{
    struct shm_area *area = port->area;
    _Atomic uint32_t *chain = chain_of(port, port->me);
    uint32_t first = atomic_load_explicit(chain, memory_order_relaxed);
    for (uint32_t place = first; place != 0 && place % 2 == 0; place = area_at(port->endpoint, place)->next)
        if (area_at(port->endpoint, place)->number == port->number)
            return false;
    atomic_store_explicit(&area->number, port->number, memory_order_relaxed);
    atomic_store_explicit(&area->next, first ? first : end_marker(bucket_of(port->number)), memory_order_release);
    /* Publishes the number and the empty directory; pairs with try_holding(). */
    atomic_store_explicit(&area->users, 1, memory_order_release);
    atomic_store(chain, place_of(port));
    return true;
}

bool bcol_shm_all_have_left(const struct shm_port *port)
{
    return atomic_load(&port->area->users) / ONE_LEFT == (uint64_t)port->count - 1;
}

bool bcol_shm_withdraw_area(struct shm_port *port)
{
    /* Pairs with bcol_shm_drop_area(): what peers have read and written comes before any reuse. */
    uint64_t users = atomic_load(&port->area->users);
    if ((uint32_t)users != 1 || !atomic_compare_exchange_strong(&port->area->users, &users, 0))
        return false;
    _Atomic uint32_t *link = chain_of(port, port->me);
    while (*link != place_of(port))
        link = &area_at(port->endpoint, *link)->next;
    atomic_store_explicit(link, port->area->next, memory_order_release);
    return true;
}

void bcol_shm_return_area(struct shm_port *port)
{
    port->area_extent->next = port->endpoint->idle_areas;
    port->endpoint->idle_areas = port->area_extent;
}

void bcol_shm_forget_areas(struct shm_endpoint *endpoint)
{
    if (endpoint->idle_areas)
        bcol_shm_return_extents(&endpoint->segment, endpoint->idle_areas);
}

/* ---- Peers ---- */

static bool try_holding(struct shm_area *area, uint64_t number)
{
    uint64_t users = atomic_load(&area->users);
    while (users != 0 && !atomic_compare_exchange_weak(&area->users, &users, users + 1))
        continue;
    if (users == 0 || atomic_load(&area->number) == number)
        return users != 0;
    bcol_shm_drop_area(area, false);
    return false;
}

lmngr_status bcol_shm_hold_area(const struct shm_port *port, int member, struct shm_area **held)
{
    _Atomic uint32_t *chain = chain_of(port, member);
    for (uint32_t place = atomic_load(chain); place != 0 && place != end_marker(bucket_of(port->number));) {
        if (place % 2 == 1) {
            place = atomic_load(chain);
            if (place % 2 == 1)
                break;
            continue;
        }
        struct shm_area *area = area_at(port->endpoint, place);
        if (!area)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot reach rank %d's part of the team: %s",
                            port->members[member].peer->rank, lmngr_last_error());
        if (atomic_load(&area->number) == port->number) {
            /* If this fails, the owner has withdrawn the area for good. */
            if (!try_holding(area, port->number))
                break;
            *held = area;
            return LMNGR_OK;
        }
        place = atomic_load(&area->next);
    }
    return LMNGR_PENDING;
}

void bcol_shm_drop_area(struct shm_area *area, bool leaves)
{
    atomic_fetch_add(&area->users, (leaves ? ONE_LEFT : 0) - 1);
}
