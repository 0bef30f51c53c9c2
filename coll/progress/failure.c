#include "coll/progress/failure.h"

#include "coll/progress/queue.h"
#include "coll/schedule/run.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct coll_failure {
    lmngr_status status;
    lmcoll_failure for_peers;
    char text[LMI_ERROR_BYTES];
};

static struct coll_failure unrecorded = {
    LMNGR_ERR_NOMEM, {0}, "the team has failed, and memory has run out; destroy it"};

static void tell_peers(lmcoll_team *team, lmcoll_failure failure)
{
    for (const struct coll_port *port = team->ports; port < team->ports + team->port_count; port++)
        if (port->port && coll_module_of(port->endpoint)->fail)
            coll_module_of(port->endpoint)->fail(port->port, failure);
}

/* The text is the last error. */
static void record(lmcoll_team *team, lmngr_status status, lmcoll_failure for_peers)
{
    struct coll_failure *failure = malloc(sizeof *failure), *none = NULL;
    if (failure) {
        failure->status = status;
        failure->for_peers = for_peers;
        snprintf(failure->text, sizeof failure->text, "%s", lmngr_last_error());
    }
    if (!atomic_compare_exchange_strong(&team->failure, &none, failure ? failure : &unrecorded))
        free(failure);
    team->detours = ~0U;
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
        int rank = 0;
        while (rank < team->size && team->ranks[rank] != failure.rank)
            rank++;
        bool has_detail = strcmp(lmngr_last_error(), "no error") != 0;
        lmi_set_error("%s: rank %d %s%s%.300s; the team can only be destroyed", what,
                      rank < team->size ? rank : failure.rank, fate_of(failure), has_detail ? ": " : "",
                      has_detail ? lmngr_last_error() : "");
        return end_team(team, failure.status == LMNGR_ERR_TIMEOUT ? LMNGR_ERR_TIMEOUT : LMNGR_ERR_PEER, failure);
    }
    lmi_set_error("%s: %.470s", what, lmngr_last_error());
    /* These would say that the team goes on. */
    bool is_harmless = status == LMNGR_ERR_MISMATCH || status == LMNGR_ERR_ARG || status == LMNGR_ERR_TRUNCATED;
    return end_team(team, is_harmless ? LMNGR_ERR_PEER : status, failure);
}

lmngr_status coll_fail(lmcoll_team *team, lmngr_status status, int peer)
{
    if (!team->abandoned) {
        coll_fail_in(team, bcol_collective_names[team->call->task.collective], status,
                     peer >= 0 && peer < team->size ? team->routes.to[peer].link : NULL);
        coll_engine_cancel(team);
    }
    team->abandoned = true;
    team->receipts.unusual = 0;
    return coll_repeat_failure(team);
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

void coll_failure_free(lmcoll_team *team)
{
    if (team->failure != &unrecorded)
        free(team->failure);
}

lmngr_status lmcoll_team_abort(lmcoll_team *team, const char *reason)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to abort is NULL");
    lmi_set_error("rank %d aborted the team%s%.400s; it can only be destroyed", team->rank, reason ? ": " : "",
                  reason ? reason : "");
    coll_begin_abort(team);
    end_team(team, LMNGR_ERR_ABORTED, own_failure(team, LMNGR_ERR_ABORTED));
    coll_end_abort(team);
    return LMNGR_OK;
}

/* ---- Calls that differ ---- */

static void name_call(uint32_t signature, char *text, size_t room)
{
    unsigned collective = signature & BCOL_COLLECTIVE_MASK;
    if (collective >= BCOL_COLLECTIVE_COUNT)
        snprintf(text, room, "something unknown");
    else if (coll_is_one_of((lmcoll_collective)collective, COLL_ROOTED))
        snprintf(text, room, "%s with root %u", bcol_collective_names[collective], signature >> BCOL_ROOT_SHIFT);
    else
        snprintf(text, room, "%s", bcol_collective_names[collective]);
}

static uint32_t sequence_of(uint32_t signature)
{
    return signature >> BCOL_SEQUENCE_SHIFT & BCOL_SEQUENCE_MASK;
}

void coll_describe_difference(const lmcoll_team *team, int peer, uint32_t theirs, uint32_t own)
{
    /* If theirs is a call that this rank has behind it, that is the one to compare. */
    uint32_t earlier = team->history[sequence_of(theirs) % COLL_HISTORY];
    if (sequence_of(theirs) != sequence_of(own) && sequence_of(earlier) == sequence_of(theirs) &&
        ((earlier ^ theirs) & ~(uint32_t)BCOL_ANNOUNCES) != 0)
        own = earlier;
    char their_name[48], own_name[48];
    name_call(theirs, their_name, sizeof their_name);
    name_call(own, own_name, sizeof own_name);
    const char *when = sequence_of(theirs) == sequence_of(own) ? "where" : "at another place in its order than where";
    lmi_set_error("rank %d called %s %s rank %d called %s; all ranks must make the same calls in the same order, and "
                  "LMNGR_CHECK=1 shows how they differ",
                  peer, their_name, when, team->rank, own_name);
}

void coll_describe_rejection(const lmcoll_team *team, int peer)
{
    const struct lmcoll_receipts *receipts = &team->receipts;
    uint32_t own = coll_running_call(team)->task.signature;
    if ((receipts->signature ^ own) & ~(uint32_t)BCOL_ANNOUNCES)
        coll_describe_difference(team, peer, receipts->signature, own);
    else
        lmi_set_error(
            "rank %d sent %zu bytes where rank %d expects %zu, so the ranks' counts differ; LMNGR_CHECK=1 shows how",
            peer < 0 ? team->call->task.root : peer, receipts->sent_len, team->rank, receipts->room);
}
