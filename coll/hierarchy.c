#include "coll/hierarchy.h"

#include <stdlib.h>
#include <string.h>

enum { NODE_TIER = COLL_DOMAINS, NETWORK_TIER };

/* A rank that still leads, and what it must share with others to join their group at the tier in hand. */
struct candidate {
    uint64_t node;
    int key, rank;
};

static bool in_one_group(const struct candidate *a, const struct candidate *b)
{
    return a->node == b->node && a->key == b->key;
}

static int by_group_and_rank(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    if (a->node != b->node)
        return a->node < b->node ? -1 : 1;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : a->rank - b->rank;
}

static void sort_candidates(struct candidate *candidates, int count)
{
    for (int i = 1; i < count; i++) {
        if (by_group_and_rank(&candidates[i - 1], &candidates[i]) > 0) {
            qsort(candidates, (size_t)count, sizeof *candidates, by_group_and_rank);
            return;
        }
    }
}

static struct candidate candidate_at(int tier, const struct coll_location *location, int rank)
{
    if (tier >= NODE_TIER)
        return (struct candidate){tier == NODE_TIER ? location->node : 0, 0, rank};
    /* An unbound rank stays alone until a wider tier holds it. */
    uint16_t domain = location->domains[tier];
    return (struct candidate){location->node, domain == COLL_NO_DOMAIN ? COLL_NO_DOMAIN + rank : domain, rank};
}

/* Keeps the group if `me` is in it. False if memory ran out. */
static bool keep_if_mine(struct bcol_group *group, const struct candidate *members, int size, int me)
{
    int index = 0;
    while (index < size && members[index].rank != me)
        index++;
    if (index >= size)
        return true;
    int *ranks = malloc((size_t)size * sizeof *ranks);
    for (int i = 0; ranks && i < size; i++)
        ranks[i] = members[i].rank;
    *group = (struct bcol_group){size, index, ranks};
    return ranks != NULL;
}

/* Forms one level's groups from sorted candidates, and keeps only their leaders. */
static bool form_groups(struct coll_hierarchy *hierarchy, struct candidate *candidates, int *count)
{
    int leaders = 0, level = hierarchy->levels;
    for (int first = 0, end; first < *count; first = end) {
        for (end = first + 1; end < *count && in_one_group(&candidates[first], &candidates[end]); end++) {
            hierarchy->leader[candidates[end].rank] = candidates[first].rank;
            hierarchy->last_level[candidates[end].rank] = (uint8_t)level;
        }
        if (end - first > 1 &&
            !keep_if_mine(&hierarchy->groups[level], candidates + first, end - first, hierarchy->all.me))
            return false;
        candidates[leaders++] = candidates[first];
    }
    hierarchy->levels += leaders < *count;
    *count = leaders;
    return true;
}

static bool form_levels(struct coll_hierarchy *hierarchy, struct candidate *candidates,
                        const struct coll_location *locations, const int *ranks)
{
    int count = hierarchy->all.size, on_node = 0;
    uint64_t own_node = locations[ranks[hierarchy->all.me]].node;
    for (int rank = 0; rank < count; rank++)
        if (locations[ranks[rank]].node == own_node)
            candidates[on_node++].rank = rank;
    if (!keep_if_mine(&hierarchy->node, candidates, on_node, hierarchy->all.me))
        return false;

    for (int rank = 0; rank < count; rank++)
        candidates[rank].rank = rank;
    memset(hierarchy->last_level, COLL_MAX_LEVELS, (size_t)count);
    for (int tier = 0; tier <= NETWORK_TIER; tier++) {
        hierarchy->nodes = count;
        for (int i = 0; i < count; i++)
            candidates[i] = candidate_at(tier, &locations[ranks[candidates[i].rank]], candidates[i].rank);
        sort_candidates(candidates, count);
        if (!form_groups(hierarchy, candidates, &count))
            return false;
    }
    return true;
}

static bool list_consecutive_nodes(struct coll_hierarchy *hierarchy, const struct coll_location *locations,
                                   const int *ranks)
{
    int size = hierarchy->all.size, runs = 1;
    for (int rank = 1; rank < size; rank++)
        runs += locations[ranks[rank]].node != locations[ranks[rank - 1]].node;
    if (runs != hierarchy->nodes || runs == 1 || runs == size)
        return true;
    hierarchy->node_sizes = calloc((size_t)runs, sizeof *hierarchy->node_sizes);
    hierarchy->node_starts = calloc((size_t)runs, sizeof *hierarchy->node_starts);
    if (!hierarchy->node_sizes || !hierarchy->node_starts)
        return false;
    for (int rank = 0, node = 0; rank < size; rank++) {
        if (rank > 0 && locations[ranks[rank]].node != locations[ranks[rank - 1]].node)
            hierarchy->node_starts[++node] = rank;
        hierarchy->node_sizes[node]++;
    }
    return true;
}

static bool all_alike(const struct coll_location *locations, const int *ranks, int size)
{
    const struct coll_location *first = &locations[ranks[0]];
    for (int rank = 1; rank < size; rank++) {
        const struct coll_location *other = &locations[ranks[rank]];
        if (other->node != first->node || memcmp(other->domains, first->domains, sizeof first->domains) != 0)
            return false;
    }
    return true;
}

lmngr_status coll_hierarchy_build(struct coll_hierarchy *hierarchy, const struct coll_location *locations,
                                  const int *ranks, int size, int me)
{
    *hierarchy = (struct coll_hierarchy){.nodes = 1, .all = {size, me, NULL}};
    if (all_alike(locations, ranks, size)) {
        hierarchy->levels = size > 1;
        hierarchy->node = hierarchy->groups[0] = hierarchy->all;
        return LMNGR_OK;
    }
    struct candidate *candidates = malloc((size_t)size * sizeof *candidates);
    hierarchy->leader = malloc((size_t)size * sizeof *hierarchy->leader);
    hierarchy->last_level = malloc((size_t)size);
    bool built = candidates && hierarchy->leader && hierarchy->last_level &&
                 form_levels(hierarchy, candidates, locations, ranks) &&
                 list_consecutive_nodes(hierarchy, locations, ranks);
    free(candidates);
    return built ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the hierarchy of %d ranks; free some", size);
}

void coll_hierarchy_free(struct coll_hierarchy *hierarchy)
{
    for (int level = 0; level < COLL_MAX_LEVELS; level++)
        free((void *)hierarchy->groups[level].members);
    free((void *)hierarchy->node.members);
    free(hierarchy->leader);
    free(hierarchy->last_level);
    free(hierarchy->node_sizes);
    free(hierarchy->node_starts);
}

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

int coll_member_towards(const struct coll_hierarchy *hierarchy, int level, int rank)
{
    while (hierarchy->last_level[rank] < level)
        rank = hierarchy->leader[rank];
    const struct bcol_group *group = &hierarchy->groups[level];
    const int *member = bsearch(&rank, group->members, (size_t)group->size, sizeof rank, by_value);
    return member ? (int)(member - group->members) : -1;
}
