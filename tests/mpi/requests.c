/* Non-blocking and persistent collectives. */
#include "tests/mpi/trial.h"
#include <pthread.h>
#include <unistd.h>

static void tell_others(void)
{
    for (int rank = 1; rank < world_size; rank++)
        MPI_Ssend(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD);
}

static void hear_from(int rank)
{
    MPI_Recv(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* The others start only after rank 0 has, and has freed the communicator, the datatypes and the operation. */
CASE(starting_never_waits_even_on_a_new_communicator)
{
    for (lmcoll_collective collective = LMCOLL_BARRIER; collective <= LMCOLL_EXSCAN; collective++) {
        struct trial trial = {.collective = collective, .words = 2 * GRAIN, .user_op = true, .form = POSTED};
        trial.style = VECTOR;
        MPI_Comm_dup(MPI_COMM_WORLD, &trial.comm);
        if (world_rank > 0)
            hear_from(0);
        struct run *run = begin_trial(&trial);
        MPI_Comm_free(&trial.comm);
        if (world_rank == 0)
            tell_others();
        finish_trial(run);
    }
}

CASE(first_calls_on_two_communicators_may_cross)
{
    struct trial trials[2];
    struct run *runs[2];
    for (int i = 0; i < 2; i++) {
        trials[i] = (struct trial){.collective = LMCOLL_ALLREDUCE, .words = 3, .form = POSTED, .seed = (uint64_t)i};
        MPI_Comm_dup(MPI_COMM_WORLD, &trials[i].comm);
    }
    for (int i = 0; i < 2; i++)
        runs[i] = begin_trial(&trials[(i + world_rank) % 2]);
    for (int i = 0; i < 2; i++) {
        finish_trial(runs[i]);
        MPI_Comm_free(&trials[i].comm);
    }
}

/* The last rank cannot finish, and so cannot send, unless rank 0 does its part from inside MPI_Recv. */
CASE(requests_move_inside_a_receive)
{
    struct trial trial = {.collective = LMCOLL_ALLREDUCE, .words = 200000, .form = POSTED};
    MPI_Comm_dup(MPI_COMM_WORLD, &trial.comm);
    struct run *run = begin_trial(&trial);
    if (world_rank == 0)
        hear_from(world_size - 1);
    finish_trial(run);
    if (world_rank == world_size - 1)
        MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    MPI_Comm_free(&trial.comm);
}

/* The others start late, and finish before they split. So rank 0 makes the team and does its part inside the host. */
CASE(requests_move_inside_a_split)
{
    struct trial trial = {.collective = LMCOLL_ALLREDUCE, .words = 200000, .form = POSTED};
    MPI_Comm split;
    MPI_Comm_dup(MPI_COMM_WORLD, &trial.comm);
    if (world_rank > 0)
        usleep(200000);
    struct run *run = begin_trial(&trial);
    if (world_rank == 0)
        MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &split);
    finish_trial(run);
    if (world_rank > 0)
        MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &split);
    MPI_Comm_free(&split);
    MPI_Comm_free(&trial.comm);
}

CASE(a_repeated_request_sees_new_values)
{
    int values[2], sums[2];
    for (int round = 0; round < 100; round++) {
        MPI_Request request;
        int slot = round / 10 % 2;
        values[slot] = round;
        HANDLED(MPI_Iallreduce(&values[slot], &sums[slot], 1, MPI_INT, round % 20 < 15 ? MPI_SUM : MPI_MAX,
                               MPI_COMM_WORLD, &request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sums[slot] == (round % 20 < 15 ? round * world_size : round));
    }
}

CASE(a_persistent_request_lives_beside_other_calls)
{
    int one = 1, sum = 0;
    MPI_Request request;
    count_and_start(PERSISTENT,
                    INIT_OF(Allreduce, )(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL, &request),
                    &request);
    use_comm(MPI_COMM_WORLD, 1);
    finish_call(PERSISTENT, &request);
    CHECK(sum == world_size);
}

/* For the component. Each packs its every other word anew at each start. One is left for MPI_Finalize. */
CASE(persistent_requests_start_in_any_order)
{
    enum { REQUESTS = 4 };
    static int sent[REQUESTS][3], received[REQUESTS][MOST_RANKS][2];
    MPI_Request requests[REQUESTS];
    MPI_Datatype ends;
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Type_commit(&ends);
    for (int i = 0; i < REQUESTS; i++)
        count_and_start(PERSISTENT,
                        INIT_OF(Allgather, )(sent[i], 1, ends, received[i], 2, MPI_INT, MPI_COMM_WORLD, MPI_INFO_NULL,
                                             &requests[i]),
                        &requests[i]);
    MPI_Type_free(&ends);
    MPI_Status statuses[REQUESTS];
    MPI_Waitall(REQUESTS, requests, statuses);
    for (int round = 1; round <= 20; round++) {
        for (int step = 0; step < REQUESTS; step++) {
            int i = (step + round * world_rank) % REQUESTS;
            sent[i][2] = round * 1000 + i * 100 + world_rank;
            MPI_Start(&requests[i]);
        }
        use_comm(MPI_COMM_WORLD, (uint64_t)round);
        MPI_Waitall(REQUESTS, requests, statuses);
        for (int i = 0; i < REQUESTS * world_size; i++)
            CHECK(received[i % REQUESTS][i / REQUESTS][1] == round * 1000 + i % REQUESTS * 100 + i / REQUESTS);
    }
    for (int i = 1; i < REQUESTS; i++)
        MPI_Request_free(&requests[i]);
}

static atomic_long added;

static void add_and_count(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((int *)inout)[i] += ((int *)in)[i];
    added += *count;
}

/* Under LMNGR_PROGRESS_THREAD=1, on two ranks, each of which adds at least its half. */
CASE(the_progress_thread_works_while_the_program_sleeps)
{
    enum { WORDS = 1 << 20 };
    int *words = allocate(WORDS * sizeof *words);
    words[WORDS - 1] = 21;
    MPI_Op op;
    MPI_Request request;
    MPI_Op_create(add_and_count, 1, &op);
    HANDLED(MPI_Iallreduce(MPI_IN_PLACE, words, WORDS, MPI_INT, op, MPI_COMM_WORLD, &request));
    for (int naps = 0; added < WORDS / 2; naps++, usleep(1000))
        CHECK(naps < 60000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(words[WORDS - 1] == 42);
    MPI_Op_free(&op);
    free(words);
}

struct handles {
    MPI_Op op;
    MPI_Datatype type;
};

static void add_pairs(void *in, void *inout, int *count, MPI_Datatype *type)
{
    add_and_count(in, inout, &(int){2 * *count}, type);
}

static void spoil(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)in, (void)inout, (void)count, (void)type;
}

static void *collect_garbage(void *arg)
{
    struct handles *handles = arg;
    hear_from(1);
    MPI_Op_free(&handles->op);
    MPI_Type_free(&handles->type);
    /* These would get the freed ones' places. */
    MPI_Op_create(spoil, 1, &handles->op);
    MPI_Type_contiguous(1, MPI_CHAR, &handles->type);
    tell_others();
    return NULL;
}

/* On two ranks. Rank 0 waits in the reduction for long enough, and the other joins only after the freeing. */
CASE(another_thread_may_free_the_operation_and_the_type)
{
    struct handles handles;
    MPI_Op_create(add_pairs, 1, &handles.op);
    MPI_Type_contiguous(2, MPI_INT, &handles.type);
    MPI_Type_commit(&handles.type);
    struct handles used = handles;
    pthread_t thread;
    HANDLED(MPI_Barrier(MPI_COMM_WORLD));
    if (world_rank == 0) {
        CHECK(pthread_create(&thread, NULL, collect_garbage, &handles) == 0);
    } else {
        usleep(500000);
        MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
        hear_from(0);
    }
    int ones[] = {1, 2}, sums[2];
    HANDLED(MPI_Allreduce(ones, sums, 1, used.type, used.op, MPI_COMM_WORLD));
    CHECK(sums[0] == 2 && sums[1] == 4);
    if (world_rank == 0)
        pthread_join(thread, NULL);
    MPI_Op_free(&handles.op);
    MPI_Type_free(&handles.type);
}
