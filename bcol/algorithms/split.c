/* A reduce-scatter up the tiling's levels and an allgather down them, a round for each. Every member works throughout,
 * and a byte crosses each boundary about once each way. In a tree of one level, folds run in rank order. */
#include "bcol/algorithms/algorithms.h"
#include "bcol/algorithms/tiling.h"
#include "bcol/copy.h"

struct range {
    size_t start, len;
};

/* A reduce-scatter's scratch has the usual vectors, one for its operands, and then its table. */
static char *packed_operands(const lmcoll_task *task, const struct bcol_round *round)
{
    return round->scratch + BCOL_SCRATCH_VECTORS * bcol_vector_room(task);
}

/* The vector of an allgather or a reduce-scatter is its blocks in the tiling's order, so that each member's part at the
 * top is its own block. This table says where each starts. NULL for other collectives. */
static size_t *block_starts(const lmcoll_task *task, const struct bcol_round *round)
{
    if (task->collective == LMCOLL_ALLGATHER || task->collective == LMCOLL_ALLGATHERV)
        return (void *)round->scratch;
    if (task->collective == LMCOLL_REDUCE_SCATTER || task->collective == LMCOLL_REDUCE_SCATTER_BLOCK)
        return (void *)(packed_operands(task, round) + bcol_vector_room(task));
    return NULL;
}

static size_t offset_of(const lmcoll_task *task, const struct bcol_round *round, struct bcol_fraction point)
{
    const size_t *starts = block_starts(task, round);
    return starts ? starts[(long)task->size * point.index / point.count] : bcol_cut(task, point.index, point.count);
}

static struct range range_of(const lmcoll_task *task, const struct bcol_round *round,
                             const struct bcol_overlap *overlap)
{
    size_t start = offset_of(task, round, overlap->from);
    return (struct range){start, offset_of(task, round, overlap->to) - start};
}

static int child_of(const struct bcol_round *round, const struct bcol_tier *tier, int member)
{
    return bcol_subtree(&round->tiling->tree, tier->level - 1, member);
}

/* Who in a round sends, or receives. */
enum side { ALL, ROOTS_CHILD, OTHER_CHILDREN, ALL_BUT_ROOT };

static bool is_on(enum side side, const lmcoll_task *task, const struct bcol_round *round, const struct bcol_tier *tier,
                  int member)
{
    if (side == ALL || side == ALL_BUT_ROOT)
        return side == ALL || member != task->root;
    return (child_of(round, tier, member) == child_of(round, tier, task->root)) == (side == ROOTS_CHILD);
}

static void send_overlaps(const lmcoll_task *task, struct bcol_round *round, const struct bcol_tier *tier, bool upward,
                          const char *vector, enum side receivers)
{
    const struct bcol_overlap *list = upward ? tier->takers : tier->givers;
    for (int i = 0; i < (upward ? tier->taker_count : tier->giver_count); i++) {
        struct range range = range_of(task, round, &list[i]);
        if (list[i].peer != task->me && is_on(receivers, task, round, tier, list[i].peer))
            bcol_send(round, list[i].peer, vector + range.start, range.len);
    }
}

static void receive_overlaps(const lmcoll_task *task, struct bcol_round *round, const struct bcol_tier *tier,
                             bool upward, char *vector, enum side senders, int sender_share)
{
    const struct bcol_overlap *list = upward ? tier->givers : tier->takers;
    for (int i = 0; i < (upward ? tier->giver_count : tier->taker_count); i++) {
        struct range range = range_of(task, round, &list[i]);
        if (list[i].peer != task->me && is_on(senders, task, round, tier, list[i].peer))
            bcol_receive_helped(round, list[i].peer, vector + range.start, range.len, sender_share);
    }
}

static bool is_whole_child(const struct bcol_round *round, const struct bcol_tier *tier, int index)
{
    return index + 1 == tier->giver_count ||
           child_of(round, tier, tier->givers[index].peer) != child_of(round, tier, tier->givers[index + 1].peer);
}

/* out = the fold of the children's operands over this member's new part. Its own is in `mine`, which may be `out`. */
static void fold_givers(const lmcoll_task *task, struct bcol_round *round, const struct bcol_tier *tier,
                        const char *mine, char *out)
{
    const struct bcol_overlap *givers = tier->givers;
    /* If this member's operand is the whole of the first or the second, the first need not be copied. */
    bool starts_whole = is_whole_child(round, tier, 0), is_first = starts_whole && givers[0].peer == task->me;
    bool is_second = starts_whole && givers[1].peer == task->me && is_whole_child(round, tier, 1);
    char *sum = out == mine && !is_first && !is_second ? bcol_spare(task, round, 0) : out;
    int first_child = child_of(round, tier, givers[0].peer);
    int last_child = child_of(round, tier, givers[tier->giver_count - 1].peer);
    int second_child = -1;
    for (int i = is_first || is_second; i < tier->giver_count; i++) {
        struct range range = range_of(task, round, &givers[i]);
        int peer = givers[i].peer, child = child_of(round, tier, peer);
        const char *operand = peer == task->me ? mine + range.start : NULL;
        char *result = (child == last_child ? out : sum) + range.start;
        second_child = second_child < 0 && child != first_child ? child : second_child;
        if (child == first_child && operand)
            bcol_copy(round, result, operand, range.len);
        else if (child == first_child)
            bcol_receive(round, peer, result, range.len);
        else if (is_second && i == 1)
            bcol_fold(round, givers[0].peer, result, NULL, operand, range.len);
        else
            bcol_fold(round, peer, result, (is_first && child == second_child ? mine : sum) + range.start, operand,
                      range.len);
    }
}

/* Partial sums take turns in the two spare vectors. */
static void reduce_scatter(const lmcoll_task *task, int number, struct bcol_round *round, char *result)
{
    const struct bcol_tier *tier = &round->tiling->tiers[number];
    const char *mine = number == 0 ? task->send : bcol_spare(task, round, (number - 1) % 2);
    send_overlaps(task, round, tier, true, mine, ALL);
    fold_givers(task, round, tier, mine,
                number + 1 == round->tiling->tier_count ? result : bcol_spare(task, round, number % 2));
}

/* Rounds from `tier_count` on go down. */
static const struct bcol_tier *tier_of(const struct bcol_round *round, int number)
{
    int count = round->tiling->tier_count;
    return &round->tiling->tiers[number < count ? number : 2 * count - 1 - number];
}

static void allgather(const lmcoll_task *task, struct bcol_round *round, const struct bcol_tier *tier, char *vector,
                      enum side receivers, int sender_share)
{
    send_overlaps(task, round, tier, false, vector, receivers);
    if (is_on(receivers, task, round, tier, task->me))
        receive_overlaps(task, round, tier, false, vector, ALL, sender_share);
}

static bool holds_root(const lmcoll_task *task, const struct bcol_round *round, const struct bcol_tier *tier)
{
    const struct bcol_tree *tree = &round->tiling->tree;
    return bcol_subtree(tree, tier->level, task->root) == bcol_subtree(tree, tier->level, task->me);
}

bool bcol_split_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int tiers = round->tiling->tier_count;
    if (number < tiers)
        reduce_scatter(task, number, round, task->recv);
    else if (number < 2 * tiers)
        allgather(task, round, tier_of(round, number), task->recv, ALL, 0);
    return number < 2 * tiers;
}

bool bcol_split_reduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int tiers = round->tiling->tier_count;
    bool is_root = task->me == task->root;
    char *result = is_root ? task->recv : bcol_spare(task, round, (tiers - 1) % 2);
    if (number < tiers)
        reduce_scatter(task, number, round, result);
    else if (number < 2 * tiers && holds_root(task, round, tier_of(round, number)))
        allgather(task, round, tier_of(round, number), result, ROOTS_CHILD, task->size == 2 ? 2 : 1);
    return number < 2 * tiers;
}

bool bcol_split_bcast(lmcoll_task *task, int number, struct bcol_round *round)
{
    int tiers = round->tiling->tier_count;
    if (number >= 2 * tiers)
        return false;
    const struct bcol_tier *tier = tier_of(round, number);
    if (number >= tiers) {
        allgather(task, round, tier, task->recv, OTHER_CHILDREN, 0);
    } else if (holds_root(task, round, tier)) {
        if (is_on(ROOTS_CHILD, task, round, tier, task->me))
            send_overlaps(task, round, tier, true, task->recv, ALL_BUT_ROOT);
        if (task->me != task->root)
            receive_overlaps(task, round, tier, true, task->recv, ROOTS_CHILD, 0);
    }
    return true;
}

static size_t table_len(const lmcoll_task *task)
{
    return lmi_align_up((size_t)(task->size + 1) * sizeof(size_t), LMI_CACHE_LINE);
}

/* The task as a reduction of one vector, which has the present window of every block. */
static lmcoll_task whole_vector(const lmcoll_task *task, const struct bcol_round *round)
{
    lmcoll_task whole = *task;
    whole.len = 0;
    for (int member = 0; member < task->size; member++)
        whole.len += bcol_window(task, round, &task->in, member).len;
    return whole;
}

size_t bcol_split_reduce_scatter_scratch(const lmcoll_task *task, const struct bcol_round *round)
{
    const lmcoll_task whole = whole_vector(task, round);
    return (BCOL_SCRATCH_VECTORS + 1) * bcol_vector_room(&whole) + table_len(task);
}

bool bcol_split_reduce_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_tiling *tiling = round->tiling;
    lmcoll_task whole = whole_vector(task, round);
    char *packed = packed_operands(&whole, round), *sums = bcol_spare(&whole, round, (tiling->tier_count - 1) % 2);
    size_t *starts = block_starts(&whole, round);
    whole.send = packed;
    starts[0] = 0;
    for (int i = 0; number == 0 && i < task->size; i++) {
        struct bcol_span block = bcol_window(task, round, &task->in, tiling->order[i]);
        starts[i + 1] = starts[i] + block.len;
        if (block.len > 0)
            bcol_copy_short(packed + starts[i], block.at, block.len);
    }
    if (number < tiling->tier_count) {
        reduce_scatter(&whole, number, round, sums);
        return true;
    }
    for (int i = 0; i < task->size; i++)
        if (tiling->order[i] == task->me && starts[i + 1] > starts[i])
            bcol_copy_short(task->recv, sums + starts[i], starts[i + 1] - starts[i]);
    return false;
}

size_t bcol_split_allgather_scratch(const lmcoll_task *task, const struct bcol_round *round)
{
    (void)round;
    size_t len = task->out.counts ? 0 : (size_t)task->size * task->len;
    for (int member = 0; task->out.counts && member < task->size; member++)
        len += bcol_block(task, &task->out, member).len;
    return table_len(task) + len;
}

bool bcol_split_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_tiling *tiling = round->tiling;
    size_t *starts = (size_t *)(void *)round->scratch;
    char *vector = round->scratch + table_len(task);
    starts[0] = 0;
    for (int i = 0; number == 0 && i < task->size; i++) {
        starts[i + 1] = starts[i] + bcol_block(task, &task->out, tiling->order[i]).len;
        if (tiling->order[i] == task->me && task->len > 0)
            bcol_copy_short(vector + starts[i], task->send, task->len);
    }
    if (number < tiling->tier_count) {
        allgather(task, round, tier_of(round, tiling->tier_count + number), vector, ALL, 0);
        return true;
    }
    for (int i = 0; i < task->size; i++) {
        struct bcol_span block = bcol_block(task, &task->out, tiling->order[i]);
        if (block.len > 0)
            bcol_copy_short(block.at, vector + starts[i], block.len);
    }
    return false;
}
