#include "tests/pool/support.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

TestSuite(threads, .timeout = 200);

static lmngr_pool *pool;
static pthread_barrier_t barrier;
static struct mock mock;

/* Plain accesses, so that ThreadSanitizer also checks that a block's bytes pass from one owner to the next. */
static lmngr_block *own(lmngr_block *block)
{
    size_t *owners = lmngr_block_addr(block);
    CHECK(++*owners == 1);
    return block;
}

static void disown(lmngr_block *block)
{
    size_t *owners = lmngr_block_addr(block);
    CHECK(--*owners == 0);
    OK(lmngr_free(block));
}

enum { GROWERS = 8, EACH = 101, GROW_BY = 8 };
static lmngr_block *held[GROWERS][EACH];

static void grow_then_free_a_neighbours(void *unused, size_t me)
{
    (void)unused;
    for (size_t i = 0; i < EACH; i++) {
        CHECK(mock_covers(&mock, held[me][i] = own(take(pool))));
        sched_yield();
    }
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < EACH; i++)
        disown(held[(me + 1) % GROWERS][i]);
}

Test(threads, eight_allocate_through_100_growths_free_elsewhere_and_exit)
{
    pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = GROW_BY, .max_list_size = GROWERS * EACH);
    mock_start(&mock, 0, 0);
    OK(lmngr_append_nc(pool, mock.nc));
    pthread_barrier_init(&barrier, NULL, GROWERS);
    for (int round = 1; round <= 10; round++) {
        run_threads(GROWERS, grow_then_free_a_neighbours, NULL);
        CHECK(mock.calls == 1 + 100 * round && query(pool).lent == 0);
        OK(lmngr_alloc_bulk(pool, (lmngr_block **)held, GROWERS * EACH));
        OK(lmngr_free_bulk((lmngr_block **)held, GROWERS * EACH));
        OK(lmngr_trim(pool, NULL));
    }
    OK(lmngr_destroy(pool));
    mock_end(&mock);
}

enum { SHARERS = 6, QUOTA = 4 };
static lmngr_block *_Atomic on_offer;

/* Never holds more than its quota, and swaps blocks with the others, so that they wander between tcaches. */
static void stay_within_quota(void *unused, size_t me)
{
    (void)unused;
    uint64_t seed = me;
    for (int round = 0; round < 20000; round++) {
        lmngr_block *blocks[QUOTA] = {NULL};
        size_t count = 1 + draw(&seed, QUOTA);
        for (size_t i = 0; i < count; i++)
            blocks[i] = own(take(pool));
        blocks[0] = atomic_exchange(&on_offer, blocks[0]);
        if (draw(&seed, 64) == 0)
            sched_yield();
        for (size_t i = 0; i < count; i++)
            disown(blocks[i]);
    }
}

Test(threads, a_pool_with_just_enough_blocks_is_never_exhausted)
{
    pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = SHARERS * QUOTA + 1);
    on_offer = own(take(pool));
    run_threads(SHARERS, stay_within_quota, NULL);
    disown(on_offer);
    OK(lmngr_destroy(pool));
}

/* Thread 0 replaces the pool while the others, which have its blocks in their tcaches, live on. */
static void outlive_pools(void *unused, size_t me)
{
    (void)unused;
    for (int round = 0; round < 20; round++) {
        if (me == 0)
            pool = MAKE_POOL(.block_size = 64, .list_size = 24);
        pthread_barrier_wait(&barrier);
        lmngr_block *blocks[24];
        OK(lmngr_alloc_bulk(pool, blocks, 6));
        pthread_barrier_wait(&barrier);
        OK(lmngr_free_bulk(blocks, 6));
        pthread_barrier_wait(&barrier);
        if (me != 0)
            continue;
        for (size_t i = 0; i < 24; i++)
            blocks[i] = take(pool);
        OK(lmngr_free_bulk(blocks, 24));
        OK(lmngr_destroy(pool));
    }
}

Test(threads, idle_threads_neither_hoard_blocks_nor_keep_a_pool_alive)
{
    pthread_barrier_init(&barrier, NULL, 4);
    run_threads(4, outlive_pools, NULL);
}

static void wait_in_turn(void *unused, size_t me)
{
    (void)unused;
    for (int round = 0; round < 500; round++) {
        lmngr_block *block;
        OK(lmngr_alloc_wait(pool, me % 2 ? LMNGR_WAIT_FOREVER : 100000, &block));
        own(block);
        if (round % 8 == 0)
            usleep(50);
        disown(block);
    }
}

Test(threads, waiters_get_the_blocks_that_others_free)
{
    pool = MAKE_POOL(.list_size = 2);
    run_threads(6, wait_in_turn, NULL);
    CHECK(query(pool).alloc_failures == 0);
    OK(lmngr_destroy(pool));
}

static atomic_bool finished;

/* Every context is destroyed soon after its removal, so a handle that is let go early shows as a use after free. */
static void change_contexts(void)
{
    for (int round = 0; round < 150; round++) {
        OK(lmngr_append_nc(pool, mock.nc));
        usleep(100);
        OK(lmngr_trim(pool, NULL));
        struct mock passing;
        mock_start(&passing, 256, 0);
        OK(lmngr_append_nc(pool, passing.nc));
        OK(lmngr_remove_nc(pool, mock.nc));
        OK(lmngr_remove_nc(pool, passing.nc));
        while (lmngr_nc_destroy(passing.nc) == LMNGR_ERR_STATE)
            usleep(50);
        CHECK(passing.live == 0);
    }
    finished = true;
}

static void use_handles(void *unused, size_t me)
{
    (void)unused;
    if (me == 0)
        change_contexts();
    for (unsigned round = 0; !finished; round++) {
        lmngr_block *first = own(take(pool)), *second = own(take(pool));
        const lmngr_region *region = lmngr_block_handle(second, mock.nc);
        disown(first);
        if (round % 16 == 0)
            usleep(1);
        CHECK(!region || (size_t)((char *)lmngr_block_addr(second) - (char *)region->addr) < region->len);
        disown(second);
    }
}

Test(threads, handles_stay_valid_while_contexts_come_and_go_and_the_pool_is_trimmed)
{
    pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = 1, .max_list_size = 6);
    mock_start(&mock, 0, 0);
    run_threads(4, use_handles, NULL);
    mock_end(&mock);
    OK(lmngr_destroy(pool));
}

static void dawdle(struct mock *unused)
{
    (void)unused;
    usleep(200);
}

static void init_own_pool(void *unused, size_t me)
{
    (void)unused, (void)me;
    lmngr_pool *mine = make_pool(NULL);
    OK(lmngr_append_nc(mine, mock.nc));
    OK(lmngr_init(mine));
    OK(lmngr_destroy(mine));
}

Test(threads, a_context_that_is_not_thread_safe_is_called_by_one_pool_at_a_time)
{
    mock_start(&mock, 256 * KIB, 0);
    mock.during_reg = dawdle;
    run_threads(4, init_own_pool, NULL);
    CHECK(mock.most_inside == 1 && mock.calls == 4 * 6);
    mock_end(&mock);
}

enum { CROWD = 600 };

static void join_crowd(void *unused, size_t me)
{
    (void)unused, (void)me;
    disown(own(take(pool)));
    pthread_barrier_wait(&barrier);
    disown(own(take(pool)));
}

Test(threads, more_threads_than_tcaches_share_the_list)
{
    pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = CROWD);
    pthread_barrier_init(&barrier, NULL, CROWD);
    run_threads(CROWD, join_crowd, NULL);
    OK(lmngr_destroy(pool));
}
