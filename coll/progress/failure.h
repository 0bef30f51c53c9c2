/* Ends a team that cannot go on, and tells its other ranks why. The first failure stands, and every later call gives
 * it. Each of these that gives a status sets the last error. */
#ifndef COLL_FAILURE_H
#define COLL_FAILURE_H

#include "coll/team/team.h"

/* For an error that the call in hand met, described by the last error. `peer` is whose link gave it, or -1. */
lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer);

/* The same for any thread and no call: it abandons nothing. `what` is the call's name, and `link` may be NULL. */
lmngr_status coll_fail_in(lmcoll_team *team, const char *what, lmngr_status status, lmcoll_link *link);

/* For a failure that all ranks know of, or that they cannot be told of. */
void coll_record_failure(lmcoll_team *team, lmngr_status status);

/* Once peers know of the team's ports, with the outcome of joining them. */
lmngr_status coll_team_joined(lmcoll_team *team, lmngr_status status);

lmngr_status coll_repeat_failure(const lmcoll_team *team);
void coll_failure_free(lmcoll_team *team);

/* Set the last error: to why the receipts rejected `peer`'s message; to how its call differs from this rank's. */
void coll_describe_rejection(const lmcoll_team *team, int peer);
void coll_describe_difference(const lmcoll_team *team, int peer, uint32_t theirs, uint32_t own);

#endif
