/* Native teams, which outlast their communicators while requests use them. */
#ifndef HOSTS_MPI_COMM_TEAM_H
#define HOSTS_MPI_COMM_TEAM_H

#include "hosts/mpi/base/deferred.h"
#include "hosts/mpi/base/network.h"
#include "hosts/mpi/comm/members.h"

struct dropin_team {
    struct dropin_deferred deferred;
    lmcoll_team *native;
    atomic_size_t references;
    /* An idle request to use again, or the team's one persistent request. It is disposed of with the team. */
    struct dropin_deferred *_Atomic kept;
    void *topology; /* of a communicator that is gone, for the requests that use it */
    struct dropin_team *next, **link;
};

/* All three give a team with one reference. The first two are collective and wait for all ranks, which succeed or fail
 * together but for a timeout. */
lmngr_status dropin_team_make_world(struct dropin_team **result);
lmngr_status dropin_team_exchange(MPI_Comm handle, const struct dropin_members *members, struct dropin_team **result);

/* Involves no other rank. `number` is the same on all members, and theirs for good. */
lmngr_status dropin_team_derive(const struct dropin_members *members, uint64_t number, struct dropin_team **result);

/* False, on all ranks, if an outside module needs an exchange for every team. */
bool dropin_teams_can_be_derived(void);

static inline struct dropin_team *dropin_team_retain(struct dropin_team *team)
{
    atomic_fetch_add_explicit(&team->references, 1, memory_order_relaxed);
    return team;
}

/* Any thread may call it. The last reference leaves the team on the deferred free list. */
static inline void dropin_team_release(struct dropin_team *team)
{
    if (atomic_fetch_sub(&team->references, 1) == 1)
        dropin_defer_free(&team->deferred);
}

/* Destroys every team, also those of persistent requests that the program never freed. */
void dropin_teams_stop(void);

#endif
