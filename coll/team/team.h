/* A team's state, which the folders above this one fill in and use. */
#ifndef COLL_TEAM_H
#define COLL_TEAM_H

#include "bcol/executor/routes.h"
#include "coll/team/hierarchy.h"

enum { COLL_LEVELS = LMCOLL_LEVEL_NETWORK + 1, COLL_MOST_PORTS = COLL_MOST_ENDPOINTS + 2, COLL_HISTORY = 4 };

/* The team's use of one endpoint. */
struct coll_port {
    struct coll_endpoint *endpoint;
    lmcoll_port *port; /* NULL if this rank has no use for it */
    uint32_t own_id;   /* as the context lent it */
    uint32_t *ids;     /* by rank; NULL for a built-in module, whose ports have the team's number */
    bool is_taken;     /* some rank uses its whole operations */
    struct coll_offer {
        void *group;
        lmcoll_operation *operations; /* by collective; NULL if there is no offer, or it was not taken */
    } offers[COLL_LEVELS];
};

/* How long the collective in hand has stood still. */
struct coll_stall {
    uint64_t since_ns; /* 0 whenever anything has moved; the rest is then out of date */
    uint64_t checked_ns;
    bool warned;
    int lost_rank; /* a peer is lost, and one more poll will show whether its last message came; else -1 */
};

struct lmcoll_team {
    int rank, size;
    /* Collectives in flight, and a posted creation. While there are any, only a thread that has the claim may touch
     * what collectives change. While there are none, the thread that starts them may. */
    atomic_size_t queued;
    atomic_uint slow_paths; /* a bit for each collective that needs more than its schedule; see schedule/run.h */
    unsigned spin_polls;
    const struct bcol_kernels *kernels;
    uint64_t sequence;              /* of the next call that all ranks make */
    uint32_t history[COLL_HISTORY]; /* the signatures of the last few */
    struct coll_call *call;         /* in hand */
    struct lmcoll_receipts receipts;
    struct coll_stall stall;
    char tokens[2]; /* a barrier's vectors */
    struct coll_schedule **schedules[BCOL_COLLECTIVE_COUNT];
    struct coll_engine *engine; /* made with the first schedule */

    struct coll_context *context;
    int *ranks;      /* in the first team */
    uint64_t number; /* the same on all its ranks, and no other team's */
    atomic_size_t timeout_ms;
    struct coll_hierarchy hierarchy;
    struct bcol_routes routes;
    struct coll_port ports[COLL_MOST_PORTS]; /* one for each endpoint, and then those of tagged messages */
    int port_count;
    bool has_outside_bcast, has_long_network_allreduce; /* in any rank's groups */
    struct coll_tagged *tagged;                         /* NULL without LMCOLL_TEAM_TAGGED */
    char *description;

    struct coll_posted_creation *creation;  /* while a posted team is being made */
    _Atomic lmngr_status made;              /* LMNGR_PENDING until then */
    bool is_given_up;                       /* a subteam that was not made, though peers may know of its ports */
    atomic_bool joined;                     /* peers know of its ports */
    _Atomic(struct coll_failure *) failure; /* once the team can only be destroyed */
    bool abandoned;                         /* its collectives have been, after that */

    /* See create/shrink.c. */
    bool has_voted;
    int *survivors; /* all its ranks: first those that it was shrunk to, and then the rest; NULL until then */
    int survivor_count;

    /* See progress/queue.c. */
    atomic_bool claimed, listed;
    atomic_size_t requests, waiters, aborters;
    atomic_size_t tagged_in_inbox;
    size_t tagged_in_flight; /* the rest, which a thread with the claim has admitted */
    char *slots; /* for tagged messages' requests, which `requests` does not count; see progress/request.c */
    size_t next_slot;
    _Atomic(struct lmcoll_request *) inbox;
    struct lmcoll_request *first_queued, *last_queued;
    struct lmcoll_team *next_listed;
};

/* NULL if memory has run out. It holds the context. */
lmcoll_team *coll_team_allocate(struct coll_context *context, int size, int rank);

/* LMNGR_OK once the team has been made; otherwise it sets the last error. */
lmngr_status coll_check_made(const lmcoll_team *team);

/* Closes a port's group at one level, or all the team's. */
void coll_close_group(struct coll_port *port, lmcoll_level level);
void coll_close_groups(lmcoll_team *team);

static inline size_t coll_timeout_ms(const lmcoll_team *team)
{
    return atomic_load_explicit(&team->timeout_ms, memory_order_relaxed);
}

#endif
