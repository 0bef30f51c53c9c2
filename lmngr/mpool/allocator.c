/* Making, trimming and destroying allocators. */
#include "lmngr/mpool/allocator.h"

#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include <lmngr/shm.h>
#include <stdlib.h>

static lmngr_status configure(lmngr_allocator *allocator, const lmngr_allocator_params *theirs)
{
    lmngr_allocator_params params;
    lmngr_status status = lmi_read_struct(&params, sizeof params, theirs, "lmngr_allocator_params");
    if (status != LMNGR_OK)
        return status;
    if (params.flags & ~(size_t)LMNGR_ALLOCATOR_LAZY)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmngr_allocator_params.flags is %#zx; use only LMNGR_ALLOCATOR_ bits",
                        params.flags);
    allocator->lazy = params.flags;
    allocator->keep_bytes = params.keep_bytes;
    return params.keep_bytes ? LMNGR_OK : lmi_option(LMI_OPT_ALLOCATOR_KEEP, &allocator->keep_bytes);
}

static lmngr_status attach(lmngr_allocator *allocator)
{
    /* The limits in the environment are meant for users' buffers, and the pinned budget still applies. */
    lmngr_rcache_params unlimited = {.struct_size = sizeof unlimited, .max_bytes = SIZE_MAX, .max_entries = SIZE_MAX};
    lmngr_status status = lmngr_rcache_create(allocator->lazy ? NULL : &unlimited, &allocator->cache);
    if (status == LMNGR_OK)
        status = lmi_mpool_use(allocator->source, allocator->cache, &allocator->arena.component, &allocator->contexts);
    if (status == LMNGR_OK && allocator->arena.component == &lmi_shared_component)
        status = lmngr_nc_create_shm(&allocator->arena.shm);
    return status;
}

static void detach(lmngr_allocator *allocator)
{
    if (allocator->arena.shm)
        lmngr_nc_destroy(allocator->arena.shm);
    if (allocator->arena.component)
        lmi_mpool_unuse(allocator->source);
    pthread_mutex_destroy(&allocator->lock);
    free(allocator);
}

lmngr_status lmngr_allocator_create(lmngr_mpool *source, const lmngr_allocator_params *params,
                                    lmngr_allocator **allocator)
{
    if (!source || !allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module, or the place for the new allocator, is NULL");
    lmngr_allocator *made = calloc(1, sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an allocator");
    made->source = source;
    made->page_size = lmi_page_size();
    made->idle.newer = made->idle.older = &made->idle;
    pthread_mutex_init(&made->lock, NULL);
    lmngr_status status = configure(made, params);
    if (status == LMNGR_OK)
        status = attach(made);
    if (status != LMNGR_OK) {
        if (made->cache)
            lmngr_rcache_destroy(made->cache);
        detach(made);
        return status;
    }
    lmi_allocators_add(made);
    *allocator = made;
    return LMNGR_OK;
}

lmngr_rcache *lmngr_allocator_cache(lmngr_allocator *allocator)
{
    return allocator ? allocator->cache : NULL;
}

lmngr_status lmngr_allocator_trim(lmngr_allocator *allocator, size_t *bytes)
{
    if (!allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator is NULL");
    pthread_mutex_lock(&allocator->lock);
    size_t released = lmi_pieces_release(allocator, 0);
    lmi_arena_unmap_empty(&allocator->arena);
    pthread_mutex_unlock(&allocator->lock);
    if (bytes)
        *bytes = released;
    return LMNGR_OK;
}

lmngr_status lmngr_allocator_destroy(lmngr_allocator *allocator)
{
    if (!allocator)
        return LMI_FAIL(LMNGR_ERR_ARG, "the allocator is NULL");
    if (allocator->allocations)
        return LMI_FAIL(LMNGR_ERR_STATE, "%zu allocations are still in use; free them first", allocator->allocations);
    lmi_allocators_remove(allocator); /* first, so that no other thread is taking its idle pieces */
    lmngr_allocator_trim(allocator, NULL);
    lmngr_status status = lmngr_rcache_destroy(allocator->cache);
    if (status != LMNGR_OK) {
        lmi_allocators_add(allocator);
        return status;
    }
    lmi_space_clear(&allocator->runs, 0, UINTPTR_MAX);
    lmi_arena_unmap_all(&allocator->arena);
    detach(allocator);
    return LMNGR_OK;
}
