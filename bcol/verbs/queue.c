/* Posts work to the reliable queue pairs, and handles what completes. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 16 };

#define SETTLE_TIME (1500 * VERBS_MS)
#define SUSPECT_TIME (1400 * VERBS_MS)

/* A note that found its queue full. Credits bound how many there are. */
struct verbs_deferred {
    struct verbs_deferred *next;
    struct verbs_peer *peer;
    unsigned rail, *busy;
    struct verbs_note note;
};

bool bcol_verbs_can_post(const struct verbs_peer *peer, unsigned rail)
{
    return peer->fate == VERBS_ALIVE && peer->queued[rail] < VERBS_QUEUE_DEPTH && peer->endpoint->rails[rail].idle_ops;
}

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

static void retire(struct verbs_op *op, unsigned rail)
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
    peer->queued[rail]--;
    op->next = ep->rails[rail].idle_ops;
    ep->rails[rail].idle_ops = op;
}

void bcol_verbs_post(struct verbs_peer *peer, unsigned rail, struct ibv_send_wr *request, struct verbs_op op)
{
    struct verbs_rail *owner = &peer->endpoint->rails[rail];
    struct verbs_op *posted = owner->idle_ops;
    struct ibv_send_wr *bad;
    owner->idle_ops = posted->next;
    *posted = op;
    posted->peer = peer;
    peer->queued[rail]++;
    count_busy(peer, op.busy, 1);
    request->wr_id = (uintptr_t)posted;
    int error = ibv_post_send(peer->qps[rail], request, &bad);
    if (LMI_UNLIKELY(error)) {
        retire(posted, rail);
        errno = error;
        bcol_verbs_lose(peer, VERBS_SEVERED, "cannot post to rank %d on %s: %m", peer->rank, owner->name);
    }
}

void bcol_verbs_post_note(struct verbs_peer *peer, unsigned rail, const struct verbs_note *note, unsigned *busy)
{
    if (bcol_verbs_can_post(peer, rail)) {
        struct ibv_sge piece = {(uintptr_t)note, sizeof *note, 0};
        struct ibv_send_wr request = {
            .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
        bcol_verbs_post(peer, rail, &request, (struct verbs_op){.busy = busy});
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
        if (it->peer->fate == VERBS_ALIVE && !bcol_verbs_can_post(it->peer, it->rail)) {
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

void bcol_verbs_probe(struct verbs_peer *peer, unsigned rail)
{
    if (peer->stage == VERBS_READY && bcol_verbs_can_post(peer, rail))
        bcol_verbs_post(peer, rail, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, (struct verbs_op){0});
}

static void failed(struct verbs_peer *peer, unsigned rail, enum ibv_wc_status status)
{
    bool silent = status == IBV_WC_RETRY_EXC_ERR;
    /* A dying process loses its keys a moment before its queue pairs. */
    if (status == IBV_WC_REM_ACCESS_ERR && peer->fate == VERBS_ALIVE)
        peer->suspect_until = lmi_now_ns() + SUSPECT_TIME;
    bcol_verbs_lose(peer, silent ? VERBS_DEAD : VERBS_SEVERED, "%s rank %d on %s: %s (status %d)",
                    silent ? "no answer from" : "a transfer failed with", peer->rank, peer->endpoint->rails[rail].name,
                    ibv_wc_status_str(status), status);
}

static void finished(struct verbs_op *op, unsigned rail, enum ibv_wc_status status)
{
    if (LMI_UNLIKELY(status != IBV_WC_SUCCESS)) {
        failed(op->peer, rail, status);
    } else {
        op->peer->answered = true;
        if (op->fragment && op->slot)
            memcpy(op->destination, op->slot->addr, op->len);
        if (op->fragment)
            op->fragment->arrived += op->len;
    }
    retire(op, rail);
}

static bool owns(const struct verbs_peer *peer, unsigned rail, uint32_t qp_number)
{
    return peer && rail < peer->rail_count && peer->qps[rail]->qp_num == qp_number;
}

static void received(struct verbs_endpoint *ep, unsigned rail, const struct ibv_wc *completion)
{
    struct verbs_slot *slot = (struct verbs_slot *)(uintptr_t)completion->wr_id;
    uint32_t sender = ((const struct verbs_header *)slot->addr)->sender;
    if (LMI_LIKELY(completion->status == IBV_WC_SUCCESS && completion->byte_len >= sizeof(struct verbs_header) &&
                   sender < (uint32_t)ep->size && owns(ep->peers[sender], rail, completion->qp_num))) {
        if (bcol_verbs_arrived(ep->peers[sender], rail, slot, completion->byte_len))
            return;
    } else if (completion->status != IBV_WC_WR_FLUSH_ERR) { /* that only follows a failure that has its own report */
        for (int rank = 0; rank < ep->size; rank++)
            if (owns(ep->peers[rank], rail, completion->qp_num))
                failed(ep->peers[rank], rail, completion->status ? completion->status : IBV_WC_BAD_RESP_ERR);
    }
    bcol_verbs_post_receive(ep, rail, slot);
}

void bcol_verbs_poll(struct verbs_endpoint *ep)
{
    for (unsigned rail = 0; rail < ep->rail_count; rail++) {
        struct verbs_rail *owner = &ep->rails[rail];
        struct ibv_wc completions[BATCH];
        int count;
        do {
            count = ibv_poll_cq(owner->cq, BATCH, completions);
            /* A failed completion has no valid opcode, so its id tells what it was. */
            for (const struct ibv_wc *it = completions; it < completions + (count > 0 ? count : 0); it++) {
                if (it->wr_id - (uintptr_t)owner->ops < sizeof owner->ops)
                    finished((struct verbs_op *)(uintptr_t)it->wr_id, rail, it->status);
                else
                    received(ep, rail, it);
            }
        } while (count == BATCH);
    }
    if (LMI_UNLIKELY(ep->deferred))
        post_deferred(ep);
}

void bcol_verbs_settle(struct verbs_peer *peer, const unsigned *busy)
{
    uint64_t deadline = lmi_now_ns() + SETTLE_TIME;
    while (*busy) {
        bool late = lmi_now_ns() > deadline;
        bcol_verbs_poll(peer->endpoint);
        if (*busy && (late || peer->fate != VERBS_ALIVE))
            bcol_verbs_lose(peer, VERBS_SEVERED, "gave up the connection to rank %d to cancel a message", peer->rank);
        if (*busy)
            verbs_pause(peer->endpoint);
    }
}
