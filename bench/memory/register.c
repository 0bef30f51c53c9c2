/* lmngr-bench register */
#include "bench/memory/bench.h"

#include <lmngr/shm.h>
#include <lmngr/uring.h>
#include <lmngr/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#if LMNGR_WITH_URING
#include <liburing.h>
#endif

enum { SLOW_CONTEXT_US = 50000, BLOCK_BYTES = 64 * 1024, BLOCKS = 16 };

struct context_set {
    lmngr_nc *ncs[LMNGR_MAX_CONTEXTS];
    size_t count;
    lmngr_block *block; /* for lookups */
};

static int slow_reg(void *arg, const lmngr_region *region, void **handle)
{
    usleep((useconds_t)(uintptr_t)arg);
    *handle = region->addr;
    return 0;
}

static int quick_dereg(void *arg, void *handle)
{
    (void)arg;
    (void)handle;
    return 0;
}

static struct context_set sleeping_contexts(uintptr_t sleep_us, size_t flags)
{
    lmngr_nc_ops ops = {
        .struct_size = sizeof ops, .reg = slow_reg, .dereg = quick_dereg, .flags = flags | LMNGR_NC_NO_PIN};
    struct context_set set = {.count = LMNGR_MAX_CONTEXTS};
    for (size_t i = 0; i < set.count; i++)
        bench_check(lmngr_nc_create(&ops, (void *)sleep_us, &set.ncs[i]));
    return set;
}

static void destroy_contexts(struct context_set *set)
{
    while (set->count > 0)
        bench_check(lmngr_nc_destroy(set->ncs[--set->count]));
}

static lmngr_pool *pool_with(const struct context_set *set)
{
    lmngr_params params = {.struct_size = sizeof params, .block_size = BLOCK_BYTES, .list_size = BLOCKS};
    lmngr_pool *pool;
    bench_check(lmngr_create(&params, &pool));
    for (size_t i = 0; i < set->count; i++)
        bench_check(lmngr_append_nc(pool, set->ncs[i]));
    return pool;
}

static void run_lifetimes(void *set, size_t thread, size_t count)
{
    (void)thread;
    while (count-- > 0) {
        lmngr_pool *pool = pool_with(set);
        bench_check(lmngr_init(pool));
        bench_check(lmngr_destroy(pool));
    }
}

static void compare_slow_contexts(const struct bench_settings *settings)
{
    struct bench_settings once = *settings;
    once.rounds = 1; /* sleeps do not vary, and these are long */
    struct context_set safe = sleeping_contexts(SLOW_CONTEXT_US, LMNGR_NC_THREAD_SAFE);
    struct context_set unsafe = sleeping_contexts(SLOW_CONTEXT_US, 0);
    struct bench_case cases[] = {{.name = "thread-safe, so in parallel", .run = run_lifetimes, .arg = &safe},
                                 {.name = "not thread-safe, so in turn", .run = run_lifetimes, .arg = &unsafe}};
    bench_compare(&once, 1, cases, LMI_COUNT(cases));
    bench_report(settings, "Init with 32 contexts that each sleep 50 ms", 1, cases, LMI_COUNT(cases));
    destroy_contexts(&safe);
    destroy_contexts(&unsafe);
}

/* Whether the contexts were made, and can register a pool under this process's limits. */
static bool is_usable(const char *name, lmngr_status status, const struct context_set *set)
{
    if (status == LMNGR_OK) {
        lmngr_pool *pool = pool_with(set);
        status = lmngr_init(pool);
        bench_check(lmngr_destroy(pool));
    }
    if (status != LMNGR_OK)
        bench_note("%s is left out: %s", name, lmngr_last_error());
    return status == LMNGR_OK;
}

static void compare_real_contexts(const struct bench_settings *settings)
{
    struct context_set none = {0}, shm = {.count = 1}, verbs = {0}, uring = {0};
    struct bench_case cases[4] = {{.name = "no context", .run = run_lifetimes, .arg = &none}};
    size_t count = 1;
    bench_check(lmngr_nc_create_shm(&shm.ncs[0]));
    if (is_usable("shared memory", LMNGR_OK, &shm))
        cases[count++] = (struct bench_case){.name = "shared memory", .run = run_lifetimes, .arg = &shm};
    if (is_usable("verbs", lmngr_nc_open_devices(NULL, verbs.ncs, LMNGR_MAX_CONTEXTS, &verbs.count), &verbs))
        cases[count++] = (struct bench_case){.name = "verbs, every device", .run = run_lifetimes, .arg = &verbs};
#if LMNGR_WITH_URING
    struct io_uring ring;
    int error = -io_uring_queue_init(1, &ring, 0);
    if (error != 0) {
        bench_note("io_uring is left out: %s", strerror(error));
    } else {
        lmngr_status status = lmngr_nc_from_ring(&ring, 0, &uring.ncs[0]);
        uring.count = status == LMNGR_OK;
        if (is_usable("io_uring", status, &uring))
            cases[count++] = (struct bench_case){.name = "io_uring", .run = run_lifetimes, .arg = &uring};
    }
#endif
    bench_compare(settings, 1, cases, count);
    bench_report(settings, "Create, init and destroy a pool of 1 MiB", 1, cases, count);
    destroy_contexts(&shm);
    destroy_contexts(&verbs);
    destroy_contexts(&uring);
#if LMNGR_WITH_URING
    if (error == 0)
        io_uring_queue_exit(&ring);
#endif
}

static void run_lookups(void *arg, size_t thread, size_t count)
{
    (void)thread;
    const struct context_set *set = arg;
    const lmngr_nc *last = set->ncs[set->count - 1];
    while (count-- > 0)
        bench_keep(lmngr_block_handle(set->block, last));
}

static void compare_lookups(const struct bench_settings *settings)
{
    struct context_set all = sleeping_contexts(0, 0), one = {.ncs = {all.ncs[0]}, .count = 1};
    lmngr_pool *small = pool_with(&one), *large = pool_with(&all);
    bench_check(lmngr_alloc(small, &one.block));
    bench_check(lmngr_alloc(large, &all.block));
    struct bench_case cases[] = {{.name = "the only context", .run = run_lookups, .arg = &one},
                                 {.name = "the last of 32", .run = run_lookups, .arg = &all}};
    bench_compare(settings, 1, cases, LMI_COUNT(cases));
    bench_report(settings, "Look up a block's handle", 1, cases, LMI_COUNT(cases));
    bench_check(lmngr_free(one.block));
    bench_check(lmngr_free(all.block));
    bench_check(lmngr_destroy(small));
    bench_check(lmngr_destroy(large));
    destroy_contexts(&all);
}

void bench_register(const struct bench_settings *settings)
{
    compare_slow_contexts(settings);
    compare_real_contexts(settings);
    compare_lookups(settings);
}
