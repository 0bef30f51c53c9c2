/* The owner's side: serves initiators' frames, and keeps account of what they were granted. */
#include "net/transfer/state.h"
#include <stdlib.h>

static lmngr_local *find_region(const lmngr_peer *peer, const struct region_name *name)
{
    lmngr_local *local = lmi_table_find(&peer->agent->locals, name->id);
    return local && local->descriptor.name.secret == name->secret ? local : NULL;
}

static lmngr_local *find_open_region(const lmngr_peer *peer, const struct region_name *name)
{
    lmngr_local *local = find_region(peer, name);
    return local && local->stage == REGION_OPEN ? local : NULL;
}

/* ---- Grants ---- */

static struct grant *find_grant(const lmngr_local *local, const lmngr_peer *peer, uint64_t remote_id)
{
    struct grant *grant = local ? LIST_FIRST(&local->grants) : NULL;
    while (grant && (grant->peer != peer || grant->remote_id != remote_id))
        grant = LIST_NEXT(grant, of_local);
    return grant;
}

/* Without one the peer still has frames. */
static struct grant *make_grant(lmngr_local *local, lmngr_peer *peer, const struct open_frame *asked)
{
    bool is_near = asked->node && asked->node == peer->agent->node && local->memory.kind == LMNGR_MEMORY_HOST;
    struct grant *grant = is_near || local->extent_count > 0 ? malloc(sizeof *grant) : NULL;
    if (!grant)
        return NULL;
    *grant = (struct grant){.local = local, .peer = peer, .remote_id = asked->frame.value};
    peer->holds++;
    peer->beacon = asked->beacon;
    peer->is_restartable = asked->is_restartable;
    LIST_INSERT_HEAD(&local->grants, grant, of_local);
    LIST_INSERT_HEAD(&peer->grants, grant, of_peer);
    grant->has_gate = is_near && lmi_gate_take(&peer->agent->gates, &grant->gate, &grant->generation);
    return grant;
}

void lmi_grant_revoke(struct grant *grant)
{
    if (grant->is_revoked)
        return;
    grant->is_revoked = true;
    if (grant->has_gate)
        gate_revoke(&grant->peer->agent->gates.table->gates[grant->gate]);
    /* Also if it has no keys, so that it unmaps the memory. */
    struct frame frame = {.kind = REVOKE, .value = grant->remote_id, .name = grant->local->descriptor.name};
    lmi_peer_send(grant->peer, &frame, sizeof frame);
}

/* The gate of a stopped peer is never used again, since that peer has yet to leave it. */
bool lmi_grant_settle(struct grant *grant, bool insist)
{
    lmngr_peer *peer = grant->peer;
    struct gates *gates = &peer->agent->gates;
    if (grant->has_gate) {
        if (gate_is_empty(&gates->table->gates[grant->gate]) || (insist && !lmngr_shm_owner_alive(&peer->beacon)))
            lmi_gate_give_back(gates, grant->gate);
        else if (!insist || !peer->is_restartable || !lmi_process_is_stopped(&peer->beacon))
            return false;
        grant->has_gate = false;
    }
    if (grant->has_keys)
        return false;
    LIST_REMOVE(grant, of_local);
    LIST_REMOVE(grant, of_peer);
    free(grant);
    lmi_peer_drop(peer);
    return true;
}

/* CLOSE and REVOKED both say that the peer uses its keys no more. */
void lmi_serve_release(lmngr_peer *peer, const struct frame *frame)
{
    struct grant *grant = find_grant(find_region(peer, &frame->name), peer, frame->value);
    if (!grant)
        return;
    grant->has_keys = false;
    if (grant->has_gate && !grant->is_revoked)
        gate_revoke(&peer->agent->gates.table->gates[grant->gate]);
    grant->is_revoked = true;
    lmi_grant_settle(grant, false);
}

void lmi_serve_open(lmngr_peer *peer, const struct open_frame *asked)
{
    lmngr_local *local = find_open_region(peer, &asked->frame.name);
    if (!local) {
        lmi_peer_reply(peer, LMNGR_ERR_NOT_FOUND);
        return;
    }
    lmi_local_refresh(local);
    struct grant *grant = find_grant(local, peer, asked->frame.value);
    grant = grant ? grant : make_grant(local, peer, asked);
    struct {
        struct opened_frame facts;
        struct extent extents[MOST_EXTENTS];
    } reply;
    reply.facts = (struct opened_frame){.frame = {.kind = REPLY},
                                        .addr = (uintptr_t)local->memory.addr,
                                        .len = local->len,
                                        .capacity = local->memory.len,
                                        .flags = local->flags,
                                        .is_device = local->memory.kind != LMNGR_MEMORY_HOST};
    size_t extents = grant ? local->extent_count : 0;
    if (grant)
        grant->has_keys = extents > 0;
    if (grant && grant->has_gate) {
        reply.facts.gates = peer->agent->gates.key;
        reply.facts.gate = grant->gate;
        reply.facts.generation = grant->generation;
        if (local->backing) {
            reply.facts.memory = local->backing->key;
            reply.facts.memory_offset = reply.facts.addr - local->backing->range.start;
        }
    }
    for (size_t i = 0; i < extents; i++)
        reply.extents[i] = local->extents[i];
    lmi_peer_send(peer, &reply, sizeof reply.facts + extents * sizeof *reply.extents);
}

/* ---- Blocks in frames ---- */

/* The initiator has checked its blocks, but a frame is believed only as far as the region's rights go. */
static lmngr_status find_pieces(const lmngr_local *local, const struct net_arrival *arrival, struct iovec *pieces,
                                size_t *count, size_t *bytes)
{
    const struct frame *frame = arrival->header;
    const struct span *spans = (const void *)(frame + 1);
    *count = (arrival->header_len - sizeof *frame) / sizeof *spans;
    *bytes = 0;
    if (!local)
        return LMNGR_ERR_NOT_FOUND;
    if (*count > SLICE_BLOCKS || local->memory.kind != LMNGR_MEMORY_HOST ||
        (frame->kind == PUT && !(local->flags & LMNGR_WRITABLE)))
        return LMNGR_ERR_ARG;
    for (size_t i = 0; i < *count; i++) {
        if (spans[i].offset > local->len || spans[i].len > local->len - spans[i].offset ||
            spans[i].len > SLICE_BYTES - *bytes)
            return LMNGR_ERR_ARG;
        pieces[i] = (struct iovec){(char *)local->memory.addr + spans[i].offset, spans[i].len};
        *bytes += spans[i].len;
    }
    return LMNGR_OK;
}

void lmi_serve_put_begin(lmngr_peer *peer, struct net_arrival *arrival)
{
    lmngr_local *local = find_open_region(peer, &((const struct frame *)arrival->header)->name);
    size_t count = 0, bytes = 0;
    if (!peer->landing)
        peer->landing = malloc(SLICE_BLOCKS * sizeof *peer->landing);
    peer->verdict = peer->landing ? find_pieces(local, arrival, peer->landing, &count, &bytes) : LMNGR_ERR_NOMEM;
    if (peer->verdict == LMNGR_OK && bytes != arrival->len)
        peer->verdict = LMNGR_ERR_ARG;
    if (peer->verdict == LMNGR_OK) {
        arrival->pieces = peer->landing;
        arrival->count = count;
        arrival->arg = local;
    }
}

void lmi_serve_put_end(lmngr_peer *peer, const struct net_arrival *arrival)
{
    bool was_revoked = peer->verdict == LMNGR_OK && !arrival->arg;
    lmi_peer_reply(peer, was_revoked ? LMNGR_ERR_NOT_FOUND : peer->verdict);
}

/* Nothing waits for a reply to leave: revoking the region recalls it. */
static void reply_left(void *local, lmngr_status status)
{
    (void)local, (void)status;
}

void lmi_serve_get(lmngr_peer *peer, const struct net_arrival *arrival)
{
    lmngr_local *local = find_open_region(peer, &((const struct frame *)arrival->header)->name);
    struct iovec pieces[SLICE_BLOCKS];
    struct frame reply = {.kind = REPLY};
    struct net_frame_params params = {
        .header = &reply, .header_len = sizeof reply, .pieces = pieces, .done = reply_left, .arg = local};
    size_t bytes;
    lmngr_status status = find_pieces(local, arrival, pieces, &params.count, &bytes);
    if (status == LMNGR_OK)
        status = net_send(peer->net, &params, NULL);
    if (status != LMNGR_OK)
        lmi_peer_reply(peer, status);
}
