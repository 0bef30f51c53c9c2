/* A lock that costs the thread that keeps taking it no atomic instruction. That thread becomes the favourite, and
 * from then on only marks its seat. Any other takes the mutex, ends the favour, and waits until the seat is empty. */
#ifndef BCOL_VERBS_LOCK_H
#define BCOL_VERBS_LOCK_H

#include "lmngr/core/base.h"
#include <pthread.h>
#include <stdatomic.h>

/* It never changes hands, since a former favourite may be about to mark it. */
struct verbs_seat {
    pthread_t thread;
    atomic_bool taken;
};

struct verbs_lock {
    _Atomic(struct verbs_seat *) favourite;
    struct verbs_seat *holder; /* NULL if the mutex is what is held */

    pthread_mutex_t mutex; /* guards the rest */
    struct verbs_seat *next_favourite;
    pthread_t last, visitor;
    unsigned streak, streak_needed, seat_count;
    bool has_visitor;
    struct verbs_seat seats[16];
};

/* The caller holds the lock. From now on others may become the favourite, and stay so across the caller's visits. */
void bcol_verbs_lock_visit(struct verbs_lock *lock);

void bcol_verbs_lock_slowly(struct verbs_lock *lock);
void bcol_verbs_unlock_slowly(struct verbs_lock *lock);

static inline void verbs_lock(struct verbs_lock *lock)
{
    pthread_t self = pthread_self();
    struct verbs_seat *seat = atomic_load_explicit(&lock->favourite, memory_order_acquire);
    if (LMI_LIKELY(seat && pthread_equal(seat->thread, self))) {
        atomic_store_explicit(&seat->taken, true, memory_order_relaxed);
        atomic_signal_fence(memory_order_seq_cst); /* membarrier() in end_favour() makes this a full fence */
        /* Pairs with bcol_verbs_unlock_slowly(). */
        if (LMI_LIKELY(atomic_load_explicit(&lock->favourite, memory_order_acquire) == seat)) {
            lock->holder = seat;
            return;
        }
        atomic_store_explicit(&seat->taken, false, memory_order_release);
    }
    bcol_verbs_lock_slowly(lock);
}

static inline void verbs_unlock(struct verbs_lock *lock)
{
    if (LMI_LIKELY(lock->holder))
        atomic_store_explicit(&lock->holder->taken, false, memory_order_release); /* pairs with end_favour() */
    else
        bcol_verbs_unlock_slowly(lock);
}

#endif
