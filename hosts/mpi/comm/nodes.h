/* Which ranks share a node, for deciding whether a communicator gets a team. */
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

/* Whether they are, or may become so: verbs falls back on them. */
bool dropin_nodes_may_use_host(void);

#endif
