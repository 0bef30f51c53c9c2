/* Ends a team that cannot go on, and tells its other ranks why. Each of these sets the last error. */
#ifndef COLL_FAILURE_H
#define COLL_FAILURE_H

#include "coll/team.h"

/* For an error that this rank met, described by the last error. `peer` is whose link gave it, or -1. */
lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer);

/* For a rank's death, or an error that another met. `detail` may be empty. */
lmngr_status coll_fail_with(lmcoll_team *team, lmcoll_failure failure, const char *detail);

/* What every later call on a failed team gives. */
lmngr_status coll_repeat_failure(const lmcoll_team *team);

#endif
