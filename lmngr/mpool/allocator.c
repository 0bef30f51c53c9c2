/* Small allocations are slots in slabs, one power of two to a slab. Larger ones are extents of their own. */
#include "lmngr/core/fork.h"
#include "lmngr/mpool/arena.h"
#include "lmngr/mpool/collapse.h"
#include "lmngr/rcache/mappings.h"
#include <lmngr/shm.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/sysinfo.h>

enum { LARGEST_SLOT = 16 * 1024, SLOT_SIZES = 9 };
_Static_assert(SMALLEST_SLOT << (SLOT_SIZES - 1) == LARGEST_SLOT, "a list of slabs for each size of slot");

/* Making huge pages commits memory that may never be touched, so one allocation and all together have a limit. */
enum { LARGEST_COMMIT = 64 << 20, MOST_COMMITTED = 256 << 20 };

struct lmngr_allocator {
    lmngr_mpool *source;
    lmngr_rcache *cache;
    bool lazy;
    lmngr_allocator *next;

    pthread_mutex_t lock; /* guards the rest; never held across a call to the cache */
    struct arena arena;
    struct extent *slabs[SLOT_SIZES]; /* those with a free slot */
    size_t allocations, committed;
};

static pthread_mutex_t allocators_lock = PTHREAD_MUTEX_INITIALIZER;
static lmngr_allocator *allocators;

static void before_fork(void)
{
    pthread_mutex_lock(&allocators_lock);
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next) {
        pthread_mutex_lock(&allocator->lock);
        lmi_arena_before_fork(&allocator->arena);
    }
}

static void in_parent(void)
{
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next) {
        lmi_arena_in_parent(&allocator->arena);
        pthread_mutex_unlock(&allocator->lock);
    }
    pthread_mutex_unlock(&allocators_lock);
}

static void in_child(void)
{
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next) {
        lmi_arena_in_child(&allocator->arena);
        for (size_t i = 0; i < SLOT_SIZES; i++)
            allocator->slabs[i] = NULL;
        pthread_mutex_unlock(&allocator->lock);
    }
    pthread_mutex_unlock(&allocators_lock);
}

LMI_ON_FORK(LMI_FORK_ALLOCATORS, before_fork, in_parent, in_child)

static lmngr_status attach(lmngr_allocator *allocator)
{
    /* The limits in the environment are meant for users' buffers, and the pinned budget still applies. */
    lmngr_rcache_params unlimited = {.struct_size = sizeof unlimited, .max_bytes = SIZE_MAX, .max_entries = SIZE_MAX};
    lmngr_status status = lmngr_rcache_create(allocator->lazy ? NULL : &unlimited, &allocator->cache);
    if (status == LMNGR_OK)
        status = lmi_mpool_use(allocator->source, allocator->cache, &allocator->arena.component);
    if (status == LMNGR_OK && allocator->arena.component == &lmi_shared_component)
        status = lmngr_nc_create_shm(&allocator->arena.shm);
    return status;
}

static void detach(lmngr_allocator *allocator)
{
    if (allocator->arena.shm)
        lmngr_nc_destroy(allocator->arena.shm);
    if (allocator->arena.component)
        lmi_mpool_unuse(allocator->source);
    free(allocator);
}

lmngr_status lmngr_allocator_create(lmngr_mpool *source, const lmngr_allocator_params *params,
                                    lmngr_allocator **allocator)
{
    if (!source || !allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module, or the place for the new allocator, is NULL");
    lmngr_allocator_params ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, params, "lmngr_allocator_params");
    if (status != LMNGR_OK)
        return status;
    if (ours.flags & ~(size_t)LMNGR_ALLOCATOR_LAZY)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_allocator_params.flags is %#zx; use only LMNGR_ALLOCATOR_ bits",
                        ours.flags);
    lmngr_allocator *made = malloc(sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an allocator");
    *made = (lmngr_allocator){.source = source, .lazy = ours.flags, .lock = PTHREAD_MUTEX_INITIALIZER};
    status = attach(made);
    if (status != LMNGR_OK) {
        if (made->cache)
            lmngr_rcache_destroy(made->cache);
        detach(made);
        return status;
    }
    pthread_mutex_lock(&allocators_lock);
    made->next = allocators;
    *allocator = allocators = made;
    pthread_mutex_unlock(&allocators_lock);
    return LMNGR_OK;
}

lmngr_rcache *lmngr_allocator_cache(lmngr_allocator *allocator)
{
    return allocator ? allocator->cache : NULL;
}

static bool should_commit(const lmngr_allocator *allocator, size_t len)
{
    const lmngr_mpool_component *component = allocator->arena.component;
    return (component == &lmi_shared_component || component == &lmi_heap_component) && len >= LMI_HUGE_PAGE &&
           len <= LARGEST_COMMIT && allocator->committed + len <= MOST_COMMITTED && lmi_collapse_allowed();
}

static void make_huge(const struct extent *extent)
{
    lmi_commit_huge((void *)extent->place.start, extent_len(extent));
}

/* This and the next are called with the lock, and let go of it meanwhile. */
static void close_extent(lmngr_allocator *allocator, struct extent *extent)
{
    extent->use = EXTENT_SET_ASIDE;
    allocator->committed -= extent->committed ? extent_len(extent) : 0;
    pthread_mutex_unlock(&allocator->lock);
    lmi_arena_discard(&allocator->arena, extent);
    lmngr_rcache_put(extent->hold);
    bool reusable = lmngr_rcache_cleanup(allocator->cache) == LMNGR_OK;
    pthread_mutex_lock(&allocator->lock);
    if (reusable)
        lmi_arena_give(&allocator->arena, extent);
}

static lmngr_status open_extent(lmngr_allocator *allocator, size_t len, size_t alignment, struct extent **opened)
{
    struct extent *extent;
    lmngr_status status = lmi_arena_take(&allocator->arena, len, alignment, &extent);
    if (status != LMNGR_OK)
        return status;
    extent->committed = should_commit(allocator, len);
    allocator->committed += extent->committed ? len : 0;
    pthread_mutex_unlock(&allocator->lock);
    if (extent->committed)
        make_huge(extent);
    if (!allocator->lazy)
        status = lmngr_rcache_get(allocator->cache, (void *)extent->place.start, len, LMNGR_ACCESS_ALL, &extent->hold);
    pthread_mutex_lock(&allocator->lock);
    if (status == LMNGR_OK)
        *opened = extent;
    else
        close_extent(allocator, extent);
    return status;
}

static struct extent **slabs_of(lmngr_allocator *allocator, size_t slot_bytes)
{
    return &allocator->slabs[__builtin_ctzll(slot_bytes / SMALLEST_SLOT)];
}

static void list_slab(lmngr_allocator *allocator, struct extent *slab)
{
    slab->link = slabs_of(allocator, slab->slot_bytes);
    slab->next = *slab->link;
    if (slab->next)
        slab->next->link = &slab->next;
    *slab->link = slab;
}

static void unlist_slab(struct extent *slab)
{
    *slab->link = slab->next;
    if (slab->next)
        slab->next->link = slab->link;
}

static lmngr_status take_slot(lmngr_allocator *allocator, size_t size, void **addr)
{
    size_t slot_bytes = SMALLEST_SLOT;
    while (slot_bytes < size)
        slot_bytes *= 2;
    struct extent *slab = *slabs_of(allocator, slot_bytes);
    if (!slab) {
        lmngr_status status = open_extent(allocator, lmi_page_up(SLAB_BYTES), lmi_page_up(LARGEST_SLOT), &slab);
        if (status != LMNGR_OK)
            return status;
        slab->use = EXTENT_SLAB;
        slab->slot_bytes = slot_bytes;
        list_slab(allocator, slab);
    }
    size_t word = 0;
    while (slab->taken[word] == UINT64_MAX)
        word++;
    size_t bit = (size_t)__builtin_ctzll(~slab->taken[word]);
    slab->taken[word] |= UINT64_C(1) << bit;
    if (++slab->slots_used * slot_bytes == SLAB_BYTES)
        unlist_slab(slab);
    *addr = (void *)(slab->place.start + (word * 64 + bit) * slot_bytes);
    return LMNGR_OK;
}

/* Regions are sparse, so without this an absurd request would succeed and be killed at its first use. */
static lmngr_status check_possible(size_t size, size_t alignment)
{
    struct sysinfo system;
    size_t most = sysinfo(&system) == 0 ? (system.totalram + system.totalswap) * system.mem_unit : SIZE_MAX / 8;
    if (size > most || alignment > most)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "cannot allocate %zu bytes aligned to %zu: memory and swap are %zu in all",
                        size, alignment, most);
    return LMNGR_OK;
}

static lmngr_status take_whole(lmngr_allocator *allocator, size_t size, size_t alignment, void **addr)
{
    size_t grain = size >= LMI_HUGE_PAGE ? LMI_HUGE_PAGE : lmi_page_up(1);
    struct extent *extent;
    lmngr_status status = check_possible(size, alignment);
    if (status == LMNGR_OK)
        status = open_extent(allocator, lmi_align_up(lmi_max(size, 1), grain), lmi_max(alignment, grain), &extent);
    if (status == LMNGR_OK) {
        extent->use = EXTENT_WHOLE;
        *addr = (void *)extent->place.start;
    }
    return status;
}

lmngr_status lmngr_mem_alloc(lmngr_allocator *allocator, size_t size, size_t alignment, void **addr)
{
    if (!allocator || !addr)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator, or the place for the address, is NULL");
    if (alignment && !lmi_is_power_of_two(alignment))
        return LMI_FAIL(LMNGR_ERR_ARG, "the alignment is %zu; give a power of two, or 0", alignment);
    size_t room = lmi_max(size, alignment);
    pthread_mutex_lock(&allocator->lock);
    lmngr_status status =
        room <= LARGEST_SLOT ? take_slot(allocator, room, addr) : take_whole(allocator, size, alignment, addr);
    allocator->allocations += status == LMNGR_OK;
    pthread_mutex_unlock(&allocator->lock);
    return status;
}

static bool give_slot(lmngr_allocator *allocator, struct extent *slab, size_t offset)
{
    size_t slot = offset >> __builtin_ctzll(slab->slot_bytes);
    uint64_t bit = UINT64_C(1) << slot % 64;
    if (slot * slab->slot_bytes != offset || !(slab->taken[slot / 64] & bit))
        return false;
    slab->taken[slot / 64] &= ~bit;
    if (slab->region->inherited)
        return true;
    if (slab->slots_used-- * slab->slot_bytes == SLAB_BYTES)
        list_slab(allocator, slab);
    /* The only slab of its size stays, so that a loop of allocating and freeing makes no system call. */
    if (slab->slots_used == 0 && (slab->next || *slabs_of(allocator, slab->slot_bytes) != slab)) {
        unlist_slab(slab);
        close_extent(allocator, slab);
    }
    return true;
}

static bool give(lmngr_allocator *allocator, struct extent *extent, size_t offset)
{
    if (extent->use == EXTENT_SLAB)
        return give_slot(allocator, extent, offset);
    if (extent->use != EXTENT_WHOLE || offset != 0)
        return false;
    close_extent(allocator, extent);
    return true;
}

lmngr_status lmngr_mem_free(lmngr_allocator *allocator, void *addr)
{
    if (!allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator is NULL");
    if (!addr)
        return LMNGR_OK;
    pthread_mutex_lock(&allocator->lock);
    struct extent *extent = lmi_arena_at(&allocator->arena, (uintptr_t)addr);
    bool foreign = !extent;
    bool freed = extent && give(allocator, extent, (uintptr_t)addr - extent->place.start);
    allocator->allocations -= freed;
    pthread_mutex_unlock(&allocator->lock);
    if (foreign)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "%p is a foreign pointer: this allocator did not give it out", addr);
    if (!freed)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is already free, or is not where an allocation starts", addr);
    return LMNGR_OK;
}

/* Empty slabs still hold entries of the cache. */
static void close_slabs(lmngr_allocator *allocator)
{
    pthread_mutex_lock(&allocator->lock);
    for (size_t i = 0; i < SLOT_SIZES; i++)
        for (struct extent *slab; (slab = allocator->slabs[i]);) {
            unlist_slab(slab);
            close_extent(allocator, slab);
        }
    pthread_mutex_unlock(&allocator->lock);
}

lmngr_status lmngr_allocator_destroy(lmngr_allocator *allocator)
{
    if (!allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator is NULL");
    if (allocator->allocations)
        return LMI_FAIL(LMNGR_ERR_STATE, "%zu allocations are still in use; free them first", allocator->allocations);
    close_slabs(allocator);
    lmngr_status status = lmngr_rcache_destroy(allocator->cache);
    if (status != LMNGR_OK)
        return status;
    pthread_mutex_lock(&allocators_lock);
    lmngr_allocator **link = &allocators;
    while (*link != allocator)
        link = &(*link)->next;
    *link = allocator->next;
    pthread_mutex_unlock(&allocators_lock);
    lmi_arena_unmap_all(&allocator->arena);
    detach(allocator);
    return LMNGR_OK;
}
