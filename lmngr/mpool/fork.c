/* Gives a forked child memory of its own in place of the regions that it would share with its parent. */
#include "lmngr/mpool/allocator.h"
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* What a component of the user's own maps is left to it. */
static bool is_shared(const struct arena *arena, const struct region *region)
{
    return region->memory.fd >= 0 &&
           (arena->component == &lmi_shared_component || arena->component == &lmi_huge_component);
}

bool lmi_allocator_shares_memory(const lmngr_allocator *allocator)
{
    for (const struct region *region = allocator->arena.regions; region; region = region->next)
        if (is_shared(&allocator->arena, region))
            return allocator->allocations > 0;
    return false;
}

static bool read_back(const lmngr_region *memory, uintptr_t start, uintptr_t end)
{
    for (ssize_t got; start < end; start += (size_t)got)
        if ((got = pread(memory->fd, (void *)start, end - start, (off_t)(start - (uintptr_t)memory->addr))) <= 0)
            return false;
    return true;
}

/* Only pages that exist and are allocated. */
static bool copy_in_use(const struct space *runs, const lmngr_region *memory)
{
    uintptr_t base = (uintptr_t)memory->addr;
    for (off_t data, hole = 0; (data = lseek(memory->fd, hole, SEEK_DATA)) >= 0;) {
        if ((hole = lseek(memory->fd, data, SEEK_HOLE)) <= data)
            return false;
        uintptr_t start = base + (size_t)data, end = base + (size_t)hole;
        LMI_EACH_OVERLAP (place, &runs->places, start, end) {
            enum extent_use use = LMI_CONTAINER(place, struct extent, place)->use;
            if ((use == EXTENT_WHOLE || use == EXTENT_SLAB) &&
                !read_back(memory, lmi_max(start, place->start), lmi_min(end, place->end)))
                return false;
        }
    }
    return true;
}

static bool map_privately(const lmngr_region *memory, int flags, int fd)
{
    return mmap(memory->addr, memory->len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | flags, fd,
                0) != MAP_FAILED;
}

static void make_private(const struct space *runs, struct region *region)
{
    lmngr_region *memory = &region->memory;
    if (!map_privately(memory, MAP_ANONYMOUS, -1) || !copy_in_use(runs, memory)) {
        lmi_warn("fork: no memory for the child's copy of %zu shared bytes, so it may see its parent's later writes",
                 memory->len);
        if (!map_privately(memory, 0, memory->fd))
            mprotect(memory->addr, memory->len, PROT_NONE); /* rather than share it, or show half a copy */
    }
    close(memory->fd);
    memory->fd = region->owned.fd = -1;
}

/* Nothing from before the fork is handed out again, since the child has none of its registrations. */
static void retire_extents(struct space *space)
{
    LMI_EACH_OVERLAP (place, &space->places, 0, UINTPTR_MAX) {
        struct extent *extent = LMI_CONTAINER(place, struct extent, place);
        if (extent->use == EXTENT_FREE || extent->use == EXTENT_BINNED)
            extent->use = EXTENT_RETIRED;
    }
    space->sizes.root = NULL;
}

static void forget_free_space(lmngr_allocator *allocator)
{
    LMI_EACH_OVERLAP (place, &allocator->runs.places, 0, UINTPTR_MAX) {
        struct piece *piece = LMI_CONTAINER(place, struct extent, place)->home;
        piece->inherited = true;
    }
    retire_extents(&allocator->runs);
    retire_extents(&allocator->arena.space);
    memset(allocator->slabs, 0, sizeof allocator->slabs);
    memset(allocator->bins, 0, sizeof allocator->bins);
    allocator->idle.newer = allocator->idle.older = &allocator->idle;
    allocator->arena.mapped = allocator->piece_bytes = allocator->idle_bytes = 0;
}

void lmi_allocator_inherit(lmngr_allocator *allocator)
{
    for (struct region *region = allocator->arena.regions; region; region = region->next) {
        if (is_shared(&allocator->arena, region))
            make_private(&allocator->runs, region);
        region->inherited = true;
    }
    forget_free_space(allocator);
}
