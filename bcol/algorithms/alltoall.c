#include "bcol/algorithms/algorithms.h"

/* More peers at once only crowd the network and the lists of requests. */
enum { DIRECT_PEERS_PER_ROUND = 32 };

/* In place, what goes to a peer is first set aside in scratch. */
static char *set_aside(const struct bcol_round *round, int peer)
{
    return round->scratch + (size_t)peer * round->window_len;
}

static bool exchange_blocks(lmcoll_task *task, int number, struct bcol_round *round, int peers_per_round)
{
    if (task->in_place && number-- == 0) {
        for (int peer = 0; peer < task->size; peer++) {
            struct bcol_span block = bcol_window(task, round, &task->in, peer);
            bcol_copy(round, set_aside(round, peer), block.at, peer == task->me ? 0 : block.len);
        }
        return true;
    }
    int first = 1 + number * peers_per_round;
    if (number > 0 && first >= task->size)
        return false;
    int end = first + peers_per_round < task->size ? first + peers_per_round : task->size;
    for (int distance = first; distance < end; distance++) {
        int peer = bcol_shift(task, task->me, distance);
        struct bcol_span block = bcol_window(task, round, &task->in, peer);
        bcol_send(round, peer, task->in_place ? set_aside(round, peer) : block.at, block.len);
    }
    for (int distance = first; distance < end; distance++) {
        int peer = bcol_shift(task, task->me, -distance);
        struct bcol_span block = bcol_window(task, round, &task->out, peer);
        bcol_receive(round, peer, block.at, block.len);
    }
    if (number == 0) {
        struct bcol_span own = bcol_window(task, round, &task->in, task->me);
        bcol_copy(round, bcol_window(task, round, &task->out, task->me).at, own.at, own.len);
    }
    return true;
}

bool bcol_direct_alltoall(lmcoll_task *task, int number, struct bcol_round *round)
{
    return exchange_blocks(task, number, round, DIRECT_PEERS_PER_ROUND);
}

bool bcol_pairwise_alltoall(lmcoll_task *task, int number, struct bcol_round *round)
{
    return exchange_blocks(task, number, round, 1);
}

bool bcol_pairwise_reduce_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    struct bcol_span mine = bcol_window(task, round, &task->in, task->me);
    char *sum = task->in_place ? bcol_spare(task, round, 0) : task->recv;
    int distance = number + 1;
    if (distance < task->size) {
        int peer = bcol_shift(task, task->me, distance);
        struct bcol_span theirs = bcol_window(task, round, &task->in, peer);
        bcol_send(round, peer, theirs.at, theirs.len);
        bcol_fold(round, bcol_shift(task, task->me, -distance), sum, number == 0 ? mine.at : sum, NULL, mine.len);
    } else if (distance == task->size) {
        bcol_copy(round, task->recv, sum, mine.len);
    }
    return distance <= task->size;
}

bool bcol_direct_neighbors(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number > 0)
        return false;
    const lmcoll_neighbors *neighbors = task->neighbors;
    round->status = bcol_copy_to_self(task);
    for (int i = 0; i < (int)neighbors->destination_count; i++) {
        struct bcol_span block = bcol_block(task, &task->in, i);
        if (bcol_is_peer(task, neighbors->destinations[i]))
            bcol_send(round, neighbors->destinations[i], block.at, block.len);
    }
    for (int i = 0; i < (int)neighbors->source_count; i++) {
        struct bcol_span room = bcol_block(task, &task->out, i);
        if (bcol_is_peer(task, neighbors->sources[i]))
            bcol_receive(round, neighbors->sources[i], room.at, room.len)->block = i;
    }
    return true;
}
