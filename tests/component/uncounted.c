/* Open MPI answers some calls above its components: those with bad arguments, and most empty ones. Linked into the
 * cases of tests/mpi, this takes them out of the harness's counts, so that the rest can still be asserted exactly. */
#include "hosts/mpi/call/entry.h"
#include "tests/mpi/harness.h"
#include <mpi-ext.h>

typedef int dropin_count, dropin_displ;

static bool has_no_bytes(struct dropin_buffer buffer)
{
    int size = 0;
    if (buffer.count > 0)
        PMPI_Type_size(buffer.type, &size);
    return size == 0;
}

static bool counts_are_zero(const int *counts, int size)
{
    while (size > 0 && counts[size - 1] == 0)
        size--;
    return size == 0;
}

static bool blocking_is_skipped(const struct dropin_call *call, int size)
{
    bool sends_in_place = call->send.address == MPI_IN_PLACE;
    switch (call->collective) {
    case LMCOLL_BARRIER:
        return size == 1;
    case LMCOLL_GATHER:
        return (sends_in_place ? call->recv : call->send).count == 0;
    case LMCOLL_SCATTER:
        return (call->recv.address == MPI_IN_PLACE ? call->send : call->recv).count == 0;
    case LMCOLL_ALLGATHER:
    case DROPIN_NEIGHBOR_ALLGATHER:
        return (!sends_in_place && call->send.count == 0) || call->recv.count == 0;
    case LMCOLL_ALLGATHERV:
        return counts_are_zero(call->recv.counts, size);
    case LMCOLL_ALLTOALL:
        return has_no_bytes(call->recv);
    case DROPIN_NEIGHBOR_ALLTOALL:
        return has_no_bytes(call->send) && has_no_bytes(call->recv);
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        return call->send.count == 0;
    default:
        return false;
    }
}

static bool is_skipped(const struct dropin_call *call)
{
    int size, is_inter;
    PMPI_Comm_size(call->comm, &size);
    PMPI_Comm_test_inter(call->comm, &is_inter);
    if (is_inter)
        return false;
    bool is_persistent = call->form == DROPIN_FORM_PERSISTENT;
    switch (call->collective) {
    case LMCOLL_BCAST:
        return !is_persistent && (size == 1 || call->send.count == 0);
    case LMCOLL_REDUCE:
    case LMCOLL_ALLREDUCE:
        return call->send.count == 0;
    case LMCOLL_REDUCE_SCATTER_BLOCK:
        return !is_persistent && call->send.count == 0;
    case LMCOLL_REDUCE_SCATTER:
        return counts_are_zero(call->recv.counts, size);
    default:
        return call->form == DROPIN_FORM_BLOCKING && blocking_is_skipped(call, size);
    }
}

/* With LMNGR_CHECK, MPI_ERR_ARG is lmngr's. */
static bool is_refused(int result)
{
    return result != MPI_ERR_TRUNCATE && result != MPI_ERR_OTHER && (result != MPI_ERR_ARG || !getenv("LMNGR_CHECK"));
}

static int uncount(const struct dropin_call *call, int result)
{
    if (call->comm == MPI_COMM_NULL || result == MPI_ERR_COMM)
        forwarded--;
    else if (result == MPI_SUCCESS ? is_skipped(call) : is_refused(result))
        handled--;
    return result;
}

#define WRAP(function, its_form, parameters, arguments, ...)                                                           \
    int function parameters                                                                                            \
    {                                                                                                                  \
        return uncount(&(struct dropin_call){.form = (its_form), .comm = comm, __VA_ARGS__}, P##function arguments);   \
    }

#if OMPI_MAJOR_VERSION >= 5
#define WRAP_PERSISTENT(Name, ...) WRAP(MPI_##Name##_init, __VA_ARGS__)
#else
#define WRAP_PERSISTENT(Name, ...) WRAP(MPIX_##Name##_init, __VA_ARGS__)
#endif

#define COLLECTIVE(Name, name, id, parameters, arguments, ...)                                                         \
    WRAP(MPI_##Name, DROPIN_FORM_BLOCKING, (DROPIN_LIST parameters MPI_Comm comm), (DROPIN_LIST arguments comm),       \
         .collective = (id), __VA_ARGS__)                                                                              \
    WRAP(MPI_I##name, DROPIN_FORM_POSTED, (DROPIN_LIST parameters MPI_Comm comm, MPI_Request * request),               \
         (DROPIN_LIST arguments comm, request), .collective = (id), __VA_ARGS__)                                       \
    WRAP_PERSISTENT(Name, DROPIN_FORM_PERSISTENT,                                                                      \
                    (DROPIN_LIST parameters MPI_Comm comm, MPI_Info info, MPI_Request * request),                      \
                    (DROPIN_LIST arguments comm, info, request), .collective = (id), __VA_ARGS__)
#include "hosts/mpi/call/collectives.def"
