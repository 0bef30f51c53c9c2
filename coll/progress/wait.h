/* What a rank does while nothing moves: spin, watch its peers, drive the host, yield and sleep. */
#ifndef COLL_WAIT_H
#define COLL_WAIT_H

#include "coll/team/team.h"

enum { COLL_CHECK_EVERY_NS = 100000000 };

/* How long one thread has waited. Zero it whenever anything moves. */
struct coll_patience {
    unsigned polls;
    uint64_t since_ns; /* set once they pass the team's spin_polls */
};

unsigned coll_spin_polls(const struct coll_context *context);

/* Whether to poll again at once. */
static inline bool coll_keeps_spinning(const lmcoll_team *team, struct coll_patience *patience)
{
    if (patience->polls >= team->spin_polls)
        return false;
    patience->polls++;
    lmi_cpu_relax();
    return true;
}

/* For a thread that may touch the call in hand, after a poll that moved nothing: looks for an abort, dead peers,
 * ranks in another call, stalls and the timeout. An error has failed the team. */
lmngr_status coll_watch(lmcoll_team *team, uint64_t now_ns);

/* LMNGR_OK, or how the link's peer was lost: LMNGR_ERR_PEER by a death, and otherwise by a rank's failing the team.
 * coll_fail_in() will describe it. */
lmngr_status coll_loss_of(lmcoll_link *link);

/* Moves the host and other teams, and gives up the core if it is time to. A sleep ends if a peer sends or takes
 * something on `port`. */
void coll_rest(lmcoll_team *team, struct coll_patience *patience, uint64_t now_ns, lmcoll_port *port);

/* How long a team's bootstrap has stood still. */
struct coll_meeting {
    uint64_t watched_ns; /* when it was last looked at */
    uint64_t waited_ns, call_waited_ns;
    bool holds_up_a_call, warned;
};

/* coll_watch() and coll_rest() for a bootstrap. `holds_up_a_call` if a collective waits for the team. */
lmngr_status coll_watch_meeting(struct coll_context *context, struct coll_meeting *meeting, bool is_first,
                                bool holds_up_a_call, size_t timeout_ms);
void coll_rest_in_meeting(struct coll_patience *patience);

#endif
