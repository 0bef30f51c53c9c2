/* The registration that holds a block or part of a cache's entry, from which each kind of context makes its keys. */
#ifndef LMI_PLACE_H
#define LMI_PLACE_H

#include "lmngr/core/error.h"
#include <lmngr/lmngr.h>

struct lmi_place {
    void *handle;
    uintptr_t start, end; /* exactly what the context was asked to register */
    unsigned access;
    uint64_t generation; /* the pool's, or 0 */
};

/* From the pool. LMNGR_ERR_NOT_FOUND if it lacks the context or the block is not lent. */
lmngr_status lmi_block_locate(const lmngr_block *block, const lmngr_nc *nc, struct lmi_place *place);

/* From the cache, with the errors of lmngr_reg_segment(). */
lmngr_status lmi_reg_locate(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, struct lmi_place *place);

/* The registration in which a range starts, if all of the range lies in the entry. */
static inline lmngr_status lmi_reg_locate_range(const lmngr_reg *reg, const lmngr_nc *nc, const void *addr, size_t len,
                                                struct lmi_place *place)
{
    lmngr_status status = lmi_reg_locate(reg, nc, addr, place);
    if (status == LMNGR_OK && len > (uintptr_t)lmngr_reg_addr(reg) + lmngr_reg_len(reg) - (uintptr_t)addr)
        return LMI_FAIL(LMNGR_ERR_ARG, "%zu bytes at %p run past the entry's %zu bytes at %p", len, addr,
                        lmngr_reg_len(reg), lmngr_reg_addr(reg));
    return status;
}

#endif
