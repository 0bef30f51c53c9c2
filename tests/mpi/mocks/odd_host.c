/* Preloaded, this makes the host or the machine look like one that is not at hand, as TEST_MOCK says. */
#include <dlfcn.h>
#include <glob.h>
#include <mpi.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static bool is_mocked(const char *what)
{
    const char *mock = getenv("TEST_MOCK");
    return mock && strcmp(mock, what) == 0;
}

/* Open MPI 5's own variable. */
bool ompi_ftmpi_enabled;

static __attribute__((constructor)) void mock_fault_tolerance(void)
{
    ompi_ftmpi_enabled = is_mocked("fault-tolerance");
}

/* Without Fortran, MPICH 5 still has handles for its types. */
static bool lacks(MPI_Datatype type, MPI_Comm comm)
{
    bool is_lacking = is_mocked("no-fortran") && (type == MPI_INTEGER || type == MPI_DOUBLE_PRECISION);
    if (is_lacking)
        PMPI_Comm_call_errhandler(comm, MPI_ERR_TYPE);
    return is_lacking;
}

int PMPI_Type_size(MPI_Datatype type, int *size)
{
    return lacks(type, MPI_COMM_SELF) ? MPI_ERR_TYPE : NEXT(PMPI_Type_size)(type, size);
}

int PMPI_Pack_size(int incount, MPI_Datatype datatype, MPI_Comm comm, int *size)
{
    return lacks(datatype, comm) ? MPI_ERR_TYPE : NEXT(PMPI_Pack_size)(incount, datatype, comm, size);
}

/* As MPICH does when it is built with Intel's or NVIDIA's Fortran. */
int PMPI_Reduce_local(const void *inbuf, void *inoutbuf, int count, MPI_Datatype datatype, MPI_Op op)
{
    int code = NEXT(PMPI_Reduce_local)(inbuf, inoutbuf, count, datatype, op);
    for (int i = 0; is_mocked("true-is-minus-one") && datatype == MPI_LOGICAL && i < count; i++)
        ((int *)inoutbuf)[i] = ((int *)inoutbuf)[i] ? -1 : 0;
    return code;
}

/* Minutes of naps pass at once. */
int sem_timedwait(sem_t *sem, const struct timespec *abstime)
{
    return NEXT(sem_timedwait)(sem, is_mocked("short-naps") ? &(struct timespec){0} : abstime);
}

/* The device of a GPU whose runtime is not loaded, such as "nvidia" or "kfd". */
int glob(const char *pattern, int flags, int (*errfunc)(const char *, int), glob_t *pglob)
{
    const char *device = getenv("TEST_GPU_DEVICE");
    bool is_there = device && strstr(pattern, device);
    return NEXT(glob)(is_there ? "/dev/null" : pattern, flags, errfunc, pglob);
}

int MPIX_Query_cuda_support(void)
{
    return is_mocked("cuda");
}
