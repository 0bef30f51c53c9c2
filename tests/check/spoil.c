/* Preloaded in front of the drop-in, it makes MPI_Scan wrong, slow, erratic or endless, or MPI_Iscan wrong, as SPOIL
 * says. */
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
    static unsigned calls;
    if (strcmp(how, "erratic") == 0 && count == 16)
        usleep(++calls % 4 == 0 ? 200000 : 5000);
    while (strcmp(how, "endless") == 0)
        pause();
    return result;
}

int MPI_Iscan(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm,
              MPI_Request *request)
{
    const char *how = getenv("SPOIL");
    return ((__typeof__(MPI_Iscan) *)dlsym(RTLD_NEXT, "MPI_Iscan"))(
        sendbuf, recvbuf, count, datatype, how && strcmp(how, "wrong") == 0 ? MPI_MAX : op, comm, request);
}
