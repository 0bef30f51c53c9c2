/* A thread's stash: a stack of idle blocks, in front of the pool's list, that any thread can rob.
 *
 * It holds blocks[floor .. count). Its thread works at the top with no lock, and a robber, who has the pool's lock,
 * raises the floor. As in Dekker's algorithm, each writes its own end and then reads the other's, so that at least one
 * sees a clash. That needs a fence on both sides. A stash that has been left alone for long turns *quick*: its thread
 * stops fencing, and the next robber makes up for that with membarrier(2) and turns it back. */
#ifndef LMI_STASH_H
#define LMI_STASH_H

#include "lmngr/pool/pool.h"
#include <limits.h>

enum { LMI_FIRST_ROOM = 128, LMI_MOST_ROOM = 1024, LMI_SEAT_PROBES = 16, LMI_BARRED = INT_MAX };

struct lmi_stash {
    /* Written by its thread. */
    _Alignas(2 * LMI_CACHE_LINE) atomic_int count;
    atomic_int room;       /* count <= room */
    atomic_int quick_room; /* the same, or 0 where every free needs more than the short path does */
    atomic_int fenced_claims;
    /* Written under the pool's lock. */
    atomic_int floor;       /* LMI_BARRED during a robbery */
    atomic_int quick_floor; /* the floor while the stash is quick, and otherwise LMI_BARRED */
    bool robbed, ran_dry, was_quick;
    struct lmi_stash *next;
    lmngr_block *_Atomic blocks[LMI_MOST_ROOM];
};

#define LMI_PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define LMI_POKE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

/* No two live threads share it. A new thread often gets a dead one's value, and with it that thread's stash. */
static inline uintptr_t lmi_this_thread(void)
{
#if (defined(__x86_64__) || defined(__aarch64__)) && (__GNUC__ >= 11 || (defined(__clang__) && __clang_major__ >= 14))
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

static inline struct lmi_seat *lmi_nth_seat(lmngr_pool *pool, size_t probe)
{
    size_t home = (uint32_t)lmi_this_thread() * 0x9e3779b1U / (UINT32_MAX / LMI_SEATS + 1);
    return &pool->seats[(home + probe) % LMI_SEATS];
}

static inline bool lmi_is_mine(const struct lmi_seat *seat)
{
    /* Pairs with lmi_stash_seat(), in case that was a dead thread. */
    return atomic_load_explicit(&seat->thread, memory_order_acquire) == lmi_this_thread();
}

static inline struct lmi_stash *lmi_my_stash(lmngr_pool *pool)
{
    for (size_t probe = 0; probe < LMI_SEAT_PROBES; probe++) {
        struct lmi_seat *seat = lmi_nth_seat(pool, probe);
        if (lmi_is_mine(seat))
            return seat->stash;
    }
    return NULL;
}

/* Publishes the bytes of the blocks below it; pairs with rob(). */
static inline void lmi_stash_set_count(struct lmi_stash *stash, int count)
{
    atomic_store_explicit(&stash->count, count, memory_order_release);
}

/* Lends the top block, if the stash is quick and has one. */
static inline bool lmi_stash_claim_quickly(lmngr_pool *pool, struct lmi_stash *stash, lmngr_block **block)
{
    int top = LMI_PEEK(stash->count) - 1;
    lmi_stash_set_count(stash, top);
    atomic_signal_fence(memory_order_seq_cst); /* completed by lmi_stashes_drain() */
    if (LMI_UNLIKELY(top < LMI_PEEK(stash->quick_floor))) {
        lmi_stash_set_count(stash, top + 1);
        return false;
    }
    lmngr_block *claimed = LMI_PEEK(stash->blocks[(unsigned)top]);
    LMI_POKE(claimed->state, LMI_PEEK(pool->epoch));
    atomic_signal_fence(memory_order_seq_cst); /* completed by lmi_stashes_fence() */
    *block = claimed;
    return true;
}

/* After this the pool may be destroyed at once. */
static inline void lmi_stash_push(struct lmi_stash *stash, int count, lmngr_block *block)
{
    /* The borrower has done with its handles; pairs with is_due(). */
    atomic_store_explicit(&block->state, LMI_STASHED, memory_order_release);
    LMI_POKE(stash->blocks[(unsigned)count], block);
    lmi_stash_set_count(stash, count + 1);
}

/* Lends the top block of the caller's stash, or gives NULL. Needs no lock. */
lmngr_block *lmi_stash_claim(lmngr_pool *pool, struct lmi_stash *stash);

/* The rest need the pool's lock. The caller's stash, made if need be; a thread that gets none just uses the list. */
struct lmi_stash *lmi_stash_seat(lmngr_pool *pool);

/* For the stash's own thread. */
void lmi_stash_empty(lmngr_pool *pool, struct lmi_stash *stash);
void lmi_stash_refill(lmngr_pool *pool, struct lmi_stash *stash);
void lmi_stash_make_room(lmngr_pool *pool, struct lmi_stash *stash);

/* In a forked child: sends every alloc off the short path. */
void lmi_stashes_bar(lmngr_pool *pool);

/* Puts every stashed block on the list. */
void lmi_stashes_drain(lmngr_pool *pool);

/* Afterwards, each loan is either seen by the caller, or its borrower sees what the caller wrote before. */
void lmi_stashes_fence(lmngr_pool *pool);

#endif
