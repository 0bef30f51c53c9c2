/* What a rank does while its collective stands still: spin, drive the host, watch its peers, yield and sleep. */
#ifndef COLL_WAIT_H
#define COLL_WAIT_H

#include "coll/team.h"

unsigned coll_spin_polls(const struct coll_context *context);

/* After a poll that moved nothing: looks for dead peers, stalls and the timeout. An error has failed the team. */
lmngr_status coll_watch(lmcoll_team *team);

/* After coll_watch(): moves the host and other teams, and gives up the core if it is time to. `rest` is a copy of the
 * team's wait, so that this needs no lock. */
void coll_rest(lmcoll_team *team, const struct coll_wait *rest);

/* Whether to poll again at once. Whoever sees anything move sets team->wait.polls to 0. */
static inline bool coll_keeps_spinning(lmcoll_team *team)
{
    if (team->wait.polls >= team->wait.spin_polls)
        return false;
    team->wait.polls++;
    lmi_cpu_relax();
    return true;
}

/* All three, for a thread that has the team to itself. */
static inline lmngr_status coll_idle(lmcoll_team *team)
{
    if (coll_keeps_spinning(team))
        return LMNGR_OK;
    lmngr_status status = coll_watch(team);
    if (status == LMNGR_OK)
        coll_rest(team, &team->wait);
    return status;
}

#endif
