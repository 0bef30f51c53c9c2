#include "bcol/tree.h"

#include "lmngr/core/error.h"
#include <stdlib.h>

/* A group of more than LARGEST_GROUP is split into groups of at most USUAL_GROUP. */
enum { USUAL_GROUP = 8, LARGEST_GROUP = 10 };

/* A subtree's leader, and what it must share with others to join them at the tier in hand. */
struct leader {
    int key, member;
};

static int by_key_and_member(const void *left, const void *right)
{
    const struct leader *a = left, *b = right;
    return a->key != b->key ? a->key - b->key : a->member - b->member;
}

/* Joins leaders of equal keys, and keeps those that still lead. False if memory ran out. */
static bool add_level(struct bcol_tree *tree, struct leader *leaders, int *count, bool splits)
{
    int *subtrees = tree->subtrees[tree->levels];
    if (!subtrees && !(subtrees = tree->subtrees[tree->levels] = calloc((size_t)tree->size, sizeof *subtrees)))
        return false;
    int kept = 0;
    for (int first = 0, end; first < *count; first = end) {
        for (end = first + 1; end < *count && leaders[end].key == leaders[first].key;)
            end++;
        int size = end - first, groups = splits && size > LARGEST_GROUP ? (size - 1) / USUAL_GROUP + 1 : 1;
        for (int group = 0; group < groups; group++) {
            int from = first + size * group / groups, to = first + size * (group + 1) / groups;
            for (int i = from; i < to; i++)
                subtrees[leaders[i].member] = leaders[from].member;
            leaders[kept++] = leaders[from];
        }
    }
    for (int member = 0; member < tree->size; member++)
        subtrees[member] = subtrees[bcol_subtree(tree, tree->levels - 1, member)];
    tree->levels += kept < *count;
    *count = kept;
    return true;
}

static bool add_tier(struct bcol_tree *tree, struct leader *leaders, int *count, bool splits)
{
    qsort(leaders, (size_t)*count, sizeof *leaders, by_key_and_member);
    /* Levels are kept in hand for the tiers above. */
    for (int before = 0; *count != before && *count > 1;) {
        before = *count;
        if (!add_level(tree, leaders, count, splits && tree->levels < BCOL_TREE_LEVELS - LMCOLL_DOMAINS - 2))
            return false;
    }
    return true;
}

lmngr_status bcol_tree_build(struct bcol_tree *tree, int size, const lmcoll_place *places, const int *ranks,
                             const int *members)
{
    *tree = (struct bcol_tree){.size = size};
    struct leader *leaders = calloc((size_t)size, sizeof *leaders);
    bool built = leaders != NULL;
    for (int member = 0; built && member < size; member++)
        leaders[member].member = member;
    for (int tier = places ? 0 : LMCOLL_DOMAINS, count = size; built && tier <= LMCOLL_DOMAINS; tier++) {
        for (struct leader *leader = leaders; leader < leaders + count; leader++) {
            int member = leader->member;
            int domain = tier < LMCOLL_DOMAINS ? places[ranks[members ? members[member] : member]].domains[tier] : 0;
            /* An unbound rank stays alone until a wider tier holds it. */
            leader->key = domain == LMCOLL_NO_DOMAIN ? LMCOLL_NO_DOMAIN + member : domain;
        }
        built = add_tier(tree, leaders, &count, places != NULL);
    }
    free(leaders);
    return built ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the tree of %d ranks; free some", size);
}

void bcol_tree_free(struct bcol_tree *tree)
{
    for (int level = 0; level < BCOL_TREE_LEVELS; level++)
        free(tree->subtrees[level]);
}

static int count_subtrees(const struct bcol_tree *tree, int level)
{
    int count = 0;
    for (int member = 0; member < tree->size; member++)
        count += bcol_subtree(tree, level, member) == member;
    return count;
}

int bcol_tree_top(const struct bcol_tree *tree, int most)
{
    int top = tree->levels - 1;
    while (top > 0 && count_subtrees(tree, top - 2) <= most)
        top--;
    return top;
}
