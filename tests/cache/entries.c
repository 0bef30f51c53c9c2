/* Contexts, kinds of get, and the calls that work on entries. */
#include "tests/cache/rig.h"
#include <stdlib.h>

static struct mock mocks[LMNGR_MAX_CONTEXTS + 1];
static lmngr_rcache *cache;
static size_t mock_count;

static void start(size_t count, size_t max_reg_bytes)
{
    OK(lmngr_rcache_create(NULL, &cache));
    for (mock_count = 0; mock_count < count; mock_count++) {
        mock_start(&mocks[mock_count], max_reg_bytes, 0);
        OK(lmngr_rcache_append_nc(cache, mocks[mock_count].nc));
    }
}

static void end(void)
{
    OK(lmngr_rcache_destroy(cache));
    for (size_t i = 0; i < mock_count; i++)
        mock_end(&mocks[i]);
}

static lmngr_reg *get(const void *addr, size_t len, unsigned access, const lmngr_get_params *params)
{
    lmngr_reg *reg = NULL;
    OK(lmngr_rcache_get_with(cache, addr, len, access, params, &reg));
    return reg;
}

static void use(const void *addr, size_t len, unsigned access, const lmngr_get_params *params)
{
    lmngr_rcache_put(get(addr, len, access, params));
}

Test(entries, bad_input_says_what_is_wrong)
{
    start(1, 0);
    char *pages = map_pages(3);
    lmngr_reg *reg = NULL;
    use(pages, PAGE, READ, NULL);
    CHECK(munmap(pages + PAGE, PAGE) == 0);
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, 3 * PAGE, READ, &reg), "not mapped");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, NULL, 1, READ, &reg), "NULL");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, 0, READ, &reg), "empty");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, SIZE_MAX, READ, &reg), "wraps");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, (void *)(UINTPTR_MAX - 8), 4, READ, &reg), "wraps");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, 1, 0, &reg), "access");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, 1, 1 << 16, &reg), "access");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(cache, pages, 1, READ, NULL), "NULL");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get(NULL, pages, 1, READ, &reg), "NULL");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_with(cache, pages, 1, READ, WITH(.flags = 64), &reg), "flags");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_with(cache, pages, 1, READ, WITH(.nc_count = 1), &reg), "ncs is NULL");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_with(cache, pages, 1, READ, WITH(.ncs = &mocks[1].nc, .nc_count = 1), &reg),
          "append");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_get_with(cache, pages, 1, READ, &(lmngr_get_params){0}, &reg), "struct_size");
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_invalidate(cache, pages, 0), "empty");
    CHECK(!reg && mocks[0].calls == 1);
    reg = get(pages, 1, READ, NULL);
    FAILS(LMNGR_ERR_STATE, lmngr_rcache_destroy(cache), "held");
    lmngr_rcache_put(reg);
    setenv("LMNGR_RCACHE_MAX_ENTRIES", "many", 1);
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_create(NULL, &cache), "LMNGR_RCACHE_MAX_ENTRIES");
    end();
}

Test(entries, any_of_32_contexts_may_refuse_and_nothing_is_left_behind)
{
    start(LMNGR_MAX_CONTEXTS, 0);
    mock_start(&mocks[mock_count], 0, 0);
    OK(lmngr_rcache_append_nc(cache, mocks[0].nc));
    FAILS(LMNGR_ERR_LIMIT, lmngr_rcache_append_nc(cache, mocks[mock_count++].nc), "32");
    char *page = map_pages(1);
    lmngr_reg *reg;
    for (size_t k = 0; k < LMNGR_MAX_CONTEXTS; k++) {
        mock_refuse_next(&mocks[k]);
        GIVES(LMNGR_ERR_REGISTER, lmngr_rcache_get(cache, page, PAGE, READ, &reg));
        CHECK(mocks[0].live == 0 && stats_of(cache).entries == 0 && stats_of(cache).bytes == 0);
    }
    reg = get(page, PAGE, READ, NULL);
    for (size_t k = 0; k < LMNGR_MAX_CONTEXTS; k++)
        CHECK(mocks[k].live == 1 && ((lmngr_region *)lmngr_reg_handle(reg, mocks[k].nc))->addr == page);
    lmngr_rcache_put(reg);
    end();
}

Test(entries, contexts_come_and_go_without_disturbing_the_others)
{
    start(3, 0);
    char *pages = map_pages(4);
    lmngr_reg *reg = get(pages, PAGE, READ, WITH(.ncs = &mocks[1].nc, .nc_count = 1));
    CHECK(!lmngr_reg_handle(reg, mocks[0].nc) && lmngr_reg_handle(reg, mocks[1].nc) && mocks[0].calls == 0);
    use(pages, PAGE, READ, NULL);
    use(pages + 2 * PAGE, PAGE, READ, NULL);
    CHECK(mocks[0].calls == 2 && mocks[1].calls == 2);

    OK(lmngr_rcache_remove_nc(cache, mocks[2].nc));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_rcache_remove_nc(cache, mocks[2].nc));
    CHECK(mocks[2].live == 1 && !lmngr_reg_handle(reg, mocks[2].nc) && lmngr_reg_handle(reg, mocks[1].nc));
    GIVES(LMNGR_ERR_STATE, lmngr_nc_destroy(mocks[2].nc));
    lmngr_rcache_put(reg);
    use(pages + 2 * PAGE, PAGE, READ, NULL);
    CHECK(mocks[2].live == 0 && mocks[0].calls == 2);

    OK(lmngr_rcache_append_nc(cache, mocks[2].nc));
    use(pages + 2 * PAGE, PAGE, READ, NULL);
    CHECK(mocks[2].live == 1 && mocks[0].calls == 2);
    end();
}

Test(entries, an_exact_get_exposes_no_other_byte_or_right)
{
    start(1, 0);
    char *pages = map_pages(4);
    use(pages, 4 * PAGE, LMNGR_ACCESS_ALL, NULL);
    for (int round = 0; round < 3; round++)
        for (size_t len = 100; len <= 300; len += 100) {
            lmngr_reg *reg = get(pages + 10, len, LMNGR_ACCESS_REMOTE_READ, WITH(.flags = LMNGR_GET_EXACT));
            const lmngr_region *region = lmngr_reg_handle(reg, mocks[0].nc);
            CHECK(region->addr == pages + 10 && region->len == len && region->access == LMNGR_ACCESS_REMOTE_READ);
            lmngr_rcache_put(reg);
        }
    use(pages, 4 * PAGE, READ, WITH(.flags = LMNGR_GET_EXACT));
    CHECK(mocks[0].calls == 5 && stats_of(cache).hits == 6);
    use(pages, PAGE, READ, WITH(.flags = LMNGR_GET_UNCACHED));
    CHECK(mocks[0].calls == 6 && mocks[0].live == 5 && stats_of(cache).uncached_asked == 1);
    end();
}

Test(entries, a_long_range_has_segments_and_a_short_one_never_does)
{
    start(1, 3 * PAGE);
    char *pages = map_pages(10);
    lmngr_reg *reg = get(pages + 1, 8 * PAGE, READ, NULL);
    void *handle;
    size_t len = 0, segments = 0;
    for (char *at = pages + 1; at < pages + 1 + 8 * PAGE; at += len, segments++) {
        OK(lmngr_reg_segment(reg, mocks[0].nc, at, &handle, &len));
        CHECK(((lmngr_region *)handle)->addr == at && ((lmngr_region *)handle)->len == len);
    }
    CHECK(segments == 3);
    FAILS(LMNGR_ERR_ARG, lmngr_reg_segment(reg, mocks[0].nc, pages, &handle, &len), "outside");
    lmngr_rcache_put(reg);
    use(pages + 1, 8 * PAGE, READ, NULL);
    CHECK(mocks[0].calls == 3);
    reg = get(pages + 2 * PAGE + 5, 3 * PAGE, READ, NULL);
    const lmngr_region *region = lmngr_reg_handle(reg, mocks[0].nc);
    CHECK(region->addr == pages + 2 * PAGE + 5 && region->len == 3 * PAGE);
    lmngr_rcache_put(reg);
    end();
}

Test(entries, find_delete_invalidate_and_flush)
{
    start(1, 0);
    char *pages = map_pages(8);
    for (size_t i = 0; i < 8; i += 2)
        use(pages + i * PAGE, PAGE, READ, NULL);
    lmngr_reg *found[2];
    size_t count = 0;
    GIVES(LMNGR_ERR_NOT_FOUND,
          lmngr_rcache_get_with(cache, pages, 2 * PAGE, READ, WITH(.flags = LMNGR_GET_FIND), found));
    use(pages + 8, 8, READ, WITH(.flags = LMNGR_GET_FIND));
    OK(lmngr_rcache_find_all(cache, pages + PAGE, 6 * PAGE, found, 2, &count));
    CHECK(count == 3 && lmngr_reg_addr(found[0]) == pages + 2 * PAGE && lmngr_reg_addr(found[1]) == pages + 4 * PAGE);
    lmngr_rcache_delete(found[0]);
    CHECK(mocks[0].live == 4 && lmngr_reg_access(found[0]) == READ);
    lmngr_rcache_put(found[0]);
    OK(lmngr_rcache_invalidate(cache, pages + PAGE - 1, 2));
    CHECK(mocks[0].live == 3);
    OK(lmngr_rcache_cleanup(cache));
    CHECK(mocks[0].live == 2);
    OK(lmngr_rcache_flush(cache));
    CHECK(mocks[0].live == 1 && lmngr_reg_handle(found[1], mocks[0].nc));
    lmngr_rcache_put(found[1]);
    CHECK(mocks[0].live == 0 && mocks[0].calls == 4);
    end();
}

static void count_release(void *releases, void *handle)
{
    CHECK(handle == mocks);
    ++*(int *)releases;
}

Test(entries, an_inserted_registration_is_served_until_its_memory_goes)
{
    start(1, 0);
    char *pages = map_pages(2);
    int releases = 0;
    lmngr_reg *reg;
    lmngr_region region = {sizeof region, pages, 2 * PAGE, READ_WRITE, .fd = -1};
    OK(lmngr_rcache_insert(cache, &region, mocks[0].nc, mocks, count_release, &releases, &reg));
    lmngr_rcache_put(reg);
    reg = get(pages + PAGE, 8, READ, NULL);
    CHECK(lmngr_reg_handle(reg, mocks[0].nc) == mocks && mocks[0].calls == 0);
    lmngr_rcache_put(reg);
    CHECK(munmap(pages, PAGE) == 0);
    FAILS(LMNGR_ERR_ARG, lmngr_rcache_insert(cache, &region, mocks[0].nc, mocks, count_release, &releases, &reg),
          "not mapped");
    CHECK(releases == 1);
    end();
}

Test(entries, without_leave_pinned_the_last_put_deregisters)
{
    START(.flags = LMNGR_RCACHE_UNPIN);
    char *page = map_pages(1);
    lmngr_reg *reg = hold(page, PAGE);
    CHECK(hits(page, PAGE) && rig.live == 1);
    lmngr_rcache_put(reg);
    CHECK(rig.live == 0 && !is_watched(page));
    rig_end();
    setenv("LMNGR_LEAVE_PINNED", "0", 1);
    START();
    CHECK(!hits(page, PAGE) && rig.live == 0);
    rig_end();
}

Test(entries, invalidating_by_hand_needs_no_monitor)
{
    START(.flags = LMNGR_RCACHE_BY_HAND);
    char *page = map_pages(1);
    CHECK(!is_stale(page, PAGE) && hits(page, PAGE) && !is_watched(page));
    map_over(page, PAGE);
    OK(lmngr_rcache_invalidate(rig.cache, page, PAGE));
    CHECK(!is_stale(page, PAGE));
    char *other = map_pages(1);
    CHECK(!hits(other, PAGE));
    OK(lmngr_rcache_invalidate(rig.cache, other, PAGE));
    CHECK(rig.live == 2 && hits(page, PAGE) && rig.live == 1); /* even a hit cleans up */
    rig_end();
}

Test(entries, a_refused_deregistration_is_reported_once)
{
    start(1, 0);
    lmngr_reg *reg = get(map_pages(1), PAGE, READ, NULL);
    lmngr_rcache_put(reg);
    mocks[0].refuse_dereg = true;
    FAILS(LMNGR_ERR_REGISTER, lmngr_rcache_flush(cache), "refused to deregister");
    CHECK(stats_of(cache).entries == 0);
    OK(lmngr_rcache_destroy(cache));
}

Test(entries, scattered_entries_never_use_up_the_programs_mappings)
{
    char text[32];
    CHECK(lmi_read_text("/proc/sys/vm/max_map_count", text, sizeof text));
    size_t limit = strtoull(text, NULL, 10), entries = lmi_min(limit / 4 + 500, 20000);
    start(1, 0);
    char *pages = map_pages(2 * entries);
    for (size_t i = 0; i < entries; i++)
        use(pages + 2 * i * PAGE, PAGE, READ, NULL);
    CHECK(stats_of(cache).entries == entries && munmap(pages, 2 * entries * PAGE) == 0);
    for (size_t i = 0; i < entries; i++)
        use(map_fenced(1), PAGE, READ, NULL);
    CHECK(stats_of(cache).entries <= limit / 4 + 1 && stats_of(cache).uncached == 0);
    end();
}
