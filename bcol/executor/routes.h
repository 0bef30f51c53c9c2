/* A team's links to its ranks, each opened at its first use. */
#ifndef BCOL_ROUTES_H
#define BCOL_ROUTES_H

#include "bcol/task.h"

struct bcol_route {
    lmcoll_link *link;       /* which carries envelopes, whatever its module does */
    bool sending, receiving; /* a message is under way */
};

struct bcol_routes {
    struct bcol_route *to; /* by rank */
    int size, me;
    const int *node_of; /* by rank; NULL if there is one node */
    lmcoll_port *within_node, *network;
};

lmngr_status bcol_route_open(struct bcol_routes *routes, int rank);
void bcol_routes_close(struct bcol_routes *routes);

BCOL_INLINE lmngr_status bcol_route_ready(struct bcol_routes *routes, int rank)
{
    return LMI_LIKELY(routes->to[rank].link) ? LMNGR_OK : bcol_route_open(routes, rank);
}

/* The port that a waiting rank sleeps on, or NULL. */
static inline lmcoll_port *bcol_port_to_sleep_on(const struct bcol_routes *routes)
{
    return routes->within_node ? routes->within_node : routes->network;
}

/* What peek() of any module has lent is checked by this. */
lmngr_status bcol_check_lent(const lmcoll_message *message, size_t sent_len, const char *bytes, size_t len);

#endif
