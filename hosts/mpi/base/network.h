/* The host's messages, in the shape of the callbacks that a team needs. */
#ifndef HOSTS_MPI_BASE_NETWORK_H
#define HOSTS_MPI_BASE_NETWORK_H

#include "hosts/mpi/base/host.h"
#include <lmngr/coll.h>

/* Set while this thread calls the host's collectives for lmngr itself. */
extern __attribute__((visibility("hidden"))) _Thread_local bool dropin_calling_host;

/* Set while this thread moves requests but may not call the host. */
extern __attribute__((visibility("hidden"))) _Thread_local bool dropin_avoiding_host;

/* Makes the private communicator, on which errors return. Collective over the world. Gives an MPI error code. */
int dropin_network_open(void);
void dropin_network_close(void);

MPI_Comm dropin_network_comm(void);
lmcoll_p2p dropin_network_p2p(void);
void dropin_network_progress(void *unused);

__attribute__((cold)) lmngr_status dropin_network_failed(const char *function, int code);

#endif
