/* How the ranks of a new team reach each other through the host. */
#ifndef HOSTS_MPI_BOOTSTRAP_H
#define HOSTS_MPI_BOOTSTRAP_H

#include "hosts/mpi/network.h"

struct dropin_bootstrap {
    MPI_Comm comm;
    int rank, size;
    MPI_Request requests[2];
    /* The allgather under way. */
    const void *send;
    char *recv;
    size_t len;
    int gathered;    /* blocks, once `requests` are done */
    /* Only for a bootstrap in the background. */
    int *world_ranks, *tags; /* for each rank; a tag is the one that it receives on */
    char *rotated;           /* the blocks, from this rank's own on */
};

/* For a team that is made within one call on `comm`, whose own collectives it can therefore use. */
void dropin_bootstrap_open(struct dropin_bootstrap *bootstrap, MPI_Comm comm);

/* Lets the bootstrap outlast the call, when the communicator may be in other use or gone. It starts one collective
 * on it now, in which ranks exchange tags, and then uses messages on the private communicator. */
lmngr_status dropin_bootstrap_detach(struct dropin_bootstrap *bootstrap, const int *world_ranks);

lmcoll_bootstrap dropin_bootstrap_callbacks(struct dropin_bootstrap *bootstrap);
void dropin_bootstrap_close(struct dropin_bootstrap *bootstrap);

#endif
