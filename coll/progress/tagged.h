/* Tagged messages. They have ports of their own, so they are independent of the team's collectives. */
#ifndef COLL_TAGGED_H
#define COLL_TAGGED_H

#include "coll/progress/request.h"

lmngr_status coll_tagged_create(lmcoll_team *team);
struct bcol_routes *coll_tagged_routes(lmcoll_team *team);
/* The first comes before the team's ports are closed, and the second after. */
void coll_tagged_close(lmcoll_team *team);
void coll_tagged_free(lmcoll_team *team);

/* Both with the team's claim. The second polls up to `polls` more times until anything moves, and says if it did. */
void coll_tagged_admit(lmcoll_team *team, lmcoll_request *request, struct coll_callbacks *due);
bool coll_tagged_advance(lmcoll_team *team, unsigned polls, bool watches, struct coll_callbacks *due);

#endif
