/* The regions that an allocator has mapped, from which its pieces are cut. The caller provides the lock. */
#ifndef LMI_ARENA_H
#define LMI_ARENA_H

#include "lmngr/mpool/extents.h"
#include "lmngr/mpool/mpool.h"
#include "lmngr/rcache/owned.h"

struct region {
    struct lmi_owned owned;
    lmngr_region memory;
    void *shm_handle;
    bool inherited; /* from before a fork: it is freed into, but never reused or discarded */
    struct region *next;
};

struct arena {
    const lmngr_mpool_component *component;
    lmngr_nc *shm; /* told of each region, or NULL */
    struct region *regions;
    size_t mapped;
    struct space space; /* an extent's home is its region */
};

/* Takes an extent, mapping a region if need be. Both numbers are multiples of the page size. */
lmngr_status lmi_arena_take(struct arena *arena, size_t len, size_t alignment, struct extent **extent);

/* Gives back the pages of an extent that is taken, and tells the caches. Needs no lock. */
void lmi_arena_discard(const struct arena *arena, const struct extent *extent);

void lmi_arena_give(struct arena *arena, struct extent *extent);
void lmi_arena_unmap_empty(struct arena *arena);
void lmi_arena_unmap_all(struct arena *arena);

#endif
