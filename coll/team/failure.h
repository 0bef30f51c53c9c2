/* Ends a team that cannot go on, and tells its other ranks why. The first failure stands, and every later call gives
 * it. Each of these that gives a status sets the last error. */
#ifndef COLL_FAILURE_H
#define COLL_FAILURE_H

#include "coll/team/team.h"

/* For an error that the last error describes, on any thread. `what` is the call's name, and `link`, which may be NULL,
 * is the one that gave the error. It abandons no call: see coll_fail(). */
lmngr_status coll_fail_in(lmcoll_team *team, const char *what, lmngr_status status, lmcoll_link *link);

/* For a failure that all ranks know of, or that they cannot be told of. */
void coll_record_failure(lmcoll_team *team, lmngr_status status);

/* Any thread may call it. `reason` may be NULL. */
void coll_record_abort(lmcoll_team *team, const char *reason);

/* Once peers know of the team's ports, with the outcome of joining them. */
lmngr_status coll_team_joined(lmcoll_team *team, lmngr_status status);

lmngr_status coll_repeat_failure(const lmcoll_team *team);
/* For lmcoll_team_info. Gives their number. */
int coll_list_gone(const lmcoll_team *team, const int **ranks);
void coll_failure_free(lmcoll_team *team);

#endif
