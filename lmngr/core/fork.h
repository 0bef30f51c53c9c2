/* The process's one table of fork handlers. */
#ifndef LMI_FORK_H
#define LMI_FORK_H

#include "lmngr/core/base.h"

/* Locks nest in this order. Before a fork the handlers run from first to last, and after it from last to first. */
enum lmi_fork_rank {
    LMI_FORK_HOSTS,
    LMI_FORK_COLLECTIVES,
    LMI_FORK_ALLOCATORS,
    LMI_FORK_CACHES,
    LMI_FORK_MONITOR,
    LMI_FORK_POOLS,
    LMI_FORK_CONTEXTS,
    LMI_FORK_LEAVES /* those that take no other lock of ours while they hold their own */
};

struct lmi_fork_handlers {
    enum lmi_fork_rank rank;
    void (*before)(void), (*in_parent)(void), (*in_child)(void); /* any may be NULL */
    struct lmi_fork_handlers *next, *previous;
};

LMI_SHARED void lmi_fork_add(struct lmi_fork_handlers *handlers);
LMI_SHARED void lmi_fork_remove(struct lmi_fork_handlers *handlers);

/* At file scope, once in a file and with no semicolon. The handlers apply for as long as their library is loaded. */
#define LMI_ON_FORK(rank, before, in_parent, in_child)                                                                 \
    static struct lmi_fork_handlers fork_handlers = {rank, before, in_parent, in_child, NULL, NULL};                   \
    __attribute__((constructor(101))) static void add_fork_handlers(void)                                              \
    {                                                                                                                  \
        lmi_fork_add(&fork_handlers);                                                                                  \
    }                                                                                                                  \
    __attribute__((destructor(101))) static void remove_fork_handlers(void)                                            \
    {                                                                                                                  \
        lmi_fork_remove(&fork_handlers);                                                                               \
    }

#endif
