#include "coll/schedule/choose.h"

enum {
    KIB = 1024,
    /* Up to here the number of steps matters more than the bytes. */
    LATENCY_BYTES = 16 * KIB,
    /* A part shorter than this is not worth a message of its own. */
    SHORTEST_PART = 32 * KIB,
    RING_PART = 256 * KIB,
    BRUCK_BLOCK = 256,
    BRUCK_TOTAL = 128 * KIB,
    /* What a node's leader may hold for its ranks at once. */
    RELAYED_TOTAL = 16384 * KIB,
    /* On fewer nodes, the node ring saves too few steps to give up the order of caches within a node. */
    NODE_RING_NODES = 8,
    /* What a rank sums for other nodes at once, however uneven the nodes are. */
    PROXIED_TOTAL = 4096 * KIB,
    /* What a rank works on at once, within a node and on the network. */
    CACHE_SEGMENT = 256 * KIB,
    NETWORK_SEGMENT = 1024 * KIB,
    CHAIN_SEGMENT = 32 * KIB
};

/* All of these fold from left to right, so the length has no bearing on the result. */
static enum bcol_method choose_direct(lmcoll_collective collective, const struct coll_shape *shape)
{
    if (shape->len <= BCOL_SHORT_BYTES)
        return BCOL_DIRECT;
    switch (collective) {
    case LMCOLL_REDUCE:
        return shape->size == 2 || shape->len <= LATENCY_BYTES ? BCOL_DIRECT : BCOL_SPLIT;
    case LMCOLL_ALLREDUCE:
        return shape->size == 2 && shape->len <= LATENCY_BYTES ? BCOL_DIRECT : BCOL_SPLIT;
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        return BCOL_CHAIN;
    default:
        return BCOL_DIRECT;
    }
}

static enum bcol_method choose_ordered(lmcoll_collective collective)
{
    if (collective == LMCOLL_REDUCE)
        return BCOL_BINOMIAL;
    return coll_is_one_of(collective, COLL_REDUCE_SCATTERS) ? BCOL_DIRECT : BCOL_DOUBLING;
}

/* For more ranks of one node than talk to each other directly. BCOL_METHOD_COUNT if a network's choice suits. */
static enum bcol_method choose_for_full_node(lmcoll_collective collective, const struct coll_shape *shape)
{
    if (collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE ||
        coll_is_one_of(collective, COLL_REDUCE_SCATTERS) ||
        (collective == LMCOLL_BCAST && shape->len > BCOL_SHORT_BYTES))
        return BCOL_SPLIT;
    if (coll_is_one_of(collective, COLL_ALLGATHERS))
        return shape->len <= LATENCY_BYTES ? BCOL_SPLIT : BCOL_RING;
    return BCOL_METHOD_COUNT;
}

static bool suits_relay(lmcoll_collective collective, const struct coll_shape *shape)
{
    return shape->largest_node > 1 &&
           (collective != LMCOLL_ALLTOALL ||
            (shape->len <= BRUCK_BLOCK &&
             shape->len * (size_t)shape->size * (size_t)shape->largest_node <= RELAYED_TOTAL));
}

static bool suits_node_ring(const struct coll_shape *shape)
{
    return shape->nodes >= NODE_RING_NODES && shape->size > 2 * shape->nodes;
}

static enum bcol_method choose_allgather(const struct coll_shape *shape)
{
    size_t size = (size_t)shape->size, len = shape->len;
    if (size <= 3)
        return BCOL_DIRECT;
    /* A ring takes a step for each rank or node. */
    if (len <= BRUCK_BLOCK ||
        len * size <= (len <= LATENCY_BYTES && size > BCOL_DIRECT_RANKS ? RELAYED_TOTAL : BRUCK_TOTAL))
        return BCOL_BRUCK;
    return suits_node_ring(shape) ? BCOL_NODE_RING : BCOL_RING;
}

static enum bcol_method choose_reduce_scatter(const struct coll_shape *shape)
{
    if (shape->size <= BCOL_DIRECT_RANKS || shape->len <= LATENCY_BYTES)
        return BCOL_DIRECT;
    return suits_node_ring(shape) && shape->len >= RING_PART / (size_t)(shape->size / shape->nodes) ? BCOL_NODE_RING
                                                                                                    : BCOL_PAIRWISE;
}

static enum bcol_method choose_scalable(lmcoll_collective collective, const struct coll_shape *shape)
{
    size_t size = (size_t)shape->size, len = shape->len;
    bool is_short = len <= LATENCY_BYTES, is_few = size <= BCOL_DIRECT_RANKS;
    switch (collective) {
    case LMCOLL_BARRIER:
        return BCOL_DISSEMINATION;
    case LMCOLL_BCAST:
        return len < 4 * SHORTEST_PART || size <= 3 ? BCOL_KNOMIAL : BCOL_SCATTER_ALLGATHER;
    case LMCOLL_REDUCE:
        return is_short || size == 2 ? BCOL_KNOMIAL : BCOL_HALVING;
    case LMCOLL_ALLREDUCE:
        return is_short ? BCOL_DOUBLING : len / size >= RING_PART && is_few ? BCOL_RING : BCOL_HALVING;
    case LMCOLL_ALLGATHER:
    case LMCOLL_ALLGATHERV:
        return choose_allgather(shape);
    case LMCOLL_GATHER:
    case LMCOLL_SCATTER:
        return suits_relay(collective, shape) ? BCOL_RELAY : BCOL_DIRECT;
    case LMCOLL_ALLTOALL:
        if (!is_few && suits_relay(collective, shape))
            return BCOL_RELAY;
        return len <= BRUCK_BLOCK && !is_few ? BCOL_BRUCK : len <= SHORTEST_PART ? BCOL_DIRECT : BCOL_PAIRWISE;
    case LMCOLL_REDUCE_SCATTER:
    case LMCOLL_REDUCE_SCATTER_BLOCK:
        return choose_reduce_scatter(shape);
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        return size == 2 || len / size >= SHORTEST_PART ? BCOL_CHAIN : BCOL_DOUBLING;
    default:
        return BCOL_DIRECT;
    }
}

bool coll_is_forced(const struct coll_settings *settings, lmcoll_collective collective, const struct coll_shape *shape)
{
    uint8_t forced = settings->forced[collective];
    bool needs_nodes = forced == BCOL_RELAY || forced == BCOL_NODE_RING;
    if (forced == COLL_NOT_FORCED || shape->size == 1 || (needs_nodes && shape->largest_node <= 1))
        return false;
    return !shape->ordered || (bcol_algorithms[collective][forced].keeps_rank_order && !settings->reproducible);
}

enum bcol_method coll_choose(const struct coll_settings *settings, lmcoll_collective collective,
                             const struct coll_shape *shape)
{
    if (shape->size == 1)
        return BCOL_DIRECT;
    if (coll_is_forced(settings, collective, shape))
        return (enum bcol_method)settings->forced[collective];
    if (shape->size <= BCOL_DIRECT_RANKS && (shape->within_node || shape->ordered))
        return choose_direct(collective, shape);
    if (shape->ordered)
        return choose_ordered(collective);
    enum bcol_method method = shape->within_node ? choose_for_full_node(collective, shape) : BCOL_METHOD_COUNT;
    return method == BCOL_METHOD_COUNT ? choose_scalable(collective, shape) : method;
}

int coll_choose_radix(const struct coll_settings *settings, enum bcol_method method, const struct coll_shape *shape)
{
    /* A message within a node costs so little that two rounds are best. */
    int radix = 2;
    while (radix * radix < shape->size)
        radix++;
    return method == BCOL_BRUCK && shape->within_node ? radix : (int)settings->radix;
}

size_t coll_flat_segment(lmcoll_collective collective, enum bcol_method method, const struct coll_shape *shape)
{
    size_t size = (size_t)shape->size, own = shape->within_node ? CACHE_SEGMENT : NETWORK_SEGMENT;
    if (coll_is_one_of(collective, COLL_ALLTOALLS))
        return method == BCOL_DIRECT || method == BCOL_PAIRWISE ? lmi_max(own / size, BCOL_SHORT_BYTES) : SIZE_MAX;
    if (collective == LMCOLL_BCAST)
        return (method == BCOL_KNOMIAL || method == BCOL_SPLIT) && size > 2 ? CACHE_SEGMENT : SIZE_MAX;
    if (!coll_is_one_of(collective, COLL_REDUCTIONS))
        return SIZE_MAX;
    if (method == BCOL_NODE_RING)
        return lmi_min(own, PROXIED_TOTAL / (size_t)((shape->largest_node - 1) / shape->smallest_node + 1));
    /* Its vector has a window of every block. */
    if (method == BCOL_SPLIT && coll_is_one_of(collective, COLL_REDUCE_SCATTERS))
        return lmi_max(lmi_align_down(own / size, LMI_CACHE_LINE), LMI_CACHE_LINE);
    /* The last of a long chain starts only once a segment has passed through all the others. */
    if (method == BCOL_CHAIN && shape->within_node && size > BCOL_DIRECT_RANKS)
        return CHAIN_SEGMENT;
    if (method == BCOL_SPLIT && shape->within_node)
        return size > BCOL_DIRECT_RANKS ? own : 2 * own;
    bool in_parts = method == BCOL_SPLIT || method == BCOL_HALVING || method == BCOL_RING;
    return in_parts ? lmi_max(2 * own, size * SHORTEST_PART) : own;
}

size_t coll_pipeline_segment(int nodes)
{
    return lmi_max(CACHE_SEGMENT, (size_t)nodes * SHORTEST_PART);
}

bool coll_relays_allgather(size_t total_len)
{
    return total_len <= RELAYED_TOTAL / 2;
}
