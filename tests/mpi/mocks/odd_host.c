/* Preloaded, this makes the host or the machine look like one that is not at hand, as TEST_MOCK says. */
#include <dlfcn.h>
#include <glob.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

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
int PMPI_Type_size(MPI_Datatype type, int *size)
{
    if (is_mocked("no-fortran") && (type == MPI_INTEGER || type == MPI_DOUBLE_PRECISION)) {
        PMPI_Comm_call_errhandler(type == MPI_INTEGER ? MPI_COMM_SELF : MPI_COMM_WORLD, MPI_ERR_TYPE);
        return MPI_ERR_TYPE;
    }
    return ((__typeof__(&PMPI_Type_size))dlsym(RTLD_NEXT, "PMPI_Type_size"))(type, size);
}

/* The device of a GPU whose runtime is not loaded, such as "nvidia" or "kfd". */
int glob(const char *pattern, int flags, int (*errfunc)(const char *, int), glob_t *pglob)
{
    const char *device = getenv("TEST_GPU_DEVICE");
    bool is_there = device && strstr(pattern, device);
    return ((__typeof__(&glob))dlsym(RTLD_NEXT, "glob"))(is_there ? "/dev/null" : pattern, flags, errfunc, pglob);
}

int MPIX_Query_cuda_support(void)
{
    return is_mocked("cuda");
}
