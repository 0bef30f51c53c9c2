#include "hosts/mpi/network.h"

#include "hosts/mpi/call.h"

static struct {
    MPI_Comm comm;
    int rank;
    int idle_tag; /* the host's largest, which no message has */
} network;

static __attribute__((cold)) lmngr_status host_failed(const char *function, int code)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    int len;
    PMPI_Error_string(code, text, &len);
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "the host's %s failed: %s", function, text);
}

int dropin_network_open(void)
{
    int *largest_tag, found;
    PMPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &found);
    network.idle_tag = found ? *largest_tag : 32767;
    PMPI_Comm_rank(MPI_COMM_WORLD, &network.rank);
    int code = DROPIN_HOST(Comm_dup)(MPI_COMM_WORLD, &network.comm);
    if (code != MPI_SUCCESS) {
        host_failed("MPI_Comm_dup", code);
        return code;
    }
    return PMPI_Comm_set_errhandler(network.comm, MPI_ERRORS_RETURN);
}

void dropin_network_close(void)
{
    DROPIN_HOST(Comm_free)(&network.comm);
}

MPI_Comm dropin_network_comm(void)
{
    return network.comm;
}

/* A probe that finds nothing turns the host's progress engine once, and threads may do it at the same time. */
void dropin_network_progress(void *unused)
{
    (void)unused;
    int found;
    DROPIN_HOST(Iprobe)(network.rank, network.idle_tag, network.comm, &found, MPI_STATUS_IGNORE);
}

/* The host's handle itself serves as the request, so a message allocates nothing here. */
static lmngr_status started(const char *function, int code, const MPI_Request *handle, void **request)
{
    if (LMI_UNLIKELY(code != MPI_SUCCESS))
        return host_failed(function, code);
    *request = (void *)(uintptr_t)*handle;
    return LMNGR_PENDING;
}

static lmngr_status p2p_send(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **request)
{
    (void)arg;
    MPI_Request handle;
    int code = flags & LMCOLL_SEND_SYNCHRONOUS
                   ? DROPIN_HOST(Issend)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle)
                   : DROPIN_HOST(Isend)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle);
    return started("MPI_Isend", code, &handle, request);
}

static lmngr_status p2p_recv(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    (void)arg;
    MPI_Request handle;
    int code = DROPIN_HOST(Irecv)(data, (int)len, MPI_BYTE, peer, tag, network.comm, &handle);
    return started("MPI_Irecv", code, &handle, request);
}

static lmngr_status p2p_test(void *arg, void *request)
{
    (void)arg;
    MPI_Request handle = (MPI_Request)(uintptr_t)request;
    int done, code = DROPIN_HOST(Test)(&handle, &done, MPI_STATUS_IGNORE);
    if (LMI_UNLIKELY(code != MPI_SUCCESS))
        return host_failed("MPI_Test", code);
    return done ? LMNGR_OK : LMNGR_PENDING;
}

static void p2p_cancel(void *arg, void *request)
{
    (void)arg;
    MPI_Request handle = (MPI_Request)(uintptr_t)request;
    DROPIN_HOST(Cancel)(&handle);
    DROPIN_HOST(Request_free)(&handle);
}

lmcoll_p2p dropin_network_p2p(void)
{
    return (lmcoll_p2p){.struct_size = sizeof(lmcoll_p2p),
                        .send = p2p_send,
                        .recv = p2p_recv,
                        .test = p2p_test,
                        .cancel = p2p_cancel,
                        .max_tag = (size_t)network.idle_tag - 1};
}

static lmngr_status allgather_start(void *comm, const void *send, void *recv, size_t len, void **request)
{
    (void)request;
    bool nested = dropin_calling_host;
    dropin_calling_host = true;
    int code = DROPIN_HOST(Allgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, *(MPI_Comm *)comm);
    dropin_calling_host = nested;
    return code == MPI_SUCCESS ? LMNGR_OK : host_failed("MPI_Allgather", code);
}

static lmngr_status allgather_test(void *comm, void *request)
{
    (void)comm, (void)request;
    return LMNGR_OK;
}

lmcoll_bootstrap dropin_network_bootstrap(MPI_Comm *comm)
{
    return (lmcoll_bootstrap){.struct_size = sizeof(lmcoll_bootstrap),
                              .arg = comm,
                              .allgather_start = allgather_start,
                              .allgather_test = allgather_test};
}
