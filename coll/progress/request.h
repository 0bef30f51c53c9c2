/* A collective or a tagged message that may be in flight. */
#ifndef COLL_REQUEST_H
#define COLL_REQUEST_H

#include "coll/progress/matching.h"
#include "coll/progress/wait.h"
#include "coll/schedule/call.h"

enum coll_request_kind { COLL_COLLECTIVE, COLL_SEND, COLL_RECEIVE };

struct lmcoll_request {
    lmcoll_team *team;
    enum coll_request_kind kind;
    bool begun;
    atomic_bool is_in_slot; /* and not on the heap; the slot is free once this is false */
    struct lmcoll_request *next;
    struct coll_patience patience; /* of whoever waits for it */

    void (*done)(void *arg, lmngr_status status);
    void *done_arg;
    char *error; /* of a failure, if there was memory for it */
    lmngr_status outcome;
    _Atomic lmngr_status status; /* LMNGR_PENDING while in flight; its last store publishes the result and the error */

    /* Last, since only as much as its kind needs is allocated. */
    union {
        struct coll_call call;
        struct coll_message {
            char *data;
            size_t len;
            int peer, tag;
            /* A receive's alone: until it has matched a message, and afterwards. */
            union {
                struct coll_posted_receive posted;
                lmcoll_envelope matched;
            };
        } message;
    };
};

/* Finished requests whose callbacks are due, in order. */
struct coll_callbacks {
    lmcoll_request *first, *last;
};

/* With the team's claim. The last error describes a failure. */
void coll_finish_request(lmcoll_request *request, lmngr_status outcome, struct coll_callbacks *due);

/* With no claim and no lock. */
void coll_run_callbacks(struct coll_callbacks *due);

/* A request of the team's that is not in flight, or NULL with the last error set. With the team's claim, a message may
 * get one of the team's slots, which costs no allocation and no atomic read-modify-write. */
lmcoll_request *coll_allocate_request(lmcoll_team *team, enum coll_request_kind kind, bool has_claim);
/* Those that have not been freed. */
size_t coll_count_requests(const lmcoll_team *team);

/* Runs a call to its end, behind those that are in flight. */
lmngr_status coll_run_behind_queue(lmcoll_team *team, const struct coll_call *call);

#endif
