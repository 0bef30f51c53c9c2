/* Random operations on four threads, which share the cache, a pool and an allocator, and reuse each other's addresses.
 * The model is the word that was last written to each page. $CACHE_OPERATIONS and $CACHE_SEED change the run. */
#include "tests/cache/rig.h"
#include <lmngr/mpool.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 4, BUFFERS = 6, PAGES = 6, HOLDS = 3 };

enum source { ANONYMOUS, FILE_MAPPING, POOL_BLOCK, ALLOCATION, SOURCES };

struct buffer {
    char *addr;
    enum source source;
    lmngr_block *block;
    uint64_t words[PAGES];
};

struct held {
    lmngr_reg *reg;
    char *addr;
    uint64_t word;
    const struct buffer *buffer;
    size_t first, promised; /* the pages of a stable hold */
};

struct player {
    uint64_t seed, last_word;
    struct buffer buffers[BUFFERS];
    struct held held[HOLDS];
};

static size_t operations, first_seed;
static atomic_size_t stale, stable_holds, borrowed_holds;
static lmngr_pool *pool;
static lmngr_allocator *allocator;

static void fill(struct player *player, struct buffer *buffer, size_t first, size_t count)
{
    for (size_t page = first; page < first + count; page++)
        *(uint64_t *)(buffer->addr + page * PAGE) = buffer->words[page] = ++player->last_word;
}

/* A hold keeps the pages that it had, whatever has become of the address. */
static void put(struct held *held)
{
    if (held->reg && read_through(held->reg, held->addr) != held->word)
        stale++;
    lmngr_rcache_put(held->reg);
    held->reg = NULL;
}

static void get(struct player *player, const struct buffer *buffer, size_t first, size_t count)
{
    struct held *held = &player->held[draw(&player->seed, HOLDS)];
    put(held);
    size_t flags = (draw(&player->seed, 4) ? 0 : LMNGR_GET_EXACT) | (draw(&player->seed, 3) ? 0 : LMNGR_GET_STABLE);
    OK(lmngr_rcache_get_with(rig.cache, buffer->addr + first * PAGE, count * PAGE - 8,
                             draw(&player->seed, 4) ? READ : READ_WRITE, WITH(.flags = flags), &held->reg));
    size_t page = first + draw(&player->seed, count);
    *held = (struct held){held->reg, buffer->addr + page * PAGE,          buffer->words[page], buffer,
                          first,     flags & LMNGR_GET_STABLE ? count : 0};
    stable_holds += held->promised > 0;
    borrowed_holds += buffer->block && lmngr_reg_handle(held->reg, rig.nc) == lmngr_block_handle(buffer->block, rig.nc);
}

/* Ends just the holds that forbid changing those pages. A block's pages go on to its next user, so that is all its own.
 */
static void put_over(struct player *player, const struct buffer *buffer, size_t first, size_t count)
{
    for (struct held *held = player->held; held < player->held + HOLDS; held++)
        if (held->buffer == buffer && (buffer->source >= POOL_BLOCK || (held->promised && held->first < first + count &&
                                                                        first < held->first + held->promised)))
            put(held);
}

static void acquire(struct player *player, struct buffer *buffer)
{
    size_t lot = draw(&player->seed, SOURCES + 2);
    *buffer = (struct buffer){.source = lot < SOURCES ? (enum source)lot : ANONYMOUS};
    if (buffer->source == POOL_BLOCK)
        buffer->addr = lmngr_block_addr(buffer->block = take(pool));
    else if (buffer->source == ALLOCATION)
        OK(lmngr_mem_alloc(allocator, PAGES * PAGE, PAGE, (void **)&buffer->addr));
    else
        buffer->addr = buffer->source == FILE_MAPPING ? map_file(NULL, PAGES) : map_pages(PAGES);
    fill(player, buffer, 0, PAGES);
}

static void release(struct player *player, struct buffer *buffer)
{
    put_over(player, buffer, 0, PAGES);
    if (buffer->source == POOL_BLOCK) {
        OK(lmngr_free(buffer->block));
        OK(lmngr_trim(pool, NULL));
    } else if (buffer->source == ALLOCATION) {
        OK(lmngr_mem_free(allocator, buffer->addr));
        OK(lmngr_allocator_trim(allocator, NULL));
    } else {
        CHECK(munmap(buffer->addr, PAGES * PAGE) == 0);
    }
    buffer->addr = NULL;
}

/* One page, because mremap() refuses a range that spans mappings. */
static void remap(struct player *player, char *page)
{
    char *other = map_pages(1);
    if (draw(&player->seed, 2)) {
        CHECK(mremap(other, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page) == page);
    } else {
        CHECK(mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, other) == other);
        CHECK(munmap(other, PAGE) == 0);
    }
}

static void replace(struct player *player, struct buffer *buffer, size_t first, size_t count)
{
    char *addr = buffer->addr + first * PAGE;
    size_t way = draw(&player->seed, 3);
    put_over(player, buffer, first, count);
    if (buffer->source == FILE_MAPPING) {
        map_file(addr, count);
    } else if (way == 0) {
        map_over(addr, count * PAGE);
    } else if (way == 1) {
        CHECK(madvise(addr, count * PAGE, MADV_DONTNEED) == 0);
        for (size_t page = 0; page < count; page++)
            CHECK(*(uint64_t *)(addr + page * PAGE) == 0);
    } else {
        remap(player, addr);
        count = 1;
    }
    fill(player, buffer, first, count);
}

static void operate(struct player *player, struct buffer *buffer)
{
    size_t first = draw(&player->seed, PAGES), count = 1 + draw(&player->seed, PAGES - first);
    size_t lot = draw(&player->seed, 32);
    if (!buffer->addr)
        acquire(player, buffer);
    else if (lot == 0)
        release(player, buffer);
    else if (lot <= 3 && buffer->source < POOL_BLOCK)
        replace(player, buffer, first, count);
    else if (lot == 4)
        put(&player->held[draw(&player->seed, HOLDS)]);
    else
        get(player, buffer, first, count);
}

static void play(void *arg, size_t thread)
{
    (void)arg;
    struct player player = {.seed = first_seed + thread, .last_word = (uint64_t)thread << 56};
    for (size_t i = 0; i < operations / THREADS; i++)
        operate(&player, &player.buffers[draw(&player.seed, BUFFERS)]);
    for (size_t i = 0; i < HOLDS; i++)
        put(&player.held[i]);
    for (size_t i = 0; i < BUFFERS; i++)
        if (player.buffers[i].addr)
            release(&player, &player.buffers[i]);
}

/* Chunks and pieces hold one buffer or two, so that they come and go all the time. */
static void play_on(size_t threads)
{
    lmngr_mpool *module;
    pool = MAKE_POOL(.block_size = PAGES * PAGE, .list_size = 1, .grow_by = 2, .max_list_size = 4 * THREADS * BUFFERS);
    OK(lmngr_append_nc(pool, rig.nc));
    OK(lmngr_mpool_open());
    OK(lmngr_mpool_create("shared", &(lmngr_mpool_params){sizeof(lmngr_mpool_params), .nc = rig.nc}, &module));
    OK(lmngr_allocator_create(module, NULL, &allocator));
    run_threads(threads, play, NULL);
    OK(lmngr_allocator_destroy(allocator));
    OK(lmngr_mpool_destroy(module));
    OK(lmngr_mpool_close());
    OK(lmngr_destroy(pool));
}

static size_t setting(const char *name, size_t fallback)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}

Test(model, random_operations_never_read_stale_bytes)
{
    operations = setting("CACHE_OPERATIONS", scaled(60000));
    first_seed = setting("CACHE_SEED", 1);
    rig.max_reg_bytes = 2 * PAGES * PAGE;
    START(.max_entries = 48);
    play_on(THREADS);
    lmngr_rcache_stats stats = STATS;
    printf("%ju hits, %ju misses (%ju uncached), %ju invalidations, %ju evictions, %zu stable, %zu of a pool\n",
           (uintmax_t)stats.hits, (uintmax_t)stats.misses, (uintmax_t)stats.uncached, (uintmax_t)stats.invalidations,
           (uintmax_t)stats.evictions, (size_t)stable_holds, (size_t)borrowed_holds);
    CHECK(stale == 0 && stats.hits > 0 && stats.invalidations > 0 && stable_holds > 0 && borrowed_holds > 0);
    rig_end();
}

Test(model, without_invalidation_the_same_operations_do)
{
    operations = 1000;
    first_seed = 1;
    START(.max_entries = 48, .flags = LMNGR_RCACHE_BY_HAND);
    play_on(1);
    CHECK(stale > 0);
    rig_end();
}
