#include "tests/pool/support.h"

#include <unistd.h>

static void grow_and_trim(size_t flags)
{
    enum { CHUNK = 2 * 64 * KIB };
    struct mock mock;
    mock_start(&mock, 0, 0);
    lmngr_pool *pool = MAKE_POOL(.list_size = 4, .grow_by = 2, .max_list_size = 9, .flags = flags);
    OK(lmngr_append_nc(pool, mock.nc));
    lmngr_block *blocks[9], *extra;
    for (size_t i = 0; i < 9; i++) {
        blocks[i] = take(pool);
        CHECK(lmngr_block_addr(blocks[i]) == (char *)query(pool).base + i * 64 * KIB && mock_covers(&mock, blocks[i]));
        memset(lmngr_block_addr(blocks[i]), 1, 64 * KIB);
    }
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &extra));
    size_t trimmed;
    OK(lmngr_trim(pool, &trimmed));
    CHECK(trimmed == 0 && mock.live == 4 && query(pool).generation == 0);

    /* Only block 7 stays lent, so the chunks on both sides of its own go. */
    char *second_chunk = lmngr_block_addr(blocks[4]), *kept = lmngr_block_addr(blocks[7]);
    OK(lmngr_free_bulk(blocks, 7));
    OK(lmngr_free(blocks[8]));
    OK(lmngr_trim(pool, &trimmed));
    lmngr_pool_info info = query(pool);
    CHECK(trimmed == 3 && info.list_size == 6 && info.generation == 1 && info.peak == 9 && mock.live == 2);
    CHECK(resident_pages(second_chunk, CHUNK) == 0 && kept[0] == 1 && mock_covers(&mock, blocks[7]));

    OK(lmngr_free(blocks[7]));
    OK(lmngr_alloc_bulk(pool, blocks, 9));
    for (size_t i = 0; i < 9; i++)
        CHECK(mock_covers(&mock, blocks[i]));
    OK(lmngr_free_bulk(blocks, 9));
    OK(lmngr_destroy(pool));
    mock_end(&mock);
}

Test(growth, a_pool_grows_in_place_and_gives_idle_chunks_back)
{
    grow_and_trim(0);
    grow_and_trim(LMNGR_POOL_PRIVATE);
}

Test(growth, chunks_smaller_than_a_page_free_it_together_and_spare_their_neighbours)
{
    enum { BLOCKS = 256 };
    size_t page = (size_t)getpagesize(), size = page / 16;
    lmngr_pool *pool = MAKE_POOL(.block_size = size, .alignment = 8, .list_size = 3, .max_list_size = BLOCKS);
    lmngr_block *blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        memset(lmngr_block_addr(blocks[i] = take(pool)), 9, size);
    lmngr_block *kept = blocks[100];
    blocks[100] = blocks[BLOCKS - 1];
    OK(lmngr_free_bulk(blocks, BLOCKS - 1));
    OK(lmngr_trim(pool, NULL));
    const char *bytes = lmngr_block_addr(kept);
    CHECK(resident_pages(query(pool).base, 16 * page) == 2 && bytes[0] == 9 && bytes[size - 1] == 9);
    OK(lmngr_free(kept));
    OK(lmngr_destroy(pool));
}

Test(growth, a_chunk_that_fails_to_deregister_never_comes_back)
{
    struct mock mock;
    mock_start(&mock, 0, 0);
    lmngr_pool *pool = MAKE_POOL(.list_size = 1, .max_list_size = 3);
    OK(lmngr_append_nc(pool, mock.nc));
    lmngr_block *first = take(pool), *second = take(pool), *extra;
    OK(lmngr_free(second));
    mock.refuse_dereg = true;
    GIVES(LMNGR_ERR_REGISTER, lmngr_trim(pool, NULL));
    mock.refuse_dereg = false;
    lmngr_block *third = take(pool);
    CHECK(third != second);
    GIVES(LMNGR_ERR_EXHAUSTED, lmngr_alloc(pool, &extra));
    OK(lmngr_free(first));
    OK(lmngr_free(third));
    GIVES(LMNGR_ERR_REGISTER, lmngr_destroy(pool));
    mock_end(&mock);
}
