/* A communicator's ranks in the world, which its duplicates share. */
#ifndef HOSTS_MPI_COMM_MEMBERS_H
#define HOSTS_MPI_COMM_MEMBERS_H

#include "hosts/mpi/comm/nodes.h"
#include <stdatomic.h>
#include <stdlib.h>

struct dropin_members {
    atomic_size_t references;
    int size, nodes;
    int ranks[]; /* and as many words again, as scratch for whoever fills them in */
};

/* With one reference, or NULL. Fill in the ranks, and then call dropin_members_count_nodes(). */
static inline struct dropin_members *dropin_members_create(int size)
{
    struct dropin_members *members = malloc(sizeof *members + 2 * (size_t)size * sizeof(int));
    if (members) {
        atomic_init(&members->references, 1);
        members->size = size;
    }
    return members;
}

static inline void dropin_members_count_nodes(struct dropin_members *members)
{
    members->nodes = dropin_nodes_count(members->ranks, members->size, members->ranks + members->size);
}

/* Both take NULL. */
static inline struct dropin_members *dropin_members_retain(struct dropin_members *members)
{
    if (members)
        atomic_fetch_add_explicit(&members->references, 1, memory_order_relaxed);
    return members;
}

static inline void dropin_members_release(struct dropin_members *members)
{
    if (members && atomic_fetch_sub(&members->references, 1) == 1)
        free(members);
}

#endif
