/* Programs that are wrong. */
#include "tests/mpi/trial.h"

#include <unistd.h>

static int seen_class, seen_calls;
static MPI_Comm seen_comm;

static void record_error(MPI_Comm *comm, int *code, ...)
{
    MPI_Error_class(*code, &seen_class);
    seen_comm = *comm;
    seen_calls++;
}

static MPI_Comm recording_comm(void)
{
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_create_errhandler(record_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    return comm;
}

static bool raised(int code, int class, MPI_Comm comm)
{
    int returned, calls = seen_calls;
    seen_calls = 0;
    MPI_Error_class(code, &returned);
    return returned == class && seen_class == class && seen_comm == comm && calls == 1;
}

#define REFUSED(class, call) (atomic_fetch_add(&handled, 1), CHECK(raised(call, class, comm)))

static void keep_right(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)in, (void)inout, (void)count, (void)type;
}

CASE(bad_arguments_reach_the_error_handler)
{
    MPI_Comm comm = recording_comm();
    int in[2 * MOST_RANKS] = {0}, out[2 * MOST_RANKS], counts[MOST_RANKS] = {1, -1}, displs[MOST_RANKS] = {0};
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    MPI_Op op;
    MPI_Op_create(keep_right, 0, &op);
    /* Not even the first call on a communicator waits for the others before it refuses. */
    if (world_rank == 0)
        REFUSED(MPI_ERR_COUNT, MPI_Scan(in, out, -1, MPI_INT, MPI_SUM, comm));
#ifdef MPICH
    REFUSED(MPI_ERR_TYPE, MPI_Allreduce(in, out, 1, (MPI_Datatype)12345, MPI_SUM, comm));
#endif
    REFUSED(MPI_ERR_COUNT, MPI_Bcast(in, -1, MPI_INT, 0, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Allreduce(in, out, -1, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Alltoall(in, 1, MPI_INT, out, -1, MPI_INT, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Allgatherv(in, 1, MPI_INT, out, counts, displs, MPI_INT, comm));
    REFUSED(MPI_ERR_COUNT, MPI_Reduce_scatter(in, out, counts, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_ROOT, MPI_Bcast(in, 1, MPI_INT, world_size, comm));
    REFUSED(MPI_ERR_ROOT, MPI_Reduce(in, out, 1, MPI_INT, MPI_SUM, -5, comm));
    REFUSED(MPI_ERR_ROOT, MPI_Gather(in, 1, MPI_INT, out, 1, MPI_INT, MPI_ROOT, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Bcast(in, 1, uncommitted, 0, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Scan(in, out, 1, MPI_DATATYPE_NULL, MPI_SUM, comm));
    REFUSED(MPI_ERR_TYPE, MPI_Allreduce(in, out, 1, uncommitted, op, comm));
    REFUSED(MPI_ERR_OP, MPI_Allreduce(in, out, 1, MPI_INT, MPI_OP_NULL, comm));
    REFUSED(MPI_ERR_OP, MPI_Exscan(in, out, 1, MPI_INT, MPI_REPLACE, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Bcast(NULL, 1, MPI_INT, 0, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Bcast(MPI_IN_PLACE, 1, MPI_INT, 0, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Allreduce(in, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Allreduce(MPI_IN_PLACE, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Allreduce(in, in, 2, MPI_INT, MPI_SUM, comm));
    REFUSED(MPI_ERR_BUFFER, MPI_Allgather(in, 1, MPI_INT, NULL, 1, MPI_INT, comm));
    REFUSED(MPI_ERR_ARG, MPI_Alltoallv(in, NULL, displs, MPI_INT, out, displs, displs, MPI_INT, comm));
    REFUSED(MPI_ERR_TOPOLOGY, MPI_Neighbor_alltoall(in, 1, MPI_INT, out, 1, MPI_INT, comm));
    MPI_Request request;
    REFUSED(MPI_ERR_COUNT, MPI_Ibcast(in, -1, MPI_INT, 0, comm, &request));
    REFUSED(MPI_ERR_TRUNCATE, MPI_Allgather(in, 2, MPI_INT, out, 1, MPI_INT, comm));
    forwarded++;
    CHECK(raised(MPI_Allreduce(in, out, 1, MPI_FLOAT, MPI_MAXLOC, comm), MPI_ERR_OP, comm));
    expect_output("allreduce: 1 forwarded .the standard does not define");
    use_comm(comm, 1);
    MPI_Type_commit(&uncommitted);
    HANDLED(MPI_Bcast(in, 1, uncommitted, 0, comm));
    MPI_Op_free(&op);
    MPI_Type_free(&uncommitted);
    MPI_Comm_free(&comm);
}

CASE(a_null_communicator_is_the_hosts_to_refuse)
{
    int class;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    forwarded++;
    MPI_Error_class(MPI_Barrier(MPI_COMM_NULL), &class);
    CHECK(class == MPI_ERR_COMM);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(a_fatal_error_says_what_is_wrong)
{
    int word = 0;
    MPI_Bcast(&word, 1, MPI_INT, 99, MPI_COMM_WORLD);
}

/* Under LMNGR_CHECK=1. */
CASE(disagreement_is_named)
{
    enum { WINDOW = 4 << 20 };
    MPI_Comm comm = recording_comm();
    bool odd = world_rank == world_size - 1;
    int in = 0, out;
    char *bytes = allocate(3 * WINDOW);
    REFUSED(MPI_ERR_ARG, MPI_Allreduce(&in, &out, 1, MPI_INT, odd ? MPI_MAX : MPI_SUM, comm));
    REFUSED(MPI_ERR_ARG, MPI_Bcast(&in, 1, MPI_INT, odd, comm));
    REFUSED(MPI_ERR_ARG, MPI_Bcast(bytes, odd ? 3 * WINDOW : 2 * WINDOW, MPI_BYTE, 0, comm));
    REFUSED(MPI_ERR_ARG, odd ? MPI_Barrier(comm) : MPI_Bcast(&in, 1, MPI_INT, 0, comm));
    expect_output("^lmngr: allreduce: rank [0-9]+ passed MAX, rank 0 passed SUM");
    use_comm(comm, 1);
    free(bytes);
    MPI_Comm_free(&comm);
}

/* Over p2p, with LMNGR_TIMEOUT. The root pauses in the middle of a broadcast until the other rank has given up. */
CASE(a_buffer_stays_as_it_is_after_a_timeout)
{
    enum { LEN = 32 << 20 };
    MPI_Comm comm = recording_comm();
    MPI_Request request;
    MPI_Win window;
    atomic_int *has_given_up;
    int done = 0, unit;
    char *data = memset(allocate(LEN), world_rank == 0, LEN);
    MPI_Win_allocate_shared(sizeof *has_given_up, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &has_given_up, &window);
    MPI_Win_shared_query(window, 0, &(MPI_Aint){0}, &unit, &has_given_up);
    *has_given_up = 0;
    MPI_Win_fence(0, window);
    MPI_Ibcast(data, LEN, MPI_BYTE, 0, comm, &request);
    if (world_rank == 0) {
        for (int i = 0; i < 3 && !done; i++, usleep(50000))
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        while (!*has_given_up)
            usleep(1000);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Send(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else {
        CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        memset(data, 7, LEN);
        *has_given_up = 1;
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(data[0] == 7 && memcmp(data, data + 1, LEN - 1) == 0);
    }
    expect_output("^lmngr: ibcast: 1 handled");
    free(data);
    MPI_Win_free(&window);
    MPI_Comm_free(&comm);
}
