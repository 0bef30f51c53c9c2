#include "tests/pool/support.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

Test(basics, defaults_come_from_the_environment_and_tune_overrides_them)
{
    lmngr_pool *plain = make_pool(NULL);
    lmngr_pool_info info = query(plain);
    CHECK(info.block_size == 64 * KIB && info.list_size == 24 && info.alignment == 4 * KIB && !info.base);
    CHECK(info.access == LMNGR_ACCESS_ALL && info.numa_node == -1);
    setenv("LMNGR_BLOCK_SIZE", "2 KB", 1);
    setenv("LMNGR_LIST_SIZE", "3", 1);
    setenv("LMNGR_ALIGNMENT", "128", 1);
    lmngr_pool *pool = make_pool(NULL);
    info = query(pool);
    CHECK(info.block_size == 2 * KIB && info.list_size == 3 && info.alignment == 128);
    OK(lmngr_tune(pool, 100, 5, 64));
    OK(lmngr_free(take(pool)));
    FAILS(LMNGR_ERR_STATE, lmngr_tune(pool, 200, 5, 64), "before init");
    OK(lmngr_init(pool));
    info = query(pool);
    CHECK(info.block_size == 100 && info.stride == 128 && info.list_size == 5 && info.base);
    OK(lmngr_destroy(pool));
    OK(lmngr_destroy(plain));
}

Test(basics, blocks_are_aligned_contiguous_and_found_by_address)
{
    static const size_t sizes[] = {1, 7, 64, 1000, 4097, 65536}, alignments[] = {1, 8, 512, 4096, 2 * MIB};
    enum { BLOCKS = 131 };
    for (size_t i = 0; i < LMI_COUNT(sizes) * LMI_COUNT(alignments); i++) {
        size_t size = sizes[i / LMI_COUNT(alignments)], alignment = alignments[i % LMI_COUNT(alignments)];
        size_t count = alignment > 4096 ? 3 : BLOCKS;
        lmngr_pool *pool = MAKE_POOL(.block_size = size, .list_size = count, .alignment = alignment);
        lmngr_block *blocks[BLOCKS];
        OK(lmngr_alloc_bulk(pool, blocks, count));
        lmngr_pool_info info = query(pool);
        for (size_t k = 0; k < count; k++) {
            char *addr = lmngr_block_addr(blocks[k]);
            CHECK((uintptr_t)addr % alignment == 0 && addr == (char *)info.base + k * info.stride);
            addr[0] = addr[size - 1] = 1;
            CHECK(lmngr_block_at(pool, addr) == blocks[k] && lmngr_block_at(pool, addr + size - 1) == blocks[k]);
            CHECK(size == info.stride || !lmngr_block_at(pool, addr + size));
        }
        CHECK(!lmngr_block_at(pool, (char *)info.base - 1) && !lmngr_block_at(pool, NULL));
        CHECK(!lmngr_block_at(pool, (char *)info.base + count * info.stride));
        OK(lmngr_free_bulk(blocks, count));
        CHECK(!lmngr_block_at(pool, info.base));
        OK(lmngr_destroy(pool));
    }
    cr_assert_str_eq(lmngr_last_error(), "no error");
}

Test(basics, bad_sizes_change_nothing)
{
    lmngr_pool *pool = MAKE_POOL(.block_size = 100, .list_size = 5, .alignment = 64);
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 0, 5, 64), "empty");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 100, 0, 64), "list size is 0");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 100, 5, 0), "power of two");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 100, 5, 48), "48");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, SIZE_MAX, 1, 64), "too large");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 1, 1, SIZE_MAX / 2 + 1), "too large");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, (size_t)1 << 40, (size_t)1 << 24, 64), "too many");
    FAILS(LMNGR_ERR_ARG, lmngr_tune(pool, 1, SIZE_MAX, 1), "too many");
    lmngr_pool_info info = query(pool);
    CHECK(info.block_size == 100 && info.list_size == 5 && info.alignment == 64);

    OK(lmngr_tune(pool, (size_t)1 << 50, 64, 64));
    FAILS(LMNGR_ERR_NOMEM, lmngr_init(pool), "cannot map");
    OK(lmngr_tune(pool, 100, 5, 64));
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
}

Test(basics, bad_parameters_are_named)
{
    lmngr_pool *pool = NULL;
    FAILS(LMNGR_ERR_ARG, lmngr_create(&(lmngr_params){0}, &pool), "struct_size");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.access = 32), &pool), "access is 0x20");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.flags = 2), &pool), "flags 0x2");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.list_size = 9, .max_list_size = 8), &pool), "max_list_size");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.placement = LMNGR_PLACE_NODE, .numa_node = 9999), &pool), "node 9999");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.numa_node = 1), &pool), "LMNGR_PLACE_NODE");
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.placement = LMNGR_PLACE_DEVICE), &pool), "name");
    FAILS(LMNGR_ERR_NOT_FOUND, lmngr_create(PARAMS(.placement = LMNGR_PLACE_DEVICE, .device = "nic9"), &pool), "nic9");
    setenv("LMNGR_ALIGNMENT", "3k", 1);
    FAILS(LMNGR_ERR_ARG, lmngr_create(NULL, &pool), "LMNGR_ALIGNMENT is \"3k\"");
    setenv("LMNGR_BLOCK_SIZE", "0", 1);
    FAILS(LMNGR_ERR_ARG, lmngr_create(NULL, &pool), "LMNGR_BLOCK_SIZE is \"0\"");
    CHECK(!pool);
}

Test(basics, structs_of_other_releases_are_read_by_their_size)
{
    lmngr_params older = {.struct_size = offsetof(lmngr_params, list_size), .block_size = 512, .list_size = 7};
    lmngr_pool *pool = make_pool(&older);
    CHECK(query(pool).block_size == 512 && query(pool).list_size == 24);
    OK(lmngr_destroy(pool));
    struct {
        lmngr_params known;
        size_t added;
    } newer = {.known.struct_size = sizeof newer};
    OK(lmngr_destroy(make_pool(&newer.known)));
    newer.added = 1;
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_create(&newer.known, &pool), "upgrade");
}

Test(basics, null_arguments_are_errors)
{
    lmngr_pool *pool = make_pool(NULL);
    lmngr_block *block;
    lmngr_nc *nc;
    const lmngr_status results[] = {lmngr_create(NULL, NULL),
                                    lmngr_tune(NULL, 1, 1, 1),
                                    lmngr_init(NULL),
                                    lmngr_destroy(NULL),
                                    lmngr_trim(NULL, NULL),
                                    lmngr_query(pool, NULL),
                                    lmngr_alloc(NULL, &block),
                                    lmngr_alloc(pool, NULL),
                                    lmngr_alloc_wait(pool, 0, NULL),
                                    lmngr_free(NULL),
                                    lmngr_free_bulk(NULL, 1),
                                    lmngr_alloc_bulk(pool, NULL, 1),
                                    lmngr_append_nc(pool, NULL),
                                    lmngr_remove_nc(pool, NULL),
                                    lmngr_nc_create(NULL, NULL, &nc),
                                    lmngr_nc_destroy(NULL),
                                    lmngr_list_devices(0, NULL, 1, NULL)};
    for (size_t i = 0; i < LMI_COUNT(results); i++)
        cr_expect_eq(results[i], LMNGR_ERR_ARG, "call %zu", i);
    CHECK(!lmngr_block_addr(NULL) && !lmngr_block_handle(NULL, NULL) && !lmngr_block_at(pool, &block));
    OK(lmngr_destroy(pool));
}

Test(basics, exhaustion_double_free_and_early_destroy_change_nothing)
{
    lmngr_pool *pool = MAKE_POOL(.list_size = 2);
    lmngr_block *first = take(pool), *second = take(pool), *third = NULL;
    FAILS(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &third), "2 blocks are lent");
    FAILS(LMNGR_ERR_TIMEOUT, lmngr_alloc_wait(pool, 5, &third), "5 ms");
    CHECK(!third);
    OK(lmngr_free(first));
    FAILS(LMNGR_ERR_STATE, lmngr_free(first), "double free");
    FAILS(LMNGR_ERR_STATE, lmngr_destroy(pool), "1 blocks lent");
    FAILS(LMNGR_ERR_STATE, lmngr_free(first), "double free");
    CHECK(take(pool) == first);
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &third));
    OK(lmngr_free(first));
    lmngr_pool_info info = query(pool);
    CHECK(info.lent == 1 && info.peak == 2 && info.alloc_failures == 3);
    OK(lmngr_free(second));
    OK(lmngr_destroy(pool));
}

Test(basics, bulk_calls_do_all_or_nothing)
{
    lmngr_pool *pool = MAKE_POOL(.list_size = 4), *other = make_pool(NULL);
    lmngr_block *blocks[5], *more[2];
    FAILS(LMNGR_ERR_LIMIT, lmngr_alloc_bulk(pool, blocks, 5), "only 4");
    OK(lmngr_alloc_bulk(pool, NULL, 0));
    OK(lmngr_alloc_bulk(pool, blocks, 3));
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc_bulk(pool, more, 2));
    blocks[3] = blocks[1];
    FAILS(LMNGR_ERR_STATE, lmngr_free_bulk(blocks, 4), "element 3");
    blocks[3] = NULL;
    GIVES(LMNGR_ERR_ARG, lmngr_free_bulk(blocks, 4));
    CHECK(query(pool).lent == 3);
    blocks[3] = take(other);
    OK(lmngr_free_bulk(blocks, 4));
    OK(lmngr_destroy(pool));
    OK(lmngr_destroy(other));
}

Test(basics, init_touches_no_page_and_a_block_keeps_its_bytes)
{
    lmngr_pool *pool = MAKE_POOL(.block_size = 32 * KIB, .list_size = 8192);
    lmngr_block *block = take(pool);
    CHECK(resident_pages(query(pool).base, 256 * MIB) == 0);
    unsigned char *bytes = memset(lmngr_block_addr(block), 0xa5, 32 * KIB);
    OK(lmngr_free(block));
    CHECK(take(pool) == block && bytes[0] == 0xa5 && memcmp(bytes, bytes + 1, 32 * KIB - 1) == 0);
    OK(lmngr_free(block));
    OK(lmngr_destroy(pool));
}

Test(basics, a_pool_can_use_the_callers_memory)
{
    char *memory = malloc(10000);
    lmngr_region given = {.struct_size = sizeof given, .addr = memory + 1, .len = 9999, .fd = -1};
    lmngr_pool *pool = MAKE_POOL(.block_size = 1000, .alignment = 16, .memory = &given);
    lmngr_block *block = take(pool);
    CHECK(lmngr_block_addr(block) == memory + 16 && query(pool).list_size == 9);
    OK(lmngr_free(block));
    OK(lmngr_destroy(pool));
    memset(memory, 0, 10000);

    pool = MAKE_POOL(.block_size = 1000, .alignment = 16, .list_size = 10, .memory = &given);
    FAILS(LMNGR_ERR_ARG, lmngr_init(pool), "needs 10080 bytes");
    OK(lmngr_destroy(pool));
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.memory = &given, .huge_pages = LMNGR_HUGE_REQUIRE), &pool), "pages");
    given.fd = 9999;
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.memory = &given), &pool), "set fd to -1");
    given = (lmngr_region){.struct_size = sizeof given, .addr = (void *)4096, .len = 4096, .fd = -1};
    FAILS(LMNGR_ERR_ARG, lmngr_create(PARAMS(.memory = &given), &pool), "not all mapped");
    free(memory);
}

Test(basics, a_pool_whose_memory_was_released_lends_no_more)
{
    char *memory = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    lmngr_watch *watch;
    if (lmngr_watch_create(memory, MIB, NULL, NULL, &watch) != LMNGR_OK)
        cr_skip_test("%s", lmngr_last_error());
    OK(lmngr_watch_destroy(watch));
    lmngr_pool *pool = MAKE_POOL(.memory = &(lmngr_region){sizeof(lmngr_region), memory, MIB, .fd = -1});
    lmngr_block *held = take(pool), *block;
    OK(lmngr_free(take(pool)));
    CHECK(madvise(memory + MIB / 2, MIB / 2, MADV_DONTNEED) == 0);
    FAILS(LMNGR_ERR_STATE, lmngr_alloc(pool, &block), "stale");
    OK(lmngr_free(held));
    OK(lmngr_destroy(pool));
}

struct inheritance {
    lmngr_pool *pool, *unused_pool;
    lmngr_block *block;
    struct mock mock;
};

static void use_inherited_pools(void *arg)
{
    struct inheritance *parents = arg;
    lmngr_block *block;
    CHECK(msync(lmngr_block_addr(parents->block), 1, MS_ASYNC) != 0);
    FAILS(LMNGR_ERR_STATE, lmngr_alloc(parents->pool, &block), "parent");
    GIVES(LMNGR_ERR_STATE, lmngr_trim(parents->pool, NULL));
    OK(lmngr_free(parents->block));
    OK(lmngr_destroy(parents->pool));
    CHECK(parents->mock.live == 1);
    memset(lmngr_block_addr(take(parents->unused_pool)), 0, 64);
}

Test(basics, a_forked_child_has_none_of_the_parents_blocks)
{
    for (size_t flags = 0; flags <= LMNGR_POOL_PRIVATE; flags++) {
        struct inheritance mine = {.pool = MAKE_POOL(.flags = flags), .unused_pool = make_pool(NULL)};
        mock_start(&mine.mock, 0, 0);
        OK(lmngr_append_nc(mine.pool, mine.mock.nc));
        mine.block = take(mine.pool);
        OK(lmngr_free(take(mine.pool)));
        char *bytes = memset(lmngr_block_addr(mine.block), 7, 64);
        finish_child(start_child(use_inherited_pools, &mine));
        CHECK(bytes[0] == 7 && mock_covers(&mine.mock, mine.block));
        OK(lmngr_free(mine.block));
        OK(lmngr_destroy(mine.pool));
        OK(lmngr_destroy(mine.unused_pool));
        mock_end(&mine.mock);
    }
}
