#include "bcol/algorithms/algorithms.h"

static int floor_log2(int value)
{
    return 31 - __builtin_clz((unsigned)value);
}

static bool has_distance(const lmcoll_task *task, int exponent)
{
    return (1L << exponent) < task->size;
}

/* For barriers only: the bytes are tokens. */
bool bcol_dissemination(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (!has_distance(task, number))
        return false;
    bcol_send(round, bcol_shift(task, task->me, 1 << number), task->send, task->len);
    bcol_receive(round, bcol_shift(task, task->me, -(1 << number)), bcol_spare(task, round, 0), task->len);
    return true;
}

/* Members beyond a power of two pair up with a neighbour first: of each pair the even one hands its vector to the odd
 * one and waits for the result. Both sides of an exchange compute lower op higher, so they get the same bits. */
bool bcol_doubling_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    int exchanges = floor_log2(task->size), pairs = task->size - (1 << exchanges);
    bool paired = task->me < 2 * pairs;
    if (paired && task->me % 2 == 0) {
        if (number == 0)
            bcol_send(round, task->me + 1, task->send, task->len);
        else if (number == 1)
            bcol_receive(round, task->me + 1, task->recv, task->len);
        return number <= 1;
    }

    bool prepares = paired || (exchanges == 1 && task->send == task->recv);
    if (prepares && number-- == 0) {
        if (paired)
            bcol_fold(round, task->me - 1, bcol_spare(task, round, 1), NULL, task->send, task->len);
        else
            bcol_copy(round, bcol_spare(task, round, 1), task->send, task->len);
        return true;
    }
    if (number >= exchanges) {
        if (number > exchanges || !paired)
            return false;
        bcol_send(round, task->me - 1, task->recv, task->len);
        return true;
    }

    int other = (paired ? task->me / 2 : task->me - pairs) ^ (1 << number);
    int peer = other < pairs ? 2 * other + 1 : other + pairs;
    const char *mine = number == 0 && !prepares ? task->send : bcol_spare(task, round, (number + 1) % 2);
    char *sum = number == exchanges - 1 ? task->recv : bcol_spare(task, round, number % 2);
    bcol_send(round, peer, mine, task->len);
    bcol_fold(round, peer, sum, peer < task->me ? NULL : mine, peer < task->me ? mine : NULL, task->len);
    return true;
}

/* Leaves the inclusive scan in a spare vector, and returns that once no round is left. A member with nothing more to
 * its left keeps the vector that it has. */
static char *scan_in_spares(const lmcoll_task *task, int number, struct bcol_round *round)
{
    int folds = task->me == 0 ? 0 : floor_log2(task->me) + 1;
    if (number == 0) {
        bcol_copy(round, bcol_spare(task, round, 0), task->send, task->len);
        return NULL;
    }
    int exponent = number - 1;
    char *mine = bcol_spare(task, round, (exponent < folds ? exponent : folds) % 2);
    if (!has_distance(task, exponent))
        return mine;
    if (1 << exponent < task->size - task->me)
        bcol_send(round, task->me + (1 << exponent), mine, task->len);
    if (exponent < folds)
        bcol_fold(round, task->me - (1 << exponent), bcol_spare(task, round, number % 2), NULL, mine, task->len);
    return NULL;
}

static bool scan_has_ended(lmcoll_task *task, int number)
{
    return number >= 2 && !has_distance(task, number - 2);
}

bool bcol_doubling_scan(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (scan_has_ended(task, number))
        return false;
    const char *result = scan_in_spares(task, number, round);
    if (result)
        bcol_copy(round, task->recv, result, task->len);
    return true;
}

bool bcol_doubling_exscan(lmcoll_task *task, int number, struct bcol_round *round)
{
    if (scan_has_ended(task, number))
        return false;
    const char *result = scan_in_spares(task, number, round);
    if (result && task->me + 1 < task->size)
        bcol_send(round, task->me + 1, result, task->len);
    if (result && task->me > 0)
        bcol_receive(round, task->me - 1, task->recv, task->len);
    return true;
}
