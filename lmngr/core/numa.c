#include "lmngr/core/numa.h"

#include "lmngr/core/process.h"
#include "lmngr/core/topology.h"
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <lmngr/lmngr.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RDMA_DEVICES "/sys/class/infiniband"

enum { MOST_NODES = 1024, LONG_BITS = CHAR_BIT * sizeof(long) };

static lmngr_status find_node(int node, const struct lmi_machine **machine, size_t *index)
{
    lmngr_status status = lmi_machine(machine);
    if (status != LMNGR_OK)
        return status;
    const struct lmi_domains *nodes = &(*machine)->nodes;
    for (*index = 0; node >= 0 && node < MOST_NODES && *index < nodes->count; ++*index)
        if (nodes->at[*index].os_index == (unsigned)node)
            return LMNGR_OK;
    char list[128] = "others";
    hwloc_bitmap_t present = hwloc_bitmap_alloc();
    for (size_t i = 0; present && i < nodes->count; i++)
        hwloc_bitmap_set(present, nodes->at[i].os_index);
    if (present)
        hwloc_bitmap_list_snprintf(list, sizeof list, present);
    hwloc_bitmap_free(present);
    return LMI_FAIL(LMNGR_ERR_ARG, "there is no NUMA node %d; this machine has %s", node, list);
}

lmngr_status lmi_numa_check(int node)
{
    const struct lmi_machine *machine;
    size_t index;
    lmngr_status status = find_node(node, &machine, &index);
    if (status == LMNGR_OK && !machine->nodes.at[index].allowed)
        return LMI_FAIL(LMNGR_ERR_ARG, "NUMA node %d has no memory that this process may use; see its cpuset.mems",
                        node);
    return status;
}

lmngr_status lmi_numa_place(void *addr, size_t len, int node)
{
    const struct lmi_machine *machine;
    size_t index;
    lmngr_status status = find_node(node, &machine, &index);
    /* With one node there is nothing to choose, and containers often forbid the call. */
    if (status != LMNGR_OK || machine->nodes.count == 1 || !machine->real)
        return status;
    unsigned long mask[MOST_NODES / LONG_BITS] = {0};
    mask[(size_t)node / LONG_BITS] = 1UL << (size_t)node % LONG_BITS;
    /* Preferred, as hwloc binds by default: a full node then spills over instead of ending the process. */
    if (syscall(SYS_mbind, addr, len, MPOL_PREFERRED, mask, MOST_NODES + 1UL, MPOL_MF_MOVE) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM,
                        "cannot place %zu bytes on NUMA node %d: %m; allow mbind (in a container, add CAP_SYS_NICE) "
                        "or use the default placement",
                        len, node);
    return LMNGR_OK;
}

/* Of the nodes that are local to the CPU, the one that the fewest CPUs share. */
lmngr_status lmi_numa_caller(int *node)
{
    const struct lmi_machine *machine;
    lmngr_status status = lmi_machine(&machine);
    if (status != LMNGR_OK)
        return status;
    int cpu = sched_getcpu(), fewest = INT_MAX;
    *node = (int)machine->nodes.at[0].os_index;
    for (size_t i = 0; cpu >= 0 && i < machine->nodes.count; i++) {
        const struct lmi_domain *near = &machine->nodes.at[i];
        if (hwloc_bitmap_isset(near->cpus, (unsigned)cpu) && hwloc_bitmap_weight(near->cpus) < fewest) {
            fewest = hwloc_bitmap_weight(near->cpus);
            *node = (int)near->os_index;
        }
    }
    return LMNGR_OK;
}

int lmi_numa_bound(void)
{
    const struct lmi_machine *machine;
    cpu_set_t mask[8];
    if (lmi_machine(&machine) != LMNGR_OK || !machine->real || sched_getaffinity(0, sizeof mask, mask) != 0)
        return LMI_NO_NODE;
    for (const struct lmi_domain *node = machine->nodes.at; node < machine->nodes.at + machine->nodes.count; node++) {
        int inside = 0;
        for (int cpu = -1; (cpu = hwloc_bitmap_next(node->cpus, cpu)) >= 0;)
            inside += CPU_ISSET_S((size_t)cpu, sizeof mask, mask) != 0;
        if (inside == CPU_COUNT_S(sizeof mask, mask))
            return (int)node->os_index;
    }
    return LMI_NO_NODE;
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
    const struct lmi_machine *machine;
    size_t from, to;
    if (to_node < 0 || find_node(from_node, &machine, &from) != LMNGR_OK ||
        find_node(to_node, &machine, &to) != LMNGR_OK)
        return -1;
    return machine->distances[from * machine->nodes.count + to];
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
    const struct lmi_machine *machine;
    lmngr_device *all;
    size_t from, found;
    lmngr_status status = numa_node == LMNGR_CALLERS_NODE ? lmi_numa_caller(&numa_node) : LMNGR_OK;
    if (status != LMNGR_OK || (status = find_node(numa_node, &machine, &from)) != LMNGR_OK ||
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
