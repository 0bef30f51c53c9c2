/* The list of the process's pools, for forks and for contexts that are about to be destroyed. */
#include "lmngr/core/fork.h"
#include "lmngr/pool/tcache.h"
#include <unistd.h>

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER; /* never held across a context's callbacks */
static lmngr_pool *pools;

void lmi_registry_add(lmngr_pool *pool)
{
    pthread_mutex_lock(&registry_lock);
    pool->next = pools;
    pool->link = &pools;
    if (pools)
        pools->link = &pool->next;
    pools = pool;
    pthread_mutex_unlock(&registry_lock);
}

void lmi_registry_remove(lmngr_pool *pool)
{
    pthread_mutex_lock(&registry_lock);
    *pool->link = pool->next;
    if (pool->next)
        pool->next->link = pool->link;
    pthread_mutex_unlock(&registry_lock);
    pthread_mutex_lock(&pool->lock);
    while (pool->visitors > 0)
        pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

/* A pool with a context to deregister. It cannot be freed until its visitor leaves. */
static lmngr_pool *visit_due_pool(void)
{
    lmngr_pool *found = NULL;
    pthread_mutex_lock(&registry_lock);
    for (lmngr_pool *pool = pools; pool && !found; pool = pool->next) {
        if (pool->inherited)
            continue;
        pthread_mutex_lock(&pool->lock);
        if (lmi_pool_find_due(pool)) {
            pool->visitors++;
            found = pool;
        }
        pthread_mutex_unlock(&pool->lock);
    }
    pthread_mutex_unlock(&registry_lock);
    return found;
}

void lmi_registry_settle(void)
{
    for (lmngr_pool *pool; (pool = visit_due_pool());) {
        lmi_pool_settle(pool);
        pthread_mutex_lock(&pool->lock);
        pool->visitors--;
        pthread_cond_broadcast(&pool->changed);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void lock_registry(void)
{
    pthread_mutex_lock(&registry_lock);
}

static void unlock_registry(void)
{
    pthread_mutex_unlock(&registry_lock);
}

static bool is_unlocked(pthread_mutex_t *mutex)
{
    return pthread_mutex_trylock(mutex) == 0 && pthread_mutex_unlock(mutex) == 0;
}

/* A pool that was not initialised yet is as good in the child as in the parent. */
static void disown_pools(void)
{
    for (lmngr_pool *pool = pools; pool; pool = pool->next) {
        if (pool->inherited || (!pool->ready && is_unlocked(&pool->admin) && is_unlocked(&pool->lock)))
            continue;
        pool->inherited = pool->careful = true;
        pool->quick_epoch = LMI_NO_EPOCH;
        lmi_tcaches_bar(pool);
        if (pool->ready && pool->owned.range.end != 0)
            lmi_owned_remove(&pool->owned);
        if (pool->ready && !pool->memory.given && pool->memory.fd >= 0)
            close(pool->memory.fd);
    }
    unlock_registry();
}

LMI_ON_FORK(LMI_FORK_POOLS, lock_registry, unlock_registry, disown_pools)
