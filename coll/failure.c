#include "coll/failure.h"

#include "coll/engine.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static lmngr_status end_team(lmcoll_team *team, lmngr_status status, lmcoll_failure failure, const char *cause)
{
    char text[LMI_ERROR_BYTES];
    snprintf(text, sizeof text, "%s: %.470s", bcol_collective_names[team->wait.collective], cause);
    team->failure = status;
    free(team->failure_text);
    team->failure_text = strdup(text);
    team->takes_short_path = false;
    /* Peers must know before the buffers that they may be reading go back to the caller. */
    if (team->shm)
        bcol_shm_fail(team->shm, failure);
    lmcoll_port *network = team->routes.network;
    if (network && network->endpoint->module->fail)
        network->endpoint->module->fail(network, failure);
    coll_engine_cancel(team);
    return LMI_FAIL(status, "%s", text);
}

lmngr_status coll_fail_with(lmcoll_team *team, lmcoll_failure failure, const char *detail)
{
    int rank = 0;
    while (rank < team->size && team->ranks[rank] != failure.rank)
        rank++;
    char cause[LMI_ERROR_BYTES];
    snprintf(cause, sizeof cause, "rank %d %s%s%.300s; the team can only be destroyed",
             rank < team->size ? rank : failure.rank,
             failure.status == LMNGR_ERR_PEER      ? "died, or left before its part was done"
             : failure.status == LMNGR_ERR_TIMEOUT ? "gave up at its timeout"
                                                   : "gave up after an error of its own",
             *detail ? ": " : "", detail);
    return end_team(team, failure.status == LMNGR_ERR_TIMEOUT ? LMNGR_ERR_TIMEOUT : LMNGR_ERR_PEER, failure, cause);
}

lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer)
{
    char cause[LMI_ERROR_BYTES];
    snprintf(cause, sizeof cause, "%s", lmngr_last_error());
    lmcoll_link *link = peer >= 0 ? team->routes.links[peer] : NULL;
    lmcoll_failure failure;
    if (link && link->module->broken && link->module->broken(link, &failure))
        return coll_fail_with(team, failure, cause);
    /* To others, LMNGR_ERR_PEER would mean that this rank died. */
    failure = (lmcoll_failure){team->context->rank, status == LMNGR_ERR_PEER ? LMNGR_ERR_SYSTEM : status};
    return end_team(team, status == LMNGR_ERR_MISMATCH || status == LMNGR_ERR_ARG ? LMNGR_ERR_PEER : status, failure,
                    cause);
}

lmngr_status coll_repeat_failure(const lmcoll_team *team)
{
    return LMI_FAIL(team->failure, "%s", team->failure_text ? team->failure_text : "the team has failed; destroy it");
}
