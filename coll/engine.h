/* Takes a team through one call at a time: the check of its arguments, the call itself, and the tuner's turns. */
#ifndef COLL_ENGINE_H
#define COLL_ENGINE_H

#include "coll/check.h"
#include "coll/pipeline.h"
#include "coll/tuner.h"

struct coll_engine {
    struct coll_pipeline pipeline;
    enum { COLL_IDLE, COLL_CHECKING, COLL_LINING_UP, COLL_RUNNING, COLL_VOTING } phase;
    struct coll_check *check;
    int check_step;
    struct coll_tuner *tuner;
    struct coll_way way;
    struct coll_contest *contest;
    uint64_t trial_start_ns;
};

/* Starts the call, or goes on with it; call again with the same one while it gives LMNGR_PENDING. It never waits.
 * Any error but LMNGR_ERR_MISMATCH has failed the team. */
lmngr_status coll_engine_advance(lmcoll_team *team, const struct coll_call *call, bool *moved);

/* For a short call that is one task: starts the walk that does all of it, with no plan. NULL if it is not such. */
struct bcol_walk *coll_engine_start_walk(lmcoll_team *team, const struct coll_call *call);

/* Abandons the call in hand, if there is one. */
void coll_engine_cancel(lmcoll_team *team);
void coll_engine_free(lmcoll_team *team);

#endif
