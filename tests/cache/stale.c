/* The same address with new pages. Each case also runs with invalidation off, where it must see stale bytes. */
#include "lmngr/rcache/wrappers.h"
#include "tests/cache/rig.h"
#include <dlfcn.h>
#include <malloc.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(stale, .init = neighbour_start);

enum { PAGES = 4, ROUNDS = 8, BLOCK = 256 * KIB, BEYOND_JOURNAL = 9000 };

/* `count_stale` returns how many of its reads were stale. */
static void check_case(size_t (*count_stale)(void), bool stale_without_monitor)
{
    START();
    CHECK(count_stale() == 0);
    neighbour_end();
    rig_end();
    if (stale_without_monitor) {
        START(.flags = LMNGR_RCACHE_BY_HAND);
        CHECK(count_stale() > 0);
        rig_end();
    }
}

/* At the bottom of a wide gap, where the kernel will put nothing else while it is unmapped. */
static char *map_apart(size_t pages)
{
    enum { GAP = 256 * MIB };
    char *start = mmap(NULL, GAP, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(start != MAP_FAILED && munmap(start + pages * PAGE, GAP - pages * PAGE) == 0);
    map_over(start, pages * PAGE);
    return start;
}

static void by_munmap(char *addr, size_t len)
{
    CHECK(munmap(addr, len) == 0);
    map_over(addr, len);
}

static void by_system_call(char *addr, size_t len)
{
    CHECK(syscall(SYS_munmap, addr, len) == 0);
    CHECK(syscall(SYS_mmap, addr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
          (long)addr);
}

static void by_map_fixed(char *addr, size_t len)
{
    map_over(addr, len);
}

static void by_last_page(char *addr, size_t len)
{
    map_over(addr + len - PAGE, PAGE);
}

static void by_dontneed(char *addr, size_t len)
{
    CHECK(madvise(addr, len, MADV_DONTNEED) == 0);
}

static void by_moving_away(char *addr, size_t len)
{
    CHECK(syscall(SYS_mremap, addr, len, len, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, map_pages(PAGES)) !=
          -1);
}

static void by_moving_onto(char *addr, size_t len)
{
    CHECK(syscall(SYS_mremap, map_pages(PAGES), len, len, MREMAP_MAYMOVE | MREMAP_FIXED, addr) == (long)addr);
}

static void by_shrinking(char *addr, size_t len)
{
    CHECK(mremap(addr, len, PAGE, 0) == addr);
    map_over(addr + PAGE, len - PAGE);
}

static void (*replace)(char *addr, size_t len);

static size_t replace_repeatedly(void)
{
    char *buffer = map_apart(PAGES);
    size_t stale = is_stale(buffer, PAGES * PAGE);
    for (int round = 0; round < ROUNDS; round++) {
        replace(buffer, PAGES * PAGE);
        stale += is_stale(buffer, PAGES * PAGE);
        CHECK(hits(buffer, PAGES * PAGE) && hits(buffer + PAGE + 1, 1));
    }
    CHECK(stale || (rig.made == ROUNDS + 1 && rig.live == 1 && STATS.invalidations == ROUNDS));
    return stale;
}

Test(stale, replaced_pages_are_registered_again_and_only_then)
{
    void (*const ways[])(char *, size_t) = {by_munmap,   by_system_call, by_map_fixed,   by_last_page,
                                            by_dontneed, by_moving_away, by_moving_onto, by_shrinking};
    for (size_t i = 0; i < LMI_COUNT(ways); i++) {
        replace = ways[i];
        check_case(replace_repeatedly, true);
    }
}

/* The kernel never reclaims a pinned page, so this cannot be made to go stale: the entry must go all the same. */
Test(stale, lazily_freed_pages_are_registered_again)
{
    START();
    char *buffer = map_pages(PAGES);
    CHECK(!is_stale(buffer, PAGES * PAGE));
    CHECK(madvise(buffer, PAGES * PAGE, MADV_FREE) == 0 && madvise(buffer, PAGES * PAGE, MADV_PAGEOUT) == 0);
    CHECK(!is_stale(buffer, PAGES * PAGE) && rig.made == 2);
    rig_end();
}

static size_t attach_over(void)
{
    char *buffer = map_apart(PAGES);
    size_t stale = is_stale(buffer, PAGES * PAGE);
    int id = shmget(IPC_PRIVATE, PAGE, 0600);
    void *attached = shmat(id, buffer + (PAGES - 1) * PAGE, SHM_REMAP);
    CHECK(shmctl(id, IPC_RMID, NULL) == 0 && attached == buffer + (PAGES - 1) * PAGE);
    return stale + is_stale(buffer, PAGES * PAGE);
}

Test(stale, a_segment_attached_over_an_entry_is_noticed)
{
    check_case(attach_over, true);
}

static int advise_process(void *addr, size_t len, int advice)
{
    enum { PIDFD_OPEN = 434 }; /* which old headers lack */
    int self = (int)syscall(PIDFD_OPEN, getpid(), 0);
    ssize_t advised = process_madvise(self, &(struct iovec){addr, len}, 1, advice, 0);
    close(self);
    return advised != (ssize_t)len;
}

static int (*advise)(void *addr, size_t len, int advice);

static size_t guard_and_reuse(void)
{
    enum { GUARD_INSTALL = 102, GUARD_REMOVE = 103 };
    char *buffer = map_apart(PAGES);
    size_t stale = is_stale(buffer, PAGES * PAGE);
    if (advise(buffer, PAGE, GUARD_INSTALL) == 0)
        CHECK(madvise(buffer, PAGE, GUARD_REMOVE) == 0);
    else /* before Linux 6.13 */
        by_dontneed(buffer, PAGE);
    return stale + is_stale(buffer, PAGES * PAGE);
}

Test(stale, pages_that_a_guard_region_dropped_are_noticed)
{
    int (*const functions[])(void *, size_t, int) = {madvise, posix_madvise, advise_process};
    for (size_t i = 0; i < LMI_COUNT(functions); i++) {
        advise = functions[i];
        check_case(guard_and_reuse, true);
    }
}

static void purge_heap(void)
{
    int (*mallctl)(const char *, void *, size_t *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctl");
    void (*mi_collect)(bool) = dlsym(RTLD_DEFAULT, "mi_collect");
    if (mallctl)
        CHECK(mallctl("arena.4096.purge", NULL, NULL, NULL, 0) == 0); /* 4096 means every arena */
    else if (mi_collect)
        mi_collect(true);
    else if (!SANITIZED)
        malloc_trim(0);
}

static bool growing, purging;

static size_t churn_heap(void)
{
    size_t stale = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char *block = malloc(BLOCK);
        CHECK(block);
        stale += is_stale(block, BLOCK);
        if (growing) {
            char *grown = realloc(block, 64 * MIB);
            CHECK(grown);
            block = grown;
            stale += is_stale(block, BLOCK);
        }
        free(block);
        if (purging)
            purge_heap();
    }
    return stale;
}

Test(stale, freed_and_reallocated_blocks_are_registered_again)
{
    mallopt(M_MMAP_THRESHOLD, BLOCK / 2);
    mallopt(M_TOP_PAD, 0);
    purge_heap(); /* or glibc could find the block at the top of its heap */
    check_case(churn_heap, heap_is_glibcs());
    growing = true;
    check_case(churn_heap, heap_is_glibcs());
}

Test(stale, a_trimmed_heap_is_registered_again)
{
    mallopt(M_MMAP_THRESHOLD, 4 * BLOCK);
    purging = true;
    check_case(churn_heap, heap_is_glibcs() || dlsym(RTLD_DEFAULT, "mallctl"));
}

struct race {
    char *page;
    size_t rounds, stale;
    atomic_size_t cached;
};

static void run_race(void *arg, size_t thread)
{
    struct race *race = arg;
    for (size_t round = 1; round <= race->rounds; round++) {
        if (thread == 0) {
            while (race->cached < round)
                sched_yield();
            CHECK(syscall(SYS_munmap, race->page, PAGE) == 0);
            continue;
        }
        race->stale += is_stale(race->page, PAGE);
        race->cached = round;
        while (syscall(SYS_mmap, race->page, PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == -1)
            sched_yield();
    }
}

static size_t map_as_soon_as_unmapped(void)
{
    struct race race = {.page = map_apart(1), .rounds = scaled(2000)};
    run_threads(2, run_race, &race);
    return race.stale;
}

Test(stale, an_address_reused_while_its_unmap_is_under_way_never_hits)
{
    check_case(map_as_soon_as_unmapped, true);
}

static size_t unmap_many_entries(void)
{
    size_t entries = scaled(10000);
    char *pages = map_apart(entries);
    for (size_t i = 0; i < entries; i++)
        CHECK(!hits(pages + i * PAGE, PAGE));
    CHECK(STATS.entries == entries);
    by_munmap(pages, entries * PAGE);
    size_t stale = 0;
    for (char *page = pages; page < pages + entries * PAGE; page += PAGE)
        stale += (uintptr_t)page / PAGE % rig.real_every == 0 ? is_stale(page, PAGE) : hits(page, PAGE);
    return stale;
}

Test(stale, one_unmap_takes_ten_thousand_entries)
{
    rig.real_every = 100;
    check_case(unmap_many_entries, true);
}

/* The release that matters comes first, so the flood pushes it out of the journal. */
static size_t flood_with_unmaps(void)
{
    const char *asked = getenv("CACHE_UNMAPS");
    size_t unmaps = asked ? strtoull(asked, NULL, 10) : getenv("GUEST") ? 100 : BEYOND_JOURNAL;
    char *victim = map_apart(1);
    char *flood = mmap(NULL, unmaps * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    lmngr_watch *watch = NULL;
    OK(lmngr_watch_create(flood, unmaps * PAGE, NULL, NULL, &watch));
    size_t stale = is_stale(victim, PAGE);
    by_munmap(victim, PAGE);
    for (size_t i = 0; i < unmaps; i++)
        CHECK(munmap(flood + i * PAGE, PAGE) == 0);
    stale += is_stale(victim, PAGE);
    CHECK(stale || unmaps < BEYOND_JOURNAL || STATS.overflows == 1);
    OK(lmngr_watch_destroy(watch));
    return stale;
}

Test(stale, more_unmaps_than_the_journal_holds_lose_nothing)
{
    check_case(flood_with_unmaps, !getenv("NEIGHBOUR"));
}

Test(stale, a_held_entry_stays_valid_and_is_never_handed_out_again)
{
    START();
    uint64_t *word = (uint64_t *)map_pages(1);
    *word = 7;
    lmngr_reg *old = hold(word, PAGE);
    map_over(word, PAGE);
    CHECK(!is_stale(word, PAGE) && rig.live == 2);
    CHECK(read_through(old, word) == 7 && STATS.invalidated_held == 1);
    lmngr_rcache_put(old);
    CHECK(rig.live == 1);
    map_over(word, PAGE);
    CHECK(STATS.invalidations == 2 && rig.live == 1); /* only marked so far */
    OK(lmngr_rcache_cleanup(rig.cache));
    CHECK(rig.live == 0);
    rig_end();
}

Test(stale, shared_memory_is_right_and_uncached)
{
    START();
    int fd = memfd_create("test", MFD_CLOEXEC);
    CHECK(ftruncate(fd, (off_t)PAGE) == 0);
    char *pages = map_pages(2);
    CHECK(mmap(pages + PAGE, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == pages + PAGE);
    CHECK(!is_stale(pages, 2 * PAGE));
    CHECK(ftruncate(fd, 0) == 0 && ftruncate(fd, (off_t)PAGE) == 0); /* raises no event */
    CHECK(!is_stale(pages, 2 * PAGE));
    CHECK(STATS.uncached_not_private == 2 && STATS.uncached == 2 && rig.live == 0);
    rig_end();
}
