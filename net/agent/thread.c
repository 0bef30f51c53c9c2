/* The process's one thread for all agents, and what becomes of them at a fork and at the exit.
 *
 * Waking for each packet would take the core from a program that is polling for that very packet. So while the program
 * polls an agent, the thread only looks once a tick whether it still does. */
#include "net/agent/agent.h"

#include "lmngr/core/fork.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { MOST_WATCHED = 256, EXIT_PATIENCE_S = 5 };

static struct {
    pthread_mutex_t life; /* held to start or stop the thread; taken first */
    pthread_mutex_t lock; /* guards the list, and is held while the thread serves it; taken before an agent's */
    struct net_agent *first;
    pthread_t thread;
    int wake_fd;
} agents = {.life = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, .wake_fd = -1};

static bool has_changed(unsigned *seen, atomic_uint *counter)
{
    unsigned before = *seen;
    return (*seen = atomic_load_explicit(counter, memory_order_relaxed)) != before;
}

/* Gives how long the agent can do without the thread, unless *watches and its epoll descriptor becomes readable. */
static uint64_t attend(struct net_agent *agent, bool *watches)
{
    /* Pairs with wake_thread_by(): from here on, new work wakes the thread. */
    bool is_called = atomic_exchange(&agent->wakes_ns, lmi_now_ns() + NET_TICK) == 0;
    *watches = !has_changed(&agent->seen_polls, &agent->polls);
    if (has_changed(&agent->seen_services, &agent->services) && !*watches && !is_called)
        return NET_TICK;
    net_lock(agent);
    for (struct net_slot *slot = agent->slots; slot < agent->slots + NET_NETWORKS; slot++) {
        while (slot->network.needs_thread) {
            slot->network.needs_thread = false;
            slot->network.driver->service(&slot->network);
        }
    }
    net_serve(agent, false);
    has_changed(&agent->seen_services, &agent->services);
    uint64_t ns = *watches ? lmi_min(net_arm(agent), 3600 * NET_SECOND) : NET_TICK;
    if (agent->wakes_ns != 0)
        agent->wakes_ns = lmi_now_ns() + ns;
    net_unlock(agent);
    return ns;
}

static void *run(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "lmngr-net");
    for (;;) {
        struct pollfd fds[1 + MOST_WATCHED] = {{.fd = agents.wake_fd, .events = POLLIN}};
        nfds_t count = 1;
        uint64_t ns = UINT64_MAX;
        pthread_mutex_lock(&agents.lock);
        for (struct net_agent *agent = agents.first; agent; agent = agent->next) {
            bool watches;
            ns = lmi_min(ns, attend(agent, &watches));
            if (watches && count < LMI_COUNT(fds))
                fds[count++] = (struct pollfd){.fd = agent->epoll_fd, .events = POLLIN};
            else
                ns = lmi_min(ns, NET_TICK);
        }
        pthread_mutex_unlock(&agents.lock);
        if (ns == UINT64_MAX)
            return NULL;
        ppoll(fds, count, &(struct timespec){(time_t)(ns / NET_SECOND), (long)(ns % NET_SECOND)}, NULL);
        if (fds[0].revents)
            eventfd_read(agents.wake_fd, &(eventfd_t){0});
    }
}

/* Takes the agent off the list, and ends the thread with the last. */
static void unlist(struct net_agent *agent, bool has_thread)
{
    pthread_mutex_lock(&agents.lock);
    struct net_agent **entry = &agents.first;
    while (*entry != agent)
        entry = &(*entry)->next;
    *entry = agent->next;
    pthread_mutex_unlock(&agents.lock);
    agent->wake_fd = -1;
    eventfd_write(agents.wake_fd, 1);
    if (agents.first)
        return;
    if (has_thread)
        pthread_join(agents.thread, NULL);
    close(agents.wake_fd);
    agents.wake_fd = -1;
}

static lmngr_status enlist(struct net_agent *agent)
{
    bool is_first = !agents.first;
    if (is_first && (agents.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "eventfd failed: %m; raise ulimit -n");
    agent->wake_fd = agents.wake_fd;
    pthread_mutex_lock(&agents.lock);
    agent->next = agents.first;
    agents.first = agent;
    pthread_mutex_unlock(&agents.lock);
    int error = is_first ? lmi_start_thread(&agents.thread, run, NULL) : 0;
    if (error == 0) {
        eventfd_write(agents.wake_fd, 1);
        return LMNGR_OK;
    }
    unlist(agent, false);
    errno = error;
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start the network's thread: %m; raise ulimit -u");
}

lmngr_status net_thread_add(struct net_agent *agent)
{
    pthread_mutex_lock(&agents.life);
    lmngr_status status = enlist(agent);
    pthread_mutex_unlock(&agents.life);
    return status;
}

void net_thread_remove(struct net_agent *agent)
{
    pthread_mutex_lock(&agents.life);
    unlist(agent, true);
    pthread_mutex_unlock(&agents.life);
}

void net_thread_pause(void)
{
    pthread_mutex_lock(&agents.lock);
}

void net_thread_resume(void)
{
    pthread_mutex_unlock(&agents.lock);
}

/* ---- Forks and the exit ---- */

static void lock_all(void)
{
    pthread_mutex_lock(&agents.life);
    pthread_mutex_lock(&agents.lock);
    for (struct net_agent *agent = agents.first; agent; agent = agent->next)
        pthread_mutex_lock(&agent->lock);
}

static void unlock_all(void)
{
    for (struct net_agent *agent = agents.first; agent; agent = agent->next)
        pthread_mutex_unlock(&agent->lock);
    pthread_mutex_unlock(&agents.lock);
    pthread_mutex_unlock(&agents.life);
}

/* A child that kept the sockets would hide its parent's death. */
static void disown_all(void)
{
    for (struct net_agent *agent = agents.first; agent; agent = agent->next) {
        for (struct net_slot *slot = agent->slots; slot < agent->slots + NET_NETWORKS; slot++)
            if (slot->state == NET_OPEN && slot->network.driver->forked)
                slot->network.driver->forked(&slot->network);
        close(agent->epoll_fd);
        agent->epoll_fd = agent->wake_fd = -1;
        agent->is_forked = true;
    }
    unlock_all();
    if (agents.first)
        close(agents.wake_fd);
    agents.first = NULL;
    agents.wake_fd = -1;
}

LMI_ON_FORK(LMI_FORK_COLLECTIVES, lock_all, unlock_all, disown_all)

/* What a finished send has left with us must still arrive if the program exits without closing its agents. The exit
 * may have interrupted a thread that holds a lock. */
__attribute__((destructor(102))) static void drain_all(void)
{
    struct timespec deadline, now;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += EXIT_PATIENCE_S;
    if (pthread_mutex_timedlock(&agents.life, &deadline) != 0)
        return;
    for (struct net_agent *agent = agents.first; agent && pthread_mutex_timedlock(&agent->lock, &deadline) == 0;) {
        bool is_drained = net_is_drained(agent);
        net_unlock(agent);
        clock_gettime(CLOCK_REALTIME, &now);
        if (is_drained || now.tv_sec >= deadline.tv_sec)
            agent = agent->next;
        else
            nanosleep(&(struct timespec){.tv_nsec = NET_MS}, NULL);
    }
    pthread_mutex_unlock(&agents.life);
}
