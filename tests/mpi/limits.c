/* Very large messages and very many calls, in bounded memory. */
#include "tests/mpi/trial.h"
#include <dirent.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static uint64_t *map_words(size_t words)
{
    uint64_t *memory = mmap(NULL, words * 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    madvise(memory, words * 8, MADV_HUGEPAGE);
    return memory;
}

/* Words that are all different, and quick to make. */
static void fill(uint64_t *words, size_t count, uint64_t factor)
{
    for (size_t i = 0; i < count; i++)
        words[i] = (i + 1) * factor;
}

static bool is_filled(const uint64_t *words, size_t first, size_t end, uint64_t factor)
{
    uint64_t difference = 0;
    for (size_t i = first; i < end; i++)
        difference |= words[i] ^ (i + 1) * factor;
    return difference == 0;
}

/* For two ranks. */
CASE(totals_beyond_two_gibibytes)
{
    enum { WORDS = (1 << 28) + 1000, HALF = WORDS / 2 };
    uint64_t *words = map_words(WORDS), own = 1 + (uint64_t)world_rank;
    fill(words, WORDS, own);
    long resident = memory_status("VmHWM");
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, words, WORDS, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD));
    CHECK(is_filled(words, 0, WORDS, 3));

    fill(words, WORDS, own);
    HANDLED(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, words, HALF, MPI_UINT64_T, MPI_COMM_WORLD));
    CHECK(is_filled(words, 0, HALF, 1) && is_filled(words, HALF, WORDS, 2));

    /* Rank 1 takes the whole as one element, with its halves swapped. */
    MPI_Datatype swapped;
    MPI_Type_create_indexed_block(2, HALF, (int[]){HALF, 0}, MPI_UINT64_T, &swapped);
    MPI_Type_commit(&swapped);
    if (world_rank == 1)
        HANDLED(MPI_Bcast(words, 1, swapped, 0, MPI_COMM_WORLD));
    else
#if MPI_VERSION >= 4
        HANDLED(MPI_Bcast_c(words, (MPI_Count)WORDS * 8, MPI_BYTE, 0, MPI_COMM_WORLD));
#else
        HANDLED(MPI_Bcast(words, WORDS, MPI_UINT64_T, 0, MPI_COMM_WORLD));
#endif
    uint64_t difference = 0;
    for (size_t i = 0; world_rank == 1 && i < HALF; i++)
        difference |= (words[HALF + i] ^ (i + 1)) | (words[i] ^ (HALF + i + 1) * 2);
    CHECK(difference == 0);
    CHECK(memory_status("VmHWM") - resident < 48 * MIB);
    MPI_Type_free(&swapped);
    munmap(words, (size_t)WORDS * 8);
}

CASE(a_million_broadcasts_with_a_slow_receiver)
{
    long resident = 0;
    for (int i = 0; i < 1000000; i++) {
        int word = world_rank == 0 ? i : -1;
        if (i % 100000 == 50000 && world_rank == 1)
            usleep(30000);
        if (i == 20000)
            resident = memory_status("VmRSS");
        HANDLED(MPI_Bcast(&word, 1, MPI_INT, 0, MPI_COMM_WORLD));
        CHECK(word == i);
    }
    /* Over p2p, MPICH takes up to 11 MiB to queue one link's full credit of such messages. */
    CHECK(memory_status("VmRSS") - resident < 16 * MIB);
}

static int descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void count_ranks(MPI_Comm comm, int round)
{
    int sum;
    HANDLED(MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, comm));
    CHECK(sum == round * world_size);
}

CASE(communicators_come_and_go_in_flat_memory)
{
    long resident = 0;
    int open = 0;
    for (int round = 0; round < 100000; round++) {
        if (round == 1000)
            resident = memory_status("VmRSS"), open = descriptors();
        MPI_Comm comm;
        if (round % 3 == 0)
            MPI_Comm_split(MPI_COMM_WORLD, 0, round % 2 * -world_rank, &comm);
        else
            MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        /* Some are never used, and on some the root is gone before the others have begun. */
        int word = world_rank == 0 ? round : -1;
        if (round % 4 == 1)
            HANDLED(MPI_Bcast(&word, 1, MPI_INT, 0, comm));
        else if (round % 4 > 1)
            count_ranks(comm, round);
        MPI_Comm_free(&comm);
    }
    CHECK(memory_status("VmRSS") - resident < MIB && descriptors() == open);
}

CASE(two_thousand_live_communicators)
{
    enum { COMMS = 2000 };
    static MPI_Comm comms[COMMS];
    static char block[64 << 10];
    count_ranks(MPI_COMM_WORLD, 0);
    for (int i = 0; i < COMMS; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    long resident = memory_status("VmRSS");
    int open = descriptors();
    for (int i = 0; i < 2 * COMMS; i++) {
        count_ranks(comms[i % COMMS], i);
        HANDLED(MPI_Bcast(block, sizeof block, MPI_BYTE, i / COMMS, comms[i % COMMS]));
    }
    long added = memory_status("VmRSS") - resident;
    printf("rank %d: using %d communicators added %.1f MiB\n", world_rank, COMMS, (double)added / MIB);
    CHECK(added <= 64 * MIB && descriptors() <= open + 4);
    for (int i = 0; i < COMMS; i++)
        MPI_Comm_free(&comms[i]);
}
