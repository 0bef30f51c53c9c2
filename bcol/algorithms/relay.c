/* Short blocks cross the network together, through the nodes' leaders.
 *
 * In a gather or scatter each block travels as a record: its length, and its bytes if it is short. A long block then
 * goes straight between its rank and the root. So only a block's sender decides, and receivers may offer more room. */
#include "bcol/algorithms/algorithms.h"
#include "bcol/copy.h"
#include "lmngr/core/error.h"

enum { RELAYED_BYTES = 1024, RECORD_ROOM = sizeof(uint64_t) + RELAYED_BYTES, NODES_PER_ROUND = 16 };

static bool is_relayed(const lmcoll_task *task, const struct bcol_layout *layout, int index)
{
    return index != layout->node_of[task->root] && bcol_node_at(layout, index).size > 1;
}

/* Scratch starts with the lengths of what has arrived, and then has a slot for each message. */
static size_t *lens_in(const struct bcol_round *round)
{
    return (size_t *)(void *)round->scratch;
}

static size_t lens_room(const struct bcol_layout *layout)
{
    return lmi_max(NODES_PER_ROUND, (size_t)layout->largest_node) * sizeof(size_t);
}

static size_t bundle_room(const struct bcol_layout *layout)
{
    return (size_t)layout->largest_node * RECORD_ROOM;
}

static char *slot_in(const struct bcol_round *round, int index, size_t room)
{
    return round->scratch + lens_room(round->layout) + (size_t)index * room;
}

size_t bcol_relay_rooted_scratch(const lmcoll_task *task, const struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    if (task->me == task->root)
        return lens_room(layout) + lmi_min(NODES_PER_ROUND, (size_t)layout->nodes) * bundle_room(layout);
    return lens_room(layout) +
           (layout->leaders[layout->node_of[task->me]] == task->me ? bundle_room(layout) : RECORD_ROOM);
}

static size_t record_len(uint64_t block_len)
{
    return sizeof block_len + (block_len <= RELAYED_BYTES ? block_len : 0);
}

static size_t write_record(char *record, const char *block, uint64_t len)
{
    memcpy(record, &len, sizeof len);
    if (len <= RELAYED_BYTES)
        memcpy(record + sizeof len, block, len);
    return record_len(len);
}

/* The next record among the bytes that are `left`, or an empty span. */
static struct bcol_span next_record(struct bcol_round *round, struct bcol_span *left)
{
    uint64_t len = 0;
    if (left->len >= sizeof len)
        memcpy(&len, left->at, sizeof len);
    if (record_len(len) > left->len) {
        round->status = LMI_FAIL(LMNGR_ERR_PEER, "the blocks that a node's leader passed on are cut short");
        return (struct bcol_span){NULL, 0};
    }
    struct bcol_span record = {left->at, record_len(len)};
    *left = (struct bcol_span){left->at + record.len, left->len - record.len};
    return record;
}

/* Puts a short block in its room, or else receives the long one from `sender`. */
static void deliver(lmcoll_task *task, struct bcol_round *round, struct bcol_span record, int sender,
                    struct bcol_span room)
{
    uint64_t len;
    if (round->status != LMNGR_OK || record.len == 0)
        return;
    memcpy(&len, record.at, sizeof len);
    if (len > RELAYED_BYTES)
        bcol_receive(round, sender, room.at, room.len);
    else if ((round->status = bcol_accept(task, sender, task->signature, len, &room.len)) == LMNGR_OK && room.len > 0)
        memcpy(room.at, record.at + sizeof len, room.len);
}

/* The root takes two rounds for each batch of nodes: the bundles and whatever is not relayed, then the long blocks. */
static bool gather_at_root(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    int first = number / 2 * NODES_PER_ROUND;
    for (int i = 0; i < NODES_PER_ROUND && first + i < layout->nodes; i++) {
        struct bcol_node node = bcol_node_at(layout, first + i);
        bool relayed = is_relayed(task, layout, first + i);
        struct bcol_span bundle = {slot_in(round, i, bundle_room(layout)), number % 2 ? lens_in(round)[i] : 0};
        if (relayed && number % 2 == 0)
            bcol_receive(round, node.leader, bundle.at, bundle_room(layout))->arrived = &lens_in(round)[i];
        for (int j = 0; j < node.size && relayed == (number % 2 == 1); j++) {
            struct bcol_span room = bcol_block(task, &task->out, node.ranks[j]);
            if (relayed)
                deliver(task, round, next_record(round, &bundle), node.ranks[j], room);
            else if (node.ranks[j] != task->me)
                bcol_receive_helped(round, node.ranks[j], room.at, room.len, 1);
            else
                bcol_copy(round, room.at, task->send, task->len);
        }
    }
    return first < layout->nodes;
}

static void gather_at_leader(const lmcoll_task *task, int number, struct bcol_round *round, struct bcol_node node)
{
    char *bundle = slot_in(round, 0, RECORD_ROOM);
    size_t len = 0, *lens = lens_in(round);
    for (int i = 0; i < node.size; i++) {
        char *slot = slot_in(round, i, RECORD_ROOM);
        if (number == 1) {
            memmove(bundle + len, slot, lens[i]);
            len += lens[i];
        } else if (node.ranks[i] == task->me) {
            lens[i] = write_record(slot, task->send, task->len);
        } else {
            bcol_receive(round, node.ranks[i], slot, RECORD_ROOM)->arrived = &lens[i];
        }
    }
    bcol_send(round, task->root, bundle, len);
}

bool bcol_relay_gather(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (task->me == task->root)
        return gather_at_root(task, number, round);
    int index = round->layout->node_of[task->me];
    struct bcol_node node = bcol_node_at(round->layout, index);
    bool relayed = is_relayed(task, round->layout, index);
    char *record = slot_in(round, 0, RECORD_ROOM);
    if (number == 2 && (!relayed || task->len > RELAYED_BYTES))
        bcol_send(round, task->root, task->send, task->len);
    else if (number < 2 && relayed && node.leader == task->me)
        gather_at_leader(task, number, round, node);
    else if (number == 0 && relayed)
        bcol_send(round, node.leader, record, write_record(record, task->send, task->len));
    return number <= 2;
}

static bool scatter_from_root(const lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    int first = number * NODES_PER_ROUND;
    for (int i = 0; i < NODES_PER_ROUND && first + i < layout->nodes; i++) {
        struct bcol_node node = bcol_node_at(layout, first + i);
        bool relayed = is_relayed(task, layout, first + i);
        char *bundle = slot_in(round, i, bundle_room(layout));
        size_t len = 0;
        for (int j = 0; relayed && j < node.size; j++)
            len += write_record(bundle + len, bcol_block(task, &task->in, node.ranks[j]).at, task->len);
        bcol_send(round, node.leader, bundle, len);
        for (int j = 0; j < node.size && (!relayed || task->len > RELAYED_BYTES); j++) {
            const char *block = bcol_block(task, &task->in, node.ranks[j]).at;
            if (node.ranks[j] == task->me)
                bcol_copy(round, task->recv, block, task->len);
            else
                bcol_send(round, node.ranks[j], block, task->len);
        }
    }
    return first < layout->nodes;
}

bool bcol_relay_scatter(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (task->me == task->root)
        return scatter_from_root(task, number, round);
    int index = round->layout->node_of[task->me];
    if (!is_relayed(task, round->layout, index))
        return bcol_direct_scatter(task, number, round);
    struct bcol_node node = bcol_node_at(round->layout, index);
    bool leads = node.leader == task->me;
    struct bcol_span bundle = {slot_in(round, 0, 0), number == 1 ? lens_in(round)[0] : 0};
    if (number == 0)
        bcol_receive(round, leads ? task->root : node.leader, bundle.at,
                     leads ? bundle_room(round->layout) : RECORD_ROOM)
            ->arrived = lens_in(round);
    for (int i = 0; number == 1 && i < (leads ? node.size : 1); i++) {
        struct bcol_span record = next_record(round, &bundle);
        if (leads && node.ranks[i] != task->me)
            bcol_send(round, node.ranks[i], record.at, record.len);
        else
            deliver(task, round, record, task->root, (struct bcol_span){task->recv, task->len});
    }
    return number <= 1;
}

/* ---- Alltoall ---- */

size_t bcol_relay_alltoall_scratch(const lmcoll_task *task, const struct bcol_round *round)
{
    struct bcol_node node = bcol_node_at(round->layout, round->layout->node_of[task->me]);
    return node.leader == task->me ? 2 * (size_t)node.size * (size_t)task->size * task->len : 0;
}

/* `rows` has a row for each rank of this node, with a block for each rank of the team. `bundles` has the same blocks
 * node by node, and within a node's bundle by sender and then by receiver. */
static void transpose(const lmcoll_task *task, const struct bcol_layout *layout, size_t own_size, char *rows,
                      char *bundles, bool outgoing)
{
    size_t len = task->len;
    for (int index = 0; index < layout->nodes; index++) {
        struct bcol_node other = bcol_node_at(layout, index);
        for (size_t here = 0; here < own_size; here++) {
            for (size_t there = 0; there < (size_t)other.size; there++) {
                char *in_row = rows + (here * (size_t)task->size + (size_t)other.ranks[there]) * len;
                char *in_bundle =
                    bundles + (outgoing ? here * (size_t)other.size + there : there * own_size + here) * len;
                bcol_copy_short(outgoing ? in_bundle : in_row, outgoing ? in_row : in_bundle, len);
            }
        }
        bundles += own_size * (size_t)other.size * len;
    }
}

static void exchange_bundles(const lmcoll_task *task, int batch, struct bcol_round *round, const char *outgoing,
                             char *incoming)
{
    const struct bcol_layout *layout = round->layout;
    int own = layout->node_of[task->me], nodes = layout->nodes;
    size_t for_each_rank = (size_t)bcol_node_at(layout, own).size * task->len;
    for (int distance = batch * NODES_PER_ROUND; distance < (batch + 1) * NODES_PER_ROUND && distance < nodes;
         distance++) {
        int to = (own + distance) % nodes, from = (own + nodes - distance) % nodes;
        const char *sent = outgoing + (size_t)layout->starts[to] * for_each_rank;
        char *room = incoming + (size_t)layout->starts[from] * for_each_rank;
        size_t len = (size_t)bcol_node_at(layout, to).size * for_each_rank;
        if (distance == 0) {
            bcol_copy(round, room, sent, len);
        } else {
            bcol_send(round, layout->leaders[to], sent, len);
            bcol_receive(round, layout->leaders[from], room, (size_t)bcol_node_at(layout, from).size * for_each_rank);
        }
    }
}

bool bcol_relay_alltoall(lmcoll_task *task, int number, struct bcol_round *round)
{
    const struct bcol_layout *layout = round->layout;
    struct bcol_node node = bcol_node_at(layout, layout->node_of[task->me]);
    size_t row = (size_t)task->size * task->len;
    if (node.leader != task->me) {
        if (number == 0)
            bcol_send(round, node.leader, task->in.base, row);
        else if (number == 1)
            bcol_receive(round, node.leader, task->out.base, row);
        return number <= 1;
    }
    char *first = round->scratch, *second = first + (size_t)node.size * row;
    int last = (layout->nodes - 1) / NODES_PER_ROUND + 2;
    if (number == 1)
        transpose(task, layout, (size_t)node.size, first, second, true);
    if (number > 0 && number < last)
        exchange_bundles(task, number - 1, round, second, first);
    if (number == last)
        transpose(task, layout, (size_t)node.size, second, first, false);
    for (size_t i = 0; (number == 0 || number == last) && i < (size_t)node.size; i++) {
        if (node.ranks[i] == task->me)
            memcpy(number == 0 ? first + i * row : task->out.base, number == 0 ? task->in.base : second + i * row, row);
        else if (number == 0)
            bcol_receive(round, node.ranks[i], first + i * row, row);
        else
            bcol_send(round, node.ranks[i], second + i * row, row);
    }
    return number <= last;
}
