/* Preloaded in front of the drop-in, it makes MPI_Scan wrong, slow or endless, as SPOIL says. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int MPI_Scan(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    const char *how = getenv("SPOIL");
    int rank,
        result = ((__typeof__(MPI_Scan) *)dlsym(RTLD_NEXT, "MPI_Scan"))(sendbuf, recvbuf, count, datatype, op, comm);
    MPI_Comm_rank(comm, &rank);
    if (!how || rank != 1)
        return result;
    if (strcmp(how, "wrong") == 0 && count == 16)
        ((uint32_t *)recvbuf)[15]++;
    if (strcmp(how, "slow") == 0 && count == 16)
        usleep(200000);
    while (strcmp(how, "endless") == 0)
        pause();
    return result;
}
