/* A small transfer engine. The receiver publishes its pool's keys once, and then grants blocks. The sender fills each
 * with an RDMA write and says so. Only those few words go over a socket. */
#ifndef EXAMPLE_TRANSFER_H
#define EXAMPLE_TRANSFER_H

#include "../pool/check.h"
#include "../pool/link.h"
#include <lmngr/verbs.h>

enum { MOST_RAILS = 2, BLOCKS = 8, BLOCK_BYTES = 64 * 1024 };

/* What the two sides both have: a connection on each rail, and a pool that is registered with every rail. */
struct peer {
    int socket;
    size_t rails;
    lmngr_nc *ncs[MOST_RAILS];
    struct link_end ends[MOST_RAILS];
    lmngr_pool *pool;
};

/* By rail, and then by the region's index. A region has at least one block. */
struct keys {
    struct {
        uint64_t addr, key;
    } regions[MOST_RAILS][BLOCKS];
};

struct grant {
    size_t block, rail, region, offset;
};

/* The block holds `len` bytes of the file, from `start`. A `len` of 0 ends the transfer. */
struct notice {
    size_t block, start, len;
};

/* Everything here ends the program, with a message, on failure. */
struct peer peer_open(int socket);
void peer_close(struct peer *peer);
void peer_tell(const struct peer *peer, const void *message, size_t len);
/* `flags` are recv()'s. False if MSG_DONTWAIT finds nothing. */
bool peer_hear(const struct peer *peer, void *message, size_t len, int flags);

void send_file(struct peer *peer, int file, size_t size, bool mapped);
void receive_file(struct peer *peer, int file);

#endif
