/* The free list behind the tcaches. The caller holds the pool's lock. */
#include "lmngr/pool/tcache.h"

static void push(lmngr_pool *pool, lmngr_block *block)
{
    block->next = pool->head;
    pool->head = block->index + 1;
}

static lmngr_block *take_fresh(lmngr_pool *pool)
{
    size_t index = pool->fresh++;
    lmngr_block *block = lmi_descriptor(pool, index);
    if (!block->pool) {
        block->pool = pool;
        block->addr = pool->memory.base + index * pool->shape.stride;
        block->index = (uint32_t)index;
    }
    pool->reach = lmi_max(pool->reach, pool->fresh);
    return block;
}

static void list_fresh(lmngr_pool *pool)
{
    while (pool->fresh < pool->fresh_end)
        push(pool, take_fresh(pool));
}

/* Used blocks go first, so that no more pages are touched than the peak needs. */
lmngr_block *lmi_list_take(lmngr_pool *pool, uint64_t state)
{
    lmngr_block *block = pool->head ? lmi_descriptor(pool, pool->head - 1) : take_fresh(pool);
    if (pool->head)
        pool->head = block->next;
    pool->peak = lmi_max(pool->peak, ++pool->out);
    /* Publishes a fresh descriptor; pairs with lmngr_block_at(). */
    atomic_store_explicit(&block->state, state, memory_order_release);
    return block;
}

void lmi_list_put(lmngr_pool *pool, lmngr_block *block)
{
    atomic_store_explicit(&block->state, LMI_IDLE, memory_order_relaxed);
    pool->out--;
    if (lmi_is_spoiled(pool, block->index)) {
        pool->blocks--;
        return;
    }
    push(pool, block);
    if (pool->waiters > 0)
        pthread_cond_signal(&pool->changed);
}

void lmi_list_update_quick_epoch(lmngr_pool *pool)
{
    uint64_t epoch = pool->waiters > 0 || pool->any_spoiled ? LMI_NO_EPOCH : pool->epoch;
    atomic_store_explicit(&pool->quick_epoch, epoch, memory_order_relaxed);
}

bool lmi_list_lend(lmngr_pool *pool, lmngr_block **blocks, size_t count)
{
    if (pool->blocks - pool->out < count)
        lmi_tcaches_drain(pool);
    if (pool->blocks - pool->out < count)
        return false;
    for (size_t i = 0; i < count; i++)
        blocks[i] = lmi_list_take(pool, pool->epoch);
    return true;
}

void lmi_list_add_chunk(lmngr_pool *pool, size_t chunk)
{
    list_fresh(pool);
    pool->fresh = lmi_chunk_start(&pool->shape, chunk);
    pool->fresh_end = lmi_chunk_start(&pool->shape, chunk + 1);
    pool->blocks += pool->fresh_end - pool->fresh;
    pthread_cond_broadcast(&pool->changed);
}

static bool is_leaving(const lmngr_pool *pool, size_t index)
{
    return pool->chunks[lmi_chunk_of(&pool->shape, index)] == LMI_LEAVING;
}

void lmi_list_purge(lmngr_pool *pool)
{
    if (pool->fresh < pool->fresh_end && is_leaving(pool, pool->fresh)) {
        pool->blocks -= pool->fresh_end - pool->fresh;
        pool->fresh = pool->fresh_end;
    }
    if (pool->any_spoiled)
        list_fresh(pool);
    for (uint32_t *link = &pool->head; *link;) {
        lmngr_block *block = lmi_descriptor(pool, *link - 1);
        if (is_leaving(pool, block->index) || lmi_is_spoiled(pool, block->index)) {
            *link = block->next;
            pool->blocks--;
        } else {
            link = &block->next;
        }
    }
}
