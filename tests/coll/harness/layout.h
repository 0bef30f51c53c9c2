/* Where ranks pretend to be, and the hierarchy that this should give. */
#ifndef HARNESS_LAYOUT_H
#define HARNESS_LAYOUT_H

#include "require.h"

enum machine {
    MACHINE_SMALL,    /* 16 cores: 2 to a cache, 4 to a NUMA node, 8 to a package */
    MACHINE_CHIPLETS, /* 2 packages of 8 caches of 8 cores */
    MACHINE_MESH      /* 2 packages of one cache of 56 cores */
};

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
    enum machine machine;
};

/* The value of HWLOC_SYNTHETIC. */
const char *machine_description(enum machine machine);

void layout_place(const struct layout *layout, enum machine machine, int size, uint64_t seed, struct place *places);

/* Compares lmcoll_team_query() with what the places of the team's ranks and LMNGR_TRANSPORTS call for. */
void layout_check(lmcoll_team *team, const struct place *places, const int *ranks, int size);

#endif
