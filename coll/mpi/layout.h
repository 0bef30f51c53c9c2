/* Where a datatype's bytes lie, and copying any part of their packed stream. The host's MPI_Pack cannot stop inside
 * an element, which may be larger than the memory that we can spare. */
#ifndef COLL_MPI_LAYOUT_H
#define COLL_MPI_LAYOUT_H

#include "lmngr/core/base.h"
#include <stdatomic.h>

/* Consecutive elements of `child`, or plain bytes if that is NULL. It is never empty. */
struct coll_part {
    ptrdiff_t offset;
    size_t end; /* in the element's packed bytes; the part begins where the one before it ends */
    struct coll_layout *child;
};

/* One element. It does not change once it is built, so threads may share it. */
struct coll_layout {
    atomic_size_t references;
    size_t size;
    ptrdiff_t extent;
    size_t part_count;
    struct coll_part parts[];
};

/* An empty layout with room for so many calls of coll_layout_add(), or NULL. */
struct coll_layout *coll_layout_create(size_t most_parts, ptrdiff_t extent);

/* Appends `count` elements of `child`, or as many bytes if it is NULL. The caller keeps its reference to the child. */
void coll_layout_add(struct coll_layout *layout, ptrdiff_t offset, size_t count, struct coll_layout *child);

struct coll_layout *coll_layout_retain(struct coll_layout *layout);
void coll_layout_release(struct coll_layout *layout);

/* Whether `count` elements are their own packed stream, which then starts at parts[0].offset. */
static inline bool coll_layout_is_flat(const struct coll_layout *layout, size_t count)
{
    return layout->part_count == 1 && !layout->parts[0].child &&
           (count <= 1 || layout->extent == (ptrdiff_t)layout->size);
}

/* Both copy the bytes from `skip` to `skip + len` of the packed stream of the elements at `origin`. That is an integer
 * because it may be MPI_BOTTOM. */
void coll_pack(const struct coll_layout *layout, uintptr_t origin, size_t skip, size_t len, void *packed);
void coll_unpack(const struct coll_layout *layout, uintptr_t origin, size_t skip, size_t len, const void *packed);

#endif
