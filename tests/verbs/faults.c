/* Stands between the module and the libraries beneath it, to make devices fail or have other limits. */
#include "tests/verbs/job.h"
#include <errno.h>

struct faults faults = {.calls_before_fault = -1};

static bool fault(void)
{
    if (faults.calls_before_fault < 0 || faults.calls_before_fault-- != 0)
        return false;
    errno = ENOMEM;
    return true;
}

/* As the kernel does when no ARP reply comes. */
static bool resolution_fails(atomic_int *times)
{
    if (*times <= 0)
        return false;
    faults.resolving = true;
    nap(1000);
    faults.resolving = false;
    --*times;
    errno = ETIMEDOUT;
    return true;
}

static int lower_limits(int error, struct ibv_device_attr *attr)
{
    attr->max_qp = faults.max_qp ? faults.max_qp : attr->max_qp;
    attr->max_srq = faults.no_srq ? 0 : attr->max_srq;
    return error;
}

static bool refuses_qp(const struct ibv_qp_init_attr *attr)
{
    errno = EINVAL;
    if (faults.max_inline && attr->cap.max_inline_data > faults.max_inline)
        return true;
    errno = ENOMEM;
    return faults.max_qp && job->qps >= faults.max_qp;
}

static void *count_qp(struct ibv_qp *qp)
{
    if (qp && !qp->qp_context) /* so the endpoint is being opened */
        faults.devices[qp->context->device->name[3] == '1'] = qp->context;
    job->qps += qp != NULL;
    return qp;
}

static int uncount_qp(int error)
{
    job->qps--;
    return error;
}

static bool refuses_change(const struct ibv_qp_attr *attr, int mask)
{
    if (!(mask & IBV_QP_AV))
        return false;
    faults.last_connection = *attr;
    return resolution_fails(&faults.lost_connections);
}

static int invent_event(struct ibv_context *context, struct ibv_async_event *event)
{
    (void)context;
    *event = (struct ibv_async_event){.event_type = faults.event, .element.port_num = 1};
    faults.event = 0;
    return 0;
}

/* The linker sends the module's calls here; CMakeLists.txt finds the names in this file. */
#define WRAP(type, name, parameters, result)                                                                           \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters                                                                                      \
    {                                                                                                                  \
        return (result);                                                                                               \
    }
#define FAULTY(type, name, failure, parameters, arguments)                                                             \
    WRAP(type, name, parameters, fault() ? (failure) : __real_##name arguments)

/* clang-format off */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
FAULTY(void *, malloc, NULL, (size_t a), (a))
FAULTY(void *, calloc, NULL, (size_t a, size_t b), (a, b))
FAULTY(int, eventfd, -1, (unsigned a, int b), (a, b))
FAULTY(int, lmi_start_thread, EAGAIN, (void *a, void *(*b)(void *), void *c), (a, b, c))
FAULTY(void *, ibv_open_device, NULL, (void *a), (a))
FAULTY(void *, ibv_create_comp_channel, NULL, (void *a), (a))
FAULTY(void *, ibv_create_cq, NULL, (void *a, int b, void *c, void *d, int e), (a, b, c, d, e))
FAULTY(void *, ibv_create_srq, NULL, (void *a, void *b), (a, b))
FAULTY(int, lmi_device_open, LMNGR_ERR_NOMEM, (void *a, void *b, void *c, void *d, void *e), (a, b, c, d, e))
FAULTY(int, lmi_pool_use_nc, LMNGR_ERR_REGISTER, (void *a, void *b), (a, b))
WRAP(int, ibv_query_device, (void *a, void *b), fault() ? EIO : lower_limits(__real_ibv_query_device(a, b), b))
WRAP(void *, ibv_create_qp, (void *a, void *b), fault() || refuses_qp(b) ? NULL : count_qp(__real_ibv_create_qp(a, b)))
WRAP(int, ibv_destroy_qp, (void *a), uncount_qp(__real_ibv_destroy_qp(a)))
WRAP(void *, ibv_create_ah, (void *a, void *b), fault() || resolution_fails(&faults.lost_routes) ? NULL : __real_ibv_create_ah(a, b))
WRAP(int, ibv_modify_qp, (void *a, void *b, int c), fault() ? EINVAL : refuses_change(b, c) ? ETIMEDOUT : __real_ibv_modify_qp(a, b, c))
WRAP(int, ibv_get_async_event, (void *a, void *b), faults.event ? invent_event(a, b) : __real_ibv_get_async_event(a, b))
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
/* clang-format on */
