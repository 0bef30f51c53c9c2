/* Growing and trimming. Each chunk has its place in the range that init set aside, so the pool stays contiguous. */
#include "lmngr/pool/expose.h"
#include "lmngr/pool/poison.h"
#include "lmngr/pool/tcache.h"
#include "lmngr/rcache/releases.h"
#include <string.h>

/* Poison takes real memory, so the rest of a larger pool gets it only as blocks are freed. */
enum { MOST_POISONED_AHEAD = 64 << 20 };

static size_t chunk_offset(const lmngr_pool *pool, size_t chunk)
{
    return lmi_chunk_start(&pool->shape, chunk) * pool->shape.stride;
}

static bool has_spoiled_block(const lmngr_pool *pool, size_t chunk)
{
    size_t end = pool->any_spoiled ? lmi_chunk_start(&pool->shape, chunk + 1) : 0;
    for (size_t index = lmi_chunk_start(&pool->shape, chunk); index < end; index++)
        if (lmi_is_spoiled(pool, index))
            return true;
    return false;
}

/* Gives back the pages of a chunk that is no longer registered, with any that it shares with absent neighbours. */
static void vacate(lmngr_pool *pool, size_t chunk)
{
    pool->huge_bytes -= pool->chunk_huge_bytes[chunk];
    if (has_spoiled_block(pool, chunk)) {
        pool->chunks[chunk] = LMI_ABANDONED;
        pthread_mutex_lock(&pool->lock);
        pool->absent_chunks--;
        pthread_mutex_unlock(&pool->lock);
        return;
    }
    pool->chunks[chunk] = LMI_ABSENT;
    size_t count = lmi_chunk_count(&pool->shape), page = pool->memory.page_size, from = chunk, to = chunk + 1;
    size_t start = chunk_offset(pool, from), end = chunk_offset(pool, to);
    while (from > 0 && pool->chunks[from - 1] == LMI_ABSENT && chunk_offset(pool, from) > lmi_align_down(start, page))
        from--;
    while (to < count && pool->chunks[to] == LMI_ABSENT && chunk_offset(pool, to) < lmi_align_up(end, page))
        to++;
    start = chunk_offset(pool, from);
    end = to == count ? pool->memory.len : chunk_offset(pool, to);
    if (lmi_memory_release(&pool->memory, start, end))
        lmi_releases_announce((uintptr_t)pool->memory.base + start, (uintptr_t)pool->memory.base + end);
}

/* `mark` is lmi_poison or lmi_unpoison. */
static void mark_chunk(lmngr_pool *pool, size_t chunk, void (*mark)(void *, size_t))
{
    size_t start = chunk_offset(pool, chunk), end = lmi_min(chunk_offset(pool, chunk + 1), MOST_POISONED_AHEAD);
    if (!pool->poison || start >= end)
        return;
    mark(pool->memory.base + start, end - start);
    pool->poisoned_bytes = lmi_max(pool->poisoned_bytes, end);
}

lmngr_status lmi_chunk_add(lmngr_pool *pool, size_t chunk)
{
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    size_t count = lmi_pool_bindings(pool, bindings);
    pool->chunks[chunk] = LMI_PRESENT;
    mark_chunk(pool, chunk, lmi_unpoison);
    size_t *huge_bytes = &pool->chunk_huge_bytes[chunk];
    lmngr_status status =
        lmi_memory_commit(&pool->memory, chunk_offset(pool, chunk), chunk_offset(pool, chunk + 1), huge_bytes);
    pool->huge_bytes += *huge_bytes;
    if (status == LMNGR_OK)
        status = lmi_regions_register(pool, bindings, count, chunk, chunk + 1);
    mark_chunk(pool, chunk, lmi_poison);
    if (status != LMNGR_OK) {
        vacate(pool, chunk);
        return status;
    }
    pool->exposed_len = lmi_max(pool->exposed_len, chunk_offset(pool, chunk + 1));
    pthread_mutex_lock(&pool->lock);
    pool->absent_chunks--;
    pool->growths++;
    lmi_list_add_chunk(pool, chunk);
    pthread_mutex_unlock(&pool->lock);
    return LMNGR_OK;
}

lmngr_status lmi_pool_grow(lmngr_pool *pool, size_t growths, bool patient)
{
    lmngr_status status = lmi_pool_take_admin(pool, patient);
    if (status != LMNGR_OK)
        return status;
    const uint8_t *absent = memchr(pool->chunks, LMI_ABSENT, lmi_chunk_count(&pool->shape));
    if (absent && pool->growths == growths)
        status = lmi_chunk_add(pool, (size_t)(absent - pool->chunks));
    pthread_mutex_unlock(&pool->admin);
    if (status == LMNGR_OK)
        return LMNGR_OK;
    /* A pool that has reached the pinned budget is as full as one that has reached its cap. */
    return LMI_FAIL(status == LMNGR_ERR_LIMIT ? LMNGR_ERR_EXHAUSTED : status, "the pool cannot grow: %s",
                    lmngr_last_error());
}

static bool is_idle(const lmngr_pool *pool, size_t chunk)
{
    size_t end = lmi_min(lmi_chunk_start(&pool->shape, chunk + 1), pool->reach);
    for (size_t index = lmi_chunk_start(&pool->shape, chunk); index < end; index++)
        if (lmi_descriptor(pool, index)->state != LMI_IDLE)
            return false;
    return true;
}

/* Takes the idle chunks' blocks off the list, and returns how many. */
static size_t withdraw_idle_chunks(lmngr_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    lmi_tcaches_drain(pool);
    size_t before = pool->blocks;
    for (size_t chunk = 1; chunk < lmi_chunk_count(&pool->shape); chunk++) {
        if (pool->chunks[chunk] == LMI_PRESENT && is_idle(pool, chunk)) {
            pool->chunks[chunk] = LMI_LEAVING;
            pool->absent_chunks++; /* already, so that a starved thread waits to grow instead of failing */
        }
    }
    lmi_list_purge(pool);
    size_t withdrawn = before - pool->blocks;
    pthread_mutex_unlock(&pool->lock);
    return withdrawn;
}

static lmngr_status drop_chunk(lmngr_pool *pool, size_t chunk)
{
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    lmngr_status status = LMNGR_OK;
    for (size_t i = lmi_pool_bindings(pool, bindings); i-- > 0;)
        if (lmi_regions_deregister(pool, bindings[i], chunk, chunk + 1) != LMNGR_OK)
            status = LMNGR_ERR_REGISTER;
    for (struct lmi_binding *binding = pool->removed; binding; binding = binding->next)
        if (lmi_regions_deregister(pool, binding, chunk, chunk + 1) != LMNGR_OK)
            status = LMNGR_ERR_REGISTER;
    vacate(pool, chunk);
    return status;
}

lmngr_status lmngr_trim(lmngr_pool *pool, size_t *blocks)
{
    lmngr_status status = lmi_pool_check(pool, __func__);
    if (status != LMNGR_OK)
        return status;
    pthread_mutex_lock(&pool->admin);
    size_t withdrawn = pool->ready && pool->exposures == 0 ? withdraw_idle_chunks(pool) : 0;
    if (withdrawn > 0)
        pool->generation++;
    for (size_t chunk = 1; pool->ready && chunk < lmi_chunk_count(&pool->shape); chunk++)
        if (pool->chunks[chunk] == LMI_LEAVING && drop_chunk(pool, chunk) != LMNGR_OK)
            status = LMNGR_ERR_REGISTER;
    pthread_mutex_unlock(&pool->admin);
    if (status == LMNGR_OK && blocks)
        *blocks = withdrawn;
    return status;
}

/* Needs `admin`. */
static lmngr_status fill_gaps(lmngr_pool *pool)
{
    size_t end = lmi_chunk_count(&pool->shape);
    while (end > 1 && pool->chunks[end - 1] == LMI_ABSENT)
        end--;
    lmngr_status status = LMNGR_OK;
    for (size_t chunk = 1; status == LMNGR_OK && chunk < end; chunk++)
        if (pool->chunks[chunk] == LMI_ABSENT)
            status = lmi_chunk_add(pool, chunk);
    pool->exposed_len = lmi_chunk_start(&pool->shape, end) * pool->shape.stride;
    return status;
}

lmngr_status lmi_pool_expose(lmngr_pool *pool, lmngr_region *memory)
{
    lmngr_status status = lmngr_init(pool);
    if (status != LMNGR_OK)
        return status;
    pthread_mutex_lock(&pool->admin);
    if ((status = fill_gaps(pool)) == LMNGR_OK)
        pool->exposures++;
    pthread_mutex_unlock(&pool->admin);
    *memory = (lmngr_region){.struct_size = sizeof *memory,
                             .addr = pool->memory.base,
                             .len = lmi_min(pool->shape.most * pool->shape.stride, pool->memory.len),
                             .fd = pool->memory.fd,
                             .offset = pool->memory.fd_offset,
                             .kind = pool->memory.kind};
    return status;
}

void lmi_pool_conceal(lmngr_pool *pool)
{
    pool->exposures--;
}

size_t lmi_pool_exposed_len(const lmngr_pool *pool)
{
    return lmi_min(pool->exposed_len, pool->memory.len);
}
