#include "bench/memory/cache.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <ucs/memory/rcache.h>

static ucs_status_t pretend_reg(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region,
                                uint16_t flags)
{
    (void)context, (void)cache, (void)arg, (void)region, (void)flags;
    return UCS_OK;
}

static void pretend_dereg(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
    (void)context, (void)cache, (void)region;
}

static void describe(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t capacity)
{
    (void)context, (void)cache, (void)region, (void)capacity;
    text[0] = '\0';
}

static void check(ucs_status_t status)
{
    if (status != UCS_OK) {
        bench_note("ucs_rcache failed: %s", ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

static inline void get_and_put(const struct bench_pages *pages, char *page, size_t len)
{
    ucs_rcache_region_t *region;
    check(ucs_rcache_get(pages->cache, page, len, PROT_READ | PROT_WRITE, NULL, &region));
    ucs_rcache_region_put(pages->cache, region);
}

static void run(void *arg, size_t thread, size_t count)
{
    uint64_t draw = bench_first_draw(thread);
    const struct bench_pages *pages = arg;
    for (size_t i = 0; i < count; i++)
        get_and_put(pages, bench_next_page(pages, &draw), pages->page_size);
}

/* With no events it patches nothing in this process; its hits do the same work either way. */
struct bench_case bench_ucx_cache_start(struct bench_pages *pages, size_t pages_per_entry)
{
    static const ucs_rcache_ops_t ops = {pretend_reg, pretend_dereg, describe};
    ucs_rcache_params_t params = {.region_struct_size = sizeof(ucs_rcache_region_t),
                                  .alignment = pages->page_size,
                                  .max_alignment = pages->page_size,
                                  .ops = &ops,
                                  .flags = UCS_RCACHE_FLAG_NO_PFN_CHECK,
                                  .max_regions = (unsigned long)-1,
                                  .max_size = SIZE_MAX,
                                  .max_unreleased = SIZE_MAX};
    ucs_rcache_t *cache;
    check(ucs_rcache_create(&params, "bench", NULL, &cache));
    pages->cache = cache;
    for (size_t i = 0; i < pages->count; i += pages_per_entry)
        get_and_put(pages, pages->base + i * pages->page_size, pages_per_entry * pages->page_size);
    return (struct bench_case){.name = "ucs_rcache", .run = run, .arg = pages};
}

void bench_ucx_cache_end(struct bench_pages *pages)
{
    ucs_rcache_destroy(pages->cache);
}
