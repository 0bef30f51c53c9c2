/* Components and modules, by name. */
#include "lmngr/core/fork.h"
#include "lmngr/mpool/mpool.h"
#include "lmngr/nc/nc.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct listing {
    const lmngr_mpool_component *component;
    struct listing *next;
};

struct added {
    struct listing listing;
    lmngr_mpool_component component;
    char name[];
};

struct lmngr_mpool {
    const lmngr_mpool_component *component;
    lmngr_nc *nc; /* held, or NULL */
    size_t allocators;
    lmngr_mpool *next;
    char name[]; /* empty if it has none */
};

static struct listing built_in[] = {
    {&lmi_heap_component, &built_in[1]}, {&lmi_huge_component, &built_in[2]}, {&lmi_shared_component, NULL}};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* no other lock of ours is taken under it */
static size_t opens;
static struct listing *components = built_in; /* those added come first */
static lmngr_mpool *modules;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

LMI_ON_FORK(LMI_FORK_LEAVES, lock, unlock, unlock)

static lmngr_status check_open(void)
{
    return opens ? LMNGR_OK
                 : LMI_FAIL(LMNGR_ERR_STATE, "the registry of memory pools is closed; call lmngr_mpool_open");
}

lmngr_status lmngr_mpool_open(void)
{
    lock();
    opens++;
    unlock();
    return LMNGR_OK;
}

lmngr_status lmngr_mpool_close(void)
{
    lock();
    lmngr_status status = check_open();
    if (opens == 1 && modules)
        status = LMI_FAIL(LMNGR_ERR_STATE, "a module of \"%s\" remains; destroy every module before the last close",
                          modules->component->name);
    if (status == LMNGR_OK && --opens == 0)
        for (struct listing *next; components != built_in; components = next) {
            next = components->next;
            free(components);
        }
    unlock();
    return status;
}

static const lmngr_mpool_component *component_named(const char *name)
{
    for (const struct listing *listing = components; listing; listing = listing->next)
        if (strcmp(listing->component->name, name) == 0)
            return listing->component;
    return NULL;
}

static lmngr_mpool *module_named(const char *name)
{
    lmngr_mpool *mpool = name[0] ? modules : NULL;
    while (mpool && strcmp(mpool->name, name) != 0)
        mpool = mpool->next;
    return mpool;
}

static lmngr_status find_component(const char *name, const lmngr_mpool_component **component)
{
    lmngr_status status = check_open();
    const lmngr_mpool_component *found = component_named(name);
    if (status == LMNGR_OK && found)
        *component = found;
    if (status != LMNGR_OK || found)
        return status;
    char names[LMI_ERROR_BYTES / 2] = "";
    for (const struct listing *listing = components; listing; listing = listing->next)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", names[0] ? ", " : "",
                 listing->component->name);
    return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "no component is named \"%s\"; there are %s", name, names);
}

lmngr_status lmngr_mpool_add_component(const lmngr_mpool_component *component)
{
    lmngr_mpool_component ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, component, "lmngr_mpool_component");
    if (status != LMNGR_OK)
        return status;
    if (!ours.name || !ours.name[0] || !ours.map || !ours.unmap)
        return LMI_FAIL(LMNGR_ERR_ARG, "a component needs a name, map and unmap");
    struct added *added = malloc(sizeof *added + strlen(ours.name) + 1);
    if (!added)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for component \"%s\"", ours.name);
    added->component = ours;
    added->component.struct_size = sizeof ours;
    added->component.name = memcpy(added->name, ours.name, strlen(ours.name) + 1);
    lock();
    status = check_open();
    if (status == LMNGR_OK && component_named(ours.name))
        status = LMI_FAIL(LMNGR_ERR_ARG, "there is a component named \"%s\" already; pick another name", ours.name);
    added->listing = (struct listing){&added->component, components};
    if (status == LMNGR_OK)
        components = &added->listing;
    else
        free(added);
    unlock();
    return status;
}

lmngr_status lmngr_mpool_find_component(const char *name, const lmngr_mpool_component **component)
{
    if (!name || !component)
        return LMI_FAIL(LMNGR_ERR_ARG, "the component's name, or the place for it, is NULL");
    lock();
    lmngr_status status = find_component(name, component);
    unlock();
    return status;
}

lmngr_status lmngr_mpool_create(const char *component, const lmngr_mpool_params *params, lmngr_mpool **mpool)
{
    if (!component || !mpool)
        return LMI_FAIL(LMNGR_ERR_ARG, "the component's name, or the place for the new module, is NULL");
    lmngr_mpool_params ours;
    lmngr_status status = lmi_read_struct(&ours, sizeof ours, params, "lmngr_mpool_params");
    if (status != LMNGR_OK)
        return status;
    const char *name = ours.name ? ours.name : "";
    lmngr_mpool *made = calloc(1, sizeof *made + strlen(name) + 1);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a module");
    memcpy(made->name, name, strlen(name) + 1);
    lock();
    status = find_component(component, &made->component);
    if (status == LMNGR_OK && module_named(name))
        status = LMI_FAIL(LMNGR_ERR_ARG, "there is a module named \"%s\" already; pick another name", name);
    if (status == LMNGR_OK) {
        made->nc = ours.nc;
        if (made->nc)
            lmi_nc_hold(made->nc);
        made->next = modules;
        *mpool = modules = made;
    } else {
        free(made);
    }
    unlock();
    return status;
}

lmngr_status lmngr_mpool_find(const char *name, lmngr_mpool **mpool)
{
    if (!name || !mpool)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module's name, or the place for it, is NULL");
    lock();
    lmngr_status status = check_open();
    lmngr_mpool *found = module_named(name);
    unlock();
    if (status == LMNGR_OK && !found)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "no module is named \"%s\"; create it first", name);
    if (status == LMNGR_OK)
        *mpool = found;
    return status;
}

static lmngr_status unlist(lmngr_mpool *mpool)
{
    lmngr_mpool **link = &modules;
    while (*link && *link != mpool)
        link = &(*link)->next;
    if (!*link)
        return LMI_FAIL(LMNGR_ERR_ARG, "%p is not a module, or is already destroyed", (void *)mpool);
    if (mpool->allocators)
        return LMI_FAIL(LMNGR_ERR_STATE, "%zu allocators take memory from the module; destroy them first",
                        mpool->allocators);
    *link = mpool->next;
    return LMNGR_OK;
}

lmngr_status lmngr_mpool_destroy(lmngr_mpool *mpool)
{
    lock();
    lmngr_status status = unlist(mpool);
    unlock();
    if (status != LMNGR_OK)
        return status;
    if (mpool->nc)
        lmi_nc_drop(mpool->nc);
    free(mpool);
    return LMNGR_OK;
}

/* Holds each distinct context, up to one more than a cache takes, so that the cache is the one to object. */
static size_t hold_contexts(lmngr_nc *ncs[LMNGR_MAX_CONTEXTS + 1])
{
    size_t count = 0;
    for (const lmngr_mpool *mpool = modules; mpool && count <= LMNGR_MAX_CONTEXTS; mpool = mpool->next) {
        size_t same = 0;
        while (same < count && ncs[same] != mpool->nc)
            same++;
        if (mpool->nc && same == count)
            lmi_nc_hold(ncs[count++] = mpool->nc);
    }
    return count;
}

lmngr_status lmi_mpool_use(lmngr_mpool *mpool, lmngr_rcache *cache, const lmngr_mpool_component **component,
                           struct lmi_mpool_contexts *contexts)
{
    lmngr_nc *ncs[LMNGR_MAX_CONTEXTS + 1];
    lock();
    size_t count = hold_contexts(ncs);
    mpool->allocators++;
    unlock();
    lmngr_status status = LMNGR_OK;
    *contexts = (struct lmi_mpool_contexts){.count = count, .max_reg_bytes = SIZE_MAX};
    for (size_t i = 0; i < count; i++) {
        contexts->pinning += lmi_nc_pinned_cost(ncs[i], 1) > 0;
        contexts->max_reg_bytes = lmi_min(contexts->max_reg_bytes, ncs[i]->ops.max_reg_bytes);
        if (status == LMNGR_OK)
            status = lmngr_rcache_append_nc(cache, ncs[i]);
        lmi_nc_drop(ncs[i]);
    }
    if (status == LMNGR_OK)
        *component = mpool->component;
    else
        lmi_mpool_unuse(mpool);
    return status;
}

void lmi_mpool_unuse(lmngr_mpool *mpool)
{
    lock();
    mpool->allocators--;
    unlock();
}
