/* Resident memory and address space follow what the program uses. */
#include "tests/memory/cases.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KIB = 1024, MIB = 1024 * KIB };

static long status_mib(const char *label)
{
    FILE *status = fopen("/proc/self/status", "re");
    CHECK(status);
    long kib = -1;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, label, strlen(label)) == 0)
            kib = strtol(line + strlen(label), NULL, 10);
    fclose(status);
    CHECK(kib >= 0);
    return kib / KIB;
}

static char *alloc_mem(size_t bytes)
{
    void *block = NULL;
    CHECK(MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &block) == MPI_SUCCESS);
    return block;
}

/* The first call is left out of the count, since it also touches the transport's own memory. */
void sparse_send(void)
{
    enum { COUNT = 16 * MIB, STRIDE = 64 * KIB };
    double *histogram = calloc(COUNT, sizeof *histogram), *sum = calloc(COUNT, sizeof *sum);
    CHECK(histogram && sum);
    for (size_t i = 0; i < COUNT; i += STRIDE)
        histogram[i] = 1;
    long before = 0;
    for (int round = 0; round < 5; round++) {
        MPI_Reduce(histogram, sum, COUNT, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
        before = round == 0 ? status_mib("RssAnon:") : before;
    }
    CHECK(status_mib("RssAnon:") - before < 16);
    CHECK(rank != 0 || (sum[STRIDE] == 2 && sum[1] == 0));
    free(histogram);
    free(sum);
}

static long page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
}

/* What made it slow was that each allocation's pages were made afresh. */
void alloc_mem_churn(void)
{
    enum { ROUNDS = 50 };
    static const size_t sizes[] = {8 * KIB, 32 * KIB, 256 * KIB, MIB, 2 * MIB + 8, 16 * MIB};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        long before = 0;
        for (int round = 0; round <= ROUNDS; round++) {
            char *block = alloc_mem(sizes[i]);
            for (size_t at = 0; at < sizes[i]; at += 4 * KIB)
                block[at] = 1;
            CHECK(MPI_Free_mem(block) == MPI_SUCCESS);
            before = round == 0 ? page_faults() : before;
        }
        CHECK(page_faults() - before < ROUNDS / 2);
    }
}

enum { BLOCKS = 10, BLOCK_MIB = 40 };

static void broadcast_from_blocks(char *blocks[BLOCKS])
{
    for (int i = 0; i < BLOCKS; i++) {
        blocks[i] = alloc_mem(BLOCK_MIB * MIB);
        memset(blocks[i], rank + 1, MIB);
        MPI_Bcast(blocks[i], MIB, MPI_BYTE, i % 2, MPI_COMM_WORLD);
        CHECK(blocks[i][0] == i % 2 + 1 && blocks[i][MIB - 1] == i % 2 + 1);
    }
}

static void free_blocks(char *blocks[BLOCKS])
{
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < BLOCKS; i++)
        CHECK(MPI_Free_mem(blocks[i]) == MPI_SUCCESS);
}

static bool can_map(size_t mib)
{
    void *more = mmap(NULL, mib * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return more != MAP_FAILED && munmap(more, mib * MIB) == 0;
}

void address_limit(void)
{
    enum { SPARE_MIB = 700 };
    long resident = status_mib("VmRSS:");
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
    limit.rlim_cur = (rlim_t)(status_mib("VmSize:") + SPARE_MIB) * MIB;
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    char *blocks[BLOCKS];
    broadcast_from_blocks(blocks);
    CHECK(status_mib("VmRSS:") - resident < 40);
    CHECK(can_map(200));
    free_blocks(blocks);
    CHECK(can_map(500));
}

/* Shared memory is a file, which the kernel would end the process for growing. */
void file_size_limit(void)
{
    char *blocks[BLOCKS];
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 * MIB, 16 * MIB}) == 0);
    broadcast_from_blocks(blocks);
    free_blocks(blocks);
}

void fork_copies_any_size(void)
{
    enum { BYTES = 300 * MIB, STEP = 4 * KIB };
    int go[2], outcome = -1;
    if (rank != 0)
        return;
    char *block = alloc_mem(BYTES), byte = 0;
    for (size_t at = 0; at < BYTES; at += STEP)
        block[at] = 1;
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(read(go[0], &byte, 1) == 1);
        for (size_t at = 0; at < BYTES; at += STEP)
            CHECK(block[at] == 1);
        block[STEP] = 3;
        _exit(0);
    }
    block[0] = block[BYTES - STEP] = 2;
    CHECK(write(go[1], &byte, 1) == 1 && waitpid(child, &outcome, 0) == child);
    CHECK(outcome == 0 && block[STEP] == 1);
    CHECK(MPI_Free_mem(block) == MPI_SUCCESS);
}
