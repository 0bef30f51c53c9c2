#include "hosts/mpi/datatype/layout.h"

#include <stdlib.h>
#include <string.h>

struct dropin_layout *dropin_layout_create(size_t most_parts, ptrdiff_t extent)
{
    struct dropin_layout *layout = malloc(sizeof *layout + most_parts * sizeof *layout->parts);
    if (!layout)
        return NULL;
    atomic_init(&layout->references, 1);
    layout->is_permanent = layout->has_children = false;
    layout->places = NULL;
    layout->weight = layout->size = layout->part_count = 0;
    layout->extent = extent;
    return layout;
}

struct dropin_layout *dropin_layout_create_placed(size_t count, const int *places, ptrdiff_t unit, size_t len,
                                                  ptrdiff_t extent)
{
    size_t bytes = count * sizeof *places;
    struct dropin_layout *layout = dropin_layout_create(bytes / sizeof *layout->parts + 1, extent);
    if (!layout)
        return NULL;
    layout->places = memcpy(layout->parts, places, bytes);
    layout->unit = unit;
    layout->run_len = len;
    layout->size = count * len;
    layout->weight = count;
    return layout;
}

void dropin_layout_destroy(struct dropin_layout *layout)
{
    for (size_t i = 0; layout->has_children && i < layout->part_count; i++)
        dropin_layout_release(layout->parts[i].child);
    free(layout);
}

static size_t part_begin(const struct dropin_layout *layout, size_t index)
{
    return index == 0 ? 0 : layout->parts[index - 1].end;
}

static bool continues_last_run(const struct dropin_layout *layout, ptrdiff_t offset)
{
    if (layout->part_count == 0)
        return false;
    size_t index = layout->part_count - 1;
    const struct dropin_part *last = &layout->parts[index];
    return !last->child && last->offset + (ptrdiff_t)(last->end - part_begin(layout, index)) == offset;
}

void dropin_layout_add(struct dropin_layout *layout, ptrdiff_t offset, size_t count, struct dropin_layout *child)
{
    size_t bytes = child ? count * child->size : count;
    if (bytes == 0)
        return;
    layout->weight += child ? child->weight : 1;
    if (child && dropin_layout_is_flat(child, count)) {
        offset += child->parts[0].offset;
        child = NULL;
    }
    layout->has_children |= child != NULL;
    if (child || !continues_last_run(layout, offset))
        layout->parts[layout->part_count++] =
            (struct dropin_part){offset, 0, child ? dropin_layout_retain(child) : NULL};
    layout->size += bytes;
    layout->parts[layout->part_count - 1].end = layout->size;
}

void dropin_layout_add_listed(struct dropin_layout *layout, size_t count, const MPI_Count *lengths, size_t length_step,
                              const MPI_Count *displs, ptrdiff_t unit, struct dropin_layout *child)
{
    if (!dropin_layout_is_flat(child, SIZE_MAX)) {
        for (size_t i = 0; i < count; i++)
            dropin_layout_add(layout, displs[i] * unit, (size_t)lengths[i * length_step], child);
        return;
    }
    /* Lists are long, and most are of plain numbers. */
    size_t parts = 0, size = 0, child_size = child->size;
    ptrdiff_t run_end = PTRDIFF_MIN, first = child->parts[0].offset;
    for (size_t i = 0; i < count; i++) {
        size_t bytes = (size_t)lengths[i * length_step] * child_size;
        ptrdiff_t offset = displs[i] * unit + first;
        if (bytes == 0)
            continue;
        size += bytes;
        if (offset == run_end)
            layout->parts[parts - 1].end = size;
        else
            layout->parts[parts++] = (struct dropin_part){offset, size, NULL};
        run_end = offset + (ptrdiff_t)bytes;
    }
    layout->part_count = parts;
    layout->size = size;
    layout->weight = count;
}

struct cursor {
    char *packed;
    bool packing;
};

static inline __attribute__((always_inline)) void copy_strided(char *to, ptrdiff_t to_step, const char *from,
                                                               ptrdiff_t from_step, size_t len, size_t count)
{
    for (size_t i = 0; i < count; i++)
        memcpy(to + (ptrdiff_t)i * to_step, from + (ptrdiff_t)i * from_step, len);
}

/* With a constant length, memcpy becomes a load or two and as many stores. */
static inline __attribute__((always_inline)) void copy_any(char *to, ptrdiff_t to_step, const char *from,
                                                           ptrdiff_t from_step, size_t len, size_t count)
{
    if (len == 8)
        copy_strided(to, to_step, from, from_step, 8, count);
    else if (len == 4)
        copy_strided(to, to_step, from, from_step, 4, count);
    else if (len == 16)
        copy_strided(to, to_step, from, from_step, 16, count);
    else if (len == 12)
        copy_strided(to, to_step, from, from_step, 12, count);
    else
        copy_strided(to, to_step, from, from_step, len, count);
}

static inline __attribute__((always_inline)) void copy_runs(struct cursor *cursor, uintptr_t address, ptrdiff_t stride,
                                                            size_t len, size_t count)
{
    if (cursor->packing)
        copy_any(cursor->packed, (ptrdiff_t)len, (char *)address, stride, len, count);
    else
        copy_any((char *)address, stride, cursor->packed, (ptrdiff_t)len, len, count);
    cursor->packed += len * count;
}

static size_t part_holding(const struct dropin_layout *layout, size_t position)
{
    size_t low = 0, high = layout->part_count - 1;
    while (position > 0 && low < high) {
        size_t middle = (low + high) / 2;
        if (layout->parts[middle].end <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void copy_elements(struct cursor *cursor, const struct dropin_layout *layout, uintptr_t origin, size_t skip,
                          size_t len);

/* Copies the plain parts from `part` on that end by `to`, where the first begins at *from. Gives the next part. */
static inline __attribute__((always_inline)) const struct dropin_part *
copy_whole_runs(struct cursor *cursor, bool packing, const struct dropin_part *part, uintptr_t origin, size_t *from,
                size_t to)
{
    struct cursor own = {cursor->packed, packing};
    size_t at = *from;
    for (; at < to && !part->child && part->end <= to; part++) {
        size_t end = part->end;
        copy_runs(&own, origin + (uintptr_t)part->offset, 0, end - at, 1);
        at = end;
    }
    cursor->packed = own.packed;
    *from = at;
    return part;
}

static inline __attribute__((always_inline)) void copy_whole_places(struct cursor *cursor, bool packing,
                                                                    const int *places, size_t count, uintptr_t origin,
                                                                    ptrdiff_t unit, size_t len)
{
    struct cursor own = {cursor->packed, packing};
    for (size_t i = 0; i < count; i++)
        copy_runs(&own, origin + (uintptr_t)(places[i] * unit), 0, len, 1);
    cursor->packed = own.packed;
}

static void copy_placed(struct cursor *cursor, const struct dropin_layout *layout, uintptr_t origin, size_t from,
                        size_t to)
{
    size_t len = layout->run_len;
    while (from < to) {
        const int *place = layout->places + from / len;
        size_t skip = from % len, whole = skip > 0 ? 0 : (to - from) / len;
        size_t bytes = whole > 0 ? whole * len : lmi_min(len - skip, to - from);
        if (whole == 0)
            copy_runs(cursor, origin + (uintptr_t)(*place * layout->unit) + skip, 0, bytes, 1);
        else if (cursor->packing)
            copy_whole_places(cursor, true, place, whole, origin, layout->unit, len);
        else
            copy_whole_places(cursor, false, place, whole, origin, layout->unit, len);
        from += bytes;
    }
}

static void copy_within_element(struct cursor *cursor, const struct dropin_layout *layout, uintptr_t origin,
                                size_t from, size_t to)
{
    size_t index = part_holding(layout, from), skip = from - part_begin(layout, index);
    for (const struct dropin_part *part = &layout->parts[index]; from < to; skip = 0) {
        size_t len = lmi_min(part->end, to) - from;
        if (part->child)
            copy_elements(cursor, part->child, origin + (uintptr_t)part->offset, skip, len);
        else
            copy_runs(cursor, origin + (uintptr_t)part->offset + skip, 0, len, 1);
        from += len;
        part = cursor->packing ? copy_whole_runs(cursor, true, part + 1, origin, &from, to)
                               : copy_whole_runs(cursor, false, part + 1, origin, &from, to);
    }
}

static void copy_elements(struct cursor *cursor, const struct dropin_layout *layout, uintptr_t origin, size_t skip,
                          size_t len)
{
    if (skip >= layout->size) {
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a layout that has bytes to copy is not empty. */
        origin += skip / layout->size * (uintptr_t)layout->extent;
        skip %= layout->size;
    }
    while (len > 0) {
        size_t count = 1, bytes = lmi_min(len, layout->size - skip);
        if (bytes == layout->size && dropin_layout_is_flat(layout, 1)) {
            count = len / bytes;
            copy_runs(cursor, origin + (uintptr_t)layout->parts[0].offset, layout->extent, bytes, count);
        } else if (layout->places) {
            copy_placed(cursor, layout, origin, skip, skip + bytes);
        } else {
            copy_within_element(cursor, layout, origin, skip, skip + bytes);
        }
        origin += count * (uintptr_t)layout->extent;
        len -= count * bytes;
        skip = 0;
    }
}

static void copy(struct cursor cursor, const struct dropin_layout *layout, uintptr_t origin, size_t skip, size_t len)
{
    if (len == 0)
        return;
    if (dropin_layout_is_flat(layout, SIZE_MAX))
        copy_runs(&cursor, origin + (uintptr_t)layout->parts[0].offset + skip, 0, len, 1);
    else
        copy_elements(&cursor, layout, origin, skip, len);
}

void dropin_pack(const struct dropin_layout *layout, uintptr_t origin, size_t skip, size_t len, void *packed)
{
    copy((struct cursor){packed, true}, layout, origin, skip, len);
}

void dropin_unpack(const struct dropin_layout *layout, uintptr_t origin, size_t skip, size_t len, const void *packed)
{
    copy((struct cursor){(char *)packed, false}, layout, origin, skip, len);
}

void dropin_copy(const struct dropin_layout *from, uintptr_t from_origin, const struct dropin_layout *to,
                 uintptr_t to_origin, size_t len)
{
    if (dropin_layout_is_flat(from, SIZE_MAX) && dropin_layout_is_flat(to, SIZE_MAX)) {
        memmove((void *)(to_origin + (uintptr_t)to->parts[0].offset),
                (void *)(from_origin + (uintptr_t)from->parts[0].offset), len);
        return;
    }
    char piece[512];
    for (size_t done = 0; done < len; done += sizeof piece) {
        size_t bytes = lmi_min(len - done, sizeof piece);
        dropin_pack(from, from_origin, done, bytes, piece);
        dropin_unpack(to, to_origin, done, bytes, piece);
    }
}

void dropin_copy_pairs(const struct dropin_layout *layout, const char *from, char *to, size_t count)
{
    for (size_t i = 0; i < layout->part_count; i++) {
        const struct dropin_part *part = &layout->parts[i];
        copy_any(to + part->offset, layout->extent, from + part->offset, layout->extent,
                 part->end - part_begin(layout, i), count);
    }
}
