/* Times hits in the registration cache, and what watching costs munmap. The context registers nothing. */
#include "bench/memory/cache.h"

#include "lmngr/core/process.h"
#include <lmngr/mpool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MANY = 65536, UNMAP_BYTES = 64 * 1024 };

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

static char *map(size_t len)
{
    char *base = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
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
    struct bench_pages trusted = {map(entries * lmi_page_size()), lmi_page_size(), entries, NULL};
    struct bench_pages guarded = trusted;
    size_t count = 0;
    struct bench_case cases[4];
    cases[count++] = start_hits("lmngr, trusted", &trusted, nc, LMNGR_RCACHE_BY_HAND);
    cases[count++] = start_hits("lmngr, guarded", &guarded, nc, 0);
    cases[count++] = (struct bench_case){.name = "a system call (getppid)", .run = run_system_calls};
#if BENCH_WITH_UCX
    struct bench_pages theirs = trusted;
    cases[count++] = bench_ucx_cache_start(&theirs);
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

/* Only the munmap is timed, so this cannot use bench_compare(). */
static uint64_t time_unmap(lmngr_rcache *cache)
{
    char *buffer = map(UNMAP_BYTES);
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

static void run_allocations(void *allocator, size_t thread, size_t count)
{
    (void)thread;
    for (size_t i = 0; i < count; i++) {
        void *addr;
        bench_check(lmngr_mem_alloc(allocator, 256, 0, &addr));
        bench_check(lmngr_mem_free(allocator, addr));
    }
}

static void time_allocator(const struct bench_settings *settings)
{
    lmngr_mpool *mpool;
    lmngr_allocator *allocator;
    bench_check(lmngr_mpool_open());
    bench_check(lmngr_mpool_create("shared", NULL, &mpool));
    bench_check(lmngr_allocator_create(mpool, NULL, &allocator));
    struct bench_case one = {.name = "lmngr_mem_alloc, shared", .run = run_allocations, .arg = allocator};
    bench_compare(settings, 1, &one, 1);
    bench_report(settings, "Alloc + free of 256 bytes", 1, &one, 1);
    bench_check(lmngr_allocator_destroy(allocator));
    bench_check(lmngr_mpool_destroy(mpool));
    bench_check(lmngr_mpool_close());
}

void bench_cache(const struct bench_settings *settings)
{
    if (!BENCH_WITH_UCX)
        bench_note("ucs_rcache is left out: the build found no UCX older than 1.14, whose interface it uses");
    lmngr_nc_ops ops = {sizeof ops, "none", pretend_reg, pretend_dereg,
                        .flags = LMNGR_NC_THREAD_SAFE | LMNGR_NC_NO_PIN};
    lmngr_nc *nc;
    bench_check(lmngr_nc_create(&ops, NULL, &nc));
    compare_hits(settings, nc, 1, 1);
    compare_hits(settings, nc, MANY, 1);
    if (settings->threads > 1) {
        compare_hits(settings, nc, 1, settings->threads);
        compare_hits(settings, nc, MANY, settings->threads);
    }
    compare_unmaps(settings, nc);
    time_allocator(settings);
    bench_check(lmngr_nc_destroy(nc));
}
