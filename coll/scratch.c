#include "coll/scratch.h"

#include <stdlib.h>

/* Heap scratch starts with its length. A context keeps one such, so that its pages stay mapped and registered. */
enum { HEADER = LMI_CACHE_LINE, LARGEST_KEPT = 16 << 20 };

static size_t room_in(const void *allocation)
{
    return *(const size_t *)allocation;
}

bool coll_borrow_block(struct coll_context *context, size_t len, lmngr_block **borrowed)
{
    lmngr_block *block;
    if (len > context->block_size || lmngr_alloc(context->pool, &block) != LMNGR_OK)
        return false;
    if ((uintptr_t)lmngr_block_addr(block) % _Alignof(max_align_t) != 0) {
        lmngr_free(block);
        return false;
    }
    *borrowed = block;
    return true;
}

lmngr_status coll_take_scratch(struct coll_context *context, size_t len, char **scratch)
{
    void *allocation = atomic_exchange(&context->idle_scratch, NULL);
    if (!allocation || room_in(allocation) < len) {
        free(allocation);
        allocation = aligned_alloc(LMI_CACHE_LINE, HEADER + lmi_align_up(len, LMI_CACHE_LINE));
        if (!allocation)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu bytes of scratch; free some", len);
        *(size_t *)allocation = len;
    }
    *scratch = (char *)allocation + HEADER;
    return LMNGR_OK;
}

void coll_return_scratch(struct coll_context *context, char *scratch)
{
    void *allocation = scratch - HEADER;
    free(room_in(allocation) > LARGEST_KEPT ? allocation : atomic_exchange(&context->idle_scratch, allocation));
}
