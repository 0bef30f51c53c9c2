/* The libfabric context. Loading libfabric is slow and its providers take over signals, so this uses only the calls
 * that its headers inline. */
#include "lmngr/nc/nc.h"
#include "lmngr/nc/place.h"
#include <dlfcn.h>
#include <errno.h>
#include <lmngr/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

enum {
    /* FI_MR_BASIC and FI_MR_SCALABLE, whose names later releases deprecate. */
    OLD_BASIC = 1,
    OLD_SCALABLE = 2,
    /* The last three bind only registrations that ask for counters, device memory or collectives. */
    KNOWN_MODES = FI_MR_LOCAL | FI_MR_RAW | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT |
                  FI_MR_RMA_EVENT | FI_MR_HMEM | 1 << 11,
    KEY_TRIES = 256
};

struct domain {
    struct fid_domain *fid;
    struct fid_ep *ep; /* set only under FI_MR_ENDPOINT */
    int mode;
    uint64_t largest_key;
};

static uint64_t access_of(unsigned access)
{
    return (access & LMNGR_ACCESS_READ ? FI_SEND | FI_WRITE : 0) |
           (access & LMNGR_ACCESS_WRITE ? FI_RECV | FI_READ : 0) |
           (access & (LMNGR_ACCESS_REMOTE_READ | LMNGR_ACCESS_REMOTE_ATOMIC) ? FI_REMOTE_READ : 0) |
           (access & (LMNGR_ACCESS_REMOTE_WRITE | LMNGR_ACCESS_REMOTE_ATOMIC) ? FI_REMOTE_WRITE : 0);
}

/* Some providers serve anyone who connects and knows a key, so the key is random. One that is in use is passed over,
 * and so is the largest, which is FI_KEY_NOTAVAIL. */
static int fabric_reg(void *arg, const lmngr_region *region, void **handle)
{
    const struct domain *domain = arg;
    struct fid_mr *mr = NULL;
    uint64_t key = 0;
    if (!(domain->mode & FI_MR_PROV_KEY) && getrandom(&key, sizeof key, 0) < 0)
        return errno;
    int result = -FI_ENOKEY;
    for (int tries = 0; result == -FI_ENOKEY && tries < KEY_TRIES; tries++, key++) {
        key %= domain->largest_key;
        result = fi_mr_reg(domain->fid, region->addr, region->len, access_of(region->access), 0, key, 0, &mr, NULL);
    }
    if (result == 0 && domain->ep &&
        ((result = fi_mr_bind(mr, &domain->ep->fid, 0)) != 0 || (result = fi_mr_enable(mr)) != 0))
        fi_close(&mr->fid);
    *handle = mr;
    return -result;
}

static int fabric_dereg(void *arg, void *handle)
{
    (void)arg;
    return -fi_close(&((struct fid_mr *)handle)->fid);
}

/* The caller has loaded libfabric, though perhaps privately. */
static const char *fabric_error_text(void *arg, int error)
{
    (void)arg;
    void *library = error >= FI_ERRNO_OFFSET ? dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library)
        return NULL;
    const char *(*describe)(int) = (const char *(*)(int))dlsym(library, "fi_strerror");
    const char *text = describe ? describe(error) : NULL;
    dlclose(library);
    return text;
}

static bool fabric_remote(const void *arg, void *handle, uintptr_t start, struct lmi_remote *remote)
{
    const struct domain *domain = arg;
    if (domain->mode & FI_MR_RAW)
        return false;
    *remote = (struct lmi_remote){.addr = domain->mode & FI_MR_VIRT_ADDR ? start : 0, .key = fi_mr_key(handle)};
    return true;
}

static lmngr_status read_mode(const struct fi_domain_attr *attr, const char *name, struct domain *domain)
{
    int mode = attr->mr_mode & ~(OLD_BASIC | OLD_SCALABLE);
    if (attr->mr_mode & OLD_BASIC)
        mode |= FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    if (mode & ~KNOWN_MODES)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "%s needs mr_mode bits %#x%s, which lmngr cannot honour; leave them out of the hints", name,
                        (unsigned)(mode & ~KNOWN_MODES), mode & FI_MR_MMU_NOTIFY ? " (FI_MR_MMU_NOTIFY)" : "");
    if (mode & FI_MR_ENDPOINT && !domain->ep)
        return LMI_FAIL(LMNGR_ERR_ARG, "%s has FI_MR_ENDPOINT; give the endpoint in lmngr_fabric_params.ep", name);
    domain->mode = mode;
    domain->ep = mode & FI_MR_ENDPOINT ? domain->ep : NULL;
    size_t bytes = attr->mr_key_size;
    domain->largest_key = bytes == 0 || bytes >= sizeof(uint64_t) ? UINT64_MAX : (UINT64_C(1) << 8 * bytes) - 1;
    return LMNGR_OK;
}

lmngr_status lmngr_nc_from_domain(struct fid_domain *domain, const struct fi_info *info,
                                  const lmngr_fabric_params *params, lmngr_nc **nc)
{
    if (!domain || !info || !info->domain_attr || !nc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_nc_from_domain: the domain, its info or the output is NULL");
    const struct fi_domain_attr *attr = info->domain_attr;
    char name[128];
    snprintf(name, sizeof name, "%s %s",
             info->fabric_attr && info->fabric_attr->prov_name ? info->fabric_attr->prov_name : "libfabric",
             attr->name ? attr->name : "domain");
    lmngr_fabric_params ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, params, "lmngr_fabric_params");
    struct domain settings = {.fid = domain, .ep = ours.ep};
    if (status != LMNGR_OK || (status = read_mode(attr, name, &settings)) != LMNGR_OK)
        return status;
    struct domain *kept = malloc(sizeof *kept);
    if (!kept)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a context on %s", name);
    *kept = settings;
    lmngr_nc_ops ops = {.struct_size = sizeof ops,
                        .name = name,
                        .reg = fabric_reg,
                        .dereg = fabric_dereg,
                        .destroy = free,
                        .max_reg_bytes = ours.max_reg_bytes,
                        .flags = (attr->threading == FI_THREAD_SAFE ? LMNGR_NC_THREAD_SAFE : 0) |
                                 (kept->mode & (FI_MR_ALLOCATED | FI_MR_LOCAL) ? 0 : LMNGR_NC_NO_PIN),
                        .error_text = fabric_error_text};
    if ((status = lmngr_nc_create(&ops, kept, nc)) != LMNGR_OK) {
        free(kept);
        return status;
    }
    (*nc)->kernel_owned = true;
    (*nc)->remote = fabric_remote;
    return LMNGR_OK;
}

struct fid_domain *lmngr_nc_domain(const lmngr_nc *nc)
{
    return nc && nc->ops.reg == fabric_reg ? ((const struct domain *)nc->arg)->fid : NULL;
}

static lmngr_status check_describing(const lmngr_nc *nc, const lmngr_fabric_desc *desc)
{
    if (!desc || !lmngr_nc_domain(nc))
        return LMI_FAIL(LMNGR_ERR_ARG, "a descriptor needs an output and a libfabric context; the context is \"%s\"",
                        lmngr_nc_name(nc));
    return LMNGR_OK;
}

static lmngr_status describe(const lmngr_nc *nc, const struct lmi_place *place, uintptr_t addr, size_t len,
                             lmngr_fabric_desc *desc)
{
    struct lmi_remote remote;
    if (!fabric_remote(nc->arg, place->handle, place->start, &remote))
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s has raw keys (FI_MR_RAW); call fi_mr_raw_attr() on the handle",
                        nc->name);
    *desc = (lmngr_fabric_desc){.addr = remote.addr + (addr - place->start),
                                .len = lmi_min(len, place->end - addr),
                                .generation = place->generation,
                                .key = remote.key,
                                .access = place->access & LMI_REMOTE_ACCESS};
    return LMNGR_OK;
}

lmngr_status lmngr_fabric_describe_block(const lmngr_block *block, const lmngr_nc *nc, lmngr_fabric_desc *desc)
{
    struct lmi_place place;
    lmngr_status status = check_describing(nc, desc);
    if (status != LMNGR_OK || (status = lmi_block_locate(block, nc, &place)) != LMNGR_OK)
        return status;
    return describe(nc, &place, (uintptr_t)lmngr_block_addr(block), lmngr_block_size(block), desc);
}

lmngr_status lmngr_fabric_describe_reg(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                       lmngr_fabric_desc *desc)
{
    struct lmi_place place;
    lmngr_status status = check_describing(nc, desc);
    if (status != LMNGR_OK || (status = lmi_reg_locate_range(reg, nc, addr, len, &place)) != LMNGR_OK)
        return status;
    return describe(nc, &place, (uintptr_t)addr, len, desc);
}
