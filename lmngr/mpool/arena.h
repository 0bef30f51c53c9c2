/* An allocator's regions, cut into extents of whole pages. The caller provides the lock. All bookkeeping lies outside
 * the memory, where no peer, device or forked child can reach it. */
#ifndef LMI_ARENA_H
#define LMI_ARENA_H

#include "lmngr/mpool/mpool.h"
#include "lmngr/rcache/owned.h"

enum { SLAB_BYTES = 64 * 1024, SMALLEST_SLOT = 64, SLAB_WORDS = SLAB_BYTES / SMALLEST_SLOT / 64 };

struct region {
    struct lmi_owned owned;
    lmngr_region memory;
    void *shm_handle;
    void *copy;     /* during a fork, what the child will have instead */
    bool inherited; /* from before a fork: it is freed into, but never reused or discarded */
    struct region *next;
};

/* An extent that is SET_ASIDE is being prepared or cleared with the lock let go, or must never be reused. */
enum extent_use { EXTENT_FREE, EXTENT_SET_ASIDE, EXTENT_WHOLE, EXTENT_SLAB };

struct extent {
    struct lmi_range place;
    struct lmi_range size; /* among the arena's sizes while it is free */
    struct region *region;
    enum extent_use use;
    lmngr_reg *hold; /* keeps it registered, unless the allocator is lazy */
    bool committed;
    /* For a slab: */
    size_t slot_bytes, slots_used;
    uint64_t taken[SLAB_WORDS];
    struct extent *next, **link; /* among those of its size that have a free slot */
};

struct arena {
    const lmngr_mpool_component *component;
    lmngr_nc *shm; /* told of each region, or NULL */
    struct region *regions;
    size_t mapped;
    struct lmi_ranges places, sizes;
};

static inline size_t extent_len(const struct extent *extent)
{
    return extent->place.end - extent->place.start;
}

/* Sets an extent aside, mapping a region if need be. Both numbers are multiples of the page size. */
lmngr_status lmi_arena_take(struct arena *arena, size_t len, size_t alignment, struct extent **extent);

/* Gives back the pages of an extent that is set aside, and tells the caches. Needs no lock. */
void lmi_arena_discard(const struct arena *arena, const struct extent *extent);

void lmi_arena_give(struct arena *arena, struct extent *extent);
struct extent *lmi_arena_at(const struct arena *arena, uintptr_t address);
void lmi_arena_unmap_all(struct arena *arena);

/* The three stages of a fork, with the lock held throughout. */
void lmi_arena_before_fork(struct arena *arena);
void lmi_arena_in_parent(struct arena *arena);
void lmi_arena_in_child(struct arena *arena);

#endif
