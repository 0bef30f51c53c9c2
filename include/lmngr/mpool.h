/* Named memory pools, and an allocator whose memory comes from one of them and is registered with all the others.
 * A component is a kind of memory. A module (lmngr_mpool) is a named use of one, perhaps with a network context.
 * Any thread may call these functions, but nothing may race with the destruction of the object that it uses.
 *
 *     lmngr_mpool_open();
 *     lmngr_mpool_create("shared", NULL, &mpool);
 *     lmngr_allocator_create(mpool, NULL, &allocator);
 *     lmngr_mem_alloc(allocator, size, 0, &addr);
 */
#ifndef LMNGR_MPOOL_H
#define LMNGR_MPOOL_H

#include <lmngr/rcache.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lmngr_mpool lmngr_mpool;
typedef struct lmngr_allocator lmngr_allocator;

/** Built in are "heap", "huge" (reserved huge pages, or else transparent ones) and "shared" (memory that the node's
 *  other processes can map: see lmngr_shm_find()). May gain fields at the end. */
typedef struct lmngr_mpool_component {
    size_t struct_size;
    const char *name;
    void *arg;
    /** Given region->len, a multiple of 2 MiB, sets a page-aligned addr, and fd and offset if a file backs it.
     *  Returns 0 or an errno. The pages must stay the same until they are discarded or unmapped. */
    int (*map)(void *arg, lmngr_region *region);
    void (*unmap)(void *arg, const lmngr_region *region);
    /** Optional: gives back the pages of part of a region, which stays usable. With it, an allocator takes untouched
     *  memory to be free, and maps few large regions. Without it, it maps what it needs and unmaps what it gives back.
     */
    void (*discard)(void *arg, const lmngr_region *part);
} lmngr_mpool_component;

/** Opens the registry, which the calls below need. Opens are counted, and the last close forgets added components.
 *  @retval LMNGR_ERR_STATE From the last close, while modules remain. */
LMNGR_API lmngr_status lmngr_mpool_open(void);
LMNGR_API lmngr_status lmngr_mpool_close(void);

/** Copies the component and its name. */
LMNGR_API lmngr_status lmngr_mpool_add_component(const lmngr_mpool_component *component);

/** *component is valid until the last close.
 *  @retval LMNGR_ERR_NOT_FOUND The message lists the names that exist. */
LMNGR_API lmngr_status lmngr_mpool_find_component(const char *name, const lmngr_mpool_component **component);

typedef struct lmngr_mpool_params {
    size_t struct_size;
    const char *name; /**< Unique among modules. With NULL the module cannot be looked up. */
    lmngr_nc *nc;     /**< Optional. Allocators created later register their memory with it. */
} lmngr_mpool_params;

LMNGR_API lmngr_status lmngr_mpool_create(const char *component, const lmngr_mpool_params *params, lmngr_mpool **mpool);
LMNGR_API lmngr_status lmngr_mpool_find(const char *name, lmngr_mpool **mpool);

/** @retval LMNGR_ERR_STATE An allocator takes its memory from this module. */
LMNGR_API lmngr_status lmngr_mpool_destroy(lmngr_mpool *mpool);

enum {
    /** Registers with the modules' contexts at the first get, so that no allocation fails for want of pinning. */
    LMNGR_ALLOCATOR_LAZY = 1
};

typedef struct lmngr_allocator_params {
    size_t struct_size;
    size_t flags;      /**< LMNGR_ALLOCATOR_ bits. */
    size_t keep_bytes; /**< Most idle memory that is kept for reuse; 0 follows LMNGR_ALLOCATOR_KEEP. */
} lmngr_allocator_params;

/** Takes memory from `source`, and registers it with the context of every module that exists now. It does so in
 *  large pieces, which it reuses. A piece in which nothing is allocated is idle. Beyond keep_bytes of those, a free
 *  deregisters the ones that have been idle longest and gives their pages back, even if a peer maps them. Idle pieces
 *  also go when the pinned budget is full.
 *
 *  A piece is half as large as all earlier ones together, from 2 to 32 MiB, and at most an eighth of the pinned budget;
 *  a larger allocation has its own. If a piece cannot be registered, just the allocation is. Pages are committed when
 *  they are touched or pinned, and pieces that will be pinned are made of huge pages unless LMNGR_COLLAPSE=0. "heap"
 * and "shared" map sparse regions of up to 64 MiB, or a quarter of all earlier ones. An empty region is unmapped by a
 * trim, before a new one is mapped, or under `ulimit -v` at once. */
LMNGR_API lmngr_status lmngr_allocator_create(lmngr_mpool *source, const lmngr_allocator_params *params,
                                              lmngr_allocator **allocator);

/** Gives back every idle piece now. `bytes`, which may be NULL, gets their size. */
LMNGR_API lmngr_status lmngr_allocator_trim(lmngr_allocator *allocator, size_t *bytes);

/** @retval LMNGR_ERR_STATE Memory is still allocated, or an entry over it is held. */
LMNGR_API lmngr_status lmngr_allocator_destroy(lmngr_allocator *allocator);

/** The allocator's own cache, which has those contexts: get handles from it. Every other cache trusts the
 *  allocator's memory too, needs no monitor for it, and uses the same handles where it has the same context. */
LMNGR_API lmngr_rcache *lmngr_allocator_cache(lmngr_allocator *allocator);

/** Any size, even 0. `alignment` is 0 or a power of two; the least is 64, and 2 MiB from a size of 2 MiB.
 *  Sizes up to 16 KiB are rounded to a power of two, larger ones to pages by at most an eighth, and from 2 MiB to a
 *  multiple of that. A freed block of up to 1.5 times the size may be reused. A forked child has a copy of its own. */
LMNGR_API lmngr_status lmngr_mem_alloc(lmngr_allocator *allocator, size_t size, size_t alignment, void **addr);

/** NULL is ignored. It never reads through `addr`, so any pointer is safe.
 *  @retval LMNGR_ERR_NOT_FOUND The pointer is foreign: it lies outside the allocator's memory.
 *  @retval LMNGR_ERR_ARG It lies inside, but is already free or is not where an allocation starts. */
LMNGR_API lmngr_status lmngr_mem_free(lmngr_allocator *allocator, void *addr);

#ifdef __cplusplus
}
#endif
#endif
