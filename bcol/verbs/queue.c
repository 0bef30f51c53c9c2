/* Posts work to the reliable queue pairs, and handles what completes. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { BATCH = 16 };

#define SUSPECT_TIME (1400 * VERBS_MS)

/* A note that found its queue full. Credits bound how many there are. */
struct verbs_deferred {
    struct verbs_deferred *next;
    struct verbs_peer *peer;
    unsigned rail, *busy;
    struct verbs_note note;
};

/* A peer never holds more than it leaves, so one that is stopped or dead cannot starve the others. */
struct verbs_slot *bcol_verbs_take_slot(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_slot *slot = ep->spare;
    if (ep->spare_count <= peer->slots)
        return NULL;
    ep->spare = slot->next;
    ep->spare_count--;
    peer->slots++;
    return slot;
}

static void count_busy(struct verbs_peer *peer, unsigned *busy, int change)
{
    peer->pending += (unsigned)change;
    if (busy)
        *busy += (unsigned)change;
}

static inline void retire(struct verbs_op *op, unsigned rail)
{
    struct verbs_peer *peer = op->peer;
    struct verbs_endpoint *ep = peer->endpoint;
    if (op->slot) {
        op->slot->next = ep->spare;
        ep->spare = op->slot;
        ep->spare_count++;
        peer->slots--;
    }
    count_busy(peer, op->busy, -1);
    peer->paths[rail].queued--;
    peer->paths[rail].reading -= op->len;
    op->peer = NULL;
    op->next = ep->rails[rail].idle_ops;
    ep->rails[rail].idle_ops = op;
}

void bcol_verbs_post_failed(struct verbs_op *op, unsigned rail, int error)
{
    struct verbs_peer *peer = op->peer;
    retire(op, rail);
    errno = error;
    bcol_verbs_lose(peer, VERBS_SEVERED, "cannot post to rank %d on %s: %m", peer->rank,
                    peer->endpoint->rails[rail].name);
}

void bcol_verbs_post_note(struct verbs_peer *peer, unsigned rail, const struct verbs_note *note, unsigned *busy)
{
    if (verbs_can_post(peer, rail)) {
        struct ibv_sge piece = {(uintptr_t)note, sizeof *note, 0};
        struct ibv_send_wr request = {
            .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
        verbs_post(peer, rail, &request, (struct verbs_op){.busy = busy});
    } else if (peer->fate == VERBS_ALIVE) {
        struct verbs_deferred *deferred = malloc(sizeof *deferred), **last = &peer->endpoint->deferred;
        if (!deferred) {
            bcol_verbs_lose(peer, VERBS_SEVERED, "no memory for a message to rank %d", peer->rank);
            return;
        }
        *deferred = (struct verbs_deferred){.peer = peer, .rail = rail, .busy = busy, .note = *note};
        while (*last)
            last = &(*last)->next;
        *last = deferred;
        count_busy(peer, busy, 1);
    }
}

static void post_deferred(struct verbs_endpoint *ep)
{
    for (struct verbs_deferred **entry = &ep->deferred, *it; (it = *entry);) {
        if (it->peer->fate == VERBS_ALIVE && !verbs_can_post(it->peer, it->rail)) {
            entry = &it->next;
            continue;
        }
        *entry = it->next;
        bcol_verbs_post_note(it->peer, it->rail, &it->note, it->busy);
        count_busy(it->peer, it->busy, -1);
        free(it);
    }
}

void bcol_verbs_drop_deferred(struct verbs_endpoint *ep)
{
    for (struct verbs_deferred *it; (it = ep->deferred); free(it))
        ep->deferred = it->next;
}

/* ---- Probes ---- */

static void post_probe(struct verbs_peer *peer, unsigned rail)
{
    verbs_post(peer, rail, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE},
               (struct verbs_op){.busy = &peer->probes});
}

void bcol_verbs_probe(struct verbs_peer *peer, unsigned rail)
{
    if (peer->stage == VERBS_READY && !peer->paths[rail].queued && verbs_can_post(peer, rail))
        post_probe(peer, rail);
}

/* A queue pair that outlasts long outages waits seconds before it repeats a lost packet, unless a later packet makes
 * the peer ask for it. So one follows after a tick, and then at growing gaps until the timeout. */
static bool needs_nudge(struct verbs_path *path, uint64_t now, uint64_t timeout_ns)
{
    if (!path->queued || path->completed != path->completed_at_tick || !path->stalled_since) {
        path->completed_at_tick = path->completed;
        path->stalled_since = path->next_nudge = path->queued ? now : 0;
        return false;
    }
    if (now < path->next_nudge || path->queued >= VERBS_QUEUE_DEPTH + VERBS_NUDGES)
        return false;
    path->next_nudge = now + lmi_min(now - path->stalled_since, timeout_ns / 10);
    return now - path->stalled_since < timeout_ns;
}

void bcol_verbs_nudge(struct verbs_endpoint *ep, uint64_t now)
{
    for (unsigned rail = 0; rail < ep->polled_rails; rail++) {
        size_t busy = 0;
        for (const struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
            busy += peer->paths[rail].queued;
        /* Silent peers must leave ops for the others. */
        for (struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
            if (peer->fate == VERBS_ALIVE && needs_nudge(&peer->paths[rail], now, ep->settings.timeout_ns) &&
                busy++ < ep->rails[rail].op_count / 2)
                post_probe(peer, rail);
    }
}

/* ---- Completions ---- */

__attribute__((cold)) static void failed(struct verbs_peer *peer, unsigned rail, enum ibv_wc_status status)
{
    const struct verbs_rail *owner = &peer->endpoint->rails[rail];
    double timeout = (double)peer->endpoint->settings.timeout_ns / 1e9;
    /* A dying process loses its keys a moment before its queue pairs. */
    if (status == IBV_WC_REM_ACCESS_ERR && peer->fate == VERBS_ALIVE)
        peer->suspect_until = lmi_now_ns() + SUSPECT_TIME;
    if (status != IBV_WC_RETRY_EXC_ERR)
        bcol_verbs_lose(peer, VERBS_SEVERED, "a transfer failed with rank %d on %s: %s (status %d)", peer->rank,
                        owner->name, ibv_wc_status_str(status), status);
    else if (owner->is_down)
        bcol_verbs_lose(peer, VERBS_SEVERED,
                        "this rank's port %s went down, and did not return within LMNGR_VERBS_TIMEOUT (%g s)",
                        owner->name, timeout);
    else
        bcol_verbs_lose(peer, VERBS_DEAD,
                        "no answer from rank %d on %s for %g s: %s (status %d); if it lives, the network is down, and "
                        "a longer LMNGR_VERBS_TIMEOUT would have waited",
                        peer->rank, owner->name, timeout, ibv_wc_status_str(status), status);
}

static inline void finished(struct verbs_op *op, unsigned rail, enum ibv_wc_status status)
{
    if (LMI_UNLIKELY(status != IBV_WC_SUCCESS)) {
        failed(op->peer, rail, status);
    } else {
        op->peer->paths[rail].completed++;
        if (LMI_UNLIKELY(op->fragment)) {
            if (op->slot)
                memcpy(op->fragment->destination + op->offset, op->slot->addr, op->len);
            op->fragment->arrived += op->len;
        }
    }
    retire(op, rail);
}

static inline bool owns(const struct verbs_peer *peer, unsigned rail, uint32_t qp_number)
{
    return peer && rail < peer->rail_count && peer->paths[rail].qp->qp_num == qp_number;
}

__attribute__((cold)) static void blame_sender(struct verbs_endpoint *ep, unsigned rail,
                                               const struct ibv_wc *completion)
{
    if (completion->status == IBV_WC_WR_FLUSH_ERR) /* that only follows a failure that has its own report */
        return;
    for (struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
        if (owns(peer, rail, completion->qp_num))
            failed(peer, rail, completion->status ? completion->status : IBV_WC_BAD_RESP_ERR);
}

static inline void received(struct verbs_endpoint *ep, unsigned rail, const struct ibv_wc *completion)
{
    struct verbs_slot *slot = (struct verbs_slot *)(uintptr_t)completion->wr_id;
    uint32_t sender = ((const struct verbs_header *)slot->addr)->sender;
    if (LMI_UNLIKELY(completion->status != IBV_WC_SUCCESS || completion->byte_len < sizeof(struct verbs_header) ||
                     sender >= (uint32_t)ep->size || !owns(ep->peers[sender], rail, completion->qp_num)))
        blame_sender(ep, rail, completion);
    else if (LMI_LIKELY(bcol_verbs_arrived(ep->peers[sender], rail, slot, completion->byte_len)))
        return;
    verbs_post_receive(ep, rail, slot);
}

void bcol_verbs_poll(struct verbs_endpoint *ep)
{
    for (unsigned rail = 0; rail < ep->polled_rails; rail++) {
        const struct verbs_rail *owner = &ep->rails[rail];
        struct ibv_wc completions[BATCH];
        int count;
        do {
            count = ibv_poll_cq(owner->cq, BATCH, completions);
            /* A failed completion has no valid opcode, so its id tells what it was. */
            for (int i = 0; i < count; i++) {
                const struct ibv_wc *it = &completions[i];
                if (it->wr_id - (uintptr_t)owner->ops < owner->op_count * sizeof *owner->ops)
                    finished((struct verbs_op *)(uintptr_t)it->wr_id, rail, it->status);
                else
                    received(ep, rail, it);
            }
        } while (count == BATCH);
        if (LMI_UNLIKELY(count < 0))
            bcol_verbs_adapter_failed(ep, rail, "ibv_poll_cq gave an error");
    }
    if (LMI_UNLIKELY(ep->deferred))
        post_deferred(ep);
}

void bcol_verbs_adapter_failed(struct verbs_endpoint *ep, unsigned rail, const char *how)
{
    if (ep->fault[0])
        return;
    snprintf(ep->fault, sizeof ep->fault,
             "this rank's adapter %s has failed: %s; see the node's kernel log, and leave the adapter out of "
             "LMNGR_VERBS_DEVICES",
             ep->rails[rail].name, how);
    ep->polled_rails = 0;
    for (int rank = 0; rank < ep->size; rank++)
        if (ep->peers[rank])
            bcol_verbs_lose(ep->peers[rank], VERBS_SEVERED, "%s", ep->fault);
    /* Their completions may never come, and no queue pair works on them any more. */
    for (unsigned i = 0; i < ep->rail_count; i++)
        for (struct verbs_op *op = ep->rails[i].ops; op < ep->rails[i].ops + ep->rails[i].op_count; op++)
            if (op->peer)
                retire(op, i);
}

void bcol_verbs_settle(struct verbs_peer *peer, const unsigned *busy, uint64_t patience_ns)
{
    struct verbs_endpoint *ep = peer->endpoint;
    uint64_t deadline = lmi_now_ns() + patience_ns;
    while (*busy) {
        bool late = lmi_now_ns() > deadline;
        bcol_verbs_poll(ep);
        if (!*busy)
            return;
        if (late || peer->fate != VERBS_ALIVE)
            bcol_verbs_lose(peer, VERBS_SEVERED, "gave up the connection to rank %d to cancel a message", peer->rank);
        verbs_unlock(&ep->lock);
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        verbs_lock(&ep->lock);
    }
}
