#include "hosts/pmpi/progress.h"

#include "hosts/mpi/base/network.h"
#include "hosts/mpi/base/thread.h"
#include <sched.h>
#include <string.h>

int dropin_poll(void)
{
    int moved = atomic_load_explicit(&dropin_in_flight, memory_order_relaxed) ? dropin_progress() : 0;
    return moved + dropin_requests_complete();
}

static void poll_or_yield(unsigned *idle_turns)
{
    /* In case the rank that we wait for shares our core. */
    enum { TURNS_PER_YIELD = 256 };
    if (dropin_poll() > 0)
        *idle_turns = 0;
    else if (++*idle_turns % TURNS_PER_YIELD == 0)
        sched_yield();
}

void dropin_poll_before_testing(int count, unsigned *idle_turns)
{
    enum { REQUESTS_FOR_A_POLL = 16 };
    poll_or_yield(idle_turns);
    for (int polls = count / REQUESTS_FOR_A_POLL; polls > 0 && dropin_in_flight > 0; polls--) {
        dropin_network_progress(NULL);
        poll_or_yield(idle_turns);
    }
}

/* It works only while another thread is blocked in the host. Under MPI_THREAD_MULTIPLE one may have been blocked since
 * before the request was started, so there it always works, and may call the host too. */
static struct {
    pthread_mutex_t lock; /* guards `blocked`, and is held while it works unless `always` is set */
    pthread_cond_t needed;
    int blocked;
    bool always, exists;
    atomic_bool is_awake;
} helper = {.lock = PTHREAD_MUTEX_INITIALIZER, .needed = PTHREAD_COND_INITIALIZER};

static bool helper_has_work(void)
{
    return (helper.blocked > 0 || helper.always) && dropin_in_flight > 0;
}

static void *help(void *unused)
{
    /* Most calls are over before the first nap is, and so cost no more than the lock. */
    enum { NAP_NS = 200000 };
    for (int moved = 0;;) {
        if (moved == 0)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        pthread_mutex_lock(&helper.lock);
        /* Either wake_helper() sees this, or we see its work. */
        helper.is_awake = false;
        bool has_work = helper_has_work();
        if (!has_work)
            pthread_cond_wait(&helper.needed, &helper.lock);
        helper.is_awake = true;
        moved = has_work && !helper.always ? dropin_progress_without_host() : 0;
        pthread_mutex_unlock(&helper.lock);
        if (has_work && helper.always)
            moved = dropin_progress();
    }
    return unused;
}

/* With the lock held. */
static void wake_helper(void)
{
    if (helper.exists) {
        pthread_cond_signal(&helper.needed);
        return;
    }
    helper.exists = true;
    pthread_t thread;
    int error = dropin_thread_start(&thread, help);
    if (error)
        lmi_warn("cannot start a thread (%s), so non-blocking collectives do not move during calls such as "
                 "MPI_Win_fence; raise the limit on processes",
                 strerror(error));
    else
        pthread_detach(thread);
}

void dropin_helper_take_over(void)
{
    pthread_mutex_lock(&helper.lock);
    helper.blocked++;
    wake_helper();
    pthread_mutex_unlock(&helper.lock);
}

void dropin_helper_hand_back(void)
{
    pthread_mutex_lock(&helper.lock);
    helper.blocked--;
    pthread_mutex_unlock(&helper.lock);
}

static void prepare(void)
{
    int level = MPI_THREAD_SINGLE;
    if (DROPIN_HOST_POLLS_US)
        ((int (*)(int (*)(void)))DROPIN_HOST_SYMBOL("opal_progress_register"))(dropin_poll);
    else
        PMPI_Query_thread(&level);
    pthread_mutex_lock(&helper.lock);
    helper.always = level == MPI_THREAD_MULTIPLE;
    pthread_mutex_unlock(&helper.lock);
}

void dropin_front_wake(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
    if (!helper.always || helper.is_awake)
        return;
    pthread_mutex_lock(&helper.lock);
    wake_helper();
    pthread_mutex_unlock(&helper.lock);
}
