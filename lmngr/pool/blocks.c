/* Lending and taking back. The short paths take no lock and write only the thread's tcache and the block's state. */
#include "lmngr/pool/poison.h"
#include "lmngr/pool/tcache.h"
#include <stdlib.h>
#include <string.h>

#define SLOW_PATH __attribute__((noinline))
#define SHORT_PATH __attribute__((aligned(LMI_CACHE_LINE)))
#define NAMED_IN_BULK UINT32_MAX
#define MOST_OWNERS (UINT64_MAX / LMI_OWNER)

enum { FIRST_NAP_NS = 1000000, LONGEST_NAP_NS = 128000000, NS_PER_SECOND = 1000000000 };

/* ---- Lending ---- */

/* Does not count its failures, since a waiter calls it many times. `patient` is lmi_pool_take_admin()'s. */
static lmngr_status lend_or_grow(lmngr_pool *pool, lmngr_block **blocks, size_t count, bool patient)
{
    for (;;) {
        pthread_mutex_lock(&pool->lock);
        struct lmi_tcache *tcache = lmi_tcache_of_thread(pool);
        if (tcache)
            lmi_tcache_empty(pool, tcache);
        bool lent = lmi_list_lend(pool, blocks, count);
        if (lent && tcache)
            lmi_tcache_refill(pool, tcache);
        size_t total = pool->blocks, out = pool->out, growths = pool->growths;
        bool can_grow = pool->absent_chunks > 0 && out + count <= pool->shape.most;
        pthread_mutex_unlock(&pool->lock);
        if (lent)
            return LMNGR_OK;
        if (!can_grow)
            return LMI_FAIL(LMNGR_ERR_EXHAUSTED,
                            "%zu of the pool's %zu blocks are lent; free some, or raise its list size or its cap", out,
                            total);
        lmngr_status status = lmi_pool_grow(pool, growths, patient);
        if (status != LMNGR_OK)
            return status;
    }
}

static bool lend_from_tcache(lmngr_pool *pool, lmngr_block **blocks, size_t count)
{
    struct lmi_tcache *tcache = lmi_my_tcache(pool);
    if (!tcache || (int64_t)LMI_PEEK(tcache->count) - LMI_PEEK(tcache->floor) < (int64_t)count)
        return false;
    size_t claimed = 0;
    for (lmngr_block *block; claimed < count && (block = lmi_tcache_claim(pool, tcache));)
        blocks[claimed++] = block;
    if (claimed == count)
        return true;
    while (claimed > 0) /* blocks were stolen meanwhile */
        lmngr_free(blocks[--claimed]);
    return false;
}

static lmngr_status try_lending(lmngr_pool *pool, lmngr_block **blocks, size_t count, bool patient)
{
    lmngr_status status = LMNGR_OK;
    if ((pool->careful || !pool->ready) && (status = lmi_pool_init(pool, patient)) == LMNGR_OK)
        status = lmi_pool_check_memory(pool);
    if (status != LMNGR_OK)
        return status;
    if (count > pool->shape.most)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "%zu blocks were asked for, but the pool can have only %zu; raise its cap",
                        count, pool->shape.most);
    return lend_from_tcache(pool, blocks, count) ? LMNGR_OK : lend_or_grow(pool, blocks, count, patient);
}

static bool is_worth_waiting(const lmngr_pool *pool, lmngr_status status)
{
    return status == LMNGR_PENDING || (status == LMNGR_ERR_EXHAUSTED && pool->ready);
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

/* Frees wake a waiter, but for one that was already on its short path. That, room in the pinned budget and a free
 * `admin` are found by looking again after each nap. */
static lmngr_status wait_for_block(lmngr_pool *pool, uint64_t timeout_ms, lmngr_block **block)
{
    uint64_t now = lmi_now_ns(), nap_ns = FIRST_NAP_NS;
    uint64_t deadline = timeout_ms < (UINT64_MAX - now) / 1000000 ? now + timeout_ms * 1000000 : UINT64_MAX;
    int cancellation; /* a cancelled waiter would keep the lock */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    set_waiting(pool, true);
    lmngr_status status;
    while (is_worth_waiting(pool, status = try_lending(pool, block, 1, false)) && (now = lmi_now_ns()) < deadline) {
        nap(pool, lmi_min(deadline, now + nap_ns));
        nap_ns = lmi_min(2 * nap_ns, LONGEST_NAP_NS);
    }
    set_waiting(pool, false);
    pthread_setcancelstate(cancellation, NULL);
    if (is_worth_waiting(pool, status))
        return LMI_FAIL(LMNGR_ERR_TIMEOUT, "no block came in %ju ms: %s", (uintmax_t)timeout_ms, lmngr_last_error());
    return status;
}

/* Without a timeout it does not wait for a block. */
static SLOW_PATH lmngr_status lend(lmngr_pool *pool, lmngr_block **blocks, size_t count, const uint64_t *timeout_ms)
{
    if (!pool || (!blocks && count > 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_alloc: the pool or the output is NULL");
    lmngr_status status = try_lending(pool, blocks, count, !timeout_ms);
    if (timeout_ms && is_worth_waiting(pool, status))
        status = wait_for_block(pool, *timeout_ms, blocks);
    if (status != LMNGR_OK) {
        pool->alloc_failures++;
        return status;
    }
    for (size_t i = 0; pool->poison && i < count; i++)
        lmi_unpoison(blocks[i]->addr, pool->shape.block_size);
    return LMNGR_OK;
}

static inline bool lend_quickly(lmngr_pool *pool, lmngr_block **block)
{
    struct lmi_tcache *tcache = pool && block ? lmi_my_tcache(pool) : NULL;
    return tcache && lmi_tcache_claim_quickly(pool, tcache, block);
}

static SLOW_PATH lmngr_status lend_one(lmngr_pool *pool, lmngr_block **block)
{
    return lend_quickly(pool, block) ? LMNGR_OK : lend(pool, block, 1, NULL);
}

/* Looks only in the thread's first slot, which is nearly always the one that it got. */
SHORT_PATH lmngr_status lmngr_alloc(lmngr_pool *pool, lmngr_block **block)
{
    if (LMI_UNLIKELY(!pool || !block))
        return lend_one(pool, block);
    const struct lmi_tcache_slot *slot = lmi_nth_tcache_slot(pool, 0);
    if (LMI_LIKELY(lmi_is_mine(slot) && lmi_tcache_claim_quickly(pool, slot->tcache, block)))
        return LMNGR_OK;
    return lend_one(pool, block);
}

lmngr_status lmngr_alloc_wait(lmngr_pool *pool, uint64_t timeout_ms, lmngr_block **block)
{
    return lend_quickly(pool, block) ? LMNGR_OK : lend(pool, block, 1, &timeout_ms);
}

lmngr_status lmngr_alloc_bulk(lmngr_pool *pool, lmngr_block **blocks, size_t count)
{
    return lend(pool, blocks, count, NULL);
}

/* ---- Several owners ---- */

static size_t owners_in(uint64_t state)
{
    return state < LMI_FIRST_EPOCH ? 0 : 1 + state / LMI_OWNER;
}

size_t lmngr_block_owners(const lmngr_block *block)
{
    return block ? owners_in(block->state) : 0;
}

lmngr_status lmngr_block_retain(lmngr_block *block, size_t count)
{
    if (!block)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_block_retain: the block is NULL");
    uint64_t state = block->state;
    do {
        if (state < LMI_FIRST_EPOCH)
            return LMI_FAIL(LMNGR_ERR_STATE, "block %u at %p is not lent, so it cannot gain an owner", block->index,
                            (void *)block->addr);
        if (count > MOST_OWNERS - owners_in(state))
            return LMI_FAIL(LMNGR_ERR_LIMIT, "block %u has %zu owners and cannot gain %zu; the most is %ju",
                            block->index, owners_in(state), count, (uintmax_t)MOST_OWNERS);
    } while (!atomic_compare_exchange_weak(&block->state, &state, state + count * LMI_OWNER));
    return LMNGR_OK;
}

/* False for the last owner. Publishes this one's use of the block; pairs with the last one's load of the state. */
static bool leave_to_other_owners(lmngr_block *block)
{
    for (uint64_t state = block->state; state >= LMI_OWNER;)
        if (atomic_compare_exchange_weak(&block->state, &state, state - LMI_OWNER))
            return true;
    return false;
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
    if (status != LMNGR_OK || leave_to_other_owners(block) || block->pool->inherited)
        return status;
    lmngr_pool *pool = block->pool;
    pthread_mutex_lock(&pool->lock);
    /* Again, in case two threads free it at once. */
    if ((status = check_lent(block)) == LMNGR_OK) {
        if (pool->poison)
            lmi_poison(block->addr, pool->shape.block_size);
        if (pool->removed)
            settle_removals(pool, block);
        struct lmi_tcache *tcache = pool->quick_epoch == LMI_NO_EPOCH ? NULL : lmi_tcache_of_thread(pool);
        if (tcache) {
            lmi_tcache_make_room(pool, tcache);
            lmi_tcache_push(tcache, tcache->count, block);
        } else {
            lmi_list_put(pool, block);
        }
    }
    pthread_mutex_unlock(&pool->lock);
    return status;
}

static inline bool tcache_quickly(struct lmi_tcache *tcache, lmngr_block *block)
{
    int count = LMI_PEEK(tcache->count);
    /* One test catches a double free, other owners, a waiter, and a loan that a removal waits for. */
    if (LMI_UNLIKELY(atomic_load_explicit(&block->state, memory_order_acquire) != LMI_PEEK(block->pool->quick_epoch) ||
                     count >= LMI_PEEK(tcache->quick_room)))
        return false;
    lmi_tcache_push(tcache, count, block);
    return true;
}

static SLOW_PATH lmngr_status free_block(lmngr_block *block)
{
    struct lmi_tcache *tcache = block ? lmi_my_tcache(block->pool) : NULL;
    return tcache && tcache_quickly(tcache, block) ? LMNGR_OK : take_back(block);
}

SHORT_PATH lmngr_status lmngr_free(lmngr_block *block)
{
    if (LMI_UNLIKELY(!block))
        return free_block(block);
    const struct lmi_tcache_slot *slot = lmi_nth_tcache_slot(block->pool, 0);
    return LMI_LIKELY(lmi_is_mine(slot) && tcache_quickly(slot->tcache, block)) ? LMNGR_OK : free_block(block);
}

/* The usual case, found by marking. A block with other owners cannot be marked, since they may be in this call too. */
static bool are_distinct_and_unshared(lmngr_block *const *blocks, size_t count)
{
    size_t marked = 0;
    while (marked < count && blocks[marked] && owners_in(blocks[marked]->state) == 1 &&
           blocks[marked]->next != NAMED_IN_BULK)
        blocks[marked++]->next = NAMED_IN_BULK;
    for (size_t i = 0; i < marked; i++)
        blocks[i]->next = 0;
    return marked == count;
}

static int by_address(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t) * (lmngr_block *const *)left, b = (uintptr_t) * (lmngr_block *const *)right;
    return (a > b) - (a < b);
}

static size_t last_place_of(const lmngr_block *block, lmngr_block *const *blocks, size_t count)
{
    while (count > 1 && blocks[count - 1] != block)
        count--;
    return count - 1;
}

static lmngr_status check_owners(lmngr_block *const *blocks, size_t count)
{
    lmngr_block **sorted = calloc(count, sizeof(lmngr_block *));
    if (!sorted)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to check %zu blocks; free them one by one", count);
    qsort(memcpy(sorted, blocks, count * sizeof(lmngr_block *)), count, sizeof(lmngr_block *), by_address);
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0, named = 0; i < count && status == LMNGR_OK; i++) {
        named = i > 0 && sorted[i] == sorted[i - 1] ? named + 1 : 1;
        if ((status = check_lent(sorted[i])) == LMNGR_OK && named > lmngr_block_owners(sorted[i]))
            status = LMI_FAIL(LMNGR_ERR_STATE,
                              "double free: element %zu of the array repeats a block more often than it has owners",
                              last_place_of(sorted[i], blocks, count));
    }
    free(sorted);
    return status;
}

lmngr_status lmngr_free_bulk(lmngr_block *const *blocks, size_t count)
{
    if (!blocks && count > 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_free_bulk: the array is NULL");
    lmngr_status status = are_distinct_and_unshared(blocks, count) ? LMNGR_OK : check_owners(blocks, count);
    for (size_t i = 0; status == LMNGR_OK && i < count; i++)
        free_block(blocks[i]);
    return status;
}
