/* Scratch holds the blocks in order from this member's own, so that what a round moves lies together. */
#include "bcol/algorithms/algorithms.h"
#include "bcol/copy.h"

static size_t packed_len(const lmcoll_task *task, int count)
{
    if (!task->out.counts)
        return (size_t)count * task->out.len;
    size_t len = 0;
    for (int i = 0; i < count; i++)
        len += bcol_block(task, &task->out, bcol_shift(task, task->me, i)).len;
    return len;
}

bool bcol_bruck_allgather(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (number == 0) {
        bcol_copy(round, round->scratch, task->send, task->len);
        return true;
    }
    long held = 1L << (number - 1);
    if (held < task->size) {
        int count = (int)(held < task->size - held ? held : task->size - held);
        size_t filled = packed_len(task, (int)held);
        bcol_send(round, bcol_shift(task, task->me, -(int)held), round->scratch, packed_len(task, count));
        bcol_receive(round, bcol_shift(task, task->me, (int)held), round->scratch + filled,
                     packed_len(task, (int)held + count) - filled);
        return true;
    }
    if (held / 2 >= task->size)
        return false;
    const char *packed = round->scratch;
    for (int i = 0; i < task->size; i++) {
        struct bcol_span block = bcol_block(task, &task->out, bcol_shift(task, task->me, i));
        bcol_copy(round, block.at, packed, block.len);
        packed += block.len;
    }
    return true;
}

/* Copies the blocks whose index has `digit` at the place `weight` to or from `packed`. Returns their bytes. */
static size_t repack(const lmcoll_task *task, const struct bcol_round *round, long weight, long digit, char *packed,
                     bool unpack)
{
    size_t len = 0;
    for (long first = digit * weight; first < task->size; first += round->radix * weight) {
        char *run = round->scratch + (size_t)first * task->len;
        size_t run_len = lmi_min((size_t)weight, (size_t)(task->size - first)) * task->len;
        bcol_copy_short(unpack ? run : packed + len, unpack ? packed + len : run, run_len);
        len += run_len;
    }
    return len;
}

/* Block i must travel i members on, and does so by the digits of i, one place in each round. Scratch has room for the
 * blocks three times: all of them, those going out and those coming in. */
bool bcol_bruck_alltoall(lmcoll_task *task, int number, struct bcol_round *round)
{
    size_t len = task->len, total = (size_t)task->size * len, before_me = (size_t)task->me * len;
    char *outgoing = round->scratch + total, *incoming = outgoing + total;
    long weight = 1, last = 0;
    for (int i = 0; i < number; i++, weight *= round->radix)
        last = weight;
    if (number == 0) {
        memcpy(round->scratch, task->in.base + before_me, total - before_me);
        memcpy(round->scratch + total - before_me, task->in.base, before_me);
    }
    size_t done = 0;
    for (long digit = 1; number > 0 && digit < round->radix && digit * last < task->size; digit++)
        done += repack(task, round, last, digit, incoming + done, true);
    done = 0;
    for (long digit = 1; digit < round->radix && digit * weight < task->size; digit++) {
        size_t moved = repack(task, round, weight, digit, outgoing + done, false);
        bcol_send(round, bcol_shift(task, task->me, (int)(digit * weight)), outgoing + done, moved);
        bcol_receive(round, bcol_shift(task, task->me, -(int)(digit * weight)), incoming + done, moved);
        done += moved;
    }
    for (int i = 0; weight >= task->size && i < task->size; i++)
        bcol_copy_short(task->out.base + (size_t)bcol_shift(task, task->me, -i) * len, round->scratch + (size_t)i * len,
                        len);
    return weight < task->size;
}
