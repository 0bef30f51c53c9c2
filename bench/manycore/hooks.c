/* Code compiled with -fsanitize=thread reports every access. This file takes the sanitizer's place. */
#include "charge.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define ELEMENT(address, len, how) charge_element(address, len, how, __builtin_return_address(0))
#define ACCESS(address, len, how) charge_access(address, len, how, __builtin_return_address(0))

#define PLAIN(name, len, how)                                                                                          \
    void __tsan_##name(void *at)                                                                                       \
    {                                                                                                                  \
        ELEMENT(at, len, how);                                                                                         \
    }

#define UPDATE(bits, name, builtin)                                                                                    \
    uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t *at, uint##bits##_t value, int order)          \
    {                                                                                                                  \
        (void)order;                                                                                                   \
        ACCESS(at, sizeof *at, LOAD | STORE);                                                                          \
        return builtin(at, value, __ATOMIC_SEQ_CST);                                                                   \
    }

#define SWAP(bits, name)                                                                                               \
    int __tsan_atomic##bits##_##name(volatile uint##bits##_t *at, uint##bits##_t *old, uint##bits##_t value,           \
                                     int order, int failure_order)                                                     \
    {                                                                                                                  \
        (void)order, (void)failure_order;                                                                              \
        ACCESS(at, sizeof *at, LOAD | STORE);                                                                          \
        return __atomic_compare_exchange_n(at, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);                 \
    }

/* A load is charged after it, and a store before, so that a reader of a value finds when it was written. */
#define ATOMIC(bits)                                                                                                   \
    uint##bits##_t __tsan_atomic##bits##_load(volatile uint##bits##_t *at, int order)                                  \
    {                                                                                                                  \
        (void)order;                                                                                                   \
        uint##bits##_t value = __atomic_load_n(at, __ATOMIC_SEQ_CST);                                                  \
        ACCESS(at, sizeof *at, LOAD);                                                                                  \
        return value;                                                                                                  \
    }                                                                                                                  \
    void __tsan_atomic##bits##_store(volatile uint##bits##_t *at, uint##bits##_t value, int order)                     \
    {                                                                                                                  \
        ACCESS(at, sizeof *at, order == __ATOMIC_SEQ_CST ? LOAD | STORE : STORE);                                      \
        __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                                                 \
    }                                                                                                                  \
    UPDATE(bits, exchange, __atomic_exchange_n)                                                                        \
    UPDATE(bits, fetch_add, __atomic_fetch_add)                                                                        \
    UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                                        \
    UPDATE(bits, fetch_and, __atomic_fetch_and)                                                                        \
    UPDATE(bits, fetch_or, __atomic_fetch_or)                                                                          \
    UPDATE(bits, fetch_xor, __atomic_fetch_xor)                                                                        \
    SWAP(bits, compare_exchange_strong)                                                                                \
    SWAP(bits, compare_exchange_weak)

#define PLAINS(len)                                                                                                    \
    PLAIN(read##len, len, LOAD)                                                                                        \
    PLAIN(write##len, len, STORE)                                                                                      \
    PLAIN(unaligned_read##len, len, LOAD)                                                                              \
    PLAIN(unaligned_write##len, len, STORE)

PLAINS(1)
PLAINS(2)
PLAINS(4)
PLAINS(8)
PLAINS(16)
ATOMIC(8)
ATOMIC(16)
ATOMIC(32)
ATOMIC(64)

void __tsan_read_range(void *at, size_t len)
{
    ELEMENT(at, len, LOAD);
}

void __tsan_write_range(void *at, size_t len)
{
    ELEMENT(at, len, STORE);
}

void __tsan_init(void)
{
}

void __tsan_atomic_signal_fence(int order)
{
    (void)order;
}

void __tsan_atomic_thread_fence(int order)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (order == __ATOMIC_SEQ_CST)
        charge_fence();
}

/* ---- What the linker's --wrap sends here ---- */

void *__wrap_memcpy(void *to, const void *from, size_t len)
{
    ACCESS(from, len, LOAD);
    ACCESS(to, len, STORE);
    return memmove(to, from, len);
}

void *__wrap_memmove(void *to, const void *from, size_t len) __attribute__((alias("__wrap_memcpy")));

#define SINGLE_COPY(name)                                                                                              \
    ssize_t __wrap_##name(pid_t peer, const struct iovec *local, unsigned long locals, const struct iovec *remote,     \
                          unsigned long remotes, unsigned long flags)                                                  \
    {                                                                                                                  \
        ssize_t len = syscall(SYS_##name, peer, local, locals, remote, remotes, flags);                                \
        if (len > 0)                                                                                                   \
            charge_single_copy(peer, (size_t)len);                                                                     \
        return len;                                                                                                    \
    }

SINGLE_COPY(process_vm_readv)
SINGLE_COPY(process_vm_writev)
