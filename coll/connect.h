/* Brings up the transports that every rank can use: shared memory within nodes, and one network between them. */
#ifndef COLL_CONNECT_H
#define COLL_CONNECT_H

#include "coll/context.h"

/* Collective. Where shared memory cannot be had, every rank becomes a node of its own. */
lmngr_status coll_connect(struct coll_context *context, struct coll_exchange *exchange);

/* Waits until peers have taken what this rank sent. */
void coll_disconnect(struct coll_context *context);

#endif
