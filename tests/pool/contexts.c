#include "tests/pool/support.h"

#include "lmngr/nc/nc.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALL = LMNGR_MAX_CONTEXTS };

static struct mock mocks[ALL + 1];

static void append_mocks(lmngr_pool *pool, size_t count, size_t max_reg_bytes, size_t flags)
{
    for (size_t i = 0; i < count; i++) {
        mock_start(&mocks[i], max_reg_bytes, flags);
        OK(lmngr_append_nc(pool, mocks[i].nc));
    }
}

static void destroy_with_mocks(lmngr_pool *pool, size_t count)
{
    OK(lmngr_destroy(pool));
    for (size_t i = 0; i < count; i++)
        mock_end(&mocks[i]);
}

static void expect_live(size_t count, int each)
{
    for (size_t i = 0; i < count; i++)
        CHECK(mocks[i].live == each);
}

Test(contexts, each_of_32_registers_the_pool_once_and_a_33rd_is_refused)
{
    lmngr_pool *pool = MAKE_POOL(.access = LMNGR_ACCESS_READ);
    append_mocks(pool, ALL, 0, 0);
    OK(lmngr_append_nc(pool, mocks[3].nc));
    expect_live(ALL, 0);
    lmngr_block *block = take(pool);
    OK(lmngr_append_nc(pool, mocks[3].nc));
    expect_live(ALL, 1);
    const lmngr_region *region = lmngr_block_handle(block, mocks[3].nc);
    CHECK(region->len == 24 * 64 * KIB && region->access == LMNGR_ACCESS_READ && region->fd >= 0);
    mock_start(&mocks[ALL], 0, 0);
    FAILS(LMNGR_ERR_LIMIT, lmngr_append_nc(pool, mocks[ALL].nc), "32");
    CHECK(!lmngr_block_handle(block, mocks[ALL].nc) && query(pool).contexts == ALL);
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_remove_nc(pool, mocks[ALL].nc));
    GIVES(LMNGR_ERR_STATE, lmngr_nc_destroy(mocks[0].nc));

    OK(lmngr_remove_nc(pool, mocks[7].nc));
    OK(lmngr_append_nc(pool, mocks[ALL].nc));
    for (size_t i = 0; i <= ALL; i++)
        CHECK(mock_covers(&mocks[i], block) == (i != 7));
    OK(lmngr_free(block));
    CHECK(!lmngr_block_handle(block, mocks[0].nc));
    destroy_with_mocks(pool, ALL + 1);
}

/* Each context has two regions in a chunk, and context k refuses its second. */
static void refuse_at_each_stage(size_t k, size_t flags)
{
    lmngr_pool *pool = MAKE_POOL(.block_size = 4 * KIB, .list_size = 2, .max_list_size = 4);
    append_mocks(pool, ALL, 4 * KIB, flags);
    lmngr_block *blocks[4];
    mocks[k].refuse_call = 2;
    FAILS(LMNGR_ERR_REGISTER, lmngr_alloc(pool, &blocks[0]), "Input/output error");
    expect_live(ALL, 0);
    OK(lmngr_alloc_bulk(pool, blocks, 2));
    expect_live(ALL, 2);

    mocks[k].refuse_call = mocks[k].calls + 2;
    FAILS(LMNGR_ERR_REGISTER, lmngr_alloc(pool, &blocks[2]), "cannot grow");
    expect_live(ALL, 2);
    OK(lmngr_alloc_bulk(pool, &blocks[2], 2));
    OK(lmngr_free_bulk(blocks, 4));

    OK(lmngr_remove_nc(pool, mocks[k].nc));
    mocks[k].refuse_call = mocks[k].calls + 1 + (int)k % 4;
    GIVES(LMNGR_ERR_REGISTER, lmngr_append_nc(pool, mocks[k].nc));
    for (size_t i = 0; i < ALL; i++)
        CHECK(mocks[i].live == (i == k ? 0 : 4));
    OK(lmngr_append_nc(pool, mocks[k].nc));
    expect_live(ALL, 4);
    CHECK(query(pool).register_failures == 3);
    destroy_with_mocks(pool, ALL);
}

Test(contexts, a_refusal_by_any_context_is_undone_at_init_growth_and_append)
{
    for (size_t k = 0; k < ALL; k++) {
        refuse_at_each_stage(k, 0);
        refuse_at_each_stage(k, LMNGR_NC_THREAD_SAFE);
    }
}

Test(contexts, every_block_lies_in_one_region_of_each_size_limit)
{
    static const size_t sizes[] = {64 * KIB, 80 * KIB, 100000, 640 * KIB, MIB};
    for (size_t i = 0; i < LMI_COUNT(sizes); i++) {
        size_t count = 10 * MIB / sizes[i];
        lmngr_pool *pool = MAKE_POOL(.block_size = sizes[i], .list_size = count);
        append_mocks(pool, 1, MIB, 0);
        lmngr_block *blocks[160];
        OK(lmngr_alloc_bulk(pool, blocks, count));
        mock_start(&mocks[1], 4 * MIB, 0);
        OK(lmngr_append_nc(pool, mocks[1].nc));
        for (size_t k = 0; k < 2 * count; k++) {
            const lmngr_region *region = lmngr_block_handle(blocks[k / 2], mocks[k % 2].nc);
            CHECK(mock_covers(&mocks[k % 2], blocks[k / 2]) && region->len <= (k % 2 ? 4 * MIB : MIB));
            CHECK(region->offset == (size_t)((char *)region->addr - (char *)query(pool).base));
        }
        CHECK(i > 0 || (mocks[0].live == 10 && mocks[1].live == 3));
        OK(lmngr_free_bulk(blocks, count));
        destroy_with_mocks(pool, 2);
    }
}

Test(contexts, a_block_larger_than_the_limit_is_refused_until_the_pool_is_tuned)
{
    lmngr_pool *pool = MAKE_POOL(.block_size = 2 * MIB);
    append_mocks(pool, 1, MIB, 0);
    FAILS(LMNGR_ERR_LIMIT, lmngr_init(pool), "at most 1048576");
    OK(lmngr_tune(pool, MIB, 2, 2 * MIB));
    OK(lmngr_init(pool));
    expect_live(1, 2);
    destroy_with_mocks(pool, 1);
}

Test(contexts, removal_waits_only_for_blocks_lent_before_it)
{
    lmngr_pool *pool = make_pool(NULL);
    append_mocks(pool, 1, 0, 0);
    lmngr_block *first = take(pool), *second = take(pool);
    const lmngr_region *handle = lmngr_block_handle(first, mocks[0].nc);
    OK(lmngr_remove_nc(pool, mocks[0].nc));
    CHECK(!lmngr_block_handle(first, mocks[0].nc) && query(pool).generation == 1);
    OK(lmngr_free(second));
    lmngr_block *later = take(pool);
    FAILS(LMNGR_ERR_STATE, lmngr_nc_destroy(mocks[0].nc), "in use");
    CHECK(mocks[0].live == 1 && handle->addr == query(pool).base);
    OK(lmngr_free(first));
    CHECK(mocks[0].live == 0);
    mock_end(&mocks[0]);
    OK(lmngr_free(later));
    OK(lmngr_destroy(pool));
}

static int give_address(void *arg, const lmngr_region *region, void **handle)
{
    *handle = arg ? region->addr : NULL;
    return 0;
}

static int do_nothing(void *arg, void *handle)
{
    (void)arg, (void)handle;
    return 0;
}

static void count_call(void *calls)
{
    ++*(int *)calls;
}

Test(contexts, an_abandoned_context_goes_with_its_last_user)
{
    int destroyed = 0;
    lmngr_nc_ops ops = {.struct_size = sizeof ops,
                        .reg = give_address,
                        .dereg = do_nothing,
                        .destroy = count_call,
                        .flags = LMNGR_NC_NO_PIN};
    lmngr_nc *unused, *used;
    OK(lmngr_nc_create(&ops, &destroyed, &unused));
    OK(lmngr_nc_create(&ops, &destroyed, &used));
    lmngr_pool *pool = make_pool(NULL);
    OK(lmngr_append_nc(pool, used));
    lmngr_block *block = take(pool);
    OK(lmngr_remove_nc(pool, used));
    lmi_nc_abandon(unused);
    lmi_nc_abandon(used);
    CHECK(destroyed == 1);
    OK(lmngr_free(block));
    CHECK(destroyed == 2);
    OK(lmngr_destroy(pool));
}

Test(contexts, faulty_callbacks_are_named)
{
    lmngr_nc_ops ops = {.struct_size = sizeof ops, .name = "odd", .reg = give_address, .flags = LMNGR_NC_NO_PIN};
    lmngr_nc *nc;
    FAILS(LMNGR_ERR_ARG, lmngr_nc_create(&ops, NULL, &nc), "dereg");
    ops.dereg = do_nothing;
    OK(lmngr_nc_create(&ops, NULL, &nc));
    lmngr_pool *pool = make_pool(NULL);
    OK(lmngr_append_nc(pool, nc));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "\"odd\" reported success but gave a NULL handle");
    OK(lmngr_remove_nc(pool, nc));
    OK(lmngr_nc_destroy(nc));
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
}

Test(contexts, a_range_that_fails_to_deregister_is_never_used_again)
{
    lmngr_pool *pool = MAKE_POOL(.list_size = 4, .max_list_size = 8);
    append_mocks(pool, 1, 0, 0);
    OK(lmngr_free(take(pool)));
    mocks[0].refuse_dereg = true;
    FAILS(LMNGR_ERR_REGISTER, lmngr_remove_nc(pool, mocks[0].nc), "refused to deregister");
    lmngr_block *blocks[4], *extra;
    OK(lmngr_alloc_bulk(pool, blocks, 4));
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &extra));
    char *base = query(pool).base;
    for (size_t i = 0; i < 4; i++)
        CHECK((char *)lmngr_block_addr(blocks[i]) >= base + 4 * 64 * KIB);
    OK(lmngr_free_bulk(blocks, 4));
    FAILS(LMNGR_ERR_REGISTER, lmngr_destroy(pool), "stays mapped");
    CHECK(msync(base, 1, MS_ASYNC) == 0);
    mock_end(&mocks[0]);
}

Test(contexts, an_init_that_cannot_be_undone_is_retried_elsewhere)
{
    lmngr_pool *pool = MAKE_POOL(.list_size = 2);
    append_mocks(pool, 1, 64 * KIB, 0);
    mocks[0].refuse_call = 2;
    mocks[0].refuse_dereg = true;
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), "refused to register");
    mocks[0].refuse_dereg = false;
    lmngr_block *blocks[2];
    OK(lmngr_alloc_bulk(pool, blocks, 2));
    OK(lmngr_free_bulk(blocks, 2));
    destroy_with_mocks(pool, 1);
}

enum { THREADS = 4 };
static atomic_int registering, arrived;
static pthread_t caller;

/* The first calls return only once THREADS of them are under way. */
static void meet_the_others(struct mock *mock)
{
    (void)mock;
    CHECK(++registering <= THREADS);
    for (arrived++; arrived < THREADS;)
        usleep(100);
    usleep(200);
    registering--;
}

Test(contexts, thread_safe_contexts_register_on_a_bounded_number_of_threads, .timeout = 120)
{
    setenv("LMNGR_REG_THREADS", "4", 1);
    lmngr_pool *pool = make_pool(NULL);
    append_mocks(pool, ALL, 0, LMNGR_NC_THREAD_SAFE);
    for (size_t i = 0; i < ALL; i++)
        mocks[i].during_reg = meet_the_others;
    OK(lmngr_init(pool));
    expect_live(ALL, 1);
    destroy_with_mocks(pool, ALL);
}

static void expect_callers_thread(struct mock *mock)
{
    (void)mock;
    CHECK(pthread_equal(pthread_self(), caller));
}

Test(contexts, other_contexts_register_on_the_callers_thread)
{
    caller = pthread_self();
    lmngr_pool *pool = make_pool(NULL);
    for (size_t i = 0; i < 8; i++) {
        mock_start(&mocks[i], 64 * KIB, i % 2 ? LMNGR_NC_THREAD_SAFE : 0);
        mocks[i].during_reg = i % 2 ? NULL : expect_callers_thread;
        OK(lmngr_append_nc(pool, mocks[i].nc));
    }
    OK(lmngr_init(pool));
    expect_live(8, 24);
    destroy_with_mocks(pool, 8);
}
