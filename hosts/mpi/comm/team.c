#include "hosts/mpi/comm/team.h"

#include "hosts/mpi/base/call.h"
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

static struct {
    lmcoll_team *world;
    atomic_size_t being_made;
    pthread_mutex_t lock; /* guards the list */
    struct dropin_team *all;
} teams = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void destroy_native(struct dropin_team *team)
{
    struct dropin_request *kept = atomic_exchange(&team->kept, NULL);
    if (kept)
        dropin_request_discard(kept);
    if (team->native)
        lmcoll_team_destroy(team->native);
    team->native = NULL;
    dropin_bootstrap_close(&team->bootstrap);
}

static void dispose(struct dropin_deferred *deferred)
{
    struct dropin_team *team = (struct dropin_team *)deferred;
    pthread_mutex_lock(&teams.lock);
    if ((*team->link = team->next))
        team->next->link = team->link;
    pthread_mutex_unlock(&teams.lock);
    destroy_native(team);
    free(team->topology);
    free(team);
}

static struct dropin_team *allocate(MPI_Comm handle, bool is_posted)
{
    struct dropin_team *team = calloc(1, sizeof *team);
    if (!team)
        return LMI_FAIL(NULL, "there is no memory to make a team");
    team->deferred.dispose = dispose;
    atomic_init(&team->references, 1);
    dropin_bootstrap_open(&team->bootstrap, handle, is_posted);
    pthread_mutex_lock(&teams.lock);
    team->link = &teams.all;
    if ((team->next = teams.all))
        team->next->link = &team->next;
    teams.all = team;
    pthread_mutex_unlock(&teams.lock);
    return team;
}

static lmngr_status hand_over(struct dropin_team *team, lmngr_status status, struct dropin_team **result)
{
    if (status == LMNGR_OK)
        *result = team;
    else
        dropin_team_release(team);
    return status;
}

lmngr_status dropin_team_make_world(struct dropin_team **result)
{
    struct dropin_team *team = allocate(dropin_network_comm(), false);
    if (!team)
        return LMNGR_ERR_NOMEM;
    lmcoll_bootstrap bootstrap = dropin_bootstrap_callbacks(&team->bootstrap);
    lmcoll_p2p p2p = dropin_network_p2p();
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .rank = team->bootstrap.rank,
                                 .size = team->bootstrap.size,
                                 .bootstrap = &bootstrap,
                                 .p2p = &p2p,
                                 .progress = dropin_network_progress,
                                 .flags = LMCOLL_TEAM_WATCHED | (dropin_settings.threaded ? 0 : LMCOLL_TEAM_NO_THREAD)};
    lmngr_status status = lmcoll_team_create(&params, &team->native);
    teams.world = team->native;
    return hand_over(team, status, result);
}

lmngr_status dropin_team_make(MPI_Comm handle, const int *world_ranks, struct dropin_team **result)
{
    struct dropin_team *team = allocate(handle, false);
    if (!team)
        return LMNGR_ERR_NOMEM;
    lmcoll_bootstrap bootstrap = dropin_bootstrap_callbacks(&team->bootstrap);
    return hand_over(
        team, lmcoll_team_create_subset(teams.world, world_ranks, team->bootstrap.size, &bootstrap, &team->native),
        result);
}

static void note_made(void *arg, lmngr_status status)
{
    struct dropin_team *team = arg;
    if (status != LMNGR_OK)
        dropin_report_note(lmngr_last_error());
    lmcoll_request_free(team->first_request);
    team->status = status;
    dropin_team_release(team);
    teams.being_made--;
    dropin_flight_end();
}

/* Only the team's user may test it, but any thread may finish a request. */
static lmngr_status watch_making(struct dropin_team *team)
{
    lmcoll_args args = {.struct_size = sizeof args, .collective = LMCOLL_BARRIER};
    lmngr_status status = lmcoll_request_create(team->native, &args, &team->first_request);
    if (status != LMNGR_OK)
        return status;
    team->status = LMNGR_PENDING;
    teams.being_made++;
    lmcoll_request_notify(team->first_request, note_made, dropin_team_retain(team));
    dropin_flight_begin();
    if ((status = lmcoll_request_start(team->first_request)) < 0)
        note_made(team, status);
    return LMNGR_OK;
}

lmngr_status dropin_team_post(MPI_Comm handle, const int *world_ranks, struct dropin_team **result)
{
    int size;
    PMPI_Comm_size(handle, &size);
    if (size == 1)
        return dropin_team_make(handle, world_ranks, result);
    struct dropin_team *team = allocate(handle, true);
    if (!team)
        return LMNGR_ERR_NOMEM;
    lmcoll_bootstrap bootstrap = dropin_bootstrap_callbacks(&team->bootstrap);
    lmngr_status status = lmcoll_team_post_subset(teams.world, world_ranks, size, &bootstrap, &team->native);
    return hand_over(team, status == LMNGR_OK ? watch_making(team) : status, result);
}

static void wait_a_little(void)
{
    dropin_network_progress(NULL);
    if (lmcoll_progress() == 0)
        sched_yield();
}

lmngr_status dropin_team_wait(struct dropin_team *team)
{
    while (team->status == LMNGR_PENDING)
        wait_a_little();
    return team->status;
}

void dropin_teams_drain(void)
{
    while (teams.being_made > 0)
        wait_a_little();
}

void dropin_teams_stop(void)
{
    dropin_free_deferred();
    for (struct dropin_team *team = teams.all; team; team = team->next)
        destroy_native(team);
}
