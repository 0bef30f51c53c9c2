/* Parses a connection's bytes into frames, and delivers a peer's numbered frames once each and in order. */
#include "net/protocol/state.h"

#include <stdlib.h>
#include <string.h>

enum {
    FRAMES_PER_ACK = 256,
    /* Frames that went through the host leave the sender's window unacknowledged, so these are above its bounds. */
    MOST_SPILLED = 4 * NET_WINDOW_BYTES,
    FURTHEST_AHEAD = 1 << 24
};

/* What may come at each stage of a connection. A length of -1 is the user's to choose. */
static const struct {
    enum net_stage stage;
    int header_len;
} rules[NET_KINDS] = {
    [NET_HELLO] = {NET_AWAITS_HELLO, sizeof(struct net_greeting)},
    [NET_CHALLENGE] = {NET_AWAITS_CHALLENGE, sizeof(struct net_greeting) + sizeof(struct net_verdict)},
    [NET_JOIN] = {NET_AWAITS_JOIN, sizeof(struct net_join)},
    [NET_WELCOME] = {NET_AWAITS_WELCOME, sizeof(struct net_verdict)},
    [NET_DATA] = {NET_UP, -1},
    [NET_FENCE] = {NET_UP, sizeof(struct net_fence)},
    [NET_ACK] = {NET_UP, 0},
    [NET_PING] = {NET_UP, 0},
    [NET_CARD] = {NET_UP, sizeof(struct net_card)},
    [NET_BYE] = {NET_UP, 0}};

static bool is_allowed(const struct net_wire *wire, enum net_stage stage)
{
    if (wire->kind == 0 || wire->kind >= NET_KINDS || rules[wire->kind].stage != stage)
        return false;
    return wire->kind == NET_DATA ? wire->header_len <= NET_LONGEST_HEADER && wire->len <= NET_LONGEST_PAYLOAD
                                  : wire->header_len == rules[wire->kind].header_len && wire->len == 0;
}

static bool is_numbered(const struct net_wire *wire)
{
    return wire->kind == NET_DATA || wire->kind == NET_FENCE;
}

static bool is_usable(const struct net_connection *conn)
{
    return conn->loss == LMNGR_OK && (!conn->peer || conn->peer->status == LMNGR_OK);
}

static size_t payload_start(const struct net_connection *conn)
{
    return sizeof conn->wire + conn->wire.header_len;
}

/* ---- Where a payload goes ---- */

static const struct iovec *pieces_of(const struct net_incoming *incoming, size_t *count)
{
    *count = incoming->has_begun ? incoming->arrival.count : 1;
    return incoming->has_begun ? incoming->arrival.pieces : &incoming->spill;
}

/* Moves past `len` bytes, and stores them unless `bytes` is NULL. */
static void fill(struct net_incoming *incoming, const char *bytes, size_t len)
{
    size_t count;
    const struct iovec *pieces = pieces_of(incoming, &count);
    while (len > 0 && incoming->piece < count) {
        const struct iovec *piece = &pieces[incoming->piece];
        size_t part = lmi_min(len, piece->iov_len - incoming->offset);
        if (bytes && part > 0) {
            memcpy((char *)piece->iov_base + incoming->offset, bytes, part);
            bytes += part;
        }
        len -= part;
        if ((incoming->offset += part) == piece->iov_len) {
            incoming->piece++;
            incoming->offset = 0;
        }
    }
}

static void begin(struct net_peer *peer, struct net_incoming *incoming)
{
    incoming->has_begun = true;
    incoming->piece = incoming->offset = 0;
    incoming->arrival = (struct net_arrival){.header = incoming->header,
                                             .header_len = incoming->wire.header_len,
                                             .len = incoming->wire.len,
                                             .pieces = &incoming->arrival.piece,
                                             .count = 1};
    if (incoming->wire.kind == NET_DATA)
        peer->agent->params.handlers->begin(peer, &incoming->arrival);
}

void net_discard(struct net_peer *peer, const void *arg)
{
    for (struct net_incoming *incoming = peer->first_in; incoming; incoming = incoming->next) {
        if (incoming->has_begun && incoming->arrival.arg == arg) {
            incoming->arrival.count = 0;
            incoming->arrival.arg = NULL;
        }
    }
}

/* ---- Delivery ---- */

static size_t spilled_bytes(const struct net_incoming *incoming)
{
    return sizeof *incoming + incoming->wire.header_len + incoming->spill.iov_len;
}

static struct net_incoming *take_first(struct net_peer *peer)
{
    struct net_incoming *incoming = peer->first_in;
    peer->first_in = incoming->next;
    *(incoming->next ? &incoming->next->previous : &peer->last_in) = NULL;
    peer->spilled -= spilled_bytes(incoming);
    return incoming;
}

static void end(struct net_peer *peer, struct net_incoming *incoming, lmngr_status status)
{
    if (incoming->has_begun && incoming->wire.kind == NET_DATA)
        peer->agent->params.handlers->end(peer, &incoming->arrival, status);
    free(incoming->spill.iov_base);
    free(incoming);
}

/* From here on nothing that the peer has posted on that connection can land. */
static void obey_fence(struct net_peer *peer, const struct net_fence *fence)
{
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (conn->network == NET_BY_VERBS && conn->stream->rail == fence->rail && conn->generation <= fence->generation)
            net_lose(conn, LMI_FAIL(LMNGR_ERR_PEER, "%s has closed a connection on rail %u", peer->address.name,
                                    fence->rail));
}

static void deliver_due(struct net_connection *conn)
{
    struct net_peer *peer = conn->peer;
    while (peer->status == LMNGR_OK && peer->first_in && peer->first_in->is_complete &&
           peer->first_in->wire.number == peer->expected) {
        struct net_incoming *incoming = take_first(peer);
        if (!incoming->has_begun) {
            begin(peer, incoming);
            fill(incoming, incoming->spill.iov_base, incoming->spill.iov_len);
        }
        if (incoming->wire.kind == NET_FENCE)
            obey_fence(peer, (const void *)incoming->header);
        peer->expected++;
        conn->owes_ack_now |= (incoming->wire.flags & NET_WIRE_ACK_NOW) != 0;
        end(peer, incoming, LMNGR_OK);
    }
}

void net_end_input(struct net_peer *peer)
{
    while (peer->first_in)
        end(peer, take_first(peer), net_peer_status(peer));
}

/* A second copy takes over from an unfinished first, whose connection then writes no more of it. */
static struct net_incoming *take_over(struct net_connection *conn, struct net_incoming *first)
{
    if (first->is_complete)
        return NULL;
    if (first->wire.len != conn->wire.len) {
        net_reject(conn, "two frames with one number");
        return NULL;
    }
    if (first->conn)
        first->conn->incoming = NULL;
    first->conn = conn;
    first->piece = first->offset = 0;
    return first;
}

static bool make_spill(struct net_connection *conn, struct net_incoming *incoming)
{
    if (incoming->wire.len == 0 || (incoming->spill.iov_base = malloc(incoming->wire.len))) {
        incoming->spill.iov_len = incoming->wire.len;
        return true;
    }
    net_lose(conn, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a frame of %u bytes; free some", incoming->wire.len));
    return false;
}

/* Enters a numbered frame whose header is whole. Gives the frame that its payload belongs to, if any does. */
static struct net_incoming *enter(struct net_connection *conn, struct net_incoming *incoming)
{
    struct net_peer *peer = conn->peer;
    uint32_t number = incoming->wire.number;
    bool is_due = number == peer->expected || incoming->wire.flags & NET_WIRE_EARLY;
    if (net_is_before(number, peer->expected))
        return NULL;
    if (number - peer->expected > FURTHEST_AHEAD || peer->spilled > MOST_SPILLED) {
        net_reject(conn, "frames far beyond its window");
        return NULL;
    }
    struct net_incoming *before = peer->last_in;
    while (before && net_is_before(number, before->wire.number))
        before = before->previous;
    if (before && before->wire.number == number)
        return take_over(conn, before);
    if (!is_due && !make_spill(conn, incoming))
        return NULL;
    incoming->previous = before;
    incoming->next = before ? before->next : peer->first_in;
    *(before ? &before->next : &peer->first_in) = incoming;
    *(incoming->next ? &incoming->next->previous : &peer->last_in) = incoming;
    incoming->conn = conn;
    peer->spilled += spilled_bytes(incoming);
    if (is_due)
        begin(peer, incoming);
    return incoming;
}

/* ---- Parsing ---- */

static void take_wire(struct net_connection *conn)
{
    if (!is_allowed(&conn->wire, conn->stage)) {
        net_reject(conn, "a frame of the wrong kind or length");
        return;
    }
    if (conn->stage == NET_UP)
        net_take_acknowledgement(conn, &conn->wire);
    if ((conn->incoming = malloc(sizeof *conn->incoming + conn->wire.header_len)))
        *conn->incoming = (struct net_incoming){.wire = conn->wire};
    else
        net_lose(conn, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a frame's header; free some"));
}

static void take_header(struct net_connection *conn)
{
    struct net_incoming *incoming = conn->incoming;
    conn->incoming = NULL;
    if (is_numbered(&conn->wire))
        conn->incoming = enter(conn, incoming);
    else if (conn->wire.kind != NET_ACK && conn->wire.kind != NET_PING)
        conn->agent->take_control(conn, &conn->wire, incoming->header);
    if (conn->incoming != incoming)
        free(incoming);
}

static void finish_frame(struct net_connection *conn)
{
    struct net_incoming *incoming = conn->incoming;
    conn->have = 0;
    conn->incoming = NULL;
    conn->owes_ack |= is_numbered(&conn->wire);
    conn->owes_ack_now |= conn->wire.kind == NET_PING || conn->wire.flags & NET_WIRE_ACK_NOW ||
                          (is_numbered(&conn->wire) && ++conn->owed_frames >= FRAMES_PER_ACK);
    if (!incoming)
        return;
    incoming->conn = NULL;
    incoming->is_complete = true;
    deliver_due(conn);
}

static void note_input(struct net_connection *conn)
{
    if (!conn->peer)
        return;
    /* A slow rail shows that it lives by acknowledging part of a frame. */
    conn->owes_ack |= conn->have > 0;
    conn->peer->heard_rail = conn->stream->rail;
    conn->peer->wants_ticks = true;
    net_mark(conn->peer);
}

/* Takes bytes up to the next boundary within the frame, and counts them. */
static size_t take(struct net_connection *conn, const char *bytes, size_t len)
{
    size_t have = conn->have;
    if (have < sizeof conn->wire) {
        len = lmi_min(len, sizeof conn->wire - have);
        memcpy((char *)&conn->wire + have, bytes, len);
    } else if (have < payload_start(conn) && conn->incoming) {
        len = lmi_min(len, payload_start(conn) - have);
        memcpy(conn->incoming->header + have - sizeof conn->wire, bytes, len);
    } else {
        len = lmi_min(len, payload_start(conn) + conn->wire.len - have);
        if (conn->incoming)
            fill(conn->incoming, bytes, len);
    }
    conn->received += len;
    conn->have += len;
    if (conn->have == sizeof conn->wire)
        take_wire(conn);
    if (conn->have == payload_start(conn) && conn->incoming && is_usable(conn))
        take_header(conn);
    if (conn->have == payload_start(conn) + conn->wire.len && is_usable(conn))
        finish_frame(conn);
    return len;
}

void net_input(struct net_connection *conn, const char *bytes, size_t len)
{
    for (size_t done = 0; done < len && is_usable(conn);)
        done += take(conn, bytes + done, len - done);
    note_input(conn);
}

size_t net_input_room(const struct net_connection *conn, struct iovec *room, size_t most)
{
    const struct net_incoming *incoming = conn->incoming;
    if (!incoming || !incoming->conn || !is_usable(conn))
        return 0;
    size_t count, listed = 0, left = payload_start(conn) + conn->wire.len - conn->have, offset = incoming->offset;
    const struct iovec *pieces = pieces_of(incoming, &count);
    for (size_t i = incoming->piece; i < count && listed < most && left > 0; i++, offset = 0) {
        room[listed] = (struct iovec){(char *)pieces[i].iov_base + offset, lmi_min(pieces[i].iov_len - offset, left)};
        left -= room[listed].iov_len;
        listed += room[listed].iov_len > 0;
    }
    return listed;
}

void net_input_placed(struct net_connection *conn, size_t len)
{
    fill(conn->incoming, NULL, len);
    conn->received += len;
    if ((conn->have += len) == payload_start(conn) + conn->wire.len)
        finish_frame(conn);
    note_input(conn);
}

void net_reclaim_input(struct net_connection *conn)
{
    if (conn->incoming && conn->incoming->conn)
        conn->incoming->conn = NULL;
    else
        free(conn->incoming);
}
