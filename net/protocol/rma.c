/* Stripes remote reads and writes over the rails. A rail takes the next stripe when it has room, so a slow one takes
 * few. */
#include "net/protocol/state.h"

enum { STRIPE = 256 << 10 };

bool net_has_rma(const struct net_peer *peer)
{
    return peer->status == LMNGR_OK && peer->route && net_driver_of(peer->route)->access;
}

void net_rma(struct net_peer *peer, struct net_rma *rma)
{
    *(peer->first_rma ? &peer->last_rma->next : &peer->first_rma) = rma;
    peer->last_rma = rma;
    peer->wants_ticks = true;
    net_mark(peer);
}

static bool has_stripes_left(struct net_rma *rma)
{
    while (rma->block < rma->count && rma->offset == rma->blocks[rma->block].len) {
        rma->block++;
        rma->offset = 0;
    }
    return rma->block < rma->count && !rma->has_failed;
}

static bool post_stripe(struct net_connection *conn, struct net_rma *rma)
{
    const struct net_block *block = &rma->blocks[rma->block];
    struct net_access access = {.writes = rma->writes,
                                .local = block->local + rma->offset,
                                .remote = block->remote + rma->offset,
                                .len = lmi_min(block->len - rma->offset, STRIPE),
                                .local_key = rma->local_key.rails[conn->stream->rail],
                                .remote_key = rma->remote_key.rails[conn->stream->rail],
                                .token = rma};
    if (!net_driver_of(conn)->access(conn->stream, &access))
        return false;
    rma->offset += access.len;
    rma->unflushed |= (unsigned)rma->writes << conn->stream->rail;
    rma->last_written = access.remote;
    rma->in_flight++;
    return true;
}

/* False once no rail has room. */
static bool post_stripes(struct net_peer *peer, struct net_rma *rma)
{
    for (bool has_posted = true; has_posted;) {
        has_posted = false;
        rma->has_failed |= !net_has_rma(peer) && has_stripes_left(rma);
        for (struct net_connection *conn = peer->conns; conn; conn = conn->next) {
            if (!has_stripes_left(rma))
                return true;
            if (net_is_up(conn) && net_driver_of(conn)->access && (!rma->keeps_to_home_rail || conn == peer->route))
                has_posted |= post_stripe(conn, rma);
        }
    }
    return !has_stripes_left(rma);
}

/* A write is complete when the far adapter has it, but a frame on another rail could still reach memory first. */
static void post_flushes(const struct net_peer *peer, struct net_rma *rma)
{
    for (unsigned rail = 0; rail < NET_MOST_RAILS && !rma->has_failed; rail++) {
        struct net_connection *conn = peer->paths[NET_BY_VERBS][rail].conn;
        if (!(rma->unflushed >> rail & 1))
            continue;
        struct net_access access = {.is_flush = true,
                                    .remote = rma->last_written,
                                    .len = 1,
                                    .remote_key = rma->remote_key.rails[rail],
                                    .token = rma};
        rma->has_failed = !conn;
        if (conn && net_driver_of(conn)->access(conn->stream, &access)) {
            rma->unflushed &= ~(1U << rail);
            rma->in_flight++;
        }
    }
}

static bool is_over(struct net_rma *rma)
{
    return rma->in_flight == 0 && !has_stripes_left(rma) && (rma->unflushed == 0 || rma->has_failed);
}

void net_rma_finished(struct net_connection *conn, struct net_rma *rma, bool succeeded)
{
    rma->in_flight--;
    rma->has_failed |= !succeeded;
    net_mark(conn->peer);
}

static void unlink_rma(struct net_peer *peer, const struct net_rma *rma)
{
    struct net_rma *before = NULL;
    for (struct net_rma *it = peer->first_rma; it != rma; it = it->next)
        before = it;
    *(before ? &before->next : &peer->first_rma) = rma->next;
    peer->last_rma = peer->last_rma == rma ? before : peer->last_rma;
}

void net_advance_rma(struct net_peer *peer)
{
    for (struct net_rma *rma = peer->first_rma; rma && post_stripes(peer, rma); rma = rma->next)
        post_flushes(peer, rma);
    for (struct net_rma *rma; (rma = peer->first_rma) && is_over(rma);) {
        unlink_rma(peer, rma);
        lmngr_status status = rma->has_failed ? net_peer_status(peer) : LMNGR_OK;
        rma->done(rma->arg, rma->has_failed && status == LMNGR_OK ? LMNGR_ERR_UNSUPPORTED : status);
    }
}

void net_rma_cancel(struct net_peer *peer, struct net_rma *rma)
{
    for (struct net_connection *conn = peer->conns; conn && rma->in_flight > 0; conn = conn->next)
        if (net_is_up(conn) && net_driver_of(conn)->access)
            net_drop(conn);
    unlink_rma(peer, rma);
    net_mark(peer);
}
