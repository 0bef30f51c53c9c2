/* Opening peers' regions, and choosing the way to each. */
#include "lmngr/nc/shm_link.h"
#include "net/transfer/state.h"
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* RDMA connects a moment after the first frame. Unless it is the only way, frames carry the blocks until then. */
enum { RDMA_PATIENCE_MS = 1000, NAP_US = 500 };

lmngr_status lmi_remote_closed(const lmngr_remote *remote)
{
    return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "%s has closed the region; ask it for a new descriptor",
                    remote->peer->address.name);
}

static bool allows(const lmngr_remote *remote, lmngr_way way)
{
    return remote->wanted == LMNGR_WAY_AUTO || remote->wanted == way;
}

lmngr_way lmi_remote_way(const lmngr_remote *remote)
{
    if (remote->wanted != LMNGR_WAY_AUTO)
        return remote->wanted;
    if (remote->memory)
        return LMNGR_WAY_MAPPING;
    if (remote->pid)
        return LMNGR_WAY_SINGLE_COPY;
    return remote->extent_count > 0 && remote->peer->net && net_has_rma(remote->peer->net) ? LMNGR_WAY_RDMA
                                                                                           : LMNGR_WAY_MESSAGES;
}

/* ---- Mappings ---- */

static struct mapping *hold_mapping(lmngr_peer *peer, const lmngr_shm_key *key)
{
    LMI_EACH_OVERLAP(range, &peer->mappings, key->id / 2, key->id / 2 + 1)
    {
        struct mapping *mapping = LMI_CONTAINER(range, struct mapping, id);
        if (memcmp(&mapping->key, key, sizeof *key) == 0) {
            mapping->holds++;
            return mapping;
        }
    }
    return NULL;
}

/* NULL if it cannot be mapped. It drops the lock to ask the owner. */
static struct mapping *map(lmngr_peer *peer, const lmngr_shm_key key, uint64_t deadline_ns)
{
    struct mapping *mapping = hold_mapping(peer, &key);
    if (mapping || key.len == 0 || !(mapping = malloc(sizeof *mapping)))
        return mapping;
    *mapping = (struct mapping){.key = key, .holds = 1};
    uint64_t now = lmi_now_ns(), limit_ms = deadline_ns > now ? (deadline_ns - now) / 1000000 + 1 : 1;
    lmi_agent_unlock(peer->agent);
    lmngr_status status = lmi_shm_attach_within(&key, (unsigned)lmi_min(limit_ms, UINT_MAX), (void **)&mapping->addr);
    lmi_agent_lock(peer->agent);
    if (status != LMNGR_OK) {
        free(mapping);
        return NULL;
    }
    lmi_ranges_insert_key(&peer->mappings, &mapping->id, key.id / 2);
    return mapping;
}

static void unmap(lmngr_peer *peer, struct mapping **held)
{
    struct mapping *mapping = *held;
    *held = NULL;
    if (!mapping || --mapping->holds > 0)
        return;
    lmi_ranges_remove(&peer->mappings, &mapping->id);
    lmngr_shm_detach(&mapping->key, mapping->addr);
    free(mapping);
}

/* Each step that fails leaves the region to the next way. */
static void reach_within_host(lmngr_remote *remote, uint64_t deadline_ns)
{
    lmngr_peer *peer = remote->peer;
    const struct opened_frame *facts = &remote->facts;
    if (facts->gates.len < sizeof(struct gate_table) || facts->gate >= MOST_GATES ||
        !(remote->gates = map(peer, facts->gates, deadline_ns)))
        return;
    if (allows(remote, LMNGR_WAY_MAPPING) && facts->memory_offset <= facts->memory.len &&
        facts->capacity <= facts->memory.len - facts->memory_offset)
        remote->memory = map(peer, facts->memory, deadline_ns);
    if (remote->memory || !allows(remote, LMNGR_WAY_SINGLE_COPY) || !peer->agent->uses_single_copy)
        return;
    if (!peer->pid)
        peer->pid = lmi_shm_owner_pid(&facts->gates);
    /* Leave to trace is asked for before any address is looked at, so this learns of that and reads nothing. */
    struct iovec byte = {&(char){0}, 1}, nowhere = {NULL, 1};
    if (peer->pid && (process_vm_readv(peer->pid, &byte, 1, &nowhere, 1, 0) >= 0 || errno == EFAULT))
        remote->pid = peer->pid;
}

/* ---- Opening ---- */

void lmi_remote_learn(lmngr_remote *remote, const struct net_arrival *arrival)
{
    const struct opened_frame *facts = arrival->header;
    bool is_first = remote->facts.capacity == 0;
    if (arrival->header_len < sizeof *facts || facts->len > (is_first ? facts->capacity : remote->facts.capacity)) {
        lmi_peer_reject(remote->peer, "a region's description that is damaged");
        return;
    }
    if (is_first)
        remote->facts = *facts;
    remote->facts.len = facts->len;
    size_t count = (arrival->header_len - sizeof *facts) / sizeof(struct extent);
    struct extent *extents = count > remote->extent_count ? realloc(remote->extents, count * sizeof *extents) : NULL;
    if (extents) {
        remote->extents = memcpy(extents, facts + 1, count * sizeof *extents);
        remote->extent_count = count;
    }
}

static void await_rdma(lmngr_remote *remote, uint64_t deadline_ns)
{
    lmngr_peer *peer = remote->peer;
    if (remote->wanted == LMNGR_WAY_AUTO && !remote->facts.is_device)
        deadline_ns = lmi_min(deadline_ns, peer->has_awaited_rdma ? 0 : deadline_after(RDMA_PATIENCE_MS));
    peer->has_awaited_rdma = true;
    while (peer->net && !net_has_rma(peer->net) && net_reach(peer->net, NET_VERBS) == LMNGR_PENDING &&
           lmi_now_ns() < deadline_ns) {
        lmi_agent_unlock(peer->agent);
        usleep(NAP_US);
        lmi_agent_lock(peer->agent);
    }
}

static lmngr_status check_way(const lmngr_remote *remote)
{
    const char *name = remote->peer->address.name;
    lmngr_status status = lmi_peer_check(remote->peer);
    if (status != LMNGR_OK || remote->is_revoked)
        return status != LMNGR_OK ? status : lmi_remote_closed(remote);
    lmngr_way way = lmi_remote_way(remote);
    if (way == LMNGR_WAY_MAPPING && !remote->memory)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "cannot map the region of %s; it must be shared memory, on this host, "
                        "of the same user and network namespace, with shm in LMNGR_TRANSPORTS",
                        name);
    if (way == LMNGR_WAY_SINGLE_COPY && !remote->pid)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "single copy does not reach %s; it must be on this host and allow "
                        "tracing (see LMNGR_ALLOW_PTRACE), with shm in LMNGR_TRANSPORTS",
                        name);
    if ((way == LMNGR_WAY_RDMA && (remote->extent_count == 0 || !net_has_rma(remote->peer->net))) ||
        (way != LMNGR_WAY_RDMA && remote->facts.is_device))
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "RDMA does not reach the region of %s; both sides need a verbs rail, "
                        "and a lock limit (`ulimit -l`) that fits the region",
                        name);
    return LMNGR_OK;
}

static lmngr_status open_remote(lmngr_remote *remote, uint64_t timeout_ms)
{
    lmngr_peer *peer = remote->peer;
    uint64_t deadline_ns = deadline_after(timeout_ms == LMNGR_WAIT_FOREVER ? peer->agent->timeout_ms : timeout_ms);
    remote->users++;
    lmngr_status status = lmi_transfer_ask(peer, remote, timeout_ms);
    if (status == LMNGR_OK && remote->wanted <= LMNGR_WAY_SINGLE_COPY)
        reach_within_host(remote, deadline_ns);
    if (status == LMNGR_OK && !remote->memory && !remote->pid && allows(remote, LMNGR_WAY_RDMA) &&
        remote->extent_count > 0 && peer->agent->cache)
        await_rdma(remote, deadline_ns);
    remote->users--;
    return status == LMNGR_OK ? check_way(remote) : status;
}

static lmngr_status read_descriptor(const lmngr_peer *peer, const void *bytes, size_t len,
                                    struct descriptor *descriptor)
{
    *descriptor = (struct descriptor){0};
    memcpy(descriptor, bytes, lmi_min(len, sizeof *descriptor));
    if (len != sizeof *descriptor || descriptor->checksum != descriptor_checksum(descriptor))
        return LMI_FAIL(LMNGR_ERR_ARG, "the %zu bytes are not a whole descriptor; send all %zu, unchanged", len,
                        sizeof *descriptor);
    if (descriptor->layout != NET_LAYOUT)
        return LMI_FAIL(LMNGR_ERR_MISMATCH,
                        "the descriptor is of another release of lmngr; run the same on both sides");
    if (descriptor->agent != peer->address.id)
        return LMI_FAIL(LMNGR_ERR_ARG, "the descriptor is not of %s but of another agent; connect to that one",
                        peer->address.name);
    return LMNGR_OK;
}

lmngr_status lmngr_peer_open(lmngr_peer *peer, const void *descriptor, size_t len, lmngr_way way, uint64_t timeout_ms,
                             lmngr_remote **remote)
{
    if (!peer || !descriptor || !remote)
        return LMI_FAIL(LMNGR_ERR_ARG, "the peer, the descriptor or the place for the region is NULL");
    if ((unsigned)way > LMNGR_WAY_MESSAGES)
        return LMI_FAIL(LMNGR_ERR_ARG, "the way is %d, which is not an LMNGR_WAY_ value", (int)way);
    lmngr_agent *agent = peer->agent;
    struct descriptor read;
    lmngr_status status = read_descriptor(peer, descriptor, len, &read);
    if (status != LMNGR_OK || (status = lmi_agent_enter(agent)) != LMNGR_OK)
        return status;
    lmngr_remote *made = malloc(sizeof *made);
    if (made)
        *made = (lmngr_remote){.peer = peer, .name = read.name, .wanted = way};
    status =
        made ? lmi_table_add(&agent->remotes, made, &made->id) : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a region");
    if (status != LMNGR_OK) {
        free(made);
    } else {
        peer->holds++;
        LIST_INSERT_HEAD(&peer->remotes, made, of_peer);
        if ((status = open_remote(made, timeout_ms)) == LMNGR_OK) {
            agent->holds++;
            *remote = made;
        } else {
            char reason[LMI_ERROR_BYTES];
            snprintf(reason, sizeof reason, "%s", lmngr_last_error());
            made->is_closed = true;
            lmi_remote_settle(made);
            lmi_set_error("%s", reason);
        }
    }
    lmi_agent_unlock(agent);
    return status;
}

lmngr_status lmngr_remote_query(lmngr_remote *remote, lmngr_remote_info *info)
{
    static const char *const names[] = {
        [LMNGR_WAY_MAPPING] = "mapping", [LMNGR_WAY_SINGLE_COPY] = "single-copy", [LMNGR_WAY_RDMA] = "rdma"};
    lmngr_status status = remote ? lmi_agent_enter(remote->peer->agent) : LMI_FAIL(LMNGR_ERR_ARG, "the region is NULL");
    if (status != LMNGR_OK)
        return status;
    lmngr_remote_info ours = {.len = remote->facts.len, .flags = remote->facts.flags, .way = lmi_remote_way(remote)};
    if (ours.way != LMNGR_WAY_MESSAGES)
        ours.way_name = names[ours.way];
    else
        ours.way_name = remote->peer->net && net_route(remote->peer->net)
                            ? net_transport_name(net_route(remote->peer->net))
                            : "none";
    lmi_agent_unlock(remote->peer->agent);
    return lmi_write_struct(info, &ours, sizeof ours, "lmngr_remote_info");
}

/* ---- Closing ---- */

void lmi_remote_revoke(lmngr_remote *remote)
{
    remote->is_revoked = true;
    if (remote->users == 0) { /* or the memory of a closed region or a dead peer would stay */
        unmap(remote->peer, &remote->gates);
        unmap(remote->peer, &remote->memory);
        remote->pid = 0;
    }
}

void lmi_remote_settle(lmngr_remote *remote)
{
    lmngr_peer *peer = remote->peer;
    bool is_over = remote->is_closed && remote->users == 0;
    if (is_over || (remote->owes_revoked && remote->rma_slices == 0)) {
        struct frame frame = {.kind = is_over ? CLOSE : REVOKED, .value = remote->id, .name = remote->name};
        lmi_peer_send(peer, &frame, sizeof frame);
        remote->owes_revoked = false;
    }
    if (is_over || remote->is_revoked)
        lmi_remote_revoke(remote);
    if (!is_over)
        return;
    lmi_table_remove(&peer->agent->remotes, remote->id);
    LIST_REMOVE(remote, of_peer);
    free(remote->extents);
    free(remote);
    lmi_peer_drop(peer);
}

/* If the remote is gone, its CLOSE is on the way. */
void lmi_serve_revoke(lmngr_peer *peer, const struct frame *frame)
{
    lmngr_remote *remote = lmi_table_find(&peer->agent->remotes, frame->value);
    if (!remote || remote->peer != peer)
        return;
    remote->is_revoked = true;
    remote->owes_revoked = true;
    lmi_remote_settle(remote);
}

void lmngr_remote_close(lmngr_remote *remote)
{
    if (!remote || lmi_agent_is_inherited(remote->peer->agent))
        return;
    lmngr_agent *agent = remote->peer->agent;
    lmi_agent_lock(agent);
    remote->is_closed = true;
    lmi_remote_settle(remote);
    lmi_agent_unlock(agent);
    lmi_agent_release(agent);
}
