/* What a cache sees of a pool, as the pool changes. */
#include "tests/pool/support.h"

#include <sys/mman.h>

static struct mock both, cache_only;
static lmngr_rcache *cache;

static lmngr_pool *start(const lmngr_params *params)
{
    mock_start(&both, 0, LMNGR_NC_DEVICE_MEMORY);
    mock_start(&cache_only, 0, LMNGR_NC_DEVICE_MEMORY);
    lmngr_pool *pool = make_pool(params);
    OK(lmngr_append_nc(pool, both.nc));
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, both.nc));
    return pool;
}

static void finish(lmngr_pool *pool)
{
    OK(lmngr_destroy(pool));
    CHECK(both.live == 0 && cache_only.live == 0);
    OK(lmngr_rcache_destroy(cache));
    mock_end(&both);
    mock_end(&cache_only);
}

static lmngr_region registered_for(const lmngr_block *block, const struct mock *mock)
{
    lmngr_reg *reg;
    OK(lmngr_rcache_get(cache, lmngr_block_addr(block), lmngr_block_size(block), LMNGR_ACCESS_ALL, &reg));
    lmngr_region region = *(lmngr_region *)lmngr_reg_handle(reg, mock->nc);
    lmngr_rcache_put(reg);
    return region;
}

Test(caches, idle_entries_go_at_once_with_a_trimmed_chunk_or_a_removed_context)
{
    lmngr_pool *pool = start(PARAMS(.list_size = 1, .max_list_size = 2));
    lmngr_block *first = take(pool), *second = take(pool);
    registered_for(first, &both);
    registered_for(second, &both);
    CHECK(both.calls == 2);
    OK(lmngr_free(second));
    OK(lmngr_trim(pool, NULL));
    CHECK(both.live == 1);
    OK(lmngr_remove_nc(pool, both.nc));
    OK(lmngr_free(first));
    CHECK(both.live == 0);
    finish(pool);
}

Test(caches, a_context_that_the_pool_lacks_registers_a_block_once_until_its_pages_go)
{
    lmngr_pool *pool = start(PARAMS(.list_size = 1, .max_list_size = 2));
    OK(lmngr_rcache_append_nc(cache, cache_only.nc));
    lmngr_block *first = take(pool);
    for (int round = 1; round <= 3; round++) {
        lmngr_block *second = take(pool);
        for (int i = 0; i < 100; i++)
            CHECK(registered_for(second, &cache_only).fd >= 0);
        CHECK(cache_only.calls == round);
        OK(lmngr_free(second));
        OK(lmngr_trim(pool, NULL));
    }
    OK(lmngr_free(first));
    finish(pool);
}

Test(caches, a_device_pools_block_is_known_for_what_it_is)
{
    lmngr_region memory = {sizeof memory, (void *)((uintptr_t)1 << 40), MIB, .fd = -1, .kind = LMNGR_MEMORY_DEVICE};
    lmngr_pool *pool = start(PARAMS(.memory = &memory));
    lmngr_block *block = take(pool);
    CHECK(registered_for(block, &both).len == MIB && both.calls == 1);
    OK(lmngr_rcache_append_nc(cache, cache_only.nc));
    CHECK(registered_for(block, &cache_only).kind == LMNGR_MEMORY_DEVICE);
    OK(lmngr_free(block));
    finish(pool);
}

/* The child may map something of its own where the pool was. */
static void map_over(void *base)
{
    lmngr_reg *reg;
    CHECK(mmap(base, 64 * KIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == base);
    OK(lmngr_rcache_get(cache, base, 64 * KIB, LMNGR_ACCESS_READ, &reg));
    CHECK(((lmngr_region *)lmngr_reg_handle(reg, both.nc))->fd == -1);
}

Test(caches, a_forked_child_does_not_take_its_own_memory_for_the_pools)
{
    lmngr_pool *pool = start(NULL);
    OK(lmngr_init(pool));
    finish_child(start_child(map_over, query(pool).base));
    finish(pool);
}
