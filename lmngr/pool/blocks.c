/* Lending and taking back. The short paths take no lock and write only the thread's stash and the block's state. */
#include "lmngr/pool/poison.h"
#include "lmngr/pool/pool.h"
#include <stdlib.h>
#include <string.h>

#define SLOW_PATH __attribute__((noinline))
#define NAMED_IN_BULK UINT32_MAX

enum { SEAT_PROBES = 16, FIRST_NAP_NS = 1000000, LONGEST_NAP_NS = 128000000, NS_PER_SECOND = 1000000000 };

/* ---- Stashes ---- */

/* No two live threads share it. A new thread often gets a dead one's value, and with it that thread's stash. */
static inline uintptr_t this_thread(void)
{
#if (defined(__x86_64__) || defined(__aarch64__)) && (__GNUC__ >= 11 || (defined(__clang__) && __clang_major__ >= 14))
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

static inline struct lmi_seat *nth_seat(lmngr_pool *pool, size_t probe)
{
    size_t home = (size_t)((uint64_t)this_thread() * 0x9e3779b97f4a7c15U >> 48);
    return &pool->seats[(home + probe) % LMI_SEATS];
}

static inline struct lmi_stash *my_stash(lmngr_pool *pool)
{
    for (size_t probe = 0; probe < SEAT_PROBES; probe++) {
        struct lmi_seat *seat = nth_seat(pool, probe);
        /* Pairs with seat_me(), in case that was a dead thread. */
        if (LMI_LIKELY(atomic_load_explicit(&seat->thread, memory_order_acquire) == this_thread()))
            return seat->stash;
    }
    return NULL;
}

/* Needs the lock. A thread that gets no stash just uses the list. */
static struct lmi_stash *seat_me(lmngr_pool *pool)
{
    struct lmi_stash *stash = my_stash(pool);
    for (size_t probe = 0; !stash && probe < SEAT_PROBES; probe++) {
        struct lmi_seat *seat = nth_seat(pool, probe);
        if (seat->thread != 0)
            continue;
        if (!(stash = aligned_alloc(_Alignof(struct lmi_stash), sizeof *stash)))
            break;
        memset(stash, 0, sizeof *stash);
        stash->next = pool->stashes;
        pool->stashes = seat->stash = stash;
        seat->thread = this_thread();
    }
    return stash;
}

/* The swap is also the fence that orders this loan against a removal: either lmngr_remove_nc() sees the loan, or the
 * borrower's lookups see the removal. */
static inline lmngr_block *claim(lmngr_pool *pool, struct lmi_stash *stash)
{
    for (unsigned count = atomic_load_explicit(&stash->count, memory_order_relaxed); count > 0;) {
        lmngr_block *block = atomic_load_explicit(&stash->hints[--count], memory_order_relaxed);
        uint64_t stashed = LMI_STASHED;
        bool won = atomic_compare_exchange_strong(&block->state, &stashed, pool->epoch);
        atomic_store_explicit(&stash->count, count, memory_order_relaxed);
        if (LMI_LIKELY(won))
            return block;
    }
    return NULL;
}

static inline void stash_block(struct lmi_stash *stash, unsigned count, lmngr_block *block)
{
    /* Pairs with recall(). */
    atomic_store_explicit(&stash->hints[count], block, memory_order_release);
    atomic_store_explicit(&stash->count, count + 1, memory_order_release);
    /* Publishes the block's bytes; pairs with the swaps in claim() and recall(). The pool may be destroyed at once. */
    atomic_store_explicit(&block->state, LMI_STASHED, memory_order_release);
}

/* ---- Lending ---- */

/* Does not count its failures, since a waiter calls it many times. */
static lmngr_status lend_or_grow(lmngr_pool *pool, lmngr_block **blocks, size_t count)
{
    for (;;) {
        pthread_mutex_lock(&pool->lock);
        struct lmi_stash *stash = seat_me(pool);
        if (stash)
            lmi_list_flush(pool, stash, 0);
        bool lent = lmi_list_lend(pool, blocks, count);
        if (lent && stash && count == 1)
            lmi_list_refill(pool, stash);
        size_t total = pool->blocks, out = pool->out, growths = pool->growths;
        bool can_grow = pool->absent_chunks > 0 && out + count <= pool->shape.most;
        pthread_mutex_unlock(&pool->lock);
        if (lent)
            return LMNGR_OK;
        if (!can_grow)
            return LMI_FAIL(LMNGR_ERR_EXHAUSTED,
                            "%zu of the pool's %zu blocks are lent; free some, or raise its list size or its cap", out,
                            total);
        lmngr_status status = lmi_pool_grow(pool, growths);
        if (status != LMNGR_OK)
            return status;
    }
}

static void nap(lmngr_pool *pool, uint64_t until_ns)
{
    struct timespec until = {(time_t)(until_ns / NS_PER_SECOND), (long)(until_ns % NS_PER_SECOND)};
    pthread_mutex_lock(&pool->lock);
    if (pool->out == pool->blocks)
        pthread_cond_timedwait(&pool->changed, &pool->lock, &until);
    pthread_mutex_unlock(&pool->lock);
}

static void set_waiting(lmngr_pool *pool, bool waiting)
{
    pthread_mutex_lock(&pool->lock);
    pool->waiters = waiting ? pool->waiters + 1 : pool->waiters - 1;
    lmi_list_update_quick_epoch(pool);
    pthread_mutex_unlock(&pool->lock);
}

/* Frees wake a waiter, but for one that was already on its short path. That, and room in the pinned budget, are found
 * by looking again after each nap. */
static lmngr_status wait_for_block(lmngr_pool *pool, uint64_t timeout_ms, lmngr_block **block)
{
    uint64_t now = lmi_now_ns(), nap_ns = FIRST_NAP_NS;
    uint64_t deadline = timeout_ms < (UINT64_MAX - now) / 1000000 ? now + timeout_ms * 1000000 : UINT64_MAX;
    int cancellation; /* a cancelled waiter would keep the lock */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    set_waiting(pool, true);
    lmngr_status status;
    while ((status = lend_or_grow(pool, block, 1)) == LMNGR_ERR_EXHAUSTED && (now = lmi_now_ns()) < deadline) {
        nap(pool, lmi_min(deadline, now + nap_ns));
        nap_ns = lmi_min(2 * nap_ns, LONGEST_NAP_NS);
    }
    set_waiting(pool, false);
    pthread_setcancelstate(cancellation, NULL);
    if (status == LMNGR_ERR_EXHAUSTED)
        return LMI_FAIL(LMNGR_ERR_TIMEOUT, "no block came back in %ju ms: %s", (uintmax_t)timeout_ms,
                        lmngr_last_error());
    return status;
}

/* Without a timeout it does not wait. */
static lmngr_status find_blocks(lmngr_pool *pool, lmngr_block **blocks, size_t count, const uint64_t *timeout_ms)
{
    lmngr_status status = lmngr_init(pool);
    if (status != LMNGR_OK || (status = lmi_pool_check_memory(pool)) != LMNGR_OK)
        return status;
    if (count > pool->shape.most)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "%zu blocks were asked for, but the pool can have only %zu; raise its cap",
                        count, pool->shape.most);
    struct lmi_stash *stash = count == 1 ? my_stash(pool) : NULL;
    lmngr_block *stashed = stash ? claim(pool, stash) : NULL;
    if (stashed) {
        *blocks = stashed;
        return LMNGR_OK;
    }
    status = lend_or_grow(pool, blocks, count);
    return status == LMNGR_ERR_EXHAUSTED && timeout_ms ? wait_for_block(pool, *timeout_ms, blocks) : status;
}

static SLOW_PATH lmngr_status lend(lmngr_pool *pool, lmngr_block **blocks, size_t count, const uint64_t *timeout_ms)
{
    if (!pool || (!blocks && count > 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_alloc: the pool or the output is NULL");
    lmngr_status status = find_blocks(pool, blocks, count, timeout_ms);
    if (status != LMNGR_OK) {
        pool->alloc_failures++;
        return status;
    }
    for (size_t i = 0; pool->poison && i < count; i++)
        lmi_unpoison(blocks[i]->addr, pool->shape.block_size);
    return LMNGR_OK;
}

lmngr_status lmngr_alloc(lmngr_pool *pool, lmngr_block **block)
{
    struct lmi_stash *stash = LMI_LIKELY(pool && block && !pool->careful) ? my_stash(pool) : NULL;
    lmngr_block *stashed = LMI_LIKELY(stash) ? claim(pool, stash) : NULL;
    if (LMI_UNLIKELY(!stashed))
        return lend(pool, block, 1, NULL);
    *block = stashed;
    return LMNGR_OK;
}

lmngr_status lmngr_alloc_wait(lmngr_pool *pool, uint64_t timeout_ms, lmngr_block **block)
{
    return lend(pool, block, 1, &timeout_ms);
}

lmngr_status lmngr_alloc_bulk(lmngr_pool *pool, lmngr_block **blocks, size_t count)
{
    return lend(pool, blocks, count, NULL);
}

/* ---- Taking back ---- */

static lmngr_status check_lent(const lmngr_block *block)
{
    if (!block)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_free: the block is NULL");
    if (block->state < LMI_FIRST_EPOCH)
        return LMI_FAIL(LMNGR_ERR_STATE, "double free: block %u at %p is not lent", block->index, (void *)block->addr);
    return LMNGR_OK;
}

/* While the block is RETURNING no removal waits for it, yet the pool cannot be destroyed. */
static void settle_removals(lmngr_pool *pool, lmngr_block *block)
{
    block->state = LMI_RETURNING;
    if (!lmi_pool_find_due(pool))
        return;
    pthread_mutex_unlock(&pool->lock);
    lmi_pool_settle(pool);
    pthread_mutex_lock(&pool->lock);
}

static SLOW_PATH lmngr_status take_back(lmngr_block *block)
{
    lmngr_status status = check_lent(block);
    if (status != LMNGR_OK || block->pool->inherited)
        return status;
    lmngr_pool *pool = block->pool;
    pthread_mutex_lock(&pool->lock);
    /* Again, in case two threads free it at once. */
    if ((status = check_lent(block)) == LMNGR_OK) {
        if (pool->poison)
            lmi_poison(block->addr, pool->shape.block_size);
        if (pool->removed)
            settle_removals(pool, block);
        struct lmi_stash *stash = pool->quick_epoch == LMI_NO_EPOCH ? NULL : seat_me(pool);
        if (stash && stash->count == LMI_STASH_BLOCKS)
            lmi_list_flush(pool, stash, LMI_STASH_BLOCKS / 2);
        if (stash)
            stash_block(stash, stash->count, block);
        else
            lmi_list_put(pool, block);
    }
    pthread_mutex_unlock(&pool->lock);
    return status;
}

static inline lmngr_status free_block(lmngr_block *block)
{
    lmngr_pool *pool = block->pool;
    struct lmi_stash *stash = my_stash(pool);
    unsigned count = LMI_LIKELY(stash) ? atomic_load_explicit(&stash->count, memory_order_relaxed) : LMI_STASH_BLOCKS;
    /* One test catches a double free, a waiter, and a loan that a removal waits for. */
    if (LMI_UNLIKELY(atomic_load_explicit(&block->state, memory_order_relaxed) !=
                         atomic_load_explicit(&pool->quick_epoch, memory_order_relaxed) ||
                     count == LMI_STASH_BLOCKS || pool->poison))
        return take_back(block);
    stash_block(stash, count, block);
    return LMNGR_OK;
}

lmngr_status lmngr_free(lmngr_block *block)
{
    return LMI_LIKELY(block) ? free_block(block) : take_back(block);
}

lmngr_status lmngr_free_bulk(lmngr_block *const *blocks, size_t count)
{
    if (!blocks && count > 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_free_bulk: the array is NULL");
    lmngr_status status = LMNGR_OK;
    size_t checked = 0;
    for (; checked < count && (status = check_lent(blocks[checked])) == LMNGR_OK; checked++) {
        if (blocks[checked]->next == NAMED_IN_BULK) {
            status = LMI_FAIL(LMNGR_ERR_STATE, "double free: element %zu of the array repeats an earlier one", checked);
            break;
        }
        blocks[checked]->next = NAMED_IN_BULK;
    }
    for (size_t i = 0; i < checked; i++) {
        blocks[i]->next = 0;
        if (status == LMNGR_OK)
            free_block(blocks[i]);
    }
    return status;
}

/* ---- Looking up ---- */

void *lmngr_block_addr(const lmngr_block *block)
{
    return block ? block->addr : NULL;
}

size_t lmngr_block_size(const lmngr_block *block)
{
    return block ? block->pool->shape.block_size : 0;
}

lmngr_block *lmngr_block_at(const lmngr_pool *pool, const void *addr)
{
    if (!pool || !pool->ready)
        return NULL;
    const struct lmi_shape *shape = &pool->shape;
    size_t offset = (uintptr_t)addr - (uintptr_t)pool->memory.base;
    if (offset >= shape->most * shape->stride || offset % shape->stride >= shape->block_size)
        return NULL;
    lmngr_block *block = lmi_descriptor(pool, offset / shape->stride);
    return block->state >= LMI_FIRST_EPOCH ? block : NULL;
}
