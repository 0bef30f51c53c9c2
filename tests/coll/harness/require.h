/* Assertions and seeded numbers for code that runs as a rank. A failure ends the process, and so the job. */
#ifndef HARNESS_REQUIRE_H
#define HARNESS_REQUIRE_H

#include <lmngr/coll.h>
#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define KIB ((size_t)1024)
#define MIB (KIB * KIB)

#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define MUST(call) require_status(__FILE__, __LINE__, #call, call, LMNGR_OK, "")
/* The call gives that status, with those words in its message. */
#define MUST_FAIL(call, status, words) require_status(__FILE__, __LINE__, #call, call, status, words)

/* Names the rank in failures; -1 outside a job. */
extern _Thread_local int current_rank;

_Noreturn void fail_at(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
void require_status(const char *file, int line, const char *call, lmngr_status got, lmngr_status wanted,
                    const char *words);

/* Zeroed, and never NULL. */
void *allocate(size_t count, size_t size);

static inline size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline uint64_t scramble(uint64_t a, uint64_t b)
{
    uint64_t x = (a ^ (a >> 29)) * 0x9e3779b97f4a7c15U + b + 1;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    return x ^ (x >> 32);
}

static inline size_t draw(uint64_t *seed, size_t limit)
{
    *seed = scramble(*seed, 0);
    return limit ? *seed % limit : 0;
}

static inline bool one_in(uint64_t *seed, size_t chances)
{
    return draw(seed, chances) == 0;
}

#define PICK(seed, array) ((array)[draw(seed, COUNT(array))])

/* Fills `order` with 0 to count - 1, shuffled. */
void shuffle(int *order, int count, uint64_t *seed);

#endif
