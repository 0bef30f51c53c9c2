#include "lmngr/mpool/extents.h"

#include <stdlib.h>

enum { TIGHT_FITS_TRIED = 8 };

struct extent *lmi_space_at(const struct space *space, uintptr_t address)
{
    struct lmi_range *place = lmi_ranges_at(&space->places, address);
    return place ? LMI_CONTAINER(place, struct extent, place) : NULL;
}

static void place(struct space *space, struct extent *extent, void *home, uintptr_t start, uintptr_t end,
                  enum extent_use use)
{
    *extent = (struct extent){.place = {.start = start, .end = end}, .home = home, .use = use};
    lmi_ranges_insert(&space->places, &extent->place);
    if (use == EXTENT_FREE)
        lmi_ranges_insert_key(&space->sizes, &extent->size, end - start);
}

static void displace(struct space *space, struct extent *extent)
{
    lmi_ranges_remove(&space->places, &extent->place);
    if (extent->use == EXTENT_FREE)
        lmi_ranges_remove(&space->sizes, &extent->size);
}

struct extent *lmi_space_add(struct space *space, void *home, uintptr_t start, uintptr_t end)
{
    struct extent *extent = malloc(sizeof *extent);
    if (extent)
        place(space, extent, home, start, end, EXTENT_FREE);
    return extent;
}

/* One with room for the alignment as well always does. */
struct extent *lmi_space_fit(const struct space *space, size_t len, size_t alignment)
{
    int tried = 0;
    LMI_EACH_OVERLAP (size, &space->sizes, tried < TIGHT_FITS_TRIED ? len : len + alignment, UINTPTR_MAX) {
        struct extent *extent = LMI_CONTAINER(size, struct extent, size);
        if (lmi_align_up(extent->place.start, alignment) + len <= extent->place.end)
            return extent;
        tried++;
    }
    return NULL;
}

static void keep_rest(struct space *space, struct extent *rest, void *home, uintptr_t start, uintptr_t end)
{
    if (start < end)
        place(space, rest, home, start, end, EXTENT_FREE);
    else
        free(rest);
}

struct extent *lmi_space_carve(struct space *space, struct extent *room, size_t len, size_t alignment)
{
    struct extent *before = malloc(sizeof *before), *after = malloc(sizeof *after);
    if (!before || !after) {
        free(before);
        free(after);
        return NULL;
    }
    uintptr_t start = lmi_align_up(room->place.start, alignment);
    displace(space, room);
    keep_rest(space, before, room->home, room->place.start, start);
    keep_rest(space, after, room->home, start + len, room->place.end);
    place(space, room, room->home, start, start + len, EXTENT_WHOLE);
    return room;
}

static void join_neighbour(struct space *space, const void *home, uintptr_t address, struct lmi_range *range)
{
    struct extent *neighbour = lmi_space_at(space, address);
    if (neighbour && neighbour->use == EXTENT_FREE && neighbour->home == home) {
        range->start = lmi_min(range->start, neighbour->place.start);
        range->end = lmi_max(range->end, neighbour->place.end);
        displace(space, neighbour);
        free(neighbour);
    }
}

void lmi_space_give(struct space *space, struct extent *extent)
{
    struct lmi_range range = extent->place;
    displace(space, extent);
    join_neighbour(space, extent->home, range.start - 1, &range);
    join_neighbour(space, extent->home, range.end, &range);
    place(space, extent, extent->home, range.start, range.end, EXTENT_FREE);
}

void lmi_space_clear(struct space *space, uintptr_t start, uintptr_t end)
{
    for (struct lmi_range *place; (place = lmi_ranges_next(&space->places, start, end, NULL));) {
        struct extent *extent = LMI_CONTAINER(place, struct extent, place);
        if (extent->use == EXTENT_BINNED)
            unlink_extent(extent);
        displace(space, extent);
        free(extent);
    }
}
