/* MPI_Alloc_mem, and memory that the program replaces. */
#include "tests/mpi/harness.h"
#include <dlfcn.h>
#include <lmngr/rcache.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_shared_mapping(const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    bool shared = false;
    for (char line[512], *next; fgets(line, sizeof line, maps);) {
        uintptr_t start = strtoull(line, &next, 16), end = strtoull(next + 1, &next, 16);
        shared |= (uintptr_t)address - start < end - start && next[4] == 's';
    }
    fclose(maps);
    return shared;
}

CASE(allocated_memory_is_shared_but_not_with_children)
{
    enum { WORDS = 1 << 20 };
    int *send, *recv, status;
    CHECK(MPI_Alloc_mem(WORDS * sizeof(int), MPI_INFO_NULL, &send) == MPI_SUCCESS);
    CHECK(MPI_Alloc_mem(WORDS * sizeof(int), MPI_INFO_NULL, &recv) == MPI_SUCCESS);
    CHECK(is_shared_mapping(send));
    for (int i = 0; i < WORDS; i++)
        send[i] = i + world_rank;
    pid_t child = fork();
    if (child == 0) {
        bool inherited = send[5] == 5 + world_rank;
        send[5] = -1;
        _exit(!inherited);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    HANDLED(MPI_Allreduce(send, recv, WORDS, MPI_INT, MPI_MAX, MPI_COMM_WORLD));
    for (int i = 0; i < WORDS; i++)
        CHECK(recv[i] == i + world_size - 1);
    CHECK(MPI_Free_mem(send) == MPI_SUCCESS && MPI_Free_mem(recv) == MPI_SUCCESS);
}

CASE(allocation_hints_are_honoured_or_left_to_the_host)
{
    MPI_Info info;
    void *aligned[2], *hosts, *empty;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "65536");
    for (int i = 0; i < 2; i++)
        CHECK(MPI_Alloc_mem(100, info, &aligned[i]) == MPI_SUCCESS && (uintptr_t)aligned[i] % 65536 == 0);
    MPI_Info_set(info, "a_hint_for_the_host", "1");
    CHECK(MPI_Alloc_mem(100, info, &hosts) == MPI_SUCCESS && !is_shared_mapping(hosts));
    CHECK(MPI_Alloc_mem(0, MPI_INFO_NULL, &empty) == MPI_SUCCESS);
    CHECK(MPI_Free_mem(hosts) == MPI_SUCCESS && MPI_Free_mem(empty) == MPI_SUCCESS);
    CHECK(MPI_Free_mem(aligned[0]) == MPI_SUCCESS && MPI_Free_mem(aligned[1]) == MPI_SUCCESS);
    MPI_Info_free(&info);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Free_mem(aligned[0]) == MPI_ERR_BASE);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

static int count_registration(void *count, const lmngr_region *region, void **handle)
{
    *handle = region->addr;
    ++*(int *)count;
    return 0;
}

static int deregister(void *count, void *handle)
{
    (void)count, (void)handle;
    return 0;
}

/* This program is not linked with liblmngr, so it reaches the copy that came with the drop-in. */
#define LMNGR(name) ((__typeof__(&lmngr_##name))dlsym(RTLD_DEFAULT, "lmngr_" #name))

CASE(shmat_reaches_the_registration_cache)
{
    enum { BYTES = 1 << 16 };
    int registrations = 0, segment = shmget(IPC_PRIVATE, BYTES, 0600);
    lmngr_nc_ops ops = {.struct_size = sizeof ops, .name = "counter", .reg = count_registration, .dereg = deregister};
    lmngr_nc *nc;
    lmngr_rcache *cache;
    lmngr_reg *reg;
    void *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(LMNGR(nc_create)(&ops, &registrations, &nc) == LMNGR_OK && LMNGR(rcache_create)(NULL, &cache) == LMNGR_OK);
    CHECK(LMNGR(rcache_append_nc)(cache, nc) == LMNGR_OK);
    CHECK(LMNGR(rcache_get)(cache, memory, BYTES, LMNGR_ACCESS_READ, &reg) == LMNGR_OK);
    LMNGR(rcache_put)(reg);
    bool replaced = shmat(segment, memory, SHM_REMAP) == memory;
    shmctl(segment, IPC_RMID, NULL);
    CHECK(replaced && LMNGR(rcache_get)(cache, memory, BYTES, LMNGR_ACCESS_READ, &reg) == LMNGR_OK);
    LMNGR(rcache_put)(reg);
    CHECK(registrations == 2);
    CHECK(LMNGR(rcache_destroy)(cache) == LMNGR_OK && LMNGR(nc_destroy)(nc) == LMNGR_OK);
    shmdt(memory);
}
