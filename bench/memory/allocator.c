/* Times the allocator's registered memory, which it does not touch. */
#include "bench/memory/cache.h"

#include <lmngr/mpool.h>

enum { MOST_HELD = 16 };

/* Each step frees one of `held` blocks, and allocates another of `least` to `most` bytes. */
struct churn {
    const char *title;
    size_t least, most, held; /* held is a power of two */
    lmngr_allocator *allocator;
};

static inline size_t next_size(const struct churn *churn, uint64_t *draw)
{
    *draw = *draw * 6364136223846793005U + 1442695040888963407U;
    return churn->least + ((*draw >> 32) * (churn->most - churn->least + 1) >> 32);
}

static void run_allocator(void *arg, size_t thread, size_t count)
{
    const struct churn *churn = arg;
    void *blocks[MOST_HELD] = {0};
    uint64_t draw = bench_first_draw(thread);
    for (size_t i = 0; i < count; i++) {
        void **block = &blocks[i & (churn->held - 1)];
        lmngr_status status = lmngr_mem_free(churn->allocator, *block);
        if (status != LMNGR_OK ||
            (status = lmngr_mem_alloc(churn->allocator, next_size(churn, &draw), 0, block)) != LMNGR_OK)
            bench_check(status);
    }
    for (size_t i = 0; i < MOST_HELD; i++)
        bench_check(lmngr_mem_free(churn->allocator, blocks[i]));
}

void bench_allocator(const struct bench_settings *settings, lmngr_nc *nc)
{
    lmngr_mpool *mpool;
    lmngr_allocator *allocator;
    bench_check(lmngr_mpool_open());
    bench_check(lmngr_mpool_create("shared", &(lmngr_mpool_params){sizeof(lmngr_mpool_params), .nc = nc}, &mpool));
    bench_check(lmngr_allocator_create(mpool, NULL, &allocator));
    struct churn churns[] = {
        {"Alloc + free of 256 bytes", 256, 256, 1, allocator},
        {"Alloc + free of 20 KB", 20000, 20000, 1, allocator},
        {"Alloc + free of 1 MiB", 1 << 20, 1 << 20, 1, allocator},
        {"Alloc + free of 20 KB to 1 MiB at random, 16 held", 20000, 1 << 20, MOST_HELD, allocator}};
    for (size_t i = 0; i < LMI_COUNT(churns); i++) {
        struct bench_case cases[] = {{.name = "lmngr_mem_alloc, registered", .run = run_allocator, .arg = &churns[i]}};
        bench_compare(settings, 1, cases, LMI_COUNT(cases));
        bench_report(settings, churns[i].title, 1, cases, LMI_COUNT(cases));
    }
    bench_check(lmngr_allocator_destroy(allocator));
    bench_check(lmngr_mpool_destroy(mpool));
    bench_check(lmngr_mpool_close());
}
