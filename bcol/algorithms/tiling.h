/* Who holds which part of a vector at each level of a tree.
 *
 * The members of a subtree share the vector out evenly. Their order interleaves the children's, so that in a regular
 * tree a member's part lies inside the one that it held a level below, and it meets one member of each other child. In
 * a part-filled tree it meets a few. */
#ifndef BCOL_TILING_H
#define BCOL_TILING_H

#include "bcol/tree.h"

/* The point index / count of the way along the vector. */
struct bcol_fraction {
    int index, count;
};

/* What one member's part below a level has in common with another's at that level. */
struct bcol_overlap {
    int peer;
    struct bcol_fraction from, to;
};

struct bcol_tier {
    int level;
    /* With this member's new part: the old parts, child by child. With its old part: the new parts. */
    struct bcol_overlap *givers, *takers;
    int giver_count, taker_count;
};

struct bcol_tiling {
    struct bcol_tree tree;
    int *order; /* the members by their parts at the top */
    int tier_count;
    struct bcol_tier tiers[BCOL_TREE_LEVELS]; /* the levels at which this member's subtree grows */
};

/* The caller has zeroed the tiling and built its tree. Free it even after a failure. */
lmngr_status bcol_tiling_build(struct bcol_tiling *tiling, int me);
void bcol_tiling_free(struct bcol_tiling *tiling);

#endif
