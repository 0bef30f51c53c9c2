#include "hosts/mpi/comm/topology.h"

#include <stdlib.h>

static int kind_of(MPI_Comm handle)
{
    int kind = MPI_UNDEFINED;
    PMPI_Topo_test(handle, &kind);
    return kind;
}

static int rank_in(MPI_Comm handle)
{
    int rank;
    PMPI_Comm_rank(handle, &rank);
    return rank;
}

bool dropin_topology_degrees(MPI_Comm handle, int *sources, int *destinations)
{
    int kind = kind_of(handle), weighted;
    if (kind == MPI_DIST_GRAPH) {
        PMPI_Dist_graph_neighbors_count(handle, sources, destinations, &weighted);
    } else if (kind == MPI_GRAPH) {
        PMPI_Graph_neighbors_count(handle, rank_in(handle), sources);
        *destinations = *sources;
    } else if (kind == MPI_CART) {
        PMPI_Cartdim_get(handle, sources);
        *destinations = *sources *= 2;
    }
    return kind != MPI_UNDEFINED;
}

static void read_neighbors(MPI_Comm handle, struct dropin_topology *topology)
{
    int kind = kind_of(handle), *sources = topology->ranks, *destinations = sources + topology->sources;
    topology->swap = kind == MPI_CART;
    if (kind == MPI_DIST_GRAPH) {
        int *weights = destinations + topology->destinations;
        PMPI_Dist_graph_neighbors(handle, topology->sources, sources, weights, topology->destinations, destinations,
                                  weights + topology->sources);
        return;
    }
    if (kind == MPI_GRAPH)
        PMPI_Graph_neighbors(handle, rank_in(handle), topology->sources, sources);
    for (int i = 0; kind == MPI_CART && i < topology->sources; i += 2)
        PMPI_Cart_shift(handle, i / 2, 1, &sources[i], &sources[i + 1]);
    for (int i = 0; i < topology->sources; i++)
        destinations[i ^ topology->swap] = sources[i];
}

int dropin_topology_read(MPI_Comm handle, struct dropin_topology **result)
{
    int sources = 0, destinations = 0;
    if (!dropin_topology_degrees(handle, &sources, &destinations))
        return LMI_FAIL(MPI_ERR_TOPOLOGY, "the communicator has no topology, and so no neighbours");
    /* With room for the weights, which some hosts insist on giving. */
    size_t count = (size_t)sources + (size_t)destinations;
    struct dropin_topology *topology = calloc(1, sizeof *topology + 2 * count * sizeof(int));
    if (!topology)
        return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory for the list of %zu neighbours", count);
    topology->sources = sources;
    topology->destinations = destinations;
    read_neighbors(handle, topology);
    for (size_t i = 0; i < count; i++)
        if (topology->ranks[i] == MPI_PROC_NULL)
            topology->ranks[i] = -1;
    *result = topology;
    return MPI_SUCCESS;
}
