#include "lmngr/nc/nc.h"
#include <errno.h>
#include <infiniband/verbs.h>
#include <lmngr/verbs.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 256 };

struct domain {
    struct ibv_pd *pd;
    unsigned extra_access;
    bool owned; /* the domain and its device go with the context */
};

static int verbs_reg(void *arg, const lmngr_region *region, void **handle)
{
    const struct domain *domain = arg;
    unsigned access = domain->extra_access;
    if (region->access & (LMNGR_ACCESS_WRITE | LMNGR_ACCESS_REMOTE_WRITE))
        access |= IBV_ACCESS_LOCAL_WRITE;
    if (region->access & LMNGR_ACCESS_REMOTE_READ)
        access |= IBV_ACCESS_REMOTE_READ;
    if (region->access & LMNGR_ACCESS_REMOTE_WRITE)
        access |= IBV_ACCESS_REMOTE_WRITE;
    errno = EIO; /* some providers fail without setting it */
    *handle = ibv_reg_mr_iova2(domain->pd, region->addr, region->len, (uintptr_t)region->addr, access);
    return *handle ? 0 : errno;
}

static int verbs_dereg(void *arg, void *handle)
{
    (void)arg;
    return ibv_dereg_mr(handle);
}

static void verbs_destroy(void *arg)
{
    struct domain *domain = arg;
    if (domain->owned) {
        struct ibv_context *device = domain->pd->context;
        ibv_dealloc_pd(domain->pd);
        ibv_close_device(device);
    }
    free(domain);
}

static lmngr_status read_params(lmngr_verbs_params *ours, const lmngr_verbs_params *theirs)
{
    lmngr_status status = lmi_read_struct(ours, sizeof *ours, theirs, "lmngr_verbs_params");
    if (status == LMNGR_OK && (ours->flags & ~(size_t)LMNGR_VERBS_RELAXED_ORDERING))
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_verbs_params.flags is %#zx, which has bits that this release lacks",
                        ours->flags);
    return status;
}

static lmngr_status wrap_domain(struct ibv_pd *pd, const lmngr_verbs_params *params, bool owned, lmngr_nc **nc)
{
    const char *name = ibv_get_device_name(pd->context->device);
    struct ibv_device_attr limits;
    if ((errno = ibv_query_device(pd->context, &limits)) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot query RDMA device %s: %m", name);
    struct domain *domain = malloc(sizeof *domain);
    if (!domain)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a context on %s", name);
    *domain =
        (struct domain){pd, params->flags & LMNGR_VERBS_RELAXED_ORDERING ? IBV_ACCESS_RELAXED_ORDERING : 0, owned};
    lmngr_nc_ops ops = {.struct_size = sizeof ops,
                        .name = name,
                        .reg = verbs_reg,
                        .dereg = verbs_dereg,
                        .destroy = verbs_destroy,
                        .max_reg_bytes =
                            lmi_min(limits.max_mr_size, params->max_reg_bytes ? params->max_reg_bytes : SIZE_MAX),
                        .flags = LMNGR_NC_THREAD_SAFE};
    lmngr_status status = lmngr_nc_create(&ops, domain, nc);
    if (status == LMNGR_OK)
        (*nc)->kernel_owned = true;
    else
        free(domain);
    return status;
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

void lmi_nc_own_domain(lmngr_nc *nc)
{
    ((struct domain *)nc->arg)->owned = true;
}

/* ---- Opening every device ---- */

static bool has_active_port(struct ibv_context *device)
{
    struct ibv_device_attr limits;
    if (ibv_query_device(device, &limits) != 0)
        return false;
    for (unsigned port = 1; port <= limits.phys_port_cnt; port++) {
        struct ibv_port_attr state;
        if (ibv_query_port(device, (uint8_t)port, &state) == 0 && state.state == IBV_PORT_ACTIVE)
            return true;
    }
    return false;
}

/* LMNGR_ERR_NOT_FOUND means that the device is not for us: it is down, or a container hides it. */
static lmngr_status open_device(struct ibv_device **list, const char *name, const lmngr_verbs_params *params,
                                lmngr_nc **nc)
{
    while (*list && strcmp(ibv_get_device_name(*list), name) != 0)
        list++;
    if (!*list)
        return LMNGR_ERR_NOT_FOUND;
    struct ibv_context *device = ibv_open_device(*list);
    if (!device)
        return LMI_FAIL(errno == ENOENT || errno == EACCES || errno == EPERM ? LMNGR_ERR_NOT_FOUND : LMNGR_ERR_SYSTEM,
                        "cannot open RDMA device %s: %m", name);
    lmngr_status status = LMNGR_ERR_NOT_FOUND;
    if (has_active_port(device)) {
        struct ibv_pd *pd = ibv_alloc_pd(device);
        status = pd ? wrap_domain(pd, params, true, nc)
                    : LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a protection domain on %s: %m", name);
        if (pd && status != LMNGR_OK)
            ibv_dealloc_pd(pd);
    }
    if (status != LMNGR_OK)
        ibv_close_device(device);
    return status;
}

static lmngr_status open_in_order(const lmngr_device *order, size_t known, const lmngr_verbs_params *params,
                                  lmngr_nc **ncs, size_t capacity, size_t *count)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    lmngr_nc *opened[MOST_DEVICES];
    size_t active = 0;
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0; list && i < known && active < capacity && status == LMNGR_OK; i++) {
        status = open_device(list, order[i].name, params, &opened[active]);
        if (status == LMNGR_OK)
            active++;
        else if (status == LMNGR_ERR_NOT_FOUND)
            status = LMNGR_OK;
    }
    if (list)
        ibv_free_device_list(list);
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
