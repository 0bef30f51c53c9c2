/* A block's keys on a verbs context. */
#include "lmngr/pool/pool.h"
#include <infiniband/verbs.h>
#include <lmngr/verbs.h>

lmngr_status lmngr_block_keys(const lmngr_block *block, const lmngr_nc *nc, uint32_t *lkey, uint32_t *rkey)
{
    if (!block || !lmngr_nc_pd(nc))
        return LMI_FAIL(LMNGR_ERR_ARG, "keys need a block and a verbs context, which \"%s\" is not", lmngr_nc_name(nc));
    const struct ibv_mr *mr = lmngr_block_handle(block, nc);
    if (!mr)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "block %u is not lent, or its pool lacks context \"%s\"", block->index,
                        nc->name);
    if (lkey)
        *lkey = mr->lkey;
    if (rkey)
        *rkey = mr->rkey;
    return LMNGR_OK;
}

lmngr_status lmngr_block_describe(const lmngr_block *block, const lmngr_nc *nc, lmngr_block_desc *desc)
{
    if (!block || !desc)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_block_describe: the block or the output is NULL");
    const lmngr_pool *pool = block->pool;
    /* Read first, so that a removed key never carries the generation that its removal began. */
    lmngr_block_desc made = {.addr = (uintptr_t)block->addr,
                             .len = pool->shape.block_size,
                             .generation = pool->generation,
                             .access = pool->params.access & (LMNGR_ACCESS_REMOTE_READ | LMNGR_ACCESS_REMOTE_WRITE)};
    lmngr_status status = lmngr_block_keys(block, nc, NULL, &made.rkey);
    if (status == LMNGR_OK)
        *desc = made;
    return status;
}
