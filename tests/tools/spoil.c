/* Preloaded in front of the drop-in, it spoils the last element of each allreduce of over 4 floats on rank 1. */
#include <mpi.h>

int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    int rank, status = PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
    MPI_Comm_rank(comm, &rank);
    if (rank == 1 && datatype == MPI_FLOAT && count > 4)
        ((float *)recvbuf)[count - 1] += 1;
    return status;
}
