/* The thread shares cores with a program that computes, so it naps instead of spinning, for a fraction of the time that
 * nothing has moved. It lingers after the last request, so that a program that posts and waits need not wake it. */
#include "coll/progress/thread.h"

#include "coll/progress/queue.h"
#include "lmngr/core/fork.h"
#include "lmngr/core/process.h"
#include <string.h>
#include <sys/prctl.h>

enum { SPIN_NS = 5000, SHORTEST_NAP_NS = 10000, LONGEST_NAP_NS = 1000000, NAP_FRACTION = 8, LINGER_NS = 20000000 };

static struct {
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t woken;
    size_t holds;
    atomic_uintptr_t generation; /* a thread ends once this is not its own */
    atomic_bool asleep;
    pthread_t id;
} thread = {.lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};

static void forget_thread(void)
{
    pthread_mutex_init(&thread.lock, NULL);
    pthread_cond_init(&thread.woken, NULL);
    thread.holds = 0;
    thread.asleep = false;
}

LMI_ON_FORK(LMI_FORK_COLLECTIVES, NULL, NULL, forget_thread)

static void sleep_until_needed(uintptr_t generation)
{
    pthread_mutex_lock(&thread.lock);
    /* Either this sees the listed team, or coll_thread_wake() sees the flag. */
    for (thread.asleep = true; thread.generation == generation && !coll_thread_has_teams(); thread.asleep = true)
        pthread_cond_wait(&thread.woken, &thread.lock);
    thread.asleep = false;
    pthread_mutex_unlock(&thread.lock);
}

static void *run(void *arg)
{
    uintptr_t generation = (uintptr_t)arg;
    pthread_setname_np(pthread_self(), "lmngr-progress");
    prctl(PR_SET_TIMERSLACK, SHORTEST_NAP_NS, 0, 0, 0);
    for (uint64_t moved_ns = 0, needed_ns = 0; thread.generation == generation;) {
        uint64_t now_ns = lmi_now_ns();
        needed_ns = coll_thread_has_teams() ? now_ns : needed_ns;
        if (now_ns - needed_ns >= LINGER_NS) {
            sleep_until_needed(generation);
            moved_ns = lmi_now_ns();
        } else if (coll_advance_teams(COLL_THREADS_TEAMS, NULL)) {
            moved_ns = lmi_now_ns();
        } else if (now_ns - moved_ns >= SPIN_NS) {
            uint64_t nap_ns = lmi_min(lmi_max((now_ns - moved_ns) / NAP_FRACTION, SHORTEST_NAP_NS), LONGEST_NAP_NS);
            nanosleep(&(struct timespec){.tv_nsec = (long)nap_ns}, NULL);
        }
    }
    return NULL;
}

lmngr_status coll_thread_hold(void)
{
    pthread_mutex_lock(&thread.lock);
    int error = thread.holds == 0 ? lmi_start_thread(&thread.id, run, (void *)thread.generation) : 0;
    thread.holds += error == 0;
    pthread_mutex_unlock(&thread.lock);
    return error == 0
               ? LMNGR_OK
               : LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start the progress thread: %s; raise `ulimit -u`", strerror(error));
}

void coll_thread_drop(void)
{
    pthread_mutex_lock(&thread.lock);
    pthread_t id = thread.id;
    bool is_last = --thread.holds == 0;
    if (is_last) {
        thread.generation++;
        pthread_cond_broadcast(&thread.woken);
    }
    pthread_mutex_unlock(&thread.lock);
    /* A callback may destroy the last team on the thread itself. */
    if (is_last && pthread_equal(id, pthread_self()))
        pthread_detach(id);
    else if (is_last)
        pthread_join(id, NULL);
}

void coll_thread_wake(void)
{
    if (!thread.asleep)
        return;
    pthread_mutex_lock(&thread.lock);
    pthread_cond_broadcast(&thread.woken);
    pthread_mutex_unlock(&thread.lock);
}
