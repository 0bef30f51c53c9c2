/* Which ports and addresses to use, as functions of plain data. */
#ifndef NET_VERBS_CHOOSE_H
#define NET_VERBS_CHOOSE_H

#include "net/driver/address.h"
#include <infiniband/verbs.h>

/* One port of one device. */
struct verbs_candidate {
    char device[IBV_SYSFS_NAME_MAX];
    uint8_t port;
    struct ibv_port_attr attr;
    struct ibv_gid_entry *gids;
    size_t gid_count;
    const char *unfit; /* why its device cannot be used, or NULL */
};

struct verbs_choice {
    const struct verbs_candidate *candidate;
    const struct ibv_gid_entry *gid;
};

/* Applies LMNGR_VERBS_DEVICES and LMNGR_VERBS_GID_INDEX, given as text, to the candidates. Rail i of one rank talks
 * to rail i of another, so the order is that of `devices`, or else of the names, and never depends on the rank.
 * Gives LMNGR_ERR_ARG for a bad value, and LMNGR_ERR_UNSUPPORTED if nothing was asked for and nothing will do. */
lmngr_status net_verbs_choose(const struct verbs_candidate *candidates, size_t count, const char *devices,
                              const char *gid_indices, struct verbs_choice rails[NET_MOST_RAILS], unsigned *rail_count);

enum { VERBS_AUTO = -1 };

/* The index of the partition `wanted`, or with VERBS_AUTO of any; as a full member if possible. -1 if there is none. */
int net_verbs_choose_pkey(const uint16_t *table, int len, int wanted);

uint8_t net_verbs_traffic_class(const struct ibv_gid_entry *gid, int wanted);

#endif
