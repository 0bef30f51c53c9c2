/* Random operations on four threads, which share the cache and reuse each other's addresses. The model is the word
 * that was last written to each page. $CACHE_OPERATIONS and $CACHE_SEED change the run. */
#include "tests/cache/rig.h"
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 4, BUFFERS = 6, PAGES = 6, HOLDS = 3 };

struct buffer {
    char *addr;
    uint64_t words[PAGES];
};

struct held {
    lmngr_reg *reg;
    char *addr;
    uint64_t word;
};

struct player {
    uint64_t seed, last_word;
    struct buffer buffers[BUFFERS];
    struct held held[HOLDS];
};

static size_t operations, first_seed;
static atomic_size_t stale;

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
    lmngr_get_params params = {sizeof params, .flags = draw(&player->seed, 4) ? 0 : LMNGR_GET_EXACT};
    OK(lmngr_rcache_get_with(rig.cache, buffer->addr + first * PAGE, count * PAGE - 8,
                             draw(&player->seed, 4) ? READ : READ_WRITE, &params, &held->reg));
    size_t page = first + draw(&player->seed, count);
    held->addr = buffer->addr + page * PAGE;
    held->word = buffer->words[page];
}

/* One page, because mremap() refuses a range that watching has split. */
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

static void operate(struct player *player, struct buffer *buffer)
{
    size_t first = draw(&player->seed, PAGES), count = 1 + draw(&player->seed, PAGES - first);
    char *addr = buffer->addr + first * PAGE;
    switch (draw(&player->seed, 32)) {
    case 0:
        CHECK(munmap(buffer->addr, PAGES * PAGE) == 0);
        buffer->addr = NULL;
        return;
    case 1:
        map_over(addr, count * PAGE);
        break;
    case 2:
        CHECK(madvise(addr, count * PAGE, MADV_DONTNEED) == 0);
        for (size_t page = 0; page < count; page++)
            CHECK(*(uint64_t *)(addr + page * PAGE) == 0);
        break;
    case 3:
        remap(player, addr);
        count = 1;
        break;
    case 4:
        put(&player->held[draw(&player->seed, HOLDS)]);
        return;
    default:
        get(player, buffer, first, count);
        return;
    }
    fill(player, buffer, first, count);
}

static void play(void *arg, size_t thread)
{
    (void)arg;
    struct player player = {.seed = first_seed + thread, .last_word = (uint64_t)thread << 56};
    for (size_t i = 0; i < operations / THREADS; i++) {
        struct buffer *buffer = &player.buffers[draw(&player.seed, BUFFERS)];
        if (buffer->addr) {
            operate(&player, buffer);
        } else {
            buffer->addr = map_pages(PAGES);
            fill(&player, buffer, 0, PAGES);
        }
    }
    for (size_t i = 0; i < HOLDS; i++)
        put(&player.held[i]);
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
    START(.max_entries = 48);
    run_threads(THREADS, play, NULL);
    lmngr_rcache_stats stats = STATS;
    printf("%ju hits, %ju misses (%ju uncached), %ju invalidations, %ju evictions\n", (uintmax_t)stats.hits,
           (uintmax_t)stats.misses, (uintmax_t)stats.uncached, (uintmax_t)stats.invalidations,
           (uintmax_t)stats.evictions);
    CHECK(stale == 0 && stats.hits > 0 && stats.invalidations > 0);
    rig_end();
}

Test(model, without_invalidation_the_same_operations_do)
{
    operations = 1000;
    first_seed = 1;
    START(.max_entries = 48, .flags = LMNGR_RCACHE_BY_HAND);
    run_threads(1, play, NULL);
    CHECK(stale > 0);
    rig_end();
}
