/* The pool's blocks as slots, and the registration of messages' own buffers, within a bound on pinned memory. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include "lmngr/pool/devices.h"
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

enum {
    /* Of VERBS_FIRST_RECEIVES slots on each rail and SPARES more; a small pool gives fewer, and then smaller ones. */
    SPARES = 24,
    FEWEST_SLOTS = 16,
    /* Devices pin their queues, unseen by the budget. Half of this is for those of the first peers. */
    QUEUE_ALLOWANCE = 512 << 10
};

#define LINGER_TIME (2000 * VERBS_MS)

/* Receive buffers that were added to a rail for more peers. */
struct verbs_batch {
    struct verbs_batch *next;
    lmngr_block *block;
    struct verbs_slot slots[VERBS_RECEIVE_STEP];
};

struct verbs_lingering {
    struct verbs_lingering *next;
    lmngr_reg *reg;
    uint64_t due;
};

/* The other half of the lock limit is left to the application and its MPI. */
static size_t room_to_pin(void)
{
    size_t lock_limit = lmi_lock_limit(), used = lmi_budget_used() + QUEUE_ALLOWANCE;
    size_t limit = lmi_min(lmi_budget_limit(), lock_limit == SIZE_MAX ? SIZE_MAX : lock_limit / 2);
    return limit == SIZE_MAX ? SIZE_MAX : limit - lmi_min(limit, used);
}

static lmngr_pool_info pool_info(lmngr_pool *pool)
{
    lmngr_pool_info info = {.struct_size = sizeof info};
    lmngr_query(pool, &info);
    return info;
}

bool bcol_verbs_can_pin_pool(const struct verbs_endpoint *ep, unsigned count)
{
    lmngr_pool_info info = pool_info(ep->pool);
    return room_to_pin() / lmi_max(1, info.list_size * info.stride) >= count;
}

static lmngr_status register_pool(struct verbs_endpoint *ep)
{
    for (struct verbs_rail *rail = ep->rails; rail < ep->rails + ep->rail_count; rail++) {
        lmngr_status status = lmi_pool_use_nc(ep->pool, rail->nc);
        if (status != LMNGR_OK)
            return LMI_FAIL(status == LMNGR_ERR_ARG ? LMNGR_ERR_SYSTEM : status, "cannot register the pool with %s: %s",
                            rail->name, lmngr_last_error());
        rail->in_pool = true;
    }
    return LMNGR_OK;
}

/* ---- Slots ---- */

static size_t slots_wanted(size_t rails)
{
    return VERBS_FIRST_RECEIVES * rails + SPARES;
}

/* The largest size of which the blocks hold enough slots for the rails; 0 if there is none. */
static size_t slot_size_for(size_t blocks, size_t block_size, size_t rails)
{
    size_t size = VERBS_MAX_SLOT;
    while (size >= VERBS_MIN_SLOT && blocks * (block_size / size) < lmi_max(FEWEST_SLOTS, 4 * (rails + 1)))
        size /= 2;
    return size < VERBS_MIN_SLOT ? 0 : size;
}

static lmngr_status pool_too_small(const lmngr_pool_info *info)
{
    return LMI_FAIL(LMNGR_ERR_LIMIT,
                    "a third of the pool's %zu blocks of %zu bytes, aligned to %zu, hold too few buffers of %d bytes, "
                    "aligned to 32; raise LMNGR_LIST_SIZE, LMNGR_BLOCK_SIZE or LMNGR_ALIGNMENT",
                    info->list_size, info->block_size, info->alignment, VERBS_MIN_SLOT);
}

/* Takes at most a third of the pool, and never anything more later. That pins and touches nothing, so every rank
 * does it at once, before the application can hold all the blocks. */
lmngr_status bcol_verbs_reserve_blocks(struct verbs_endpoint *ep)
{
    lmngr_pool_info info = pool_info(ep->pool);
    size_t size = slot_size_for(info.list_size / 3, info.block_size, 1);
    if (!(info.access & LMNGR_ACCESS_WRITE))
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "the pool lacks LMNGR_ACCESS_WRITE, so devices cannot receive into it");
    if (size == 0 || info.alignment < sizeof(struct verbs_header))
        return pool_too_small(&info);
    size_t count = lmi_min(info.list_size / 3, (slots_wanted(VERBS_MAX_RAILS) - 1) / (info.block_size / size) + 1);
    if (!(ep->blocks = calloc(count, sizeof(lmngr_block *))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a list of %zu blocks", count);
    lmngr_status status = lmngr_alloc_bulk(ep->pool, ep->blocks, count);
    ep->block_count = status == LMNGR_OK ? count : 0;
    return status;
}

static void place_slot(struct verbs_slot *slot, char *addr)
{
    slot->addr = addr;
    slot->fragment = (struct verbs_fragment){.slot = slot, .bytes = addr + sizeof(struct verbs_header)};
}

static lmngr_status add_receive(struct verbs_endpoint *ep, unsigned index, struct verbs_slot *slot)
{
    struct verbs_rail *rail = &ep->rails[index];
    if ((errno = verbs_post_receive(ep, index, slot)) != 0)
        return bcol_verbs_refused(rail, "ibv_post_srq_recv");
    rail->holdable += (unsigned)(rail->receives++ % 2);
    return LMNGR_OK;
}

static lmngr_status deal_slots(struct verbs_endpoint *ep)
{
    lmngr_pool_info info = pool_info(ep->pool);
    if (!(ep->slot_size = (uint32_t)slot_size_for(ep->block_count, info.block_size, ep->rail_count)))
        return pool_too_small(&info);
    size_t each = info.block_size / ep->slot_size, wanted = slots_wanted(ep->rail_count);
    size_t count = lmi_min(wanted, ep->block_count * each), receives = count * VERBS_FIRST_RECEIVES / wanted;
    while ((ep->block_count - 1) * each >= count)
        lmngr_free(ep->blocks[--ep->block_count]);
    if (!(ep->slots = calloc(wanted, sizeof *ep->slots)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe %zu buffers", count);
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0; i < count && status == LMNGR_OK; i++) {
        struct verbs_slot *slot = &ep->slots[i];
        place_slot(slot, (char *)lmngr_block_addr(ep->blocks[i / each]) + i % each * ep->slot_size);
        for (unsigned rail = 0; rail < ep->rail_count && status == LMNGR_OK; rail++)
            status = lmngr_block_keys(ep->blocks[i / each], ep->rails[rail].nc, &slot->keys[rail], NULL);
        if (status == LMNGR_OK && i < receives * ep->rail_count) {
            status = add_receive(ep, (unsigned)(i / receives), slot);
        } else {
            slot->next = ep->spare;
            ep->spare = slot;
            ep->spare_count++;
        }
    }
    return status;
}

/* They come from a pool of the rail's own, which only that rail registers. NULL if there is no room. */
static struct verbs_batch *make_batch(struct verbs_rail *rail, unsigned index, size_t slot_size)
{
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = VERBS_RECEIVE_STEP * slot_size,
                                 .list_size = 1,
                                 .max_list_size = VERBS_MAX_RECEIVES / VERBS_RECEIVE_STEP,
                                 .alignment = 4096,
                                 .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE,
                                 .huge_pages = LMNGR_HUGE_OFF,
                                 .flags = LMNGR_POOL_PRIVATE};
    struct verbs_batch *batch = calloc(1, sizeof *batch);
    if (!batch || (!rail->more_receives && lmngr_create(&params, &rail->more_receives) != LMNGR_OK) ||
        lmngr_append_nc(rail->more_receives, rail->nc) != LMNGR_OK ||
        lmngr_alloc(rail->more_receives, &batch->block) != LMNGR_OK) {
        free(batch);
        return NULL;
    }
    for (size_t i = 0; i < VERBS_RECEIVE_STEP; i++) {
        place_slot(&batch->slots[i], (char *)lmngr_block_addr(batch->block) + i * slot_size);
        lmngr_block_keys(batch->block, rail->nc, &batch->slots[i].keys[index], NULL);
    }
    return batch;
}

void bcol_verbs_add_receives(struct verbs_endpoint *ep)
{
    size_t wanted = verbs_receives(lmi_min(ep->connected, ep->max_peers));
    for (unsigned index = 0; index < ep->polled_rails; index++) {
        struct verbs_rail *rail = &ep->rails[index];
        while (rail->receives + VERBS_RECEIVE_STEP <= lmi_min(wanted, rail->max_receives)) {
            verbs_unlock(&ep->lock);
            struct verbs_batch *batch = make_batch(rail, index, ep->slot_size);
            verbs_lock(&ep->lock);
            if (!batch) {
                rail->max_receives = 0; /* senders wait their turn instead */
                break;
            }
            batch->next = rail->batches;
            rail->batches = batch;
            for (size_t i = 0; i < VERBS_RECEIVE_STEP; i++)
                if (add_receive(ep, index, &batch->slots[i]) != LMNGR_OK)
                    rail->max_receives = 0;
        }
    }
}

/* ---- Opening and closing ---- */

/* Under a lock limit, peers get up to half of what is left, and messages the rest. The node's ranks together keep at
 * most a quarter of its memory registered. */
static void divide_room(struct verbs_endpoint *ep)
{
    size_t room = room_to_pin(), for_peers = 0;
    while (room != SIZE_MAX &&
           (for_peers = verbs_pinned_bytes(0, ep->rail_count, ep->max_peers)) > QUEUE_ALLOWANCE / 2 + room / 2 &&
           ep->max_peers > 2)
        ep->max_peers -= lmi_max(1, ep->max_peers / 8);
    room -= lmi_min(room, lmi_max(for_peers, QUEUE_ALLOWANCE / 2) - QUEUE_ALLOWANCE / 2);
    /* A send and a receive must fit at once. Registering piece by piece would be slower than copying. */
    ep->direct_limit = room == SIZE_MAX ? SIZE_MAX : room / 2;
    /* Without a monitor nothing stays registered, and registering each message is slower than copying it too. */
    if ((ep->no_monitor = !lmngr_monitor_available()))
        ep->direct_limit = 0;
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    ep->cache_bytes =
        lmi_min(room, verbs_share(memory / 4, verbs_node_of(ep, ep->rank)->ranks, ep->places[ep->rank].local_rank));
}

lmngr_status bcol_verbs_memory_open(struct verbs_endpoint *ep)
{
    lmngr_status status = register_pool(ep);
    if (status != LMNGR_OK)
        return status;
    divide_room(ep);
    return deal_slots(ep);
}

static void free_batches(struct verbs_rail *rail)
{
    for (struct verbs_batch *it; (it = rail->batches); free(it)) {
        rail->batches = it->next;
        lmngr_free(it->block);
    }
    if (rail->more_receives)
        lmngr_destroy(rail->more_receives);
}

void bcol_verbs_memory_close(struct verbs_endpoint *ep)
{
    bcol_verbs_unpin_due(ep, UINT64_MAX);
    if (ep->cache)
        lmngr_rcache_destroy(ep->cache);
    if (ep->block_count)
        lmngr_free_bulk(ep->blocks, ep->block_count);
    for (unsigned i = 0; i < ep->rail_count; i++) {
        free_batches(&ep->rails[i]);
        if (ep->rails[i].in_pool)
            lmi_pool_leave_nc(ep->pool, ep->rails[i].nc);
    }
    free(ep->blocks);
    free(ep->slots);
    ep->cache = NULL;
    ep->blocks = NULL;
    ep->block_count = 0;
    ep->slots = NULL;
}

/* ---- Messages' own buffers ---- */

static bool covers(const struct ibv_mr *mr, const char *addr, size_t len)
{
    size_t offset = mr ? (uintptr_t)addr - (uintptr_t)mr->addr : 0;
    return mr && offset <= mr->length && len <= mr->length - offset;
}

bool bcol_verbs_pool_key(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, uint32_t *key)
{
    const lmngr_block *block = lmngr_block_at(ep->pool, addr);
    const struct ibv_mr *mr = block ? lmngr_block_handle(block, ep->rails[rail].nc) : NULL;
    if (!covers(mr, addr, len))
        return false;
    *key = mr->lkey;
    return true;
}

/* At the first large message, which many ranks never see. */
static lmngr_status open_cache(struct verbs_endpoint *ep)
{
    lmngr_rcache_params params = {.struct_size = sizeof params};
    lmngr_rcache *cache;
    lmngr_status status = lmi_option(LMI_OPT_RCACHE_MAX_BYTES, &params.max_bytes);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_RCACHE_MAX_ENTRIES, &params.max_entries);
    params.max_bytes = lmi_min(params.max_bytes ? params.max_bytes : SIZE_MAX, ep->cache_bytes);
    params.max_entries = lmi_min(params.max_entries ? params.max_entries : SIZE_MAX, ep->max_registrations);
    if (status != LMNGR_OK || (status = lmngr_rcache_create(&params, &cache)) != LMNGR_OK)
        return status;
    for (unsigned i = 0; i < ep->rail_count && status == LMNGR_OK; i++)
        status = lmngr_rcache_append_nc(cache, ep->rails[i].nc);
    if (status == LMNGR_OK)
        ep->cache = cache;
    else
        lmngr_rcache_destroy(cache);
    return status;
}

struct ibv_mr *bcol_verbs_pin(struct verbs_endpoint *ep, unsigned rail, const char *addr, size_t len, unsigned access,
                              lmngr_reg **reg)
{
    lmngr_nc *nc = ep->rails[rail].nc;
    lmngr_get_params params = {.struct_size = sizeof params, .flags = LMNGR_GET_EXACT, .ncs = &nc, .nc_count = 1};
    lmngr_status status = ep->cache ? LMNGR_OK : open_cache(ep);
    lmngr_reg *held = NULL;
    if (status == LMNGR_OK) {
        verbs_unlock(&ep->lock);
        status = lmngr_rcache_get_with(ep->cache, addr, len, access, &params, &held);
        verbs_lock(&ep->lock);
    }
    struct ibv_mr *mr = status == LMNGR_OK ? lmngr_reg_handle(held, nc) : NULL;
    if (covers(mr, addr, len)) {
        *reg = held;
        return mr;
    }
    lmngr_rcache_put(held);
    if (ep->refusals++ == 0)
        snprintf(ep->refusal, sizeof ep->refusal, "%s", mr ? "it is too long for the device" : lmngr_last_error());
    return NULL;
}

void bcol_verbs_unpin_later(struct verbs_endpoint *ep, lmngr_reg *reg)
{
    struct verbs_lingering *entry = malloc(sizeof *entry);
    if (!entry) {
        lmngr_rcache_put(reg);
        return;
    }
    *entry = (struct verbs_lingering){ep->lingering, reg, lmi_now_ns() + LINGER_TIME};
    ep->lingering = entry;
}

void bcol_verbs_unpin_due(struct verbs_endpoint *ep, uint64_t now)
{
    for (struct verbs_lingering **entry = &ep->lingering, *it; (it = *entry);) {
        if (it->due > now) {
            entry = &it->next;
            continue;
        }
        *entry = it->next;
        lmngr_rcache_put(it->reg);
        free(it);
    }
}
