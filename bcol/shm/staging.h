/* Blocks that a port borrows from the pool to stage long messages. */
#ifndef BCOL_SHM_STAGING_H
#define BCOL_SHM_STAGING_H

#include "bcol/shm/state.h"

/* The port's borrowed staging if it has any or, for a new message, can get some at once; else its spare staging. */
struct shm_staging *bcol_shm_claim_staging(struct shm_port *port, bool is_new_message);
void bcol_shm_unclaim_staging(struct shm_port *port, const struct shm_staging *staging);

/* With the endpoint's lock held, once no peer will read the port's blocks. */
void bcol_shm_return_blocks(struct shm_port *port);

#endif
