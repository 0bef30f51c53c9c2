/* What the registry and the allocator share. */
#ifndef LMI_MPOOL_H
#define LMI_MPOOL_H

#include "lmngr/core/error.h"
#include <lmngr/mpool.h>

extern const lmngr_mpool_component lmi_heap_component, lmi_huge_component, lmi_shared_component;

struct lmi_mpool_contexts {
    size_t count, pinning; /* how many there are, and how many of them pin pages */
    size_t max_reg_bytes;  /* the least of theirs */
};

/* Keeps the module from being destroyed, and appends every module's context to the cache. */
lmngr_status lmi_mpool_use(lmngr_mpool *mpool, lmngr_rcache *cache, const lmngr_mpool_component **component,
                           struct lmi_mpool_contexts *contexts);
void lmi_mpool_unuse(lmngr_mpool *mpool);

#endif
