/* What lmngr-bench's subcommands share: settings, timing and the table of results. */
#ifndef BENCH_H
#define BENCH_H

#include "lmngr/core/base.h"
#include <lmngr/lmngr.h>

struct bench_settings {
    size_t threads;  /* for the cases that use more than one */
    size_t rounds;   /* each figure is their median */
    size_t round_ms; /* how long each case runs in a round */
    bool csv;
};

void bench_pool(const struct bench_settings *settings);
void bench_register(const struct bench_settings *settings);
void bench_cache(const struct bench_settings *settings);

struct bench_case {
    const char *name;
    /* Does the operation `count` times. All threads call it at once. */
    void (*run)(void *arg, size_t thread, size_t count);
    void *arg;
    size_t warm_up; /* operations that each thread does before any is timed */
    double ns;      /* the result: what one operation takes, as one thread sees it */
};

/* Times the cases in turn, round after round, so that a change in the machine's speed touches all alike. The same
 * threads, each on a CPU of its own where there are enough, run every case. */
void bench_compare(const struct bench_settings *settings, size_t threads, struct bench_case *cases, size_t count);

/* Prints each case's time, and its ratio to the first's. */
void bench_report(const struct bench_settings *settings, const char *title, size_t threads,
                  const struct bench_case *cases, size_t count);

/* Prints a figure that is not a time. */
void bench_figure(const struct bench_settings *settings, const char *title, double value, const char *unit);

/* Says why a case is left out. */
__attribute__((format(printf, 1, 2))) void bench_note(const char *format, ...);

/* Both end the program, with a message, on failure. */
void bench_check(lmngr_status status);
void *bench_calloc(size_t count, size_t size);

/* Keeps the compiler from dropping the work that gave the pointer. */
static inline void bench_keep(const void *pointer)
{
    __asm__ volatile("" : : "r"(pointer) : "memory");
}

#endif
