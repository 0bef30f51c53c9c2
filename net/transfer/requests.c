/* A transfer's life: checking its batch, taking it through its stages, and waiting for it. */
#include "net/transfer/state.h"
#include <stdlib.h>
#include <string.h>

/* A shorter copy takes less time than waking the agent's thread would save. */
enum { COPIED_AT_ONCE_BYTES = 256 << 10 };

void lmi_transfer_enqueue(lmngr_transfer *transfer, struct transfers *queue)
{
    if (transfer->queue)
        TAILQ_REMOVE(transfer->queue, transfer, in_queue);
    if (queue)
        TAILQ_INSERT_TAIL(queue, transfer, in_queue);
    transfer->queue = queue;
}

size_t lmi_transfer_cut(lmngr_transfer *transfer, const struct bounds *bounds, struct net_block *blocks, size_t *bytes)
{
    size_t count = 0;
    for (*bytes = 0; transfer->next_block < transfer->count && count < SLICE_BLOCKS && *bytes < SLICE_BYTES; count++) {
        const struct net_block *whole = &transfer->blocks[transfer->next_block];
        size_t done = transfer->next_offset;
        struct net_block part = {whole->local + done, whole->remote + done,
                                 lmi_min(whole->len - done, SLICE_BYTES - *bytes)};
        if (bounds) {
            if (part.local < bounds->local_start || part.local >= bounds->local_end ||
                part.remote < bounds->remote_start || part.remote >= bounds->remote_end)
                break;
            part.len = lmi_min(part.len, lmi_min(bounds->local_end - part.local, bounds->remote_end - part.remote));
        }
        blocks[count] = part;
        *bytes += part.len;
        transfer->next_offset = done + part.len < whole->len ? done + part.len : 0;
        transfer->next_block += transfer->next_offset == 0;
    }
    return count;
}

/* ---- Stages ---- */

void lmi_transfer_destroy(lmngr_transfer *transfer)
{
    free(transfer->blocks);
    free(transfer->notification.iov_base);
    free(transfer->reason);
    free(transfer);
}

static void finish(lmngr_transfer *transfer)
{
    lmngr_peer *peer = transfer->peer;
    transfer->stage = FINISHED;
    lmi_transfer_enqueue(transfer, NULL);
    TAILQ_REMOVE(&peer->unfinished, transfer, of_peer);
    peer->unfinished_count--;
    if (transfer->notification.iov_base && !transfer->has_notified)
        peer->unread_sent -= lmi_min(notification_cost(transfer->notification.iov_len), peer->unread_sent);
    if (transfer->local)
        LIST_REMOVE(transfer, of_local);
    if (transfer->remote) {
        transfer->remote->users--;
        lmi_remote_settle(transfer->remote);
    }
    lmi_peer_drop(peer);
    lmi_transfer_deliver(transfer);
}

static void send_to_peer(lmngr_transfer *transfer, enum transfer_stage stage)
{
    lmngr_agent *agent = transfer->agent;
    transfer->stage = stage;
    lmi_transfer_enqueue(transfer, &transfer->peer->ready);
    if (!agent->is_ticking) {
        agent->is_ticking = true;
        lmi_copier_wake(agent);
    }
}

static lmngr_status out_of_range(const char *side, uint64_t reach, uint64_t len)
{
    return LMI_FAIL(LMNGR_ERR_ARG,
                    "a block is out of range: it ends at offset %ju of the %s region, which has %ju bytes",
                    (uintmax_t)reach, side, (uintmax_t)len);
}

/* Blocks that a cancelled put left on the network must not land on top of later ones, so those follow them. */
static void begin_moving(lmngr_transfer *transfer)
{
    const lmngr_remote *remote = transfer->remote;
    transfer->next_block = transfer->next_offset = 0;
    transfer->must_restart = false;
    transfer->way = lmi_remote_way(remote);
    if (transfer->way <= LMNGR_WAY_SINGLE_COPY && transfer->peer->abandoned_puts == 0 &&
        transfer->local->memory.kind == LMNGR_MEMORY_HOST) {
        transfer->stage = COPYING;
        lmi_transfer_enqueue(transfer, &transfer->agent->copies);
    } else {
        send_to_peer(transfer, SENDING);
    }
}

static void next_stage(lmngr_transfer *transfer)
{
    bool has_blocks = transfer->must_restart || (transfer->stage == ASKING && transfer->count > 0);
    if (transfer->status == LMNGR_OK && has_blocks && transfer->remote_reach > transfer->remote->facts.len)
        lmi_transfer_fail(transfer, out_of_range("remote", transfer->remote_reach, transfer->remote->facts.len));
    if (transfer->status == LMNGR_OK && has_blocks)
        begin_moving(transfer);
    else if (transfer->status == LMNGR_OK && transfer->stage != NOTIFYING && transfer->notification.iov_base)
        send_to_peer(transfer, NOTIFYING);
    else
        finish(transfer);
}

void lmi_transfer_advance(lmngr_transfer *transfer)
{
    if (transfer->queue || transfer->copying > 0 || !LIST_EMPTY(&transfer->slices))
        return;
    lmngr_peer *peer = transfer->peer;
    peer->holds++;
    next_stage(transfer);
    if (!TAILQ_EMPTY(&peer->agent->copies))
        lmi_copier_wake(peer->agent);
    lmi_slices_pump(peer);
    lmi_peer_drop(peer);
}

void lmi_transfer_fail(lmngr_transfer *transfer, lmngr_status status)
{
    if (transfer->status == LMNGR_OK) {
        transfer->status = status;
        transfer->reason = strdup(lmngr_last_error());
    }
    lmi_transfer_enqueue(transfer, NULL);
}

/* It finishes no other transfer, so callers may be going through a list of them. */
void lmi_transfer_abandon(lmngr_transfer *transfer, lmngr_status status)
{
    lmi_transfer_fail(transfer, status);
    lmi_slices_abandon(transfer);
    if (transfer->copying == 0)
        finish(transfer);
}

/* ---- Starting ---- */

static lmngr_status make_transfer(lmngr_peer *peer, const void *payload, size_t len, lmngr_transfer **made)
{
    if (payload && len > LMNGR_MAX_NOTIFICATION)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a notification has %zu bytes, and the most is %d; put the rest in a region",
                        len, LMNGR_MAX_NOTIFICATION);
    lmngr_transfer *transfer = calloc(1, sizeof *transfer);
    char *copy = transfer && payload ? malloc(len + 1) : NULL;
    if (!transfer || (payload && !copy)) {
        free(transfer);
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a transfer");
    }
    transfer->agent = peer->agent;
    transfer->peer = peer;
    transfer->notification = (struct iovec){copy ? memcpy(copy, payload, len) : NULL, len};
    *made = transfer;
    return LMNGR_OK;
}

static lmngr_status check_regions(const lmngr_transfer *transfer, uint64_t local_reach)
{
    lmngr_local *local = transfer->local;
    const lmngr_remote *remote = transfer->remote;
    const struct opened_frame *facts = &remote->facts;
    if (local->stage != REGION_OPEN)
        return LMI_FAIL(LMNGR_ERR_STATE, "the local region has been closed; register the memory again");
    if (remote->is_revoked)
        return lmi_remote_closed(remote);
    if (transfer->writes && !(facts->flags & LMNGR_WRITABLE))
        return LMI_FAIL(LMNGR_ERR_ARG, "the region of %s is read-only; its owner must make it writable",
                        remote->peer->address.name);
    if (!transfer->writes && (local->flags & LMNGR_CONSTANT))
        return LMI_FAIL(LMNGR_ERR_ARG, "the local region is read-only memory; get into another");
    if (local_reach > local->len)
        lmi_local_refresh(local);
    if (local_reach > local->len)
        return out_of_range("local", local_reach, local->len);
    return transfer->remote_reach > facts->capacity ? out_of_range("remote", transfer->remote_reach, facts->len)
                                                    : LMNGR_OK;
}

static lmngr_status admit(lmngr_transfer *transfer, uint64_t local_reach)
{
    lmngr_peer *peer = transfer->peer;
    size_t cost = transfer->notification.iov_base ? notification_cost(transfer->notification.iov_len) : 0;
    lmngr_status status = lmi_peer_check(peer);
    if (status != LMNGR_OK || (transfer->local && (status = check_regions(transfer, local_reach)) != LMNGR_OK))
        return status;
    if (peer->unfinished_count >= LMNGR_MAX_TRANSFERS)
        return LMI_FAIL(LMNGR_ERR_EXHAUSTED, "%d transfers to %s are unfinished; wait for some", LMNGR_MAX_TRANSFERS,
                        peer->address.name);
    if (peer->unread_sent + cost > UNREAD_BYTES)
        return LMI_FAIL(LMNGR_ERR_EXHAUSTED, "%s has too many unread notifications; try again once it has taken some",
                        peer->address.name);
    peer->unread_sent += cost;
    peer->holds++;
    peer->unfinished_count++;
    TAILQ_INSERT_TAIL(&peer->unfinished, transfer, of_peer);
    if (transfer->local)
        LIST_INSERT_HEAD(&transfer->local->transfers, transfer, of_local);
    if (transfer->remote)
        transfer->remote->users++;
    transfer->born_tick = peer->agent->ticks;
    return LMNGR_OK;
}

/* It takes over the transfer. */
static lmngr_status start(lmngr_transfer *transfer, uint64_t local_reach, lmngr_transfer **started)
{
    lmngr_agent *agent = transfer->agent;
    lmngr_peer *peer = transfer->peer;
    lmngr_status status = lmi_agent_enter(agent);
    if (status == LMNGR_OK && (status = admit(transfer, local_reach)) != LMNGR_OK)
        lmi_agent_unlock(agent);
    if (status != LMNGR_OK) {
        lmi_transfer_destroy(transfer);
        return status;
    }
    agent->holds++;
    if (transfer->remote && transfer->remote_reach > transfer->remote->facts.len) /* a pool may have grown */
        send_to_peer(transfer, ASKING);
    else
        next_stage(transfer);
    if (transfer->stage != COPYING)
        lmi_slices_pump(peer);
    else if (transfer->bytes <= COPIED_AT_ONCE_BYTES && transfer->count <= SLICE_BLOCKS)
        lmi_copy_slice(transfer);
    else
        lmi_copier_wake(agent);
    lmi_agent_unlock(agent);
    *started = transfer;
    return LMNGR_OK;
}

/* Drops empty blocks, and joins those that follow each other on both sides. */
static lmngr_status read_blocks(lmngr_transfer *transfer, const lmngr_batch *batch, uint64_t *local_reach)
{
    struct net_block *blocks = transfer->blocks = malloc(lmi_max(batch->count, 1) * sizeof *blocks);
    if (!blocks)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a batch of %zu blocks", batch->count);
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct net_block block = {batch->local_offsets[i], batch->remote_offsets[i],
                                  batch->lengths ? batch->lengths[i] : batch->length};
        if ((block.local | block.remote | block.len) > INT64_MAX)
            return LMI_FAIL(LMNGR_ERR_ARG, "block %zu is out of range: an offset or its length is negative", i);
        *local_reach = lmi_max(*local_reach, block.local + block.len);
        transfer->remote_reach = lmi_max(transfer->remote_reach, block.remote + block.len);
        transfer->bytes += block.len;
        struct net_block *last = count > 0 ? &blocks[count - 1] : NULL;
        if (last && last->local + last->len == block.local && last->remote + last->len == block.remote)
            last->len += block.len;
        else if (block.len > 0)
            blocks[count++] = block;
    }
    transfer->count = count;
    return LMNGR_OK;
}

static lmngr_status start_batch(const lmngr_batch *theirs, bool writes, lmngr_transfer **started)
{
    lmngr_batch batch;
    lmngr_status status = lmi_read_struct(&batch, sizeof batch, theirs, "lmngr_batch");
    if (status != LMNGR_OK)
        return status;
    if (!batch.local || !batch.remote || !started ||
        (batch.count > 0 && (!batch.local_offsets || !batch.remote_offsets)))
        return LMI_FAIL(LMNGR_ERR_ARG, "a batch's regions or offsets, or the place for the transfer, are NULL");
    if (batch.local->agent != batch.remote->peer->agent)
        return LMI_FAIL(LMNGR_ERR_ARG, "the two regions of a batch belong to different agents; use one agent for both");
    if (batch.count > LMNGR_MAX_BLOCKS)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a batch has %zu blocks, and the most is %d; split it", batch.count,
                        LMNGR_MAX_BLOCKS);
    lmngr_transfer *transfer;
    uint64_t local_reach = 0;
    if ((status = make_transfer(batch.remote->peer, batch.notify, batch.notify_len, &transfer)) != LMNGR_OK)
        return status;
    transfer->local = batch.local;
    transfer->remote = batch.remote;
    transfer->writes = writes;
    if ((status = read_blocks(transfer, &batch, &local_reach)) == LMNGR_OK)
        return start(transfer, local_reach, started);
    lmi_transfer_destroy(transfer);
    return status;
}

lmngr_status lmngr_put(const lmngr_batch *batch, lmngr_transfer **transfer)
{
    return start_batch(batch, true, transfer);
}

lmngr_status lmngr_get(const lmngr_batch *batch, lmngr_transfer **transfer)
{
    return start_batch(batch, false, transfer);
}

lmngr_status lmngr_notify(lmngr_peer *peer, const void *payload, size_t len, lmngr_transfer **transfer)
{
    if (!peer || !transfer || (!payload && len > 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "the peer, the payload or the place for the transfer is NULL");
    lmngr_transfer *made;
    lmngr_status status = make_transfer(peer, payload ? payload : "", len, &made);
    return status == LMNGR_OK ? start(made, 0, transfer) : status;
}

/* ---- Waiting ---- */

static bool is_finished(lmngr_transfer *transfer)
{
    return atomic_load_explicit(&transfer->state, memory_order_acquire) & FINISHED_BIT;
}

/* Without the lock. */
static bool sleep_until_finished(lmngr_transfer *transfer, uint64_t deadline_ns)
{
    while (!is_finished(transfer) && lmi_now_ns() < deadline_ns)
        if (!(atomic_fetch_or(&transfer->state, WAITED_BIT) & FINISHED_BIT))
            lmi_futex_wait(&transfer->state, WAITED_BIT, deadline_ns);
    return is_finished(transfer);
}

static lmngr_status outcome(const lmngr_transfer *transfer)
{
    return transfer->status == LMNGR_OK
               ? LMNGR_OK
               : LMI_FAIL(transfer->status, "%s", transfer->reason ? transfer->reason : "no memory for the reason");
}

lmngr_status lmi_transfer_ask(lmngr_peer *peer, lmngr_remote *remote, uint64_t timeout_ms)
{
    lmngr_transfer *transfer;
    lmngr_status status = make_transfer(peer, NULL, 0, &transfer);
    if (status != LMNGR_OK)
        return status;
    transfer->remote = remote;
    transfer->is_patient = timeout_ms != LMNGR_WAIT_FOREVER;
    if ((status = admit(transfer, 0)) == LMNGR_OK) {
        send_to_peer(transfer, ASKING);
        lmi_slices_pump(peer);
        lmi_agent_unlock(peer->agent);
        sleep_until_finished(transfer, deadline_after(timeout_ms));
        lmi_agent_lock(peer->agent);
        if (transfer->stage != FINISHED)
            lmi_transfer_abandon(transfer, LMI_FAIL(LMNGR_ERR_TIMEOUT,
                                                    "%s has not answered in %ju ms; it may be stopped, or out of reach",
                                                    peer->address.name, (uintmax_t)timeout_ms));
        status = outcome(transfer);
    }
    lmi_transfer_destroy(transfer);
    return status;
}

lmngr_status lmngr_transfer_wait(lmngr_transfer *transfer, uint64_t timeout_ms)
{
    if (!transfer)
        return LMI_FAIL(LMNGR_ERR_ARG, "the transfer is NULL");
    if (is_finished(transfer))
        return outcome(transfer);
    lmngr_agent *agent = transfer->agent;
    if (lmi_agent_is_inherited(agent))
        return lmi_agent_enter(agent);
    if (timeout_ms == 0)
        return LMNGR_PENDING;
    uint64_t deadline_ns = deadline_after(timeout_ms);
    lmi_agent_lock(agent);
    while (transfer->queue == &agent->copies && lmi_now_ns() < deadline_ns)
        lmi_copy_slice(transfer);
    lmi_agent_unlock(agent);
    return sleep_until_finished(transfer, deadline_ns) ? outcome(transfer) : LMNGR_PENDING;
}

void lmngr_transfer_cancel(lmngr_transfer *transfer)
{
    if (!transfer || lmi_agent_is_inherited(transfer->agent))
        return;
    lmi_agent_lock(transfer->agent);
    if (transfer->stage != FINISHED)
        lmi_transfer_abandon(
            transfer, LMI_FAIL(LMNGR_ERR_ABORTED, "the transfer to %s was cancelled", transfer->peer->address.name));
    lmi_agent_unlock(transfer->agent);
    sleep_until_finished(transfer, UINT64_MAX);
}

void lmngr_transfer_free(lmngr_transfer *transfer)
{
    if (!transfer || lmi_agent_is_inherited(transfer->agent))
        return;
    lmngr_agent *agent = transfer->agent;
    lmi_agent_lock(agent);
    transfer->is_freed = true;
    if (transfer->stage == FINISHED) {
        lmi_completion_remove(transfer);
        lmi_transfer_destroy(transfer);
    }
    lmi_agent_unlock(agent);
    lmi_agent_release(agent);
}
