/* An entry's registrations: making, reading and undoing them, always with no lock held. */
#include "lmngr/rcache/cache.h"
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
    struct pin *pin = calloc(1, sizeof *pin + ((len - 1) / segment_len + 1) * sizeof *pin->handles);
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
    size_t cost = lmi_nc_pinned_cost(pin->nc, region.len);
    budget_cost += cost; /* first, so that the budget never seems fuller of other things than it is */
    lmngr_status status = lmi_nc_register(pin->nc, &region, &pin->handles[pin->segments]);
    if (status == LMNGR_OK)
        pin->segments++;
    else
        budget_cost -= cost;
    return status;
}

static void deregister(lmngr_rcache *cache, const struct pin *pin)
{
    for (size_t i = 0; i < pin->segments; i++) {
        if (lmi_nc_deregister(pin->nc, pin->handles[i], segment_len(pin, i)) != LMNGR_OK)
            cache->refusal = errno ? errno : EIO;
        budget_cost -= lmi_nc_pinned_cost(pin->nc, segment_len(pin, i));
    }
}

size_t lmi_pins_free(lmngr_rcache *cache, struct pin *pins)
{
    size_t bytes = 0;
    for (struct pin *pin = pins, *next; pin; pin = next) {
        next = pin->next;
        if (!pin->adopted)
            deregister(cache, pin);
        else if (pin->release)
            pin->release(pin->arg, pin->handles[0]);
        bytes += pin->len;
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

static const struct pin *find_pin(const lmngr_reg *reg, const lmngr_nc *nc)
{
    const struct pin *pin = reg ? reg->entry->pins : NULL;
    while (pin && pin->nc != nc)
        pin = pin->next;
    uint32_t slot;
    return pin && select_contexts(reg->lane->cache, &pin->nc, 1, &slot) ? pin : NULL; /* it may have been removed */
}

void *lmngr_reg_handle(const lmngr_reg *reg, const lmngr_nc *nc)
{
    const struct pin *pin = find_pin(reg, nc);
    return pin ? pin->handles[0] : NULL;
}

lmngr_status lmngr_reg_segment(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, void **handle, size_t *len)
{
    if (!reg || !handle || !len)
        return LMI_FAIL(LMNGR_ERR_ARG, "the registration, or a place for the segment's handle or length, is NULL");
    const struct pin *pin = find_pin(reg, nc);
    if (!pin)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "the entry is not registered with that context; name it in the get");
    size_t offset = (uintptr_t)addr - reg->entry->place.start;
    if (offset >= pin->len)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is outside the entry's %zu bytes at %p", addr, pin->len,
                        lmngr_reg_addr(reg));
    size_t segment = offset / pin->segment_len;
    *handle = pin->handles[segment];
    *len = segment_len(pin, segment) - offset % pin->segment_len;
    return LMNGR_OK;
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
