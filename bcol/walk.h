/* The one resumable body that takes any pattern through any transports. */
#ifndef BCOL_WALK_H
#define BCOL_WALK_H

#include "bcol/round.h"

/* A team's ways to its ranks. */
struct bcol_routes {
    lmcoll_link **links;  /* by rank; NULL until a peer on another node is first needed */
    lmcoll_port *network; /* opens those */
};

/* The ranks that take part in a task. */
struct bcol_group {
    int size, me;
    const int *members; /* ascending ranks of the team; NULL if they are all of them */
};

struct bcol_walk {
    struct bcol_task task;
    bcol_pattern *pattern; /* NULL while there is no task */
    const struct bcol_group *group;
    struct bcol_routes *routes;
    size_t copy_slice; /* a local copy pauses after so many bytes, to keep pace with messages from the same source */
    bool streaming;    /* results are too large to stay in cache */

    int next_round;
    struct bcol_round round; /* a step's `peer` has become a rank of the team */
    size_t first_unfinished;
    int failed_peer; /* after an error: whose link gave it, or -1 */
};

/* The caller has filled in the task. */
static inline void bcol_walk_start(struct bcol_walk *walk, bcol_pattern *pattern, const struct bcol_group *group,
                                   struct bcol_routes *routes, bool streaming, size_t copy_slice)
{
    walk->pattern = pattern;
    walk->group = group;
    walk->routes = routes;
    walk->streaming = streaming;
    walk->copy_slice = copy_slice;
    walk->next_round = 0;
    walk->round.count = walk->first_unfinished = 0;
}

/* Goes over the round's steps once, and on through later rounds while they finish. Sets *moved if any bytes did. */
lmngr_status bcol_walk_advance(struct bcol_walk *walk, bool *moved);

/* Abandons the task, if there is one. */
void bcol_walk_cancel(struct bcol_walk *walk);

void bcol_walk_free(struct bcol_walk *walk);

#endif
