/* The vector has a part for each member. In a reduce-scatter, a member starts out responsible for all parts from its
 * own on, round the group, and at each level hands the far half of them to the member at which that half starts. It
 * works for any size without extra traffic. The allgather is the same in reverse.
 *
 * A range of parts may wrap round the vector's end, so each level takes two rounds: before the end, and after it. */
#include "bcol/algorithms/algorithms.h"

struct piece {
    size_t start, len;
};

static int level_count(const lmcoll_task *task)
{
    return 32 - __builtin_clz((unsigned)task->size - 1);
}

static int round_count(const lmcoll_task *task)
{
    return 2 * level_count(task);
}

/* The parts that a member still has before a level. */
static int parts_left(const lmcoll_task *task, int level)
{
    return ((task->size - 1) >> level) + 1;
}

static struct piece piece_of(const lmcoll_task *task, int first, int count, int number)
{
    int beyond_end = count - (task->size - first);
    if (number % 2 == 1)
        return (struct piece){0, beyond_end > 0 ? bcol_part_start(task, beyond_end) : 0};
    size_t start = bcol_part_start(task, first);
    return (struct piece){start, bcol_part_start(task, beyond_end > 0 ? task->size : first + count) - start};
}

static void reduce_scatter(const lmcoll_task *task, int number, struct bcol_round *round, char *sum)
{
    int level = number / 2, kept = parts_left(task, level + 1), handed = parts_left(task, level) - kept;
    int heir = bcol_shift(task, task->me, kept);
    const char *mine = level == 0 ? task->send : sum;
    struct piece out = piece_of(task, heir, handed, number), in = piece_of(task, task->me, handed, number);
    bcol_send(round, heir, mine + out.start, out.len);
    bcol_fold(round, bcol_shift(task, task->me, -kept), sum + in.start, NULL, mine + in.start, in.len);
    if (number == 0 && kept > handed) {
        int unmatched = bcol_shift(task, task->me, handed);
        size_t start = bcol_part_start(task, unmatched);
        bcol_copy(round, sum + start, mine + start, bcol_part_len(task, unmatched));
    }
}

/* `complete`, if it is a member, has every part already. */
static void allgather(const lmcoll_task *task, int number, struct bcol_round *round, int complete)
{
    int level = level_count(task) - 1 - number / 2;
    int held = parts_left(task, level + 1), gained = parts_left(task, level) - held;
    int giver = bcol_shift(task, task->me, held), taker = bcol_shift(task, task->me, -held);
    struct piece out = piece_of(task, task->me, gained, number), in = piece_of(task, giver, gained, number);
    if (taker != complete)
        bcol_send(round, taker, task->recv + out.start, out.len);
    if (task->me != complete)
        bcol_receive(round, giver, task->recv + in.start, in.len);
}

/* One level of a binomial tree, whose edges carry the parts of the child's subtree up or down. */
static void move_subtree(const lmcoll_task *task, int number, struct bcol_round *round, char *vector, bool upward)
{
    int distance = 1 << (upward ? number / 2 : level_count(task) - 1 - number / 2);
    int place = bcol_shift(task, task->me, -task->root);
    bool is_child = (place & distance) != 0;
    int from_child_on = task->size - place - (is_child ? 0 : distance);
    if (place % distance != 0 || from_child_on <= 0)
        return;
    int peer = bcol_shift(task, task->me, is_child ? -distance : distance);
    struct piece piece =
        piece_of(task, is_child ? task->me : peer, from_child_on < distance ? from_child_on : distance, number);
    if (is_child == upward)
        bcol_send(round, peer, vector + piece.start, piece.len);
    else
        bcol_receive(round, peer, vector + piece.start, piece.len);
}

bool bcol_halving_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int half = round_count(task);
    if (number < half)
        reduce_scatter(task, number, round, task->recv);
    else if (number < 2 * half)
        allgather(task, number - half, round, -1);
    return number < 2 * half;
}

bool bcol_halving_reduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int half = round_count(task);
    char *sum = task->me == task->root ? task->recv : bcol_spare(task, round, 0);
    if (number < half)
        reduce_scatter(task, number, round, sum);
    else if (number < 2 * half)
        move_subtree(task, number - half, round, sum, true);
    return number < 2 * half;
}

bool bcol_scatter_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    int half = round_count(task);
    if (number < half)
        move_subtree(task, number, round, task->recv, false);
    else if (number < 2 * half)
        allgather(task, number - half, round, task->root);
    return number < 2 * half;
}
