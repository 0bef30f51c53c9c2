/* Chooses how long messages cross a node by timing the ways on the program's own calls. Every way gives the same
 * bits. Ranks count calls alike and share their times, so they always choose alike. */
#ifndef COLL_TUNER_H
#define COLL_TUNER_H

#include "coll/call.h"

struct coll_way {
    struct bcol_shm_way shm;
    bool streaming;
    uint8_t method; /* of a reduction: BCOL_DIRECT, BCOL_SPLIT or COLL_NOT_FORCED */
};

/* The way to take without measuring. */
struct coll_way coll_usual_way(const lmcoll_team *team, const struct coll_call *call);

struct coll_tuner;
struct coll_contest;

/* The way for this call. If *trial is set the call is part of that contest, to be started after a barrier, and timed.
 */
lmngr_status coll_tuner_choose(struct coll_tuner **tuner, const lmcoll_team *team, const struct coll_call *call,
                               struct coll_way *way, struct coll_contest **trial);

/* True after the last trial, with `vote` to run before coll_tuner_decide(). */
bool coll_tuner_record(struct coll_contest *contest, uint64_t ns, size_t len, lmcoll_args *vote);
void coll_tuner_decide(struct coll_contest *contest);

void coll_tuner_free(struct coll_tuner *tuner);

#endif
