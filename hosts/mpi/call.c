#include "hosts/mpi/call.h"

#include "hosts/mpi/short.h"
#include "lmngr/core/options.h"
#include <stdlib.h>

_Thread_local bool dropin_calling_host;
static size_t checking;

void dropin_calls_start(void)
{
    lmi_option(LMI_OPT_CHECK, &checking);
}

size_t dropin_window(int blocks)
{
    enum { LEAST = 4096 };
    /* LMNGR_CHECK must see the program's own sizes, and the same number of calls on ranks that disagree. */
    if (checking)
        return SIZE_MAX;
    if (dropin_fits_window(DROPIN_WINDOW, blocks))
        return DROPIN_WINDOW;
    return lmi_max(DROPIN_ALL_WINDOWS / (size_t)blocks, LEAST);
}

char *dropin_scratch_take(struct dropin_scratch *scratch, size_t bytes)
{
    if (bytes <= sizeof scratch->local)
        return scratch->local;
    if (!(scratch->heap = malloc(bytes + LMI_CACHE_LINE)))
        return LMI_FAIL(NULL, "there is no memory for %zu bytes of packed data", bytes);
    return (char *)lmi_align_up((uintptr_t)scratch->heap, LMI_CACHE_LINE);
}

static int check_counts(struct dropin_view *view, const char *role)
{
    const struct dropin_buffer *buffer = view->buffer;
    if ((view->shape >= DROPIN_COUNTED && !buffer->counts) || (view->shape == DROPIN_PLACED && !buffer->displs))
        return LMI_FAIL(MPI_ERR_ARG, "the %s buffer's array of counts or displacements is NULL", role);
    for (int block = 0; block < (view->shape >= DROPIN_COUNTED ? view->blocks : 1); block++) {
        MPI_Count count = dropin_view_count(view, block);
        if (count < 0)
            return LMI_FAIL(MPI_ERR_COUNT, "the %s buffer has a count of %lld", role, (long long)count);
        view->longest = lmi_max(view->longest, (size_t)count);
    }
    return MPI_SUCCESS;
}

/* NULL is also MPI_BOTTOM, from which only displacements or a derived type can lead to data. */
static bool is_null(const struct dropin_view *view)
{
    if (view->buffer->address || view->element_size == 0 || view->layout->parts[0].offset != 0 ||
        view->layout->parts[0].child)
        return false;
    return view->shape != DROPIN_PLACED || !view->large;
}

int dropin_view_open(struct dropin_view *view, const struct dropin_call *call, const struct dropin_comm *comm)
{
    if (view->shape == DROPIN_UNUSED)
        return MPI_SUCCESS;
    const char *role = view->buffer == &call->send ? "send" : "receive";
    view->blocks = view->shape == DROPIN_ONE ? 1 : comm->size;
    view->large = call->large;
    int error = check_counts(view, role);
    if (error != MPI_SUCCESS || view->longest == 0)
        return error;
    if (view->buffer->address == MPI_IN_PLACE)
        return LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer cannot be MPI_IN_PLACE here", role);
    if ((error = dropin_type_get(view->buffer->type, &view->layout)) != MPI_SUCCESS)
        return error;
    view->element_size = view->layout->size;
    ptrdiff_t bytes;
    if (__builtin_mul_overflow(view->longest, view->element_size, &bytes))
        return LMI_FAIL(MPI_ERR_COUNT, "%zu elements of %zu bytes are more than memory can hold", view->longest,
                        view->element_size);
    return is_null(view) ? LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer is NULL", role) : MPI_SUCCESS;
}

void dropin_view_close(const struct dropin_view *view)
{
    if (view->layout)
        dropin_type_put(view->buffer->type, view->layout);
}

/* Open MPI calls the handler for a component. */
static int raise_error(__attribute__((unused)) MPI_Comm handle, int error)
{
#ifndef DROPIN_COMPONENT
    PMPI_Comm_call_errhandler(handle, error);
#endif
    return error;
}

int dropin_call_failed(MPI_Comm handle, lmngr_status status)
{
    int error = status == LMNGR_ERR_NOMEM                                 ? MPI_ERR_NO_MEM
                : status == LMNGR_ERR_ARG || status == LMNGR_ERR_MISMATCH ? MPI_ERR_ARG
                                                                          : MPI_ERR_OTHER;
    lmi_warn("%s", lmngr_last_error());
    return raise_error(handle, error);
}

/* A program that handles errors itself expects silence, and the class tells it enough. */
static __attribute__((cold)) int refuse(const struct dropin_call *call, MPI_Comm handle, int error)
{
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(handle, &handler);
    bool ends_job = handler == MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
    ends_job |= handler == MPI_ERRORS_ABORT;
#endif
    if (ends_job)
        lmi_warn("%s: %s", dropin_function_names[call->collective], lmngr_last_error());
    PMPI_Errhandler_free(&handler);
    return raise_error(handle, error);
}

static bool is_reduction(int collective)
{
    return collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE || collective >= LMCOLL_REDUCE_SCATTER;
}

static int dispatch(const struct dropin_call *call, struct dropin_comm *comm)
{
    if (call->root < 0 || call->root >= comm->size)
        return LMI_FAIL(MPI_ERR_ROOT, "the root is %d, but the ranks are 0 to %d", call->root, comm->size - 1);
    if (call->collective == LMCOLL_BARRIER)
        return dropin_comm_join(comm) ? (int)lmcoll_barrier(comm->team) : DROPIN_FORWARD;
    return is_reduction(call->collective) ? dropin_reduce(call, comm) : dropin_move(call, comm);
}

static __attribute__((noinline)) int run_short(const struct dropin_call *call)
{
    return dropin_short_run(call);
}

static __attribute__((noinline)) int run_in_general(struct dropin_call *call)
{
    struct dropin_comm *comm;
    int result = dropin_comm_find(call, &comm);
    if (result != MPI_SUCCESS)
        return result == DROPIN_FORWARD ? result : refuse(call, call->comm, result);
    if (!comm->team && !comm->world_ranks)
        return dropin_forward(call, comm->reason);
    if (call->collective > LMCOLL_EXSCAN)
        return dropin_forward(call, call->collective == DROPIN_ALLTOALLW ? DROPIN_TYPE_PER_RANK : DROPIN_NEIGHBOURHOOD);
    if (is_reduction(call->collective) && dropin_reduction_is_undefined(call))
        return dropin_forward(call, DROPIN_UNDEFINED_REDUCTION);
    if ((result = dispatch(call, comm)) == DROPIN_FORWARD)
        return dropin_forward(call, comm->reason);
    if (LMI_LIKELY(result == MPI_SUCCESS))
        return MPI_SUCCESS;
    return result < 0 ? dropin_call_failed(call->comm, (lmngr_status)result) : refuse(call, call->comm, result);
}

int dropin_call_run(struct dropin_call *call)
{
    /* With the report on, a front end leaves the short path to us. */
    int result = dropin_report_is_on && !dropin_calling_host ? run_short(call) : DROPIN_NOT_SHORT;
    return result == DROPIN_NOT_SHORT ? run_in_general(call) : result;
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
