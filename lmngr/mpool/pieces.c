/* Registering pieces, and giving them back. */
#include "lmngr/core/budget.h"
#include "lmngr/core/collapse.h"
#include "lmngr/mpool/allocator.h"
#include "lmngr/rcache/lend.h"
#include "lmngr/rcache/mappings.h"
#include <stdlib.h>

/* A piece stays while any of it is in use, so larger ones would trade registrations for memory. */
enum { SMALLEST_PIECE = LMI_HUGE_PAGE, LARGEST_PIECE = 32 << 20, LAZY_OWN_PIECE = 256 << 10, BUDGET_SHARE = 8 };

/* What is worth taking when `len` is needed: half as much again as the allocator has. */
static size_t generous_len(const lmngr_allocator *allocator, size_t len)
{
    if (allocator->lazy || allocator->contexts.count == 0) /* with nothing to register, small pieces cost nothing */
        return len >= LAZY_OWN_PIECE ? len : SMALLEST_PIECE;
    size_t most = lmi_min(lmi_align_up(allocator->piece_bytes / 2 + 1, SMALLEST_PIECE), LARGEST_PIECE);
    most = lmi_min(most, allocator->contexts.max_reg_bytes);
    if (allocator->contexts.pinning) {
        size_t limit = lmi_budget_limit(), left = limit - lmi_min(limit, lmi_budget_used());
        most = lmi_min(most, lmi_min(left, limit / BUDGET_SHARE) / allocator->contexts.pinning);
    }
    return lmi_max(len, len >= LMI_HUGE_PAGE ? most / len * len : lmi_page_down(most));
}

/* Memory that is about to be pinned is committed anyway. */
static bool gains_from_huge_pages(const lmngr_allocator *allocator, size_t len)
{
    const lmngr_mpool_component *component = allocator->arena.component;
    return (component == &lmi_shared_component || component == &lmi_heap_component) && allocator->contexts.pinning &&
           lmi_budget_check(0, len * allocator->contexts.pinning) == LMNGR_OK;
}

static lmngr_status register_piece(const lmngr_allocator *allocator, struct piece *piece)
{
    static const lmngr_get_params exact = {.struct_size = sizeof exact, .flags = LMNGR_GET_EXACT};
    void *addr = (void *)piece->ground->place.start;
    if (gains_from_huge_pages(allocator, piece->len))
        lmi_commit_huge(addr, piece->len);
    lmngr_status status =
        lmngr_rcache_get_with(allocator->cache, addr, piece->len, LMNGR_ACCESS_ALL, &exact, &piece->hold);
    if (status == LMNGR_OK)
        lmi_reg_lend(piece->hold);
    return status;
}

/* For one that is not idle and has no runs. If a context refuses to deregister it, its range is never used again. */
static void close_piece(lmngr_allocator *allocator, struct piece *piece)
{
    allocator->piece_bytes -= piece->len;
    pthread_mutex_unlock(&allocator->lock);
    if (piece->hold)
        lmi_reg_recall(piece->hold);
    lmi_arena_discard(&allocator->arena, piece->ground);
    lmngr_rcache_put(piece->hold);
    bool reusable = lmngr_rcache_cleanup(allocator->cache) == LMNGR_OK;
    pthread_mutex_lock(&allocator->lock);
    if (reusable)
        lmi_arena_give(&allocator->arena, piece->ground);
    free(piece);
}

static lmngr_status no_memory(void)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe an allocation");
}

static lmngr_status carve_first_run(lmngr_allocator *allocator, struct piece *piece, size_t len, struct extent **run)
{
    uintptr_t start = piece->ground->place.start;
    struct extent *all = lmi_space_add(&allocator->runs, piece, start, start + piece->len);
    if (all && (*run = lmi_space_carve(&allocator->runs, all, len, allocator->page_size)))
        return LMNGR_OK;
    lmi_space_clear(&allocator->runs, start, start + piece->len);
    return no_memory();
}

static lmngr_status open_piece(lmngr_allocator *allocator, size_t piece_len, size_t len, size_t alignment,
                               struct extent **run)
{
    struct piece *piece = malloc(sizeof *piece);
    if (!piece)
        return no_memory();
    *piece = (struct piece){.len = piece_len,
                            .runs = 1,
                            .undivided = piece_len > lmi_min(LARGEST_PIECE, allocator->contexts.max_reg_bytes)};
    bool was_inside = lmi_in_allocator;
    lmi_in_allocator = true;
    lmngr_status status =
        lmi_arena_take(&allocator->arena, piece_len,
                       piece_len >= LMI_HUGE_PAGE ? lmi_max(alignment, LMI_HUGE_PAGE) : alignment, &piece->ground);
    lmi_in_allocator = was_inside;
    if (status != LMNGR_OK) {
        free(piece);
        return status;
    }
    allocator->piece_bytes += piece_len;
    if (!allocator->lazy) {
        pthread_mutex_unlock(&allocator->lock);
        status = register_piece(allocator, piece);
        pthread_mutex_lock(&allocator->lock);
    }
    if (status == LMNGR_OK)
        status = carve_first_run(allocator, piece, len, run);
    if (status != LMNGR_OK)
        close_piece(allocator, piece);
    return status;
}

lmngr_status lmi_piece_open(lmngr_allocator *allocator, size_t len, size_t alignment, struct extent **run)
{
    size_t generous = generous_len(allocator, len);
    lmngr_status status = open_piece(allocator, generous, len, alignment, run);
    if (status == LMNGR_OK || (status == LMNGR_ERR_LIMIT && generous == len))
        return status;
    bool made_room = lmi_pieces_release(allocator, 0) > 0;
    return made_room || generous > len ? open_piece(allocator, len, len, alignment, run) : status;
}

size_t lmi_pieces_release(lmngr_allocator *allocator, size_t keep)
{
    size_t released = 0;
    while (allocator->idle_bytes > keep) {
        /* One that could never be kept goes first, so that it does not push the others out. */
        struct piece *piece = allocator->idle.older->len > keep ? allocator->idle.older : allocator->idle.newer;
        use_piece(allocator, piece);
        released += piece->len;
        lmi_space_clear(&allocator->runs, piece->ground->place.start, piece->ground->place.end);
        close_piece(allocator, piece);
    }
    return released;
}
