/* Native teams, which outlast their communicators while requests use them. */
#ifndef HOSTS_MPI_COMM_TEAM_H
#define HOSTS_MPI_COMM_TEAM_H

#include "hosts/mpi/base/deferred.h"
#include "hosts/mpi/comm/bootstrap.h"
#include "hosts/mpi/front.h"

struct dropin_team {
    struct dropin_deferred deferred;
    lmcoll_team *native;
    atomic_size_t references;
    struct dropin_request *_Atomic kept; /* an idle request to use again, or the team's one persistent request */
    _Atomic lmngr_status status;         /* of its making */
    lmcoll_request *first_request;       /* whose end says that a posted team is made */
    void *topology;                      /* of a communicator that is gone, for the requests that use it */
    struct dropin_bootstrap bootstrap;
    struct dropin_team *next, **link;
};

/* All are collective over the communicator, and give a team with one reference. The first two wait for all its ranks,
 * which succeed or fail together. */
lmngr_status dropin_team_make_world(struct dropin_team **result);
lmngr_status dropin_team_make(MPI_Comm handle, const int *world_ranks, struct dropin_team **result);
lmngr_status dropin_team_post(MPI_Comm handle, const int *world_ranks, struct dropin_team **result);

/* Until a posted team is made, or has failed on all ranks. */
lmngr_status dropin_team_wait(struct dropin_team *team);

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

/* Waits for the teams that are being made, since other ranks do. */
void dropin_teams_drain(void);

/* Destroys every team, also those of persistent requests that the program never freed. */
void dropin_teams_stop(void);

/* ---- request.c ---- */

/* Frees a team's kept request. */
void dropin_request_discard(struct dropin_request *request);

/* Keeps dropin_in_flight, and tells the front end. */
void dropin_flight_begin(void);
void dropin_flight_end(void);

#endif
