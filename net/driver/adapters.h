/* What can be known of a node's adapters without loading their libraries. */
#ifndef NET_ADAPTERS_H
#define NET_ADAPTERS_H

#include <stdbool.h>

/* Whether the kernel has a device of that class, such as "infiniband". */
bool net_has_device(const char *class_name);

/* Which of several adapters a rank prefers. A node's ranks take turns among those on their own NUMA node. */
unsigned net_nearest(const int *numa_nodes, unsigned count, int own_numa_node, int local_rank);

#endif
