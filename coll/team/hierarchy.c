#include "coll/team/hierarchy.h"

#include <stdlib.h>

static lmngr_status no_memory(int size)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the hierarchy of %d ranks; free some", size);
}

static bool is_one_node(const lmcoll_setup *setup, const int *ranks, int size)
{
    for (int rank = 1; setup->nodes > 1 && rank < size; rank++)
        if (setup->places[ranks[rank]].node != setup->places[ranks[0]].node)
            return false;
    return true;
}

/* `numbers` has a zero for each of the first team's nodes. The tables follow each other from `node_of` on. */
static void list_nodes(struct coll_hierarchy *hierarchy, const lmcoll_place *places, const int *ranks, int *numbers,
                       int *node_of, int most_nodes)
{
    struct bcol_layout *layout = &hierarchy->layout;
    int size = hierarchy->all.size, *leaders = node_of + size, *starts = leaders + most_nodes;
    layout->nodes = layout->largest_node = 0;
    for (int rank = 0; rank < size; rank++) {
        int *number = &numbers[places[ranks[rank]].node];
        if (*number == 0) {
            leaders[layout->nodes] = rank;
            *number = ++layout->nodes;
        }
        node_of[rank] = *number - 1;
        if (++starts[*number] > layout->largest_node)
            layout->largest_node = starts[*number];
    }
    hierarchy->leaders = (struct bcol_group){layout->nodes, node_of[hierarchy->all.me], leaders};
    hierarchy->node.size = starts[hierarchy->leaders.me + 1];
    for (int node = 0; node < layout->nodes; node++) {
        if (starts[node + 1] < layout->smallest_node)
            layout->smallest_node = starts[node + 1];
        starts[node + 1] += starts[node];
    }
    layout->leaders = leaders;
    layout->starts = starts;
}

lmngr_status coll_hierarchy_build(struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks,
                                  int size, int me)
{
    *hierarchy = (struct coll_hierarchy){.layout = {.nodes = 1, .smallest_node = size, .largest_node = size},
                                         .all = {size, me, NULL},
                                         .node = {size, me, NULL},
                                         .leaders.size = 1};
    if (is_one_node(setup, ranks, size))
        return LMNGR_OK;
    int most_nodes = setup->nodes < size ? setup->nodes : size;
    int *numbers = calloc((size_t)setup->nodes, sizeof *numbers);
    int *node_of = calloc((size_t)size + 2 * (size_t)most_nodes + 1, sizeof *node_of);
    hierarchy->layout.node_of = node_of;
    if (numbers && node_of)
        list_nodes(hierarchy, setup->places, ranks, numbers, node_of, most_nodes);
    int *members = numbers && node_of ? malloc((size_t)hierarchy->node.size * sizeof *members) : NULL;
    free(numbers);
    if (!(hierarchy->node.members = members))
        return no_memory(size);
    for (int rank = 0, count = 0; count < hierarchy->node.size; rank++) {
        if (rank == me)
            hierarchy->node.me = count;
        if (node_of[rank] == node_of[me])
            members[count++] = rank;
    }
    return LMNGR_OK;
}

void coll_hierarchy_free(struct coll_hierarchy *hierarchy)
{
    free((void *)hierarchy->layout.node_of);
    free((void *)hierarchy->layout.order);
    free((void *)hierarchy->node.members);
    free((void *)hierarchy->rail_group.members);
}

struct ordering {
    const struct coll_hierarchy *hierarchy;
    const lmcoll_place *places;
    const int *ranks;
};

/* The widest tier at which two ranks differ, and by how much; LMCOLL_DOMAINS stands for the node. */
static int difference(const struct ordering *ordering, int one, int other, int *tier)
{
    int gap = coll_node_of(ordering->hierarchy, one) - coll_node_of(ordering->hierarchy, other);
    for (*tier = LMCOLL_DOMAINS; gap == 0 && --*tier >= 0;)
        gap = ordering->places[ordering->ranks[one]].domains[*tier] -
              ordering->places[ordering->ranks[other]].domains[*tier];
    return gap;
}

static int by_place(const void *left, const void *right, void *ordering)
{
    int one = *(const int *)left, other = *(const int *)right, tier, gap = difference(ordering, one, other, &tier);
    return gap != 0 ? gap : one - other;
}

static int *order_ranks(struct ordering *ordering)
{
    int size = ordering->hierarchy->all.size, *order = malloc((size_t)size * sizeof *order);
    if (!order)
        return NULL;
    for (int rank = 0; rank < size; rank++)
        order[rank] = rank;
    qsort_r(order, (size_t)size, sizeof *order, by_place, ordering);
    return order;
}

lmngr_status coll_hierarchy_order(struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks)
{
    struct bcol_layout *layout = &hierarchy->layout;
    if (!layout->order && !(layout->order = order_ranks(&(struct ordering){hierarchy, setup->places, ranks})))
        return no_memory(hierarchy->all.size);
    while (layout->order[layout->position] != hierarchy->all.me)
        layout->position++;
    return LMNGR_OK;
}

/* Neighbours in the order first meet in the smallest domain that holds both. The team's own order is left alone, since
 * another thread may be building a schedule. */
lmngr_status coll_hierarchy_levels(const struct coll_hierarchy *hierarchy, const lmcoll_setup *setup, const int *ranks,
                                   int *levels)
{
    struct ordering ordering = {hierarchy, setup->places, ranks};
    int *order = order_ranks(&ordering);
    if (!order)
        return no_memory(hierarchy->all.size);
    unsigned joining = 0;
    for (int position = 1, tier; position < hierarchy->all.size; position++) {
        difference(&ordering, order[position - 1], order[position], &tier);
        while (++tier < LMCOLL_DOMAINS && setup->places[ranks[order[position]]].domains[tier] == LMCOLL_NO_DOMAIN)
            continue;
        joining |= 1U << tier;
    }
    free(order);
    *levels = __builtin_popcount(joining);
    return LMNGR_OK;
}

/* Lists a node's rail leaders: those that the module names if the team has them, and then any. */
static int choose_rail_leaders(const struct coll_hierarchy *hierarchy, const struct coll_context *context,
                               const int *ranks, int node, int *chosen)
{
    const struct bcol_layout *layout = &hierarchy->layout;
    const lmcoll_module *module = coll_module_of(context->network);
    int named[COLL_MOST_RAIL_LEADERS], count = 0;
    int wanted = !module->carriers ? 0
                                   : (int)lmi_min(module->carriers(context->network->endpoint,
                                                                   context->places[ranks[layout->leaders[node]]].node,
                                                                   named, COLL_MOST_RAIL_LEADERS),
                                                  COLL_MOST_RAIL_LEADERS);
    for (int turn = 0; turn <= wanted; turn++) {
        for (int i = layout->starts[node]; i < layout->starts[node + 1] && count < wanted; i++) {
            int rank = layout->order[i], earlier = 0;
            while (earlier < count && chosen[earlier] != rank)
                earlier++;
            if (earlier == count && (turn == wanted || context->places[ranks[rank]].local_rank == named[turn]))
                chosen[count++] = rank;
        }
    }
    return count;
}

lmngr_status coll_hierarchy_rail_leaders(struct coll_hierarchy *hierarchy, const struct coll_context *context,
                                         const int *ranks)
{
    if (hierarchy->rail_leader_count > 0)
        return LMNGR_OK;
    int nodes = hierarchy->layout.nodes, own_node = hierarchy->leaders.me, chosen[COLL_MOST_RAIL_LEADERS], turn = 0;
    int *rail_group = malloc((size_t)nodes * sizeof *rail_group);
    if (!rail_group)
        return no_memory(hierarchy->all.size);
    hierarchy->rail_group = (struct bcol_group){nodes, own_node, rail_group};
    int count = choose_rail_leaders(hierarchy, context, ranks, own_node, chosen);
    for (int i = 0; i < count; i++) {
        hierarchy->rail_leaders[i] = coll_index_in_node(hierarchy, chosen[i]);
        turn = chosen[i] == hierarchy->all.me ? i : turn;
    }
    for (int node = 0; node < nodes; node++) {
        int found = choose_rail_leaders(hierarchy, context, ranks, node, chosen);
        count = found < count ? found : count;
        rail_group[node] = turn < found ? chosen[turn] : -1;
    }
    hierarchy->rail_leader_count = count > 1 ? count : 1;
    return LMNGR_OK;
}

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

int coll_index_in_node(const struct coll_hierarchy *hierarchy, int rank)
{
    const struct bcol_group *node = &hierarchy->node;
    if (!node->members)
        return rank;
    return (int)((const int *)bsearch(&rank, node->members, (size_t)node->size, sizeof rank, by_value) - node->members);
}
