#include "lmngr/core/numa.h"

#include "lmngr/core/process.h"
#include "lmngr/core/topology.h"
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <lmngr/lmngr.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RDMA_DEVICES "/sys/class/infiniband"

enum { LOCAL_DISTANCE = 10, REMOTE_DISTANCE = 20 };

static lmngr_status find_node(int node, hwloc_topology_t *topology, hwloc_obj_t *object)
{
    lmngr_status status = lmi_topology(topology);
    if (status != LMNGR_OK)
        return status;
    *object = node < 0 ? NULL : hwloc_get_numanode_obj_by_os_index(*topology, (unsigned)node);
    if (*object)
        return LMNGR_OK;
    char nodes[128];
    hwloc_bitmap_list_snprintf(nodes, sizeof nodes, hwloc_topology_get_topology_nodeset(*topology));
    return LMI_FAIL(LMNGR_ERR_ARG, "there is no NUMA node %d; this machine has %s", node, nodes);
}

lmngr_status lmi_numa_check(int node)
{
    hwloc_topology_t topology;
    hwloc_obj_t object;
    lmngr_status status = find_node(node, &topology, &object);
    if (status == LMNGR_OK && !hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(topology), object->os_index))
        return LMI_FAIL(LMNGR_ERR_ARG, "NUMA node %d has no memory that this process may use; see its cpuset.mems",
                        node);
    return status;
}

lmngr_status lmi_numa_place(void *addr, size_t len, int node)
{
    hwloc_topology_t topology;
    hwloc_obj_t object;
    lmngr_status status = find_node(node, &topology, &object);
    /* With one node there is nothing to choose, and containers often forbid the call. */
    if (status != LMNGR_OK || hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) == 1)
        return status;
    if (hwloc_set_area_membind(topology, addr, len, object->nodeset, HWLOC_MEMBIND_BIND,
                               HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_MIGRATE) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM,
                        "cannot place %zu bytes on NUMA node %d: %m; allow mbind (in a container, add CAP_SYS_NICE) "
                        "or use the default placement",
                        len, node);
    return LMNGR_OK;
}

lmngr_status lmi_numa_caller(int *node)
{
    hwloc_topology_t topology;
    lmngr_status status = lmi_topology(&topology);
    if (status != LMNGR_OK)
        return status;
    int cpu = sched_getcpu();
    hwloc_obj_t near = cpu < 0 ? NULL : hwloc_get_pu_obj_by_os_index(topology, (unsigned)cpu);
    while (near && near->memory_arity == 0)
        near = near->parent;
    *node = hwloc_bitmap_first(near ? near->memory_first_child->nodeset : hwloc_get_root_obj(topology)->nodeset);
    return LMNGR_OK;
}

/* ---- Devices. hwloc would take tens of milliseconds to find them, and would miss virtual ones. ---- */

static bool find_device(const char *folder, const char *name, char path[PATH_MAX])
{
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/%s", folder, name);
    return name[0] != '\0' && name[0] != '.' && !strchr(name, '/') && realpath(link, path);
}

static bool read_attribute(const char *path, const char *attribute, char *text, size_t capacity)
{
    char file[PATH_MAX + 16];
    snprintf(file, sizeof file, "%s/%s", path, attribute);
    return lmi_read_text(file, text, capacity);
}

/* The node of the device at the path, or of the nearest bus above it that has one. Shortens the path. */
static int node_above(char *path)
{
    for (char *end = path + strlen(path); end && end != path; end = strrchr(path, '/')) {
        char text[16];
        *end = '\0';
        if (read_attribute(path, "numa_node", text, sizeof text) && text[0] != '-')
            return (int)strtol(text, NULL, 10);
    }
    return LMI_NO_NODE;
}

lmngr_status lmi_numa_of_device(const char *name, int *node)
{
    static const char *const folders[] = {RDMA_DEVICES, "/sys/class/net", "/sys/class/block", "/sys/bus/pci/devices"};
    for (size_t i = 0; i < LMI_COUNT(folders); i++) {
        char path[PATH_MAX], interface[64];
        if (!find_device(folders[i], name, path))
            continue;
        /* A software RDMA device is where its network interface is. */
        bool placed = !read_attribute(path, "parent", interface, sizeof interface) ||
                      find_device("/sys/class/net", interface, path);
        *node = placed ? node_above(path) : LMI_NO_NODE;
        return LMNGR_OK;
    }
    return LMI_FAIL(LMNGR_ERR_NOT_FOUND,
                    "no RDMA device, network interface, disk or PCI address is called \"%s\"; lmngr-info lists the "
                    "RDMA devices",
                    name);
}

int lmi_numa_distance(int from_node, int to_node)
{
    hwloc_topology_t topology;
    hwloc_obj_t from, to;
    if (to_node < 0 || find_node(from_node, &topology, &from) != LMNGR_OK ||
        find_node(to_node, &topology, &to) != LMNGR_OK)
        return -1;
    hwloc_uint64_t there = from == to ? LOCAL_DISTANCE : REMOTE_DISTANCE, back;
    struct hwloc_distances_s *matrix;
    unsigned count = 1;
    if (hwloc_distances_get_by_type(topology, HWLOC_OBJ_NUMANODE, &count, &matrix, HWLOC_DISTANCES_KIND_MEANS_LATENCY,
                                    0) == 0 &&
        count > 0) {
        hwloc_distances_obj_pair_values(matrix, from, to, &there, &back);
        hwloc_distances_release(topology, matrix);
    }
    return (int)there;
}

static int nearest_first(const void *left, const void *right)
{
    const lmngr_device *a = left, *b = right;
    if (a->distance != b->distance)
        return (unsigned)a->distance < (unsigned)b->distance ? -1 : 1; /* unknown goes last */
    return strverscmp(a->name, b->name);
}

static int is_device(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static lmngr_status sorted_devices(int from_node, lmngr_device **devices, size_t *count)
{
    struct dirent **entries = NULL;
    int found = scandir(RDMA_DEVICES, &entries, is_device, NULL);
    if (found < 0 && errno != ENOENT)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot list " RDMA_DEVICES ": %m");
    *count = found < 0 ? 0 : (size_t)found;
    lmngr_device *list = calloc(*count + 1, sizeof *list);
    for (size_t i = 0; i < *count; i++) {
        if (list) {
            snprintf(list[i].name, sizeof list[i].name, "%.63s", entries[i]->d_name);
            if (lmi_numa_of_device(list[i].name, &list[i].numa_node) != LMNGR_OK)
                list[i].numa_node = LMI_NO_NODE;
            list[i].distance = lmi_numa_distance(from_node, list[i].numa_node);
        }
        free(entries[i]);
    }
    free(entries);
    if (!list)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to list %zu devices", *count);
    qsort(list, *count, sizeof *list, nearest_first);
    *devices = list;
    return LMNGR_OK;
}

lmngr_status lmngr_list_devices(int numa_node, lmngr_device *devices, size_t capacity, size_t *count)
{
    if (!count || (capacity > 0 && !devices))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_list_devices: the array or the count is NULL");
    hwloc_topology_t topology;
    hwloc_obj_t from;
    lmngr_device *all;
    size_t found;
    lmngr_status status = numa_node == LMNGR_CALLERS_NODE ? lmi_numa_caller(&numa_node) : LMNGR_OK;
    if (status != LMNGR_OK || (status = find_node(numa_node, &topology, &from)) != LMNGR_OK ||
        (status = sorted_devices(numa_node, &all, &found)) != LMNGR_OK)
        return status;
    for (size_t i = 0; i < lmi_min(found, capacity) && status == LMNGR_OK; i++) {
        char *theirs = (char *)devices + i * devices->struct_size;
        memmove(theirs, devices, sizeof devices->struct_size);
        status = lmi_write_struct(theirs, &all[i], sizeof all[i], "lmngr_device");
    }
    free(all);
    if (status == LMNGR_OK)
        *count = found;
    return status;
}
