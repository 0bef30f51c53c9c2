/* Groups a team's ranks by cache, NUMA node and package, then by node, then over the network. Each group's lowest
 * rank leads it, and only leaders take part in the level above. Levels that join no ranks are dropped. */
#ifndef COLL_HIERARCHY_H
#define COLL_HIERARCHY_H

#include "bcol/walk.h"
#include "coll/location.h"

enum { COLL_MAX_LEVELS = COLL_DOMAINS + 2 };

struct coll_hierarchy {
    int levels, nodes;                         /* with more than one node, the top level is the network's */
    struct bcol_group groups[COLL_MAX_LEVELS]; /* this rank's; of size 0 where it has no part, or is alone */
    struct bcol_group all, node;

    /* By rank, and only with several levels: the last level that it reaches, and its leader there. */
    uint8_t *last_level;
    int *leader;
    /* By node, and only if each node's ranks are consecutive. */
    size_t *node_sizes;
    ptrdiff_t *node_starts;
};

/* `ranks` maps the team's ranks to indices of `locations`. Free the hierarchy even after a failure. */
lmngr_status coll_hierarchy_build(struct coll_hierarchy *hierarchy, const struct coll_location *locations,
                                  const int *ranks, int size, int me);
void coll_hierarchy_free(struct coll_hierarchy *hierarchy);

/* The member of this rank's group at `level` that is `rank` or leads it, or -1 if none does. */
int coll_member_towards(const struct coll_hierarchy *hierarchy, int level, int rank);

static inline int coll_member(const struct bcol_group *group, int index)
{
    return group->members ? group->members[index] : index;
}

#endif
