/* Memory for the length of a call. */
#ifndef HOSTS_MPI_WORK_SCRATCH_H
#define HOSTS_MPI_WORK_SCRATCH_H

#include "lmngr/core/error.h"
#include <stdlib.h>

/* Small, since a fibre may have a stack of a few KiB. */
struct dropin_scratch {
    void **heap; /* each allocation starts with the address of the one before */
    size_t used;
    _Alignas(max_align_t) char local[640];
};

static inline void dropin_scratch_open(struct dropin_scratch *scratch)
{
    scratch->heap = NULL;
    scratch->used = 0;
}

/* NULL, with lmngr_last_error() set, if there is no memory. */
static inline void *dropin_scratch_take(struct dropin_scratch *scratch, size_t bytes)
{
    if (bytes <= sizeof scratch->local - scratch->used) {
        char *memory = scratch->local + scratch->used;
        scratch->used += lmi_align_up(bytes, _Alignof(max_align_t));
        return memory;
    }
    void **memory = malloc(bytes + LMI_CACHE_LINE);
    if (!memory)
        return LMI_FAIL(NULL, "there is no memory for %zu bytes of packed data", bytes);
    *memory = scratch->heap;
    scratch->heap = memory;
    return (void *)lmi_align_up((uintptr_t)(memory + 1), LMI_CACHE_LINE);
}

static inline void dropin_scratch_close(const struct dropin_scratch *scratch)
{
    for (void **memory = scratch->heap, **before; memory; memory = before) {
        before = *memory;
        free(memory);
    }
}

#endif
