/* What is done to all of the process's allocators at once: making room and forking. */
#include "lmngr/core/fork.h"
#include "lmngr/mpool/allocator.h"
#include "lmngr/rcache/reclaim.h"
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static pthread_mutex_t allocators_lock = PTHREAD_MUTEX_INITIALIZER; /* taken before any allocator's lock */
static lmngr_allocator *allocators;
static int copied[2] = {-1, -1}; /* a pipe on which a forked child says that it has its copy */

_Thread_local bool lmi_in_allocator;

/* Idle pieces give way in the pinned budget, as caches' idle entries do. */
static bool give_back_one(void)
{
    if (lmi_in_allocator)
        return false;
    size_t released = 0;
    lmi_in_allocator = true;
    pthread_mutex_lock(&allocators_lock);
    for (lmngr_allocator *allocator = allocators; allocator && !released; allocator = allocator->next) {
        pthread_mutex_lock(&allocator->lock);
        if (!allocator->lazy && allocator->contexts.count > 0 && allocator->idle_bytes > 0)
            released = lmi_pieces_release(allocator, allocator->idle_bytes - 1);
        pthread_mutex_unlock(&allocator->lock);
    }
    pthread_mutex_unlock(&allocators_lock);
    lmi_in_allocator = false;
    return released > 0;
}

void lmi_allocators_add(lmngr_allocator *allocator)
{
    lmi_reclaim_also(give_back_one);
    pthread_mutex_lock(&allocators_lock);
    allocator->next = allocators;
    allocators = allocator;
    pthread_mutex_unlock(&allocators_lock);
}

void lmi_allocators_remove(lmngr_allocator *allocator)
{
    pthread_mutex_lock(&allocators_lock);
    lmngr_allocator **link = &allocators;
    while (*link != allocator)
        link = &(*link)->next;
    *link = allocator->next;
    pthread_mutex_unlock(&allocators_lock);
}

/* ---- Fork. The child does the copying, so that the parent needs neither memory nor address space for it. ---- */

static void before_fork(void)
{
    bool any_shared = false;
    pthread_mutex_lock(&allocators_lock);
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next) {
        pthread_mutex_lock(&allocator->lock);
        any_shared |= lmi_allocator_shares_memory(allocator);
    }
    if (any_shared && pipe2(copied, O_CLOEXEC) != 0)
        lmi_warn("fork: cannot wait for the child to copy shared allocations (%m), so it may see later writes; raise "
                 "`ulimit -n`");
}

static void end_fork(void)
{
    for (size_t i = 0; i < LMI_COUNT(copied); i++) {
        if (copied[i] >= 0)
            close(copied[i]);
        copied[i] = -1;
    }
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next)
        pthread_mutex_unlock(&allocator->lock);
    pthread_mutex_unlock(&allocators_lock);
}

/* The pipe also ends if the child dies, or if there is none. */
static void in_parent(void)
{
    int saved_errno = errno;
    if (copied[1] >= 0) {
        close(copied[1]);
        copied[1] = -1;
        for (char byte; read(copied[0], &byte, 1) < 0 && errno == EINTR;)
            continue;
    }
    end_fork();
    errno = saved_errno;
}

static void in_child(void)
{
    for (lmngr_allocator *allocator = allocators; allocator; allocator = allocator->next)
        lmi_allocator_inherit(allocator);
    while (copied[1] >= 0 && write(copied[1], "", 1) < 0 && errno == EINTR)
        continue;
    end_fork();
}

LMI_ON_FORK(LMI_FORK_ALLOCATORS, before_fork, in_parent, in_child)
