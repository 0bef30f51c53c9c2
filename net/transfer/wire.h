/* What the agents of transfers send each other. A change here needs a new NET_LAYOUT.
 *
 * An initiator's HELLO, OPEN, PUT, GET and NOTIFY each get one REPLY, in order. The other frames get none, except that
 * REVOKED answers REVOKE once the initiator's remote reads and writes have ended. */
#ifndef NET_TRANSFER_WIRE_H
#define NET_TRANSFER_WIRE_H

#include "net/net.h"
#include <lmngr/shm.h>

enum frame_kind { HELLO = 1, OPEN, PUT, GET, NOTIFY, REPLY, CLOSE, REVOKE, REVOKED, CREDIT };

enum {
    SLICE_BLOCKS = NET_MOST_PIECES, /* which is also the most that one single copy takes */
    SLICE_BYTES = 1 << 20,
    MOST_EXTENTS = 512,
    UNREAD_BYTES = 16 << 20 /* of one peer's notifications */
};

/* The secret is random, so a descriptor opens no later region that has the same id. */
struct region_name {
    uint64_t id, secret;
};

struct descriptor {
    uint64_t layout, agent;
    struct region_name name;
    uint64_t checksum;
};

/* Starts every header. */
struct frame {
    uint32_t kind;
    int32_t status; /* of a REPLY */
    uint64_t value; /* the initiator's id for the region in OPEN, CLOSE, REVOKE and REVOKED; bytes in CREDIT */
    struct region_name name;
};

/* These follow the frame in a PUT or a GET. The bytes are the payload of the PUT, or of the GET's REPLY. */
struct span {
    uint64_t offset, len;
};

struct open_frame {
    struct frame frame;
    uint64_t node;        /* equal for agents that may share memory; 0 for one that will not */
    lmngr_shm_key beacon; /* shows whether the initiator's process lives */
    uint64_t is_restartable;
};

/* A part of a region that has one registration on each rail. */
struct extent {
    uint64_t end; /* its offset in the region; it starts where the one before ends */
    struct net_key key;
};

/* The REPLY to an OPEN, which its extents follow. */
struct opened_frame {
    struct frame frame;
    uint64_t addr, len, capacity;
    uint32_t flags, is_device;
    /* For an initiator on the same host; see gates.h. A key whose len is 0 is absent. */
    lmngr_shm_key gates, memory;
    uint64_t memory_offset;
    uint32_t gate, generation;
};

static inline uint64_t descriptor_checksum(const struct descriptor *descriptor)
{
    const uint64_t words[] = {descriptor->layout, descriptor->agent, descriptor->name.id, descriptor->name.secret};
    return net_proof(&(struct net_secret){{0}}, words, LMI_COUNT(words));
}

static inline size_t notification_cost(size_t len)
{
    return lmi_max(len, 256);
}

#endif
