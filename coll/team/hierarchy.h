/* How a team's ranks lie on nodes. Each node's lowest rank leads it. Within a node, see bcol/tree.h. */
#ifndef COLL_HIERARCHY_H
#define COLL_HIERARCHY_H

#include "bcol/algorithms/round.h"
#include "coll/team/context.h"

enum { COLL_MOST_RAIL_LEADERS = 8 };

struct coll_hierarchy {
    /* With one node it has no tables of nodes, and `order` is there only after coll_hierarchy_order(). */
    struct bcol_layout layout;
    struct bcol_group all, node, leaders; /* `leaders.me` is this rank's node, whether or not it leads that */

    /* The ranks that take a long allreduce's segments over the network, in turn. See coll_hierarchy_rail_leaders(). */
    int rail_leader_count;
    int rail_leaders[COLL_MOST_RAIL_LEADERS]; /* members of `node` */
    struct bcol_group rail_group; /* of a rail leader: those of the other nodes that take the same segments */
};

/* `ranks` maps the team's ranks to the first team's. Free the hierarchy even after a failure. */
lmngr_status coll_hierarchy_build(struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks,
                                  int size, int me);
void coll_hierarchy_free(struct coll_hierarchy *hierarchy);

/* What only some schedules need. The second needs the first. */
lmngr_status coll_hierarchy_order(struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks);
lmngr_status coll_hierarchy_rail_leaders(struct coll_hierarchy *hierarchy, const struct coll_context *context,
                                         const int *ranks);

/* How many of cache, NUMA node, package, node and network join ranks that nothing smaller has. */
lmngr_status coll_hierarchy_levels(const struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks,
                                   int *levels);

static inline int coll_member(const struct bcol_group *group, int index)
{
    return group->members ? group->members[index] : index;
}

static inline int coll_node_of(const struct coll_hierarchy *hierarchy, int rank)
{
    return hierarchy->layout.node_of ? hierarchy->layout.node_of[rank] : 0;
}

/* Of a rank of this node. */
int coll_index_in_node(const struct coll_hierarchy *hierarchy, int rank);

#endif
