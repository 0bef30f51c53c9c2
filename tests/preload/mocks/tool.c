/* A profiler that takes the PMPI_ names too, so as to see Fortran, and finds its successors with RTLD_NEXT. With
 * TOOL_IS_GREEDY it takes a collective as well. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))
#define ALSO_AS(name) __attribute__((alias("P" #name))) __typeof__(P##name)(name)

static int starts, sums;

int PMPI_Init(int *argc, char ***argv)
{
    starts++;
    return NEXT(PMPI_Init)(argc, argv);
}
ALSO_AS(MPI_Init);

#if TOOL_IS_GREEDY
int PMPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm)
{
    sums += op == MPI_SUM;
    return NEXT(PMPI_Allreduce)(sendbuf, recvbuf, count, datatype, op, comm);
}
ALSO_AS(MPI_Allreduce);
#endif

int PMPI_Finalize(void)
{
    printf("the tool saw %d starts and %d sums\n", starts, sums);
    fflush(stdout);
    return NEXT(PMPI_Finalize)();
}
ALSO_AS(MPI_Finalize);
