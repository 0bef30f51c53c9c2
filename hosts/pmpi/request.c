#include "hosts/pmpi/request.h"

#include "hosts/mpi/comm/comm.h"
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/fortran.h"
#include <stdlib.h>

struct request {
    MPI_Request handle;
    MPI_Comm comm;
    int error;
    atomic_int awaited; /* of the collective's end, and the request's leaving `latest` */
    atomic_int holders; /* of the host, which lets go early in MPI_Request_free, and us */
    struct request *next;
};

atomic_size_t dropin_open_requests;
atomic_bool dropin_any_request_failed;

/* A collective may end on a thread that cannot call the host. */
static struct request *_Atomic finished;

/* The host's request costs as much as a short collective. So when MPI_Wait follows the start, the host is not told of
 * the end, and its request is kept for the next call. Whoever takes a request out of one of these owns it. */
static struct request *_Atomic latest, *_Atomic spare;
MPI_Request _Atomic dropin_latest_handle;

/* A failed request that this thread's present wait or test has ended. */
static _Thread_local struct {
    int error;
    MPI_Comm comm;
} failure;

/* A collective's status has no source or tag, so they carry its error from describe() to dropin_raise_failures(). */
enum { FAILED_SOURCE = INT_MIN };

static void describe_success(MPI_Status *status)
{
    PMPI_Status_set_elements(status, MPI_BYTE, 0);
    PMPI_Status_set_cancelled(status, 0);
    status->MPI_SOURCE = MPI_ANY_SOURCE;
    status->MPI_TAG = MPI_ANY_TAG;
}

static int describe(void *arg, MPI_Status *status)
{
    const struct request *request = arg;
    describe_success(status);
    if (LMI_UNLIKELY(request->error != MPI_SUCCESS)) {
        status->MPI_SOURCE = FAILED_SOURCE;
        status->MPI_TAG = failure.error = request->error;
        failure.comm = request->comm;
    }
    return MPI_SUCCESS;
}

static void let_go(struct request *request)
{
    if (atomic_fetch_sub_explicit(&request->holders, 1, memory_order_acq_rel) == 1)
        free(request);
}

static int release(void *arg)
{
    let_go(arg);
    return MPI_SUCCESS;
}

/* The standard lets no collective be cancelled. */
static int ignore_cancel(void *arg, int is_complete)
{
    (void)arg, (void)is_complete;
    return MPI_SUCCESS;
}

static void arrive(struct request *request)
{
    if (atomic_fetch_sub_explicit(&request->awaited, 1, memory_order_acq_rel) > 1)
        return;
    request->next = atomic_load_explicit(&finished, memory_order_relaxed);
    /* Publishes the request; pairs with dropin_requests_complete(). */
    while (!atomic_compare_exchange_weak_explicit(&finished, &request->next, request, memory_order_release,
                                                  memory_order_relaxed))
        ;
}

static void note_end(void *arg, int error)
{
    struct request *request = arg;
    request->error = error;
    if (error != MPI_SUCCESS)
        dropin_any_request_failed = true;
    arrive(request);
}

/* Leaves a request from `latest`, if there was one, to be completed in the host. */
static void give_up(struct request *request)
{
    if (request)
        arrive(request);
}

static void complete(struct request *request)
{
    PMPI_Grequest_complete(request->handle);
    let_go(request);
}

int dropin_requests_complete(void)
{
    if (atomic_load_explicit(&latest, memory_order_relaxed))
        give_up(atomic_exchange_explicit(&latest, NULL, memory_order_acquire));
    if (!atomic_load_explicit(&finished, memory_order_relaxed))
        return 0;
    int count = 0;
    for (struct request *request = atomic_exchange_explicit(&finished, NULL, memory_order_acquire), *next; request;
         request = next, count++) {
        next = request->next;
        complete(request);
    }
    atomic_fetch_sub_explicit(&dropin_open_requests, (size_t)count, memory_order_relaxed);
    return count;
}

static int raise_error(MPI_Comm comm, int error)
{
    PMPI_Comm_call_errhandler(comm, error);
    return error;
}

static int make_request(MPI_Comm comm, struct request **made)
{
    struct request *request = malloc(sizeof *request);
    if (!request)
        return raise_error(comm, MPI_ERR_NO_MEM);
    *request = (struct request){.holders = 2};
    int code = PMPI_Grequest_start(describe, release, ignore_cancel, request, &request->handle);
    if (code == MPI_SUCCESS)
        *made = request;
    else
        free(request);
    return code;
}

int dropin_post(struct dropin_call *call, const void *caller, MPI_Request *handle)
{
    if (LMI_UNLIKELY(!handle))
        return DROPIN_FORWARD;
    struct dropin_request *collective;
    int code = dropin_request_create(call, &collective);
    if (code != MPI_SUCCESS)
        return code;
    struct request *request = atomic_exchange_explicit(&spare, NULL, memory_order_acquire);
    if (!request && (code = make_request(call->comm, &request)) != MPI_SUCCESS) {
        dropin_request_free(collective);
        return code;
    }
    request->comm = call->comm;
    atomic_store_explicit(&request->awaited, 2, memory_order_relaxed);
    atomic_fetch_add_explicit(&dropin_open_requests, 1, memory_order_relaxed);
    *handle = request->handle;
    dropin_request_start(collective, note_end, request);
    atomic_store_explicit(&dropin_latest_handle, request->handle, memory_order_relaxed);
    give_up(atomic_exchange_explicit(&latest, request, memory_order_acq_rel));
    dropin_fortran_shield(call, caller, handle);
    return MPI_SUCCESS;
}

static bool ends_soon(const struct request *request)
{
    /* The host's own traffic stands still meanwhile. */
    enum { MOST_POLLS = 64 };
    /* Pairs with note_end(). */
    for (int polls = 0; atomic_load_explicit(&request->awaited, memory_order_acquire) > 1; polls++) {
        if (polls == MOST_POLLS)
            return false;
        dropin_progress();
    }
    return request->error == MPI_SUCCESS;
}

bool dropin_wait_for_latest(MPI_Request *handle, MPI_Status *status)
{
    struct request *request = atomic_exchange_explicit(&latest, NULL, memory_order_acquire), *none = NULL;
    if (!request || request->handle != *handle || !ends_soon(request) ||
        !atomic_compare_exchange_strong_explicit(&spare, &none, request, memory_order_release, memory_order_relaxed)) {
        give_up(request);
        return false;
    }
    atomic_fetch_sub_explicit(&dropin_open_requests, 1, memory_order_relaxed);
    *handle = MPI_REQUEST_NULL;
    if (status != MPI_STATUS_IGNORE)
        describe_success(status);
    return true;
}

void dropin_requests_stop(void)
{
    struct request *request = atomic_exchange(&spare, NULL);
    if (!request)
        return;
    MPI_Request handle = request->handle;
    complete(request);
    PMPI_Request_free(&handle);
}

void dropin_forget_failure(void)
{
    failure.error = MPI_SUCCESS;
}

/* The program may have freed the request's communicator meanwhile. */
static int raise_noted(int error)
{
    return raise_error(dropin_comm_cached(failure.comm) ? failure.comm : MPI_COMM_WORLD, error);
}

int dropin_raise_failure(int code)
{
    return failure.error == MPI_SUCCESS ? code : raise_noted(failure.error);
}

int dropin_raise_failures(int code, int count, MPI_Status *statuses)
{
    if (failure.error == MPI_SUCCESS)
        return code;
    for (int i = 0; statuses != MPI_STATUSES_IGNORE && i < count; i++)
        if (statuses[i].MPI_SOURCE == FAILED_SOURCE)
            statuses[i].MPI_ERROR = statuses[i].MPI_TAG;
        else if (code == MPI_SUCCESS)
            statuses[i].MPI_ERROR = MPI_SUCCESS;
    return raise_noted(MPI_ERR_IN_STATUS);
}

LMI_SHARED int PMPI_Op_free(MPI_Op *op)
{
    if (!op || !dropin_op_defer_free(*op))
        return DROPIN_HOST(Op_free)(op);
    *op = MPI_OP_NULL;
    return MPI_SUCCESS;
}
DROPIN_EXPORT(Op_free);
