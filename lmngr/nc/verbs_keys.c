/* The keys of blocks and of caches' entries on a verbs context. */
#include "lmngr/nc/nc.h"
#include "lmngr/nc/place.h"
#include <infiniband/verbs.h>

static lmngr_status check_context(const lmngr_nc *nc)
{
    return lmngr_nc_pd(nc)
               ? LMNGR_OK
               : LMI_FAIL(LMNGR_ERR_ARG, "keys need a verbs context, which \"%s\" is not", lmngr_nc_name(nc));
}

static lmngr_status give_keys(const struct lmi_place *place, uint32_t *lkey, uint32_t *rkey)
{
    const struct ibv_mr *mr = place->handle;
    if (lkey)
        *lkey = mr->lkey;
    if (rkey)
        *rkey = mr->rkey;
    return LMNGR_OK;
}

static lmngr_status describe(const struct lmi_place *place, const void *addr, size_t len, lmngr_block_desc *desc)
{
    if (!desc)
        return LMI_FAIL(LMNGR_ERR_ARG, "the lmngr_block_desc to fill is NULL");
    *desc = (lmngr_block_desc){.addr = (uintptr_t)addr,
                               .len = lmi_min(len, place->end - (uintptr_t)addr),
                               .generation = place->generation,
                               .access = place->access & LMI_REMOTE_ACCESS};
    return give_keys(place, NULL, &desc->rkey);
}

lmngr_status lmngr_block_keys(const lmngr_block *block, const lmngr_nc *nc, uint32_t *lkey, uint32_t *rkey)
{
    struct lmi_place place;
    lmngr_status status = check_context(nc);
    if (status != LMNGR_OK || (status = lmi_block_locate(block, nc, &place)) != LMNGR_OK)
        return status;
    return give_keys(&place, lkey, rkey);
}

lmngr_status lmngr_block_describe(const lmngr_block *block, const lmngr_nc *nc, lmngr_block_desc *desc)
{
    struct lmi_place place;
    lmngr_status status = check_context(nc);
    if (status != LMNGR_OK || (status = lmi_block_locate(block, nc, &place)) != LMNGR_OK)
        return status;
    return describe(&place, lmngr_block_addr(block), lmngr_block_size(block), desc);
}

lmngr_status lmngr_reg_keys(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, uint32_t *lkey, uint32_t *rkey)
{
    struct lmi_place place;
    lmngr_status status = check_context(nc);
    if (status != LMNGR_OK || (status = lmi_reg_locate(reg, nc, addr, &place)) != LMNGR_OK)
        return status;
    return give_keys(&place, lkey, rkey);
}

lmngr_status lmngr_reg_describe(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                lmngr_block_desc *desc)
{
    struct lmi_place place;
    lmngr_status status = check_context(nc);
    if (status != LMNGR_OK || (status = lmi_reg_locate_range(reg, nc, addr, len, &place)) != LMNGR_OK)
        return status;
    return describe(&place, addr, len, desc);
}
