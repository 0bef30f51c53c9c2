/* Chooses how long messages cross a node by timing the variants on the program's own calls. Every variant gives the
 * same bits. Ranks count calls alike and share their times, so they always choose alike. They share them only as they
 * enter a call that makes all wait for each other anyway, so the tuner adds no such point to a program. */
#ifndef COLL_TUNER_H
#define COLL_TUNER_H

#include "bcol/executor/executor.h"
#include "coll/schedule/choose.h"
#include "coll/schedule/schedule.h"

struct coll_variant {
    struct bcol_copying copying;
    /* Unless segment_len is 0, these two replace the schedule's. */
    size_t segment_len;
    enum bcol_method method;
};

static const struct coll_variant coll_plain_variant = {.copying.single_copy_from = SIZE_MAX};

/* Gives a schedule of one algorithm over the whole team its trials, if it has variants that differ. */
lmngr_status coll_plan_trials(struct coll_schedule *schedule, lmcoll_collective collective,
                              const struct coll_shape *shape);

/* The variant for a long call. True if the call is a trial, to be timed. */
bool coll_choose_variant(const struct coll_schedule *schedule, const struct coll_call *call,
                         struct coll_variant *variant);

/* True after the last trial, when the times wait to be shared. */
bool coll_record_trial(struct coll_trials *trials, uint64_t ns, size_t len);

/* Trials whose times wait to be shared. */
void coll_queue_vote(struct coll_trials **queue, struct coll_trials *trials);
lmcoll_args coll_next_vote(struct coll_trials *queue);
void coll_count_vote(struct coll_trials **queue);

#endif
