/* A pool as one range that peers reach by offset. */
#ifndef LMI_EXPOSE_H
#define LMI_EXPOSE_H

#include "lmngr/core/error.h"
#include <lmngr/lmngr.h>

/* Initialises the pool if need be, and describes all the memory that it may grow into. Until as many calls of
 * lmi_pool_conceal(), its chunks have no gap, it is not trimmed, and it cannot be destroyed. */
LMI_SHARED lmngr_status lmi_pool_expose(lmngr_pool *pool, lmngr_region *memory);

/* These two take no lock. The length is that of the blocks that the pool has now. */
LMI_SHARED void lmi_pool_conceal(lmngr_pool *pool);
LMI_SHARED size_t lmi_pool_exposed_len(const lmngr_pool *pool);

#endif
