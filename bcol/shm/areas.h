/* Finds a rank's area by its team's number, and says when an area may be used again. Nothing here waits for a peer. */
#ifndef BCOL_SHM_AREAS_H
#define BCOL_SHM_AREAS_H

#include "bcol/shm/state.h"

/* ---- The owner, with the endpoint's lock held ---- */

/* Gives the port an empty area, which no peer can find yet. */
lmngr_status bcol_shm_take_area(struct shm_port *port);
/* False if this rank has an area with the port's number already. */
bool bcol_shm_publish_area(struct shm_port *port);
/* Whether every other member has closed its port. It misses those that did so before this area was published. */
bool bcol_shm_all_have_left(const struct shm_port *port);
/* False, and nothing changes, while a peer holds the area. */
bool bcol_shm_withdraw_area(struct shm_port *port);
/* For an area that is not published. */
void bcol_shm_return_area(struct shm_port *port);
/* At the endpoint's end, it lets go of all that were returned. */
void bcol_shm_forget_areas(struct shm_endpoint *endpoint);

/* ---- Peers, on any thread ---- */

/* Keeps a member's area from being used again. LMNGR_PENDING if the member has none, yet or any more. */
lmngr_status bcol_shm_hold_area(const struct shm_port *port, int member, struct shm_area **held);
/* With `leaves`, the holder also says that it has closed its port. */
void bcol_shm_drop_area(struct shm_area *area, bool leaves);

/* Looks for link->area until it is found. */
static inline lmngr_status shm_area_ready(struct shm_link *link)
{
    return link->area ? LMNGR_OK : bcol_shm_hold_area(link->port, link->reader.member, &link->area);
}

#endif
