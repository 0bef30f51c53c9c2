/* Stands in for contexts that the build leaves out, so that every build has the same symbols. */
#include "lmngr/core/error.h"
#include <lmngr/fabric.h>
#include <lmngr/uring.h>
#include <lmngr/verbs.h>

#define ABSENT(option) LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "this lmngr was built with " option " off; rebuild with it on")

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

#if !LMNGR_WITH_VERBS
lmngr_status lmngr_nc_from_pd(struct ibv_pd *pd, lmngr_nc **nc)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

lmngr_status lmngr_nc_from_pd_with(struct ibv_pd *pd, const lmngr_verbs_params *params, lmngr_nc **nc)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

lmngr_status lmngr_nc_open_devices(const lmngr_verbs_params *params, lmngr_nc **ncs, size_t capacity, size_t *count)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

struct ibv_pd *lmngr_nc_pd(const lmngr_nc *nc)
{
    return NULL;
}

size_t lmngr_verbs_flags(const lmngr_nc *nc)
{
    return 0;
}

lmngr_status lmngr_reg_keys(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, uint32_t *lkey, uint32_t *rkey)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

lmngr_status lmngr_reg_describe(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                lmngr_block_desc *desc)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

lmngr_status lmngr_block_keys(const lmngr_block *block, const lmngr_nc *nc, uint32_t *lkey, uint32_t *rkey)
{
    return ABSENT("LMNGR_WITH_VERBS");
}

lmngr_status lmngr_block_describe(const lmngr_block *block, const lmngr_nc *nc, lmngr_block_desc *desc)
{
    return ABSENT("LMNGR_WITH_VERBS");
}
#endif

#if !LMNGR_WITH_FABRIC
lmngr_status lmngr_nc_from_domain(struct fid_domain *domain, const struct fi_info *info,
                                  const lmngr_fabric_params *params, lmngr_nc **nc)
{
    return ABSENT("LMNGR_WITH_FABRIC");
}

struct fid_domain *lmngr_nc_domain(const lmngr_nc *nc)
{
    return NULL;
}

lmngr_status lmngr_fabric_describe_block(const lmngr_block *block, const lmngr_nc *nc, lmngr_fabric_desc *desc)
{
    return ABSENT("LMNGR_WITH_FABRIC");
}

lmngr_status lmngr_fabric_describe_reg(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                       lmngr_fabric_desc *desc)
{
    return ABSENT("LMNGR_WITH_FABRIC");
}
#endif

#if !LMNGR_WITH_URING
lmngr_status lmngr_nc_from_ring(struct io_uring *ring, unsigned slots, lmngr_nc **nc)
{
    return ABSENT("LMNGR_WITH_URING");
}

int lmngr_uring_index(const void *handle)
{
    return -1;
}
#endif

/* NOLINTEND(misc-unused-parameters) */
