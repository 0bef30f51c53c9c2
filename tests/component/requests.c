/* lmngr's requests among Open MPI's own. Each argument names a case, whose collectives the caller counts. */
#include <mpi.h>

#include <mpi-ext.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if OMPI_MAJOR_VERSION < 5
#define MPI_Allreduce_init MPIX_Allreduce_init
#define MPI_Bcast_init MPIX_Bcast_init
#endif

#define CHECK(condition) check(condition, __LINE__)

enum { ROUNDS = 50, THREADS = 3, MOST_RANKS = 8 };

static int rank, size, sum_of_ranks;

static void check(int is_right, int line)
{
    if (is_right)
        return;
    fprintf(stderr, "rank %d failed the check on line %d\n", rank, line);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows few of the calls that make and end requests. */

static void complete(int way, int count, MPI_Request *requests)
{
    int done = 0, index = 0, indices[4];
    if (way == 0)
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    while (way == 1 && !done)
        MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
    while (way == 2 && index != MPI_UNDEFINED)
        MPI_Waitany(count, requests, &index, MPI_STATUS_IGNORE);
    while (way == 3 && index != MPI_UNDEFINED)
        MPI_Testsome(count, requests, &index, indices, MPI_STATUSES_IGNORE);
}

/* MPI_Comm_idup makes collectives of its own on the same communicator, from the progress loop. */
static void mix(void)
{
    MPI_Comm comm = MPI_COMM_WORLD, copy;
    for (int round = 0; round < ROUNDS; round++) {
        int sum, blocking_sum, from_left;
        MPI_Request requests[4];
        MPI_Comm_idup(comm, &copy, &requests[0]);
        MPI_Irecv(&from_left, 1, MPI_INT, (rank + size - 1) % size, 0, comm, &requests[1]);
        MPI_Isend(&round, 1, MPI_INT, (rank + 1) % size, 0, comm, &requests[2]);
        for (int done, turns = (rank + round) % 3 * 20; turns > 0; turns--)
            MPI_Request_get_status(requests[0], &done, MPI_STATUS_IGNORE);
        MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm, &requests[3]);
        requests[3] = MPI_Request_f2c(MPI_Request_c2f(requests[3]));
        MPI_Allreduce(&rank, &blocking_sum, 1, MPI_INT, MPI_SUM, comm);
        complete(round % 4, 4, requests);
        CHECK(sum == sum_of_ranks && blocking_sum == sum && from_left == round && requests[3] == MPI_REQUEST_NULL);
        MPI_Comm_free(&copy);
    }
}

/* Making a team must not disturb them either. */
static void first_call(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        int sum;
        MPI_Comm comm, copy;
        MPI_Request request;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        MPI_Comm_idup(comm, &copy, &request);
        for (int done, turns = (rank + round) % 3 * 20; turns > 0; turns--)
            MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum == sum_of_ranks);
        MPI_Comm_free(&copy);
        MPI_Comm_free(&comm);
    }
}

/* Threads sleep in Open MPI's waits until a request wakes them. */
static void *wait_on(void *comm)
{
    for (int round = 0; round < ROUNDS; round++) {
        int sum;
        MPI_Request request;
        MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm, &request);
        complete(round % 4, 1, &request);
        CHECK(sum == sum_of_ranks);
    }
    return NULL;
}

static void threads(void)
{
    pthread_t ids[THREADS];
    MPI_Comm comms[THREADS];
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&ids[i], NULL, wait_on, &comms[i]) == 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(ids[i], NULL);
        MPI_Comm_free(&comms[i]);
    }
}

/* NOLINTNEXTLINE(readability-non-const-parameter): MPI_User_function */
static void add_pairs(void *in, void *in_out, int *count, MPI_Datatype *type)
{
    int bytes;
    MPI_Type_size(*type, &bytes);
    for (int i = 0; i < *count * bytes / (int)sizeof(int); i++)
        ((int *)in_out)[i] += ((int *)in)[i];
}

/* The requests outlive their communicator, type and operation, and ranks start them in different orders. */
static void persistent(void)
{
    MPI_Comm comm;
    MPI_Datatype pair;
    MPI_Op op;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Op_create(add_pairs, 1, &op);
    int mine[2], sums[2], word;
    MPI_Request requests[2];
    MPI_Allreduce_init(mine, sums, 1, pair, op, comm, MPI_INFO_NULL, &requests[rank % 2]);
    MPI_Bcast_init(&word, 1, MPI_INT, 0, comm, MPI_INFO_NULL, &requests[1 - rank % 2]);
    MPI_Op_free(&op);
    MPI_Type_free(&pair);
    MPI_Comm_free(&comm);
    complete(0, 2, requests);
    for (int round = 0; round < ROUNDS; round++) {
        mine[0] = rank;
        mine[1] = round;
        word = rank == 0 ? round : -1;
        MPI_Startall(2, requests);
        complete(round % 4, 2, requests);
        CHECK(sums[0] == sum_of_ranks && sums[1] == round * size && word == round);
    }
    CHECK(MPI_Request_free(&requests[0]) == MPI_SUCCESS && MPI_Request_free(&requests[1]) == MPI_SUCCESS);
}

/* The last rank can send only after rank 0, which is in MPI_Recv, has done its part of a long broadcast. */
static void inside_recv(void)
{
    static int words[1 << 20];
    int token = 0;
    MPI_Request request;
    words[(1 << 20) - 1] = rank + 7;
    MPI_Ibcast(words, 1 << 20, MPI_INT, 0, MPI_COMM_WORLD, &request);
    if (rank == 0)
        MPI_Recv(&token, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == size - 1)
        MPI_Send(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    CHECK(words[(1 << 20) - 1] == 7);
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

/* Open MPI's own collectives: in making communicators and windows, and with its own types in writing a file. */
static void internal(void)
{
    MPI_Comm reversed;
    MPI_Win window;
    MPI_File file;
    int *cell, ranks[MOST_RANKS];
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Win_allocate(sizeof *cell, 1, MPI_INFO_NULL, reversed, &cell, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, rank, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(*cell == size - 1 - rank);
    MPI_Win_free(&window);

    MPI_Datatype column;
    MPI_Type_create_resized(MPI_INT, 0, size * (MPI_Aint)sizeof(int), &column);
    MPI_Type_commit(&column);
    CHECK(MPI_File_open(reversed, "ranks", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_view(file, rank * (MPI_Offset)sizeof(int), MPI_INT, column, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, (int[]){rank, rank}, 2, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_read_at_all(file, size, ranks, size, MPI_INT, MPI_STATUS_IGNORE);
    CHECK(ranks[0] == 0 && ranks[size - 1] == size - 1);
    MPI_File_close(&file);
    MPI_Type_free(&column);
    MPI_Comm_free(&reversed);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"mix", mix},           {"threads", threads},       {"persistent", persistent},
                 {"internal", internal}, {"first_call", first_call}, {"inside_recv", inside_recv}};
    int provided, wants_threads = argc > 1 && strcmp(argv[1], "threads") == 0;
    MPI_Init_thread(&argc, &argv, wants_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(size <= MOST_RANKS);
    sum_of_ranks = size * (size - 1) / 2;
    for (int i = 1; i < argc; i++)
        for (size_t j = 0; j < sizeof cases / sizeof *cases; j++)
            if (strcmp(argv[i], cases[j].name) == 0)
                cases[j].run();
    MPI_Finalize();
    return 0;
}
