#include "bcol/algorithms/algorithms.h"

/* Each part goes round once gathering operands, ending at its own member, and then once more as the result. */
bool bcol_ring_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int hops = task->size - 1;
    if (number >= 2 * hops)
        return false;
    int next = bcol_shift(task, task->me, 1), previous = bcol_shift(task, task->me, -1);
    int leaving = bcol_shift(task, task->me, -((number + 1) % task->size)), arriving = bcol_shift(task, leaving, -1);
    size_t start = bcol_part_start(task, arriving), len = bcol_part_len(task, arriving);
    bcol_send(round, next, (number == 0 ? task->send : task->recv) + bcol_part_start(task, leaving),
              bcol_part_len(task, leaving));
    if (number < hops)
        bcol_fold(round, previous, task->recv + start, NULL, task->send + start, len);
    else
        bcol_receive(round, previous, task->recv + start, len);
    return true;
}

/* Where the layout is known the ring follows it, so that each block enters each cache and node once. */
static int member_at(const lmcoll_task *task, const struct bcol_round *round, int distance)
{
    const struct bcol_layout *layout = round->layout;
    return layout ? layout->order[bcol_shift(task, layout->position, distance)] : bcol_shift(task, task->me, distance);
}

bool bcol_ring_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number >= task->size - 1)
        return false;
    struct bcol_span out = bcol_block(task, &task->out, member_at(task, round, -number));
    struct bcol_span in = bcol_block(task, &task->out, member_at(task, round, -number - 1));
    bcol_send(round, member_at(task, round, 1), number == 0 ? task->send : out.at, out.len);
    bcol_receive(round, member_at(task, round, -1), in.at, in.len);
    if (number == 0)
        bcol_copy(round, out.at, task->send, out.len);
    return true;
}

/* Chains fold from left to right, as the direct algorithms do. Segments keep all members busy. */
bool bcol_chain_scan(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number == 0 && task->me == 0) {
        bcol_send(round, 1, task->send, task->len);
        bcol_copy(round, task->recv, task->send, task->len);
    } else if (number == 0) {
        bcol_fold(round, task->me - 1, task->recv, NULL, task->send, task->len);
    } else if (number == 1 && task->me > 0 && task->me + 1 < task->size) {
        bcol_send(round, task->me + 1, task->recv, task->len);
    }
    return number <= 1;
}

bool bcol_chain_exscan(lmcoll_task *task, int number, struct bcol_round *round)
{
    bool is_last = task->me + 1 == task->size;
    char *inclusive = bcol_spare(task, round, 0);
    char *prefix = task->send == task->recv && !is_last ? bcol_spare(task, round, 1) : task->recv;
    if (number == 0 && task->me == 0) {
        bcol_send(round, 1, task->send, task->len);
    } else if (number == 0) {
        bcol_receive_helped(round, task->me - 1, prefix, task->len, task->size == 2 ? 2 : 0);
        if (!is_last)
            bcol_fold(round, task->me, inclusive, prefix, task->send, task->len);
    } else if (number == 1 && task->me > 0 && !is_last) {
        bcol_send(round, task->me + 1, inclusive, task->len);
        bcol_copy(round, task->recv, prefix, task->len);
    }
    return number <= 1;
}
