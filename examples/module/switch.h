/* A stand-in for a switch that reduces: a process that reads and writes registered memory, as a device would.
 *
 * It listens on the Unix socket that SWITCH_SOCKET names. A connection is one registration or one member of a group,
 * for as long as it stays open. Each request gets one reply. */
#ifndef SWITCH_H
#define SWITCH_H

#include <stdint.h>

enum { SWITCH_MOST_MEMBERS = 64 };

struct switch_request {
    enum {
        SWITCH_REGISTER, /* `len` bytes at `offset` of the descriptor that comes with it; the reply has their key */
        SWITCH_ENTER,    /* from now on this connection is members[0] of `job` */
        SWITCH_SUM       /* once all `members` ask, each one's `len` bytes at `offset` of `key` become their sum */
    } kind;
    enum { SWITCH_DOUBLE, SWITCH_INT64 } type;
    uint64_t job, key, offset, len, size;
    uint64_t members[SWITCH_MOST_MEMBERS];
};

struct switch_reply {
    int error; /* 0 or an errno */
    uint32_t key;
};

/* Serves the listening socket for ever. */
_Noreturn void switch_serve(int listener);

#endif
