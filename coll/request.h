/* Collectives in flight. A team runs its requests one after another, on whichever thread polls. */
#ifndef COLL_REQUEST_H
#define COLL_REQUEST_H

#include "coll/call.h"

/* Runs a call to its end, behind any that are in flight. */
lmngr_status coll_run_blocking(lmcoll_team *team, const struct coll_call *call);

/* Polls the requests of the process's other teams, on which this one's peers may be waiting. True if any moved. */
bool coll_advance_others(const lmcoll_team *team);

#endif
