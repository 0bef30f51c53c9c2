/* A treap: a search tree by (start, end, address of the node), and a heap by a hash of that address. */
#include "lmngr/core/ranges.h"

static uint64_t priority(const struct lmi_range *range)
{
    uint64_t bits = (uintptr_t)range * 0x9e3779b97f4a7c15U;
    return (bits ^ bits >> 32) * 0xd6e8feb86659fd93U;
}

static bool precedes(const struct lmi_range *a, const struct lmi_range *b)
{
    if (a->start != b->start)
        return a->start < b->start;
    return a->end != b->end ? a->end < b->end : (uintptr_t)a < (uintptr_t)b;
}

static struct lmi_range *measured(struct lmi_range *tree)
{
    tree->reach = tree->end;
    if (tree->left)
        tree->reach = lmi_max(tree->reach, tree->left->reach);
    if (tree->right)
        tree->reach = lmi_max(tree->reach, tree->right->reach);
    return tree;
}

static void split(struct lmi_range *tree, const struct lmi_range *at, struct lmi_range **low, struct lmi_range **high)
{
    if (!tree) {
        *low = *high = NULL;
    } else if (precedes(tree, at)) {
        split(tree->right, at, &tree->right, high);
        *low = measured(tree);
    } else {
        split(tree->left, at, low, &tree->left);
        *high = measured(tree);
    }
}

static struct lmi_range *joined(struct lmi_range *low, struct lmi_range *high)
{
    if (!low || !high)
        return low ? low : high;
    if (priority(low) > priority(high)) {
        low->right = joined(low->right, high);
        return measured(low);
    }
    high->left = joined(low, high->left);
    return measured(high);
}

static struct lmi_range *with(struct lmi_range *tree, struct lmi_range *range)
{
    if (!tree || priority(range) > priority(tree)) {
        split(tree, range, &range->left, &range->right);
        return measured(range);
    }
    struct lmi_range **side = precedes(range, tree) ? &tree->left : &tree->right;
    *side = with(*side, range);
    return measured(tree);
}

static struct lmi_range *without(struct lmi_range *tree, const struct lmi_range *range)
{
    if (tree == range)
        return joined(tree->left, tree->right);
    struct lmi_range **side = precedes(range, tree) ? &tree->left : &tree->right;
    *side = without(*side, range);
    return measured(tree);
}

static struct lmi_range *first_overlap(struct lmi_range *tree, uintptr_t start, uintptr_t end,
                                       const struct lmi_range *after)
{
    for (; tree && tree->reach > start; tree = tree->right) {
        if (after && !precedes(after, tree))
            continue;
        struct lmi_range *found = first_overlap(tree->left, start, end, after);
        if (found || tree->start >= end)
            return found;
        if (tree->end > start)
            return tree;
    }
    return NULL;
}

void lmi_ranges_insert(struct lmi_ranges *set, struct lmi_range *range)
{
    set->root = with(set->root, range);
}

void lmi_ranges_remove(struct lmi_ranges *set, struct lmi_range *range)
{
    set->root = without(set->root, range);
}

struct lmi_range *lmi_ranges_next(const struct lmi_ranges *set, uintptr_t start, uintptr_t end,
                                  const struct lmi_range *after)
{
    return first_overlap(set->root, start, end, after);
}
