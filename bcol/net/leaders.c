/* A long vector leaves a node through one rank for each rail, its rail leader. The choice follows only from what all
 * ranks share, since it shapes the order of a reduction. */
#include "bcol/net/state.h"

#include <stdlib.h>
#include <string.h>

static bool is_leader(const struct rail_leaders *leaders, int rank)
{
    for (unsigned rail = 0; rail < leaders->count; rail++)
        if (leaders->local_ranks[rail] == rank)
            return true;
    return false;
}

struct rail_leaders bcol_net_match_rails(const int16_t *rail_numa_nodes, unsigned rails, const int16_t *rank_numa_nodes,
                                         int ranks)
{
    struct rail_leaders leaders = {.count = (unsigned)lmi_min(lmi_min(rails, NET_MOST_RAILS), (size_t)ranks)};
    memset(leaders.local_ranks, -1, sizeof leaders.local_ranks);
    for (int near = 1; near >= 0; near--)
        for (unsigned rail = 0; rail < leaders.count; rail++)
            for (int rank = 0; rank < ranks && leaders.local_ranks[rail] < 0; rank++)
                if ((!near || (rail_numa_nodes[rail] >= 0 && rank_numa_nodes[rank] == rail_numa_nodes[rail])) &&
                    !is_leader(&leaders, rank))
                    leaders.local_ranks[rail] = rank;
    return leaders;
}

static const struct rank_record *record_of(const struct net_endpoint *endpoint, const char *records, int rank)
{
    return (const void *)(records + (size_t)rank * endpoint->record_len);
}

/* A rail's leader keeps to it. Other ranks take turns among the rails near them. */
static void choose_home_rail(struct net_endpoint *endpoint, const struct rank_record *first, int numa_node)
{
    const lmcoll_place *place = &endpoint->setup->places[endpoint->setup->rank];
    const struct rail_leaders *leaders = &endpoint->rail_leaders[place->node];
    int numa_nodes[NET_MOST_RAILS];
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        numa_nodes[rail] = first->rail_numa_nodes[rail];
    unsigned home = net_nearest(numa_nodes, first->rails, numa_node, place->local_rank);
    endpoint->has_leader_for_each_rail = leaders->count == first->rails;
    for (unsigned rail = 0; endpoint->has_leader_for_each_rail && rail < leaders->count; rail++)
        home = leaders->local_ranks[rail] == place->local_rank ? rail : home;
    net_lock(endpoint->agent);
    net_set_home_rail(endpoint->agent, NET_VERBS, home);
    net_unlock(endpoint->agent);
}

/* `starts` has a zero for each node and one more, and `numa_nodes` room for each rank. */
static void match_all(struct net_endpoint *endpoint, const char *records, int *starts, int16_t *numa_nodes)
{
    const lmcoll_setup *setup = endpoint->setup;
    for (int rank = 0; rank < setup->size; rank++)
        starts[setup->places[rank].node + 1]++;
    for (int node = 0; node < setup->nodes; node++)
        starts[node + 1] += starts[node];
    for (int rank = 0; rank < setup->size; rank++)
        numa_nodes[starts[setup->places[rank].node] + setup->places[rank].local_rank] =
            record_of(endpoint, records, rank)->numa_node;
    for (int rank = 0; rank < setup->size; rank++) {
        const struct rank_record *first = record_of(endpoint, records, rank);
        int node = setup->places[rank].node;
        if (setup->places[rank].local_rank != 0)
            continue;
        endpoint->rail_leaders[node] = bcol_net_match_rails(first->rail_numa_nodes, first->rails,
                                                            numa_nodes + starts[node], starts[node + 1] - starts[node]);
        if (node == setup->places[setup->rank].node)
            choose_home_rail(endpoint, first, record_of(endpoint, records, setup->rank)->numa_node);
    }
}

lmngr_status bcol_net_choose_leaders(struct net_endpoint *endpoint, const char *records)
{
    const lmcoll_setup *setup = endpoint->setup;
    int16_t *numa_nodes = calloc((size_t)setup->size, sizeof *numa_nodes);
    int *starts = calloc((size_t)setup->nodes + 1, sizeof *starts);
    endpoint->rail_leaders = calloc((size_t)setup->nodes, sizeof *endpoint->rail_leaders);
    bool has_memory = numa_nodes && starts && endpoint->rail_leaders;
    if (has_memory)
        match_all(endpoint, records, starts, numa_nodes);
    free(numa_nodes);
    free(starts);
    return has_memory ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks", setup->size);
}

size_t bcol_net_carriers(lmcoll_endpoint *base, int node, int *local_ranks, size_t room)
{
    const struct rail_leaders *all = ((struct net_endpoint *)base)->rail_leaders;
    size_t count = all ? lmi_min(all[node].count, room) : 0;
    for (size_t i = 0; i < count; i++)
        local_ranks[i] = all[node].local_ranks[i];
    return count;
}
