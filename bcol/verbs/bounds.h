/* What a rank may take of its node's adapters and memory, and how long it waits, as functions of plain numbers.
 * It needs no RDMA header, so that lmcoll-scale can apply it to machines that are only imagined. */
#ifndef BCOL_VERBS_BOUNDS_H
#define BCOL_VERBS_BOUNDS_H

#include "lmngr/core/base.h"

enum {
    VERBS_NODE_QPS = 16384,    /* the default of LMNGR_VERBS_MAX_QPS */
    VERBS_QP_BYTES = 16 << 10, /* an estimate of what an adapter pins for one queue pair */
    VERBS_MAX_SLOT = 8192,
    VERBS_FIRST_RECEIVES = 20, /* on each rail, in the team's pool */
    VERBS_RECEIVE_STEP = 32,
    VERBS_MAX_RECEIVES = VERBS_FIRST_RECEIVES + 32 * VERBS_RECEIVE_STEP,
    VERBS_LETTER_BYTES = 296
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

/* Peers that a rank connects to; the host's network reaches the rest. A first rank has two neighbours in any case. */
static inline size_t verbs_max_peers(size_t node_qps, unsigned ports_of_adapter, int node_ranks, int local_rank)
{
    size_t share = verbs_share(node_qps, node_ranks, local_rank);
    return lmi_max(share ? (share - 1) / ports_of_adapter : 0, local_rank == 0 ? 2 : 0);
}

/* What a rank with network work has on an adapter: one for each peer and port, and one for datagrams. */
static inline size_t verbs_qps(size_t peers, unsigned ports_of_adapter)
{
    return peers * ports_of_adapter + 1;
}

/* Receive buffers on each rail: two for each peer. */
static inline size_t verbs_receives(size_t peers)
{
    size_t more = lmi_max(2 * peers, VERBS_FIRST_RECEIVES) - VERBS_FIRST_RECEIVES;
    return lmi_min(VERBS_FIRST_RECEIVES + lmi_align_up(more, VERBS_RECEIVE_STEP), VERBS_MAX_RECEIVES);
}

/* Room for incoming datagrams. */
static inline size_t verbs_letters(size_t senders)
{
    return lmi_min(64 + 2 * senders, 4096);
}

/* What a rank with network work pins at rest; any other pins nothing. Long messages add their own buffers. */
static inline size_t verbs_pinned_bytes(size_t pool_bytes, unsigned rails, size_t peers)
{
    size_t receives = (verbs_receives(peers) - VERBS_FIRST_RECEIVES) * VERBS_MAX_SLOT;
    return rails * (pool_bytes + receives + peers * VERBS_QP_BYTES) + verbs_letters(peers) * VERBS_LETTER_BYTES;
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

/* A queue pair gives up after 1 + retries waits of 4096 ns << exponent. */
struct verbs_patience {
    uint8_t exponent, retries;
};

/* The shortest waits after which the last retry still comes no earlier than `timeout_ns`. */
static inline struct verbs_patience verbs_patience(uint64_t timeout_ns, uint8_t most_retries)
{
    struct verbs_patience patience = {.exponent = 12, .retries = 3};
    while ((UINT64_C(4096) << patience.exponent) * most_retries < timeout_ns && patience.exponent < 31)
        patience.exponent++;
    while ((UINT64_C(4096) << patience.exponent) * patience.retries < timeout_ns && patience.retries < most_retries)
        patience.retries++;
    return patience;
}

#endif
