/* Blocks with several owners, an index and a word; a pool's regions. */
#include "tests/pool/support.h"

#include <pthread.h>

TestSuite(owners, .timeout = 200);

Test(owners, a_block_comes_back_with_its_last_owner)
{
    struct mock mock;
    mock_start(&mock, 0, 0);
    lmngr_pool *pool = MAKE_POOL(.list_size = 2);
    OK(lmngr_append_nc(pool, mock.nc));
    lmngr_block *block = take(pool), *other = take(pool), *none;
    OK(lmngr_block_retain(block, 3));
    FAILS(LMNGR_ERR_LIMIT, lmngr_block_retain(block, SIZE_MAX), "16777215");
    OK(lmngr_block_retain(block, 0));
    OK(lmngr_free(block));
    CHECK(lmngr_block_owners(block) == 3 && lmngr_block_owners(other) == 1 && mock_covers(&mock, block));
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &none));

    FAILS(LMNGR_ERR_STATE, lmngr_free_bulk((lmngr_block *[]){block, block, other, block, block}, 5), "element 4");
    GIVES(LMNGR_ERR_ARG, lmngr_free_bulk((lmngr_block *[]){block, NULL}, 2));
    OK(lmngr_remove_nc(pool, mock.nc));
    OK(lmngr_free_bulk((lmngr_block *[]){block, other, block}, 3));
    CHECK(lmngr_block_owners(block) == 1 && query(pool).lent == 1 && mock.live == 1);
    OK(lmngr_free(block));
    CHECK(lmngr_block_owners(block) == 0 && lmngr_block_owners(NULL) == 0 && mock.live == 0);
    FAILS(LMNGR_ERR_STATE, lmngr_block_retain(block, 1), "not lent");
    GIVES(LMNGR_ERR_ARG, lmngr_block_retain(NULL, 1));
    OK(lmngr_destroy(pool));
    mock_end(&mock);
}

enum { READERS = 4, SENT = 64 };
static lmngr_pool *shared_pool;
static lmngr_block *sent[SENT];
static pthread_barrier_t barrier;

/* Thread 0 writes the blocks again as soon as it can have them, so an early return is seen, by ThreadSanitizer too. */
static void send_to_all(void *unused, size_t me)
{
    (void)unused;
    for (size_t round = 1; round <= 100; round++) {
        for (size_t i = 0; me == 0 && i < SENT; i++) {
            OK(lmngr_alloc_wait(shared_pool, LMNGR_WAIT_FOREVER, &sent[i]));
            *(size_t *)lmngr_block_addr(sent[i]) = round;
            OK(lmngr_block_retain(sent[i], READERS - 1));
        }
        lmngr_block *mine[SENT];
        pthread_barrier_wait(&barrier);
        memcpy(mine, sent, sizeof mine);
        pthread_barrier_wait(&barrier);
        for (size_t i = 0; i < SENT; i++) {
            CHECK(*(size_t *)lmngr_block_addr(mine[i]) == round);
            if (me % 2 == 0)
                OK(lmngr_free(mine[i]));
        }
        if (me % 2)
            OK(lmngr_free_bulk(mine, SENT));
    }
}

Test(owners, threads_let_go_of_the_same_blocks_at_once)
{
    shared_pool = MAKE_POOL(.block_size = 64, .alignment = 64, .list_size = SENT);
    pthread_barrier_init(&barrier, NULL, READERS);
    run_threads(READERS, send_to_all, NULL);
    OK(lmngr_destroy(shared_pool));
}

Test(owners, an_index_finds_its_block_and_a_word_outlasts_loans)
{
    enum { COUNT = 300 };
    lmngr_pool *pool = MAKE_POOL(.block_size = 100, .alignment = 8, .list_size = 7, .max_list_size = COUNT);
    CHECK(!lmngr_block_by_index(pool, 0) && !lmngr_block_by_index(NULL, 0) && lmngr_block_index(NULL) == SIZE_MAX);
    for (uint64_t round = 0; round < 3; round++) {
        lmngr_block *blocks[COUNT];
        OK(lmngr_alloc_bulk(pool, blocks, COUNT));
        lmngr_pool_info info = query(pool);
        for (size_t i = 0; i < COUNT; i++) {
            size_t index = lmngr_block_index(blocks[i]);
            CHECK(lmngr_block_addr(blocks[i]) == (char *)info.base + index * info.stride);
            CHECK(lmngr_block_by_index(pool, index) == blocks[i] && lmngr_block_user(blocks[i]) == round * ~index);
            lmngr_block_set_user(blocks[i], (round + 1) * ~index);
        }
        OK(lmngr_free_bulk(blocks, COUNT));
        CHECK(!lmngr_block_by_index(pool, 5) && !lmngr_block_by_index(pool, COUNT));
        OK(lmngr_trim(pool, NULL));
    }
    OK(lmngr_destroy(pool));
}

Test(regions, they_are_listed_and_keep_their_indices_through_growth_and_trim)
{
    struct mock mock, absent;
    mock_start(&mock, 8 * KIB, 0);
    mock_start(&absent, 0, 0);
    lmngr_pool *pool = MAKE_POOL(.block_size = 4 * KIB, .list_size = 3, .max_list_size = 9);
    OK(lmngr_append_nc(pool, mock.nc));
    lmngr_pool_region regions[7] = {{.struct_size = sizeof regions[0]}};
    size_t count, index, offset;
    OK(lmngr_list_regions(pool, mock.nc, NULL, 0, &count));
    CHECK(count == 2);
    lmngr_block *blocks[9];
    OK(lmngr_alloc_bulk(pool, blocks, 9));
    OK(lmngr_list_regions(pool, mock.nc, regions, 7, &count));
    CHECK(count == 6 && !regions[6].addr);
    for (size_t i = 0; i < 9; i++) {
        OK(lmngr_block_region(blocks[i], mock.nc, &index, &offset));
        const lmngr_region *registered = regions[index].handle;
        CHECK(regions[index].index == index && registered == lmngr_block_handle(blocks[i], mock.nc));
        CHECK(regions[index].addr == registered->addr && regions[index].len == registered->len);
        CHECK((char *)registered->addr + offset == lmngr_block_addr(blocks[i]));
    }
    lmngr_block *last = lmngr_block_by_index(pool, 8);
    for (size_t i = 0; i < 8; i++)
        OK(lmngr_free(lmngr_block_by_index(pool, i)));
    OK(lmngr_trim(pool, NULL));

    /* As a program built when the struct was shorter would ask. */
    struct {
        size_t struct_size, index;
    } older[4] = {{.struct_size = sizeof older[0]}};
    OK(lmngr_list_regions(pool, mock.nc, (lmngr_pool_region *)older, 3, &count));
    CHECK(count == 4 && older[1].index == 1 && older[2].index == 4 && older[3].struct_size == 0);
    older[0].struct_size = 0;
    FAILS(LMNGR_ERR_ARG, lmngr_list_regions(pool, mock.nc, (lmngr_pool_region *)older, 3, &count), "struct_size");
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_list_regions(pool, absent.nc, regions, 7, &count));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_block_region(last, absent.nc, NULL, NULL));
    GIVES(LMNGR_ERR_ARG, lmngr_list_regions(pool, mock.nc, NULL, 1, &count));
    OK(lmngr_free(last));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_block_region(last, mock.nc, NULL, NULL));
    OK(lmngr_destroy(pool));
    mock_end(&mock);
    mock_end(&absent);
}
