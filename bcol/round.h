/* What patterns are written in. A pattern lists the steps of one round; a round ends when all its steps have.
 *
 * Steps of a round run at once, except that a fold waits for the last step before it that is no send. A round has at
 * most one send to and one receive from each peer, and writes nothing that it sends. Empty steps are dropped. */
#ifndef BCOL_ROUND_H
#define BCOL_ROUND_H

#include "bcol/modules.h"
#include "bcol/task.h"

/* Lists round `number`, counted from 0, or returns false if the pattern has ended before it. */
struct bcol_round;
typedef bool bcol_pattern(const struct bcol_task *task, int number, struct bcol_round *round);

enum bcol_step_kind { BCOL_SEND, BCOL_RECEIVE, BCOL_FOLD, BCOL_COPY, BCOL_LOCAL_FOLD };

struct bcol_step {
    lmcoll_message message;
    enum bcol_step_kind kind;
    int peer;
    char *out;
    const char *left, *right; /* a fold's operands, NULL for the peer's; a copy's source is `left` */
    size_t folded;
    bool begun, finished;
};

struct bcol_round {
    struct bcol_step *steps;
    size_t count, capacity;
    bool out_of_memory;
    struct bcol_step discarded; /* stands in for a step that is dropped */
};

bool bcol_round_grow(struct bcol_round *round);

static inline struct bcol_step *bcol_add_step(struct bcol_round *round, enum bcol_step_kind kind, int peer, size_t len)
{
    if (len == 0 || (round->count == round->capacity && !bcol_round_grow(round)))
        return &round->discarded;
    struct bcol_step *step = &round->steps[round->count++];
    step->message = (lmcoll_message){.len = len};
    step->kind = kind;
    step->peer = peer;
    step->folded = 0;
    step->begun = step->finished = false;
    return step;
}

static inline void bcol_send(struct bcol_round *round, int peer, const char *data, size_t len)
{
    bcol_add_step(round, BCOL_SEND, peer, len)->message.data = (char *)data;
}

/* A receive from a sender that has time to copy 1/sender_share of it. */
static inline void bcol_receive_helped(struct bcol_round *round, int peer, char *out, size_t len, int sender_share)
{
    struct bcol_step *step = bcol_add_step(round, BCOL_RECEIVE, peer, len);
    step->message.data = out;
    step->message.sender_share = (unsigned)sender_share;
}

static inline void bcol_receive(struct bcol_round *round, int peer, char *out, size_t len)
{
    bcol_receive_helped(round, peer, out, len, 0);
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
