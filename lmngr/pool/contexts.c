/* Adding and removing a pool's contexts while other threads use its blocks. */
#include "lmngr/pool/tcache.h"
#include <stdlib.h>

size_t lmi_pool_bindings(const lmngr_pool *pool, struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS])
{
    size_t count = 0;
    for (size_t slot = 0; slot < LMNGR_MAX_CONTEXTS; slot++) {
        struct lmi_binding *binding = pool->bindings[slot];
        if (binding)
            bindings[count++] = binding;
    }
    return count;
}

lmngr_status lmi_binding_end(lmngr_pool *pool, struct lmi_binding *binding)
{
    lmngr_status status = LMNGR_OK;
    if (pool->ready && binding->regions)
        status = lmi_regions_deregister(pool, binding, 0, lmi_chunk_count(&pool->shape));
    lmi_nc_drop(binding->nc);
    free(binding->regions);
    free(binding);
    return status;
}

static lmngr_status check_arguments(const lmngr_pool *pool, const lmngr_nc *nc, const char *call)
{
    return nc ? lmi_pool_check(pool, call) : LMI_FAIL(LMNGR_ERR_ARG, "%s: the context is NULL", call);
}

/* ---- Appending ---- */

static lmngr_status add_binding(lmngr_pool *pool, lmngr_nc *nc)
{
    size_t probe = 0;
    while (probe < LMNGR_MAX_CONTEXTS && pool->bindings[lmi_nth_slot(nc, probe)])
        probe++;
    if (probe == LMNGR_MAX_CONTEXTS)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "cannot append \"%s\": a pool has at most %d contexts; remove one first",
                        nc->name, LMNGR_MAX_CONTEXTS);
    struct lmi_binding *binding = calloc(1, sizeof *binding);
    if (!binding)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to append context \"%s\"", nc->name);
    binding->nc = nc;
    lmi_nc_hold(nc);
    lmngr_status status = LMNGR_OK;
    if (pool->ready && (status = lmi_binding_lay_out(pool, binding)) == LMNGR_OK)
        status = lmi_regions_register(pool, &binding, 1, 0, lmi_chunk_count(&pool->shape));
    if (status == LMNGR_OK)
        pool->bindings[lmi_nth_slot(nc, probe)] = binding;
    else
        (void)lmi_binding_end(pool, binding);
    return status;
}

lmngr_status lmngr_append_nc(lmngr_pool *pool, lmngr_nc *nc)
{
    lmngr_status status = check_arguments(pool, nc, "lmngr_append_nc");
    if (status != LMNGR_OK)
        return status;
    size_t slot;
    pthread_mutex_lock(&pool->admin);
    if (!lmi_find_binding(pool, nc, &slot))
        status = add_binding(pool, nc);
    pthread_mutex_unlock(&pool->admin);
    return status;
}

/* ---- Removing ---- */

/* A block that the cursor has passed can be lent again only to a thread that cannot see the binding. */
static bool is_due(const lmngr_pool *pool, struct lmi_binding *binding)
{
    for (; binding->cursor < binding->end; binding->cursor++) {
        uint64_t state = lmi_descriptor(pool, binding->cursor)->state;
        if (state >= LMI_FIRST_EPOCH && state % LMI_OWNER < binding->epoch)
            return false;
    }
    return true;
}

struct lmi_binding **lmi_pool_find_due(lmngr_pool *pool)
{
    for (struct lmi_binding **link = &pool->removed; *link; link = &(*link)->next)
        if (is_due(pool, *link))
            return link;
    return NULL;
}

static struct lmi_binding *take_due(lmngr_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct lmi_binding **link = lmi_pool_find_due(pool), *binding = link ? *link : NULL;
    if (binding)
        *link = binding->next;
    pthread_mutex_unlock(&pool->lock);
    return binding;
}

void lmi_pool_settle(lmngr_pool *pool)
{
    pthread_mutex_lock(&pool->admin);
    for (struct lmi_binding *binding; (binding = take_due(pool));)
        if (lmi_binding_end(pool, binding) != LMNGR_OK)
            lmi_warn("%s", lmngr_last_error());
    pthread_mutex_unlock(&pool->admin);
}

static lmngr_status remove_binding(lmngr_pool *pool, size_t slot)
{
    struct lmi_binding *binding = pool->bindings[slot];
    pool->bindings[slot] = NULL;
    pool->generation++;
    if (pool->ready)
        lmi_regions_withdraw(pool, binding, 0, lmi_chunk_count(&pool->shape));
    pthread_mutex_lock(&pool->lock);
    binding->epoch = ++pool->epoch;
    binding->end = pool->reach;
    lmi_list_update_quick_epoch(pool);
    lmi_tcaches_fence(pool);
    bool due = is_due(pool, binding);
    if (!due) {
        binding->next = pool->removed;
        pool->removed = binding;
        /* The last free deregisters, unless it was already on its short path. */
        binding->nc->settle = lmi_registry_settle;
    }
    pthread_mutex_unlock(&pool->lock);
    return due ? lmi_binding_end(pool, binding) : LMNGR_OK;
}

lmngr_status lmngr_remove_nc(lmngr_pool *pool, lmngr_nc *nc)
{
    lmngr_status status = check_arguments(pool, nc, "lmngr_remove_nc");
    if (status != LMNGR_OK)
        return status;
    size_t slot;
    pthread_mutex_lock(&pool->admin);
    if (lmi_find_binding(pool, nc, &slot))
        status = remove_binding(pool, slot);
    else
        status = LMI_FAIL(LMNGR_ERR_NOT_FOUND, "context \"%s\" is not in the pool", nc->name);
    pthread_mutex_unlock(&pool->admin);
    return status;
}
