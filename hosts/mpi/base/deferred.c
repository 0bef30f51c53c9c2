#include "hosts/mpi/base/deferred.h"

#include <stdatomic.h>
#include <stddef.h>

static struct dropin_deferred *_Atomic list;

void dropin_defer_free(struct dropin_deferred *deferred)
{
    deferred->next = atomic_load_explicit(&list, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&list, &deferred->next, deferred))
        ;
}

void dropin_free_deferred(void)
{
    if (!atomic_load_explicit(&list, memory_order_relaxed))
        return;
    for (struct dropin_deferred *deferred = atomic_exchange(&list, NULL), *next; deferred; deferred = next) {
        next = deferred->next;
        deferred->dispose(deferred);
    }
}
