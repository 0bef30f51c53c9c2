/* An allocator's parts. Regions are mapped, pieces of them are registered, and runs of pages in those are handed out:
 * whole, or as slabs of small slots. */
#ifndef LMI_ALLOCATOR_H
#define LMI_ALLOCATOR_H

#include "lmngr/mpool/arena.h"
#include <pthread.h>

enum { LARGEST_SLOT = 16 * 1024, SLOT_SIZES = 9, BINS = 128, RECENT_LOG = 9 };
_Static_assert(SMALLEST_SLOT << (SLOT_SIZES - 1) == LARGEST_SLOT, "a list of slabs for each size of slot");

struct piece {
    size_t len, runs;            /* those in use; with none, the piece is idle */
    struct piece *newer, *older; /* among the idle ones */
    bool inherited;              /* as its region is */
    bool undivided;              /* only a request of its own size may have it */
    struct extent *ground;       /* in the arena */
    lmngr_reg *hold;             /* keeps it registered, unless the allocator is lazy */
};

struct lmngr_allocator {
    lmngr_mpool *source;
    lmngr_rcache *cache;
    struct lmi_mpool_contexts contexts;
    bool lazy;
    size_t page_size, keep_bytes;
    lmngr_allocator *next;

    pthread_mutex_t lock; /* guards the rest; never held across a call to the cache */
    size_t allocations, piece_bytes, idle_bytes;
    struct piece idle; /* the head of a ring */
    struct arena arena;
    struct space runs;                       /* an extent's home is its piece */
    struct extent *slabs[SLOT_SIZES];        /* those with a free slot */
    struct extent *bins[BINS];               /* by length */
    struct extent *recent[1U << RECENT_LOG]; /* by a hash of an allocation's address, until its free */
};

static inline void use_piece(lmngr_allocator *allocator, struct piece *piece)
{
    if (piece->runs++ > 0)
        return;
    piece->newer->older = piece->older;
    piece->older->newer = piece->newer;
    allocator->idle_bytes -= piece->len;
}

static inline void leave_piece(lmngr_allocator *allocator, struct piece *piece)
{
    if (--piece->runs > 0)
        return;
    piece->older = allocator->idle.older;
    piece->newer = &allocator->idle;
    piece->older->newer = allocator->idle.older = piece;
    allocator->idle_bytes += piece->len;
}

/* pieces.c. These are called with the lock, and let go of it meanwhile. */
/* Takes a run from a new piece. */
lmngr_status lmi_piece_open(lmngr_allocator *allocator, size_t len, size_t alignment, struct extent **run);
/* Gives back idle pieces until they come to no more than `keep`, and returns their bytes. */
size_t lmi_pieces_release(lmngr_allocator *allocator, size_t keep);

/* allocators.c: the process's allocators. */
void lmi_allocators_add(lmngr_allocator *allocator);
void lmi_allocators_remove(lmngr_allocator *allocator);
/* True while this thread holds a lock of theirs around a callback, which must not come back to them for room. */
extern _Thread_local bool lmi_in_allocator;

/* fork.c; called with the lock */
bool lmi_allocator_shares_memory(const lmngr_allocator *allocator);
/* In a forked child: replaces the memory that it would share with a copy, and starts afresh. */
void lmi_allocator_inherit(lmngr_allocator *allocator);

#endif
