/* Fails each allocation and system call of the library in turn. The linker sends those named below through here. */
#include "tests/pool/support.h"

#include <errno.h>
#include <lmngr/shm.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

static _Thread_local int countdown; /* the call that makes it 0 fails */
static atomic_long allocations;

static bool strikes(void)
{
    if (countdown == 0 || --countdown > 0)
        return false;
    errno = ENOMEM;
    return true;
}

static void *counted(void *memory)
{
    allocations += memory != NULL;
    return memory;
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DECLARE(name, type, parameters)                                                                                \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters
#define WRAP(name, type, failure, parameters, arguments)                                                               \
    DECLARE(name, type, parameters)                                                                                    \
    {                                                                                                                  \
        return strikes() ? failure : __real_##name arguments;                                                          \
    }                                                                                                                  \
    type __wrap_##name parameters
#define ALLOCATOR(name, parameters, arguments)                                                                         \
    DECLARE(name, void *, parameters)                                                                                  \
    {                                                                                                                  \
        return strikes() ? NULL : counted(__real_##name arguments);                                                    \
    }                                                                                                                  \
    void *__wrap_##name parameters
/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTBEGIN(readability-redundant-declaration) */
ALLOCATOR(malloc, (size_t a), (a));
ALLOCATOR(calloc, (size_t a, size_t b), (a, b));
ALLOCATOR(aligned_alloc, (size_t a, size_t b), (a, b));
WRAP(mmap, void *, (void *)-1, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f));
WRAP(madvise, int, -1, (void *a, size_t b, int c), (a, b, c));
WRAP(memfd_create, int, -1, (const char *a, unsigned b), (a, b));
WRAP(ftruncate, int, -1, (int a, off_t b), (a, b));
WRAP(fcntl, int, -1, (int a, int b, long c), (a, b, c));
WRAP(fstat, int, -1, (int a, struct stat *b), (a, b));
WRAP(fstatfs, int, -1, (int a, struct statfs *b), (a, b));
WRAP(getrandom, ssize_t, -1, (void *a, size_t b, unsigned c), (a, b, c));
WRAP(socket, int, -1, (int a, int b, int c), (a, b, c));
WRAP(bind, int, -1, (int a, const void *b, socklen_t c), (a, b, c));
WRAP(listen, int, -1, (int a, int b), (a, b));
WRAP(connect, int, -1, (int a, const void *b, socklen_t c), (a, b, c));
WRAP(getsockopt, int, -1, (int a, int b, int c, void *d, socklen_t *e), (a, b, c, d, e));
WRAP(recvmsg, ssize_t, -1, (int a, struct msghdr *b, int c), (a, b, c));
WRAP(pthread_create, int, EAGAIN, (pthread_t * a, const void *b, void *(*c)(void *), void *d), (a, b, c, d));
/* NOLINTEND(readability-redundant-declaration) */

DECLARE(realloc, void *, (void *old, size_t len))
{
    allocations -= old != NULL;
    void *memory = strikes() ? NULL : __real_realloc(old, len);
    allocations += old || memory;
    return memory;
}

DECLARE(free, void, (void *memory))
{
    allocations -= memory != NULL;
    __real_free(memory);
}

static size_t count_pool_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    size_t count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);)
        count += strstr(line, "lmngr-pool") != NULL;
    fclose(maps);
    return count;
}

static int failures;

/* A call may fail only for the injected fault, and must then work at the second try. */
#define STEP(call) ((call) == LMNGR_OK ? (void)0 : (CHECK(countdown == 0), failures++, OK(call)))

static void live_a_life(struct mock *mock)
{
    lmngr_pool *pool;
    lmngr_nc *shm;
    lmngr_block *blocks[2];
    lmngr_shm_key key;
    size_t offset;
    void *view;
    STEP(lmngr_create(PARAMS(.list_size = 2, .max_list_size = 4), &pool));
    STEP(lmngr_nc_create_shm(&shm));
    STEP(lmngr_append_nc(pool, shm));
    STEP(lmngr_alloc_bulk(pool, blocks, 2));
    STEP(lmngr_append_nc(pool, mock->nc));
    lmngr_block *grown;
    STEP(lmngr_alloc(pool, &grown));
    OK(lmngr_shm_find(lmngr_block_addr(grown), 1, &key, &offset));
    STEP(lmngr_shm_attach(&key, &view));
    CHECK(lmngr_shm_owner_alive(&key));
    ((char *)view)[offset] = 3;
    CHECK(*(char *)lmngr_block_addr(grown) == 3 && mock_covers(mock, grown) && mock->live == 4);
    OK(lmngr_shm_detach(&key, view));
    OK(lmngr_free(grown));
    OK(lmngr_trim(pool, NULL));
    OK(lmngr_free_bulk(blocks, 2));
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(shm));
}

Test(faults, every_failure_can_be_retried_and_leaks_nothing, .timeout = 200)
{
    struct mock mock;
    mock_start(&mock, 64 * KIB, LMNGR_NC_THREAD_SAFE);
    size_t descriptors = count_entries("/proc/self/fd");
    long before = allocations;
    for (int fault = 1, left = 0; left == 0; fault++) {
        countdown = fault;
        live_a_life(&mock);
        left = countdown;
        countdown = 0;
        cr_assert_eq(allocations, before, "fault %d leaked memory", fault);
        cr_assert_eq(count_entries("/proc/self/fd"), descriptors, "fault %d leaked a descriptor", fault);
        cr_assert_eq(count_pool_mappings() + (size_t)mock.live, 0, "fault %d leaked a mapping or a region", fault);
    }
    cr_assert_geq(failures, 25, "only %d faults struck", failures);
    mock_end(&mock);
}
