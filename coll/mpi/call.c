#include "coll/mpi/call.h"

#include "lmngr/core/options.h"
#include <stdlib.h>

static size_t checking;

void coll_calls_start(void)
{
    lmi_option(LMI_OPT_CHECK, &checking);
}

size_t coll_window(int blocks)
{
    enum { LEAST = 4096 };
    /* LMNGR_CHECK must see the program's own sizes, and the same number of calls on ranks that disagree. */
    if (checking)
        return SIZE_MAX;
    if (coll_fits_window(COLL_WINDOW, blocks))
        return COLL_WINDOW;
    return lmi_max(COLL_ALL_WINDOWS / (size_t)blocks, LEAST);
}

char *coll_scratch_take(struct coll_scratch *scratch, size_t bytes)
{
    if (bytes <= sizeof scratch->local)
        return scratch->local;
    if (!(scratch->heap = malloc(bytes + LMI_CACHE_LINE)))
        return LMI_FAIL(NULL, "there is no memory for %zu bytes of packed data", bytes);
    return (char *)lmi_align_up((uintptr_t)scratch->heap, LMI_CACHE_LINE);
}

static int check_counts(struct coll_view *view, const char *role)
{
    const struct coll_buffer *buffer = view->buffer;
    if ((view->shape >= COLL_COUNTED && !buffer->counts) || (view->shape == COLL_PLACED && !buffer->displs))
        return LMI_FAIL(MPI_ERR_ARG, "the %s buffer's array of counts or displacements is NULL", role);
    for (int block = 0; block < (view->shape >= COLL_COUNTED ? view->blocks : 1); block++) {
        MPI_Count count = coll_view_count(view, block);
        if (count < 0)
            return LMI_FAIL(MPI_ERR_COUNT, "the %s buffer has a count of %lld", role, (long long)count);
        view->longest = lmi_max(view->longest, (size_t)count);
    }
    return MPI_SUCCESS;
}

/* NULL is also MPI_BOTTOM, from which only displacements or a derived type can lead to data. */
static bool is_null(const struct coll_view *view)
{
    if (view->buffer->address || view->element_size == 0 || view->layout->parts[0].offset != 0 ||
        view->layout->parts[0].child)
        return false;
    return view->shape != COLL_PLACED || !view->large;
}

int coll_view_open(struct coll_view *view, const struct coll_call *call, const struct coll_comm *comm)
{
    if (view->shape == COLL_UNUSED)
        return MPI_SUCCESS;
    const char *role = view->buffer == &call->send ? "send" : "receive";
    view->blocks = view->shape == COLL_ONE ? 1 : comm->size;
    view->large = call->large;
    int error = check_counts(view, role);
    if (error != MPI_SUCCESS || view->longest == 0)
        return error;
    if (view->buffer->address == MPI_IN_PLACE)
        return LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer cannot be MPI_IN_PLACE here", role);
    if ((error = coll_type_get(view->buffer->type, &view->layout)) != MPI_SUCCESS)
        return error;
    view->element_size = view->layout->size;
    ptrdiff_t bytes;
    if (__builtin_mul_overflow(view->longest, view->element_size, &bytes))
        return LMI_FAIL(MPI_ERR_COUNT, "%zu elements of %zu bytes are more than memory can hold", view->longest,
                        view->element_size);
    return is_null(view) ? LMI_FAIL(MPI_ERR_BUFFER, "the %s buffer is NULL", role) : MPI_SUCCESS;
}

void coll_view_close(const struct coll_view *view)
{
    if (view->layout)
        coll_type_put(view->buffer->type, view->layout);
}

int coll_call_failed(MPI_Comm handle, lmngr_status status)
{
    int error = status == LMNGR_ERR_NOMEM                                 ? MPI_ERR_NO_MEM
                : status == LMNGR_ERR_ARG || status == LMNGR_ERR_MISMATCH ? MPI_ERR_ARG
                                                                          : MPI_ERR_OTHER;
    lmi_warn("%s", lmngr_last_error());
    PMPI_Comm_call_errhandler(handle, error);
    return error;
}

/* A program that handles errors itself expects silence, and the class tells it enough. */
static __attribute__((cold)) int refuse(const struct coll_call *call, MPI_Comm handle, int error)
{
    MPI_Errhandler handler;
    PMPI_Comm_get_errhandler(handle, &handler);
    if (handler == MPI_ERRORS_ARE_FATAL)
        lmi_warn("%s: %s", coll_collective_names[call->collective], lmngr_last_error());
    PMPI_Errhandler_free(&handler);
    PMPI_Comm_call_errhandler(handle, error);
    return error;
}

static bool is_reduction(lmcoll_collective collective)
{
    return collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE || collective >= LMCOLL_REDUCE_SCATTER;
}

static int dispatch(const struct coll_call *call, const struct coll_comm *comm)
{
    if (call->root < 0 || call->root >= comm->size)
        return LMI_FAIL(MPI_ERR_ROOT, "the root is %d, but the ranks are 0 to %d", call->root, comm->size - 1);
    if (call->collective == LMCOLL_BARRIER)
        return lmcoll_barrier(comm->team);
    return is_reduction(call->collective) ? coll_reduce(call, comm) : coll_move(call, comm);
}

int coll_call_run(const struct coll_call *call, MPI_Comm handle)
{
    struct coll_comm *comm;
    int result = coll_comm_find(handle, &comm);
    if (result != MPI_SUCCESS)
        return result;
    if (!comm->team || (is_reduction(call->collective) && coll_reduction_is_undefined(call))) {
        coll_report_forwarded(coll_collective_names[call->collective],
                              comm->team ? COLL_UNDEFINED_REDUCTION : comm->reason);
        return COLL_FORWARD;
    }
    comm->handled[call->collective]++;
    result = dispatch(call, comm);
    if (LMI_LIKELY(result == MPI_SUCCESS))
        return MPI_SUCCESS;
    return result < 0 ? coll_call_failed(handle, (lmngr_status)result) : refuse(call, handle, result);
}
