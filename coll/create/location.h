/* Where a rank runs, in terms that every other rank can compare with its own. */
#ifndef COLL_LOCATION_H
#define COLL_LOCATION_H

#include "lmngr/core/error.h"
#include <lmngr/bcol.h>

struct coll_location {
    uint64_t node;                    /* equal for ranks that can share memory */
    uint16_t is_guess;                /* /proc could not be read, so ranks of one node may seem apart */
    uint16_t domains[LMCOLL_DOMAINS]; /* LMCOLL_NO_DOMAIN where the rank is not bound inside one */
};

/* The processors that a rank really runs on, whatever layout it is told to assume. */
struct coll_cpus {
    uint32_t machine;
    uint16_t first, last, count;
    uint16_t quota;  /* the cores' worth of time that a cgroup allows; UINT16_MAX if none sets a limit */
    uint32_t cgroup; /* the inode of that one's folder, which is the same in every container */
};

/* `node_id` and `cpus` may be NULL, for the options' values. */
lmngr_status coll_locate(const char *node_id, const char *cpus, struct coll_location *location, struct coll_cpus *real);

#endif
