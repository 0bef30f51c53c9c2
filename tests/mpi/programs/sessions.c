/* Uses a session's communicator. With an argument it also calls MPI_Init, and uses the world in between. With
 * two, a request and the session outlast MPI_Finalize. */
#include <mpi.h>
#include <stdlib.h>

static void count_ranks(MPI_Comm comm)
{
    int sum = 1, size;
    MPI_Comm_size(comm, &size);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    if (sum != size)
        exit(EXIT_FAILURE);
}

int main(int argc, char **argv)
{
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm, copy;
    if (argc > 1)
        MPI_Init(&argc, &argv);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "lmngr.test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    count_ranks(comm);
    if (argc > 1)
        count_ranks(MPI_COMM_WORLD);
    MPI_Comm_dup(comm, &copy);
    count_ranks(copy);
    if (argc > 2) {
        static int sums[1 << 20] = {1};
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, sums, 1 << 20, MPI_INT, MPI_SUM, copy, &request);
        MPI_Finalize();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (sums[0] != 2)
            return EXIT_FAILURE;
        count_ranks(copy);
    }
    MPI_Comm_free(&copy);
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
    return argc == 2 ? MPI_Finalize() : EXIT_SUCCESS;
#else
    (void)argc, (void)argv, (void)count_ranks;
    return EXIT_FAILURE;
#endif
}
