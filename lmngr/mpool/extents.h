/* Address space cut into extents of whole pages. The caller provides the lock. All bookkeeping lies outside the memory,
 * where no peer, device or forked child can reach it. */
#ifndef LMI_EXTENTS_H
#define LMI_EXTENTS_H

#include "lmngr/core/ranges.h"

enum { SLAB_BYTES = 64 * 1024, SMALLEST_SLOT = 64, SLAB_WORDS = SLAB_BYTES / SMALLEST_SLOT / 64 };

/* A BINNED extent has been freed, but is kept whole for the next request of its size. A RETIRED one is never used
 * again. */
enum extent_use { EXTENT_FREE, EXTENT_BINNED, EXTENT_WHOLE, EXTENT_SLAB, EXTENT_RETIRED };

struct extent {
    struct lmi_range place;
    void *home; /* the region or piece that it lies in; extents of different homes never join */
    enum extent_use use;
    struct extent *next, **link; /* in a bin, or among the slabs of its size that have a free slot */
    struct lmi_range size;       /* among the space's sizes while it is free */
    /* For a slab: */
    size_t slot_bytes, slots_used;
    uint64_t taken[SLAB_WORDS];
};

struct space {
    struct lmi_ranges places, sizes;
};

static inline size_t extent_len(const struct extent *extent)
{
    return extent->place.end - extent->place.start;
}

static inline void push_extent(struct extent **list, struct extent *extent)
{
    extent->link = list;
    extent->next = *list;
    if (extent->next)
        extent->next->link = &extent->next;
    *list = extent;
}

static inline void unlink_extent(struct extent *extent)
{
    *extent->link = extent->next;
    if (extent->next)
        extent->next->link = extent->link;
}

/* Adds a free extent. This and lmi_space_carve() give NULL, and change nothing, if there is no memory. */
struct extent *lmi_space_add(struct space *space, void *home, uintptr_t start, uintptr_t end);

/* The smallest free extent with room for the request, or NULL. Both numbers are multiples of the page size. */
struct extent *lmi_space_fit(const struct space *space, size_t len, size_t alignment);

/* Cuts a WHOLE extent out of a free one that has room for it. */
struct extent *lmi_space_carve(struct space *space, struct extent *room, size_t len, size_t alignment);

/* Makes the extent free, and widens it over its free neighbours. */
void lmi_space_give(struct space *space, struct extent *extent);

/* Forgets every extent that overlaps the range. */
void lmi_space_clear(struct space *space, uintptr_t start, uintptr_t end);

struct extent *lmi_space_at(const struct space *space, uintptr_t address);

#endif
