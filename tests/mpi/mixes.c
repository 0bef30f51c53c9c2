/* Every collective against scalar code: at the edges, at random, and from many threads. */
#include "tests/mpi/trial.h"
#include <pthread.h>

CASE(edge_counts_at_every_root)
{
    const int counts[] = {0, 1, world_size - 1, world_size + 1, GRAIN};
    struct trial trial = {.comm = MPI_COMM_WORLD, .style = ANY_STYLE};
    for (trial.collective = LMCOLL_BARRIER; trial.collective <= LMCOLL_EXSCAN; trial.collective++)
        for (trial.root = 0; trial.root < world_size; trial.root++)
            for (size_t variant = 0; variant < 8 * LMI_COUNT(counts); variant++) {
                trial.in_place = variant & 1;
                trial.typed = trial.user_op = variant & 2;
                trial.form = variant & 4 ? POSTED : BLOCKING;
                trial.words = counts[variant / 8];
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

void run_across_messages(const struct trial *trial, bool from_any)
{
    enum { WORDS = 20000 };
    int *sent = allocate(2 * WORDS * sizeof *sent), *received = sent + WORDS;
    int rank, size, count, words = 1 + (int)(trial->seed % WORDS);
    MPI_Comm_rank(trial->comm, &rank);
    MPI_Comm_size(trial->comm, &size);
    sent[words - 1] = rank + words;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(received, WORDS, MPI_INT, from_any ? MPI_ANY_SOURCE : (rank + size - 1) % size, MPI_ANY_TAG, trial->comm,
              &requests[0]);
    MPI_Isend(sent, words, MPI_INT, (rank + 1) % size, 7, trial->comm, &requests[1]);
    run_trial(trial);
    MPI_Waitall(2, requests, statuses);
    MPI_Get_count(&statuses[0], MPI_INT, &count);
    CHECK(count == words && received[words - 1] == (rank + size - 1) % size + words);
    free(sent);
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
        if (below(&state, rarity / 2) == 0)
            run_across_messages(&trial, true);
        else
            run_trial(&trial);
    }
    MPI_Comm_free(&comms[2]);
    MPI_Comm_free(&comms[3]);
}

/* Ranks end their requests in orders of their own, in every way that MPI has. */
static int await_any(struct run *const *runs, int count, uint64_t *own_state)
{
    CHECK(count > 0);
    MPI_Request requests[MOST_IN_FLIGHT];
    for (int i = 0; i < count; i++)
        requests[i] = *request_of(runs[i]);
    int index = below(own_state, count), done = 0, way = below(own_state, 4);
    if (way == 0)
        MPI_Waitany(count, requests, &index, MPI_STATUS_IGNORE);
    while (way == 1 && !done)
        MPI_Testany(count, requests, &index, &done, MPI_STATUS_IGNORE);
    while (way == 2 && !done)
        MPI_Test(&requests[index], &done, MPI_STATUS_IGNORE);
    *request_of(runs[index]) = requests[index];
    return index;
}

void finish_down_to(struct run **runs, int *count, int most, uint64_t *own_state)
{
    while (*count > most) {
        int index = await_any(runs, *count, own_state);
        finish_trial(runs[index]);
        runs[index] = runs[--*count];
    }
}

/* Calls of every form overlap on `parent` and on duplicates, which are freed with requests in flight. The preload
 * leaves persistent ones to the host. */
static void overlap_calls(MPI_Comm parent, uint64_t state, long steps)
{
    MPI_Comm comms[] = {parent, MPI_COMM_NULL, MPI_COMM_NULL};
    struct run *runs[MOST_IN_FLIGHT];
    uint64_t own_state = mix(state + (uint64_t)world_rank);
    int count = 0, rarity = (int)setting("RARITY", 20);
    for (; steps > 0; steps--) {
        finish_down_to(runs, &count, MOST_IN_FLIGHT - 1 - below(&own_state, 3), &own_state);
        MPI_Comm *comm = &comms[below(&state, 3)];
        if (*comm == MPI_COMM_NULL)
            MPI_Comm_dup(parent, comm);
        struct trial trial = random_trial(&state, *comm, 1 << 15);
        int choice = below(&state, 8);
        trial.form = choice == 0 ? BLOCKING : choice == 1 && through_component() ? PERSISTENT : POSTED;
        if (trial.form == BLOCKING)
            run_trial(&trial);
        else
            runs[count++] = begin_trial(&trial);
        if (comm == comms || below(&state, rarity) != 0)
            continue;
        /* Open MPI 4 may crash if its own requests outlive their communicator. */
        if (setting("PLAIN", 0))
            finish_down_to(runs, &count, 0, &own_state);
        MPI_Comm_free(comm);
    }
    finish_down_to(runs, &count, 0, &own_state);
    for (MPI_Comm *comm = &comms[1]; comm < comms + LMI_COUNT(comms); comm++)
        if (*comm != MPI_COMM_NULL)
            MPI_Comm_free(comm);
}

CASE(many_requests_in_flight)
{
    overlap_calls(MPI_COMM_WORLD, (uint64_t)setting("SEED", 1) << 32, setting("STEPS", 600));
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
        overlap_calls(worker->comm, mix(++worker->state), 40);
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
