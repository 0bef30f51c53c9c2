#include <ompi_config.h>

#include "hosts/openmpi/request.h"
#include <ompi/mca/coll/base/coll_base_util.h>

typedef struct component_request {
    ompi_coll_base_nbc_request_t super; /* MPI_Iallreduce and the like take any collective's request to be one */
    struct dropin_request *work;
    MPI_Op op;
    int error;
    struct component_request *next_finished;
} component_request;

static OBJ_CLASS_INSTANCE(component_request, ompi_coll_base_nbc_request_t, NULL, NULL);

/* Work may end on the progress thread, which Open MPI knows nothing of. Its request waits here for one that it does. */
static component_request *_Atomic finished;

static void finish(void *arg, int error)
{
    component_request *request = arg;
    request->error = error;
    request->next_finished = atomic_load_explicit(&finished, memory_order_relaxed);
    /* Publishes the results; pairs with complete_finished(). */
    while (!atomic_compare_exchange_weak_explicit(&finished, &request->next_finished, request, memory_order_release,
                                                  memory_order_relaxed))
        ;
}

static int complete_finished(void)
{
    if (!atomic_load_explicit(&finished, memory_order_relaxed))
        return 0;
    int count = 0;
    /* Pairs with finish(). */
    for (component_request *next = atomic_exchange_explicit(&finished, NULL, memory_order_acquire); next; count++) {
        component_request *request = next;
        next = request->next_finished;
        request->super.super.req_status.MPI_ERROR = request->error;
        ompi_request_complete(&request->super.super, true);
    }
    return count;
}

int component_progress(void)
{
    int moved = atomic_load_explicit(&dropin_in_flight, memory_order_relaxed) > 0 ? dropin_progress() : 0;
    return moved + complete_finished();
}

/* Open MPI's progress loop always calls us. */
void dropin_front_wake(void)
{
}

static int start(size_t count, ompi_request_t **requests)
{
    for (size_t i = 0; i < count; i++) {
        requests[i]->req_complete = REQUEST_PENDING;
        requests[i]->req_state = OMPI_REQUEST_ACTIVE;
        requests[i]->req_status.MPI_ERROR = MPI_SUCCESS;
        dropin_request_start(((component_request *)requests[i])->work, finish, requests[i]);
    }
    complete_finished();
    return OMPI_SUCCESS;
}

/* The standard lets a collective be neither cancelled nor freed while it is in flight. */
static int refuse_to_cancel(ompi_request_t *request, int complete)
{
    (void)request, (void)complete;
    return MPI_ERR_REQUEST;
}

static int destroy(ompi_request_t **handle)
{
    component_request *request = (component_request *)*handle;
    if (!REQUEST_COMPLETE(*handle))
        return MPI_ERR_REQUEST;
    if ((*handle)->req_persistent)
        dropin_request_free(request->work);
    if (request->op)
        OBJ_RELEASE(request->op);
    OBJ_RELEASE((*handle)->req_mpi_object.comm);
    OMPI_REQUEST_FINI(*handle);
    OBJ_RELEASE(request);
    *handle = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

int component_request_create(struct dropin_call *call, MPI_Request *handle)
{
    struct dropin_request *work;
    int result = dropin_request_create(call, &work);
    if (result != MPI_SUCCESS)
        return result;
    component_request *request = OBJ_NEW(component_request);
    if (!request) {
        dropin_request_free(work);
        return MPI_ERR_NO_MEM;
    }
    request->work = work;
    request->op = call->op && !ompi_op_is_intrinsic(call->op) ? call->op : NULL;
    if (request->op)
        OBJ_RETAIN(request->op);
    OBJ_RETAIN(call->comm);

    ompi_request_t *base = *handle = &request->super.super;
    OMPI_REQUEST_INIT(base, call->form == DROPIN_FORM_PERSISTENT);
    base->req_type = OMPI_REQUEST_COLL;
    base->req_status = ompi_status_empty;
    base->req_mpi_object.comm = call->comm;
    base->req_start = start;
    base->req_cancel = refuse_to_cancel;
    base->req_free = destroy;
    return base->req_persistent ? MPI_SUCCESS : start(1, handle);
}
