/* Setting up, which is the same on both sides, and the socket between them. */
#include "transfer.h"
#include <err.h>
#include <errno.h>
#include <sys/socket.h>

void peer_tell(const struct peer *peer, const void *message, size_t len)
{
    if (send(peer->socket, message, len, MSG_NOSIGNAL) < 0)
        err(EXIT_FAILURE, "the other side has gone");
}

bool peer_hear(const struct peer *peer, void *message, size_t len, int flags)
{
    ssize_t got = recv(peer->socket, message, len, flags);
    if (got < 0 && errno == EAGAIN)
        return false;
    if (got != (ssize_t)len)
        errx(EXIT_FAILURE, "the other side has gone");
    return true;
}

struct peer peer_open(int socket)
{
    struct peer peer = {.socket = socket};
    lmngr_params params = {.struct_size = sizeof params, .block_size = BLOCK_BYTES, .list_size = BLOCKS};
    check(lmngr_nc_open_devices(NULL, peer.ncs, MOST_RAILS, &peer.rails));
    check(lmngr_create(&params, &peer.pool));
    for (size_t rail = 0; rail < peer.rails; rail++) {
        check(lmngr_append_nc(peer.pool, peer.ncs[rail]));
        struct link_address theirs;
        peer.ends[rail] = link_end_open(lmngr_nc_pd(peer.ncs[rail]), BLOCKS);
        peer_tell(&peer, &peer.ends[rail].address, sizeof theirs);
        peer_hear(&peer, &theirs, sizeof theirs, 0);
        link_end_connect(&peer.ends[rail], &theirs);
    }
    return peer;
}

void peer_close(struct peer *peer)
{
    check(lmngr_destroy(peer->pool));
    for (size_t rail = 0; rail < peer->rails; rail++) {
        link_end_close(peer->ends[rail].qp);
        check(lmngr_nc_destroy(peer->ncs[rail]));
    }
}
