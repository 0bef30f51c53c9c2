/* Assertions, a context that keeps accounts and fails on request, and other shared parts of the pool's tests. */
#ifndef POOL_SUPPORT_H
#define POOL_SUPPORT_H

#include "lmngr/core/base.h"
#include <criterion/criterion.h>
#include <lmngr/lmngr.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/types.h>

enum { KIB = 1024, MIB = 1024 * 1024 };

/* These talk to Criterion only on failure, so they are cheap in loops and on any thread. */
#define CHECK(condition) ((condition) ? (void)0 : fail_test(__FILE__, __LINE__, #condition))
#define GIVES(status, call) CHECK((call) == (status))
#define OK(call) GIVES(LMNGR_OK, call)
#define FAILS(status, call, words) (GIVES(status, call), CHECK(strstr(lmngr_last_error(), words)))

__attribute__((noreturn)) void fail_test(const char *file, int line, const char *what);

/* A handle is a copy of its lmngr_region. */
struct mock {
    lmngr_nc *nc;
    atomic_int live, calls;
    atomic_int refuse_call; /* the call to reg, counted from 1, that fails */
    atomic_bool refuse_dereg;
    atomic_int inside, most_inside;
    void (*during_reg)(struct mock *mock);
};

/* It pins nothing unless `flags` has PINS. */
enum { PINS = 1 << 16 };
void mock_start(struct mock *mock, size_t max_reg_bytes, size_t flags);
/* Checks that nothing is left registered. */
void mock_end(struct mock *mock);
void mock_refuse_next(struct mock *mock);
bool mock_covers(const struct mock *mock, const lmngr_block *block);

/* MAKE_POOL(.list_size = 4) */
#define PARAMS(...) (&(lmngr_params){.struct_size = sizeof(lmngr_params), __VA_ARGS__})
#define MAKE_POOL(...) make_pool(PARAMS(__VA_ARGS__))
lmngr_pool *make_pool(const lmngr_params *params);
lmngr_pool_info query(lmngr_pool *pool);
lmngr_block *take(lmngr_pool *pool);

size_t resident_pages(void *addr, size_t len);
size_t count_entries(const char *folder);

/* Sets the lock limit and gives up the capability that overrides it. */
void bind_to_lock_limit(size_t bytes);

/* In the child, a failed CHECK exits. */
pid_t start_child(void (*run)(void *), void *arg);
void finish_child(pid_t child);

void run_threads(size_t count, void (*run)(void *arg, size_t index), void *arg);

/* A seeded random number below `bound`. */
size_t draw(uint64_t *seed, size_t bound);

#endif
