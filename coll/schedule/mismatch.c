#include "coll/schedule/mismatch.h"

#include "coll/schedule/call.h"
#include <stdio.h>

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

void coll_describe_rejection(const lmcoll_team *team, int peer, uint32_t own)
{
    const struct lmcoll_receipts *receipts = &team->receipts;
    if ((receipts->signature ^ own) & ~(uint32_t)BCOL_ANNOUNCES)
        coll_describe_difference(team, peer, receipts->signature, own);
    else
        lmi_set_error(
            "rank %d sent %zu bytes where rank %d expects %zu, so the ranks' counts differ; LMNGR_CHECK=1 shows how",
            peer < 0 ? team->call->task.root : peer, receipts->sent_len, team->rank, receipts->room);
}
