#include "lmngr/core/fork.h"

#include "lmngr/core/process.h"
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the table; held across a fork */
static struct lmi_fork_handlers table = {.next = &table, .previous = &table};
static unsigned fork_count; /* written only while the child has one thread */

static void before(void)
{
    pthread_mutex_lock(&lock);
    for (const struct lmi_fork_handlers *row = table.next; row != &table; row = row->next)
        if (row->before)
            row->before();
}

static void in_parent(void)
{
    for (const struct lmi_fork_handlers *row = table.previous; row != &table; row = row->previous)
        if (row->in_parent)
            row->in_parent();
    pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
    fork_count++;
    for (const struct lmi_fork_handlers *row = table.previous; row != &table; row = row->previous)
        if (row->in_child)
            row->in_child();
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor(101))) static void watch_forks(void)
{
    /* Holders of our locks may allocate, so a replacement malloc must lock after us. Its first call registers it. */
    void *volatile first = malloc(1);
    free(first);
    pthread_atfork(before, in_parent, in_child);
}

void lmi_fork_add(struct lmi_fork_handlers *handlers)
{
    pthread_mutex_lock(&lock);
    handlers->next = table.next;
    while (handlers->next != &table && handlers->next->rank <= handlers->rank)
        handlers->next = handlers->next->next;
    handlers->previous = handlers->next->previous;
    handlers->previous->next = handlers->next->previous = handlers;
    pthread_mutex_unlock(&lock);
}

void lmi_fork_remove(struct lmi_fork_handlers *handlers)
{
    pthread_mutex_lock(&lock);
    handlers->previous->next = handlers->next;
    handlers->next->previous = handlers->previous;
    pthread_mutex_unlock(&lock);
}

unsigned lmi_fork_count(void)
{
    return fork_count;
}
