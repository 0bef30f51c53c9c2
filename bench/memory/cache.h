/* What the cache's benchmark shares with its UCX half. */
#ifndef BENCH_CACHE_H
#define BENCH_CACHE_H

#include "bench/memory/bench.h"

/* Pages, visited in a random order that every cache and run shares. */
struct bench_pages {
    char *base;
    size_t page_size, count; /* count is a power of two */
    void *cache;
};

static inline uint64_t bench_first_draw(size_t thread)
{
    return 0x9e3779b97f4a7c15U * (thread + 1);
}

static inline char *bench_next_page(const struct bench_pages *pages, uint64_t *draw)
{
    *draw = *draw * 6364136223846793005U + 1442695040888963407U;
    return pages->base + (*draw >> 40 & (pages->count - 1)) * pages->page_size;
}

void bench_allocator(const struct bench_settings *settings, lmngr_nc *nc);

struct bench_case bench_ucx_cache_start(struct bench_pages *pages, size_t pages_per_entry);
void bench_ucx_cache_end(struct bench_pages *pages);

#endif
