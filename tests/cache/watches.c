#include "tests/cache/rig.h"
#include <sched.h>

struct hearing {
    char *pages;
    atomic_int times[64];
    lmngr_watch *watch;
};

static void note(void *arg, void *addr, size_t len)
{
    struct hearing *hearing = arg;
    for (size_t at = 0; at < len; at += PAGE)
        hearing->times[((size_t)((char *)addr - hearing->pages) + at) / PAGE]++;
}

Test(watches, every_cache_and_hook_hears_of_a_release)
{
    START();
    struct hearing hearing = {.pages = map_pages(8)};
    lmngr_watch *elsewhere;
    lmngr_rcache *other;
    lmngr_reg *reg;
    OK(lmngr_rcache_create(NULL, &other));
    OK(lmngr_rcache_get(other, hearing.pages, 4 * PAGE, READ, &reg));
    lmngr_rcache_put(reg);
    CHECK(!hits(hearing.pages, 4 * PAGE));
    OK(lmngr_watch_create(hearing.pages, 4 * PAGE, note, &hearing, &hearing.watch));
    OK(lmngr_watch_create(hearing.pages + 6 * PAGE, PAGE, NULL, NULL, &elsewhere));
    CHECK(!lmngr_watch_released(hearing.watch));

    CHECK(munmap(hearing.pages + 3 * PAGE, 2 * PAGE) == 0);
    CHECK(lmngr_watch_released(hearing.watch) && !lmngr_watch_released(elsewhere));
    CHECK(STATS.invalidations == 1 && stats_of(other).invalidations == 1);
    OK(lmngr_rcache_destroy(other));
    rig_end();
    CHECK(madvise(hearing.pages, PAGE, MADV_DONTNEED) == 0); /* the caches have gone, and the watch goes on */
    OK(lmngr_watch_destroy(hearing.watch));
    for (size_t i = 0; i < 8; i++)
        CHECK(hearing.times[i] == (i == 0 || i == 3));
    OK(lmngr_watch_destroy(elsewhere));
}

/* Releases the next page, which this very watch covers. */
static void chain(void *arg, void *addr, size_t len)
{
    struct hearing *hearing = arg;
    GIVES(LMNGR_ERR_STATE, lmngr_watch_destroy(hearing->watch));
    if ((char *)addr < hearing->pages + 3 * PAGE) {
        CHECK(!is_stale((char *)addr + PAGE, PAGE));
        CHECK(munmap((char *)addr + PAGE, PAGE) == 0);
    }
    note(arg, addr, len);
}

Test(watches, a_hook_may_use_a_cache_and_release_watched_memory)
{
    START();
    struct hearing hearing = {.pages = map_pages(4)};
    OK(lmngr_watch_create(hearing.pages, 4 * PAGE, chain, &hearing, &hearing.watch));
    CHECK(!hits(hearing.pages, PAGE) && munmap(hearing.pages, PAGE) == 0);
    while (!hearing.times[3])
        sched_yield();
    OK(lmngr_watch_destroy(hearing.watch));
    rig_end();
}

static atomic_bool may_return;

static void dawdle(void *arg, void *addr, size_t len)
{
    while (!may_return)
        sched_yield();
    note(arg, addr, len);
}

Test(watches, a_slow_hook_delays_no_unmap_and_misses_none)
{
    struct hearing hearing = {.pages = map_pages(LMI_COUNT(hearing.times))};
    OK(lmngr_watch_create(hearing.pages, LMI_COUNT(hearing.times) * PAGE, dawdle, &hearing, &hearing.watch));
    for (size_t i = 0; i < LMI_COUNT(hearing.times); i++)
        CHECK(munmap(hearing.pages + i * PAGE, PAGE) == 0);
    may_return = true;
    OK(lmngr_watch_destroy(hearing.watch));
    for (size_t i = 0; i < LMI_COUNT(hearing.times); i++)
        CHECK(hearing.times[i] > 0);
}

Test(watches, memory_that_cannot_be_watched_says_why)
{
    lmngr_watch *watch;
    char *shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_watch_create(shared, PAGE, NULL, NULL, &watch), "shared or file");
    FAILS(LMNGR_ERR_ARG, lmngr_watch_create(shared, 0, NULL, NULL, &watch), "empty");
    CHECK(munmap(shared, PAGE) == 0);
    FAILS(LMNGR_ERR_ARG, lmngr_watch_create(shared, PAGE, NULL, NULL, &watch), "not mapped");
}
