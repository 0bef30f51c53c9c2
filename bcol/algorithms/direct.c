#include "bcol/algorithms/algorithms.h"

/* out = x[0] op x[1] op ... op x[count - 1], where this member's operand is `mine`, which may be `out`. */
static void fold_in_order(const lmcoll_task *task, struct bcol_round *round, char *out, const char *mine, size_t len,
                          int count)
{
    char *sum = out == mine && task->me >= 2 ? bcol_spare(task, round, 0) : out;
    const char *left = sum;
    int next = 1;
    if (task->me == 0 && count == 1) {
        bcol_copy(round, out, mine, len);
    } else if (task->me == 0) {
        left = mine;
    } else if (task->me == 1 && count > 1) {
        bcol_fold(round, 0, sum, NULL, mine, len);
        next = 2;
    } else {
        bcol_receive(round, 0, sum, len);
    }
    for (; next < count; next++, left = sum)
        bcol_fold(round, next, next == count - 1 ? out : sum, left, next == task->me ? mine : NULL, len);
}

static void send_to_all(const lmcoll_task *task, struct bcol_round *round, const char *data, size_t len)
{
    for (int distance = 1; distance < task->size; distance++)
        bcol_send(round, bcol_shift(task, task->me, distance), data, len);
}

bool bcol_direct_bcast(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    if (task->me == task->root)
        send_to_all(task, round, task->recv, task->len);
    else
        bcol_receive_helped(round, task->root, task->recv, task->len, task->size);
    return true;
}

bool bcol_direct_reduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    if (task->me == task->root)
        fold_in_order(task, round, task->recv, task->send, task->len, task->size);
    else
        bcol_send(round, task->root, task->send, task->len);
    return true;
}

/* Sends this member's vector to those from `first_reader` on, and folds the first `operands` members' vectors. */
static bool share_and_fold(lmcoll_task *task, int number, struct bcol_round *round, int first_reader, int operands)
{
    const char *mine = task->send;
    if (mine == task->recv) {
        mine = bcol_spare(task, round, 1);
        if (number-- == 0) {
            bcol_copy(round, bcol_spare(task, round, 1), task->send, task->len);
            return true;
        }
    }
    if (number > 0)
        return false;
    for (int reader = first_reader; reader < task->size; reader++)
        if (reader != task->me)
            bcol_send(round, reader, mine, task->len);
    if (operands > 0)
        fold_in_order(task, round, task->recv, mine, task->len, operands);
    return true;
}

bool bcol_direct_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    return share_and_fold(task, number, round, 0, task->size);
}

bool bcol_direct_scan(lmcoll_task *task, int number, struct bcol_round *round)
{
    return share_and_fold(task, number, round, task->me + 1, task->me + 1);
}

bool bcol_direct_exscan(lmcoll_task *task, int number, struct bcol_round *round)
{
    return share_and_fold(task, number, round, task->me + 1, task->me);
}

bool bcol_direct_reduce_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    struct bcol_span mine = bcol_window(task, round, &task->in, task->me);
    /* In place, the result goes where blocks that are being sent lie. */
    char *sum = task->in_place ? bcol_spare(task, round, 1) : task->recv;
    if (number == 0) {
        for (int distance = 1; distance < task->size; distance++) {
            int peer = bcol_shift(task, task->me, distance);
            struct bcol_span theirs = bcol_window(task, round, &task->in, peer);
            bcol_send(round, peer, theirs.at, theirs.len);
        }
        fold_in_order(task, round, sum, mine.at, mine.len, task->size);
    } else if (number == 1) {
        bcol_copy(round, task->recv, sum, mine.len);
    }
    return number <= 1;
}

static void receive_blocks(const lmcoll_task *task, struct bcol_round *round, int sender_share)
{
    for (int distance = 1; distance < task->size; distance++) {
        int peer = bcol_shift(task, task->me, -distance);
        struct bcol_span block = bcol_block(task, &task->out, peer);
        bcol_receive_helped(round, peer, block.at, block.len, sender_share);
    }
}

static void copy_own_block(const lmcoll_task *task, struct bcol_round *round)
{
    bcol_copy(round, bcol_block(task, &task->out, task->me).at, task->send, task->len);
}

bool bcol_direct_gather(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    if (task->me != task->root) {
        bcol_send(round, task->root, task->send, task->len);
        return true;
    }
    receive_blocks(task, round, 1);
    copy_own_block(task, round);
    return true;
}

bool bcol_direct_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    send_to_all(task, round, task->send, task->len);
    /* First, while the block is still in this core's cache alone. */
    copy_own_block(task, round);
    receive_blocks(task, round, 0);
    return true;
}

bool bcol_direct_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    if (task->me != task->root) {
        bcol_receive(round, task->root, task->recv, task->len);
        return true;
    }
    for (int distance = 1; distance < task->size; distance++) {
        int peer = bcol_shift(task, task->me, distance);
        struct bcol_span block = bcol_block(task, &task->in, peer);
        bcol_send(round, peer, block.at, block.len);
    }
    bcol_copy(round, task->recv, bcol_block(task, &task->in, task->me).at, task->len);
    return true;
}
