/* NUMA nodes, RDMA devices and the process's limits. */
#include "lmngr/core/budget.h"
#include "lmngr/core/numa.h"
#include "lmngr/core/process.h"
#include "lmngr/core/topology.h"
#include "tools/info/sections.h"
#include "tools/info/writer.h"
#include <errno.h>
#include <lmngr/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#if LMNGR_WITH_VERBS
#include <infiniband/verbs.h>
#endif

enum { MOST_DEVICES = 1024 };

lmngr_status report_numa_nodes(void)
{
    const struct lmi_machine *machine;
    int here;
    lmngr_status status = lmi_machine(&machine);
    if (status != LMNGR_OK || (status = lmi_numa_caller(&here)) != LMNGR_OK)
        return status;
    write_list("numa_nodes");
    for (size_t i = 0; i < machine->nodes.count; i++) {
        const struct lmi_domain *node = &machine->nodes.at[i];
        char text[1024];
        snprintf(text, sizeof text, "node%u", node->os_index);
        write_item(text);
        hwloc_bitmap_list_snprintf(text, sizeof text, node->cpus);
        write_text("cpus", text);
        write_bytes("memory", node->memory);
        write_number("distance", lmi_numa_distance(here, (int)node->os_index));
        write_close();
    }
    write_close();
    return LMNGR_OK;
}

#if LMNGR_WITH_VERBS
static void report_port(struct ibv_context *device, unsigned number)
{
    struct ibv_port_attr port;
    if (ibv_query_port(device, (uint8_t)number, &port) != 0)
        return;
    char name[16];
    snprintf(name, sizeof name, "%u", number);
    write_item(name);
    write_text("state", ibv_port_state_str(port.state));
    write_text("link", port.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand");
    write_bytes("mtu", (size_t)128 << port.active_mtu);
    write_close();
}

/* A driver without dma-bufs refuses the call itself, before it looks at the descriptor. */
static bool takes_dmabuf(struct ibv_pd *pd)
{
    return !ibv_reg_dmabuf_mr(pd, 0, lmi_page_size(), 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
}

static void report_memory_features(struct ibv_context *device)
{
    struct ibv_pd *pd = ibv_alloc_pd(device);
    if (!pd)
        return;
    lmngr_nc *nc;
    lmngr_verbs_params params = {.struct_size = sizeof params, .flags = LMNGR_VERBS_ON_DEMAND};
    if (lmngr_nc_from_pd_with(pd, &params, &nc) == LMNGR_OK) {
        write_flag("on_demand_paging", lmngr_verbs_flags(nc) & LMNGR_VERBS_ON_DEMAND);
        lmngr_nc_destroy(nc);
    }
    write_flag("dmabuf", takes_dmabuf(pd));
    ibv_dealloc_pd(pd);
}

static void report_verbs(const char *name)
{
    struct ibv_device **list = ibv_get_device_list(NULL), **entry = list;
    while (entry && *entry && strcmp(ibv_get_device_name(*entry), name) != 0)
        entry++;
    errno = ENODEV;
    struct ibv_context *device = entry && *entry ? ibv_open_device(*entry) : NULL;
    struct ibv_device_attr limits;
    if (device && (errno = ibv_query_device(device, &limits)) == 0) {
        write_bytes("largest_region", limits.max_mr_size);
        write_number("regions", limits.max_mr);
        write_number("protection_domains", limits.max_pd);
        write_flag("atomics", limits.atomic_cap != IBV_ATOMIC_NONE);
        report_memory_features(device);
        write_list("ports");
        for (unsigned port = 1; port <= limits.phys_port_cnt; port++)
            report_port(device, port);
        write_close();
    } else {
        lmi_set_error("Cannot open it: %m. Install its provider (ibverbs-providers) and check /dev/infiniband.");
        write_sentence("error", lmngr_last_error());
    }
    if (device)
        ibv_close_device(device);
    if (list)
        ibv_free_device_list(list);
}
#endif

lmngr_status report_devices(void)
{
    static lmngr_device devices[MOST_DEVICES] = {{.struct_size = sizeof devices[0]}};
    size_t count;
    lmngr_status status = lmngr_list_devices(LMNGR_CALLERS_NODE, devices, MOST_DEVICES, &count);
    if (status != LMNGR_OK)
        return status;
    write_list("devices");
    for (size_t i = 0; i < lmi_min(count, MOST_DEVICES); i++) {
        write_item(devices[i].name);
        write_number("numa_node", devices[i].numa_node);
        write_number("distance", devices[i].distance);
#if LMNGR_WITH_VERBS
        report_verbs(devices[i].name);
#endif
        write_close();
    }
    write_close();
    return LMNGR_OK;
}

/* The number after `label` in the file, or -1. */
static long long read_number(const char *path, const char *label)
{
    char text[8192];
    const char *found = lmi_read_text(path, text, sizeof text) ? strstr(text, label) : NULL;
    return found ? strtoll(found + strlen(label), NULL, 10) : -1;
}

static size_t soft_limit(unsigned resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ? SIZE_MAX : limit.rlim_cur;
}

void report_limits(void)
{
    long long huge_kib = read_number("/proc/meminfo", "Hugepagesize:");
    write_object("limits");
    write_bytes("lock_limit", soft_limit(RLIMIT_MEMLOCK));
    write_flag("lock_limit_applies", lmi_lock_limit() != SIZE_MAX);
    write_bytes("pinned_budget", lmi_budget_limit());
    write_number("contexts_in_a_pool", LMNGR_MAX_CONTEXTS);
    write_number("descriptors", (long long)soft_limit(RLIMIT_NOFILE));
    write_number("mappings", read_number("/proc/sys/vm/max_map_count", ""));
    write_bytes("page_size", lmi_page_size());
    write_bytes("huge_page_size", huge_kib < 0 ? 0 : (size_t)huge_kib * 1024);
    write_number("free_huge_pages", read_number("/proc/meminfo", "HugePages_Free:"));
    write_close();
}
