/* Allocating and freeing. Small allocations are slots in slabs, one power of two to a slab, and larger ones are runs of
 * their own. A freed run waits in a bin for the next request of its size, and is joined to its neighbours only when a
 * request finds no room. */
#include "lmngr/core/collapse.h"
#include "lmngr/mpool/allocator.h"
#include <sys/sysinfo.h>

/* Below 2 MiB, lengths are rounded up to one of eight in each doubling. */
enum { STEPS_LOG = 3, SMALLEST_RUN_LOG = 12, HUGE_LOG = 21, SMALL_BINS = (HUGE_LOG - SMALLEST_RUN_LOG) << STEPS_LOG };
enum { BINNED_TRIED = 8, LONGER_BINS_TRIED = 4 };

static inline unsigned floor_log(size_t value)
{
    return 63 - (unsigned)__builtin_clzll(value);
}

static inline size_t run_len(const lmngr_allocator *allocator, size_t size)
{
    size_t step = size >= LMI_HUGE_PAGE ? LMI_HUGE_PAGE : ((size_t)1 << floor_log(size | 1)) >> STEPS_LOG;
    return lmi_align_up(lmi_max(size, 1), lmi_max(step, allocator->page_size));
}

static inline struct extent **bin_for(lmngr_allocator *allocator, size_t len)
{
    if (len >= LMI_HUGE_PAGE)
        return &allocator->bins[SMALL_BINS + len / LMI_HUGE_PAGE % (BINS - SMALL_BINS)];
    unsigned log = floor_log(len);
    return &allocator->bins[((log - SMALLEST_RUN_LOG) << STEPS_LOG) + (len >> (log - STEPS_LOG)) % (1U << STEPS_LOG)];
}

static inline struct extent **recent_at(lmngr_allocator *allocator, uintptr_t address)
{
    return &allocator->recent[address * 0x9e3779b97f4a7c15U >> (64 - RECENT_LOG)];
}

/* ---- Runs ---- */

static bool join_binned(lmngr_allocator *allocator)
{
    bool any = false;
    for (size_t bin = 0; bin < BINS; bin++)
        for (struct extent *run = allocator->bins[bin], *next; run; run = next) {
            next = run->next;
            if (((struct piece *)run->home)->undivided)
                continue;
            unlink_extent(run);
            lmi_space_give(&allocator->runs, run);
            any = true;
        }
    return any;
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

static inline struct extent *take_binned(lmngr_allocator *allocator, size_t len, size_t alignment)
{
    struct extent *run = *bin_for(allocator, len);
    for (int tried = 0; run && tried < BINNED_TRIED; run = run->next, tried++) {
        if (LMI_LIKELY(extent_len(run) == len && !(run->place.start & (alignment - 1)))) {
            unlink_extent(run);
            run->use = EXTENT_WHOLE;
            use_piece(allocator, run->home);
            return run;
        }
    }
    return NULL;
}

/* A run that is up to half as long again will do, and spares cutting and joining when sizes vary. */
static __attribute__((noinline)) lmngr_status find_run(lmngr_allocator *allocator, size_t len, size_t alignment,
                                                       struct extent **run)
{
    size_t longer = len;
    for (int tried = 0; tried < LONGER_BINS_TRIED && (longer = run_len(allocator, longer + 1)) <= len + len / 2;
         tried++)
        if (longer <= allocator->contexts.max_reg_bytes && (*run = take_binned(allocator, longer, alignment)))
            return LMNGR_OK;
    struct extent *room = lmi_space_fit(&allocator->runs, len, alignment);
    if (!room && join_binned(allocator))
        room = lmi_space_fit(&allocator->runs, len, alignment);
    if (!room) {
        lmngr_status status = check_possible(len, alignment);
        return status == LMNGR_OK ? lmi_piece_open(allocator, len, alignment, run) : status;
    }
    if (!(*run = lmi_space_carve(&allocator->runs, room, len, alignment)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe an allocation");
    use_piece(allocator, (*run)->home);
    return LMNGR_OK;
}

static inline lmngr_status take_run(lmngr_allocator *allocator, size_t len, size_t alignment, struct extent **run)
{
    return (*run = take_binned(allocator, len, alignment)) ? LMNGR_OK : find_run(allocator, len, alignment, run);
}

static inline void give_run(lmngr_allocator *allocator, struct extent *run)
{
    struct piece *piece = run->home;
    if (LMI_UNLIKELY(piece->inherited)) {
        run->use = EXTENT_RETIRED;
        return;
    }
    run->use = EXTENT_BINNED;
    push_extent(bin_for(allocator, extent_len(run)), run);
    leave_piece(allocator, piece);
    if (LMI_UNLIKELY(allocator->idle_bytes > allocator->keep_bytes))
        lmi_pieces_release(allocator, allocator->keep_bytes);
}

/* ---- Slots ---- */

static struct extent **slabs_of(lmngr_allocator *allocator, size_t slot_bytes)
{
    return &allocator->slabs[floor_log(slot_bytes / SMALLEST_SLOT)];
}

static lmngr_status take_slot(lmngr_allocator *allocator, size_t size, void **addr)
{
    size_t slot_bytes = size <= SMALLEST_SLOT ? SMALLEST_SLOT : (size_t)2 << floor_log(size - 1);
    struct extent *slab = *slabs_of(allocator, slot_bytes);
    if (!slab) {
        lmngr_status status =
            take_run(allocator, run_len(allocator, SLAB_BYTES), lmi_max(LARGEST_SLOT, allocator->page_size), &slab);
        if (status != LMNGR_OK)
            return status;
        slab->use = EXTENT_SLAB;
        slab->slot_bytes = slot_bytes;
        push_extent(slabs_of(allocator, slot_bytes), slab);
    }
    size_t word = 0;
    while (slab->taken[word] == UINT64_MAX)
        word++;
    size_t bit = (size_t)__builtin_ctzll(~slab->taken[word]);
    slab->taken[word] |= UINT64_C(1) << bit;
    if (++slab->slots_used * slot_bytes == SLAB_BYTES)
        unlink_extent(slab);
    uintptr_t address = slab->place.start + (word * 64 + bit) * slot_bytes;
    *recent_at(allocator, address) = slab;
    *addr = (void *)address;
    return LMNGR_OK;
}

static bool give_slot(lmngr_allocator *allocator, struct extent *slab, size_t offset)
{
    size_t slot = offset >> floor_log(slab->slot_bytes);
    uint64_t bit = UINT64_C(1) << slot % 64;
    if (slot * slab->slot_bytes != offset || !(slab->taken[slot / 64] & bit))
        return false;
    slab->taken[slot / 64] &= ~bit;
    if (((struct piece *)slab->home)->inherited)
        return true;
    if (slab->slots_used-- * slab->slot_bytes == SLAB_BYTES)
        push_extent(slabs_of(allocator, slab->slot_bytes), slab);
    if (slab->slots_used == 0) {
        unlink_extent(slab);
        give_run(allocator, slab);
    }
    return true;
}

/* ---- The calls ---- */

static inline lmngr_status take_whole(lmngr_allocator *allocator, size_t size, size_t alignment, void **addr)
{
    if (LMI_UNLIKELY((size | alignment) > SIZE_MAX / 8))
        return check_possible(size, alignment);
    struct extent *run;
    alignment = lmi_max(alignment, size >= LMI_HUGE_PAGE ? LMI_HUGE_PAGE : allocator->page_size);
    lmngr_status status = take_run(allocator, run_len(allocator, size), alignment, &run);
    if (status == LMNGR_OK) {
        *recent_at(allocator, run->place.start) = run;
        *addr = (void *)run->place.start;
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

static inline bool give(lmngr_allocator *allocator, uintptr_t address)
{
    struct extent **recent = recent_at(allocator, address), *run = *recent;
    if (run && address - run->place.start < extent_len(run))
        *recent = NULL;
    else if (!(run = lmi_space_at(&allocator->runs, address)))
        return false;
    if (run->use == EXTENT_SLAB)
        return give_slot(allocator, run, address - run->place.start);
    if (run->use != EXTENT_WHOLE || run->place.start != address)
        return false;
    give_run(allocator, run);
    return true;
}

lmngr_status lmngr_mem_free(lmngr_allocator *allocator, void *addr)
{
    if (!allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator is NULL");
    if (!addr)
        return LMNGR_OK;
    pthread_mutex_lock(&allocator->lock);
    bool freed = give(allocator, (uintptr_t)addr);
    bool foreign = !freed && !lmi_space_at(&allocator->arena.space, (uintptr_t)addr);
    allocator->allocations -= freed;
    pthread_mutex_unlock(&allocator->lock);
    if (foreign)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "%p is a foreign pointer: this allocator did not give it out", addr);
    if (!freed)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is already free, or is not where an allocation starts", addr);
    return LMNGR_OK;
}
