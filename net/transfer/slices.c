/* The initiator's side on the network: cuts transfers into slices, each a frame or a batch of remote reads or writes,
 * and keeps a window of them in flight to each peer. Transfers take turns, a slice at a time. */
#include "net/transfer/copy.h"
#include "net/transfer/state.h"
#include <stdlib.h>
#include <string.h>

enum { WINDOW_SLICES = 256, WINDOW_BYTES = 8 << 20 };

struct slice {
    lmngr_peer *peer;
    lmngr_transfer *transfer; /* NULL once abandoned */
    enum frame_kind kind;
    bool is_rma, is_lent, awaits_reply; /* it ends when none of these holds */
    bool blocks_later_puts;
    STAILQ_ENTRY(slice) of_peer;
    LIST_ENTRY(slice) of_transfer;
    struct net_rma rma;
    size_t count, bytes;
    struct iovec *pieces;      /* the local side, as a frame needs it */
    struct net_block blocks[]; /* offsets; addresses while is_rma */
};

static struct slice *make_slice(lmngr_transfer *transfer, enum frame_kind kind, const struct net_block *blocks,
                                size_t count, size_t bytes)
{
    struct slice *slice = malloc(sizeof *slice + count * (sizeof *blocks + sizeof(struct iovec)));
    if (!slice) {
        lmi_transfer_fail(transfer, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a part of a transfer"));
        return NULL;
    }
    *slice = (struct slice){.peer = transfer->peer, .transfer = transfer, .kind = kind, .count = count, .bytes = bytes};
    slice->pieces = (struct iovec *)(slice->blocks + count);
    for (size_t i = 0; i < count; i++) {
        slice->blocks[i] = blocks[i];
        slice->pieces[i] = (struct iovec){(char *)transfer->local->memory.addr + blocks[i].local, blocks[i].len};
    }
    LIST_INSERT_HEAD(&transfer->slices, slice, of_transfer);
    slice->peer->slices++;
    slice->peer->slice_bytes += bytes;
    return slice;
}

static void free_slice(struct slice *slice)
{
    slice->peer->slices--;
    slice->peer->slice_bytes -= slice->bytes;
    slice->peer->abandoned_puts -= slice->blocks_later_puts;
    if (slice->transfer)
        LIST_REMOVE(slice, of_transfer);
    free(slice);
}

static void end_if_idle(struct slice *slice)
{
    if (slice->is_rma || slice->is_lent || slice->awaits_reply)
        return;
    lmngr_transfer *transfer = slice->transfer;
    lmngr_peer *peer = slice->peer;
    free_slice(slice);
    if (transfer)
        lmi_transfer_advance(transfer);
    lmi_slices_pump(peer);
}

/* ---- Frames ---- */

static void frame_left(void *arg, lmngr_status status)
{
    struct slice *slice = arg;
    (void)status; /* a failed peer fails the transfer */
    slice->is_lent = false;
    end_if_idle(slice);
}

static lmngr_status send_frame(struct slice *slice, const struct net_frame_params *params)
{
    lmngr_status status = net_send(slice->peer->net, params, NULL);
    if (status == LMNGR_OK) {
        slice->is_lent = params->done;
        slice->awaits_reply = true;
        STAILQ_INSERT_TAIL(&slice->peer->awaiting, slice, of_peer);
    }
    return status;
}

static lmngr_status send_blocks(struct slice *slice)
{
    const lmngr_transfer *transfer = slice->transfer;
    if (transfer->remote->facts.is_device || transfer->local->memory.kind != LMNGR_MEMORY_HOST)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "device memory needs RDMA, which does not reach %s now",
                        slice->peer->address.name);
    struct {
        struct frame frame;
        struct span spans[SLICE_BLOCKS];
    } header;
    header.frame = (struct frame){.kind = slice->kind, .name = transfer->remote->name};
    for (size_t i = 0; i < slice->count; i++)
        header.spans[i] = (struct span){slice->blocks[i].remote, slice->blocks[i].len};
    struct net_frame_params params = {
        .header = &header, .header_len = sizeof header.frame + slice->count * sizeof(struct span), .flags = NET_MORE};
    if (slice->kind == PUT) {
        params.pieces = slice->pieces;
        params.count = slice->count;
        params.done = frame_left;
        params.arg = slice;
    }
    return send_frame(slice, &params);
}

static lmngr_status send_control(struct slice *slice)
{
    lmngr_transfer *transfer = slice->transfer;
    const lmngr_agent *agent = slice->peer->agent;
    struct open_frame header = {.frame.kind = slice->kind};
    struct net_frame_params params = {.header = &header, .header_len = sizeof header.frame};
    if (slice->kind == OPEN) {
        const lmngr_remote *remote = transfer->remote;
        header = (struct open_frame){.frame = {.kind = OPEN, .value = remote->id, .name = remote->name}};
        if (remote->wanted <= LMNGR_WAY_SINGLE_COPY) {
            header.node = agent->node;
            header.beacon = agent->gates.key;
            header.beacon.id = 0; /* the secret, which a look at its owner does not need */
            header.is_restartable = lmi_copies_restart();
        }
        params.header_len = sizeof header;
    } else if (slice->kind == NOTIFY) {
        params.pieces = &transfer->notification;
        params.count = 1;
    }
    lmngr_status status = send_frame(slice, &params);
    if (slice->kind == NOTIFY)
        transfer->has_notified = status == LMNGR_OK;
    return status;
}

void lmi_reply_begin(lmngr_peer *peer, struct net_arrival *arrival)
{
    struct slice *slice = STAILQ_FIRST(&peer->awaiting);
    if (slice && slice->transfer && slice->kind == GET && arrival->len == slice->bytes) {
        arrival->pieces = slice->pieces;
        arrival->count = slice->count;
        arrival->arg = slice;
    }
}

static lmngr_status explain_refusal(const struct slice *slice, lmngr_status status)
{
    if (status == LMNGR_ERR_NOT_FOUND && slice->transfer->remote)
        return lmi_remote_closed(slice->transfer->remote);
    return LMI_FAIL(status < 0 ? status : LMNGR_ERR_PEER, "%s did not serve a part of the transfer: %s",
                    slice->peer->address.name, status < 0 ? lmngr_status_name(status) : "its reply is damaged");
}

void lmi_reply_end(lmngr_peer *peer, const struct net_arrival *arrival)
{
    const struct frame *reply = arrival->header;
    struct slice *slice = STAILQ_FIRST(&peer->awaiting);
    if (!slice) {
        lmi_peer_reject(peer, "a reply to nothing");
        return;
    }
    STAILQ_REMOVE_HEAD(&peer->awaiting, of_peer);
    slice->awaits_reply = false;
    if (slice->transfer && (reply->status != LMNGR_OK || arrival->len != (slice->kind == GET ? slice->bytes : 0)))
        lmi_transfer_fail(slice->transfer, explain_refusal(slice, reply->status));
    else if (slice->transfer && slice->kind == OPEN)
        lmi_remote_learn(slice->transfer->remote, arrival);
    end_if_idle(slice);
}

void lmi_slices_flush(lmngr_peer *peer)
{
    for (struct slice *slice; (slice = STAILQ_FIRST(&peer->awaiting));) {
        STAILQ_REMOVE_HEAD(&peer->awaiting, of_peer);
        free_slice(slice);
    }
}

/* ---- Remote reads and writes ---- */

static const struct extent *find_extent(const struct extent *extents, size_t count, uint64_t offset, uint64_t *start,
                                        uint64_t *end)
{
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = (low + high) / 2;
        if (extents[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == count)
        return NULL;
    *start = low > 0 ? extents[low - 1].end : 0;
    *end = extents[low].end;
    return &extents[low];
}

/* Finds the keys for the transfer's next byte, and how far they go. */
static bool plan_rma(const lmngr_transfer *transfer, struct net_rma *rma, struct bounds *bounds)
{
    const lmngr_local *local = transfer->local;
    const lmngr_remote *remote = transfer->remote;
    const struct net_block *next = &transfer->blocks[transfer->next_block];
    if (remote->wanted == LMNGR_WAY_MESSAGES || remote->extent_count == 0 || !net_has_rma(transfer->peer->net))
        return false;
    const struct extent *here = find_extent(local->extents, local->extent_count, next->local + transfer->next_offset,
                                            &bounds->local_start, &bounds->local_end);
    const struct extent *there =
        find_extent(remote->extents, remote->extent_count, next->remote + transfer->next_offset, &bounds->remote_start,
                    &bounds->remote_end);
    if (here && there)
        *rma = (struct net_rma){.writes = transfer->writes,
                                .local_key = local->registrations[here - local->extents].local_key,
                                .remote_key = there->key};
    return here && there;
}

static void shift_blocks(struct slice *slice, uint64_t sign)
{
    for (size_t i = 0; i < slice->count; i++) {
        slice->blocks[i].local += sign * (uintptr_t)slice->transfer->local->memory.addr;
        slice->blocks[i].remote += sign * slice->transfer->remote->facts.addr;
    }
}

static void rma_ended(void *arg, lmngr_status status)
{
    struct slice *slice = arg;
    lmngr_transfer *transfer = slice->transfer;
    slice->is_rma = false;
    slice->peer->heard_tick = slice->peer->agent->ticks;
    if (status == LMNGR_ERR_UNSUPPORTED) {
        shift_blocks(slice, UINT64_MAX);
        status = send_blocks(slice);
    } else if (status != LMNGR_OK) {
        (void)lmi_peer_check(slice->peer);
    }
    if (status != LMNGR_OK)
        lmi_transfer_fail(transfer, status);
    transfer->remote->rma_slices--;
    lmi_remote_settle(transfer->remote);
    end_if_idle(slice);
}

static void start_rma(struct slice *slice, const struct net_rma *plan)
{
    shift_blocks(slice, 1);
    slice->rma = *plan;
    slice->rma.blocks = slice->blocks;
    slice->rma.count = slice->count;
    slice->rma.done = rma_ended;
    slice->rma.arg = slice;
    slice->is_rma = true;
    slice->transfer->remote->rma_slices++;
    net_rma(slice->peer->net, &slice->rma);
}

/* ---- The window ---- */

static void send_next_slice(lmngr_transfer *transfer)
{
    struct net_block blocks[SLICE_BLOCKS];
    struct net_rma plan;
    struct bounds bounds;
    size_t count = 0, bytes = 0;
    bool is_rma = false;
    enum frame_kind kind = transfer->stage == NOTIFYING ? NOTIFY : HELLO;
    if (transfer->stage == ASKING && transfer->remote) {
        kind = OPEN;
    } else if (transfer->stage == SENDING) {
        kind = transfer->writes ? PUT : GET;
        is_rma = transfer->peer->abandoned_puts == 0 && plan_rma(transfer, &plan, &bounds);
        count = lmi_transfer_cut(transfer, is_rma ? &bounds : NULL, blocks, &bytes);
    }
    bool has_more = transfer->stage == SENDING && transfer->next_block < transfer->count;
    lmi_transfer_enqueue(transfer, has_more ? &transfer->peer->ready : NULL);
    struct slice *slice = make_slice(transfer, kind, blocks, count, bytes);
    if (slice && is_rma) {
        start_rma(slice, &plan);
    } else if (slice) {
        lmngr_status status = count > 0 ? send_blocks(slice) : send_control(slice);
        if (status != LMNGR_OK) {
            lmi_transfer_fail(transfer, status);
            free_slice(slice);
        }
    }
}

/* Device memory cannot follow a cancelled put in frames, so it waits for that to land. */
static bool must_wait(const lmngr_transfer *transfer)
{
    const lmngr_peer *peer = transfer->peer;
    return peer->slices >= WINDOW_SLICES || peer->slice_bytes >= WINDOW_BYTES ||
           (peer->abandoned_puts > 0 && transfer->stage == SENDING &&
            (transfer->remote->facts.is_device || transfer->local->memory.kind != LMNGR_MEMORY_HOST));
}

void lmi_slices_pump(lmngr_peer *peer)
{
    if (peer->is_pumping)
        return;
    peer->is_pumping = true;
    for (lmngr_transfer *transfer; (transfer = TAILQ_FIRST(&peer->ready)) && (!peer->net || !must_wait(transfer));) {
        lmngr_status status = lmi_peer_check(peer);
        if (status == LMNGR_OK && transfer->stage == SENDING && transfer->remote->is_revoked)
            status = lmi_remote_closed(transfer->remote);
        if (status == LMNGR_OK)
            send_next_slice(transfer);
        else
            lmi_transfer_fail(transfer, status);
        lmi_transfer_advance(transfer);
    }
    peer->is_pumping = false;
}

/* A cancelled remote write has ended once a later frame has arrived, so the slice becomes such a frame. */
static void abandon_rma(struct slice *slice, lmngr_remote *remote)
{
    net_rma_cancel(slice->peer->net, &slice->rma);
    remote->rma_slices--;
    slice->is_rma = false;
    slice->kind = HELLO;
    if (send_control(slice) != LMNGR_OK)
        free_slice(slice);
}

void lmi_slices_abandon(lmngr_transfer *transfer)
{
    lmngr_peer *peer = transfer->peer;
    for (struct slice *slice; (slice = LIST_FIRST(&transfer->slices));) {
        LIST_REMOVE(slice, of_transfer);
        slice->transfer = NULL;
        slice->blocks_later_puts = slice->kind == PUT;
        peer->abandoned_puts += slice->blocks_later_puts;
        if (slice->is_rma) {
            abandon_rma(slice, transfer->remote);
            continue;
        }
        if (slice->is_lent)
            net_recall(peer->net, slice);
        else if (slice->kind == GET)
            net_discard(peer->net, slice);
        slice->is_lent = false;
        if (!slice->awaits_reply)
            free_slice(slice);
    }
}
