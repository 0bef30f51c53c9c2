#include "coll/choose.h"

enum {
    KIB = 1024,
    /* Up to here the number of steps matters more than the bytes. */
    LATENCY_BYTES = 16 * KIB,
    /* A part shorter than this is not worth a message of its own. */
    SHORTEST_PART = 32 * KIB,
    RING_PART = 256 * KIB,
    BRUCK_BLOCK = 256,
    BRUCK_TOTAL = 128 * KIB,
    /* What a rank works on at once, within a node and on the network. */
    CACHE_SEGMENT = 256 * KIB,
    NETWORK_SEGMENT = 1024 * KIB
};

/* All of these fold from left to right, so the length has no bearing on the result. */
static enum bcol_method choose_direct(lmcoll_collective collective, const struct coll_shape *shape)
{
    if (shape->len <= BCOL_SHM_SHORT_BYTES)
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

static enum bcol_method choose_scalable(lmcoll_collective collective, const struct coll_shape *shape)
{
    size_t size = (size_t)shape->size, len = shape->len;
    bool is_short = len <= LATENCY_BYTES, is_few = size <= COLL_DIRECT_RANKS;
    switch (collective) {
    case LMCOLL_BARRIER:
        return BCOL_DISSEMINATION;
    case LMCOLL_BCAST:
        if (!is_short && shape->within_node)
            return BCOL_DIRECT;
        return len < 4 * SHORTEST_PART || size <= 3 ? BCOL_KNOMIAL : BCOL_SCATTER_ALLGATHER;
    case LMCOLL_REDUCE:
        return is_short || size == 2 ? BCOL_KNOMIAL : BCOL_HALVING;
    case LMCOLL_ALLREDUCE:
        return is_short ? BCOL_DOUBLING : len / size >= RING_PART && is_few ? BCOL_RING : BCOL_HALVING;
    case LMCOLL_ALLGATHER:
    case LMCOLL_ALLGATHERV:
        return size <= 3 ? BCOL_DIRECT : len <= BRUCK_BLOCK || len * size <= BRUCK_TOTAL ? BCOL_BRUCK : BCOL_RING;
    case LMCOLL_ALLTOALL:
        return len <= BRUCK_BLOCK && !is_few ? BCOL_BRUCK : len <= SHORTEST_PART ? BCOL_DIRECT : BCOL_PAIRWISE;
    case LMCOLL_REDUCE_SCATTER:
    case LMCOLL_REDUCE_SCATTER_BLOCK:
        return is_few || is_short ? BCOL_DIRECT : BCOL_PAIRWISE;
    case LMCOLL_SCAN:
    case LMCOLL_EXSCAN:
        return size == 2 || len / size >= SHORTEST_PART ? BCOL_CHAIN : BCOL_DOUBLING;
    default:
        return BCOL_DIRECT;
    }
}

enum bcol_method coll_choose(const struct coll_settings *settings, lmcoll_collective collective,
                             const struct coll_shape *shape)
{
    if (shape->size == 1)
        return BCOL_DIRECT;
    uint8_t forced = settings->forced[collective];
    if (forced != COLL_NOT_FORCED &&
        (!shape->ordered || (bcol_algorithms[collective][forced].keeps_rank_order && !settings->reproducible)))
        return (enum bcol_method)forced;
    if (shape->size <= COLL_DIRECT_RANKS && (shape->within_node || shape->ordered))
        return choose_direct(collective, shape);
    return shape->ordered ? choose_ordered(collective) : choose_scalable(collective, shape);
}

size_t coll_flat_segment(const struct coll_call *call, enum bcol_method method, const struct coll_shape *shape)
{
    size_t size = (size_t)shape->size, own = shape->within_node ? CACHE_SEGMENT : NETWORK_SEGMENT;
    if (coll_is_one_of(call->collective, COLL_ALLTOALLS))
        return call->task.in_place && method != BCOL_BRUCK ? lmi_max(own / size, BCOL_SHM_SHORT_BYTES) : SIZE_MAX;
    if (call->collective == LMCOLL_BCAST)
        return method == BCOL_KNOMIAL && size > 2 ? CACHE_SEGMENT : SIZE_MAX;
    if (!coll_is_one_of(call->collective, COLL_REDUCTIONS))
        return SIZE_MAX;
    bool in_parts = method == BCOL_SPLIT || method == BCOL_HALVING || method == BCOL_RING;
    return in_parts ? lmi_max(2 * own, size * SHORTEST_PART) : own;
}

size_t coll_pipeline_segment(int nodes)
{
    return lmi_max(CACHE_SEGMENT, (size_t)nodes * SHORTEST_PART);
}

bool coll_wants_every_core(const struct coll_call *call)
{
    return call->task.len >= CACHE_SEGMENT && call->collective != LMCOLL_BCAST;
}
