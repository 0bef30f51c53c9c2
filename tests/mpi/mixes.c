/* Every collective against scalar code: at the edges, at random, and from many threads. */
#include "tests/mpi/trial.h"
#include <pthread.h>

CASE(edge_counts_at_every_root)
{
    const int counts[] = {0, 1, world_size - 1, world_size + 1, GRAIN};
    struct trial trial = {.comm = MPI_COMM_WORLD, .style = ANY_STYLE};
    for (trial.collective = LMCOLL_BARRIER; trial.collective <= LMCOLL_EXSCAN; trial.collective++)
        for (trial.root = 0; trial.root < world_size; trial.root++)
            for (size_t variant = 0; variant < 4 * LMI_COUNT(counts); variant++) {
                trial.in_place = variant & 1;
                trial.user_op = variant & 2;
                trial.words = counts[variant / 4];
                trial.seed = mix(trial.seed + 1);
                run_trial(&trial);
            }
}

/* The root sends plain words, and the others receive them in each style, on both sides of each power of two. */
CASE(descriptions_differ_at_every_threshold)
{
    struct trial trial = {.collective = LMCOLL_BCAST, .comm = MPI_COMM_WORLD};
    for (int words = 2; words <= 1 << 21; words *= 2)
        for (int style = PLAIN; style < STYLES; style++)
            for (int side = -1; side <= 1; side++) {
                if (words > 1 << 16 && words != 1 << 20 && (style + side) % 4 != 0)
                    continue;
                trial.style = world_rank == 0 ? PLAIN : (enum style)style;
                trial.words = style < CONTIGUOUS ? words + side : (words / GRAIN + (side > 0)) * GRAIN;
                trial.seed++;
                run_trial(&trial);
            }
}

/* Blocks of a little over one window of 4 MiB, so that the cut falls inside an element. */
CASE(blocks_beyond_a_window)
{
    uint64_t state = (uint64_t)setting("SEED", 1) << 32;
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_EXSCAN; collective++)
        for (int in_place = 0; in_place < 2; in_place++) {
            struct trial trial = random_trial(&state, MPI_COMM_WORLD, 0);
            trial.collective = collective;
            trial.in_place = in_place;
            trial.user_op = true;
            trial.words = ((1 << 20) / GRAIN + 1 + below(&state, 40000)) * GRAIN;
            run_trial(&trial);
        }
    /* An element that is larger than a window. */
    struct trial trial = {.comm = MPI_COMM_WORLD, .words = 200000 * GRAIN, .user_op = true, .style = ONE_ELEMENT};
    for (trial.collective = LMCOLL_BCAST; trial.collective <= LMCOLL_GATHER; trial.collective++)
        run_trial(&trial);
}

static MPI_Comm random_split(uint64_t *state)
{
    uint64_t own = mix(++*state) + (uint64_t)world_rank * 1000;
    int colours = 1 + below(state, 3), colour = below(&own, colours);
    MPI_Comm comm;
    MPI_Comm_split(MPI_COMM_WORLD, colour, below(&own, 100), &comm);
    return comm;
}

/* The program's own messages cross a collective, and a wildcard receive must get those and none of ours. */
static void run_across_messages(const struct trial *trial)
{
    enum { WORDS = 20000 };
    static int sent[WORDS], received[WORDS];
    int rank, size, count, words = 1 + (int)(trial->seed % WORDS);
    MPI_Comm_rank(trial->comm, &rank);
    MPI_Comm_size(trial->comm, &size);
    sent[words - 1] = rank + words;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(received, WORDS, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, trial->comm, &requests[0]);
    MPI_Isend(sent, words, MPI_INT, (rank + 1) % size, 7, trial->comm, &requests[1]);
    run_trial(trial);
    MPI_Waitall(2, requests, statuses);
    MPI_Get_count(&statuses[0], MPI_INT, &count);
    CHECK(count == words && received[words - 1] == (rank + size - 1) % size + words);
}

CASE(random_mix)
{
    uint64_t state = ((uint64_t)setting("SEED", 1) << 32) + ((uint64_t)world_size << 24);
    MPI_Comm comms[] = {MPI_COMM_WORLD, MPI_COMM_SELF, random_split(&state), random_split(&state)};
    /* Each of these is a call to the host, which MPICH makes slow when ranks outnumber cores. */
    int rarity = (int)setting("RARITY", 20);
    for (long step = setting("STEPS", 600); step > 0; step--) {
        if (below(&state, 2 * rarity) == 0) {
            MPI_Comm *replaced = &comms[2 + below(&state, 2)];
            MPI_Comm_free(replaced);
            *replaced = random_split(&state);
        }
        int choice = below(&state, 8);
        struct trial trial = random_trial(&state, comms[choice < 4 ? choice : choice % 2 * 2], 1 << 16);
        (below(&state, rarity / 2) == 0 ? run_across_messages : run_trial)(&trial);
    }
    MPI_Comm_free(&comms[2]);
    MPI_Comm_free(&comms[3]);
}

struct worker {
    pthread_t thread;
    MPI_Comm comm;
    uint64_t state;
};

/* Communicators come and go, so handles that one thread has freed turn up in another. */
static void *work(void *arg)
{
    struct worker *worker = arg;
    for (long round = setting("ROUNDS", 10); round > 0; round--) {
        MPI_Comm comm;
        MPI_Comm_dup(worker->comm, &comm);
        for (int step = 0; step < 30; step++) {
            struct trial trial = random_trial(&worker->state, step % 3 ? comm : worker->comm, 1 << 15);
            run_trial(&trial);
        }
        MPI_Comm_free(&comm);
    }
    return NULL;
}

CASE(threads_on_different_communicators)
{
    struct worker workers[3];
    for (size_t i = 0; i < LMI_COUNT(workers); i++) {
        workers[i].state = mix(i);
        MPI_Comm_dup(MPI_COMM_WORLD, &workers[i].comm);
    }
    for (size_t i = 0; i < LMI_COUNT(workers); i++)
        CHECK(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    for (size_t i = 0; i < LMI_COUNT(workers); i++) {
        pthread_join(workers[i].thread, NULL);
        MPI_Comm_free(&workers[i].comm);
    }
}
