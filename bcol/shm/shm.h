/* The shared-memory transport, as a team sets it up. Its links are all made with the team. */
#ifndef BCOL_SHM_H
#define BCOL_SHM_H

#include "bcol/modules.h"
#include <lmngr/shm.h>

struct shm_endpoint;
struct shm_port;

/* Up to this length, a message is one line and at most one spare piece. */
enum { BCOL_SHM_SHORT_BYTES = 4096 };

/* The most that one call moves of a staged message, and by single copy. */
enum { BCOL_SHM_CHUNK_BYTES = 32 * 1024, BCOL_SHM_SLICE_BYTES = 256 * 1024 };

struct bcol_shm_address {
    lmngr_shm_key areas;
    lmngr_shm_key blocks;   /* its len is 0 if the pool cannot be shared */
    uint64_t token_address; /* where the process keeps areas.owner, to prove that `pid` is still it */
    int64_t pid;
};

/* `ranks` are the node's, ascending, this one included. The pool must outlive the endpoint. */
lmngr_status bcol_shm_open(struct lmngr_pool *pool, const int *ranks, int count, int rank,
                           struct bcol_shm_address *address, struct shm_endpoint **opened);

/* Maps the peers' memory. `addresses` has one for each rank of the first team. */
lmngr_status bcol_shm_join(struct shm_endpoint *endpoint, const struct bcol_shm_address *addresses);

/* Faster paths: each of these fails, with the reason, if this rank must do without one. */
lmngr_status bcol_shm_check_blocks(const struct shm_endpoint *endpoint);
lmngr_status bcol_shm_check_single_copy(struct shm_endpoint *endpoint);

/* Once every port is closed: whether all that they sent has been taken, or never will be. */
bool bcol_shm_drained(struct shm_endpoint *endpoint);
void bcol_shm_close(struct shm_endpoint *endpoint);

/* For a team with `count` ranks on this node, this one being the `me`th. Peers need `area`. */
lmngr_status bcol_shm_port_open(struct shm_endpoint *endpoint, int count, int me, uint32_t *area,
                                struct shm_port **opened);

/* Links to the `index`th of those ranks, which is `rank` in the first team. */
lmngr_status bcol_shm_port_link(struct shm_port *port, int index, int rank, uint32_t area, lmcoll_link **link);

/* Never waits: the area goes back once peers have finished with it, or at once if `announced` is false. */
void bcol_shm_port_close(struct shm_port *port, bool announced);

void bcol_shm_fail(struct shm_port *port, lmcoll_failure failure);

/* How a port moves long messages. Those in shared memory are never staged. */
struct bcol_shm_way {
    size_t single_copy_from; /* the length from which those in private memory go by system call instead of staging */
    bool pushed;             /* senders copy all that need not be folded */
};
void bcol_shm_set_way(struct shm_port *port, struct bcol_shm_way way);

/* Whether the link's next message has begun to arrive. */
bool bcol_shm_has_arrival(lmcoll_link *link);

/* Sleeps until a peer has news, for at most `ns`. The caller polls between calls. */
void bcol_shm_sleep(struct shm_port *port, uint64_t ns);

#endif
