/* A thread cache, or tcache: one thread's stack of idle blocks, in front of the pool's list, from which any thread can
 * steal.
 *
 * It holds blocks[floor .. count). Its thread works at the top with no lock, and a thief, who has the pool's lock,
 * raises the floor. As in Dekker's algorithm, each writes its own end and then reads the other's, so that at least one
 * sees a clash. That needs a fence on both sides. A tcache that has been left alone for long turns *quick*: its thread
 * stops fencing, and the next thief makes up for that with membarrier(2) and turns it back. */
#ifndef LMI_TCACHE_H
#define LMI_TCACHE_H

#include "lmngr/pool/pool.h"
#include <limits.h>

enum { LMI_FIRST_ROOM = 128, LMI_MOST_ROOM = 1024, LMI_TCACHE_PROBES = 16, LMI_BARRED = INT_MAX };

struct lmi_tcache {
    /* Written by its thread. */
    _Alignas(2 * LMI_CACHE_LINE) atomic_int count;
    atomic_int room;       /* count <= room */
    atomic_int quick_room; /* the same, or 0 where every free needs more than the short path does */
    atomic_int fenced_claims;
    /* Written under the pool's lock. */
    atomic_int floor;       /* LMI_BARRED during a steal */
    atomic_int quick_floor; /* the floor while the tcache is quick, and otherwise LMI_BARRED */
    bool stolen_from, ran_dry, was_quick;
    struct lmi_tcache *next;
    lmngr_block *_Atomic blocks[LMI_MOST_ROOM];
};

#define LMI_PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define LMI_POKE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

/* No two live threads share it. A new thread often gets a dead one's value, and with it that thread's tcache. */
static inline uintptr_t lmi_this_thread(void)
{
#if (defined(__x86_64__) || defined(__aarch64__)) && (__GNUC__ >= 11 || (defined(__clang__) && __clang_major__ >= 14))
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

static inline struct lmi_tcache_slot *lmi_nth_tcache_slot(lmngr_pool *pool, size_t probe)
{
    size_t home = (uint32_t)lmi_this_thread() * 0x9e3779b1U / (UINT32_MAX / LMI_TCACHE_SLOTS + 1);
    return &pool->tcache_slots[(home + probe) % LMI_TCACHE_SLOTS];
}

static inline bool lmi_is_mine(const struct lmi_tcache_slot *slot)
{
    /* Pairs with lmi_tcache_of_thread(), in case that was a dead thread. */
    return atomic_load_explicit(&slot->thread, memory_order_acquire) == lmi_this_thread();
}

static inline struct lmi_tcache *lmi_my_tcache(lmngr_pool *pool)
{
    for (size_t probe = 0; probe < LMI_TCACHE_PROBES; probe++) {
        struct lmi_tcache_slot *slot = lmi_nth_tcache_slot(pool, probe);
        if (lmi_is_mine(slot))
            return slot->tcache;
    }
    return NULL;
}

/* Publishes the bytes of the blocks below it; pairs with steal(). */
static inline void lmi_tcache_set_count(struct lmi_tcache *tcache, int count)
{
    atomic_store_explicit(&tcache->count, count, memory_order_release);
}

/* Lends the top block, if the tcache is quick and has one. */
static inline bool lmi_tcache_claim_quickly(lmngr_pool *pool, struct lmi_tcache *tcache, lmngr_block **block)
{
    int top = LMI_PEEK(tcache->count) - 1;
    lmi_tcache_set_count(tcache, top);
    atomic_signal_fence(memory_order_seq_cst); /* completed by lmi_tcaches_drain() */
    if (LMI_UNLIKELY(top < LMI_PEEK(tcache->quick_floor))) {
        lmi_tcache_set_count(tcache, top + 1);
        return false;
    }
    lmngr_block *claimed = LMI_PEEK(tcache->blocks[(unsigned)top]);
    LMI_POKE(claimed->state, LMI_PEEK(pool->epoch));
    atomic_signal_fence(memory_order_seq_cst); /* completed by lmi_tcaches_fence() */
    *block = claimed;
    return true;
}

/* After this the pool may be destroyed at once. */
static inline void lmi_tcache_push(struct lmi_tcache *tcache, int count, lmngr_block *block)
{
    /* The borrower has done with its handles; pairs with is_due(). */
    atomic_store_explicit(&block->state, LMI_CACHED, memory_order_release);
    LMI_POKE(tcache->blocks[(unsigned)count], block);
    lmi_tcache_set_count(tcache, count + 1);
}

/* Lends the top block of the caller's tcache, or gives NULL. Needs no lock. */
lmngr_block *lmi_tcache_claim(lmngr_pool *pool, struct lmi_tcache *tcache);

/* The rest need the pool's lock. The caller's tcache, made if need be; a thread that gets none just uses the list. */
struct lmi_tcache *lmi_tcache_of_thread(lmngr_pool *pool);

/* For the tcache's own thread. */
void lmi_tcache_empty(lmngr_pool *pool, struct lmi_tcache *tcache);
void lmi_tcache_refill(lmngr_pool *pool, struct lmi_tcache *tcache);
void lmi_tcache_make_room(lmngr_pool *pool, struct lmi_tcache *tcache);

/* In a forked child: sends every alloc off the short path. */
void lmi_tcaches_bar(lmngr_pool *pool);

/* Puts every cached block on the list. */
void lmi_tcaches_drain(lmngr_pool *pool);

/* Afterwards, each loan is either seen by the caller, or its borrower sees what the caller wrote before. */
void lmi_tcaches_fence(lmngr_pool *pool);

#endif
