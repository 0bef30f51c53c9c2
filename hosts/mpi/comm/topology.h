/* A communicator's neighbours. */
#ifndef HOSTS_MPI_COMM_TOPOLOGY_H
#define HOSTS_MPI_COMM_TOPOLOGY_H

#include "hosts/mpi/base/host.h"
#include <lmngr/coll.h>

struct dropin_topology {
    int sources, destinations;
    /* Along a periodic dimension of size 1 or 2 both neighbours are one rank, and what is sent downwards must arrive
     * from above. So on a Cartesian grid block i goes to destination i ^ 1. Otherwise this is 0. */
    int swap;
    int ranks[]; /* the sources and then the destinations; -1 stands for MPI_PROC_NULL */
};

/* `ranks` is the topology's own array, or a copy. */
static inline lmcoll_neighbors dropin_topology_neighbors(const struct dropin_topology *topology, const int *ranks)
{
    return (lmcoll_neighbors){(size_t)topology->sources, (size_t)topology->destinations, ranks,
                              ranks + topology->sources};
}

/* False if the communicator has no topology. */
bool dropin_topology_degrees(MPI_Comm handle, int *sources, int *destinations);

/* The result is to be given to free(). Fails with an MPI error class. */
int dropin_topology_read(MPI_Comm handle, struct dropin_topology **result);

#endif
