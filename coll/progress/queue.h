/* Requests in flight. A team runs its collectives one after another, on whichever thread polls.
 *
 * That thread holds the team's claim, which is no lock: a thread that finds it taken goes on without it, and leaves a
 * new request in the team's inbox. So a host's callback may call back into the library. */
#ifndef COLL_QUEUE_H
#define COLL_QUEUE_H

#include "coll/progress/request.h"

void coll_enqueue(lmcoll_request *request);
/* Makes a tagged message's request and enqueues it. */
lmngr_status coll_post_message(lmcoll_team *team, enum coll_request_kind kind, struct bcol_span buffer, int peer,
                               int tag, lmcoll_request **posted);

/* A posted team's first request. Both are called with the team's claim, and clear team->creation when it has ended. */
struct coll_posted_creation {
    /* With `watches` it may warn, or time out. */
    lmngr_status (*advance)(lmcoll_team *team, bool watches, bool *moved);
    /* Ends it where it stands. */
    void (*give_up)(lmcoll_team *team);
};

void coll_post_creation(lmcoll_team *team, struct coll_posted_creation *creation);

/* Polls a team's requests once, and with `watches` looks for failures too. True if any moved. */
bool coll_advance_team(lmcoll_team *team, bool watches);
/* The same for a thread that has begun to wait: it may poll for a few microseconds. */
bool coll_spin_on_team(lmcoll_team *team);

enum coll_teams { COLL_ALL_TEAMS, COLL_THREADS_TEAMS };

/* Polls the teams that have requests in flight, on which a rank's peers may be waiting, but for `skipped`. Gives the
 * number on which anything moved. */
int coll_advance_teams(enum coll_teams which, const lmcoll_team *skipped);

/* Whether a team with the progress thread has had a request in flight since the teams were last polled. */
bool coll_thread_has_teams(void);

/* Returns once no other thread can touch a team that has no requests. It gives up a creation that is under way. */
void coll_withdraw_team(lmcoll_team *team);

#endif
