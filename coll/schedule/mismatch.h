/* Describes how ranks' calls differ. Both set the last error. */
#ifndef COLL_MISMATCH_H
#define COLL_MISMATCH_H

#include "coll/team/team.h"

/* `theirs` and `own` are signatures. */
void coll_describe_difference(const lmcoll_team *team, int peer, uint32_t theirs, uint32_t own);

/* Why the team's receipts rejected `peer`'s message in the call whose signature is `own`. */
void coll_describe_rejection(const lmcoll_team *team, int peer, uint32_t own);

#endif
