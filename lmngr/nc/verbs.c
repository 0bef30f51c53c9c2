#include "lmngr/nc/nc.h"
#include "lmngr/nc/verbs_library.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 256 };

struct domain {
    struct ibv_pd *pd;
    size_t flags; /* those in force */
    bool atomics;
    bool owned; /* the domain and its device go with the context */
};

/* Errors of our own, above any errno. */
enum { NO_ATOMICS = 4096, NO_DMABUF, NO_PEER_MEMORY };

static const char *verbs_error_text(void *arg, int error)
{
    (void)arg;
    switch (error) {
    case NO_ATOMICS:
        return "the device has no atomic operations; leave out LMNGR_ACCESS_REMOTE_ATOMIC";
    case NO_DMABUF:
        return "the device's driver cannot register a dma-buf; use one that can, on Linux 5.12 or later, or stage "
               "through host memory";
    case NO_PEER_MEMORY:
        return "no driver resolves this device pointer; load one such as nvidia-peermem, or export a dma-buf";
    default:
        return NULL;
    }
}

static unsigned access_of(const struct domain *domain, const lmngr_region *region)
{
    unsigned access = 0;
    if (region->access & (LMNGR_ACCESS_WRITE | LMNGR_ACCESS_REMOTE_WRITE | LMNGR_ACCESS_REMOTE_ATOMIC))
        access |= IBV_ACCESS_LOCAL_WRITE;
    if (region->access & LMNGR_ACCESS_REMOTE_READ)
        access |= IBV_ACCESS_REMOTE_READ;
    if (region->access & LMNGR_ACCESS_REMOTE_WRITE)
        access |= IBV_ACCESS_REMOTE_WRITE;
    if (region->access & LMNGR_ACCESS_REMOTE_ATOMIC)
        access |= IBV_ACCESS_REMOTE_ATOMIC;
    if (domain->flags & LMNGR_VERBS_RELAXED_ORDERING)
        access |= IBV_ACCESS_RELAXED_ORDERING;
    if (domain->flags & LMNGR_VERBS_ON_DEMAND && region->kind == LMNGR_MEMORY_HOST)
        access |= IBV_ACCESS_ON_DEMAND;
    return access;
}

static int verbs_reg(void *arg, const lmngr_region *region, void **handle)
{
    const struct domain *domain = arg;
    if (region->access & LMNGR_ACCESS_REMOTE_ATOMIC && !domain->atomics)
        return NO_ATOMICS;
    unsigned access = access_of(domain, region);
    uint64_t iova = (uintptr_t)region->addr;
    errno = EIO; /* some providers fail without setting it */
    *handle = region->kind == LMNGR_MEMORY_DMABUF
                  ? lmi_verbs.ibv_reg_dmabuf_mr(domain->pd, region->offset, region->len, iova, region->fd, (int)access)
                  : lmi_verbs.ibv_reg_mr_iova2(domain->pd, region->addr, region->len, iova, access);
    if (*handle)
        return 0;
    if (region->kind == LMNGR_MEMORY_DMABUF && (errno == EOPNOTSUPP || errno == EPROTONOSUPPORT))
        return NO_DMABUF;
    return region->kind == LMNGR_MEMORY_DEVICE && errno == EFAULT ? NO_PEER_MEMORY : errno;
}

static bool verbs_remote(const void *arg, void *handle, uintptr_t start, struct lmi_remote *remote)
{
    (void)arg;
    *remote = (struct lmi_remote){.addr = start, .key = ((const struct ibv_mr *)handle)->rkey};
    return true;
}

static int verbs_dereg(void *arg, void *handle)
{
    (void)arg;
    return lmi_verbs.ibv_dereg_mr(handle);
}

static void verbs_destroy(void *arg)
{
    struct domain *domain = arg;
    if (domain->owned) {
        struct ibv_context *device = domain->pd->context;
        lmi_verbs.ibv_dealloc_pd(domain->pd);
        lmi_verbs.ibv_close_device(device);
    }
    free(domain);
}

/* Every call starts here, so it also loads the library. */
static lmngr_status read_params(lmngr_verbs_params *ours, const lmngr_verbs_params *theirs)
{
    lmngr_status status = lmi_read_struct(ours, sizeof *ours, theirs, "lmngr_verbs_params");
    if (status == LMNGR_OK && (ours->flags & ~(size_t)(LMNGR_VERBS_RELAXED_ORDERING | LMNGR_VERBS_ON_DEMAND)))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_verbs_params.flags is %#zx, which has bits that this release lacks",
                        ours->flags);
    return status == LMNGR_OK ? lmi_verbs_load() : status;
}

static bool pages_on_demand(const struct ibv_device_attr_ex *attr)
{
    uint32_t needed = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                      (attr->orig_attr.atomic_cap == IBV_ATOMIC_NONE ? 0 : IBV_ODP_SUPPORT_ATOMIC);
    return attr->odp_caps.general_caps & IBV_ODP_SUPPORT &&
           (attr->odp_caps.per_transport_caps.rc_odp_caps & needed) == needed;
}

/* As ibv_query_device_ex(), whose inline form names the library's symbol. */
static int query_device(struct ibv_context *device, struct ibv_device_attr_ex *attr)
{
    const struct verbs_context *extended = verbs_get_ctx_op(device, query_device_ex);
    int error = extended ? extended->query_device_ex(device, NULL, attr, sizeof *attr) : EOPNOTSUPP;
    return error == EOPNOTSUPP || error == ENOSYS ? lmi_verbs.ibv_query_device(device, &attr->orig_attr) : error;
}

static lmngr_status wrap_domain(struct ibv_pd *pd, const lmngr_verbs_params *params, bool owned, lmngr_nc **nc)
{
    const char *name = lmi_verbs.ibv_get_device_name(pd->context->device);
    struct ibv_device_attr_ex attr = {0};
    if ((errno = query_device(pd->context, &attr)) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot query RDMA device %s: %m", name);
    struct domain *domain = malloc(sizeof *domain);
    if (!domain)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a context on %s", name);
    *domain = (struct domain){.pd = pd,
                              .flags = params->flags & ~(size_t)(pages_on_demand(&attr) ? 0 : LMNGR_VERBS_ON_DEMAND),
                              .atomics = attr.orig_attr.atomic_cap != IBV_ATOMIC_NONE,
                              .owned = owned};
    lmngr_nc_ops ops = {
        .struct_size = sizeof ops,
        .name = name,
        .reg = verbs_reg,
        .dereg = verbs_dereg,
        .destroy = verbs_destroy,
        .max_reg_bytes = lmi_min(attr.orig_attr.max_mr_size, params->max_reg_bytes ? params->max_reg_bytes : SIZE_MAX),
        .flags = LMNGR_NC_THREAD_SAFE | LMNGR_NC_DEVICE_MEMORY |
                 (domain->flags & LMNGR_VERBS_ON_DEMAND ? LMNGR_NC_NO_PIN : 0),
        .error_text = verbs_error_text};
    lmngr_status status = lmngr_nc_create(&ops, domain, nc);
    if (status != LMNGR_OK) {
        free(domain);
        return status;
    }
    (*nc)->kernel_owned = true;
    (*nc)->remote = verbs_remote;
    return LMNGR_OK;
}

lmngr_status lmngr_nc_from_pd_with(struct ibv_pd *pd, const lmngr_verbs_params *params, lmngr_nc **nc)
{
    if (!pd || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_from_pd: the protection domain or the output is NULL");
    lmngr_verbs_params ours;
    lmngr_status status = read_params(&ours, params);
    return status == LMNGR_OK ? wrap_domain(pd, &ours, false, nc) : status;
}

lmngr_status lmngr_nc_from_pd(struct ibv_pd *pd, lmngr_nc **nc)
{
    return lmngr_nc_from_pd_with(pd, NULL, nc);
}

struct ibv_pd *lmngr_nc_pd(const lmngr_nc *nc)
{
    return nc && nc->ops.reg == verbs_reg ? ((const struct domain *)nc->arg)->pd : NULL;
}

size_t lmngr_verbs_flags(const lmngr_nc *nc)
{
    return lmngr_nc_pd(nc) ? ((const struct domain *)nc->arg)->flags : 0;
}

/* ---- Opening devices ---- */

static bool has_active_port(struct ibv_context *device)
{
    struct ibv_device_attr limits;
    if (lmi_verbs.ibv_query_device(device, &limits) != 0)
        return false;
    for (unsigned port = 1; port <= limits.phys_port_cnt; port++) {
        struct ibv_port_attr state;
        if (lmi_verbs_query_port(device, (uint8_t)port, &state) == 0 && state.state == IBV_PORT_ACTIVE)
            return true;
    }
    return false;
}

lmngr_status lmi_nc_open_device(struct ibv_device *device, const lmngr_verbs_params *params, lmngr_nc **nc)
{
    lmngr_verbs_params ours;
    lmngr_status status = read_params(&ours, params);
    if (status != LMNGR_OK)
        return status;
    const char *name = lmi_verbs.ibv_get_device_name(device);
    struct ibv_context *opened = lmi_verbs.ibv_open_device(device);
    if (!opened)
        return LMI_FAIL(errno == ENOENT || errno == EACCES || errno == EPERM ? LMNGR_ERR_NOT_FOUND : LMNGR_ERR_SYSTEM,
                        "cannot open RDMA device %s: %m", name);
    struct ibv_pd *pd = NULL;
    if (!has_active_port(opened))
        status = LMI_FAIL(LMNGR_ERR_NOT_FOUND, "RDMA device %s has no active port", name);
    else if (!(pd = lmi_verbs.ibv_alloc_pd(opened)))
        status = LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a protection domain on %s: %m", name);
    else if ((status = wrap_domain(pd, &ours, true, nc)) != LMNGR_OK)
        lmi_verbs.ibv_dealloc_pd(pd);
    if (status != LMNGR_OK)
        lmi_verbs.ibv_close_device(opened);
    return status;
}

static lmngr_status open_named(struct ibv_device **list, const char *name, const lmngr_verbs_params *params,
                               lmngr_nc **nc)
{
    while (*list && strcmp(lmi_verbs.ibv_get_device_name(*list), name) != 0)
        list++;
    return *list ? lmi_nc_open_device(*list, params, nc) : LMNGR_ERR_NOT_FOUND;
}

static lmngr_status open_in_order(const lmngr_device *order, size_t known, const lmngr_verbs_params *params,
                                  lmngr_nc **ncs, size_t capacity, size_t *count)
{
    struct ibv_device **list = lmi_verbs.ibv_get_device_list(NULL);
    lmngr_nc *opened[MOST_DEVICES];
    size_t active = 0;
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0; list && i < known && active < capacity && status == LMNGR_OK; i++) {
        status = open_named(list, order[i].name, params, &opened[active]);
        if (status == LMNGR_OK)
            active++;
        else if (status == LMNGR_ERR_NOT_FOUND)
            status = LMNGR_OK;
    }
    if (list)
        lmi_verbs.ibv_free_device_list(list);
    if (status == LMNGR_OK && active == 0)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND,
                        "no RDMA device is active and open to this user (the machine has %zu); check its driver, "
                        "provider and ports",
                        known);
    for (size_t i = 0; i < active; i++) {
        if (status == LMNGR_OK)
            ncs[i] = opened[i];
        else
            lmngr_nc_destroy(opened[i]);
    }
    if (status == LMNGR_OK)
        *count = active;
    return status;
}

lmngr_status lmngr_nc_open_devices(const lmngr_verbs_params *params, lmngr_nc **ncs, size_t capacity, size_t *count)
{
    if (!ncs || !count || capacity == 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_open_devices: an output is NULL or the capacity is 0");
    lmngr_verbs_params ours;
    lmngr_status status = read_params(&ours, params);
    if (status != LMNGR_OK)
        return status;
    ours.struct_size = sizeof ours;
    lmngr_device *order = malloc(MOST_DEVICES * sizeof *order);
    if (!order)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to list the RDMA devices");
    order->struct_size = sizeof *order;
    size_t known;
    status = lmngr_list_devices(LMNGR_CALLERS_NODE, order, MOST_DEVICES, &known);
    if (status == LMNGR_OK)
        status = open_in_order(order, lmi_min(known, MOST_DEVICES), &ours, ncs, capacity, count);
    free(order);
    return status;
}
