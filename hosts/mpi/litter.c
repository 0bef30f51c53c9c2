#include "hosts/mpi/litter.h"

#include <stdatomic.h>
#include <stddef.h>

static struct dropin_litter *_Atomic dropped;

void dropin_litter_drop(struct dropin_litter *litter)
{
    litter->next = atomic_load_explicit(&dropped, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&dropped, &litter->next, litter))
        ;
}

void dropin_litter_collect(void)
{
    if (!atomic_load_explicit(&dropped, memory_order_relaxed))
        return;
    for (struct dropin_litter *litter = atomic_exchange(&dropped, NULL), *next; litter; litter = next) {
        next = litter->next;
        litter->dispose(litter);
    }
}
