/* How the ranks of a new team reach each other: through the host's collectives on its communicator. */
#ifndef HOSTS_MPI_COMM_BOOTSTRAP_H
#define HOSTS_MPI_COMM_BOOTSTRAP_H

#include "hosts/mpi/base/network.h"

struct dropin_bootstrap {
    MPI_Comm comm; /* MPI_COMM_NULL once the call on it is over */
    int rank, size;
    bool is_posted;
    MPI_Request request;
    /* Of a posted team's allgather. */
    char *recv;
    size_t len;
    char *sealed; /* each rank's record with a seal after it, and then this rank's own */
};

/* A posted team outlasts the call, after which the communicator may be in other use or gone. So it gets just the one
 * allgather that a subteam needs, which starts within the call. */
void dropin_bootstrap_open(struct dropin_bootstrap *bootstrap, MPI_Comm comm, bool is_posted);

lmcoll_bootstrap dropin_bootstrap_callbacks(struct dropin_bootstrap *bootstrap);

/* It may be called twice. */
void dropin_bootstrap_close(struct dropin_bootstrap *bootstrap);

#endif
