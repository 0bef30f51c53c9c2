#include "bcol/algorithms/algorithms.h"

/* A member's place in the tree, by its distance from the root. Its children are at place + digit * stride, for every
 * power `stride` of the radix below `reach`, and its subtree is the places from its own up to place + reach. */
struct place {
    long index, reach;
    int parent;
};

static struct place find_place(const lmcoll_task *task, int radix)
{
    struct place place = {.index = bcol_shift(task, task->me, -task->root), .reach = 1};
    while (place.reach < task->size && place.index % (place.reach * radix) == 0)
        place.reach *= radix;
    place.parent = bcol_shift(task, task->me, -(int)(place.index % (place.reach * radix)));
    return place;
}

bool bcol_knomial_bcast(lmcoll_task *task, int number, struct bcol_round *round)
{
    int radix = round->radix;
    if (number > 1)
        return false;
    struct place place = find_place(task, radix);
    if (number == 0) {
        if (task->me != task->root)
            bcol_receive(round, place.parent, task->recv, task->len);
        return true;
    }
    /* The largest subtrees first, as they have furthest to go. */
    for (long stride = place.reach / radix; stride > 0; stride /= radix)
        for (long digit = 1; digit < radix && place.index + digit * stride < task->size; digit++)
            bcol_send(round, bcol_shift(task, task->me, (int)(digit * stride)), task->recv, task->len);
    return true;
}

static bool reduce(const lmcoll_task *task, int number, struct bcol_round *round, int radix)
{
    if (number > 1)
        return false;
    struct place place = find_place(task, radix);
    char *sum = task->me == task->root ? task->recv : bcol_spare(task, round, 0);
    if (number == 1) {
        bool is_leaf = place.reach == 1 || place.index + 1 == task->size;
        if (task->me != task->root)
            bcol_send(round, place.parent, is_leaf ? task->send : sum, task->len);
        return true;
    }
    const char *left = task->send;
    for (long stride = 1; stride < place.reach; stride *= radix)
        for (long digit = 1; digit < radix && place.index + digit * stride < task->size; digit++, left = sum)
            bcol_fold(round, bcol_shift(task, task->me, (int)(digit * stride)), sum, left, NULL, task->len);
    return true;
}

bool bcol_knomial_reduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    return reduce(task, number, round, round->radix);
}

bool bcol_knomial_allreduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    return number < 2 ? bcol_knomial_reduce(task, number, round) : bcol_knomial_bcast(task, number - 2, round);
}

/* One binomial tree in rank order, whatever the root and the options; member 0 hands the result on. */
bool bcol_ordered_reduce(lmcoll_task *task, int number, struct bcol_round *round)
{
    lmcoll_task tree = *task;
    tree.root = 0;
    if (task->root == 0)
        return reduce(&tree, number, round, 2);
    tree.recv = bcol_spare(task, round, 1);
    if (number != 2)
        return reduce(&tree, number, round, 2);
    if (task->me == 0)
        bcol_send(round, task->root, tree.recv, task->len);
    else if (task->me == task->root)
        bcol_receive(round, 0, task->recv, task->len);
    return true;
}
