/* Where a datatype's bytes lie, and copying any part of their packed stream. The host's MPI_Pack cannot stop inside
 * an element, which may be larger than the memory that we can spare. */
#ifndef HOSTS_MPI_DATATYPE_LAYOUT_H
#define HOSTS_MPI_DATATYPE_LAYOUT_H

#include "hosts/mpi/base/host.h"

/* Consecutive elements of `child`, or plain bytes if that is NULL. It is never empty. */
struct dropin_part {
    ptrdiff_t offset;
    size_t end; /* in the element's packed bytes; the part begins where the one before it ends */
    struct dropin_layout *child;
};

/* One element. It does not change once it is built, so threads may share it. */
struct dropin_layout {
    atomic_size_t references;
    bool is_permanent; /* its references are not counted */
    bool has_children;
    size_t weight; /* how many pieces it was built from */
    size_t size;
    ptrdiff_t extent;
    /* If `places` is set there are no parts, but runs of `run_len` bytes at `places[i] * unit`. */
    const int *places;
    ptrdiff_t unit;
    size_t run_len;
    size_t part_count;
    struct dropin_part parts[];
};

/* An empty layout with room for so many calls of dropin_layout_add(), or NULL. */
struct dropin_layout *dropin_layout_create(size_t most_parts, ptrdiff_t extent);

/* Appends `count` elements of `child`, or as many bytes if it is NULL. The caller keeps its reference to the child. */
void dropin_layout_add(struct dropin_layout *layout, ptrdiff_t offset, size_t count, struct dropin_layout *child);

/* Fills an empty layout with `count` blocks of children. Block i has lengths[i * length_step] of them, at
 * displs[i] * unit. */
void dropin_layout_add_listed(struct dropin_layout *layout, size_t count, const MPI_Count *lengths, size_t length_step,
                              const MPI_Count *displs, ptrdiff_t unit, struct dropin_layout *child);

/* A layout of `count` equal runs of `len` bytes, at `places[i] * unit`, or NULL. It keeps the list as it is,
 * which is far quicker to build and to follow than a part for each. */
struct dropin_layout *dropin_layout_create_placed(size_t count, const int *places, ptrdiff_t unit, size_t len,
                                                  ptrdiff_t extent);

void dropin_layout_destroy(struct dropin_layout *layout);

/* Both take NULL. */
static inline struct dropin_layout *dropin_layout_retain(struct dropin_layout *layout)
{
    if (layout && !layout->is_permanent)
        atomic_fetch_add_explicit(&layout->references, 1, memory_order_relaxed);
    return layout;
}

static inline void dropin_layout_release(struct dropin_layout *layout)
{
    /* The only holder need not count. The acquire pairs with the others' subtractions. */
    if (layout && !layout->is_permanent &&
        (atomic_load_explicit(&layout->references, memory_order_acquire) == 1 ||
         atomic_fetch_sub(&layout->references, 1) == 1))
        dropin_layout_destroy(layout);
}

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

/* Copies the first `len` bytes of one packed stream to another. */
void dropin_copy(const struct dropin_layout *from, uintptr_t from_origin, const struct dropin_layout *to,
                 uintptr_t to_origin, size_t len);

/* Copies `count` elements of a predefined pair, but not their padding. */
void dropin_copy_pairs(const struct dropin_layout *layout, const char *from, char *to, size_t count);

#endif
