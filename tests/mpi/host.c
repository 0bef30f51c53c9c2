/* Living with the host: what it must go on doing, and what is left to it. */
#include "tests/mpi/trial.h"
#include <sys/mman.h>
#include <unistd.h>

CASE(messages_move_during_a_barrier)
{
    enum { WORDS = 4 << 20 };
    int *words = allocate(WORDS * sizeof *words), last = world_size - 1;
    MPI_Request request = MPI_REQUEST_NULL;
    words[WORDS - 1] = world_rank;
    if (world_rank == 0)
        MPI_Irecv(words, WORDS, MPI_INT, last, 0, MPI_COMM_WORLD, &request);
    if (world_rank == last) {
        usleep(20000);
        MPI_Ssend(words, WORDS, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
    HANDLED(MPI_Barrier(MPI_COMM_WORLD));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(world_rank != 0 || words[WORDS - 1] == last);
    free(words);
}

CASE(one_sided_traffic_reaches_a_waiting_rank)
{
    long *counter, one = 1, before = 0;
    MPI_Win window;
    MPI_Alloc_mem(sizeof *counter, MPI_INFO_NULL, &counter);
    *counter = 0;
    MPI_Win_create(counter, sizeof *counter, sizeof *counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int i = 0; world_rank == 1 && i < 20; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        CHECK(before == i);
    }
    HANDLED(MPI_Barrier(MPI_COMM_WORLD));
    MPI_Win_free(&window);
    CHECK(world_rank != 0 || *counter == 20);
    MPI_Free_mem(counter);
}

/* The others finish the first collective only if rank 0 does its part from inside our barrier. */
CASE(non_blocking_collectives_move_during_a_barrier)
{
    enum { WORDS = 100000 };
    static int words[WORDS];
    words[WORDS - 1] = 1;
    MPI_Request request;
    HANDLED(MPI_Iallreduce(MPI_IN_PLACE, words, WORDS, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    if (world_rank != 0)
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    HANDLED(MPI_Barrier(MPI_COMM_WORLD));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(words[WORDS - 1] == world_size);
}

CASE(intercommunicators_are_forwarded)
{
    MPI_Comm half, inter, merged;
    int side = world_rank % 2, one = 1, others = 0, remote_size;
    MPI_Comm_split(MPI_COMM_WORLD, side, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, !side, 5, &inter);
    MPI_Comm_remote_size(inter, &remote_size);
    FORWARDED(MPI_Allreduce(&one, &others, 1, MPI_INT, MPI_SUM, inter));
    CHECK(others == remote_size);
    int word = world_rank == 0 ? 42 : 0;
    FORWARDED(MPI_Bcast(&word, 1, MPI_INT, side ? 0 : world_rank == 0 ? MPI_ROOT : MPI_PROC_NULL, inter));
    CHECK(!side || word == 42);
    MPI_Intercomm_merge(inter, !side, &merged);
    use_comm(merged, 3);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
    expect_output("bcast: 1 forwarded .intercommunicator");
}

static void sum_with_other_world(MPI_Comm inter, int high)
{
    MPI_Comm merged;
    int sum = 1, size;
    MPI_Intercomm_merge(inter, high, &merged);
    MPI_Comm_size(merged, &size);
    FORWARDED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, merged));
    CHECK(sum == size && size > world_size);
    use_comm(MPI_COMM_WORLD, 4);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

CASE(spawned_ranks_are_forwarded)
{
    MPI_Comm inter;
    MPI_Comm_get_parent(&inter);
    bool is_child = inter != MPI_COMM_NULL;
    if (!is_child)
        MPI_Comm_spawn(program_path, (char *[]){"spawned_ranks_are_forwarded", NULL}, 1, MPI_INFO_NULL, 0,
                       MPI_COMM_WORLD, &inter, MPI_ERRCODES_IGNORE);
    sum_with_other_world(inter, is_child);
    if (is_child)
        exit(MPI_Finalize());
    expect_output("allreduce: 1 forwarded .communicator with spawned");
}

static int sum_on_deletion(MPI_Comm comm, int key, void *at_finalize, void *unused)
{
    (void)key, (void)unused;
    int sum = 1;
    if (at_finalize) {
        use_comm(MPI_COMM_WORLD, 5);
        use_comm(MPI_COMM_SELF, 5);
        return MPI_SUCCESS;
    }
    atomic_fetch_add(through_component() ? &handled : &forwarded, 1);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == world_size);
    return MPI_SUCCESS;
}

/* Rank 0's attribute is older than ours and the others' are newer, so the host deletes them in different orders. */
CASE(attribute_callbacks_may_call_collectives)
{
    int key;
    MPI_Comm comm;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_on_deletion, &key, NULL);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    if (world_rank == 0)
        MPI_Comm_set_attr(comm, key, NULL);
    use_comm(comm, 6);
    if (world_rank != 0)
        MPI_Comm_set_attr(comm, key, NULL);
    MPI_Comm_free(&comm);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &world_rank);
    MPI_Comm_free_keyval(&key);
    if (!through_component())
        expect_output("allreduce: 1 forwarded .the communicator is being freed");
}

/* Hosts give a freed handle to the next communicator, which here has other ranks or another order. */
CASE(handles_may_be_reused)
{
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm;
        MPI_Comm_split(MPI_COMM_WORLD, round % 3 == 2 ? world_rank : 0, round % 3 ? -world_rank : 0, &comm);
        use_comm(comm, (uint64_t)round);
        (round < 3 ? MPI_Comm_free : MPI_Comm_disconnect)(&comm);
    }
}

/* The host's own collectives inside MPI-IO may come back to us, so their number is not known. */
CASE(collective_io)
{
    enum { WORDS = 50000 };
    static int words[WORDS];
    /* A file without a name, so that an interrupted job leaves nothing. All ranks open rank 0's. */
    int fd = memfd_create("collective-io", MFD_CLOEXEC);
    CHECK(fd >= 0);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    HANDLED(MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD));
    MPI_File file;
    MPI_Datatype column;
    MPI_Type_create_resized(MPI_INT, 0, world_size * (MPI_Aint)sizeof(int), &column);
    MPI_Type_commit(&column);
    CHECK(MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_RDWR, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_view(file, world_rank * (MPI_Offset)sizeof(int), MPI_INT, column, "native", MPI_INFO_NULL);
    for (int i = 0; i < WORDS; i++)
        words[i] = i * world_size + world_rank;
    CHECK(MPI_File_write_all(file, words, WORDS, MPI_INT, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    MPI_File_sync(file);
    HANDLED(MPI_Barrier(MPI_COMM_WORLD));
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    CHECK(MPI_File_read_at_all(file, 0, words, WORDS, MPI_INT, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    for (int i = 0; i < WORDS; i++)
        CHECK(words[i] == i);
    MPI_File_close(&file);
    close(fd);
    MPI_Type_free(&column);
    expect_output("^lmngr: handled [1-9]");
}
