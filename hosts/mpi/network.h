/* The host's messages, in the shape of the callbacks that a team needs. */
#ifndef HOSTS_MPI_NETWORK_H
#define HOSTS_MPI_NETWORK_H

#include "hosts/mpi/host.h"
#include <lmngr/coll.h>

/* Makes the private communicator, on which errors return. Collective over the world. Gives an MPI error code. */
int dropin_network_open(void);
void dropin_network_close(void);

MPI_Comm dropin_network_comm(void);
lmcoll_p2p dropin_network_p2p(void);
void dropin_network_progress(void *unused);

/* A bootstrap over *comm, which must outlast it. */
lmcoll_bootstrap dropin_network_bootstrap(MPI_Comm *comm);

#endif
