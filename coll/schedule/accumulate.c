/* Three ways lead to one rounding:
 *
 * - Chaining suits a few ranks. Their reduction in rank order folds all operands of an element on one rank, one after
 *   another, so the combining function can keep the sums so far in floats.
 * - Exchanging does the same for more ranks. Each receives all ranks' operands for its part of a segment and adds them
 *   up, and then the parts are gathered.
 * - Widening reduces a copy in floats. It moves twice the bytes, but keeps the schedule's levels and its few steps. */
#include "coll/schedule/accumulate.h"

#include "coll/schedule/choose.h"
#include "coll/schedule/schedule.h"
#include <stdlib.h>

/* In elements. */
enum { SEGMENT = 256 * 1024, SHORTEST_PART = 8 * 1024, LATENCY_BOUND = 8 * 1024, LINE = LMI_CACHE_LINE / 2 };
/* A sum of this many floats stays in the first cache while the operands pass. */
enum { TILE = 1024, HALF = 2 };

enum step { CHAIN, WIDEN, NARROW, EXCHANGE, ADD_EXCHANGED, DONE };

struct coll_accumulator {
    const lmcoll_task *task;
    const struct bcol_accumulation *kernels;
    bool scatters;
    /* Operands are multiplied by a power of two, so that the sum for an average cannot overflow. */
    float scale, divisor;
    enum step step;
    /* In elements. A reduce-scatter is exchanged in windows of all its blocks, and anything else in segments. */
    size_t done, end, stride;
    size_t own_start; /* of this rank's block, in a reduce-scatter's vector */

    /* A chain: which of its folds is under way, how many elements of that have passed, and how many each fold has. */
    int fold;
    size_t folded, fold_count;
    const void *first_result;

    char *scratch;
    size_t scratch_len;
    /* By rank. The parts of the present segment, and where the operands of this rank's part arrive. */
    size_t *part_counts, *arriving_counts;
    ptrdiff_t *part_displs, *arriving_displs;
};

void coll_accumulator_free(struct coll_accumulator *accumulator)
{
    if (!accumulator)
        return;
    free(accumulator->scratch);
    free(accumulator);
}

static struct coll_accumulator *allocate(size_t ranks)
{
    struct coll_accumulator *accumulator = calloc(1, sizeof *accumulator + 4 * ranks * sizeof(size_t));
    if (accumulator) {
        accumulator->part_counts = (size_t *)(accumulator + 1);
        accumulator->arriving_counts = accumulator->part_counts + ranks;
        accumulator->part_displs = (ptrdiff_t *)(accumulator->arriving_counts + ranks);
        accumulator->arriving_displs = accumulator->part_displs + ranks;
    }
    return accumulator;
}

static lmngr_status need_scratch(struct coll_accumulator *accumulator, size_t len)
{
    if (len <= accumulator->scratch_len)
        return LMNGR_OK;
    free(accumulator->scratch);
    accumulator->scratch = aligned_alloc(LMI_CACHE_LINE, lmi_align_up(len, LMI_CACHE_LINE));
    accumulator->scratch_len = accumulator->scratch ? len : 0;
    return accumulator->scratch ? LMNGR_OK
                                : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu bytes of scratch; free some", len);
}

static size_t block_count(const lmcoll_task *task, int rank)
{
    return task->in.counts ? task->in.counts[rank] : task->in.len / HALF;
}

/* Another algorithm, or a module from outside, might fold in another way than chain() expects. */
static bool may_chain(const lmcoll_team *team, lmcoll_collective collective)
{
    const struct coll_context *context = team->context;
    return !context->needs_ids && team->size > 1 && team->size <= BCOL_DIRECT_RANKS &&
           context->settings.forced[collective] == COLL_NOT_FORCED;
}

/* `count` is the vector's. Only what all ranks know may decide. */
static enum step choose_first_step(const lmcoll_team *team, const struct coll_accumulator *accumulator, size_t count)
{
    lmcoll_collective collective = accumulator->task->collective;
    int nodes = team->hierarchy.layout.nodes;
    /* Without the levels, a node's ranks would each send to other nodes what the levels send once. */
    bool has_levels = nodes > 1 && nodes < team->size;
    if (coll_is_one_of(collective, COLL_SCANS))
        return WIDEN;
    if (may_chain(team, collective) && (nodes == 1 || accumulator->scatters || (!has_levels && count > LATENCY_BOUND)))
        return CHAIN;
    return has_levels || team->context->settings.reproducible || count <= (size_t)team->size * SHORTEST_PART / 2
               ? WIDEN
               : EXCHANGE;
}

lmngr_status coll_accumulate_begin(struct coll_accumulator **kept, const lmcoll_team *team,
                                   const struct coll_call *call)
{
    const lmcoll_task *task = &call->task;
    size_t ranks = (size_t)team->size, count = task->len / HALF;
    if (!*kept && !(*kept = allocate(ranks)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a sum's state; free some");
    struct coll_accumulator *accumulator = *kept;
    accumulator->task = task;
    accumulator->kernels = &team->kernels->accumulation[task->type == LMCOLL_BFLOAT16];
    accumulator->scatters = coll_is_one_of(task->collective, COLL_REDUCE_SCATTERS);
    accumulator->scale = call->averages ? 1.0F / (float)((size_t)1 << (coll_class_of(ranks) - 1)) : 1;
    accumulator->divisor = call->averages ? (float)ranks * accumulator->scale : 1;
    accumulator->done = accumulator->own_start = 0;
    for (int rank = 0; accumulator->scatters && rank < team->size; rank++) {
        accumulator->own_start += rank < team->rank ? block_count(task, rank) : 0;
        count += rank != team->rank ? block_count(task, rank) : 0;
    }
    accumulator->step = choose_first_step(team, accumulator, count);
    accumulator->end = count;
    accumulator->stride = SEGMENT;
    if (accumulator->step == WIDEN)
        return need_scratch(accumulator, lmi_min(count, SEGMENT) * sizeof(float));
    if (accumulator->step == CHAIN) {
        const struct coll_shape shape = {.size = team->size, .within_node = team->hierarchy.layout.nodes == 1};
        size_t longest_fold = lmi_min(call->largest, coll_flat_segment(LMCOLL_ALLREDUCE, BCOL_SPLIT, &shape));
        accumulator->fold = 0;
        accumulator->folded = 0;
        return need_scratch(accumulator, longest_fold / HALF * sizeof(float));
    }

    size_t part = lmi_align_up(lmi_max(SEGMENT / ranks, SHORTEST_PART), LINE);
    accumulator->end = accumulator->scatters ? call->largest / HALF : count;
    accumulator->stride = accumulator->scatters ? part : part * ranks;
    part = lmi_min(part, accumulator->scatters ? accumulator->end : count / ranks + 2 * (size_t)LINE);
    return need_scratch(accumulator, ranks * part * HALF);
}

static size_t present_count(const struct coll_accumulator *accumulator)
{
    return lmi_min(accumulator->stride, accumulator->end - accumulator->done);
}

static const char *vector_of(const struct coll_accumulator *accumulator)
{
    return accumulator->scatters ? accumulator->task->in.base : accumulator->task->send;
}

/* ---- Chaining ---- */

/* A chain has a fold for each rank but the first. A fold comes in pieces from its start to its end, before the next
 * fold begins, and the second fold takes the first fold's result as its left operand. Only the last fold writes. */
static void chain(void *out, const void *left, const void *right, size_t count, void *arg)
{
    struct coll_accumulator *accumulator = arg;
    const struct bcol_accumulation *kernels = accumulator->kernels;
    int last = accumulator->task->size - 2;
    if (accumulator->fold == 0 && accumulator->folded == 0) {
        accumulator->first_result = out;
    } else if (accumulator->fold == 0 && left == accumulator->first_result) {
        accumulator->fold = 1;
        accumulator->fold_count = accumulator->folded;
        accumulator->folded = 0;
    }
    for (size_t start = 0; start < count; start += TILE) {
        size_t tile = lmi_min(TILE, count - start);
        float *sums = (float *)(void *)accumulator->scratch + (last == 0 ? 0 : accumulator->folded + start);
        if (accumulator->fold == 0)
            kernels->widen(sums, (const char *)left + start * HALF, tile, accumulator->scale);
        kernels->add(sums, (const char *)right + start * HALF, tile, accumulator->scale);
        if (accumulator->fold == last)
            kernels->narrow((char *)out + start * HALF, sums, tile, accumulator->divisor);
    }
    accumulator->folded += last == 0 ? 0 : count;
    if (accumulator->fold > 0 && accumulator->folded == accumulator->fold_count) {
        accumulator->fold = accumulator->fold == last ? 0 : accumulator->fold + 1;
        accumulator->folded = 0;
    }
}

bool coll_accumulate_in_order(struct coll_accumulator *accumulator, struct coll_call *copy)
{
    if (accumulator->step != CHAIN)
        return false;
    copy->commutative = false;
    copy->task.op = LMCOLL_USER_OP;
    copy->task.combine = chain;
    copy->task.combine_arg = accumulator;
    return true;
}

/* ---- Widening ---- */

static void widen(struct coll_accumulator *accumulator, lmcoll_args *next)
{
    const lmcoll_task *task = accumulator->task;
    bool only_sends = task->collective == LMCOLL_REDUCE && task->me != task->root;
    next->collective = accumulator->scatters ? LMCOLL_ALLREDUCE : task->collective;
    next->type = LMCOLL_FLOAT;
    next->count = present_count(accumulator);
    next->send = only_sends ? accumulator->scratch : LMCOLL_IN_PLACE;
    next->recv = accumulator->scratch;
    accumulator->kernels->widen(next->recv, vector_of(accumulator) + accumulator->done * HALF, next->count,
                                accumulator->scale);
}

/* Keeps what the segment has of this rank's result. */
static void narrow(struct coll_accumulator *accumulator)
{
    const lmcoll_task *task = accumulator->task;
    size_t first = lmi_max(accumulator->done, accumulator->own_start);
    size_t end = lmi_min(accumulator->done + present_count(accumulator), accumulator->own_start + task->len / HALF);
    if (first < end && task->recv && (task->collective != LMCOLL_EXSCAN || task->me > 0))
        accumulator->kernels->narrow(task->recv + (first - accumulator->own_start) * HALF,
                                     (float *)(void *)accumulator->scratch + (first - accumulator->done), end - first,
                                     accumulator->divisor);
}

/* ---- Exchanging ---- */

/* Each other rank's operands lie at its place in the scratch. `out` may be `own`, or start before it. */
static void add_up(const struct coll_accumulator *accumulator, char *out, const char *own, size_t count)
{
    const struct bcol_accumulation *kernels = accumulator->kernels;
    _Alignas(LMI_CACHE_LINE) float sums[TILE];
    for (size_t start = 0; start < count; start += TILE) {
        size_t tile = lmi_min(TILE, count - start);
        for (int rank = 0; rank < accumulator->task->size; rank++) {
            const char *from = rank == accumulator->task->me ? own : accumulator->scratch + (size_t)rank * count * HALF;
            (rank == 0 ? kernels->widen : kernels->add)(sums, from + start * HALF, tile, accumulator->scale);
        }
        kernels->narrow(out + start * HALF, sums, tile, accumulator->divisor);
    }
}

static void cut_into_parts(struct coll_accumulator *accumulator)
{
    const lmcoll_task *task = accumulator->task;
    const lmcoll_task segment = {.size = task->size, .unit = HALF, .len = present_count(accumulator) * HALF};
    size_t block_start = 0, done = accumulator->done;
    for (int rank = 0; rank < task->size; rank++) {
        size_t start = done + bcol_part_start(&segment, rank) / HALF, count = bcol_part_len(&segment, rank) / HALF;
        if (accumulator->scatters) {
            size_t block = block_count(task, rank);
            start = block_start + lmi_min(done, block);
            count = lmi_min(block - lmi_min(done, block), accumulator->stride);
            block_start += block;
        }
        accumulator->part_displs[rank] = (ptrdiff_t)start;
        accumulator->part_counts[rank] = count;
    }
}

static void exchange(struct coll_accumulator *accumulator, lmcoll_args *next)
{
    const lmcoll_task *task = accumulator->task;
    cut_into_parts(accumulator);
    size_t own_count = accumulator->part_counts[task->me];
    for (int rank = 0; rank < task->size; rank++) {
        accumulator->arriving_counts[rank] = own_count;
        accumulator->arriving_displs[rank] = rank * (ptrdiff_t)own_count;
    }
    /* This rank's own operands stay where they are. */
    accumulator->part_counts[task->me] = accumulator->arriving_counts[task->me] = 0;
    next->collective = LMCOLL_ALLTOALLV;
    next->send = vector_of(accumulator);
    next->send_counts = accumulator->part_counts;
    next->send_displs = accumulator->part_displs;
    next->recv = accumulator->scratch;
    next->recv_counts = accumulator->arriving_counts;
    next->recv_displs = accumulator->arriving_displs;
}

/* Gives whether the parts are to be gathered, by *next. */
static bool add_exchanged(struct coll_accumulator *accumulator, lmcoll_args *next)
{
    const lmcoll_task *task = accumulator->task;
    cut_into_parts(accumulator);
    size_t start = (size_t)accumulator->part_displs[task->me], count = accumulator->part_counts[task->me];
    char *out = accumulator->scratch + (size_t)task->me * count * HALF;
    if (count > 0) {
        out = task->recv ? task->recv + (start - accumulator->own_start) * HALF : out;
        add_up(accumulator, out, vector_of(accumulator) + start * HALF, count);
    }
    next->collective = task->collective == LMCOLL_REDUCE ? LMCOLL_GATHERV : LMCOLL_ALLGATHERV;
    next->send = task->recv ? LMCOLL_IN_PLACE : out;
    next->count = count;
    next->recv = task->recv;
    next->recv_counts = accumulator->part_counts;
    next->recv_displs = accumulator->part_displs;
    return !accumulator->scatters;
}

static void go_to_next_segment(struct coll_accumulator *accumulator, enum step first)
{
    accumulator->done += present_count(accumulator);
    accumulator->step = accumulator->done < accumulator->end ? first : DONE;
}

lmngr_status coll_accumulate_step(struct coll_accumulator *accumulator, lmcoll_args *next)
{
    const lmcoll_task *task = accumulator->task;
    for (;;) {
        *next = (lmcoll_args){.root = task->root, .type = (lmcoll_type)task->type};
        switch (accumulator->step) {
        case WIDEN:
            widen(accumulator, next);
            accumulator->step = NARROW;
            return LMNGR_PENDING;
        case NARROW:
            narrow(accumulator);
            go_to_next_segment(accumulator, WIDEN);
            break;
        case EXCHANGE:
            exchange(accumulator, next);
            accumulator->step = ADD_EXCHANGED;
            return LMNGR_PENDING;
        case ADD_EXCHANGED: {
            bool gathers = add_exchanged(accumulator, next);
            go_to_next_segment(accumulator, EXCHANGE);
            if (gathers)
                return LMNGR_PENDING;
            break;
        }
        default:
            return LMNGR_OK;
        }
    }
}
