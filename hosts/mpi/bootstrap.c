#include "hosts/mpi/bootstrap.h"

#include <stdlib.h>
#include <string.h>

void dropin_bootstrap_open(struct dropin_bootstrap *bootstrap, MPI_Comm comm)
{
    *bootstrap = (struct dropin_bootstrap){
        .comm = comm, .requests = {MPI_REQUEST_NULL, MPI_REQUEST_NULL}};
    PMPI_Comm_rank(comm, &bootstrap->rank);
    PMPI_Comm_size(comm, &bootstrap->size);
}

static lmngr_status start_on_comm(struct dropin_bootstrap *bootstrap, const void *send, void *recv, size_t len)
{
    bool nested = dropin_calling_host;
    dropin_calling_host = true;
    int code = DROPIN_HOST(Iallgather)(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, bootstrap->comm,
                                       &bootstrap->requests[0]);
    dropin_calling_host = nested;
    return code == MPI_SUCCESS ? LMNGR_OK : dropin_network_failed("MPI_Iallgather", code);
}

lmngr_status dropin_bootstrap_detach(struct dropin_bootstrap *bootstrap, const int *world_ranks)
{
    size_t size = (size_t)bootstrap->size;
    if (!(bootstrap->world_ranks = malloc((2 * size + 1) * sizeof(int))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory to make a team of %zu ranks", size);
    memcpy(bootstrap->world_ranks, world_ranks, size * sizeof(int));
    bootstrap->tags = bootstrap->world_ranks + size;
    bootstrap->tags[size] = dropin_network_take_tag();
    return start_on_comm(bootstrap, &bootstrap->tags[size], bootstrap->tags, sizeof(int));
}

/* One step of Bruck's allgather. */
static lmngr_status double_blocks(struct dropin_bootstrap *bootstrap)
{
    int have = bootstrap->gathered, size = bootstrap->size, blocks = have < size - have ? have : size - have;
    int from = (bootstrap->rank + have) % size, to = (bootstrap->rank + size - have) % size;
    int len = blocks * (int)bootstrap->len;
    bootstrap->gathered += blocks;
    int code = DROPIN_HOST(Irecv)(bootstrap->rotated + (size_t)have * bootstrap->len, len, MPI_BYTE,
                                  bootstrap->world_ranks[from], bootstrap->tags[bootstrap->rank], dropin_network_comm(),
                                  &bootstrap->requests[0]);
    if (code == MPI_SUCCESS)
        code = DROPIN_HOST(Isend)(bootstrap->rotated, len, MPI_BYTE, bootstrap->world_ranks[to], bootstrap->tags[to],
                                  dropin_network_comm(), &bootstrap->requests[1]);
    return code == MPI_SUCCESS ? LMNGR_OK : dropin_network_failed("MPI_Isend or MPI_Irecv", code);
}

static lmngr_status finish(struct dropin_bootstrap *bootstrap)
{
    if (!bootstrap->rotated)
        return LMNGR_OK;
    size_t before = (size_t)bootstrap->rank * bootstrap->len, after = (size_t)bootstrap->size * bootstrap->len - before;
    memcpy(bootstrap->recv + before, bootstrap->rotated, after);
    memcpy(bootstrap->recv, bootstrap->rotated + after, before);
    free(bootstrap->rotated);
    bootstrap->rotated = NULL;
    return LMNGR_OK;
}

/* Open MPI's MPI_Comm_idup goes wrong if a non-blocking collective starts on its parent meanwhile, and a program that
 * makes a blocking call has started none. Requests keep moving, through that host's hook. */
static lmngr_status gather_on_comm(struct dropin_bootstrap *bootstrap)
{
#ifdef OPEN_MPI
    if (bootstrap->comm != dropin_network_comm()) {
        dropin_calling_host = true;
        int code = DROPIN_HOST(Allgather)(bootstrap->send, (int)bootstrap->len, MPI_BYTE, bootstrap->recv,
                                          (int)bootstrap->len, MPI_BYTE, bootstrap->comm);
        dropin_calling_host = false;
        return code == MPI_SUCCESS ? LMNGR_OK : dropin_network_failed("MPI_Allgather", code);
    }
#endif
    return start_on_comm(bootstrap, bootstrap->send, bootstrap->recv, bootstrap->len);
}

static lmngr_status take_step(struct dropin_bootstrap *bootstrap)
{
    if (bootstrap->world_ranks)
        return double_blocks(bootstrap);
    bootstrap->gathered = bootstrap->size;
    return gather_on_comm(bootstrap);
}

static lmngr_status allgather_test(void *arg, void *request)
{
    (void)request;
    struct dropin_bootstrap *bootstrap = arg;
    if (dropin_avoiding_host)
        return LMNGR_PENDING;
    lmngr_status status = LMNGR_OK;
    while (status == LMNGR_OK) {
        MPI_Status statuses[2];
        int done, code = DROPIN_HOST(Testall)(2, bootstrap->requests, &done, statuses);
        if (code != MPI_SUCCESS)
            return dropin_network_failed("MPI_Testall", code);
        if (!done)
            return LMNGR_PENDING;
        if (bootstrap->gathered == bootstrap->size)
            return finish(bootstrap);
        status = take_step(bootstrap);
    }
    return status;
}

static lmngr_status allgather_start(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct dropin_bootstrap *bootstrap = *request = arg;
    if (bootstrap->size == 1) {
        memcpy(recv, send, len);
        return LMNGR_OK;
    }
    bootstrap->send = send;
    bootstrap->recv = recv;
    bootstrap->len = len;
    bootstrap->gathered = 1;
    if (bootstrap->world_ranks) {
        if (!(bootstrap->rotated = malloc((size_t)bootstrap->size * len + 1)))
            return LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory to make a team of %d ranks", bootstrap->size);
        memcpy(bootstrap->rotated, send, len);
    }
    return allgather_test(arg, arg);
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
    /* After a timeout the host may still write to both. */
    if (bootstrap->requests[0] != MPI_REQUEST_NULL || bootstrap->requests[1] != MPI_REQUEST_NULL)
        return;
    free(bootstrap->world_ranks);
    free(bootstrap->rotated);
}
