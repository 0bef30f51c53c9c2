/* Scratch holds the blocks in order from this member's own, so that what a round moves lies together. */
#include "bcol/patterns/patterns.h"

static size_t packed_len(const struct bcol_task *task, int count)
{
    if (!task->out.counts)
        return (size_t)count * task->out.len;
    size_t len = 0;
    for (int i = 0; i < count; i++)
        len += bcol_block(task, &task->out, bcol_shift(task, task->me, i)).len;
    return len;
}

bool bcol_bruck_allgather(const struct bcol_task *task, int number, struct bcol_round *round)
{
    if (number == 0) {
        bcol_copy(round, task->scratch, task->send, task->len);
        return true;
    }
    long held = 1L << (number - 1);
    if (held < task->size) {
        int count = (int)(held < task->size - held ? held : task->size - held);
        size_t filled = packed_len(task, (int)held);
        bcol_send(round, bcol_shift(task, task->me, -(int)held), task->scratch, packed_len(task, count));
        bcol_receive(round, bcol_shift(task, task->me, (int)held), task->scratch + filled,
                     packed_len(task, (int)held + count) - filled);
        return true;
    }
    if (held / 2 >= task->size)
        return false;
    const char *packed = task->scratch;
    for (int i = 0; i < task->size; i++) {
        struct bcol_span block = bcol_block(task, &task->out, bcol_shift(task, task->me, i));
        bcol_copy(round, block.at, packed, block.len);
        packed += block.len;
    }
    return true;
}

/* Copies the blocks whose index has the bit `distance` to or from `packed`. Returns their bytes. */
static size_t repack(const struct bcol_task *task, struct bcol_round *round, long distance, char *packed, bool unpack)
{
    size_t len = 0;
    for (long first = distance; first < task->size; first += 2 * distance) {
        char *run = task->scratch + (size_t)first * task->len;
        size_t run_len = lmi_min((size_t)distance, (size_t)(task->size - first)) * task->len;
        if (round)
            bcol_copy(round, unpack ? run : packed + len, unpack ? packed + len : run, run_len);
        len += run_len;
    }
    return len;
}

/* Block i must travel i members on, and does so by the powers of two in i. Each takes three rounds: pack, exchange,
 * unpack. Scratch has room for twice the blocks: all of them, and at most half going out and half coming in. */
bool bcol_bruck_alltoall(const struct bcol_task *task, int number, struct bcol_round *round)
{
    size_t len = task->len, total = (size_t)task->size * len, before_me = (size_t)task->me * len;
    if (number-- == 0) {
        bcol_copy(round, task->scratch, task->in.base + before_me, total - before_me);
        bcol_copy(round, task->scratch + total - before_me, task->in.base, before_me);
        return true;
    }
    long distance = 1L << (number / 3);
    if (distance >= task->size) {
        for (int i = 0; number % 3 == 0 && i < task->size; i++)
            bcol_copy(round, task->out.base + (size_t)bcol_shift(task, task->me, -i) * len,
                      task->scratch + (size_t)i * len, len);
        return number % 3 == 0;
    }
    char *outgoing = task->scratch + total, *incoming = outgoing + (size_t)(task->size / 2) * len;
    if (number % 3 == 0) {
        repack(task, round, distance, outgoing, false);
    } else if (number % 3 == 1) {
        size_t moved = repack(task, NULL, distance, outgoing, false);
        bcol_send(round, bcol_shift(task, task->me, (int)distance), outgoing, moved);
        bcol_receive(round, bcol_shift(task, task->me, -(int)distance), incoming, moved);
    } else {
        repack(task, round, distance, incoming, true);
    }
    return true;
}
