#include "bench/memory/pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <ucs/datastruct/mpool.h>

struct ucx_pool {
    ucs_mpool_t pool;
    pthread_spinlock_t lock;
    bool shared;
};

static inline void *take(struct ucx_pool *ucx)
{
    if (ucx->shared)
        pthread_spin_lock(&ucx->lock);
    void *block = ucs_mpool_get(&ucx->pool);
    if (ucx->shared)
        pthread_spin_unlock(&ucx->lock);
    return block;
}

static inline void give(struct ucx_pool *ucx, void *block)
{
    if (ucx->shared)
        pthread_spin_lock(&ucx->lock);
    ucs_mpool_put(block);
    if (ucx->shared)
        pthread_spin_unlock(&ucx->lock);
}

BENCH_DEFINE_RUN(run_pairs, 1, take, give);
BENCH_DEFINE_RUN(run_bursts, BENCH_BURST, take, give);

struct bench_case bench_ucx_pool_start(size_t block_size, size_t blocks, size_t threads, bool bursts)
{
    static ucs_mpool_ops_t ops = {.chunk_alloc = ucs_mpool_chunk_malloc, .chunk_release = ucs_mpool_chunk_free};
    struct ucx_pool *ucx = bench_calloc(1, sizeof *ucx);
    ucx->shared = threads > 1;
    pthread_spin_init(&ucx->lock, PTHREAD_PROCESS_PRIVATE);
    if (ucs_mpool_init(&ucx->pool, 0, block_size, 0, LMI_CACHE_LINE, (unsigned)blocks, (unsigned)blocks, &ops,
                       "bench") != UCS_OK) {
        bench_note("UCX could not make a pool");
        exit(EXIT_FAILURE);
    }
    return (struct bench_case){.name = ucx->shared ? "ucs_mpool under a spinlock" : "ucs_mpool (not thread-safe)",
                               .run = bursts ? run_bursts : run_pairs,
                               .arg = ucx};
}

void bench_ucx_pool_end(struct bench_case *ucx)
{
    ucs_mpool_cleanup(&((struct ucx_pool *)ucx->arg)->pool, 1);
    free(ucx->arg);
}
