/* Working memory for one collective. Taking it never waits. */
#ifndef COLL_SCRATCH_H
#define COLL_SCRATCH_H

#include "coll/team/context.h"
#include <lmngr/lmngr.h>

/* False if no block is free, or blocks are too small or too oddly aligned to hold a vector of `len` bytes. */
bool coll_borrow_block(struct coll_context *context, size_t len, lmngr_block **block);

enum { COLL_SMALL_SCRATCH = 512 };

struct coll_scratch {
    int kind; /* which of the context's idle ones it takes */
    char *heap;
    size_t heap_len;
    char small[LMI_CACHE_LINE + COLL_SMALL_SCRATCH]; /* used from its first whole cache line on */
};

lmngr_status coll_grow_scratch(struct coll_context *context, struct coll_scratch *scratch, size_t len);
void coll_return_heap(struct coll_context *context, struct coll_scratch *scratch);

/* *at starts on a cache line, and lasts until the scratch is next taken or returned. */
static inline lmngr_status coll_take_scratch(struct coll_context *context, struct coll_scratch *scratch, size_t len,
                                             char **at)
{
    if (len > COLL_SMALL_SCRATCH && len > scratch->heap_len)
        BCOL_TRY(coll_grow_scratch(context, scratch, len));
    *at = len > COLL_SMALL_SCRATCH ? scratch->heap : (char *)lmi_align_up((uintptr_t)scratch->small, LMI_CACHE_LINE);
    return LMNGR_OK;
}

static inline void coll_return_scratch(struct coll_context *context, struct coll_scratch *scratch)
{
    if (scratch->heap)
        coll_return_heap(context, scratch);
}

#endif
