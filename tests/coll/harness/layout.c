#include "layout.h"

#include "wire.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum tier { CACHE, NUMA_NODE, PACKAGE, NODE, NETWORK };

static const struct {
    const char *description;
    int cores[NODE + 1]; /* in one of each tier */
} machines[] = {[MACHINE_SMALL] = {"package:2 numa:2 l3:2 core:2 pu:1", {2, 4, 8, 16}},
                [MACHINE_CHIPLETS] = {"package:2 numa:1 l3:8 core:8 pu:1", {8, 64, 64, 128}},
                [MACHINE_MESH] = {"package:2 numa:1 l3:1 core:56 pu:1", {56, 56, 56, 112}}};

const char *machine_description(enum machine machine)
{
    return machines[machine].description;
}

static int read_node_sizes(const char *list, int size, int *sizes)
{
    int nodes = 0;
    char *rest = (char *)list;
    for (int left = size; left > 0; left -= sizes[nodes++]) {
        long wanted = list ? strtol(rest, &rest, 10) : size;
        REQUIRE(wanted > 0, "\"%s\" is no list of node sizes, such as 3,1,2", list);
        sizes[nodes] = wanted < left ? (int)wanted : left;
        if (list)
            rest = *rest ? rest + 1 : (char *)list;
    }
    return nodes;
}

static void bind_rank(enum binding binding, int local_rank, uint64_t *seed, struct place *place)
{
    const int *cores = machines[place->machine].cores;
    const int widths[] = {1, 1, 1, cores[CACHE], cores[NUMA_NODE], cores[PACKAGE], cores[NODE]};
    place->cpus = binding == BIND_NONE ? cores[NODE] : binding == BIND_MIXED ? PICK(seed, widths) : 1;
    int cpu = binding == BIND_PACKED ? local_rank % cores[NODE] : (int)draw(seed, (size_t)cores[NODE]);
    place->first_cpu = cpu - cpu % place->cpus;
}

void layout_place(const struct layout *layout, enum machine machine, int size, uint64_t seed, struct place *places)
{
    int sizes[MOST_RANKS] = {0}, filled[MOST_RANKS] = {0}, order[MOST_RANKS];
    int nodes = read_node_sizes(layout->nodes, size, sizes);
    shuffle(order, size, &seed);
    for (int i = 0, node = 0; i < size; i++) {
        while (filled[node % nodes] == sizes[node % nodes])
            node++;
        struct place *place = &places[layout->order == ORDER_SHUFFLED ? order[i] : i];
        place->node = node % nodes;
        place->machine = machine;
        bind_rank(layout->binding, filled[place->node]++, &seed, place);
        node += layout->order == ORDER_CYCLIC;
    }
}

static bool is_allowed(const char *transport)
{
    const char *allowed = getenv("LMNGR_TRANSPORTS");
    return !allowed || strstr(allowed, transport);
}

static bool share(const struct place *a, const struct place *b, enum tier tier)
{
    if (tier == NETWORK)
        return true;
    int span = machines[a->machine].cores[tier];
    return a->node == b->node && a->cpus <= span && b->cpus <= span && a->first_cpu / span == b->first_cpu / span;
}

static int count_groups(const struct place *places, const int *ranks, int size, enum tier tier)
{
    if (tier != NETWORK && !is_allowed("shm"))
        return size;
    int groups = 0;
    for (int i = 0; i < size; i++) {
        int earlier = 0;
        while (earlier < i && !share(&places[ranks[earlier]], &places[ranks[i]], tier))
            earlier++;
        groups += earlier == i;
    }
    return groups;
}

void layout_check(lmcoll_team *team, const struct place *places, const int *ranks, int size)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    int nodes = count_groups(places, ranks, size, NODE), levels = 0, below = size;
    for (enum tier tier = CACHE; tier <= NETWORK; tier++) {
        int groups = count_groups(places, ranks, size, tier);
        levels += groups < below;
        below = groups;
    }
    bool by_verbs = is_allowed("verbs") && (!is_allowed("p2p") || strstr(info.transports, "verbs"));
    const char *network = by_verbs ? "verbs" : is_allowed("p2p") ? "p2p" : is_allowed("ofi") ? "ofi" : "tcp";
    char transports[32];
    snprintf(transports, sizeof transports, "%s%s%s", nodes < size ? "shm" : "", nodes < size && nodes > 1 ? "," : "",
             nodes > 1 ? network : "");
    REQUIRE(info.size == size && info.nodes == nodes && info.levels == levels && !strcmp(info.transports, transports),
            "the team has %d ranks, %d nodes, %d levels and \"%s\", not %d, %d, %d and \"%s\"; its notes: %s",
            info.size, info.nodes, info.levels, info.transports, size, nodes, levels, transports, info.notes);
}
