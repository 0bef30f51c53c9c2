/* lmngr-bench pool */
#include "bench/memory/pool.h"

#include "lmngr/core/process.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 * 1024, FEW = 24, MANY = 1000000 };

/* ---- lmngr ---- */

static inline void *pool_take(lmngr_pool *pool)
{
    lmngr_block *block;
    lmngr_status status = lmngr_alloc(pool, &block);
    if (LMI_UNLIKELY(status != LMNGR_OK))
        bench_check(status);
    return block;
}

static inline void pool_give(lmngr_pool *pool, void *block)
{
    (void)pool;
    lmngr_free(block);
}

BENCH_DEFINE_RUN(pool_pairs, 1, pool_take, pool_give);
BENCH_DEFINE_RUN(pool_bursts, BENCH_BURST, pool_take, pool_give);

static void pool_bulk(void *pool, size_t thread, size_t count)
{
    (void)thread;
    lmngr_block *held[BENCH_BURST];
    for (size_t done = 0; done < count; done += BENCH_BURST) {
        bench_check(lmngr_alloc_bulk(pool, held, BENCH_BURST));
        bench_check(lmngr_free_bulk(held, BENCH_BURST));
    }
}

static lmngr_pool *make_pool(size_t block_size, size_t blocks)
{
    lmngr_params params = {.struct_size = sizeof params,
                           .block_size = block_size,
                           .list_size = blocks,
                           .alignment = LMI_CACHE_LINE,
                           .huge_pages = LMNGR_HUGE_OFF};
    lmngr_pool *pool;
    bench_check(lmngr_create(&params, &pool));
    bench_check(lmngr_init(pool));
    return pool;
}

/* ---- What a project would write for itself ---- */

struct node {
    _Alignas(LMI_CACHE_LINE) struct node *next;
};

struct mutex_list {
    pthread_mutex_t lock;
    struct node *head;
};

static inline void *list_take(struct mutex_list *list)
{
    pthread_mutex_lock(&list->lock);
    struct node *node = list->head;
    list->head = node->next;
    pthread_mutex_unlock(&list->lock);
    return node;
}

static inline void list_give(struct mutex_list *list, struct node *node)
{
    pthread_mutex_lock(&list->lock);
    node->next = list->head;
    list->head = node;
    pthread_mutex_unlock(&list->lock);
}

BENCH_DEFINE_RUN(list_pairs, 1, list_take, list_give);
BENCH_DEFINE_RUN(list_bursts, BENCH_BURST, list_take, list_give);

static inline void *heap_take(void *unused)
{
    (void)unused;
    return malloc(BLOCK_BYTES);
}

static inline void heap_give(void *unused, void *block)
{
    (void)unused;
    free(block);
}

BENCH_DEFINE_RUN(heap_pairs, 1, heap_take, heap_give);
BENCH_DEFINE_RUN(heap_bursts, BENCH_BURST, heap_take, heap_give);

/* ---- Tables ---- */

static void compare_allocators(const struct bench_settings *settings, size_t threads, bool bursts, lmngr_pool *large)
{
    size_t blocks = bursts ? 2 * BENCH_BURST * threads : lmi_max(FEW, threads), count = 4;
    lmngr_pool *pool = make_pool(BLOCK_BYTES, blocks);
    struct mutex_list list = {.lock = PTHREAD_MUTEX_INITIALIZER};
    char *nodes = bench_calloc(blocks + 1, sizeof(struct node));
    for (size_t i = 0; i < blocks; i++)
        list_give(&list, (struct node *)lmi_align_up((uintptr_t)nodes, LMI_CACHE_LINE) + i);
    struct bench_case cases[5] = {
        {.name = "lmngr", .run = bursts ? pool_bursts : pool_pairs, .arg = pool},
        bursts ? (struct bench_case){.name = "lmngr, bulk calls", .run = pool_bulk, .arg = pool}
               : (struct bench_case){.name = "lmngr, a million blocks", .run = pool_pairs, .arg = large},
        {.name = "mutex free list", .run = bursts ? list_bursts : list_pairs, .arg = &list},
        {.name = "malloc", .run = bursts ? heap_bursts : heap_pairs}};
#if BENCH_WITH_UCX
    cases[count++] = bench_ucx_pool_start(BLOCK_BYTES, blocks, threads, bursts);
#endif
    bench_compare(settings, threads, cases, count);
    bench_report(settings,
                 bursts ? "Alloc + free of 64 KiB, 256 held at once" : "Alloc + free of 64 KiB, from 24 blocks",
                 threads, cases, count);
#if BENCH_WITH_UCX
    bench_ucx_pool_end(&cases[count - 1]);
#endif
    free(nodes);
    bench_check(lmngr_destroy(pool));
}

static double resident_bytes(void)
{
    char text[128];
    const char *resident = lmi_read_text("/proc/self/statm", text, sizeof text) ? strchr(text, ' ') : NULL;
    return resident ? strtod(resident, NULL) * (double)lmi_page_size() : 0;
}

/* Every block is lent once and none is touched, so what becomes resident is overhead. */
static lmngr_pool *make_used_pool(double *overhead)
{
    lmngr_block **blocks = bench_calloc(MANY, sizeof(lmngr_block *));
    memset(blocks, 1, MANY * sizeof(lmngr_block *));
    bench_keep(blocks);
    double before = resident_bytes();
    lmngr_pool *pool = make_pool(BLOCK_BYTES, MANY);
    bench_check(lmngr_alloc_bulk(pool, blocks, MANY));
    bench_check(lmngr_free_bulk(blocks, MANY));
    *overhead = (resident_bytes() - before) / MANY;
    free(blocks);
    return pool;
}

void bench_pool(const struct bench_settings *settings)
{
    if (!BENCH_WITH_UCX)
        bench_note("ucs_mpool is left out: the build found no UCX older than 1.14, whose interface it uses");
    double overhead;
    lmngr_pool *large = make_used_pool(&overhead);
    for (int bursts = 0; bursts <= 1; bursts++) {
        compare_allocators(settings, 1, bursts, large);
        if (settings->threads > 1)
            compare_allocators(settings, settings->threads, bursts, large);
    }
    bench_figure(settings, "Resident overhead of a block", overhead, "bytes");
    bench_check(lmngr_destroy(large));
}
