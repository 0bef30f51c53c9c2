/* Which ranks share a node, for deciding about a communicator before it has a team. */
#ifndef HOSTS_MPI_COMM_NODES_H
#define HOSTS_MPI_COMM_NODES_H

#include <lmngr/coll.h>
#include <stdbool.h>

/* Collective over the world. */
lmngr_status dropin_nodes_start(lmcoll_team *world);
void dropin_nodes_stop(void);

/* `scratch` has room for `size`. */
int dropin_nodes_count(const int *world_ranks, int size, int *scratch);

/* Whether lmngr's messages between nodes are the host's own. */
bool dropin_nodes_use_host(void);

#endif
