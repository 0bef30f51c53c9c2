/* A node's ranks as a tree: by last-level cache, NUMA node and package, with large groups split. */
#ifndef BCOL_TREE_H
#define BCOL_TREE_H

#include "bcol/task.h"

enum { BCOL_TREE_LEVELS = 12 };

/* A subtree is named by its lowest member, which leads it. Every level joins some, and the last joins all. */
struct bcol_tree {
    int size, levels;
    int *subtrees[BCOL_TREE_LEVELS]; /* by member */
};

/* Member i is at places[ranks[members[i]]], where `members` may be NULL. Without `places` the tree has one level.
 * Free it even after a failure. */
lmngr_status bcol_tree_build(struct bcol_tree *tree, int size, const lmcoll_place *places, const int *ranks,
                             const int *members);
void bcol_tree_free(struct bcol_tree *tree);

/* The lowest level that could join all members at once with at most `most` children; or else the last. */
int bcol_tree_top(const struct bcol_tree *tree, int most);

/* Below level 0, each member is a subtree of its own. */
BCOL_INLINE int bcol_subtree(const struct bcol_tree *tree, int level, int member)
{
    return level < 0 ? member : tree->subtrees[level][member];
}

/* The lowest level at which two members are in one subtree. */
BCOL_INLINE int bcol_meeting_level(const struct bcol_tree *tree, int one, int other)
{
    int level = 0;
    while (tree->subtrees[level][one] != tree->subtrees[level][other])
        level++;
    return level;
}

#endif
