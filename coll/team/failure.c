#include "coll/team/failure.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct coll_failure {
    lmngr_status status;
    lmcoll_failure for_peers;
    int dead_rank; /* in the team, or -1 */
    char text[LMI_ERROR_BYTES];
};

static struct coll_failure unrecorded = {
    LMNGR_ERR_NOMEM, {0}, -1, "the team has failed, and memory has run out; destroy it"};

static void tell_peers(lmcoll_team *team, lmcoll_failure failure)
{
    for (const struct coll_port *port = team->ports; port < team->ports + team->port_count; port++)
        if (port->port && coll_module_of(port->endpoint)->fail)
            coll_module_of(port->endpoint)->fail(port->port, failure);
}

/* Of a rank of the first team; -1 if it is not in this one. */
static int rank_in(const lmcoll_team *team, int first_teams_rank)
{
    int rank = team->size - 1;
    while (rank >= 0 && team->ranks[rank] != first_teams_rank)
        rank--;
    return rank;
}

/* The text is the last error. */
static void record(lmcoll_team *team, lmngr_status status, lmcoll_failure for_peers)
{
    struct coll_failure *failure = malloc(sizeof *failure), *none = NULL;
    if (failure) {
        failure->status = status;
        failure->for_peers = for_peers;
        failure->dead_rank = for_peers.status == LMNGR_ERR_PEER ? rank_in(team, for_peers.rank) : -1;
        snprintf(failure->text, sizeof failure->text, "%s", lmngr_last_error());
    }
    if (!atomic_compare_exchange_strong(&team->failure, &none, failure ? failure : &unrecorded))
        free(failure);
    team->slow_paths = ~0U;
}

/* Peers must know before the buffers that they may be reading go back to the caller, so even a second failure tells. */
static lmngr_status end_team(lmcoll_team *team, lmngr_status status, lmcoll_failure for_peers)
{
    if (!team->failure)
        record(team, status, for_peers);
    const struct coll_failure *first = team->failure;
    if (team->joined)
        tell_peers(team, first == &unrecorded ? for_peers : first->for_peers);
    return coll_repeat_failure(team);
}

/* To others, LMNGR_ERR_PEER would mean that this rank died. */
static lmcoll_failure own_failure(const lmcoll_team *team, lmngr_status status)
{
    return (lmcoll_failure){team->context->setup.rank, status == LMNGR_ERR_PEER ? LMNGR_ERR_MISMATCH : status};
}

static const char *fate_of(lmcoll_failure failure)
{
    switch (failure.status) {
    case LMNGR_ERR_PEER:
        return "died, or left before its part was done";
    case LMNGR_ERR_TIMEOUT:
        return "gave up at its timeout";
    case LMNGR_ERR_ABORTED:
        return "aborted the team";
    case LMNGR_ERR_MISMATCH:
        return "gave up at a message or a call that does not match its own";
    default:
        return "gave up after an error of its own";
    }
}

lmngr_status coll_fail_in(lmcoll_team *team, const char *what, lmngr_status status, lmcoll_link *link)
{
    lmcoll_failure failure = own_failure(team, status);
    if (link && link->module->broken && link->module->broken(link, &failure)) {
        int rank = rank_in(team, failure.rank);
        bool has_detail = strcmp(lmngr_last_error(), "no error") != 0;
        lmi_set_error("%s: rank %d %s%s%.300s; the team can only be destroyed", what, rank >= 0 ? rank : failure.rank,
                      fate_of(failure), has_detail ? ": " : "", has_detail ? lmngr_last_error() : "");
        return end_team(team, failure.status == LMNGR_ERR_TIMEOUT ? LMNGR_ERR_TIMEOUT : LMNGR_ERR_PEER, failure);
    }
    lmi_set_error("%s: %.470s", what, lmngr_last_error());
    /* These would say that the team goes on. */
    bool is_harmless = status == LMNGR_ERR_MISMATCH || status == LMNGR_ERR_ARG || status == LMNGR_ERR_TRUNCATED;
    return end_team(team, is_harmless ? LMNGR_ERR_PEER : status, failure);
}

void coll_record_failure(lmcoll_team *team, lmngr_status status)
{
    record(team, status, own_failure(team, status));
}

lmngr_status coll_team_joined(lmcoll_team *team, lmngr_status status)
{
    team->joined = true;
    /* A posted team may have been aborted meanwhile. */
    if (status != LMNGR_OK || team->failure)
        end_team(team, status, own_failure(team, status));
    return status;
}

lmngr_status coll_repeat_failure(const lmcoll_team *team)
{
    const struct coll_failure *failure = team->failure;
    return LMI_FAIL(failure->status, "%s", failure->text);
}

int coll_list_gone(const lmcoll_team *team, const int **ranks)
{
    const struct coll_failure *failure = team->failure;
    if (team->survivors) {
        *ranks = team->survivors + team->survivor_count;
        return team->size - team->survivor_count;
    }
    *ranks = failure && failure->dead_rank >= 0 ? &failure->dead_rank : NULL;
    return *ranks != NULL;
}

void coll_failure_free(lmcoll_team *team)
{
    if (team->failure != &unrecorded)
        free(team->failure);
}

void coll_record_abort(lmcoll_team *team, const char *reason)
{
    lmi_set_error("rank %d aborted the team%s%.400s; it can only be destroyed", team->rank, reason ? ": " : "",
                  reason ? reason : "");
    end_team(team, LMNGR_ERR_ABORTED, own_failure(team, LMNGR_ERR_ABORTED));
}
