/* What a caller can ask about blocks and the regions that hold them. */
#include "lmngr/nc/place.h"
#include "lmngr/pool/pool.h"
#include <string.h>

void *lmngr_block_addr(const lmngr_block *block)
{
    return block ? block->addr : NULL;
}

size_t lmngr_block_size(const lmngr_block *block)
{
    return block ? block->pool->shape.block_size : 0;
}

size_t lmngr_block_index(const lmngr_block *block)
{
    return block ? block->index : SIZE_MAX;
}

uint64_t lmngr_block_user(const lmngr_block *block)
{
    return block ? atomic_load_explicit(&block->pool->user_words[block->index], memory_order_acquire) : 0;
}

void lmngr_block_set_user(lmngr_block *block, uint64_t word)
{
    if (block) /* Publishes what the word may point to; pairs with lmngr_block_user(). */
        atomic_store_explicit(&block->pool->user_words[block->index], word, memory_order_release);
}

static lmngr_block *lent_block(const lmngr_pool *pool, size_t index)
{
    lmngr_block *block = index < pool->shape.most ? lmi_descriptor(pool, index) : NULL;
    return block && block->state >= LMI_FIRST_EPOCH ? block : NULL;
}

lmngr_block *lmngr_block_by_index(const lmngr_pool *pool, size_t index)
{
    return pool && pool->ready ? lent_block(pool, index) : NULL;
}

lmngr_block *lmngr_block_at(const lmngr_pool *pool, const void *addr)
{
    if (!pool || !pool->ready)
        return NULL;
    const struct lmi_shape *shape = &pool->shape;
    size_t offset = (uintptr_t)addr - (uintptr_t)pool->memory.base;
    return offset % shape->stride < shape->block_size ? lent_block(pool, offset / shape->stride) : NULL;
}

/* ---- Regions ---- */

static inline const struct lmi_share *region_of(const lmngr_block *block, const lmngr_nc *nc, size_t *index)
{
    size_t slot;
    const struct lmi_binding *binding =
        block->state >= LMI_FIRST_EPOCH ? lmi_find_binding(block->pool, nc, &slot) : NULL;
    if (!binding)
        return NULL;
    *index = lmi_region_index(block->pool, binding, block->index);
    return binding->regions[*index];
}

void *lmngr_block_handle(const lmngr_block *block, const lmngr_nc *nc)
{
    size_t index;
    const struct lmi_share *share = block && nc ? region_of(block, nc, &index) : NULL;
    return share ? share->handle : NULL;
}

static lmngr_status find_region(const lmngr_block *block, const lmngr_nc *nc, struct lmi_place *place, size_t *index)
{
    if (!block || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "the block or the context is NULL");
    /* Read first, so that a removed key never carries the generation that its removal began. */
    uint64_t generation = block->pool->generation;
    const struct lmi_share *share = region_of(block, nc, index);
    if (!share)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "block %u is not lent, or its pool lacks context \"%s\"", block->index,
                        nc->name);
    *place = (struct lmi_place){share->handle, share->range.start, share->range.end, share->region.access, generation};
    return LMNGR_OK;
}

lmngr_status lmi_block_locate(const lmngr_block *block, const lmngr_nc *nc, struct lmi_place *place)
{
    size_t index;
    return find_region(block, nc, place, &index);
}

lmngr_status lmngr_block_region(const lmngr_block *block, const lmngr_nc *nc, size_t *region, size_t *offset)
{
    struct lmi_place place;
    size_t index;
    lmngr_status status = find_region(block, nc, &place, &index);
    if (status == LMNGR_OK && region)
        *region = index;
    if (status == LMNGR_OK && offset)
        *offset = (uintptr_t)block->addr - place.start;
    return status;
}

static lmngr_pool_region describe_region(const lmngr_pool *pool, const struct lmi_share *share, size_t index)
{
    struct lmi_remote remote = {0};
    if (share->nc->remote)
        share->nc->remote(share->nc->arg, share->handle, share->range.start, &remote);
    return (lmngr_pool_region){.index = index,
                               .addr = share->region.addr,
                               .len = share->region.len,
                               .handle = share->handle,
                               .remote_addr = remote.addr,
                               .key = remote.key,
                               .generation = pool->generation};
}

/* Needs `admin`. The caller's array has elements of the size that its first one gives. */
static lmngr_status list_regions(const lmngr_pool *pool, const struct lmi_binding *binding, lmngr_pool_region *regions,
                                 size_t capacity, size_t *count)
{
    size_t found = 0;
    for (size_t index = 0; index < binding->region_count; index++) {
        if (!binding->regions[index])
            continue;
        if (found < capacity) {
            lmngr_pool_region ours = describe_region(pool, binding->regions[index], index);
            void *theirs = (char *)regions + found * regions->struct_size;
            memmove(theirs, &regions->struct_size, sizeof regions->struct_size);
            lmngr_status status = lmi_write_struct(theirs, &ours, sizeof ours, "lmngr_pool_region");
            if (status != LMNGR_OK)
                return status;
        }
        found++;
    }
    *count = found;
    return LMNGR_OK;
}

lmngr_status lmngr_list_regions(lmngr_pool *pool, const lmngr_nc *nc, lmngr_pool_region *regions, size_t capacity,
                                size_t *count)
{
    if (!pool || !nc || !count || (!regions && capacity > 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_list_regions: the pool, the context or an output is NULL");
    lmngr_status status = lmngr_init(pool);
    if (status != LMNGR_OK)
        return status;
    size_t slot;
    pthread_mutex_lock(&pool->admin);
    const struct lmi_binding *binding = lmi_find_binding(pool, nc, &slot);
    status = binding ? list_regions(pool, binding, regions, capacity, count)
                     : LMI_FAIL(LMNGR_ERR_NOT_FOUND, "context \"%s\" is not in the pool", nc->name);
    pthread_mutex_unlock(&pool->admin);
    return status;
}
