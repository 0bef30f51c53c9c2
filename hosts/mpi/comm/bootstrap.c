#include "hosts/mpi/comm/bootstrap.h"

#include <stdlib.h>
#include <string.h>

void dropin_bootstrap_open(struct dropin_bootstrap *bootstrap, MPI_Comm comm, bool is_posted)
{
    *bootstrap = (struct dropin_bootstrap){.comm = comm, .is_posted = is_posted, .request = MPI_REQUEST_NULL};
    PMPI_Comm_rank(comm, &bootstrap->rank);
    PMPI_Comm_size(comm, &bootstrap->size);
}

/* Open MPI's MPI_Comm_idup goes wrong if a non-blocking collective starts on its parent meanwhile, and a program that
 * makes a blocking call has started none. Requests keep moving there, through that host's hook. */
static bool may_block(const struct dropin_bootstrap *bootstrap)
{
#ifdef OPEN_MPI
    return !bootstrap->is_posted && bootstrap->comm != dropin_network_comm();
#else
    (void)bootstrap;
    return false;
#endif
}

static lmngr_status start_on_host(struct dropin_bootstrap *bootstrap, const void *send, void *recv, size_t len)
{
    bool nested = dropin_calling_host, blocks = may_block(bootstrap);
    dropin_calling_host = true;
    int code = blocks ? DROPIN_HOST(Allgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, bootstrap->comm)
                      : DROPIN_HOST(Iallgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, bootstrap->comm,
                                                &bootstrap->request);
    dropin_calling_host = nested;
    return code != MPI_SUCCESS ? dropin_network_failed("MPI_Allgather", code) : blocks ? LMNGR_OK : LMNGR_PENDING;
}

static lmngr_status test_on_host(struct dropin_bootstrap *bootstrap)
{
    int done, code = DROPIN_HOST(Test)(&bootstrap->request, &done, MPI_STATUS_IGNORE);
    return code != MPI_SUCCESS ? dropin_network_failed("MPI_Test", code) : done ? LMNGR_OK : LMNGR_PENDING;
}

/* ---- Posted teams ----
 *
 * While the program's thread is in a call such as MPICH's MPI_Comm_split, the host moves our allgather, but no thread
 * may test it. Other ranks may be waiting for the team. So records carry a seal, by which they are seen to be whole. */

static uint64_t seal_of(const char *record, size_t len, int rank)
{
    uint64_t seal = (uint64_t)rank + 1;
    for (size_t i = 0; i < len; i++)
        seal = (seal ^ seal >> 32 ^ (unsigned char)record[i]) * UINT64_C(0x9e3779b97f4a7c15);
    return seal | 1;
}

static lmngr_status start_sealed(struct dropin_bootstrap *bootstrap, const void *send, void *recv, size_t len)
{
    uint64_t seal = seal_of(send, len, bootstrap->rank);
    size_t stride = len + sizeof seal;
    if (!(bootstrap->sealed = calloc((size_t)bootstrap->size + 1, stride)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory to make a team of %d ranks", bootstrap->size);
    bootstrap->recv = recv;
    bootstrap->len = len;
    char *own = bootstrap->sealed + (size_t)bootstrap->size * stride;
    memcpy(own, send, len);
    memcpy(own + len, &seal, sizeof seal);
    lmngr_status status = start_on_host(bootstrap, own, bootstrap->sealed, stride);
    bootstrap->comm = MPI_COMM_NULL;
    return status;
}

/* The host may be writing, so it is the copies that are checked. */
static bool take_sealed(const struct dropin_bootstrap *bootstrap)
{
    size_t len = bootstrap->len;
    for (int rank = 0; rank < bootstrap->size; rank++) {
        uint64_t seal;
        const char *from = bootstrap->sealed + (size_t)rank * (len + sizeof seal);
        memcpy(&seal, from + len, sizeof seal);
        if (seal != seal_of(memcpy(bootstrap->recv + (size_t)rank * len, from, len), len, rank))
            return false;
    }
    return true;
}

/* ---- The callbacks ---- */

static lmngr_status allgather_start(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct dropin_bootstrap *bootstrap = *request = arg;
    if (bootstrap->size == 1) {
        memcpy(recv, send, len);
        return LMNGR_OK;
    }
    /* Ranks ask for a second only to share why one of them failed. */
    if (bootstrap->comm == MPI_COMM_NULL)
        return LMI_FAIL(LMNGR_ERR_PEER, "a rank had no room for another communicator's team; free some communicators "
                                        "or persistent requests");
    return (bootstrap->is_posted ? start_sealed : start_on_host)(bootstrap, send, recv, len);
}

static lmngr_status allgather_test(void *arg, void *request)
{
    (void)request;
    struct dropin_bootstrap *bootstrap = arg;
    lmngr_status status = dropin_avoiding_host ? LMNGR_OK : test_on_host(bootstrap);
    return status == LMNGR_OK && bootstrap->is_posted && !take_sealed(bootstrap) ? LMNGR_PENDING : status;
}

lmcoll_bootstrap dropin_bootstrap_callbacks(struct dropin_bootstrap *bootstrap)
{
    return (lmcoll_bootstrap){.struct_size = sizeof(lmcoll_bootstrap),
                              .arg = bootstrap,
                              .allgather_start = allgather_start,
                              .allgather_test = allgather_test};
}

void dropin_bootstrap_close(struct dropin_bootstrap *bootstrap)
{
    /* After a timeout the host may still write to the records. */
    if (bootstrap->request == MPI_REQUEST_NULL || test_on_host(bootstrap) == LMNGR_OK)
        free(bootstrap->sealed);
    bootstrap->request = MPI_REQUEST_NULL;
    bootstrap->sealed = NULL;
}
