/* The allocators that the pool is compared with. */
#ifndef BENCH_POOL_H
#define BENCH_POOL_H

#include "bench/memory/bench.h"

/* The most blocks that a thread holds at once. */
enum { BENCH_BURST = 256 };

/* Defines a case's `run`, in which one operation is an alloc and a free. Bursts hold many blocks and then free them. */
#define BENCH_DEFINE_RUN(name, burst, take, give)                                                                      \
    static void name(void *arg, size_t thread, size_t count)                                                           \
    {                                                                                                                  \
        void *held[burst];                                                                                             \
        (void)thread;                                                                                                  \
        for (size_t done = 0; done < count; done += (burst)) {                                                         \
            for (size_t i = 0; i < (burst); i++)                                                                       \
                bench_keep(held[i] = take(arg));                                                                       \
            for (size_t i = 0; i < (burst); i++)                                                                       \
                give(arg, held[i]);                                                                                    \
        }                                                                                                              \
    }                                                                                                                  \
    _Static_assert((burst) <= BENCH_BURST, "pools are sized for BENCH_BURST")

/* UCX's pool is not thread-safe, so several threads share it under a spinlock, as in UCX itself. */
struct bench_case bench_ucx_pool_start(size_t block_size, size_t blocks, size_t threads, bool bursts);
void bench_ucx_pool_end(struct bench_case *ucx);

#endif
