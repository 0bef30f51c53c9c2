/* From failures to MPI's error classes. */
#include "hosts/mpi/base/call.h"

static int class_of(int failure)
{
    switch (failure) {
    case LMNGR_ERR_NOMEM:
        return MPI_ERR_NO_MEM;
    case LMNGR_ERR_ARG:
    case LMNGR_ERR_MISMATCH:
        return MPI_ERR_ARG;
    case LMNGR_ERR_TRUNCATED:
        return MPI_ERR_TRUNCATE;
    default:
        return failure < 0 ? MPI_ERR_OTHER : failure;
    }
}

static bool errors_end_the_job(MPI_Comm handle)
{
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(handle, &handler);
    bool ends_job = handler == MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
    ends_job |= handler == MPI_ERRORS_ABORT;
#endif
    PMPI_Errhandler_free(&handler);
    return ends_job;
}

/* A program that handles its own mistakes expects silence, and the class tells it enough. */
int dropin_call_failed(int function, MPI_Comm handle, int failure)
{
    if (failure < 0 && failure != LMNGR_ERR_TRUNCATED)
        lmi_warn("%s", lmngr_last_error());
    else if (errors_end_the_job(handle))
        lmi_warn(failure < 0 ? "%.0s%s" : "%s: %s", dropin_function_names[function], lmngr_last_error());
#ifndef DROPIN_COMPONENT
    PMPI_Comm_call_errhandler(handle, class_of(failure));
#endif
    return class_of(failure);
}

int dropin_request_failed(lmngr_status status)
{
    lmi_warn("%s", lmngr_last_error());
    return class_of(status);
}
