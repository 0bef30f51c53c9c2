/* A module that is linked with a real MPI. */
#include <mpi.h>

int start(void)
{
    return MPI_Init(0, 0);
}

int sum(void)
{
    int value;
    MPI_Comm_rank(MPI_COMM_WORLD, &value);
    value++;
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

int stop(void)
{
    return MPI_Finalize();
}
