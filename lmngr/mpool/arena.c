#include "lmngr/mpool/arena.h"

#include "lmngr/core/collapse.h"
#include "lmngr/nc/nc.h"
#include "lmngr/rcache/mappings.h"
#include "lmngr/rcache/releases.h"
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* A region is at least a quarter of all before it, so there are few, with a descriptor each, and little goes unused. */
enum { SMALLEST_REGION = 64 << 20, GROWTH_SHARE = 4 };

static int map_memory(const struct arena *arena, size_t len, lmngr_region *memory)
{
    *memory = (lmngr_region){.struct_size = sizeof *memory, .len = len, .access = LMNGR_ACCESS_ALL, .fd = -1};
    return abs(arena->component->map(arena->component->arg, memory));
}

static lmngr_status map_region(const struct arena *arena, size_t needed, struct region *region)
{
    const lmngr_mpool_component *component = arena->component;
    lmngr_region *memory = &region->memory;
    size_t ample = component->discard ? lmi_max(SMALLEST_REGION, arena->mapped / GROWTH_SHARE) : 0;
    size_t len = lmi_max(needed, ample / needed * needed); /* requests of one size then leave nothing over */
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

static void unmap_region(const struct arena *arena, const struct region *region)
{
    if (region->shm_handle)
        lmi_nc_deregister(arena->shm, region->shm_handle, region->memory.len);
    arena->component->unmap(arena->component->arg, &region->memory);
}

static lmngr_status no_memory(void)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe an allocation");
}

static lmngr_status add_region(struct arena *arena, size_t needed, struct extent **all)
{
    struct region *region = calloc(1, sizeof *region);
    if (!region)
        return no_memory();
    lmngr_status status = map_region(arena, lmi_align_up(needed, LMI_HUGE_PAGE), region);
    uintptr_t start = (uintptr_t)region->memory.addr, end = lmi_page_down(start + region->memory.len);
    if (status == LMNGR_OK && !(*all = lmi_space_add(&arena->space, region, start, end))) {
        unmap_region(arena, region);
        status = no_memory();
    }
    if (status != LMNGR_OK) {
        free(region);
        return status;
    }
    region->owned = (struct lmi_owned){.range = {.start = start, .end = end},
                                       .fd = region->memory.fd,
                                       .offset = region->memory.offset,
                                       .forkable = true};
    lmi_owned_add(&region->owned);
    region->next = arena->regions;
    arena->regions = region;
    arena->mapped += region->memory.len;
    return LMNGR_OK;
}

static void remove_region(struct arena *arena, struct region *region)
{
    struct region **link = &arena->regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    lmi_owned_remove(&region->owned);
    lmi_space_clear(&arena->space, region->owned.range.start, region->owned.range.end);
    unmap_region(arena, region);
    arena->mapped -= region->inherited ? 0 : region->memory.len;
    free(region);
}

static bool is_empty(const struct arena *arena, const struct region *region)
{
    const struct extent *first = lmi_space_at(&arena->space, region->owned.range.start);
    return first->use == EXTENT_FREE && first->place.end == region->owned.range.end;
}

void lmi_arena_unmap_empty(struct arena *arena)
{
    for (struct region *region = arena->regions, *next; region; region = next) {
        next = region->next;
        if (is_empty(arena, region))
            remove_region(arena, region);
    }
}

static bool aligns_regions(const lmngr_mpool_component *component)
{
    return component == &lmi_heap_component || component == &lmi_huge_component || component == &lmi_shared_component;
}

lmngr_status lmi_arena_take(struct arena *arena, size_t len, size_t alignment, struct extent **extent)
{
    struct extent *room = lmi_space_fit(&arena->space, len, alignment);
    if (!room) {
        lmi_arena_unmap_empty(arena);
        size_t given = aligns_regions(arena->component) ? LMI_HUGE_PAGE : lmi_page_size();
        lmngr_status status = add_region(arena, alignment <= given ? len : len + alignment, &room);
        if (status != LMNGR_OK)
            return status;
    }
    return (*extent = lmi_space_carve(&arena->space, room, len, alignment)) ? LMNGR_OK : no_memory();
}

void lmi_arena_discard(const struct arena *arena, const struct extent *extent)
{
    const struct region *region = extent->home;
    lmngr_region part = region->memory;
    part.addr = (void *)extent->place.start;
    part.len = extent_len(extent);
    part.offset += part.fd >= 0 ? extent->place.start - region->owned.range.start : 0;
    if (arena->component->discard)
        arena->component->discard(arena->component->arg, &part);
    /* Afterwards, so that it also catches an entry that was widened over these pages as they went. */
    lmi_releases_announce(extent->place.start, extent->place.end);
}

static bool is_address_space_limited(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

void lmi_arena_give(struct arena *arena, struct extent *extent)
{
    struct region *region = extent->home;
    lmi_space_give(&arena->space, extent);
    /* As a rule a region that can be discarded stays, empty, because peers keep their mappings of it. */
    if (is_empty(arena, region) && (!arena->component->discard || is_address_space_limited()))
        remove_region(arena, region);
}

void lmi_arena_unmap_all(struct arena *arena)
{
    while (arena->regions)
        remove_region(arena, arena->regions);
}
