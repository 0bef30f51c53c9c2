/* Times hits in the registration cache, and what watching costs munmap. The context registers nothing. */
#include "bench/memory/cache.h"

#include "lmngr/core/process.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MANY = 65536, HELD_PAGES = 16384, UNMAP_BYTES = 64 * 1024 };

static int pretend_reg(void *arg, const lmngr_region *region, void **handle)
{
    (void)arg;
    *handle = region->addr;
    return 0;
}

static int pretend_dereg(void *arg, void *handle)
{
    (void)arg, (void)handle;
    return 0;
}

static lmngr_nc *make_context(void)
{
    lmngr_nc_ops ops = {sizeof ops, "none", pretend_reg, pretend_dereg,
                        .flags = LMNGR_NC_THREAD_SAFE | LMNGR_NC_NO_PIN};
    lmngr_nc *nc;
    bench_check(lmngr_nc_create(&ops, NULL, &nc));
    return nc;
}

static char *map(size_t len, int sharing)
{
    char *base = mmap(NULL, len, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) {
        bench_note("cannot map %zu bytes", len);
        exit(EXIT_FAILURE);
    }
    return base;
}

static lmngr_rcache *make_cache(lmngr_nc *nc, size_t flags)
{
    lmngr_rcache_params params = {sizeof params, .max_bytes = SIZE_MAX, .max_entries = SIZE_MAX, .flags = flags};
    lmngr_rcache *cache;
    bench_check(lmngr_rcache_create(&params, &cache));
    bench_check(lmngr_rcache_append_nc(cache, nc));
    return cache;
}

static inline void get_and_put(lmngr_rcache *cache, const char *addr, size_t len)
{
    lmngr_reg *reg;
    lmngr_status status = lmngr_rcache_get(cache, addr, len, LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE, &reg);
    if (status != LMNGR_OK)
        bench_check(status);
    lmngr_rcache_put(reg);
}

static void run_hits(void *arg, size_t thread, size_t count)
{
    const struct bench_pages *pages = arg;
    uint64_t draw = bench_first_draw(thread);
    for (size_t i = 0; i < count; i++)
        get_and_put(pages->cache, bench_next_page(pages, &draw), pages->page_size);
}

static void run_system_calls(void *arg, size_t thread, size_t count)
{
    (void)arg, (void)thread;
    for (size_t i = 0; i < count; i++)
        syscall(SYS_getppid);
}

static struct bench_case start_hits(const char *name, struct bench_pages *pages, lmngr_nc *nc, size_t flags)
{
    pages->cache = make_cache(nc, flags);
    for (size_t i = 0; i < pages->count; i++)
        get_and_put(pages->cache, pages->base + i * pages->page_size, pages->page_size);
    return (struct bench_case){.name = name, .run = run_hits, .arg = pages};
}

static void end_hits(const struct bench_pages *pages)
{
    lmngr_rcache_stats stats = {.struct_size = sizeof stats};
    bench_check(lmngr_rcache_get_stats(pages->cache, &stats));
    if (stats.misses != pages->count)
        bench_note("%ju of those gets were misses: see whether lmngr-info finds userfaultfd, and LMNGR_LEAVE_PINNED",
                   (uintmax_t)(stats.misses - pages->count));
    bench_check(lmngr_rcache_destroy(pages->cache));
}

static void compare_hits(const struct bench_settings *settings, lmngr_nc *nc, size_t entries, size_t threads)
{
    struct bench_pages trusted = {map(entries * lmi_page_size(), MAP_PRIVATE), lmi_page_size(), entries, NULL};
    struct bench_pages guarded = trusted;
    size_t count = 0;
    struct bench_case cases[4];
    cases[count++] = start_hits("lmngr, trusted", &trusted, nc, LMNGR_RCACHE_BY_HAND);
    cases[count++] = start_hits("lmngr, guarded", &guarded, nc, 0);
    cases[count++] = (struct bench_case){.name = "a system call (getppid)", .run = run_system_calls};
#if BENCH_WITH_UCX
    struct bench_pages theirs = trusted;
    cases[count++] = bench_ucx_cache_start(&theirs, 1);
#endif
    /* A thread's first get of an entry is no plain hit, so each thread draws until it has met them all. */
    for (size_t i = 0; i < count; i++)
        cases[i].warm_up = 16 * entries;
    bench_compare(settings, threads, cases, count);
    bench_report(settings, entries == 1 ? "Get + put, 1 entry" : "Get + put, 65536 entries at random", threads, cases,
                 count);
#if BENCH_WITH_UCX
    bench_ucx_cache_end(&theirs);
#endif
    end_hits(&guarded);
    end_hits(&trusted);
    munmap(trusted.base, entries * trusted.page_size);
}

/* Gets of single pages, at random, in memory that is registered as a whole. */
static void compare_held(const struct bench_settings *settings, lmngr_nc *nc, size_t threads)
{
    size_t page = lmi_page_size();
    struct bench_pages stable = {map(HELD_PAGES * page, MAP_SHARED), page, HELD_PAGES, make_cache(nc, 0)};
    lmngr_reg *held;
    lmngr_get_params promise = {sizeof promise, .flags = LMNGR_GET_STABLE};
    bench_check(lmngr_rcache_get_with(stable.cache, stable.base, HELD_PAGES * page, LMNGR_ACCESS_ALL, &promise, &held));

    lmngr_pool *pool;
    lmngr_block *block;
    bench_check(lmngr_create(&(lmngr_params){sizeof(lmngr_params), HELD_PAGES * page, .list_size = 1}, &pool));
    bench_check(lmngr_append_nc(pool, nc));
    bench_check(lmngr_alloc(pool, &block));
    struct bench_pages pooled = {lmngr_block_addr(block), page, HELD_PAGES, stable.cache};

    size_t count = 0;
    struct bench_case cases[3];
    cases[count++] = (struct bench_case){.name = "lmngr, in a stable hold", .run = run_hits, .arg = &stable};
    cases[count++] = (struct bench_case){.name = "lmngr, in a pool's block", .run = run_hits, .arg = &pooled};
#if BENCH_WITH_UCX
    struct bench_pages theirs = stable;
    cases[count++] = bench_ucx_cache_start(&theirs, HELD_PAGES);
#endif
    bench_compare(settings, threads, cases, count);
    bench_report(settings, "Get + put, at random in 1 registration", threads, cases, count);
#if BENCH_WITH_UCX
    bench_ucx_cache_end(&theirs);
#endif
    lmngr_rcache_put(held);
    bench_check(lmngr_free(block));
    bench_check(lmngr_destroy(pool));
    bench_check(lmngr_rcache_destroy(stable.cache));
    munmap(stable.base, HELD_PAGES * page);
}

/* Only the munmap is timed, so this cannot use bench_compare(). */
static uint64_t time_unmap(lmngr_rcache *cache)
{
    char *buffer = map(UNMAP_BYTES, MAP_PRIVATE);
    buffer[0] = 1;
    if (cache)
        get_and_put(cache, buffer, UNMAP_BYTES);
    uint64_t start = lmi_now_ns();
    munmap(buffer, UNMAP_BYTES);
    return lmi_now_ns() - start;
}

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void compare_unmaps(const struct bench_settings *settings, lmngr_nc *nc)
{
    size_t samples = 100 * settings->rounds;
    uint64_t *times = bench_calloc(2 * samples, sizeof *times);
    lmngr_rcache *cache = make_cache(nc, 0);
    for (size_t i = 0; i < samples; i++) {
        times[i] = time_unmap(NULL);
        times[samples + i] = time_unmap(cache);
    }
    struct bench_case cases[] = {{.name = "not cached"}, {.name = "cached, so watched"}};
    for (size_t i = 0; i < LMI_COUNT(cases); i++) {
        qsort(times + i * samples, samples, sizeof *times, by_value);
        uint64_t median = times[i * samples + samples / 2];
        cases[i].ns = (double)median;
    }
    bench_report(settings, "munmap of 64 KiB", 1, cases, LMI_COUNT(cases));
    bench_check(lmngr_rcache_destroy(cache));
    free(times);
}

void bench_cache(const struct bench_settings *settings)
{
    if (!BENCH_WITH_UCX)
        bench_note("ucs_rcache is left out: the build found no UCX older than 1.14, whose interface it uses");
    lmngr_nc *nc = make_context();
    compare_held(settings, nc, 1);
    compare_hits(settings, nc, 1, 1);
    compare_hits(settings, nc, MANY, 1);
    if (settings->threads > 1) {
        compare_held(settings, nc, settings->threads);
        compare_hits(settings, nc, 1, settings->threads);
        compare_hits(settings, nc, MANY, settings->threads);
    }
    compare_unmaps(settings, nc);
    bench_allocator(settings, nc);
    bench_check(lmngr_nc_destroy(nc));
}
