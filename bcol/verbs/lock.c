#include "bcol/verbs/lock.h"
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIRST_STREAK = 64, LONGEST_STREAK = 1 << 16 };

void bcol_verbs_lock_visit(struct verbs_lock *lock)
{
    lock->visitor = pthread_self();
    lock->has_visitor = true;
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0)
        lock->streak_needed = FIRST_STREAK;
}

static void end_favour(struct verbs_lock *lock, const struct verbs_seat *seat)
{
    atomic_store(&lock->favourite, NULL);
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
    while (atomic_load_explicit(&seat->taken, memory_order_acquire)) /* pairs with verbs_unlock() */
        sched_yield();
}

/* NULL once all seats belong to others. */
static struct verbs_seat *seat_of(struct verbs_lock *lock, pthread_t thread)
{
    for (unsigned i = 0; i < lock->seat_count; i++)
        if (pthread_equal(lock->seats[i].thread, thread))
            return &lock->seats[i];
    if (lock->seat_count == LMI_COUNT(lock->seats))
        return NULL;
    lock->seats[lock->seat_count].thread = thread;
    return &lock->seats[lock->seat_count++];
}

void bcol_verbs_lock_slowly(struct verbs_lock *lock)
{
    pthread_t self = pthread_self();
    pthread_mutex_lock(&lock->mutex);
    struct verbs_seat *seat = atomic_load_explicit(&lock->favourite, memory_order_relaxed);
    bool intrudes = seat && !pthread_equal(seat->thread, self);
    if (intrudes)
        end_favour(lock, seat);
    lock->holder = NULL;
    lock->next_favourite = seat;
    if (!lock->streak_needed || (lock->has_visitor && pthread_equal(lock->visitor, self)))
        return;
    if (intrudes) {
        /* Threads that take turns are better off with the mutex than with a system call at each turn. */
        lock->streak_needed = (unsigned)lmi_min(2 * (size_t)lock->streak_needed, LONGEST_STREAK);
        lock->next_favourite = NULL;
    }
    lock->streak = pthread_equal(lock->last, self) ? lock->streak + 1 : 1;
    lock->last = self;
    if (lock->streak == lock->streak_needed)
        lock->next_favourite = seat_of(lock, self);
}

void bcol_verbs_unlock_slowly(struct verbs_lock *lock)
{
    atomic_store_explicit(&lock->favourite, lock->next_favourite, memory_order_release); /* pairs with verbs_lock() */
    pthread_mutex_unlock(&lock->mutex);
}
