/* One MPI program runs the cases named on its command line. It keeps its own count of the calls that lmngr must
 * handle and forward, and prints it for launch.sh to compare with lmngr's report. */
#ifndef TESTS_MPI_HARNESS_H
#define TESTS_MPI_HARNESS_H

#include "lmngr/core/base.h"
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int world_rank, world_size;
extern const char *program_path;
extern _Atomic long handled, forwarded;

/* Says what this thread is trying, for the message of a failed check. */
__attribute__((format(printf, 1, 2))) void set_context(const char *format, ...);
__attribute__((noreturn)) void fail(const char *file, int line, const char *text);

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define HANDLED(call) (atomic_fetch_add(&handled, 1), CHECK((call) == MPI_SUCCESS))
#define FORWARDED(call) (atomic_fetch_add(&forwarded, 1), CHECK((call) == MPI_SUCCESS))

/* Whether Open MPI's component runs the calls, not the preload. */
bool through_component(void);

/* Otherwise some requests go to the host: those with a user's operation, and all in a job that uses its messages. */
bool host_always_moves_requests(void);

enum form { BLOCKING, POSTED, PERSISTENT, FORMS };

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>
#define INIT_OF(Name, suffix) MPIX_##Name##_init##suffix
#else
#define INIT_OF(Name, suffix) MPI_##Name##_init##suffix
#endif

/* Calls MPI_Name, MPI_Iname or MPI_Name_init. `suffix` is empty or _c. */
#define CALL_IN_FORM(form, request, Name, name, suffix, ...)                                                           \
    ((form) == BLOCKING ? MPI_##Name##suffix(__VA_ARGS__)                                                              \
     : (form) == POSTED ? MPI_I##name##suffix(__VA_ARGS__, request)                                                    \
                        : INIT_OF(Name, suffix)(__VA_ARGS__, MPI_INFO_NULL, request))

/* Counts a call that lmngr runs if this front end has the form, checks its code, and starts it if it is persistent. */
void count_and_start(enum form form, int code, MPI_Request *request);

/* Waits for such a call, and frees its request. */
void finish_call(enum form form, MPI_Request *request);

/* Has launch.sh look for an extended regular expression in the job's output. */
void expect_output(const char *pattern);

/* The number in the variable TEST_name, or `fallback`. */
long setting(const char *name, long fallback);

/* Zeroed, and never NULL. */
void *allocate(size_t bytes);

/* A line of /proc/self/status, such as "VmRSS", in bytes. */
long memory_status(const char *field);

static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * UINT64_C(0xd6e8feb86659fd93) + 1;
    value = (value ^ value >> 29) * UINT64_C(0x9e3779b97f4a7c15);
    return value ^ value >> 32;
}

static inline int below(uint64_t *state, int limit)
{
    return (int)(mix(++*state) % (uint64_t)limit);
}

void add_case(const char *name, void (*run)(void));

#define CASE(name)                                                                                                     \
    static void name(void);                                                                                            \
    static __attribute__((constructor)) void add_##name(void)                                                          \
    {                                                                                                                  \
        add_case(#name, name);                                                                                         \
    }                                                                                                                  \
    static void name(void)

#endif
