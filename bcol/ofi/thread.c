/* Most providers move only inside calls. This thread makes them while the program is elsewhere, so that peers can
 * connect, get answers to their probes and finish their sends. It stays out of the way of a program that polls. */
#include "bcol/ofi/ofi.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHORTEST_NAP_NS (OFI_MILLISECOND / 4)
#define LONGEST_NAP_NS (32 * OFI_MILLISECOND)
#define DRAIN_AT_EXIT_NS (5 * OFI_SECOND)

struct ofi_thread {
    struct ofi_thread *next;
    struct ofi_endpoint *endpoint;
    pthread_t id;
    uint64_t polls_seen;
    pthread_mutex_t nap_lock;
    pthread_cond_t stop;
    bool is_running; /* written under both nap_lock and the list's lock */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the list */
static struct ofi_thread *threads;

/* Returns true if it found work, so that more is likely. */
static bool stand_in(struct ofi_thread *thread)
{
    enum { MOST_POLLS = 64 };
    struct ofi_endpoint *endpoint = thread->endpoint;
    if (pthread_mutex_trylock(&endpoint->lock) != 0)
        return false;
    uint64_t at_first = endpoint->completions;
    bool is_needed = endpoint->polls == thread->polls_seen;
    for (int polls = 0; is_needed && polls < MOST_POLLS; polls++) {
        uint64_t before = endpoint->completions;
        bcol_ofi_progress(endpoint);
        is_needed = endpoint->completions != before || polls == 0;
    }
    thread->polls_seen = endpoint->polls;
    for (struct ofi_peer *peer = endpoint->waiting; peer; peer = peer->next_waiting)
        bcol_ofi_check_peer(endpoint, peer, ofi_now_ns());
    bool found_work = endpoint->completions != at_first;
    pthread_mutex_unlock(&endpoint->lock);
    return found_work;
}

static bool nap_unless_stopped(struct ofi_thread *thread, uint64_t ns)
{
    uint64_t end_ns = ofi_now_ns() + ns;
    const struct timespec end = {(time_t)(end_ns / OFI_SECOND), (long)(end_ns % OFI_SECOND)};
    pthread_mutex_lock(&thread->nap_lock);
    if (thread->is_running)
        pthread_cond_timedwait(&thread->stop, &thread->nap_lock, &end);
    bool is_running = thread->is_running;
    pthread_mutex_unlock(&thread->nap_lock);
    return is_running;
}

static void *run(void *arg)
{
    struct ofi_thread *thread = arg;
    pthread_setname_np(pthread_self(), "lmngr-ofi");
    for (uint64_t nap_ns = SHORTEST_NAP_NS; nap_unless_stopped(thread, nap_ns);) {
        if (stand_in(thread))
            nap_ns = SHORTEST_NAP_NS;
        else if (nap_ns < LONGEST_NAP_NS)
            nap_ns *= 2;
        if (nap_ns == LONGEST_NAP_NS && thread->endpoint->listener)
            bcol_ofi_listener_accept(thread->endpoint->listener);
    }
    return NULL;
}

static void end_thread(struct ofi_thread *thread)
{
    if (!thread->is_running)
        return;
    pthread_mutex_lock(&thread->nap_lock);
    thread->is_running = false;
    pthread_cond_signal(&thread->stop);
    pthread_mutex_unlock(&thread->nap_lock);
    pthread_join(thread->id, NULL);
}

/* Many programs end without destroying their teams. What they sent must still arrive, and no thread may be inside
 * libfabric when its destructor runs. */
static void finish_at_exit(void)
{
    uint64_t start_ns = ofi_now_ns();
    pthread_mutex_lock(&lock);
    for (struct ofi_thread *thread = threads; thread; thread = thread->next)
        while (!bcol_ofi_drained(&thread->endpoint->base) && ofi_now_ns() - start_ns < DRAIN_AT_EXIT_NS)
            usleep(100);
    for (struct ofi_thread *thread = threads; thread; thread = thread->next)
        end_thread(thread);
    pthread_mutex_unlock(&lock);
}

static void forget_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    threads = NULL;
}

static void handle_exit_and_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(finish_at_exit);
}

static int create_with_signals_blocked(struct ofi_thread *thread)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread->id, NULL, run, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

lmngr_status bcol_ofi_thread_start(struct ofi_endpoint *endpoint)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, handle_exit_and_forks);
    struct ofi_thread *thread = malloc(sizeof *thread);
    int error = ENOMEM;
    if (thread) {
        *thread = (struct ofi_thread){.endpoint = endpoint, .nap_lock = PTHREAD_MUTEX_INITIALIZER, .is_running = true};
        pthread_condattr_t monotonic;
        pthread_condattr_init(&monotonic);
        pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
        pthread_cond_init(&thread->stop, &monotonic);
        pthread_condattr_destroy(&monotonic);
        error = create_with_signals_blocked(thread);
    }
    if (!thread || error) {
        free(thread);
        return lmcoll_module_error(LMNGR_ERR_SYSTEM, "cannot start a thread: %s; check `ulimit -u`", strerror(error));
    }
    pthread_mutex_lock(&lock);
    thread->next = threads;
    threads = endpoint->thread = thread;
    pthread_mutex_unlock(&lock);
    return LMNGR_OK;
}

void bcol_ofi_thread_stop(struct ofi_endpoint *endpoint)
{
    pthread_mutex_lock(&lock);
    for (struct ofi_thread **at = &threads; *at; at = &(*at)->next) {
        if (*at == endpoint->thread) {
            *at = endpoint->thread->next;
            end_thread(endpoint->thread);
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    free(endpoint->thread);
}
