/* Thousands of ranks as coroutines of one thread. They run the real library, over a network that only counts. */
#ifndef SCALE_SIMULATOR_H
#define SCALE_SIMULATOR_H

#include <lmngr/coll.h>

struct sim_rank {
    int rank, size, per_node;
    lmcoll_team *team;
    const void *arg;
};

/* Makes a team of nodes * per_node ranks, in which those of a node share real memory, and runs `body` as each.
 * A body makes only blocking calls. Any failure, or a deadlock, ends the process with a message. */
void sim_run(int nodes, int per_node, void (*body)(const struct sim_rank *self), const void *arg);

/* One rank's use of the network. */
struct sim_traffic {
    size_t peers;           /* ranks of other nodes sent to or received from */
    size_t messages, bytes; /* sent */
};

/* But for `own`, each is the most of any node. */
struct sim_counts {
    size_t steps;       /* messages in the longest chain in which each waits for the one before */
    size_t messages;    /* sent */
    size_t bytes;       /* sent */
    size_t connections; /* other nodes sent to or received from */
    struct sim_traffic own;
};

/* Every rank calls it, and gets the traffic since the last such call. */
struct sim_counts sim_count(void);

/* Ends the process unless the status is LMNGR_OK. */
void sim_require(lmngr_status status);

#endif
