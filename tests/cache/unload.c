/* Loads and unloads the library, whose path is the argument, while other threads replace memory that it watches.
 * First it checks that a library loaded so late, whose wrappers no call reaches, caches nothing unless it is told to.
 */
#include <dlfcn.h>
#include <lmngr/lmngr.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>

enum { THREADS = 2, ROUNDS = 60, BYTES = 64 * 1024, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(EXIT_FAILURE)))
#define CALL(library, name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

static atomic_bool finished;

static void *replace(void *buffer)
{
    while (!finished)
        REQUIRE(mmap(buffer, BYTES, PROT_READ | PROT_WRITE, PRIVATE | MAP_FIXED, -1, 0) == buffer);
    return NULL;
}

static void ignore(void *arg, void *addr, size_t len)
{
    (void)arg, (void)addr, (void)len;
}

/* Half of the rounds leave the cache and the watch alive, so that only unloading stops the threads. */
static void load_use_unload(const char *path, char *buffers, bool tidy)
{
    void *library = dlopen(path, RTLD_NOW);
    REQUIRE(library);
    lmngr_rcache *cache;
    lmngr_watch *watch;
    lmngr_reg *reg;
    REQUIRE(CALL(library, lmngr_watch_create, buffers + THREADS * BYTES, BYTES, ignore, NULL, &watch) == LMNGR_OK);
    REQUIRE(CALL(library, lmngr_rcache_create, NULL, &cache) == LMNGR_OK);
    for (int i = 0; i < 10; i++) {
        REQUIRE(CALL(library, lmngr_rcache_get, cache, buffers, THREADS * BYTES, LMNGR_ACCESS_READ, &reg) == LMNGR_OK);
        CALL(library, lmngr_rcache_put, reg);
    }
    if (tidy) {
        REQUIRE(CALL(library, lmngr_watch_destroy, watch) == LMNGR_OK);
        REQUIRE(CALL(library, lmngr_rcache_destroy, cache) == LMNGR_OK);
    }
    REQUIRE(dlclose(library) == 0 && !dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    REQUIRE(madvise(buffers + THREADS * BYTES, BYTES, MADV_DONTNEED) == 0);
}

static void check_late_library_is_never_stale(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    char *buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
    int segment = shmget(IPC_PRIVATE, BYTES, 0600);
    lmngr_rcache *cache;
    lmngr_reg *reg;
    lmngr_watch *watch;
    lmngr_rcache_stats stats = {.struct_size = sizeof stats};
    REQUIRE(library && CALL(library, lmngr_rcache_create, NULL, &cache) == LMNGR_OK);
    for (int i = 0; i < 2; i++) {
        REQUIRE(CALL(library, lmngr_rcache_get, cache, buffer, BYTES, LMNGR_ACCESS_READ, &reg) == LMNGR_OK);
        CALL(library, lmngr_rcache_put, reg);
        if (i == 0) {
            REQUIRE(CALL(library, lmngr_watch_create, buffer, BYTES, NULL, NULL, &watch) == LMNGR_ERR_UNSUPPORTED);
            REQUIRE(shmat(segment, buffer, SHM_REMAP) == buffer && shmctl(segment, IPC_RMID, NULL) == 0);
        }
    }
    REQUIRE(CALL(library, lmngr_rcache_get_stats, cache, &stats) == LMNGR_OK);
    REQUIRE(stats.hits == 0 && stats.uncached_no_monitor == 2);
    REQUIRE(CALL(library, lmngr_rcache_destroy, cache) == LMNGR_OK && dlclose(library) == 0 && shmdt(buffer) == 0);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    check_late_library_is_never_stale(argv[1]);
    setenv("LMNGR_MONITOR_LATE", "1", 1);
    char *buffers = mmap(NULL, (THREADS + 1) * BYTES, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, replace, buffers + i * BYTES) == 0);
    for (int round = 0; round < ROUNDS; round++)
        load_use_unload(argv[1], buffers, round % 2);
    finished = true;
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return EXIT_SUCCESS;
}
