/* Small tools that every layer uses. */
#ifndef LMI_BASE_H
#define LMI_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Exported for lmngr's own libraries and programs only, under a symbol version that changes with each release. */
#define LMI_SHARED __attribute__((visibility("default")))

#define LMI_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define LMI_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LMI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { LMI_CACHE_LINE = 64 };

static inline size_t lmi_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t lmi_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline bool lmi_is_power_of_two(size_t value)
{
    return value != 0 && (value & (value - 1)) == 0;
}

/* Both take a power of two. */
static inline size_t lmi_align_down(size_t value, size_t alignment)
{
    return value & ~(alignment - 1);
}

static inline size_t lmi_align_up(size_t value, size_t alignment)
{
    return lmi_align_down(value + alignment - 1, alignment);
}

static inline uint64_t lmi_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

static inline void lmi_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
