/* How ranks reach each other to make a team that cannot be derived: through the host's allgather. */
#ifndef HOSTS_MPI_COMM_BOOTSTRAP_H
#define HOSTS_MPI_COMM_BOOTSTRAP_H

#include "hosts/mpi/base/network.h"

struct dropin_bootstrap {
    MPI_Comm comm;
    MPI_Request request;
};

/* Set `comm` first. The struct must last until the team is made. */
lmcoll_bootstrap dropin_bootstrap_callbacks(struct dropin_bootstrap *bootstrap);

#endif
