#include "hosts/mpi/base/network.h"

#include <sched.h>

_Thread_local bool dropin_calling_host, dropin_avoiding_host;

static struct {
    MPI_Comm comm;
    int largest_tag;     /* which no message has */
    MPI_Request idle;    /* a receive that never matches */
    atomic_flag testing; /* is set by the one thread that tests it */
} network;

lmngr_status dropin_network_failed(const char *function, int code)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    int len;
    PMPI_Error_string(code, text, &len);
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "the host's %s failed: %s", function, text);
}

int dropin_network_open(void)
{
    int *largest_tag, found, rank;
    PMPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &found);
    network.largest_tag = found ? *largest_tag : 32767;
    int code = DROPIN_HOST(Comm_dup)(MPI_COMM_WORLD, &network.comm);
    if (code != MPI_SUCCESS) {
        dropin_network_failed("MPI_Comm_dup", code);
        return code;
    }
    PMPI_Comm_set_errhandler(network.comm, MPI_ERRORS_RETURN);
    PMPI_Comm_rank(network.comm, &rank);
    return DROPIN_HOST(Irecv)(NULL, 0, MPI_BYTE, rank, network.largest_tag, network.comm, &network.idle);
}

void dropin_network_close(void)
{
    /* Not every network can cancel a receive. */
    int rank;
    PMPI_Comm_rank(network.comm, &rank);
    DROPIN_HOST(Send)(NULL, 0, MPI_BYTE, rank, network.largest_tag, network.comm);
    DROPIN_HOST(Wait)(&network.idle, MPI_STATUS_IGNORE);
    DROPIN_HOST(Comm_free)(&network.comm);
}

MPI_Comm dropin_network_comm(void)
{
    return network.comm;
}

/* A test turns every host's progress engine, which a probe does not. */
void dropin_network_progress(void *unused)
{
    (void)unused;
    if (dropin_avoiding_host || atomic_flag_test_and_set_explicit(&network.testing, memory_order_acquire))
        return;
    int done;
    DROPIN_HOST(Test)(&network.idle, &done, MPI_STATUS_IGNORE);
    atomic_flag_clear_explicit(&network.testing, memory_order_release);
}

/* A request is the host's handle with a bit below it that marks a receive, so a message allocates nothing here. */
static lmngr_status started(bool is_receive, int code, const MPI_Request *handle, void **request)
{
    if (LMI_UNLIKELY(code != MPI_SUCCESS))
        return dropin_network_failed(is_receive ? "MPI_Irecv" : "MPI_Isend", code);
    *request = (void *)((uintptr_t)*handle << 1 | is_receive);
    return LMNGR_PENDING;
}

static MPI_Request handle_of(void *request)
{
    return (MPI_Request)((uintptr_t)request >> 1);
}

static lmngr_status p2p_send(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **request)
{
    (void)arg;
    MPI_Request handle;
    int code = flags & LMCOLL_SEND_SYNCHRONOUS
                   ? DROPIN_HOST(Issend)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle)
                   : DROPIN_HOST(Isend)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle);
    return started(false, code, &handle, request);
}

static lmngr_status p2p_recv(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    (void)arg;
    MPI_Request handle;
    int code = DROPIN_HOST(Irecv)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle);
    return started(true, code, &handle, request);
}

static lmngr_status p2p_test(void *arg, void *request)
{
    (void)arg;
    MPI_Request handle = handle_of(request);
    int done, code = DROPIN_HOST(Test)(&handle, &done, MPI_STATUS_IGNORE);
    if (LMI_UNLIKELY(code != MPI_SUCCESS))
        return dropin_network_failed("MPI_Test", code);
    return done ? LMNGR_OK : LMNGR_PENDING;
}

/* MPI cannot take a send back, nor a receive that has been matched. The loop is not MPI_Wait, because this may be
 * inside Open MPI's progress engine, where a second wait would sleep behind the first. */
static void p2p_cancel(void *arg, void *request)
{
    (void)arg;
    MPI_Request handle = handle_of(request);
    if (!((uintptr_t)request & 1)) {
        DROPIN_HOST(Request_free)(&handle);
        return;
    }
    DROPIN_HOST(Cancel)(&handle);
    for (int done = 0; DROPIN_HOST(Test)(&handle, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done;)
        sched_yield();
}

lmcoll_p2p dropin_network_p2p(void)
{
    return (lmcoll_p2p){.struct_size = sizeof(lmcoll_p2p),
                        .send = p2p_send,
                        .recv = p2p_recv,
                        .test = p2p_test,
                        .cancel = p2p_cancel,
                        .max_tag = (size_t)network.largest_tag - 1,
                        .flags = LMCOLL_P2P_QUEUES_SENDS};
}
