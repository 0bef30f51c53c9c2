/* What a rank may take of its node's adapters and memory, and how long it waits, as functions of plain numbers.
 * It needs no RDMA header, so that lmcoll-scale can apply it to machines that are only imagined. */
#ifndef NET_VERBS_BOUNDS_H
#define NET_VERBS_BOUNDS_H

#include "lmngr/core/base.h"

enum {
    VERBS_NODE_QPS = 16384,    /* the default of LMNGR_VERBS_MAX_QPS */
    VERBS_QP_BYTES = 32 << 10, /* an estimate of what an adapter pins for one queue pair */
    VERBS_BLOCK = 8192,        /* of a buffer, and so of a packet */
    VERBS_BLOCK_STEP = 32,     /* buffers are added so many at a time */
    VERBS_MOST_BLOCKS = 1024   /* to send from, and to receive into on each rail */
};

/* A node's ranks share half of anything equally. The other half is its first rank's, which talks for the node. */
static inline size_t verbs_share(size_t total, int node_ranks, int local_rank)
{
    return total / 2 / (size_t)node_ranks + (local_rank == 0 ? total / 2 : 0);
}

/* Queue pairs for a node's ranks on one adapter. Three quarters of the device's are left to the host and other jobs. */
static inline size_t verbs_node_qps(size_t device_max_qp, size_t option)
{
    return lmi_min(device_max_qp / 4, option);
}

/* Peers that a rank connects to; another transport reaches the rest. A first rank has two neighbours in any case. */
static inline size_t verbs_max_peers(size_t node_qps, unsigned ports_of_adapter, int node_ranks, int local_rank)
{
    return lmi_max(verbs_share(node_qps, node_ranks, local_rank) / ports_of_adapter, local_rank == 0 ? 2 : 0);
}

/* Receive buffers on each rail: two for each peer. As many may be needed to send from. */
static inline size_t verbs_blocks(size_t peers)
{
    return lmi_min(lmi_align_up(2 * lmi_min(peers, VERBS_MOST_BLOCKS) + 1, VERBS_BLOCK_STEP), VERBS_MOST_BLOCKS);
}

/* What a rank with network work pins at rest; any other pins nothing. Long messages add their own buffers. */
static inline size_t verbs_pinned_bytes(unsigned rails, size_t peers)
{
    return rails * (2 * verbs_blocks(peers) * VERBS_BLOCK + peers * VERBS_QP_BYTES);
}

/* How long a sender that found no receive buffer waits, coded as min_rnr_timer: from 0.16 ms among a few senders to
 * 10 ms among thousands. The time doubles with every second code. */
static inline uint8_t verbs_backoff_code(size_t senders)
{
    uint8_t code = 8;
    for (size_t most = 32; most < senders && code < 20; most *= 2)
        code += 2;
    return code;
}

#endif
