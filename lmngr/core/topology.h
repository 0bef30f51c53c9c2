/* The machine as hwloc sees it, read once for the process. Only these facts are kept, because a topology that lived on
 * would fix hwloc's plugins and settings for the program too. */
#ifndef LMI_TOPOLOGY_H
#define LMI_TOPOLOGY_H

#include "lmngr/core/error.h"
#include <hwloc.h>

/* An L3 cache, a NUMA node or a package. */
struct lmi_domain {
    unsigned os_index;
    hwloc_bitmap_t cpus;
    uint64_t memory; /* these two are for NUMA nodes */
    bool allowed;
};

struct lmi_domains {
    size_t count;
    struct lmi_domain *at; /* by hwloc's logical index */
};

struct lmi_machine {
    struct lmi_domains caches, nodes, packages;
    int *distances; /* from nodes.at[i] to nodes.at[j] at i * nodes.count + j, where 10 is local */
    bool real;      /* false for a synthetic one, on which nothing is bound */
};

/* Shared and read-only. It includes what the cgroup forbids, so every process of a node sees the same domains. hwloc's
 * own variables, such as HWLOC_SYNTHETIC, apply. */
LMI_SHARED lmngr_status lmi_machine(const struct lmi_machine **machine);

#endif
