/* Where a datatype's bytes lie, and copying any part of their packed stream. The host's MPI_Pack cannot stop inside
 * an element, which may be larger than the memory that we can spare. */
#ifndef HOSTS_MPI_LAYOUT_H
#define HOSTS_MPI_LAYOUT_H

#include "lmngr/core/base.h"
#include <stdatomic.h>

/* Consecutive elements of `child`, or plain bytes if that is NULL. It is never empty. */
struct dropin_part {
    ptrdiff_t offset;
    size_t end; /* in the element's packed bytes; the part begins where the one before it ends */
    struct dropin_layout *child;
};

/* One element. It does not change once it is built, so threads may share it. */
struct dropin_layout {
    atomic_size_t references;
    size_t size;
    ptrdiff_t extent;
    size_t part_count;
    struct dropin_part parts[];
};

/* An empty layout with room for so many calls of dropin_layout_add(), or NULL. */
struct dropin_layout *dropin_layout_create(size_t most_parts, ptrdiff_t extent);

/* Appends `count` elements of `child`, or as many bytes if it is NULL. The caller keeps its reference to the child. */
void dropin_layout_add(struct dropin_layout *layout, ptrdiff_t offset, size_t count, struct dropin_layout *child);

struct dropin_layout *dropin_layout_retain(struct dropin_layout *layout);
void dropin_layout_release(struct dropin_layout *layout);

/* Whether `count` elements are their own packed stream, which then starts at parts[0].offset. */
static inline bool dropin_layout_is_flat(const struct dropin_layout *layout, size_t count)
{
    return layout->part_count == 1 && !layout->parts[0].child &&
           (count <= 1 || layout->extent == (ptrdiff_t)layout->size);
}

/* Both copy the bytes from `skip` to `skip + len` of the packed stream of the elements at `origin`. That is an integer
 * because it may be MPI_BOTTOM. */
void dropin_pack(const struct dropin_layout *layout, uintptr_t origin, size_t skip, size_t len, void *packed);
void dropin_unpack(const struct dropin_layout *layout, uintptr_t origin, size_t skip, size_t len, const void *packed);

#endif
