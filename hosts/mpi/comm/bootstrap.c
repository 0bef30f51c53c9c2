#include "hosts/mpi/comm/bootstrap.h"

/* Open MPI's MPI_Comm_idup goes wrong if a non-blocking collective starts on its parent meanwhile, and a program that
 * makes a blocking call has started none. Requests keep moving there, through that host's hook. */
static bool may_block(MPI_Comm comm)
{
#ifdef OPEN_MPI
    return comm != dropin_network_comm();
#else
    (void)comm;
    return false;
#endif
}

static lmngr_status allgather_start(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct dropin_bootstrap *bootstrap = *request = arg;
    bool nested = dropin_calling_host, blocks = may_block(bootstrap->comm);
    dropin_calling_host = true;
    int code = blocks ? DROPIN_HOST(Allgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, bootstrap->comm)
                      : DROPIN_HOST(Iallgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, bootstrap->comm,
                                                &bootstrap->request);
    dropin_calling_host = nested;
    return code != MPI_SUCCESS ? dropin_network_failed("MPI_Allgather", code) : blocks ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status allgather_test(void *arg, void *request)
{
    (void)request;
    struct dropin_bootstrap *bootstrap = arg;
    if (dropin_avoiding_host)
        return LMNGR_PENDING;
    int done, code = DROPIN_HOST(Test)(&bootstrap->request, &done, MPI_STATUS_IGNORE);
    return code != MPI_SUCCESS ? dropin_network_failed("MPI_Test", code) : done ? LMNGR_OK : LMNGR_PENDING;
}

lmcoll_bootstrap dropin_bootstrap_callbacks(struct dropin_bootstrap *bootstrap)
{
    return (lmcoll_bootstrap){.struct_size = sizeof(lmcoll_bootstrap),
                              .arg = bootstrap,
                              .allgather_start = allgather_start,
                              .allgather_test = allgather_test};
}
