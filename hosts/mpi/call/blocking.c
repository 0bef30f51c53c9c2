/* The blocking calls that the inlined short paths leave. */
#include "hosts/mpi/call/short.h"
#include "hosts/mpi/forward/policy.h"

/* The two paths are functions of their own, so that their frames do not add up. */
static __attribute__((noinline)) int run_short(const struct dropin_call *call, const struct dropin_comm *comm)
{
    return dropin_short_run_on(call, comm);
}

static __attribute__((noinline)) int run_in_general(const struct dropin_call *call, struct dropin_comm *comm)
{
    struct dropin_work work;
    int result = dropin_work_open(&work, call, comm);
    if (result == MPI_SUCCESS && !work.is_void)
        result = dropin_work_run(&work, comm->native);
    dropin_work_close(&work);
    return result;
}

int dropin_call_run(struct dropin_call *call)
{
    /* The front end has not tried the short path if the report is on, or if there was something to decide. */
    struct dropin_comm *comm = dropin_comm_cached(call->comm);
    bool untried = dropin_report_is_on || !comm || !(comm->direct & 1U << call->collective);
    int result = dropin_policy_screen(call, &comm);
    if (result == MPI_SUCCESS) {
        if (untried && (result = run_short(call, comm)) != DROPIN_NOT_SHORT)
            return result;
        dropin_free_deferred();
        result = run_in_general(call, comm);
    }
    if (LMI_LIKELY(result == MPI_SUCCESS) || result == DROPIN_FORWARD)
        return result;
    return dropin_call_failed(call->collective, call->comm, result);
}

void dropin_call_count(const struct dropin_call *call, uint64_t began)
{
    if (call->reason == DROPIN_OWN_CALL)
        return;
    if (call->reason != DROPIN_HANDLED)
        dropin_report_count_forwarded();
    if (began)
        dropin_report_end(began, call->collective + call->form, call->bytes, call->reason);
}
