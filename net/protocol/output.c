/* Numbers frames, stripes them over a peer's connections, and keeps them until they are acknowledged. */
#include "net/protocol/state.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A longer payload is copied after the attempt to write it, while the peer is already reading. */
    LONGEST_COPIED_FIRST = 1024,
    SHORTEST_STRIPE = 32 << 10,
    LONGEST_BATCH = 4 << 20,
    USUAL_NS_PER_KIB = 1000
};

#define REMEASURE_NS NET_SECOND

static bool is_numbered(const struct net_frame *frame)
{
    return frame->wire->kind == NET_DATA || frame->wire->kind == NET_FENCE;
}

/* It has room for `count` more pieces, and for `room` bytes straight after the header. */
static struct net_frame *make_frame(enum net_kind kind, const void *header, size_t header_len, size_t count,
                                    size_t room)
{
    size_t front = sizeof(struct net_wire) + header_len;
    struct net_frame *frame = malloc(sizeof *frame + (1 + count) * sizeof(struct iovec) + front + room);
    if (!frame) {
        lmi_set_error("no memory for a frame of %zu bytes; free some", front + room);
        return NULL;
    }
    *frame = (struct net_frame){.len = front, .wire = (struct net_wire *)(frame->pieces + 1 + count), .count = 1};
    *frame->wire = (struct net_wire){.kind = (uint8_t)kind, .header_len = (uint16_t)header_len};
    if (header_len > 0)
        memcpy(frame->wire + 1, header, header_len);
    frame->pieces[0] = (struct iovec){frame->wire, front};
    return frame;
}

/* ---- One connection ---- */

static void enqueue(struct net_connection *conn, struct net_frame *frame)
{
    frame->wire->expected = conn->peer ? conn->peer->expected : 0;
    frame->wire->received = (uint32_t)conn->received;
    conn->owes_ack = conn->owes_ack_now = false;
    conn->owed_frames = conn->owed_ticks = 0;
    frame->conn = conn;
    frame->next_out = NULL;
    frame->end = conn->queued += frame->len;
    if (is_numbered(frame) || frame->wire->kind == NET_PING)
        conn->awaited = frame->end;
    *(conn->first_out ? &conn->last_out->next_out : &conn->first_out) = frame;
    conn->last_out = frame;
}

static size_t list_unwritten(const struct net_connection *conn, struct iovec *batch, size_t *len)
{
    size_t count = 0, skip = conn->written - (conn->first_out->end - conn->first_out->len);
    *len = 0;
    for (const struct net_frame *frame = conn->first_out; frame && *len < LONGEST_BATCH; frame = frame->next_out) {
        for (const struct iovec *piece = frame->pieces; piece < frame->pieces + frame->count; piece++) {
            if (skip >= piece->iov_len) {
                skip -= piece->iov_len;
                continue;
            }
            if (count == NET_MOST_PIECES)
                return count;
            batch[count++] = (struct iovec){(char *)piece->iov_base + skip, piece->iov_len - skip};
            *len += piece->iov_len - skip;
            skip = 0;
        }
    }
    return count;
}

void net_flush(struct net_connection *conn)
{
    while (conn->first_out && !conn->is_blocked && conn->loss == LMNGR_OK) {
        size_t len, count = list_unwritten(conn, conn->agent->batch, &len);
        size_t taken = net_driver_of(conn)->write(conn->stream, conn->agent->batch, count);
        conn->written += taken;
        conn->is_blocked = taken < len;
        for (struct net_frame *frame; (frame = conn->first_out) && frame->end <= conn->written;) {
            conn->first_out = frame->next_out;
            if (!is_numbered(frame))
                free(frame);
        }
    }
}

void net_send_control(struct net_connection *conn, enum net_kind kind, const void *header, size_t len)
{
    struct net_frame *frame = make_frame(kind, header, len, 0, 0);
    if (!frame) {
        net_lose(conn, LMNGR_ERR_NOMEM);
        return;
    }
    enqueue(conn, frame);
    net_flush(conn);
}

void net_reclaim_output(struct net_connection *conn)
{
    for (struct net_frame *frame; (frame = conn->first_out);) {
        conn->first_out = frame->next_out;
        if (!is_numbered(frame))
            free(frame);
    }
    if (!conn->peer)
        return;
    for (struct net_frame *frame = conn->peer->first; frame; frame = frame->next)
        frame->conn = frame->conn == conn ? NULL : frame->conn;
    conn->peer->unassigned = conn->peer->first;
}

/* ---- Rails ---- */

static uint64_t ns_per_kib(const struct net_connection *conn)
{
    return net_path_of(conn)->ns_per_kib ? net_path_of(conn)->ns_per_kib : USUAL_NS_PER_KIB;
}

/* Short frames keep to the home rail, unless another is far faster. */
static uint64_t reluctance(const struct net_connection *conn)
{
    const struct net_network *network = conn->stream->network;
    return ns_per_kib(conn) * (conn->stream->rail == network->home_rail ? 1 : 4) + conn->stream->rail;
}

void net_choose_route(struct net_peer *peer)
{
    peer->route = NULL;
    peer->route_rails = 0;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next) {
        if (!net_is_up(conn) || !(peer->agent->routes & net_transport_of(conn->network)) ||
            (peer->route && conn->network > peer->route->network))
            continue;
        bool is_better_network = !peer->route || conn->network < peer->route->network;
        peer->route_rails = is_better_network ? 1 : peer->route_rails + 1;
        if (is_better_network || reluctance(conn) < reluctance(peer->route))
            peer->route = conn;
    }
}

/* The rail on which the frame would arrive first. One that has been passed over for long is measured again. */
static struct net_connection *choose_stripe(const struct net_peer *peer, size_t len, uint64_t now_ns)
{
    struct net_connection *best = peer->route;
    uint64_t best_ns = UINT64_MAX;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next) {
        if (!net_is_up(conn) || conn->network != peer->route->network)
            continue;
        bool is_stale = !conn->sample_to && now_ns - net_path_of(conn)->measured_ns > REMEASURE_NS;
        uint64_t ns = is_stale ? 0 : (conn->queued - conn->confirmed + len) * ns_per_kib(conn);
        if (ns < best_ns) {
            best = conn;
            best_ns = ns;
        }
    }
    return best;
}

static void send_stripe(const struct net_peer *peer, struct net_frame *frame)
{
    uint64_t now_ns = lmi_now_ns();
    struct net_connection *conn = choose_stripe(peer, frame->len, now_ns);
    frame->wire->flags |= NET_WIRE_ACK_NOW;
    enqueue(conn, frame);
    if (!conn->sample_to) {
        conn->sample_from = conn->confirmed;
        conn->sample_to = frame->end;
        conn->sample_ns = now_ns;
    }
}

/* A late receiver makes a rail look slow, so one sample can only double the estimate. */
static void take_sample(struct net_connection *conn)
{
    struct net_path *path = net_path_of(conn);
    path->measured_ns = lmi_now_ns();
    uint64_t old = path->ns_per_kib;
    uint64_t sample = (path->measured_ns - conn->sample_ns) * 1024 / (conn->confirmed - conn->sample_from);
    path->ns_per_kib = (uint32_t)lmi_min(1 + (old ? (old + lmi_min(sample, 3 * old)) / 2 : sample), INT32_MAX);
    conn->sample_from = conn->confirmed;
    conn->sample_to = conn->queued - conn->confirmed >= SHORTEST_STRIPE ? conn->awaited : 0;
    conn->sample_ns = path->measured_ns;
    net_choose_route(conn->peer);
}

void net_take_acknowledgement(struct net_connection *conn, const struct net_wire *wire)
{
    struct net_peer *peer = conn->peer;
    uint64_t confirmed = conn->confirmed + (uint32_t)(wire->received - (uint32_t)conn->confirmed);
    if (confirmed > conn->written || net_is_before(peer->next_number, wire->expected)) {
        net_reject(conn, "an acknowledgement of what it cannot have had");
        return;
    }
    conn->confirmed = confirmed;
    if (conn->sample_to > conn->sample_from && confirmed >= conn->sample_to)
        take_sample(conn);
    if (net_is_before(peer->acknowledged, wire->expected))
        peer->acknowledged = wire->expected;
}

/* ---- A peer's frames ---- */

static bool is_acknowledged(const struct net_peer *peer, const struct net_frame *frame)
{
    return net_is_before(frame->wire->number, peer->acknowledged);
}

static void assign_frames(struct net_peer *peer)
{
    for (struct net_frame *frame; peer->route && (frame = peer->unassigned); peer->unassigned = frame->next) {
        if (frame->conn || is_acknowledged(peer, frame))
            continue;
        if (!frame->is_in_window && (peer->window_bytes >= NET_WINDOW_BYTES ||
                                     frame->wire->number - peer->first->wire->number >= NET_WINDOW_FRAMES))
            return;
        peer->window_bytes += frame->is_in_window ? 0 : frame->len;
        frame->is_in_window = true;
        if (peer->route_rails > 1 && frame->len >= SHORTEST_STRIPE)
            send_stripe(peer, frame);
        else
            enqueue(peer->route, frame);
    }
}

static void flush_all(const struct net_peer *peer)
{
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        net_flush(conn);
}

/* The host moves what it was given only while it is called, and the thread may not call it. */
static bool has_left(const struct net_frame *frame)
{
    const struct net_connection *conn = frame->conn;
    return conn && frame->end + (conn->network == NET_BY_HOST ? conn->stream->pending : 0) <= conn->written;
}

static void note_departures(struct net_peer *peer)
{
    for (struct net_frame *frame; (frame = peer->first_unsent) && (has_left(frame) || is_acknowledged(peer, frame));) {
        peer->first_unsent = frame->next;
        peer->left++;
    }
}

bool net_has_left(const struct net_peer *peer, uint32_t number)
{
    return net_is_before(number, peer->left);
}

static void release_first(struct net_peer *peer, lmngr_status status)
{
    struct net_frame *frame = peer->first;
    peer->first = frame->next;
    peer->unassigned = peer->unassigned == frame ? frame->next : peer->unassigned;
    peer->first_unsent = peer->first_unsent == frame ? frame->next : peer->first_unsent;
    peer->window_bytes -= frame->is_in_window ? frame->len : 0;
    if (frame->done)
        frame->done(frame->arg, status);
    free(frame->recalled);
    free(frame);
}

/* A frame that was sent twice may be acknowledged while its second copy is still being written. */
static bool is_finished(const struct net_peer *peer, const struct net_frame *frame)
{
    if (!frame->conn)
        return is_acknowledged(peer, frame);
    return has_left(frame) && (frame->conn->network == NET_BY_HOST || is_acknowledged(peer, frame));
}

static void release_finished(struct net_peer *peer)
{
    note_departures(peer);
    while (peer->first && peer->first != peer->first_unsent && is_finished(peer, peer->first))
        release_first(peer, LMNGR_OK);
}

void net_advance_output(struct net_peer *peer)
{
    release_finished(peer);
    assign_frames(peer);
    flush_all(peer);
    release_finished(peer);
    /* What was released may have opened the window. */
    if (peer->unassigned && peer->route && peer->unassigned == peer->first)
        net_mark(peer);
}

void net_end_output(struct net_peer *peer)
{
    release_finished(peer);
    while (peer->first)
        release_first(peer, net_peer_status(peer));
}

static void add_numbered(struct net_peer *peer, struct net_frame *frame)
{
    frame->wire->number = peer->next_number++;
    *(peer->first ? &peer->last->next : &peer->first) = frame;
    peer->last = frame;
    peer->unassigned = peer->unassigned ? peer->unassigned : frame;
    peer->first_unsent = peer->first_unsent ? peer->first_unsent : frame;
    peer->wants_calls |= !peer->has_sent || !peer->route;
    peer->has_sent = peer->wants_ticks = true;
    net_mark(peer);
}

static void copy_payload(struct net_frame *frame, char *copy)
{
    net_gather(copy, frame->wire->len, frame->pieces + 1, frame->count - 1, 0);
    frame->pieces[1] = (struct iovec){copy, frame->wire->len};
    frame->count = 2;
}

lmngr_status net_send(struct net_peer *peer, const struct net_frame_params *params, uint32_t *number)
{
    NET_TRY(net_peer_status(peer));
    size_t len = net_total(params->pieces, params->count);
    if (params->header_len > NET_LONGEST_HEADER || len > NET_LONGEST_PAYLOAD || params->count > NET_MOST_PIECES)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a frame may have a header of %d bytes, and %d pieces of %d bytes in all",
                        NET_LONGEST_HEADER, NET_MOST_PIECES, NET_LONGEST_PAYLOAD);
    bool copies_first = len == 0 || (!params->done && len <= LONGEST_COPIED_FIRST);
    struct net_frame *frame = make_frame(NET_DATA, params->header, params->header_len, copies_first ? 0 : params->count,
                                         params->done ? 0 : len);
    if (!frame)
        return LMNGR_ERR_NOMEM;
    char *room = (char *)frame->wire + frame->len;
    frame->len += len;
    frame->wire->len = (uint32_t)len;
    frame->wire->flags = (params->flags & NET_BEGINS_EARLY ? NET_WIRE_EARLY : 0) |
                         (params->done && !(params->flags & NET_UNHURRIED) ? NET_WIRE_ACK_NOW : 0);
    frame->done = params->done;
    frame->arg = params->arg;
    if (copies_first) {
        frame->pieces[0].iov_len += net_gather(room, len, params->pieces, params->count, 0);
    } else {
        memcpy(frame->pieces + 1, params->pieces, params->count * sizeof *params->pieces);
        frame->count += params->count;
    }
    add_numbered(peer, frame);
    if (number)
        *number = frame->wire->number;
    if (!(params->flags & NET_MORE)) {
        assign_frames(peer);
        flush_all(peer);
        note_departures(peer);
    }
    /* The host loses nothing, so what it has taken is never needed again. */
    bool is_safe = frame->conn && frame->conn->network == NET_BY_HOST && frame->end <= frame->conn->written;
    if (!params->done && !copies_first && !is_safe)
        copy_payload(frame, room);
    return LMNGR_OK;
}

void net_send_fence(struct net_peer *peer, struct net_fence fence)
{
    struct net_frame *frame = make_frame(NET_FENCE, &fence, sizeof fence, 0, 0);
    if (frame)
        add_numbered(peer, frame);
    else
        net_fail(peer, LMNGR_ERR_NOMEM);
}

void net_recall(struct net_peer *peer, const void *arg)
{
    for (struct net_frame *frame = peer->first; frame; frame = frame->next) {
        if (!frame->done || frame->arg != arg)
            continue;
        frame->done = NULL;
        if (frame->count == 1 || peer->status != LMNGR_OK)
            continue;
        if ((frame->recalled = malloc(frame->wire->len)))
            copy_payload(frame, frame->recalled);
        else
            net_fail(peer, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to finish a frame to %s", peer->address.name));
    }
}
