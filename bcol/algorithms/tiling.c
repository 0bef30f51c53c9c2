#include "bcol/algorithms/tiling.h"

#include "lmngr/core/error.h"
#include <stdlib.h>

/* A member, and its parts below the level in hand and at it. */
struct holder {
    int member, subtree, child;
    struct bcol_fraction old, new;
};

static long compare(struct bcol_fraction a, struct bcol_fraction b)
{
    return (long)a.index * b.count - (long)b.index * a.count;
}

static int sign_of(long value)
{
    return (value > 0) - (value < 0);
}

static int by_middle_of_old_part(const void *left, const void *right)
{
    const struct holder *a = left, *b = right;
    if (a->subtree != b->subtree)
        return a->subtree - b->subtree;
    int order = sign_of((2L * a->old.index + 1) * b->old.count - (2L * b->old.index + 1) * a->old.count);
    return order != 0 ? order : a->child - b->child;
}

static int by_child_and_old_part(const void *left, const void *right)
{
    const struct holder *a = left, *b = right;
    return a->child != b->child ? a->child - b->child : a->old.index - b->old.index;
}

/* Counts the overlap of two parts, and lists it if there is a list. */
static int add_overlap(struct bcol_overlap *list, int count, int peer, struct bcol_fraction a, struct bcol_fraction b)
{
    struct bcol_fraction a_end = {a.index + 1, a.count}, b_end = {b.index + 1, b.count};
    const struct bcol_overlap overlap = {peer, compare(a, b) > 0 ? a : b, compare(a_end, b_end) < 0 ? a_end : b_end};
    if (compare(overlap.from, overlap.to) >= 0)
        return count;
    if (list)
        list[count] = overlap;
    return count + 1;
}

static void list_overlaps(struct bcol_tier *tier, const struct holder *holders, const struct holder *own)
{
    tier->giver_count = tier->taker_count = 0;
    for (const struct holder *other = holders; other < holders + own->new.count; other++) {
        tier->giver_count = add_overlap(tier->givers, tier->giver_count, other->member, other->old, own->new);
        tier->taker_count = add_overlap(tier->takers, tier->taker_count, other->member, other->new, own->old);
    }
}

/* `holders` are the members of this one's subtree. */
static bool add_tier(struct bcol_tiling *tiling, int level, struct holder *holders, struct holder own)
{
    struct bcol_tier *tier = &tiling->tiers[tiling->tier_count++];
    tier->level = level;
    qsort(holders, (size_t)own.new.count, sizeof *holders, by_child_and_old_part);
    list_overlaps(tier, holders, &own);
    if (!(tier->givers = calloc((size_t)(tier->giver_count + tier->taker_count) + 1, sizeof *tier->givers)))
        return false;
    tier->takers = tier->givers + tier->giver_count;
    list_overlaps(tier, holders, &own);
    return true;
}

static bool add_level(struct bcol_tiling *tiling, int level, struct holder *holders, int me)
{
    const struct bcol_tree *tree = &tiling->tree;
    for (struct holder *holder = holders; holder < holders + tree->size; holder++) {
        holder->subtree = bcol_subtree(tree, level, holder->member);
        holder->child = bcol_subtree(tree, level - 1, holder->member);
        holder->old = holder->new;
    }
    qsort(holders, (size_t)tree->size, sizeof *holders, by_middle_of_old_part);
    struct holder *own = holders;
    for (int first = 0, end; first < tree->size; first = end) {
        for (end = first + 1; end < tree->size && holders[end].subtree == holders[first].subtree;)
            end++;
        for (int i = first; i < end; i++) {
            holders[i].new = (struct bcol_fraction){i - first, end - first};
            tiling->order[i] = holders[i].member;
            own = holders[i].member == me ? &holders[i] : own;
        }
    }
    return own->new.count == own->old.count || add_tier(tiling, level, own - own->new.index, *own);
}

lmngr_status bcol_tiling_build(struct bcol_tiling *tiling, int me)
{
    size_t size = (size_t)tiling->tree.size;
    struct holder *holders = calloc(size, sizeof *holders);
    tiling->order = calloc(size, sizeof *tiling->order);
    bool built = holders && tiling->order;
    for (size_t member = 0; built && member < size; member++)
        holders[member] = (struct holder){.member = (int)member, .new = {0, 1}};
    for (int level = 0; built && level < tiling->tree.levels; level++)
        built = add_level(tiling, level, holders, me);
    free(holders);
    return built ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to share work among %zu ranks; free some", size);
}

void bcol_tiling_free(struct bcol_tiling *tiling)
{
    bcol_tree_free(&tiling->tree);
    free(tiling->order);
    for (int i = 0; i < tiling->tier_count; i++)
        free(tiling->tiers[i].givers);
}
