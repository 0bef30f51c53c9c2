/* A profiler of the usual kind. */
#include <mpi.h>
#include <stdio.h>

static int broadcasts;

int MPI_Bcast(void *buffer, int count, MPI_Datatype datatype, int root, MPI_Comm comm)
{
    broadcasts++;
    return PMPI_Bcast(buffer, count, datatype, root, comm);
}

int MPI_Finalize(void)
{
    printf("the profiler saw %d broadcasts\n", broadcasts);
    fflush(stdout);
    return PMPI_Finalize();
}
