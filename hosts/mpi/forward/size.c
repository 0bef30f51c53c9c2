/* A call's size, for LMNGR_FORWARD's rules and the report. The call may be one that lmngr has not checked. */
#include "hosts/mpi/forward/policy.h"

static size_t block_bytes(MPI_Count count, MPI_Datatype type)
{
    if (count <= 0)
        return 0;
    MPI_Count size = dropin_type_find(type)->flat_size;
    if (size == 0 && dropin_type_check(type) == MPI_SUCCESS)
        PMPI_Type_size_x(type, &size);
    return (size_t)count * (size_t)size;
}

static size_t longest_block(const struct dropin_call *call, const struct dropin_buffer *buffer, int blocks)
{
    if (!buffer->counts)
        return block_bytes(buffer->count, buffer->type);
    size_t longest = 0;
    for (int block = 0; block < blocks; block++) {
        MPI_Count count = dropin_count_at(buffer->counts, call->large, block);
        if (count > 0)
            longest = lmi_max(longest, buffer->types ? block_bytes(count, buffer->types[block]) : (size_t)count);
    }
    return buffer->types ? longest : block_bytes((MPI_Count)longest, buffer->type);
}

static bool find_place(MPI_Comm handle, int *rank, int *size)
{
    const struct dropin_comm *comm = dropin_comm_cached(handle);
    if (LMI_LIKELY(comm)) {
        *rank = comm->rank;
        *size = comm->size;
        return comm->reason != DROPIN_INTERCOMM;
    }
    int inter;
    if (!dropin_comms_are_running() || !handle || handle == MPI_COMM_NULL ||
        PMPI_Comm_test_inter(handle, &inter) != MPI_SUCCESS || inter)
        return false;
    PMPI_Comm_rank(handle, rank);
    PMPI_Comm_size(handle, size);
    return true;
}

size_t dropin_call_bytes(const struct dropin_call *call)
{
    int rank, size, collective = call->collective;
    if (collective == LMCOLL_BARRIER || !find_place(call->comm, &rank, &size))
        return 0;
    if (collective == LMCOLL_BCAST || collective == LMCOLL_ALLGATHERV || dropin_is_reduction(collective))
        return longest_block(call, &call->recv, size);
    int sources = size, destinations = size;
    if (dropin_is_neighborhood(collective) && !dropin_topology_degrees(call->comm, &sources, &destinations))
        return 0;
    bool is_root = rank == call->root;
    bool sends = call->send.address != MPI_IN_PLACE &&
                 (is_root || (collective != LMCOLL_SCATTER && collective != LMCOLL_SCATTERV));
    bool receives = call->recv.address != MPI_IN_PLACE &&
                    (is_root || (collective != LMCOLL_GATHER && collective != LMCOLL_GATHERV));
    /* Of equal blocks, what is sent counts, since a receiver may offer more room. */
    size_t sent = sends ? longest_block(call, &call->send, destinations) : 0;
    if (!receives || (sends && !call->recv.counts))
        return sent;
    return lmi_max(sent, longest_block(call, &call->recv, sources));
}
