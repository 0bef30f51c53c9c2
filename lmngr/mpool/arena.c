#include "lmngr/mpool/arena.h"

#include "lmngr/mpool/collapse.h"
#include "lmngr/nc/nc.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/releases.h"
#include <stdlib.h>
#include <string.h>

/* Each region is twice as large as all before it, so there are few, with a descriptor each. */
enum { FIRST_REGION = 64 << 20, TIGHT_FITS_TRIED = 8 };

struct extent *lmi_arena_at(const struct arena *arena, uintptr_t address)
{
    struct lmi_range *place = lmi_ranges_at(&arena->places, address);
    return place ? LMI_CONTAINER(place, struct extent, place) : NULL;
}

static void place(struct arena *arena, struct extent *extent, struct region *region, uintptr_t start, uintptr_t end,
                  enum extent_use use)
{
    *extent = (struct extent){.place = {.start = start, .end = end}, .region = region, .use = use};
    lmi_ranges_insert(&arena->places, &extent->place);
    if (use == EXTENT_FREE)
        lmi_ranges_insert_key(&arena->sizes, &extent->size, end - start);
}

static void displace(struct arena *arena, struct extent *extent)
{
    lmi_ranges_remove(&arena->places, &extent->place);
    if (extent->use == EXTENT_FREE)
        lmi_ranges_remove(&arena->sizes, &extent->size);
}

static int map_memory(const struct arena *arena, size_t len, lmngr_region *memory)
{
    *memory = (lmngr_region){.struct_size = sizeof *memory, .len = len, .access = LMNGR_ACCESS_ALL, .fd = -1};
    return abs(arena->component->map(arena->component->arg, memory));
}

static lmngr_status map_region(const struct arena *arena, size_t needed, struct region *region)
{
    const lmngr_mpool_component *component = arena->component;
    lmngr_region *memory = &region->memory;
    size_t len = component->discard ? lmi_max(needed, lmi_max(FIRST_REGION, 2 * arena->mapped)) : needed;
    int error = map_memory(arena, len, memory);
    while (error && len > needed) {
        len = lmi_max(needed, lmi_align_up(len / 4, LMI_HUGE_PAGE));
        error = map_memory(arena, len, memory);
    }
    if (error)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "component \"%s\" cannot map %zu bytes: %s; free memory, or check `ulimit -a`",
                        component->name, len, strerror(error));
    uintptr_t start = (uintptr_t)memory->addr;
    lmngr_status status = LMNGR_OK;
    if (!start || start != lmi_page_down(start) || memory->len < len)
        status = LMI_FAIL(LMNGR_ERR_SYSTEM, "component \"%s\" was asked for %zu page-aligned bytes, but gave %zu at %p",
                          component->name, len, memory->len, memory->addr);
    else if (arena->shm)
        status = lmi_nc_register(arena->shm, memory, &region->shm_handle);
    if (status != LMNGR_OK)
        component->unmap(component->arg, memory);
    return status;
}

static lmngr_status add_region(struct arena *arena, size_t needed)
{
    struct region *region = calloc(1, sizeof *region);
    struct extent *all = malloc(sizeof *all);
    lmngr_status status = region && all ? map_region(arena, lmi_align_up(needed, LMI_HUGE_PAGE), region)
                                        : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe a region");
    if (status != LMNGR_OK) {
        free(region);
        free(all);
        return status;
    }
    uintptr_t start = (uintptr_t)region->memory.addr, end = lmi_page_down(start + region->memory.len);
    region->owned =
        (struct lmi_owned){{.start = start, .end = end}, .fd = region->memory.fd, .offset = region->memory.offset};
    lmi_owned_add(&region->owned);
    region->next = arena->regions;
    arena->regions = region;
    arena->mapped += region->memory.len;
    place(arena, all, region, start, end, EXTENT_FREE);
    return LMNGR_OK;
}

static void remove_region(struct arena *arena, struct region *region)
{
    struct region **link = &arena->regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    lmi_owned_remove(&region->owned);
    if (region->shm_handle)
        lmi_nc_deregister(arena->shm, region->shm_handle, region->memory.len);
    arena->component->unmap(arena->component->arg, &region->memory);
    arena->mapped -= region->inherited ? 0 : region->memory.len;
    free(region);
}

/* The smallest free extent that will do. One with room for the alignment as well always does. */
static struct extent *best_fit(const struct arena *arena, size_t len, size_t alignment)
{
    int tried = 0;
    LMI_EACH_OVERLAP(size, &arena->sizes, tried < TIGHT_FITS_TRIED ? len : len + alignment, UINTPTR_MAX)
    {
        struct extent *extent = LMI_CONTAINER(size, struct extent, size);
        if (lmi_align_up(extent->place.start, alignment) + len <= extent->place.end)
            return extent;
        tried++;
    }
    return NULL;
}

static lmngr_status find_room(struct arena *arena, size_t len, size_t alignment, struct extent **room)
{
    *room = best_fit(arena, len, alignment);
    if (*room)
        return LMNGR_OK;
    /* Regions of huge pages are aligned already, and slack would waste a page. */
    bool aligned = alignment <= LMI_HUGE_PAGE && arena->component == &lmi_huge_component;
    lmngr_status status = add_region(arena, aligned ? len : len + alignment);
    if (status == LMNGR_OK)
        *room = lmi_arena_at(arena, arena->regions->owned.range.start);
    return status;
}

static void keep_rest(struct arena *arena, struct extent *rest, struct region *region, uintptr_t start, uintptr_t end)
{
    if (start < end)
        place(arena, rest, region, start, end, EXTENT_FREE);
    else
        free(rest);
}

lmngr_status lmi_arena_take(struct arena *arena, size_t len, size_t alignment, struct extent **extent)
{
    struct extent *before = malloc(sizeof *before), *after = malloc(sizeof *after), *room = NULL;
    lmngr_status status = before && after ? find_room(arena, len, alignment, &room)
                                          : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe an allocation");
    if (status != LMNGR_OK) {
        free(before);
        free(after);
        return status;
    }
    uintptr_t start = lmi_align_up(room->place.start, alignment);
    displace(arena, room);
    keep_rest(arena, before, room->region, room->place.start, start);
    keep_rest(arena, after, room->region, start + len, room->place.end);
    place(arena, room, room->region, start, start + len, EXTENT_SET_ASIDE);
    *extent = room;
    return LMNGR_OK;
}

void lmi_arena_discard(const struct arena *arena, const struct extent *extent)
{
    const struct region *region = extent->region;
    lmngr_region part = region->memory;
    part.addr = (void *)extent->place.start;
    part.len = extent_len(extent);
    part.offset += part.fd >= 0 ? extent->place.start - region->owned.range.start : 0;
    if (arena->component->discard && !region->inherited)
        arena->component->discard(arena->component->arg, &part);
    /* Afterwards, so that it also catches an entry that was widened over these pages as they went. */
    lmi_releases_announce(extent->place.start, extent->place.end);
}

static void join_neighbour(struct arena *arena, const struct region *region, uintptr_t address, struct lmi_range *range)
{
    struct extent *neighbour = lmi_arena_at(arena, address);
    if (neighbour && neighbour->use == EXTENT_FREE && neighbour->region == region) {
        range->start = lmi_min(range->start, neighbour->place.start);
        range->end = lmi_max(range->end, neighbour->place.end);
        displace(arena, neighbour);
        free(neighbour);
    }
}

void lmi_arena_give(struct arena *arena, struct extent *extent)
{
    struct region *region = extent->region;
    if (region->inherited)
        return;
    struct lmi_range range = extent->place;
    displace(arena, extent);
    join_neighbour(arena, region, range.start - 1, &range);
    join_neighbour(arena, region, range.end, &range);
    /* A region that can be discarded stays, empty, because peers keep their mappings of it. */
    if (!arena->component->discard && range.start == region->owned.range.start &&
        range.end == region->owned.range.end) {
        free(extent);
        remove_region(arena, region);
    } else {
        place(arena, extent, region, range.start, range.end, EXTENT_FREE);
    }
}

void lmi_arena_unmap_all(struct arena *arena)
{
    for (struct lmi_range *root; (root = arena->places.root);) {
        lmi_ranges_remove(&arena->places, root);
        free(LMI_CONTAINER(root, struct extent, place));
    }
    while (arena->regions)
        remove_region(arena, arena->regions);
}
