/* A ring of nodes, in which a round passes all the blocks of one node on to the next node.
 *
 * A node's ranks share that work: block i of any node is handled by the rank with index i, modulo the size of the
 * rank's own node. That rank is the block's proxy. Among equal nodes a rank is the proxy of one block in each round,
 * and has two peers on the network. Each block crosses each link of the ring at most once. */
#include "bcol/algorithms/algorithms.h"

/* The node `distance` places after this rank's; |distance| <= nodes. */
static struct bcol_node node_after(const lmcoll_task *task, const struct bcol_layout *layout, int distance)
{
    return bcol_node_at(layout, (layout->node_of[task->me] + distance + layout->nodes) % layout->nodes);
}

static int index_in_node(const lmcoll_task *task, const struct bcol_layout *layout)
{
    return layout->position - layout->starts[layout->node_of[task->me]];
}

static int proxy_in(struct bcol_node node, int block)
{
    return node.ranks[block % node.size];
}

/* In round n, proxies pass on the blocks from n nodes back: to the next node, and to the other ranks of their own. */
bool bcol_node_ring_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    if (number >= layout->nodes)
        return false;
    struct bcol_node own = node_after(task, layout, 0), source = node_after(task, layout, -number);
    struct bcol_node next = node_after(task, layout, 1), previous = node_after(task, layout, -1);
    struct bcol_node next_source = node_after(task, layout, -number - 1);
    int me = index_in_node(task, layout);
    bool is_last = number + 1 == layout->nodes;
    /* Distance 0 stands for the next node. */
    for (int distance = is_last ? 1 : 0; distance < own.size; distance++) {
        for (int i = me; i < source.size; i += own.size) {
            struct bcol_span block = bcol_block(task, &task->out, source.ranks[i]);
            bcol_send(round, distance == 0 ? proxy_in(next, i) : proxy_in(own, me + distance),
                      number == 0 ? task->send : block.at, block.len);
        }
    }
    for (int i = me; !is_last && i < next_source.size; i += own.size) {
        struct bcol_span room = bcol_block(task, &task->out, next_source.ranks[i]);
        bcol_receive(round, proxy_in(previous, i), room.at, room.len);
    }
    for (int distance = 1; distance < own.size; distance++) {
        int proxy = (me + own.size - distance) % own.size;
        for (int i = proxy; i < source.size; i += own.size) {
            struct bcol_span room = bcol_block(task, &task->out, source.ranks[i]);
            bcol_receive(round, own.ranks[proxy], room.at, room.len);
        }
    }
    if (number == 0)
        bcol_copy(round, bcol_block(task, &task->out, task->me).at, task->send, task->len);
    return true;
}

/* ---- Reduce-scatter ---- */

/* Scratch has a window where operands land, and then these for each block that the rank is the proxy of. Sums take
 * turns, since one is sent while the next is made. */
enum { EVEN_SUM, ODD_SUM, PREVIOUS_NODES_SUM, WINDOWS_PER_BLOCK };

static size_t window_room(const struct bcol_round *round)
{
    return lmi_align_up(round->window_len, LMI_CACHE_LINE);
}

size_t bcol_node_ring_reduce_scatter_scratch(const lmcoll_task *task, const struct bcol_round *round)
{
    int blocks = (round->layout->largest_node - 1) / node_after(task, round->layout, 0).size + 1;
    return (1 + WINDOWS_PER_BLOCK * (size_t)blocks) * window_room(round);
}

static char *scratch_window(const struct bcol_round *round, struct bcol_node own, int block, int which)
{
    return round->scratch + (size_t)(1 + block / own.size * WINDOWS_PER_BLOCK + which) * window_room(round);
}

/* Where round `number` sums a block. The last round's is the result, but in place that would overwrite input. */
static char *sum_of(const lmcoll_task *task, const struct bcol_round *round, int number, struct bcol_node own,
                    int block)
{
    if (number + 1 == round->layout->nodes && !task->in_place)
        return task->recv;
    return scratch_window(round, own, block, number % 2 ? ODD_SUM : EVEN_SUM);
}

static void send_sums(const lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    struct bcol_node own = node_after(task, layout, 0), next = node_after(task, layout, 1);
    struct bcol_node target = node_after(task, layout, -number - 1);
    for (int i = index_in_node(task, layout); i < target.size; i += own.size)
        bcol_send(round, proxy_in(next, i), sum_of(task, round, number, own, i),
                  bcol_window(task, round, &task->in, target.ranks[i]).len);
}

static void sum_within_node(const lmcoll_task *task, int number, struct bcol_round *round)
{
    struct bcol_node own = node_after(task, round->layout, 0), target = node_after(task, round->layout, -number - 1);
    int me = index_in_node(task, round->layout);
    for (int distance = 1; distance < own.size; distance++) {
        int proxy = (me + distance) % own.size;
        for (int i = proxy; i < target.size; i += own.size) {
            struct bcol_span operand = bcol_window(task, round, &task->in, target.ranks[i]);
            bcol_send(round, own.ranks[proxy], operand.at, operand.len);
        }
    }
    for (int i = me; i < target.size; i += own.size) {
        struct bcol_span operand = bcol_window(task, round, &task->in, target.ranks[i]);
        char *sum = sum_of(task, round, number, own, i);
        if (own.size == 1)
            bcol_copy(round, sum, operand.at, operand.len);
        for (int distance = 1; distance < own.size; distance++)
            bcol_fold(round, proxy_in(own, me + own.size - distance), sum, distance == 1 ? operand.at : sum, NULL,
                      operand.len);
    }
}

/* A fold from the network would wait for the node's folds. A receive runs beside them. */
static void add_previous_nodes(const lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    struct bcol_node own = node_after(task, layout, 0), previous = node_after(task, layout, -1);
    struct bcol_node target = node_after(task, layout, -number - 1);
    for (int i = index_in_node(task, layout); i < target.size; i += own.size) {
        size_t len = bcol_window(task, round, &task->in, target.ranks[i]).len;
        char *sum = sum_of(task, round, number, own, i), *theirs = scratch_window(round, own, i, PREVIOUS_NODES_SUM);
        bcol_receive(round, proxy_in(previous, i), theirs, len);
        bcol_fold(round, task->me, sum, sum, theirs, len);
    }
}

/* In round n, proxies sum the blocks for the node n + 1 places back, which in the last round is their own. */
bool bcol_node_ring_reduce_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    if (number == 0) {
        sum_within_node(task, number, round);
    } else if (number < layout->nodes) {
        send_sums(task, number - 1, round);
        sum_within_node(task, number, round);
        add_previous_nodes(task, number, round);
    } else if (number == layout->nodes) {
        bcol_copy(round, task->recv,
                  sum_of(task, round, number - 1, node_after(task, layout, 0), index_in_node(task, layout)),
                  bcol_window(task, round, &task->in, task->me).len);
    }
    return number <= layout->nodes;
}
