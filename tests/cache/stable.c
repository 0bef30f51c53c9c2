/* Stable holds, and the registrations that pools lend. */
#include "lmngr/nc/nc.h"
#include "tests/cache/rig.h"
#include <stdlib.h>
#include <unistd.h>

enum { GETS = 1000 };

static lmngr_reg *hold_as(size_t flags, const void *addr, size_t len, unsigned access)
{
    lmngr_reg *reg = NULL;
    OK(lmngr_rcache_get_with(rig.cache, addr, len, access, WITH(.flags = flags), &reg));
    return reg;
}

static lmngr_reg *promise(const void *addr, size_t len)
{
    return hold_as(LMNGR_GET_STABLE, addr, len, READ);
}

static void check_gets_inside(char *pages, size_t count)
{
    int before = rig.made;
    uint64_t seed = 1, hits_before = STATS.hits;
    for (size_t i = 0; i < GETS; i++) {
        uint64_t *word = (uint64_t *)pages + draw(&seed, count * PAGE / 8);
        lmngr_reg *reg = hold_as(i % 2 ? LMNGR_GET_STABLE : 0, word, 8, READ);
        *word = i;
        CHECK(i % 16 > 1 || read_through(reg, word) == i);
        lmngr_rcache_put(reg);
    }
    CHECK(rig.made == before && STATS.hits == hits_before + GETS);
}

Test(stable, gets_inside_a_held_file_mapping_register_nothing_until_its_put)
{
    START();
    char *pages = map_file(NULL, 32);
    lmngr_reg *held = promise(pages, 32 * PAGE);
    check_gets_inside(pages, 32);
    CHECK(rig.made == 1 && STATS.entries == 1 && STATS.bytes == 32 * PAGE && STATS.uncached == 0);
    lmngr_rcache_put(held);
    CHECK(rig.live == 0);
    map_file(pages, 32);
    CHECK(!is_stale(pages, PAGE) && rig.made == 2);
    rig_end();
}

Test(stable, it_needs_no_monitor_and_no_leave_pinned)
{
    setenv("LMNGR_MONITOR", "0", 1);
    for (size_t flags = 0; flags <= LMNGR_RCACHE_UNPIN; flags += LMNGR_RCACHE_UNPIN) {
        START(.flags = flags);
        char *pages = map_pages(8);
        lmngr_reg *held = promise(pages, 8 * PAGE);
        check_gets_inside(pages, 8);
        lmngr_rcache_put(held);
        CHECK(rig.live == 0 && rig.made == 1);
        rig_end();
    }
}

Test(stable, watched_memory_stays_cached_afterwards_and_is_guarded_again)
{
    START();
    char *pages = map_pages(4);
    for (int round = 0; round < 3; round++)
        lmngr_rcache_put(promise(pages, 4 * PAGE));
    CHECK(rig.made == 1 && !is_stale(pages, 4 * PAGE) && rig.made == 1);
    map_over(pages, PAGE);
    CHECK(!is_stale(pages, 4 * PAGE) && rig.made == 2);
    rig_end();
}

Test(stable, an_ordinary_hold_does_not_prolong_the_trust)
{
    START();
    uint64_t *word = (uint64_t *)map_file(NULL, 1);
    *word = 7;
    lmngr_reg *held = promise(word, PAGE), *inner = hold(word, PAGE), *found;
    size_t count = 0;
    OK(lmngr_rcache_find_all(rig.cache, word, PAGE, &found, 1, &count));
    lmngr_rcache_put(held);
    map_file(word, 1);
    CHECK(count == 1 && !is_stale(word, PAGE) && read_through(inner, word) == 7 && read_through(found, word) == 7);
    lmngr_rcache_put(inner);
    lmngr_rcache_put(found);
    rig_end();
}

Test(stable, an_inner_stable_hold_keeps_the_trust_for_its_own_pages_only)
{
    START();
    char *pages = map_file(NULL, 8);
    lmngr_reg *outer = promise(pages, 8 * PAGE), *twin = promise(pages + 1, 8 * PAGE - 2);
    lmngr_reg *inner = promise(pages + 2 * PAGE, 2 * PAGE);
    lmngr_rcache_put(outer);
    check_gets_inside(pages, 8);
    lmngr_rcache_put(twin);
    map_file(pages + 4 * PAGE, 1);
    check_gets_inside(pages + 2 * PAGE, 2);
    CHECK(rig.made == 1 && !is_stale(pages + 4 * PAGE, PAGE) && !is_stale(pages + 3 * PAGE, 2 * PAGE));
    lmngr_rcache_put(inner);
    CHECK(rig.live == 0);
    rig_end();
}

Test(stable, other_rights_and_exact_gets_inside_are_registered_once_and_can_be_evicted)
{
    START(.max_entries = 3);
    char *pages = map_file(NULL, 8);
    lmngr_reg *held = promise(pages, 8 * PAGE);
    for (int round = 0; round < 3; round++) {
        lmngr_rcache_put(hold_as(0, pages, PAGE, READ_WRITE));
        lmngr_rcache_put(hold_as(LMNGR_GET_EXACT, pages + 8, 8, READ));
    }
    CHECK(rig.made == 3);
    for (size_t page = 1; page < 8; page++)
        lmngr_rcache_put(hold_as(0, pages + page * PAGE, PAGE, READ_WRITE));
    CHECK(rig.live == 3 && hits(pages, 8 * PAGE));
    lmngr_reg *part = promise(pages, PAGE);
    int made = rig.made;
    lmngr_rcache_put(promise(pages, PAGE));
    lmngr_rcache_put(hold_as(LMNGR_GET_EXACT | LMNGR_GET_STABLE, pages, PAGE, READ));
    CHECK(rig.made == made + 1); /* the wider key would have exposed seven pages */
    lmngr_rcache_put(part);
    lmngr_rcache_put(held);
    CHECK(rig.live == 0);
    rig_end();
}

static void deregister_inserted(void *nc, void *handle)
{
    CHECK(((lmngr_nc *)nc)->ops.dereg(((lmngr_nc *)nc)->arg, handle) == 0);
}

Test(stable, an_inserted_file_mapping_serves_gets_while_it_is_held)
{
    START();
    char *pages = map_file(NULL, 4);
    lmngr_region region = {sizeof region, pages, 4 * PAGE, READ, .fd = -1};
    lmngr_reg *held;
    void *handle;
    CHECK(rig.nc->ops.reg(rig.nc->arg, &region, &handle) == 0);
    OK(lmngr_rcache_insert_stable(rig.cache, &region, rig.nc, handle, deregister_inserted, rig.nc, &held));
    check_gets_inside(pages, 4);
    lmngr_rcache_put(held);
    CHECK(rig.live == 0);
    rig_end();
}

Test(stable, deleting_flushing_and_invalidating_end_the_trust_but_not_the_hold)
{
    START();
    char *page = map_file(NULL, 1);
    for (int way = 0; way < 4; way++) {
        lmngr_reg *held = promise(page, PAGE), *inner = hold(page, 8);
        if (way == 0)
            lmngr_rcache_delete(inner);
        OK(way == 1 ? lmngr_rcache_flush(rig.cache) : LMNGR_OK);
        OK(way == 2 ? lmngr_rcache_invalidate(rig.cache, page, 1) : LMNGR_OK);
        OK(way == 3 ? lmngr_rcache_remove_nc(rig.cache, rig.nc) : LMNGR_OK);
        OK(lmngr_rcache_append_nc(rig.cache, rig.nc));
        CHECK(!hits(page, PAGE) && read_through(held, page) == 0);
        GIVES(LMNGR_ERR_STATE, lmngr_rcache_destroy(rig.cache));
        lmngr_rcache_put(held);
        lmngr_rcache_put(inner);
        CHECK(rig.live == 0);
    }
    rig_end();
}

static void hold_and_put(void *pages, size_t thread)
{
    uint64_t seed = thread + 1;
    for (size_t round = 0; round < scaled(20000); round++) {
        size_t first = draw(&seed, 2), count = 1 + draw(&seed, 2);
        lmngr_reg *held = promise((char *)pages + first * PAGE, count * PAGE);
        lmngr_reg *inner =
            hold_as(LMNGR_GET_FIND | (round % 2 ? LMNGR_GET_STABLE : 0), (char *)pages + first * PAGE, 8, READ);
        CHECK(lmngr_reg_handle(inner, rig.nc));
        lmngr_rcache_put(round % 3 ? held : inner);
        lmngr_rcache_put(round % 3 ? inner : held);
    }
}

Test(stable, overlapping_holds_on_many_threads_each_keep_their_trust_and_leave_nothing)
{
    rig.real_every = SIZE_MAX;
    START();
    run_threads(4, hold_and_put, map_file(NULL, 3));
    CHECK(rig.live == 0);
    rig_end();
}

static lmngr_pool *pool_on_rig(const lmngr_params *params)
{
    lmngr_pool *pool = make_pool(params);
    OK(lmngr_append_nc(pool, rig.nc));
    OK(lmngr_init(pool));
    return pool;
}

Test(lent, a_pools_blocks_are_hits_with_its_own_handles_and_count_against_no_limit)
{
    setenv("LMNGR_MONITOR", "0", 1);
    START(.max_bytes = 1);
    lmngr_pool *pool = pool_on_rig(PARAMS(.block_size = 4 * PAGE, .list_size = 4));
    lmngr_block *block = take(pool);
    lmngr_reg *reg = hold_as(LMNGR_GET_FIND, lmngr_block_addr(block), 8, READ_WRITE);
    CHECK(lmngr_reg_handle(reg, rig.nc) == lmngr_block_handle(block, rig.nc));
    lmngr_rcache_put(reg);
    check_gets_inside(lmngr_block_addr(block), 4);
    CHECK(rig.made == 1 && STATS.misses == 0 && STATS.entries == 0 && STATS.bytes == 0);
    OK(lmngr_free(block));
    OK(lmngr_destroy(pool));
    CHECK(rig.live == 0);
    rig_end();
}

Test(lent, a_trimmed_chunk_is_recalled_and_a_held_entry_outlives_it)
{
    START();
    lmngr_pool *pool = pool_on_rig(PARAMS(.block_size = PAGE, .list_size = 1, .max_list_size = 2));
    lmngr_block *first = take(pool), *added = take(pool);
    uint64_t *word = lmngr_block_addr(added);
    *word = 7;
    lmngr_reg *old = hold(word, PAGE);
    OK(lmngr_free(added));
    OK(lmngr_trim(pool, NULL));
    added = take(pool);
    CHECK(lmngr_block_addr(added) == word && !is_stale(word, PAGE) && rig.made == 3);
    CHECK(read_through(old, word) == 7 && rig.live == 3);
    lmngr_rcache_put(old);
    CHECK(rig.live == 2);
    OK(lmngr_remove_nc(pool, rig.nc));
    OK(lmngr_free(added));
    OK(lmngr_free(first));
    CHECK(rig.live == 0);
    OK(lmngr_destroy(pool));
    rig_end();
}

Test(lent, what_the_pool_lacks_is_registered_once_beside_what_it_lends)
{
    START();
    struct mock other;
    mock_start(&other, 0, 0);
    OK(lmngr_rcache_append_nc(rig.cache, other.nc));
    lmngr_pool *pool = pool_on_rig(PARAMS(.block_size = PAGE, .list_size = 4, .access = READ));
    lmngr_block *block = take(pool);
    char *addr = lmngr_block_addr(block);
    for (int round = 0; round < 3; round++) {
        lmngr_reg *reg = hold(addr, PAGE);
        const lmngr_region *region = lmngr_reg_handle(reg, other.nc);
        CHECK(lmngr_reg_handle(reg, rig.nc) == lmngr_block_handle(block, rig.nc) && region->fd >= 0);
        lmngr_rcache_put(reg);
    }
    CHECK(other.calls == 1 && rig.made == 1 && STATS.bytes == PAGE);
    lmngr_rcache_put(hold_as(LMNGR_GET_EXACT, addr, PAGE, READ));
    lmngr_rcache_put(hold_as(0, addr, PAGE, READ_WRITE));
    CHECK(rig.made == 3);
    OK(lmngr_free(block));
    OK(lmngr_destroy(pool));
    rig_end();
    mock_end(&other);
}
