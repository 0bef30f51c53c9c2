/* What algorithms are written in. An algorithm lists the steps of one round, and a round ends when all its steps have.
 *
 * Steps of a round run at once, except that a fold waits for all steps before it that are no sends, and that messages
 * of one direction and peer keep their order. A round writes nothing that it sends. Empty steps are dropped. An
 * algorithm may itself read and write what earlier rounds have finished with. */
#ifndef BCOL_ROUND_H
#define BCOL_ROUND_H

#include "bcol/built_in.h"
#include "bcol/task.h"

/* Where a team's ranks are. */
struct bcol_layout {
    int nodes, smallest_node, largest_node;
    const int *node_of;
    const int *leaders; /* each node's lowest rank */
    /* The ranks node by node, with near ones together: node i has those from order[starts[i]] to order[starts[i + 1]].
     */
    const int *order, *starts;
    int position; /* this rank's, in `order` */
};

struct bcol_node {
    const int *ranks;
    int size, leader;
};

static inline struct bcol_node bcol_node_at(const struct bcol_layout *layout, int index)
{
    return (struct bcol_node){layout->order + layout->starts[index], layout->starts[index + 1] - layout->starts[index],
                              layout->leaders[index]};
}

/* The ranks that take part in a task. */
struct bcol_group {
    int size, me;
    const int *members; /* ranks of the team; NULL if they are all of them, in order */
};

enum bcol_step_kind { BCOL_SEND, BCOL_RECEIVE, BCOL_FOLD, BCOL_COPY, BCOL_LOCAL_FOLD };

struct bcol_step {
    union {
        lmcoll_message message;
        struct bcol_message hints;
    };
    enum bcol_step_kind kind;
    int peer;
    int block; /* of a receive: its index among the task's blocks */
    bool begun, accepted, finished;
    char *out;
    const char *left, *right; /* a fold's operands, NULL for the peer's; a copy's source is `left` */
    size_t folded;
    size_t sent_len, kept; /* of a receive, once accepted: the bytes that come, and those that fit */
    size_t *arrived;       /* if set, any length up to the room will do, and is stored here */
};

struct bcol_round {
    /* What an algorithm has besides its task. */
    char *scratch;                   /* as much as it asks for */
    size_t window_start, window_len; /* the part of each block that this task covers, where it works in windows */
    int radix;
    const struct bcol_layout *layout; /* NULL unless the group is the whole team */
    const struct bcol_tiling *tiling; /* for the split algorithms */

    lmngr_status status; /* of listing the steps */
    struct bcol_step *steps;
    size_t count, capacity;
    struct bcol_step discarded; /* stands in for a step that is dropped */
};

/* Lists round `number`, counted from 0, or returns false if the algorithm has ended before it. */
typedef bool bcol_algorithm_fn(lmcoll_task *task, int number, struct bcol_round *round);
typedef size_t bcol_scratch_fn(const lmcoll_task *task, const struct bcol_round *round);

/* A reduction's scratch is three vectors: one where operands may land, and two spare ones for the algorithm. */
enum { BCOL_SCRATCH_VECTORS = 3 };

static inline size_t bcol_vector_room(const lmcoll_task *task)
{
    return lmi_align_up(task->len, LMI_CACHE_LINE);
}

static inline char *bcol_spare(const lmcoll_task *task, const struct bcol_round *round, int which)
{
    return round->scratch + (size_t)(1 + which) * bcol_vector_room(task);
}

static inline struct bcol_span bcol_window(const lmcoll_task *task, const struct bcol_round *round,
                                           const lmcoll_blocks *blocks, int member)
{
    struct bcol_span block = bcol_block(task, blocks, member);
    if (block.len <= round->window_start)
        return (struct bcol_span){NULL, 0};
    return (struct bcol_span){block.at + round->window_start,
                              lmi_min(block.len - round->window_start, round->window_len)};
}

bool bcol_round_grow(struct bcol_round *round);

static inline struct bcol_step *bcol_add_step(struct bcol_round *round, enum bcol_step_kind kind, int peer, size_t len)
{
    if (len == 0 || (round->count == round->capacity && !bcol_round_grow(round)))
        return &round->discarded;
    struct bcol_step *step = &round->steps[round->count++];
    step->hints = (struct bcol_message){.base.len = len};
    step->kind = kind;
    step->peer = step->block = peer;
    step->begun = step->accepted = step->finished = false;
    step->folded = 0;
    step->arrived = NULL;
    return step;
}

static inline void bcol_send(struct bcol_round *round, int peer, const char *data, size_t len)
{
    bcol_add_step(round, BCOL_SEND, peer, len)->message.data = (char *)data;
}

static inline struct bcol_step *bcol_receive(struct bcol_round *round, int peer, char *out, size_t len)
{
    struct bcol_step *step = bcol_add_step(round, BCOL_RECEIVE, peer, len);
    step->message.data = out;
    return step;
}

/* A receive from a sender that has time to copy 1/sender_share of it. */
static inline void bcol_receive_helped(struct bcol_round *round, int peer, char *out, size_t len, int sender_share)
{
    bcol_receive(round, peer, out, len)->hints.sender_share = (unsigned)sender_share;
}

/* out = left op right, where a NULL operand is what the peer sends. With neither NULL, the peer is not involved. */
static inline void bcol_fold(struct bcol_round *round, int peer, char *out, const char *left, const char *right,
                             size_t len)
{
    struct bcol_step *step = bcol_add_step(round, left && right ? BCOL_LOCAL_FOLD : BCOL_FOLD, peer, len);
    step->out = out;
    step->left = left;
    step->right = right;
}

static inline void bcol_copy(struct bcol_round *round, char *out, const char *in, size_t len)
{
    struct bcol_step *step = bcol_add_step(round, BCOL_COPY, -1, out == in ? 0 : len);
    step->out = out;
    step->left = in;
}

#endif
