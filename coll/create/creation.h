/* A team in the making. Each step starts one exchange with the other ranks, and names the step that gets its outcome.
 */
#ifndef COLL_CREATION_H
#define COLL_CREATION_H

#include "coll/create/bootstrap.h"
#include "coll/create/context.h"
#include "coll/progress/queue.h"

struct coll_creation;
typedef lmngr_status coll_step_fn(struct coll_creation *creation, lmngr_status outcome);

struct coll_creation {
    struct coll_posted_creation posted;
    struct coll_context *context; /* NULL, as `team` may be, if memory has run out */
    lmcoll_team *team;
    coll_step_fn *next; /* NULL once a step has given the creation's own outcome */
    bool pauses;        /* the next step is the same again, so the caller should do something else first */
    bool is_first;
    struct coll_meeting meeting;
    char *spare_records;                    /* the context's, if they had to be borrowed */
    struct coll_introduction *introduction; /* a first team's; see connect.c */
    struct coll_bootstrap bootstrap;
};

static inline lmngr_status coll_then_agree(struct coll_creation *creation, lmngr_status own, coll_step_fn *next)
{
    coll_bootstrap_agree(&creation->bootstrap, own);
    creation->next = next;
    return LMNGR_PENDING;
}

/* This rank's record is in place. */
static inline lmngr_status coll_then_gather(struct coll_creation *creation, size_t len, coll_step_fn *next)
{
    coll_bootstrap_gather(&creation->bootstrap, len);
    creation->next = next;
    return LMNGR_PENDING;
}

/* connect.c: a first team's first step. It brings up the modules that all ranks can use, and goes on to the ports. */
lmngr_status coll_connect(struct coll_creation *creation, const lmcoll_team_params *params, lmngr_status own);
void coll_introduction_free(struct coll_introduction *introduction);

/* ports.c: every team's last steps. If `own` is LMNGR_OK, the team's ranks are filled in. */
lmngr_status coll_open_ports(struct coll_creation *creation, lmngr_status own);
size_t coll_port_info_len(const struct coll_context *context);
/* The same with no exchange, for a team that has its number, where the context needs no ids. */
lmngr_status coll_open_numbered_ports(lmcoll_team *team);
void coll_close_ports(lmcoll_team *team);

#endif
