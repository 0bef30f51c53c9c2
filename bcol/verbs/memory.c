/* The pool's blocks as slots, and the registration of messages' own buffers, within a bound on pinned memory. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include <errno.h>
#include <lmngr/verbs.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    /* Of RECEIVES slots on each rail and SPARES more; a small pool gives fewer, and then smaller ones. */
    RECEIVES = 20,
    SPARES = 24,
    FEWEST_SLOTS = 16,
    /* Devices pin their queues, unseen by the budget. */
    QUEUE_ALLOWANCE = 512 << 10
};

#define LINGER_TIME (2000 * VERBS_MS)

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

unsigned bcol_verbs_affordable_rails(const struct verbs_endpoint *ep)
{
    lmngr_pool_info info = pool_info(ep->pool);
    return (unsigned)lmi_max(1, lmi_min(VERBS_MAX_RAILS, room_to_pin() / lmi_max(1, info.list_size * info.stride)));
}

static lmngr_status register_pool(struct verbs_endpoint *ep)
{
    for (struct verbs_rail *rail = ep->rails; rail < ep->rails + ep->rail_count; rail++) {
        lmngr_status status = lmngr_nc_from_pd(rail->pd, &rail->nc);
        if (status == LMNGR_OK)
            status = lmngr_append_nc(ep->pool, rail->nc);
        if (status != LMNGR_OK)
            return LMI_FAIL(status == LMNGR_ERR_ARG ? LMNGR_ERR_SYSTEM : status, "cannot register the pool with %s: %s",
                            rail->name, lmngr_last_error());
        rail->in_pool = true;
    }
    return LMNGR_OK;
}

/* Takes at most a third of the pool, and never anything more later. */
static lmngr_status reserve_blocks(struct verbs_endpoint *ep, size_t *slots_each)
{
    lmngr_pool_info info = pool_info(ep->pool);
    size_t most = info.list_size / 3, fewest = lmi_max(FEWEST_SLOTS, 4 * ((size_t)ep->rail_count + 1));
    size_t size = VERBS_MAX_SLOT;
    while (size >= VERBS_MIN_SLOT && most * (info.block_size / size) < fewest)
        size /= 2;
    if (!(info.access & LMNGR_ACCESS_WRITE))
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "the pool lacks LMNGR_ACCESS_WRITE, so devices cannot receive into it");
    if (size < VERBS_MIN_SLOT || info.alignment < sizeof(struct verbs_header))
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "a third of the pool's %zu blocks of %zu bytes, aligned to %zu, do not hold %zu buffers of %d "
                        "bytes, aligned to 32; raise LMNGR_LIST_SIZE, LMNGR_BLOCK_SIZE or LMNGR_ALIGNMENT",
                        info.list_size, info.block_size, info.alignment, fewest, VERBS_MIN_SLOT);
    ep->slot_size = (uint32_t)size;
    *slots_each = info.block_size / size;
    size_t count = lmi_min(most, (RECEIVES * ep->rail_count + SPARES - 1) / *slots_each + 1);
    if (!(ep->blocks = calloc(count, sizeof(lmngr_block *))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a list of %zu blocks", count);
    lmngr_status status = lmngr_alloc_bulk(ep->pool, ep->blocks, count);
    ep->block_count = status == LMNGR_OK ? count : 0;
    return status;
}

int bcol_verbs_post_receive(struct verbs_endpoint *ep, unsigned rail, struct verbs_slot *slot)
{
    struct ibv_sge piece = {(uintptr_t)slot->addr, ep->slot_size, slot->keys[rail]};
    struct ibv_recv_wr request = {.wr_id = (uintptr_t)slot, .sg_list = &piece, .num_sge = 1}, *bad;
    return ibv_post_srq_recv(ep->rails[rail].srq, &request, &bad);
}

static lmngr_status deal_slots(struct verbs_endpoint *ep, size_t slots_each)
{
    size_t wanted = RECEIVES * (size_t)ep->rail_count + SPARES;
    size_t count = lmi_min(wanted, ep->block_count * slots_each);
    size_t receives = count * RECEIVES / wanted;
    if (!(ep->slots = calloc(wanted, sizeof *ep->slots)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe %zu buffers", count);
    for (size_t i = 0; i < count; i++) {
        struct verbs_slot *slot = &ep->slots[i];
        lmngr_block *block = ep->blocks[i % ep->block_count];
        slot->addr = (char *)lmngr_block_addr(block) + i / ep->block_count * ep->slot_size;
        for (unsigned rail = 0; rail < ep->rail_count; rail++)
            lmngr_block_keys(block, ep->rails[rail].nc, &slot->keys[rail], NULL);
        if (i < receives * ep->rail_count) {
            unsigned rail = (unsigned)(i / receives);
            ep->rails[rail].holdable = (unsigned)receives / 2;
            if ((errno = bcol_verbs_post_receive(ep, rail, slot)) != 0)
                return bcol_verbs_refused(&ep->rails[rail], "ibv_post_srq_recv");
        } else {
            slot->next = ep->spare;
            ep->spare = slot;
            ep->spare_count++;
        }
    }
    return LMNGR_OK;
}

lmngr_status bcol_verbs_memory_open(struct verbs_endpoint *ep)
{
    size_t slots_each = 0;
    lmngr_status status = reserve_blocks(ep, &slots_each);
    if (status == LMNGR_OK)
        status = register_pool(ep);
    if (status != LMNGR_OK)
        return status;
    /* A send and a receive must fit at once. Registering piece by piece would be slower than copying. */
    ep->cache_bytes = room_to_pin();
    ep->direct_limit = ep->cache_bytes == SIZE_MAX ? SIZE_MAX : ep->cache_bytes / 2;
    return deal_slots(ep, slots_each);
}

void bcol_verbs_memory_close(struct verbs_endpoint *ep)
{
    bcol_verbs_unpin_due(ep, UINT64_MAX);
    if (ep->cache)
        lmngr_rcache_destroy(ep->cache);
    if (ep->block_count)
        lmngr_free_bulk(ep->blocks, ep->block_count);
    for (unsigned i = 0; i < ep->rail_count; i++)
        if (ep->rails[i].in_pool)
            lmngr_remove_nc(ep->pool, ep->rails[i].nc);
    free(ep->blocks);
    free(ep->slots);
}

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
    if (ep->cache_bytes != SIZE_MAX && (params.max_bytes == 0 || params.max_bytes > ep->cache_bytes))
        params.max_bytes = ep->cache_bytes;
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
        pthread_mutex_unlock(&ep->lock);
        status = lmngr_rcache_get_with(ep->cache, addr, len, access, &params, &held);
        pthread_mutex_lock(&ep->lock);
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
