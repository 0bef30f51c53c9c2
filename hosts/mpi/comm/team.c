#include "hosts/mpi/comm/team.h"

#include "hosts/mpi/base/call.h"
#include "hosts/mpi/comm/bootstrap.h"
#include <pthread.h>
#include <stdlib.h>

static struct {
    lmcoll_team *world;
    bool can_be_derived;
    pthread_mutex_t lock; /* guards the list */
    struct dropin_team *all;
} teams = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void destroy_native(struct dropin_team *team)
{
    struct dropin_deferred *kept = atomic_exchange(&team->kept, NULL);
    if (kept)
        kept->dispose(kept);
    if (team->native)
        lmcoll_team_destroy(team->native);
    team->native = NULL;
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

static struct dropin_team *allocate(void)
{
    struct dropin_team *team = calloc(1, sizeof *team);
    if (!team)
        return LMI_FAIL(NULL, "there is no memory to make a team");
    team->deferred.dispose = dispose;
    atomic_init(&team->references, 1);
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

/* Tries it with all ranks, under a number that no communicator has. */
static bool world_can_derive(void)
{
    struct dropin_members *members = dropin_members_create(dropin_settings.ranks);
    for (int rank = 0; members && rank < members->size; rank++)
        members->ranks[rank] = rank;
    lmcoll_team *trial;
    int works = members && lmcoll_team_derive(teams.world, members->ranks, members->size, 0, &trial) == LMNGR_OK;
    if (works)
        lmcoll_team_destroy(trial);
    dropin_members_release(members);
    DROPIN_HOST(Allreduce)(MPI_IN_PLACE, &works, 1, MPI_INT, MPI_MIN, dropin_network_comm());
    return works;
}

lmngr_status dropin_team_make_world(struct dropin_team **result)
{
    struct dropin_team *team = allocate();
    if (!team)
        return LMNGR_ERR_NOMEM;
    struct dropin_bootstrap exchange = {.comm = dropin_network_comm()};
    lmcoll_bootstrap bootstrap = dropin_bootstrap_callbacks(&exchange);
    lmcoll_p2p p2p = dropin_network_p2p();
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .size = dropin_settings.ranks,
                                 .bootstrap = &bootstrap,
                                 .p2p = &p2p,
                                 .progress = dropin_network_progress,
                                 .flags = LMCOLL_TEAM_WATCHED | (dropin_settings.threaded ? 0 : LMCOLL_TEAM_NO_THREAD)};
    PMPI_Comm_rank(exchange.comm, &params.rank);
    lmngr_status status = lmcoll_team_create(&params, &team->native);
    teams.world = team->native;
    teams.can_be_derived = status == LMNGR_OK && world_can_derive();
    return hand_over(team, status, result);
}

lmngr_status dropin_team_exchange(MPI_Comm handle, const struct dropin_members *members, struct dropin_team **result)
{
    struct dropin_team *team = allocate();
    if (!team)
        return LMNGR_ERR_NOMEM;
    struct dropin_bootstrap exchange = {.comm = handle};
    lmcoll_bootstrap bootstrap = dropin_bootstrap_callbacks(&exchange);
    return hand_over(
        team, lmcoll_team_create_subset(teams.world, members->ranks, members->size, &bootstrap, &team->native), result);
}

lmngr_status dropin_team_derive(const struct dropin_members *members, uint64_t number, struct dropin_team **result)
{
    struct dropin_team *team = allocate();
    if (!team)
        return LMNGR_ERR_NOMEM;
    return hand_over(team, lmcoll_team_derive(teams.world, members->ranks, members->size, number, &team->native),
                     result);
}

bool dropin_teams_can_be_derived(void)
{
    return teams.can_be_derived;
}

void dropin_teams_stop(void)
{
    dropin_free_deferred();
    for (struct dropin_team *team = teams.all; team; team = team->next)
        destroy_native(team);
}
