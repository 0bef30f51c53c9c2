/* Where ranks pretend to be, and the hierarchy that this should give. */
#ifndef HARNESS_LAYOUT_H
#define HARNESS_LAYOUT_H

#include "require.h"

/* A node of 16 cores: 2 to a cache, 4 to a NUMA node, 8 to a package. */
#define SYNTHETIC_MACHINE "package:2 numa:2 l3:2 core:2 pu:1"

enum order { ORDER_BLOCK, ORDER_CYCLIC, ORDER_SHUFFLED };

/* Packed fills cores in order, scattered takes any, and mixed also has ranks bound widely or not at all. */
enum binding { BIND_NONE, BIND_PACKED, BIND_SCATTERED, BIND_MIXED };

struct layout {
    const char *nodes; /* ranks on each node, such as "3,1,2", repeated as needed; NULL for one node */
    enum order order;
    enum binding binding;
};

struct place {
    int node;
    int first_cpu, cpus;
};

void layout_place(const struct layout *layout, int size, uint64_t seed, struct place *places);

/* Compares lmcoll_team_query() with what the places of the team's ranks and LMNGR_TRANSPORTS call for. */
void layout_check(lmcoll_team *team, const struct place *places, const int *ranks, int size);

#endif
