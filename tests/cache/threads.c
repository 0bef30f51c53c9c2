/* Deadlocks, forks, and starting and stopping. */
#include "tests/cache/rig.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* An allocator that puts off its unmaps, and then makes them under its lock for whoever calls next. */
static pthread_mutex_t heap_lock = PTHREAD_MUTEX_INITIALIZER;
static char *garbage[4];

static void collect(void)
{
    pthread_mutex_lock(&heap_lock);
    for (size_t i = 0; i < LMI_COUNT(garbage); i++) {
        if (garbage[i] && i == 0) /* as an allocator's hook would */
            OK(lmngr_rcache_invalidate(rig.cache, garbage[i], PAGE));
        CHECK(!garbage[i] || munmap(garbage[i], PAGE) == 0);
        garbage[i] = NULL;
    }
    pthread_mutex_unlock(&heap_lock);
}

static void allocate_and_use(void *arg, size_t thread)
{
    (void)arg;
    for (size_t round = 0; round < scaled(1000); round++) {
        char *page = map_pages(1);
        CHECK(!is_stale(page, PAGE));
        collect();
        pthread_mutex_lock(&heap_lock);
        garbage[thread] = page;
        pthread_mutex_unlock(&heap_lock);
    }
}

Test(threads, an_allocator_that_unmaps_under_its_lock_cannot_deadlock_contexts_that_allocate)
{
    rig.inside = collect;
    START();
    run_threads(LMI_COUNT(garbage), allocate_and_use, NULL);
    CHECK(STATS.invalidations > 0);
    collect();
    rig_end();
}

enum { SHARED_PAGES = 24 };
static lmngr_reg *_Atomic passed;

static void share_entries(void *pages, size_t thread)
{
    uint64_t seed = thread + 1;
    for (size_t round = 0; round < scaled(10000); round++) {
        size_t page = draw(&seed, SHARED_PAGES - 1);
        char *addr = (char *)pages + page * PAGE;
        lmngr_reg *reg = hold(addr, 1 + draw(&seed, 2 * PAGE));
        CHECK(round % 16 || read_through(reg, addr) == page);
        if (round % 256 == 0)
            OK(lmngr_rcache_invalidate(rig.cache, addr, PAGE));
        lmngr_rcache_put(atomic_exchange(&passed, reg)); /* most likely another thread's */
    }
}

Test(threads, entries_are_shared_evicted_and_put_by_other_threads)
{
    char *pages = map_pages(SHARED_PAGES);
    for (size_t i = 0; i < SHARED_PAGES; i++)
        *(uint64_t *)(pages + i * PAGE) = i;
    for (size_t flags = 0; flags <= LMNGR_RCACHE_UNPIN; flags++) {
        START(.max_entries = 12, .flags = flags);
        run_threads(4, share_entries, pages);
        lmngr_rcache_put(atomic_exchange(&passed, NULL));
        CHECK(STATS.hits + STATS.misses == 4 * scaled(10000));
        rig_end();
    }
}

static atomic_bool finished;

static void churn(void)
{
    char *page = map_pages(1);
    while (!finished) {
        lmngr_rcache_put(hold(page, PAGE));
        map_over(page, PAGE);
        free(malloc(100));
    }
}

struct heirloom {
    char *page;
    lmngr_reg *held;
    struct mock mock;
    lmngr_rcache *cache;
};

static void use_inheritance(void *arg)
{
    struct heirloom *heirloom = arg;
    lmngr_rcache_put(heirloom->held);
    OK(lmngr_rcache_flush(rig.cache)); /* must not reach the device, which the parent shares */
    CHECK(STATS.entries == 0);
    /* A sanitizer cannot start the monitor's thread in the child of a threaded process. */
    for (int calls = 2; calls <= 3 && !SANITIZED; calls++) {
        lmngr_reg *reg;
        OK(lmngr_rcache_get(heirloom->cache, heirloom->page, PAGE, READ, &reg));
        lmngr_rcache_put(reg);
        CHECK(heirloom->mock.calls == calls && stats_of(heirloom->cache).entries == 1);
        map_over(heirloom->page, PAGE);
    }
    heirloom->page[0] = 1;
    CHECK(munmap(heirloom->page, PAGE) == 0);
    OK(lmngr_rcache_destroy(heirloom->cache));
    OK(lmngr_rcache_destroy(rig.cache));
}

static void fork_or_churn(void *arg, size_t thread)
{
    struct heirloom *heirloom = arg;
    if (thread > 0) {
        churn();
        return;
    }
    for (size_t round = 0; round < scaled(60); round++) {
        finish_child(start_child(use_inheritance, heirloom));
        CHECK(system("exit 0") == 0);
        *(uint64_t *)heirloom->page = round;
        CHECK(read_through(heirloom->held, heirloom->page) == round);
    }
    finished = true;
}

Test(threads, children_use_and_free_their_memory_and_the_parent_goes_on)
{
    START();
    struct heirloom heirloom = {.page = map_pages(1)};
    lmngr_reg *reg;
    mock_start(&heirloom.mock, 0, 0);
    OK(lmngr_rcache_create(NULL, &heirloom.cache));
    OK(lmngr_rcache_append_nc(heirloom.cache, heirloom.mock.nc));
    OK(lmngr_rcache_get(heirloom.cache, heirloom.page, PAGE, READ, &reg));
    lmngr_rcache_put(reg);
    heirloom.held = hold(heirloom.page, PAGE);
    run_threads(3, fork_or_churn, &heirloom);
    lmngr_rcache_put(heirloom.held);
    OK(lmngr_rcache_destroy(heirloom.cache));
    mock_end(&heirloom.mock);
    rig_end();
}

Test(threads, a_child_that_keeps_the_monitors_descriptor_cannot_hang_an_unmap)
{
    START();
    char *page = map_pages(1), *moved = map_pages(1);
    CHECK(!hits(page, PAGE));
    CHECK(mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved && is_watched(moved));
    int ends[2];
    CHECK(pipe(ends) == 0);
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); /* runs no fork handlers */
    if (child == 0) {
        syscall(SYS_close, ends[1]);
        syscall(SYS_read, ends[0], ends, 1);
        syscall(SYS_exit_group, 0);
    }
    rig_end();
    CHECK(!is_watched(moved) && munmap(moved, PAGE) == 0);
    close(ends[1]);
    CHECK(waitpid((pid_t)child, NULL, 0) == child);
}

static void clean_or_purge(void *arg, size_t thread)
{
    char *pages = arg;
    while (thread > 0 && !finished)
        OK(lmngr_rcache_cleanup(rig.cache));
    for (size_t round = 0; thread == 0 && round < scaled(1000); round++) {
        for (size_t i = 0; i < 3; i++)
            CHECK(!is_stale(pages + i * PAGE, PAGE));
        CHECK(madvise(pages, 3 * PAGE, MADV_DONTNEED) == 0);
        for (size_t i = 0; i < 3; i++)
            CHECK(*(uint64_t *)(pages + i * PAGE) == 0);
    }
    finished = true;
}

/* The kernel would skip pages if unwatching split the mapping while madvise() waits for the monitor. */
Test(threads, a_purge_zeroes_every_page_while_its_entries_are_cleaned_up)
{
    START();
    run_threads(2, clean_or_purge, map_pages(3));
    rig_end();
}

static void restart_or_purge(void *page, size_t thread)
{
    while (thread > 0 && !finished)
        CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0);
    for (size_t round = 0; thread == 0 && round < scaled(60); round++) {
        OK(lmngr_rcache_destroy(rig.cache));
        OK(lmngr_rcache_create(NULL, &rig.cache));
        OK(lmngr_rcache_append_nc(rig.cache, rig.nc));
        CHECK(!hits(page, PAGE));
    }
    finished = true;
}

Test(threads, the_monitor_starts_when_needed_and_stops_while_others_release_memory)
{
    START();
    size_t with_device = count_entries("/proc/self/fd");
    char *page = map_pages(1);
    CHECK(!hits(page, PAGE) && count_entries("/proc/self/fd") == with_device + 2);
    run_threads(3, restart_or_purge, page);
    CHECK(count_entries("/proc/self/fd") == with_device + 2);
    rig_end();
}

static atomic_bool slow_one_began, room_found;

static void dawdle_once(void)
{
    if (!atomic_exchange(&slow_one_began, true))
        usleep(50000);
}

static void churn_another_cache(void)
{
    struct mock mock;
    mock_start(&mock, 0, 0);
    lmngr_rcache *cache;
    OK(lmngr_rcache_create(&(lmngr_rcache_params){sizeof(lmngr_rcache_params), .flags = LMNGR_RCACHE_BY_HAND}, &cache));
    OK(lmngr_rcache_append_nc(cache, mock.nc));
    for (char *page = map_pages(1); !room_found;) {
        lmngr_reg *reg;
        OK(lmngr_rcache_get(cache, page, PAGE, READ, &reg));
        lmngr_rcache_put(reg);
        OK(lmngr_rcache_flush(cache));
    }
    OK(lmngr_rcache_destroy(cache));
    mock_end(&mock);
}

static void (*need_room)(void);

/* One thread is slow to deregister the only entry, whose room a second needs, while a third deregisters quickly. */
static void race_for_room(void *arg, size_t thread)
{
    (void)arg;
    if (thread == 0) {
        OK(lmngr_rcache_flush(rig.cache));
    } else if (thread == 1) {
        while (!slow_one_began)
            usleep(100);
        need_room();
        room_found = true;
    } else {
        churn_another_cache();
    }
}

static void run_race_for_room(void (*need)(void))
{
    CHECK(!hits(map_pages(1), PAGE));
    need_room = need;
    rig.inside = dawdle_once;
    run_threads(3, race_for_room, NULL);
    rig_end();
}

static void get_a_page(void)
{
    CHECK(!hits(map_pages(1), PAGE));
}

Test(threads, a_get_waits_for_room_that_is_being_deregistered)
{
    START(.max_entries = 1);
    run_race_for_room(get_a_page);
}

static void pin_a_pool(void)
{
    lmngr_pool *pool = MAKE_POOL(.block_size = PAGE, .list_size = 1);
    OK(lmngr_append_nc(pool, rig.nc));
    OK(lmngr_init(pool));
    OK(lmngr_destroy(pool));
}

Test(threads, a_pool_waits_for_room_that_is_being_deregistered)
{
    char one_page[32];
    snprintf(one_page, sizeof one_page, "%zu", PAGE);
    setenv("LMNGR_MAX_PINNED", one_page, 1);
    START();
    run_race_for_room(pin_a_pool);
}

enum { CROWD_THREADS = 2, CROWD_PAGES = 10 };

static char *crowd_pages;

static void get_at_random(void *cache, size_t thread)
{
    uint64_t seed = thread + 1;
    for (size_t i = 0; i < scaled(300000); i++) {
        lmngr_reg *reg;
        OK(lmngr_rcache_get(cache, crowd_pages + draw(&seed, CROWD_PAGES) * PAGE, PAGE, READ, &reg));
        lmngr_rcache_put(reg);
    }
}

/* A hit may take an entry just as it is evicted, and then another must go. */
Test(threads, a_cache_with_room_for_every_hold_is_never_exhausted)
{
    struct mock mock;
    mock_start(&mock, 0, LMNGR_NC_THREAD_SAFE);
    lmngr_rcache *cache;
    lmngr_rcache_params params = {sizeof params, .max_entries = CROWD_PAGES - 1, .flags = LMNGR_RCACHE_BY_HAND};
    OK(lmngr_rcache_create(&params, &cache));
    OK(lmngr_rcache_append_nc(cache, mock.nc));
    crowd_pages = map_pages(CROWD_PAGES);
    run_threads(CROWD_THREADS, get_at_random, cache);
    CHECK(stats_of(cache).evictions > 0);
    OK(lmngr_rcache_destroy(cache));
    mock_end(&mock);
}
