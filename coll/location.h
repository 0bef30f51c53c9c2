/* Where a rank runs, in terms that every other rank can compare with its own. */
#ifndef COLL_LOCATION_H
#define COLL_LOCATION_H

#include "lmngr/core/error.h"

/* Last-level cache, NUMA node and package, the smaller first. */
enum { COLL_DOMAINS = 3, COLL_NO_DOMAIN = UINT16_MAX };

struct coll_location {
    uint64_t node;                  /* equal for ranks that can share memory */
    uint16_t is_guess;              /* /proc could not be read, so ranks of one node may seem apart */
    uint16_t domains[COLL_DOMAINS]; /* COLL_NO_DOMAIN where the rank is not bound inside one */
};

/* The processors that a rank really runs on, whatever layout it is told to assume. */
struct coll_cpus {
    uint32_t machine;
    uint16_t first, last, count;
};

/* `node_id` and `cpus` may be NULL, for the options' values. */
lmngr_status coll_locate(const char *node_id, const char *cpus, struct coll_location *location, struct coll_cpus *real);

/* The cores' worth of time that this process's cgroup may use; SIZE_MAX if it has no quota. */
size_t coll_cpu_quota(void);

#endif
