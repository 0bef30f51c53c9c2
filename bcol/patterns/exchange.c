#include "bcol/patterns/patterns.h"

/* More peers at once only crowd the network and the lists of requests. */
enum { DIRECT_PEERS_PER_ROUND = 32 };

/* In place, what goes to a peer is first set aside in scratch. */
static char *set_aside(const struct bcol_task *task, int peer)
{
    return task->scratch + (size_t)peer * task->window_len;
}

static bool exchange_blocks(const struct bcol_task *task, int number, struct bcol_round *round, int peers_per_round)
{
    if (task->in_place && number-- == 0) {
        for (int peer = 0; peer < task->size; peer++) {
            struct bcol_span block = bcol_block(task, &task->in, peer);
            bcol_copy(round, set_aside(task, peer), block.at, peer == task->me ? 0 : block.len);
        }
        return true;
    }
    int first = 1 + number * peers_per_round;
    if (number > 0 && first >= task->size)
        return false;
    int end = first + peers_per_round < task->size ? first + peers_per_round : task->size;
    for (int distance = first; distance < end; distance++) {
        int peer = bcol_shift(task, task->me, distance);
        struct bcol_span block = bcol_block(task, &task->in, peer);
        bcol_send(round, peer, task->in_place ? set_aside(task, peer) : block.at, block.len);
    }
    for (int distance = first; distance < end; distance++) {
        int peer = bcol_shift(task, task->me, -distance);
        struct bcol_span block = bcol_block(task, &task->out, peer);
        bcol_receive(round, peer, block.at, block.len);
    }
    if (number == 0) {
        struct bcol_span own = bcol_block(task, &task->in, task->me);
        bcol_copy(round, bcol_block(task, &task->out, task->me).at, own.at, own.len);
    }
    return true;
}

bool bcol_direct_alltoall(const struct bcol_task *task, int number, struct bcol_round *round)
{
    return exchange_blocks(task, number, round, DIRECT_PEERS_PER_ROUND);
}

bool bcol_pairwise_alltoall(const struct bcol_task *task, int number, struct bcol_round *round)
{
    return exchange_blocks(task, number, round, 1);
}

bool bcol_pairwise_reduce_scatter(const struct bcol_task *task, int number, struct bcol_round *round)
{
    struct bcol_span mine = bcol_block(task, &task->in, task->me);
    char *sum = task->in_place ? bcol_spare(task, 0) : task->recv;
    int distance = number + 1;
    if (distance < task->size) {
        int peer = bcol_shift(task, task->me, distance);
        struct bcol_span theirs = bcol_block(task, &task->in, peer);
        bcol_send(round, peer, theirs.at, theirs.len);
        bcol_fold(round, bcol_shift(task, task->me, -distance), sum, number == 0 ? mine.at : sum, NULL, mine.len);
    } else if (distance == task->size) {
        bcol_copy(round, task->recv, sum, mine.len);
    }
    return distance <= task->size;
}
