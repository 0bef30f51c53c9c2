/* What this process holds, as the kernel and the C library count it. */
#ifndef HARNESS_USAGE_H
#define HARNESS_USAGE_H

#include "require.h"

struct usage {
    size_t descriptors, threads;
    size_t mappings, shared_mappings; /* the latter are of memfds */
    size_t resident, heap;            /* bytes */
};

struct usage usage_now(void);
size_t count_entries(const char *folder);
double cpu_seconds(void);

/* Fails if the process holds more than it did, give or take `slack` bytes and what is open only for a moment. */
void usage_require_flat(const struct usage *before, size_t slack);

/* Fails unless descriptors, threads and shared mappings are as they were. */
void usage_require_released(const struct usage *before);

#endif
