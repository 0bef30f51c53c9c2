#include "coll/schedule/scratch.h"

#include <stdlib.h>

/* Heap scratch starts with its length. A context keeps one of each kind, so that its pages stay mapped and registered.
 */
enum { HEADER = LMI_CACHE_LINE, LARGEST_KEPT = 16 << 20 };

static size_t room_in(const void *allocation)
{
    return *(const size_t *)allocation;
}

bool coll_borrow_block(struct coll_context *context, size_t len, lmngr_block **borrowed)
{
    lmngr_block *block;
    if (len > context->block_size || lmngr_alloc(context->setup.pool, &block) != LMNGR_OK)
        return false;
    if ((uintptr_t)lmngr_block_addr(block) % _Alignof(max_align_t) != 0) {
        lmngr_free(block);
        return false;
    }
    *borrowed = block;
    return true;
}

lmngr_status coll_grow_scratch(struct coll_context *context, struct coll_scratch *scratch, size_t len)
{
    coll_return_scratch(context, scratch);
    void *allocation = atomic_exchange(&context->idle_scratch[scratch->kind], NULL);
    if (!allocation || room_in(allocation) < len) {
        free(allocation);
        allocation = aligned_alloc(LMI_CACHE_LINE, HEADER + lmi_align_up(len, LMI_CACHE_LINE));
        if (!allocation)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu bytes of scratch; free some", len);
        *(size_t *)allocation = len;
    }
    scratch->heap = (char *)allocation + HEADER;
    scratch->heap_len = room_in(allocation);
    return LMNGR_OK;
}

void coll_return_heap(struct coll_context *context, struct coll_scratch *scratch)
{
    void *allocation = scratch->heap - HEADER;
    free(scratch->heap_len > LARGEST_KEPT ? allocation
                                          : atomic_exchange(&context->idle_scratch[scratch->kind], allocation));
    scratch->heap = NULL;
    scratch->heap_len = 0;
}
