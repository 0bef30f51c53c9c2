/* Cutting chunks into regions that each context accepts, and registering them all or not at all. */
#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include "lmngr/pool/tcache.h"
#include "lmngr/rcache/reclaim.h"
#include <stdio.h>
#include <stdlib.h>

enum { MOST_HELPERS = 64 };

/* A run of blocks that is, or is to be, one registration. */
struct piece {
    struct lmi_binding *binding;
    size_t start, end;
};

static size_t divide_up(size_t value, size_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

lmngr_status lmi_binding_lay_out(const lmngr_pool *pool, struct lmi_binding *binding)
{
    const struct lmi_shape *shape = &pool->shape;
    size_t limit = binding->nc->ops.max_reg_bytes;
    if (shape->block_size > limit)
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "context \"%s\" registers at most %zu bytes at once, but a block is %zu; use smaller blocks",
                        binding->nc->name, limit, shape->block_size);
    binding->region_blocks = (uint32_t)lmi_min((limit - shape->block_size) / shape->stride + 1, shape->most);
    binding->first_regions = (uint32_t)divide_up(shape->first, binding->region_blocks);
    binding->chunk_regions = (uint32_t)divide_up(shape->grow_by, binding->region_blocks);
    size_t regions = binding->first_regions + (lmi_chunk_count(shape) - 1) * binding->chunk_regions;
    free(binding->regions);
    binding->region_count = regions;
    if (!(binding->regions = calloc(regions, sizeof(struct lmi_share *))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu handles of context \"%s\"", regions, binding->nc->name);
    return LMNGR_OK;
}

static struct lmi_share **slot_of(const lmngr_pool *pool, const struct piece *piece)
{
    return &piece->binding->regions[lmi_region_index(pool, piece->binding, piece->start)];
}

/* Starts a walk, for next_piece(). */
static struct piece before_chunk(const lmngr_pool *pool, struct lmi_binding *binding, size_t chunk)
{
    return (struct piece){.binding = binding, .end = lmi_chunk_start(&pool->shape, chunk)};
}

static bool next_piece(const lmngr_pool *pool, struct piece *piece, size_t to)
{
    const struct lmi_shape *shape = &pool->shape;
    for (size_t start = piece->end; start < lmi_chunk_start(shape, to);) {
        size_t chunk = lmi_chunk_of(shape, start), chunk_end = lmi_chunk_start(shape, chunk + 1);
        if (pool->chunks[chunk] == LMI_PRESENT || pool->chunks[chunk] == LMI_LEAVING) {
            piece->start = start;
            piece->end = lmi_min(start + piece->binding->region_blocks, chunk_end);
            return true;
        }
        start = chunk_end;
    }
    return false;
}

/* A region that would pass the limit leaves out its last block's padding. */
static size_t piece_len(const lmngr_pool *pool, const struct piece *piece)
{
    return lmi_min((piece->end - piece->start) * pool->shape.stride, piece->binding->nc->ops.max_reg_bytes);
}

static size_t piece_cost(const lmngr_pool *pool, const struct piece *piece)
{
    return lmi_region_cost(piece->binding->nc,
                           &(lmngr_region){.len = piece_len(pool, piece), .kind = pool->memory.kind});
}

/* ---- Deregistering ---- */

static void spoil(lmngr_pool *pool, const struct piece *piece)
{
    pthread_mutex_lock(&pool->lock);
    for (size_t index = piece->start; index < piece->end; index++)
        pool->spoiled[index / 8] |= (uint8_t)(1U << index % 8);
    pool->any_spoiled = true;
    lmi_list_update_quick_epoch(pool);
    lmi_tcaches_drain(pool);
    lmi_list_purge(pool);
    pthread_mutex_unlock(&pool->lock);
    pool->register_failures++;
}

void lmi_regions_withdraw(lmngr_pool *pool, struct lmi_binding *binding, size_t from, size_t to)
{
    for (struct piece piece = before_chunk(pool, binding, from); next_piece(pool, &piece, to);) {
        struct lmi_share *share = *slot_of(pool, &piece);
        if (share)
            lmi_share_withdraw(share);
    }
}

lmngr_status lmi_regions_deregister(lmngr_pool *pool, struct lmi_binding *binding, size_t from, size_t to)
{
    lmi_regions_withdraw(pool, binding, from, to);
    lmngr_status status = LMNGR_OK;
    for (struct piece piece = before_chunk(pool, binding, from); next_piece(pool, &piece, to);) {
        struct lmi_share **slot = slot_of(pool, &piece);
        if (!*slot)
            continue;
        if (lmi_share_drop(*slot) == LMNGR_OK) {
            pool->pinned_bytes -= piece_cost(pool, &piece);
        } else {
            spoil(pool, &piece);
            status = LMNGR_ERR_REGISTER;
        }
        *slot = NULL;
    }
    return status;
}

/* ---- Registering ---- */

/* Pieces [0, shared) are of thread-safe contexts, and go to whichever thread is free. */
struct batch {
    lmngr_pool *pool;
    struct piece *pieces;
    size_t count, shared, cost;
    atomic_size_t next;
    _Atomic lmngr_status status;
    char error[LMI_ERROR_BYTES]; /* written by the thread that set `status` */
};

static void register_piece(struct batch *batch, const struct piece *piece)
{
    lmngr_pool *pool = batch->pool;
    const struct lmi_memory *memory = &pool->memory;
    size_t offset = piece->start * pool->shape.stride;
    lmngr_region region = {.struct_size = sizeof region,
                           .addr = memory->base + offset,
                           .len = piece_len(pool, piece),
                           .access = pool->params.access,
                           .fd = memory->fd,
                           .offset = memory->fd < 0 ? 0 : memory->fd_offset + offset,
                           .kind = memory->kind};
    struct lmi_share **slot = slot_of(pool, piece);
    lmngr_status status = lmi_share_register(piece->binding->nc, &region, slot), none = LMNGR_OK;
    if (status == LMNGR_OK)
        pool->pinned_bytes += piece_cost(pool, piece);
    else if (atomic_compare_exchange_strong(&batch->status, &none, status))
        snprintf(batch->error, sizeof batch->error, "%s", lmngr_last_error());
}

static void *register_shared(void *arg)
{
    struct batch *batch = arg;
    for (size_t i; batch->status == LMNGR_OK && (i = batch->next++) < batch->shared;)
        register_piece(batch, &batch->pieces[i]);
    return NULL;
}

/* A helper that cannot start leaves its share to the others. */
static void run_batch(struct batch *batch, size_t most_threads)
{
    size_t threads = lmi_min(most_threads, batch->shared + (batch->count > batch->shared)), started = 0;
    pthread_t helpers[MOST_HELPERS];
    while (started + 1 < threads && started < MOST_HELPERS &&
           lmi_start_thread(&helpers[started], register_shared, batch) == 0)
        started++;
    for (size_t i = batch->shared; i < batch->count && batch->status == LMNGR_OK; i++)
        register_piece(batch, &batch->pieces[i]);
    register_shared(batch);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}

/* Counts the pieces and their cost, and lists them if there is an array. */
static void plan_batch(struct batch *batch, struct lmi_binding *const *bindings, size_t count, size_t from, size_t to)
{
    batch->count = batch->cost = 0;
    for (int safe = 1; safe >= 0; safe--) {
        batch->shared = batch->count;
        for (size_t i = 0; i < count; i++) {
            if ((bool)(bindings[i]->nc->ops.flags & LMNGR_NC_THREAD_SAFE) != safe)
                continue;
            struct piece piece = before_chunk(batch->pool, bindings[i], from);
            for (; next_piece(batch->pool, &piece, to); batch->count++) {
                batch->cost += piece_cost(batch->pool, &piece);
                if (batch->pieces)
                    batch->pieces[batch->count] = piece;
            }
        }
    }
}

/* Idle entries of registration caches give way to a pool. */
static lmngr_status make_room(const lmngr_pool *pool, size_t cost)
{
    for (struct lmi_reap_wait wait = {0};;) {
        lmi_reap_mark(&wait);
        lmngr_status status = lmi_budget_check(pool->pinned_bytes, cost);
        if (status != LMNGR_ERR_EXHAUSTED || !(lmi_rcache_reclaim() || lmi_reap_await(&wait)))
            return status;
    }
}

static lmngr_status register_all(lmngr_pool *pool, struct lmi_binding *const *bindings, size_t count, size_t from,
                                 size_t to)
{
    struct batch batch = {.pool = pool};
    plan_batch(&batch, bindings, count, from, to);
    if (batch.count == 0)
        return LMNGR_OK;
    size_t most_threads;
    lmngr_status status = lmi_option(LMI_OPT_REG_THREADS, &most_threads);
    if (status != LMNGR_OK || (status = lmi_pool_check_memory(pool)) != LMNGR_OK ||
        (status = make_room(pool, batch.cost)) != LMNGR_OK)
        return status;
    if (!(batch.pieces = calloc(batch.count, sizeof *batch.pieces)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to plan %zu registrations", batch.count);
    plan_batch(&batch, bindings, count, from, to);
    run_batch(&batch, most_threads);
    for (const struct piece *piece = batch.pieces; batch.status == LMNGR_OK && piece < batch.pieces + batch.count;
         piece++)
        lmi_share_list(*slot_of(pool, piece), pool->watch, pool->generation);
    free(batch.pieces);
    if (batch.status == LMNGR_OK)
        return LMNGR_OK;
    for (size_t i = 0; i < count; i++)
        (void)lmi_regions_deregister(pool, bindings[i], from, to);
    return LMI_FAIL(batch.status, "%s", batch.error);
}

lmngr_status lmi_regions_register(lmngr_pool *pool, struct lmi_binding *const *bindings, size_t count, size_t from,
                                  size_t to)
{
    lmngr_status status = register_all(pool, bindings, count, from, to);
    if (status != LMNGR_OK)
        pool->register_failures++;
    return status;
}
