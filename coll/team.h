#ifndef COLL_TEAM_H
#define COLL_TEAM_H

#include "coll/context.h"
#include "coll/hierarchy.h"

/* A node's ranks up to this many all talk to each other directly. */
enum { COLL_DIRECT_RANKS = 16 };

/* How long the collective in hand has stood still. */
struct coll_wait {
    unsigned polls; /* since anything moved; the rest is set once they pass spin_polls */
    unsigned spin_polls;
    bool warned;
    bool doomed; /* a peer is lost, and one more poll will show whether its last message came */
    lmcoll_failure doom;
    uint64_t since_ns, now_ns, checked_ns;
    lmcoll_collective collective;
    uint32_t short_peers; /* on the short path, a bit for each rank that is still to be dealt with; else 0 */
    bool short_sends;     /* those are to be sent to, not heard from */
};

struct lmcoll_team {
    int rank, size, radix;
    bool takes_short_path;
    /* Requests in flight. While there are any, all that changes below is guarded by `lock`. */
    atomic_size_t queued;
    const struct bcol_kernels *kernels;
    struct bcol_routes routes;
    struct shm_port *shm;
    struct coll_wait wait;
    char tokens[2]; /* a barrier's vectors */

    struct coll_context *context;
    int *ranks;    /* in the first team */
    uint32_t *ids; /* of the ranks' network ports */
    struct coll_hierarchy hierarchy;
    struct coll_engine *engine; /* made when first needed */

    lmngr_status failure; /* not LMNGR_OK once the team can only be destroyed */
    char *failure_text;   /* before that, what a network has said of a lost peer */
    char *description;

    pthread_mutex_t lock;
    struct lmcoll_request *first_queued, *last_queued;
    size_t requests; /* that exist; only the team's user changes it */
    struct lmcoll_team *next_with_requests;
};

#endif
