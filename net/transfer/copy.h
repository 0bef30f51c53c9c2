/* The two ways of moving blocks within a host. The caller is inside the gate; see gates.h. */
#ifndef NET_TRANSFER_COPY_H
#define NET_TRANSFER_COPY_H

#include "net/net.h"
#include "net/transfer/gates.h"

struct copy {
    bool writes;
    bool streams; /* its stores bypass the caches */
    char *local;
    uintptr_t remote;               /* in our mapping, or else in the owner's address space */
    const struct net_block *blocks; /* offsets from those two; at most SLICE_BLOCKS */
    size_t count;
    _Atomic uint64_t *gate;
    uint32_t generation;
};

/* Whether a copy whose thread is stopped looks at its gate again before it moves another byte. */
bool lmi_copies_restart(void);

/* False if the gate was revoked meanwhile. */
bool lmi_copy_mapped(const struct copy *copy);

/* False, with errno, if the gate was revoked, or the kernel refused or moved only a part. */
bool lmi_copy_single(const struct copy *copy, pid_t owner);

#endif
