/* Makes the calls that its arguments name, and checks their results. tests/component runs it too.
 *
 * FUNCTION:BYTES[:TIMES] is a collective. "workers" moves the later ones to a communicator without rank 0, "pairs" to
 * one of two ranks, "late" keeps rank 1 busy for 0.2 s, "cd" changes folder, and "abort" ends the job from its last
 * rank. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_RANKS = 8 };

static MPI_Comm comm;
static int rank, size;

static void require(int is_right, const char *what)
{
    if (is_right)
        return;
    fprintf(stderr, "wrong: %s\n", what);
    exit(1);
}

/* Rank r's block has r + 1 times the words. */
static void gather_uneven(const char *function, const int *send, int *recv, int words)
{
    int counts[MOST_RANKS], displs[MOST_RANKS], end = 0;
    for (int peer = 0; peer < size; end += counts[peer++]) {
        counts[peer] = words * (peer + 1);
        displs[peer] = end;
    }
    if (strcmp(function, "gatherv") == 0)
        MPI_Gatherv(send, counts[rank], MPI_INT, recv, counts, displs, MPI_INT, 0, comm);
    else
        MPI_Allgatherv(send, counts[rank], MPI_INT, recv, counts, displs, MPI_INT, comm);
    require(rank != 0 || recv[end - 1] == size, function);
}

/* Odd ranks describe the data as one element. */
static void broadcast(int *data, int words)
{
    MPI_Datatype whole;
    MPI_Type_contiguous(words, MPI_INT, &whole);
    MPI_Type_commit(&whole);
    MPI_Bcast(data, rank % 2 ? 1 : words, rank % 2 ? whole : MPI_INT, 0, comm);
    MPI_Type_free(&whole);
    require(data[words - 1] == 1, "bcast");
}

static void add_up(const char *function, const int *send, int *recv, int words)
{
    MPI_Request request;
    if (strcmp(function, "allreduce") == 0) {
        MPI_Allreduce(send, recv, words, MPI_INT, MPI_SUM, comm);
    } else {
        require(strcmp(function, "iallreduce") == 0, function);
        MPI_Iallreduce(send, recv, words, MPI_INT, MPI_SUM, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    require(recv[words - 1] == size * (size + 1) / 2, function);
}

static void call(const char *function, int words)
{
    size_t room = (size_t)(words + 1) * MOST_RANKS * MOST_RANKS;
    int *send = calloc(2 * room, sizeof *send), *recv = send + room;
    require(send != NULL, "memory");
    for (int i = 0; i < words * size; i++)
        send[i] = rank + 1;
    if (strcmp(function, "barrier") == 0) {
        MPI_Barrier(comm);
    } else if (strcmp(function, "bcast") == 0) {
        broadcast(send, words);
    } else if (strcmp(function, "gather") == 0) {
        /* Only the root's receive arguments, and only the others' send arguments, mean anything. */
        MPI_Gather(rank ? send : MPI_IN_PLACE, rank ? words : 0, MPI_INT, recv, rank ? 0 : words, MPI_INT, 0, comm);
        require(rank != 0 || recv[words * size - 1] == size, function);
    } else if (strstr(function, "gatherv")) {
        gather_uneven(function, send, recv, words);
    } else {
        add_up(function, send, recv, words);
    }
    free(send);
}

static void move_to(MPI_Comm next)
{
    comm = next;
    if (comm == MPI_COMM_NULL)
        return;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    require(size <= MOST_RANKS, "ranks");
}

static void take_step(char *step)
{
    const char *name = strsep(&step, ":"), *bytes = strsep(&step, ":");
    if (strcmp(name, "workers") == 0 || strcmp(name, "pairs") == 0) {
        MPI_Comm part;
        MPI_Comm_split(comm, *name == 'p' ? rank / 2 : rank ? 0 : MPI_UNDEFINED, rank, &part);
        move_to(part);
    } else if (strcmp(name, "late") == 0) {
        usleep(rank == 1 ? 200000 : 0);
    } else if (strcmp(name, "cd") == 0) {
        require(chdir("/") == 0, name);
    } else if (strcmp(name, "abort") == 0) {
        if (rank == size - 1)
            MPI_Abort(MPI_COMM_WORLD, 3);
        pause();
    } else {
        for (long times = step ? strtol(step, NULL, 10) : 1; times > 0; times--)
            call(name, bytes ? (int)strtol(bytes, NULL, 10) / 4 : 0);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    move_to(MPI_COMM_WORLD);
    for (int i = 1; i < argc && comm != MPI_COMM_NULL; i++)
        take_step(argv[i]);
    MPI_Finalize();
    return 0;
}
