/* What makes a region reachable with no frame: shared memory for peers on this host, and registrations for RDMA. */
#include "lmngr/core/collapse.h"
#include "lmngr/core/process.h"
#include "lmngr/nc/nc.h"
#include "lmngr/nc/shm_link.h"
#include "lmngr/pool/expose.h"
#include "lmngr/rcache/owned.h"
#include "net/transfer/state.h"
#include <stdlib.h>
#include <sys/sysinfo.h>

/* ---- Shared memory ---- */

lmngr_status lmi_backing_alloc(size_t len, struct backing **backing)
{
    struct sysinfo machine;
    if (sysinfo(&machine) == 0 && len / machine.mem_unit > machine.totalram + machine.totalswap)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "a region of %zu bytes is larger than the machine's memory and swap", len);
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = len,
                                 .list_size = 1,
                                 .alignment = lmi_page_size(),
                                 .huge_pages = len >= LMI_HUGE_PAGE ? LMNGR_HUGE_PREFER : LMNGR_HUGE_OFF};
    struct backing *made = calloc(1, sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a region");
    lmngr_status status = lmngr_create(&params, &made->pool);
    if (status == LMNGR_OK && (status = lmngr_alloc(made->pool, &made->block)) != LMNGR_OK)
        lmngr_destroy(made->pool);
    if (status != LMNGR_OK) {
        free(made);
        return status;
    }
    *backing = made;
    return LMNGR_OK;
}

/* A backing that cannot be shared only leaves its regions to the next way. */
static void share(lmngr_agent *agent, struct backing *backing, const lmngr_region *memory)
{
    backing->range = (struct lmi_range){.start = (uintptr_t)memory->addr, .end = (uintptr_t)memory->addr + memory->len};
    lmi_ranges_insert(&agent->backings, &backing->range);
    if (agent->gates.table && lmi_nc_register(agent->gates.shm, memory, &backing->shm_handle) == LMNGR_OK) {
        backing->shm = agent->gates.shm;
        backing->key = lmi_shm_key_of(backing->shm_handle, memory->len);
    }
}

void lmi_backing_attach(lmngr_local *local, struct backing *allocated)
{
    lmngr_agent *agent = local->agent;
    lmngr_region memory = local->memory;
    uintptr_t start = (uintptr_t)memory.addr, end = start + memory.len;
    struct lmi_owned owned;
    if (memory.kind != LMNGR_MEMORY_HOST)
        return;
    bool is_owned = lmi_owned_find(start, end, &owned) && owned.fd >= 0;
    if (is_owned) {
        memory.addr = (void *)owned.range.start;
        memory.len = owned.range.end - owned.range.start;
        memory.fd = owned.fd;
        memory.offset = owned.offset;
    }
    /* The caller's own descriptor need last only as long as its region, so no other region may rely on it. */
    struct lmi_range *found =
        is_owned && !allocated ? lmi_ranges_next_containing(&agent->backings, start, end, NULL) : NULL;
    struct backing *backing = found ? LMI_CONTAINER(found, struct backing, range) : allocated;
    if (!backing && memory.fd >= 0)
        backing = calloc(1, sizeof *backing);
    if (backing && backing->holds++ == 0)
        share(agent, backing, &memory);
    local->backing = backing;
}

void lmi_backing_release(lmngr_agent *agent, struct backing *backing)
{
    if (!backing)
        return;
    lmi_agent_lock(agent);
    bool is_last = backing->holds <= 1;
    if (backing->holds > 0 && --backing->holds == 0)
        lmi_ranges_remove(&agent->backings, &backing->range);
    lmi_agent_unlock(agent);
    if (!is_last)
        return;
    if (backing->shm_handle)
        lmi_nc_deregister(backing->shm, backing->shm_handle, backing->key.len);
    if (backing->pool) {
        lmngr_free(backing->block);
        lmngr_destroy(backing->pool);
    }
    free(backing);
}

/* ---- RDMA ---- */

static size_t registered_len(const lmngr_local *local)
{
    return local->extent_count ? local->extents[local->extent_count - 1].end : 0;
}

static unsigned access_of(const lmngr_local *local)
{
    return LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ | (local->flags & LMNGR_CONSTANT ? 0 : LMNGR_ACCESS_WRITE) |
           (local->flags & LMNGR_WRITABLE ? LMNGR_ACCESS_REMOTE_WRITE : 0);
}

/* A view shares the registration around it, unless that would let peers write to it. Any other region's key opens just
 * its own bytes. */
lmngr_status lmi_local_extend(lmngr_local *local, struct registration *made)
{
    lmngr_rcache *cache = local->agent->cache;
    size_t start = registered_len(local);
    lmngr_region part = local->memory;
    part.addr = (char *)part.addr + start;
    part.offset += start;
    part.len = local->len - start;
    part.access = access_of(local);
    part.fd = part.kind == LMNGR_MEMORY_HOST ? -1 : part.fd;
    lmngr_get_params params = {.struct_size = sizeof params, .flags = LMNGR_GET_FIND};
    *made = (struct registration){0};
    if (lmngr_rcache_get_region(cache, &part, &params, &made->reg) == LMNGR_OK &&
        lmngr_reg_access(made->reg) == part.access)
        return LMNGR_OK;
    lmngr_rcache_put(made->reg);
    *made = (struct registration){.is_own = true};
    params.flags = LMNGR_GET_EXACT;
    return lmngr_rcache_get_region(cache, &part, &params, &made->reg);
}

/* The cache must not keep a key that peers were given. */
void lmi_registration_end(struct registration *registration)
{
    if (registration->is_own)
        lmngr_rcache_delete(registration->reg);
    lmngr_rcache_put(registration->reg);
}

void lmi_local_add_extent(lmngr_local *local, struct registration made)
{
    size_t start = registered_len(local), last = local->extent_count, len = local->len - start;
    const char *addr = (char *)local->memory.addr + start;
    struct extent *extents = realloc(local->extents, (last + 1) * sizeof *extents);
    local->extents = extents ? extents : local->extents;
    struct registration *registrations = realloc(local->registrations, (last + 1) * sizeof *registrations);
    local->registrations = registrations ? registrations : local->registrations;
    if (extents && registrations && net_key_of(local->agent->net, made.reg, addr, len, false, &made.local_key) &&
        net_key_of(local->agent->net, made.reg, addr, len, true, &extents[last].key)) {
        extents[last].end = local->len;
        registrations[local->extent_count++] = made;
    } else {
        lmi_registration_end(&made);
    }
}

/* What cannot be registered, as under a low lock limit, moves in frames. */
void lmi_local_refresh(lmngr_local *local)
{
    size_t len = local->pool && local->stage == REGION_OPEN ? lmi_pool_exposed_len(local->pool) : 0;
    if (len <= local->len)
        return;
    local->len = len;
    struct registration made;
    if (local->agent->cache && local->extent_count < MOST_EXTENTS && lmi_local_extend(local, &made) == LMNGR_OK)
        lmi_local_add_extent(local, made);
}
