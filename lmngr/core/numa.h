/* NUMA nodes, by the kernel's numbers, and the devices near them. */
#ifndef LMI_NUMA_H
#define LMI_NUMA_H

#include "lmngr/core/error.h"

enum { LMI_NO_NODE = -1 };

/* Where the calling thread last ran. */
LMI_SHARED lmngr_status lmi_numa_caller(int *node);

/* Gives LMI_NO_NODE for a device that exists but is tied to no node. */
LMI_SHARED lmngr_status lmi_numa_of_device(const char *name, int *node);

/* As firmware gives it, where 10 is local; -1 if either node is unknown. */
LMI_SHARED int lmi_numa_distance(int from_node, int to_node);

/* Fails unless the node exists and this process may use its memory. */
lmngr_status lmi_numa_check(int node);

/* The range's pages will come from the node, for as long as it has any. */
lmngr_status lmi_numa_place(void *addr, size_t len, int node);

/* The node that has every CPU to which this thread is bound, or LMI_NO_NODE. */
LMI_SHARED int lmi_numa_bound(void);

#endif
