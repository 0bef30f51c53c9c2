/* Making and revoking the regions of this process. */
#include "lmngr/nc/nc.h"
#include "lmngr/pool/expose.h"
#include "lmngr/rcache/mappings.h"
#include "net/transfer/state.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A running peer leaves its gate within a slice's time. One that has keys and does not answer is disconnected. */
enum { NAP_US = 50, LONGEST_NAP_US = 5000, INSIST_AFTER_US = 1000, LONGEST_KEY_WAIT_MS = 10000 };

static lmngr_status check_arguments(const lmngr_agent *agent, unsigned flags, lmngr_local **local)
{
    if (!agent || !local)
        return LMI_FAIL(LMNGR_ERR_ARG, "the agent, or the place for the new region, is NULL");
    if (flags > LMNGR_CONSTANT)
        return LMI_FAIL(LMNGR_ERR_ARG, "a region's flags are %#x; give LMNGR_WRITABLE, LMNGR_CONSTANT or 0", flags);
    if (lmi_agent_is_inherited(agent))
        return LMI_FAIL(LMNGR_ERR_STATE, "a forked child cannot use its parent's agent; make one after the fork");
    return LMNGR_OK;
}

/* A peer that maps the file would otherwise get a signal. */
static lmngr_status check_file(const lmngr_region *memory, unsigned flags)
{
    struct stat file;
    if (fstat(memory->fd, &file) != 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "a region's descriptor, %d, is not open; give -1 if it has none", memory->fd);
    if (memory->offset > (size_t)file.st_size || memory->len > (size_t)file.st_size - memory->offset)
        return LMI_FAIL(LMNGR_ERR_ARG, "descriptor %d has %zu bytes, too few for a region of %zu at offset %zu",
                        memory->fd, (size_t)file.st_size, memory->len, memory->offset);
    if ((flags & LMNGR_WRITABLE) && (fcntl(memory->fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return LMI_FAIL(LMNGR_ERR_ARG, "descriptor %d is not open for writing, so its region cannot be writable",
                        memory->fd);
    return LMNGR_OK;
}

/* Has the kernel add 0 to a word, which it does atomically and refuses in read-only memory. */
static bool is_writable(uintptr_t address)
{
    uint32_t unused = 0;
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, lmi_align_down(address, sizeof unused),
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0 ||
           errno != EFAULT;
}

static lmngr_status check_memory(const lmngr_region *memory, unsigned flags)
{
    lmngr_status status = lmi_check_range(memory->addr, memory->len);
    if (status == LMNGR_OK)
        status = lmi_region_check_kind(memory);
    if (status != LMNGR_OK || memory->kind != LMNGR_MEMORY_HOST)
        return status;
    uintptr_t start = (uintptr_t)memory->addr, end = start + memory->len;
    status = lmi_check_mapped(start, end);
    if (status == LMNGR_OK && (flags & LMNGR_WRITABLE) && !(is_writable(start) && is_writable(end - 1)))
        return LMI_FAIL(LMNGR_ERR_ARG, "the memory at %p is mapped read-only, so its region cannot be writable",
                        memory->addr);
    return status == LMNGR_OK && memory->fd >= 0 ? check_file(memory, flags) : status;
}

/* Under the lock, which makes the region known. Host memory can do without a registration. */
static lmngr_status publish(lmngr_local *local, struct registration first, struct backing *allocated)
{
    lmngr_agent *agent = local->agent;
    struct descriptor *descriptor = &local->descriptor;
    if (first.reg)
        lmi_local_add_extent(local, first);
    if (local->memory.kind != LMNGR_MEMORY_HOST && local->extent_count == 0)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "device memory needs RDMA, and %s; stage it through host memory",
                        !agent->cache ? "the agent has no such rail"
                        : first.reg   ? "a rail cannot take it whole"
                                      : lmngr_last_error());
    lmngr_status status = net_random(&descriptor->name.secret, sizeof descriptor->name.secret);
    if (status != LMNGR_OK || (status = lmi_table_add(&agent->locals, local, &descriptor->name.id)) != LMNGR_OK)
        return status;
    descriptor->layout = NET_LAYOUT;
    descriptor->agent = agent->address.id;
    descriptor->checksum = descriptor_checksum(descriptor);
    lmi_backing_attach(local, allocated);
    agent->holds++;
    return LMNGR_OK;
}

static void deregister(lmngr_local *local)
{
    while (local->extent_count > 0)
        lmi_registration_end(&local->registrations[--local->extent_count]);
    free(local->extents);
    free(local->registrations);
    local->extents = NULL;
    local->registrations = NULL;
}

static lmngr_status make_region(const lmngr_local *shape, struct backing *allocated, lmngr_local **made)
{
    lmngr_agent *agent = shape->agent;
    lmngr_local *local = malloc(sizeof *local);
    if (!local)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a region");
    *local = *shape;
    struct registration first = {0};
    pthread_rwlock_rdlock(&agent->registering);
    if (agent->cache)
        (void)lmi_local_extend(local, &first);
    lmngr_status status = lmi_agent_enter(agent);
    if (status == LMNGR_OK) {
        status = publish(local, first, allocated);
        lmi_agent_unlock(agent);
    } else {
        lmi_registration_end(&first);
    }
    if (status == LMNGR_OK) {
        *made = local;
    } else {
        deregister(local);
        free(local);
    }
    pthread_rwlock_unlock(&agent->registering);
    return status;
}

static lmngr_region host_memory(void *addr, size_t len)
{
    return (lmngr_region){.struct_size = sizeof(lmngr_region), .addr = addr, .len = len, .fd = -1};
}

lmngr_status lmngr_agent_alloc(lmngr_agent *agent, size_t len, unsigned flags, lmngr_local **local)
{
    struct backing *backing;
    lmngr_status status = check_arguments(agent, flags, local);
    if (status == LMNGR_OK && len == 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "a region is empty; give at least one byte");
    if (status != LMNGR_OK || (status = lmi_backing_alloc(len, &backing)) != LMNGR_OK)
        return status;
    const lmngr_local shape = {
        .agent = agent, .memory = host_memory(lmngr_block_addr(backing->block), len), .flags = flags, .len = len};
    if ((status = make_region(&shape, backing, local)) != LMNGR_OK)
        lmi_backing_release(agent, backing);
    return status;
}

lmngr_status lmngr_agent_register_region(lmngr_agent *agent, const lmngr_region *memory, unsigned flags,
                                         lmngr_local **local)
{
    lmngr_local shape = {.agent = agent, .flags = flags};
    lmngr_status status = check_arguments(agent, flags, local);
    if (status == LMNGR_OK)
        status = lmi_read_struct(&shape.memory, sizeof shape.memory, memory, "lmngr_region");
    if (status == LMNGR_OK)
        status = check_memory(&shape.memory, flags);
    shape.memory.struct_size = sizeof shape.memory;
    shape.len = shape.memory.len;
    return status == LMNGR_OK ? make_region(&shape, NULL, local) : status;
}

lmngr_status lmngr_agent_register(lmngr_agent *agent, void *addr, size_t len, unsigned flags, lmngr_local **local)
{
    const lmngr_region memory = host_memory(addr, len);
    return lmngr_agent_register_region(agent, &memory, flags, local);
}

lmngr_status lmngr_agent_register_pool(lmngr_agent *agent, lmngr_pool *pool, unsigned flags, lmngr_local **local)
{
    lmngr_local shape = {.agent = agent, .flags = flags, .pool = pool};
    lmngr_status status = check_arguments(agent, flags, local);
    if (status != LMNGR_OK || (status = lmi_pool_expose(pool, &shape.memory)) != LMNGR_OK)
        return status;
    shape.len = lmi_pool_exposed_len(pool);
    if (shape.memory.kind == LMNGR_MEMORY_HOST && shape.memory.fd >= 0)
        status = check_file(&shape.memory, flags);
    if (status != LMNGR_OK || (status = make_region(&shape, NULL, local)) != LMNGR_OK)
        lmi_pool_conceal(pool);
    return status;
}

void *lmngr_local_addr(const lmngr_local *local)
{
    return local ? local->memory.addr : NULL;
}

size_t lmngr_local_len(lmngr_local *local)
{
    if (!local || lmi_agent_is_inherited(local->agent))
        return local ? local->len : 0;
    lmi_agent_lock(local->agent);
    lmi_local_refresh(local);
    size_t len = local->len;
    lmi_agent_unlock(local->agent);
    return len;
}

const void *lmngr_local_descriptor(const lmngr_local *local, size_t *len)
{
    if (len)
        *len = local ? sizeof local->descriptor : 0;
    return local ? &local->descriptor : NULL;
}

/* ---- Revoking ---- */

/* Frames stop touching the region at once. Its grants, and threads that are copying, take a moment. */
static void begin_revoking(lmngr_local *local)
{
    if (local->stage != REGION_OPEN)
        return;
    local->stage = REGION_REVOKING;
    for (lmngr_transfer *transfer = LIST_FIRST(&local->transfers), *next; transfer; transfer = next) {
        next = LIST_NEXT(transfer, of_local);
        lmi_transfer_abandon(transfer,
                             LMI_FAIL(LMNGR_ERR_ABORTED, "the transfer was cancelled: its local region was closed"));
    }
    for (lmngr_peer *peer = LIST_FIRST(&local->agent->peers); peer; peer = LIST_NEXT(peer, link)) {
        net_discard(peer->net, local);
        net_recall(peer->net, local);
    }
    for (struct grant *grant = LIST_FIRST(&local->grants); grant; grant = LIST_NEXT(grant, of_local))
        lmi_grant_revoke(grant);
}

static void settle_grants(lmngr_local *local, uint64_t waited_us)
{
    bool is_late = waited_us / 1000 >= lmi_min(local->agent->timeout_ms, LONGEST_KEY_WAIT_MS);
    for (struct grant *grant = LIST_FIRST(&local->grants), *next; grant; grant = next) {
        next = LIST_NEXT(grant, of_local);
        if (grant->has_keys && is_late)
            net_fail(grant->peer->net, LMI_FAIL(LMNGR_ERR_TIMEOUT, "it did not give up a region that was closed"));
        else if (grant->has_keys)
            net_watch(grant->peer->net);
        lmi_grant_settle(grant, waited_us >= INSIST_AFTER_US);
    }
}

static const struct grant *stuck_grant(const lmngr_local *local)
{
    const struct grant *grant = LIST_FIRST(&local->grants);
    while (grant && grant->has_keys)
        grant = LIST_NEXT(grant, of_local);
    return grant;
}

static lmngr_status finish_revoking(lmngr_local *local, uint64_t start_ns)
{
    lmngr_agent *agent = local->agent;
    for (uint64_t waited_us = 0;; waited_us = (lmi_now_ns() - start_ns) / 1000) {
        settle_grants(local, waited_us);
        const struct grant *stuck = stuck_grant(local);
        if (stuck && waited_us / 1000 >= agent->timeout_ms)
            return LMI_FAIL(LMNGR_ERR_TIMEOUT,
                            "%s is frozen in the middle of a copy to or from the region; keep the memory, resume or "
                            "end that process, and close the region again",
                            stuck->peer->address.name);
        if (LIST_EMPTY(&local->grants) && LIST_EMPTY(&local->transfers))
            break;
        lmi_agent_unlock(agent);
        usleep((useconds_t)lmi_min(NAP_US + waited_us / 4, LONGEST_NAP_US));
        lmi_agent_lock(agent);
    }
    deregister(local);
    if (local->stage != REGION_REVOKED && local->pool)
        lmi_pool_conceal(local->pool);
    local->stage = REGION_REVOKED;
    return LMNGR_OK;
}

/* Memory that is not the agent's may go now, so its backing must. Entered and left with the lock. */
static lmngr_status revoke_region(lmngr_local *local, uint64_t start_ns)
{
    begin_revoking(local);
    lmngr_status status = finish_revoking(local, start_ns);
    struct backing *backing = local->backing;
    if (status == LMNGR_OK && backing && !backing->pool) {
        local->backing = NULL;
        lmi_agent_unlock(local->agent);
        lmi_backing_release(local->agent, backing);
        lmi_agent_lock(local->agent);
    }
    return status;
}

lmngr_status lmi_agent_revoke_all(lmngr_agent *agent)
{
    lmngr_status status = LMNGR_OK;
    uint64_t start_ns = lmi_now_ns();
    pthread_rwlock_wrlock(&agent->registering);
    lmi_agent_lock(agent);
    for (uint32_t i = 0; i < agent->locals.count; i++)
        if (agent->locals.slots[i].object)
            begin_revoking(agent->locals.slots[i].object);
    for (uint32_t i = 0; i < agent->locals.count; i++) {
        lmngr_local *local = agent->locals.slots[i].object;
        if (local && revoke_region(local, start_ns) != LMNGR_OK) {
            status = LMNGR_ERR_TIMEOUT;
            deregister(local);
        }
    }
    lmi_agent_unlock(agent);
    pthread_rwlock_unlock(&agent->registering);
    return status;
}

lmngr_status lmngr_local_revoke(lmngr_local *local)
{
    if (!local || lmi_agent_is_inherited(local->agent))
        return LMNGR_OK;
    lmi_agent_lock(local->agent);
    lmngr_status status = revoke_region(local, lmi_now_ns());
    lmi_agent_unlock(local->agent);
    return status;
}

lmngr_status lmngr_local_close(lmngr_local *local)
{
    if (!local || lmi_agent_is_inherited(local->agent))
        return LMNGR_OK;
    lmngr_agent *agent = local->agent;
    pthread_rwlock_rdlock(&agent->registering);
    lmi_agent_lock(agent);
    lmngr_status status = revoke_region(local, lmi_now_ns());
    if (status == LMNGR_OK)
        lmi_table_remove(&agent->locals, local->descriptor.name.id);
    lmi_agent_unlock(agent);
    pthread_rwlock_unlock(&agent->registering);
    if (status != LMNGR_OK)
        return status;
    lmi_backing_release(agent, local->backing);
    free(local);
    lmi_agent_release(agent);
    return LMNGR_OK;
}
