/* A pool's life: create, tune, init, query, destroy. */
#include "lmngr/pool/pool.h"

#include "lmngr/core/process.h"
#include "lmngr/pool/poison.h"
#include "lmngr/pool/tcache.h"
#include "lmngr/rcache/reclaim.h"
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

_Static_assert(sizeof(lmngr_block) <= LMI_CACHE_LINE / 2, "lmi_descriptor() puts two descriptors in a cache line");

lmngr_status lmi_pool_check(const lmngr_pool *pool, const char *call)
{
    if (!pool)
        return LMI_FAIL(LMNGR_ERR_ARG, "%s: the pool is NULL", call);
    if (pool->inherited)
        return LMI_FAIL(LMNGR_ERR_STATE, "the pool belongs to the parent process; make one after the fork");
    return LMNGR_OK;
}

lmngr_status lmi_pool_check_memory(const lmngr_pool *pool)
{
    if (pool->watch && lmngr_watch_released(pool->watch))
        return LMI_FAIL(LMNGR_ERR_STATE,
                        "the pool's memory at %p was unmapped or purged, so its registrations are stale; "
                        "destroy the pool and make another",
                        (void *)pool->memory.base);
    return LMNGR_OK;
}

lmngr_status lmngr_create(const lmngr_params *params, lmngr_pool **pool)
{
    if (!pool)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_create: the output is NULL");
    lmngr_pool *made = aligned_alloc(_Alignof(lmngr_pool), sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a pool");
    memset(made, 0, sizeof *made);
    lmngr_status status = lmi_pool_configure(made, params);
    if (status != LMNGR_OK) {
        free(made);
        return status;
    }
    made->quick_epoch = made->epoch = LMI_FIRST_EPOCH;
    bool on_host = made->plan.given.kind == LMNGR_MEMORY_HOST;
    made->poison = on_host && lmi_poison_wanted();
    made->careful = made->poison || (on_host && made->plan.given.len > 0);
    made->memory.fd = -1;
    pthread_mutex_init(&made->admin, NULL);
    pthread_mutex_init(&made->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&made->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    lmi_registry_add(made);
    *pool = made;
    return LMNGR_OK;
}

lmngr_status lmngr_tune(lmngr_pool *pool, size_t block_size, size_t list_size, size_t alignment)
{
    lmngr_status status = lmi_pool_check(pool, __func__);
    if (status != LMNGR_OK)
        return status;
    pthread_mutex_lock(&pool->admin);
    pthread_mutex_lock(&pool->lock);
    status = pool->ready ? LMI_FAIL(LMNGR_ERR_STATE, "the pool is initialised; tune it before init and the first alloc")
                         : lmi_pool_shape(&pool->params, block_size, list_size, alignment, &pool->shape);
    pthread_mutex_unlock(&pool->lock);
    pthread_mutex_unlock(&pool->admin);
    return status;
}

/* ---- Init. One mapping holds the tables of blocks and of chunks, so that each costs memory
 * only once it is used. ---- */

static size_t descriptor_count(const struct lmi_shape *shape)
{
    return lmi_align_up(shape->most, LMI_DESCRIPTOR_GROUP);
}

static size_t table_bytes(const struct lmi_shape *shape)
{
    return descriptor_count(shape) * (sizeof(lmngr_block) + sizeof(uint64_t)) +
           lmi_chunk_count(shape) * (sizeof(size_t) + 1) + descriptor_count(shape) / 8;
}

static lmngr_status map_tables(lmngr_pool *pool)
{
    const struct lmi_shape *shape = &pool->shape;
    void *tables =
        mmap(NULL, table_bytes(shape), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (tables == MAP_FAILED)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot map the descriptors of %zu blocks: %m", shape->most);
    pool->descriptors = tables;
    pool->user_words = (_Atomic uint64_t *)(pool->descriptors + descriptor_count(shape));
    pool->chunk_huge_bytes = (size_t *)(pool->user_words + descriptor_count(shape));
    pool->chunks = (uint8_t *)(pool->chunk_huge_bytes + lmi_chunk_count(shape));
    pool->spoiled = pool->chunks + lmi_chunk_count(shape);
    return LMNGR_OK;
}

static void own_memory(lmngr_pool *pool)
{
    const struct lmi_memory *memory = &pool->memory;
    if (memory->given && memory->kind == LMNGR_MEMORY_HOST)
        return;
    pool->owned =
        (struct lmi_owned){.range = {.start = (uintptr_t)memory->base, .end = (uintptr_t)memory->base + memory->len},
                           .fd = memory->fd,
                           .offset = memory->fd_offset,
                           .kind = memory->kind};
    lmi_owned_add(&pool->owned);
}

/* Caches let go now, because their registrations may name the descriptor that is about to be closed. */
static void disown_memory(lmngr_pool *pool)
{
    if (pool->owned.range.end == 0)
        return;
    lmi_owned_remove(&pool->owned);
    lmi_rcache_cleanup_all();
}

static void unmap_all(lmngr_pool *pool)
{
    disown_memory(pool);
    if (pool->watch)
        lmngr_watch_destroy(pool->watch);
    pool->watch = NULL;
    if (pool->poison && pool->memory.base)
        lmi_unpoison(pool->memory.base, lmi_max(pool->poisoned_bytes, pool->reach * pool->shape.stride));
    pool->poisoned_bytes = 0;
    lmi_memory_unmap(&pool->memory, pool->any_spoiled);
    if (pool->descriptors)
        munmap(pool->descriptors, table_bytes(&pool->shape));
    pool->descriptors = NULL;
}

static lmngr_status build(lmngr_pool *pool)
{
    const struct lmi_shape *shape = &pool->shape;
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    lmngr_status status = LMNGR_OK;
    for (size_t i = lmi_pool_bindings(pool, bindings); i-- > 0 && status == LMNGR_OK;)
        status = lmi_binding_lay_out(pool, bindings[i]);
    if (status != LMNGR_OK || (status = map_tables(pool)) != LMNGR_OK ||
        (status = lmi_memory_map(&pool->memory, &pool->plan, shape->most * shape->stride, shape->alignment)) !=
            LMNGR_OK)
        return status;
    /* Memory that cannot be watched is taken on trust. */
    if (pool->memory.given && pool->memory.kind == LMNGR_MEMORY_HOST)
        (void)lmngr_watch_create(pool->memory.base, pool->memory.len, NULL, NULL, &pool->watch);
    pool->absent_chunks = lmi_chunk_count(shape);
    return lmi_chunk_add(pool, 0);
}

static lmngr_status init_once(lmngr_pool *pool)
{
    if (pool->ready)
        return LMNGR_OK;
    if (pool->any_spoiled)
        return LMI_FAIL(LMNGR_ERR_STATE,
                        "a context failed to deregister the pool's memory; make a pool over other memory");
    lmngr_status status = build(pool);
    if (status == LMNGR_OK) {
        own_memory(pool);
        pool->ready = true;
        return LMNGR_OK;
    }
    unmap_all(pool);
    /* The next try maps another range, unless the range is the caller's. */
    pthread_mutex_lock(&pool->lock);
    pool->any_spoiled = pool->any_spoiled && pool->plan.given.len > 0;
    lmi_list_update_quick_epoch(pool);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

lmngr_status lmi_pool_take_admin(lmngr_pool *pool, bool patient)
{
    if ((patient ? pthread_mutex_lock(&pool->admin) : pthread_mutex_trylock(&pool->admin)) == 0)
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_PENDING, "another thread is still registering or deregistering the pool's memory");
}

lmngr_status lmi_pool_init(lmngr_pool *pool, bool patient)
{
    lmngr_status status = lmi_pool_check(pool, "lmngr_init");
    if (status != LMNGR_OK || pool->ready || (status = lmi_pool_take_admin(pool, patient)) != LMNGR_OK)
        return status;
    status = init_once(pool);
    pthread_mutex_unlock(&pool->admin);
    return status;
}

lmngr_status lmngr_init(lmngr_pool *pool)
{
    return lmi_pool_init(pool, true);
}

/* ---- Query and destroy ---- */

/* The smallest that any block has. */
static size_t page_size_of(const lmngr_pool *pool)
{
    bool some_small = pool->memory.transparent && pool->huge_bytes < pool->blocks * pool->shape.stride;
    return some_small ? lmi_page_size() : pool->memory.page_size;
}

lmngr_status lmngr_query(lmngr_pool *pool, lmngr_pool_info *info)
{
    lmngr_status status = lmi_pool_check(pool, __func__);
    if (status != LMNGR_OK)
        return status;
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    pthread_mutex_lock(&pool->lock);
    lmi_tcaches_drain(pool);
    bool ready = pool->ready;
    lmngr_pool_info ours = {.base = ready ? pool->memory.base : NULL,
                            .block_size = pool->shape.block_size,
                            .alignment = pool->shape.alignment,
                            .stride = pool->shape.stride,
                            .list_size = ready ? pool->blocks : pool->shape.first,
                            .max_list_size = pool->shape.most,
                            .page_size = ready ? page_size_of(pool) : 0,
                            .contexts = lmi_pool_bindings(pool, bindings),
                            .lent = pool->out,
                            .peak = pool->peak,
                            .pinned_bytes = pool->pinned_bytes,
                            .alloc_failures = pool->alloc_failures,
                            .register_failures = pool->register_failures,
                            .generation = pool->generation,
                            .numa_node = pool->plan.numa_node,
                            .access = pool->params.access,
                            .huge_bytes = pool->huge_bytes,
                            .kind = pool->plan.given.kind};
    pthread_mutex_unlock(&pool->lock);
    return lmi_write_struct(info, &ours, sizeof ours, "lmngr_pool_info");
}

static lmngr_status check_unused(lmngr_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    lmi_tcaches_drain(pool);
    size_t lent = pool->out, waiters = pool->waiters;
    pthread_mutex_unlock(&pool->lock);
    if (lent > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "the pool still has %zu blocks lent; free them before destroying it", lent);
    if (waiters > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "%zu threads are waiting for a block of the pool", waiters);
    return LMNGR_OK;
}

lmngr_status lmngr_destroy(lmngr_pool *pool)
{
    /* A child's exit handlers may come here, and must leave the parent's registrations alone. */
    if (pool && pool->inherited)
        return LMNGR_OK;
    lmngr_status status = lmi_pool_check(pool, __func__);
    if (status != LMNGR_OK || (status = check_unused(pool)) != LMNGR_OK)
        return status;
    if (pool->exposures > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "the pool is a region of an agent; close that region first");
    lmi_registry_remove(pool);
    lmi_pool_settle(pool);
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    for (size_t i = lmi_pool_bindings(pool, bindings); i-- > 0;)
        (void)lmi_binding_end(pool, bindings[i]);
    if (pool->any_spoiled)
        status =
            LMI_FAIL(LMNGR_ERR_REGISTER, "the pool is gone, but a context refused to deregister part of it, so its "
                                         "memory stays mapped and must not be used again");
    unmap_all(pool);
    for (struct lmi_tcache *tcache = pool->tcaches, *next; tcache; tcache = next) {
        next = tcache->next;
        free(tcache);
    }
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    pthread_mutex_destroy(&pool->admin);
    free(pool);
    return status;
}
