/* The machine as hwloc sees it, loaded once for the process. */
#ifndef LMI_TOPOLOGY_H
#define LMI_TOPOLOGY_H

#include "lmngr/core/error.h"
#include <hwloc.h>

/* Shared and read-only. It includes what the cgroup forbids, so every process of a node sees the same objects, and
 * leaves out I/O devices, which are slow to find. hwloc's own variables, such as HWLOC_SYNTHETIC, apply. */
LMI_SHARED lmngr_status lmi_topology(hwloc_topology_t *topology);

#endif
