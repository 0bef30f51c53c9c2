/* An entry's registrations: making, reading and undoing them, always with no lock held. */
#include "lmngr/nc/place.h"
#include "lmngr/rcache/cache.h"
#include "lmngr/rcache/lend.h"
#include "lmngr/rcache/reclaim.h"
#include "lmngr/rcache/releases.h"
#include <errno.h>
#include <stdlib.h>

/* A wait for other threads' deregistrations is bounded, in case a context's callback is itself waiting for us. So are
 * the retries after ones that had already ended, or a full cache would keep trying while another one is busy. */
enum { REAP_PATIENCE_NS = 1000000000, MOST_RETRIES = 8 };

static atomic_size_t budget_cost;
static _Atomic uint64_t reaps_begun, reaps_ended;

size_t lmi_pins_cost(void)
{
    return budget_cost;
}

void lmi_pins_forget_in_child(void)
{
    budget_cost = 0;
    reaps_ended = reaps_begun;
}

struct pin *lmi_pin_new(lmngr_nc *nc, size_t len, size_t segment_len)
{
    struct pin *pin = calloc(1, sizeof *pin + ((len - 1) / segment_len + 1) * sizeof(struct lmi_share *));
    if (pin) {
        lmi_nc_hold(nc);
        pin->nc = nc;
        pin->len = len;
        pin->segment_len = segment_len;
    }
    return pin;
}

static size_t segment_len(const struct pin *pin, size_t segment)
{
    return lmi_min(pin->segment_len, pin->len - segment * pin->segment_len);
}

lmngr_status lmi_pin_extend(struct pin *pin, const lmngr_region *whole)
{
    lmngr_region region = *whole;
    region.addr = (char *)whole->addr + pin->segments * pin->segment_len;
    region.offset += whole->fd >= 0 ? pin->segments * pin->segment_len : 0;
    region.len = segment_len(pin, pin->segments);
    size_t cost = lmi_region_cost(pin->nc, &region);
    budget_cost += cost; /* first, so that the budget never seems fuller of other things than it is */
    lmngr_status status = lmi_share_register(pin->nc, &region, &pin->shares[pin->segments]);
    if (status == LMNGR_OK)
        pin->segments++;
    else
        budget_cost -= cost;
    return status;
}

static void undo(lmngr_rcache *cache, const struct pin *pin, struct lmi_share *share)
{
    if (pin->origin == ADOPTED) {
        if (pin->release)
            pin->release(pin->arg, share->handle);
        free(share);
        return;
    }
    size_t cost = pin->origin == MADE ? lmi_region_cost(pin->nc, &share->region) : 0;
    if (lmi_share_drop(share) != LMNGR_OK)
        cache->refusal = errno ? errno : EIO;
    budget_cost -= cost;
}

size_t lmi_pins_free(lmngr_rcache *cache, struct pin *pins)
{
    size_t bytes = 0;
    for (struct pin *pin = pins, *next; pin; pin = next) {
        next = pin->next;
        for (size_t i = 0; i < pin->segments; i++)
            undo(cache, pin, pin->shares[i]);
        bytes += pin->origin == BORROWED ? 0 : pin->len;
        lmi_nc_drop(pin->nc);
        free(pin);
    }
    return bytes;
}

struct harvest lmi_cache_unlock_with_dead(lmngr_rcache *cache)
{
    struct harvest harvest = {cache, cache->dead_entries, cache->dead_pins};
    if (harvest.entries || harvest.pins) {
        cache->dead_entries = NULL;
        cache->dead_pins = NULL;
        cache->reapers++;
        reaps_begun++;
    }
    lmi_cache_unlock(cache);
    return harvest;
}

bool lmi_reap(struct harvest harvest)
{
    if (!harvest.entries && !harvest.pins)
        return false;
    harvest.cache->bytes -= lmi_pins_free(harvest.cache, harvest.pins);
    for (struct entry *entry = harvest.entries, *next; entry; entry = next) {
        next = entry->next_dead;
        lmi_span_remove(&entry->span);
        harvest.cache->entries -= entry->counted;
        free(entry);
    }
    harvest.cache->reapers--; /* after this the cache may be destroyed */
    reaps_ended++;
    return true;
}

bool lmi_cache_unlock_and_reap(lmngr_rcache *cache)
{
    return lmi_reap(lmi_cache_unlock_with_dead(cache));
}

void lmi_reap_mark(struct lmi_reap_wait *wait)
{
    wait->mark = reaps_ended;
}

/* Reaps end in any order, so the one that has our room may outlast this wait. Hence waits are not counted. */
bool lmi_reap_await(struct lmi_reap_wait *wait)
{
    uint64_t ended = reaps_ended;
    uint64_t begun = reaps_begun;
    if (begun == ended)
        return begun != wait->mark && wait->retries++ < MOST_RETRIES;
    if (!wait->deadline)
        wait->deadline = lmi_now_ns() + REAP_PATIENCE_NS;
    for (unsigned round = 0; lmi_now_ns() < wait->deadline; lmi_give_way(&round))
        if (reaps_ended >= begun)
            return true;
    return false;
}

/* The entry that has the pins. */
static const struct entry *pinned_entry(const lmngr_reg *reg)
{
    const struct view *view = view_of(reg->entry);
    return view ? view->base->entry : reg->entry;
}

/* The registration that holds an address in the entry, or NULL. */
static const struct lmi_share *share_at(const lmngr_reg *reg, const lmngr_nc *nc, uintptr_t address)
{
    const struct entry *entry = pinned_entry(reg);
    const struct pin *pin = entry->pins;
    while (pin && pin->nc != nc)
        pin = pin->next;
    uint32_t slot;
    if (!pin || !select_contexts(reg->lane->cache, &pin->nc, 1, &slot)) /* it may have been removed */
        return NULL;
    return pin->shares[pin->segments == 1 ? 0 : (address - entry->place.start) / pin->segment_len];
}

void *lmngr_reg_handle(const lmngr_reg *reg, const lmngr_nc *nc)
{
    const struct lmi_share *share = reg ? share_at(reg, nc, reg->entry->place.start) : NULL;
    return share ? share->handle : NULL;
}

lmngr_status lmi_reg_locate(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, struct lmi_place *place)
{
    if (!reg)
        return LMI_FAIL(LMNGR_ERR_ARG, "the registration is NULL");
    uintptr_t start = reg->entry->place.start;
    bool inside = (uintptr_t)addr - start < entry_len(reg->entry);
    const struct lmi_share *share = share_at(reg, nc, inside ? (uintptr_t)addr : start);
    if (!share)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "the entry is not registered with that context; name it in the get");
    if (!inside)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is outside the entry's %zu bytes at %p", addr, entry_len(reg->entry),
                        (void *)start);
    *place = (struct lmi_place){.handle = share->handle,
                                .start = (uintptr_t)share->region.addr,
                                .end = (uintptr_t)share->region.addr + share->region.len,
                                .access = share->region.access,
                                .generation = share->generation};
    return LMNGR_OK;
}

lmngr_status lmngr_reg_segment(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, void **handle, size_t *len)
{
    if (!reg || !handle || !len)
        return LMI_FAIL(LMNGR_ERR_ARG, "the registration, or a place for the segment's handle or length, is NULL");
    struct lmi_place place;
    lmngr_status status = lmi_reg_locate(reg, nc, addr, &place);
    if (status == LMNGR_OK) {
        *handle = place.handle;
        *len = lmi_min(place.end, reg->entry->place.end) - (uintptr_t)addr;
    }
    return status;
}

void lmi_reg_lend(const lmngr_reg *reg)
{
    for (const struct pin *pin = reg->entry->pins; pin; pin = pin->next)
        for (size_t i = 0; pin->origin == MADE && i < pin->segments; i++)
            lmi_share_list(pin->shares[i], NULL, 0);
}

void lmi_reg_recall(const lmngr_reg *reg)
{
    for (const struct pin *pin = reg->entry->pins; pin; pin = pin->next)
        for (size_t i = 0; pin->origin == MADE && i < pin->segments; i++)
            lmi_share_withdraw(pin->shares[i]);
}

void *lmngr_reg_addr(const lmngr_reg *reg)
{
    return reg ? (void *)reg->entry->place.start : NULL;
}

size_t lmngr_reg_len(const lmngr_reg *reg)
{
    return reg ? entry_len(reg->entry) : 0;
}

unsigned lmngr_reg_access(const lmngr_reg *reg)
{
    return reg ? reg->entry->access : 0;
}
