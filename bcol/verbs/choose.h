/* Which ports and GIDs to use, as functions of plain data. */
#ifndef BCOL_VERBS_CHOOSE_H
#define BCOL_VERBS_CHOOSE_H

#include "lmngr/core/error.h"
#include <infiniband/verbs.h>

enum { VERBS_MAX_RAILS = 8 };

/* One port of one device. */
struct verbs_candidate {
    char device[IBV_SYSFS_NAME_MAX];
    uint8_t port;
    struct ibv_port_attr attr;
    struct ibv_gid_entry *gids;
    size_t gid_count;
};

struct verbs_choice {
    const struct verbs_candidate *candidate;
    const struct ibv_gid_entry *gid;
};

/* Applies LMNGR_VERBS_DEVICES and LMNGR_VERBS_GID_INDEX, given as text, to the candidates. Rail i of one rank talks
 * to rail i of another, so the order is that of `devices`, or else of the names, and never depends on the rank.
 * Gives LMNGR_ERR_ARG for a bad value, and LMNGR_ERR_UNSUPPORTED if nothing was asked for and nothing will do. */
lmngr_status bcol_verbs_choose(const struct verbs_candidate *candidates, size_t count, const char *devices,
                               const char *gid_indices, struct verbs_choice rails[VERBS_MAX_RAILS],
                               unsigned *rail_count);

/* Lists 0..count-1, the rails on NUMA node `here` first. */
void bcol_verbs_nearest_first(const int *numa_nodes, unsigned count, int here, uint8_t *order);

#endif
