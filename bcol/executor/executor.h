/* The one resumable body that takes any algorithm through any modules' messages. */
#ifndef BCOL_EXECUTOR_H
#define BCOL_EXECUTOR_H

#include "bcol/algorithms/round.h"
#include "bcol/executor/routes.h"

/* How long messages move. It never changes a result, and ranks need not agree on it. */
struct bcol_copying {
    size_t whole_len; /* of the vector of which the task is a segment, or 0 */
    bool streaming;   /* results are too large to stay in cache */
    bool by_carrier;
};

struct bcol_executor {
    lmcoll_task *task;
    bcol_algorithm_fn *list_round; /* NULL while there is no task */
    const struct bcol_group *group;
    struct bcol_routes *routes;
    struct bcol_copying copying;

    int next_round;
    struct bcol_round round; /* a step's `peer` has become a rank of the team */
    size_t first_unfinished;
    int failed_peer; /* after an error: whose link gave it, or -1 */
};

/* The caller has set `routes`, `copying` and what the round holds for the algorithm. */
static inline void bcol_executor_start(struct bcol_executor *executor, lmcoll_task *task, bcol_algorithm_fn *list_round,
                                       const struct bcol_group *group)
{
    executor->task = task;
    executor->list_round = list_round;
    executor->group = group;
    executor->next_round = 0;
    executor->round.status = LMNGR_OK;
    executor->round.count = executor->first_unfinished = 0;
}

/* Goes over the round's steps once, and on through later rounds while they finish. Counts in task->progress. */
lmngr_status bcol_executor_advance(struct bcol_executor *executor);

/* Lists up to `room` ranks that the task waits for, and gives their number. */
size_t bcol_executor_awaited(const struct bcol_executor *executor, int *ranks, size_t room);

/* Abandons the task, if there is one. */
void bcol_executor_cancel(struct bcol_executor *executor);

void bcol_executor_free(struct bcol_executor *executor);

#endif
