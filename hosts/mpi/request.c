/* Non-blocking and persistent calls. */
#include "hosts/mpi/call.h"

atomic_size_t dropin_in_flight;

int dropin_request_create(struct dropin_call *call, struct dropin_request **request)
{
    (void)request;
    call->reason = call->form == DROPIN_FORM_POSTED ? DROPIN_NON_BLOCKING : DROPIN_PERSISTENT;
    return DROPIN_FORWARD;
}

void dropin_request_start(struct dropin_request *request, dropin_done_fn *done, void *arg)
{
    (void)request;
    done(arg, MPI_ERR_INTERN);
}

void dropin_request_free(struct dropin_request *request)
{
    (void)request;
}

int dropin_progress(void)
{
    return 0;
}

bool dropin_op_defer_free(MPI_Op op)
{
    (void)op;
    return false;
}

int dropin_progress_without_host(void)
{
    return 0;
}
