/* Sums and averages of the 16-bit floating types, added up as floats and rounded once. */
#ifndef COLL_ACCUMULATE_H
#define COLL_ACCUMULATE_H

#include "coll/schedule/call.h"

struct coll_accumulator;

/* The call is not empty. `*kept` is NULL before a team's first such call, and is kept for the later ones. */
lmngr_status coll_accumulate_begin(struct coll_accumulator **kept, const lmcoll_team *team,
                                   const struct coll_call *call);

/* If the call is to run as one reduction in rank order, makes a copy of the call into that, and gives true. */
bool coll_accumulate_in_order(struct coll_accumulator *accumulator, struct coll_call *copy);

/* Otherwise the call is a series of other collectives. Once the one before has ended: LMNGR_PENDING with the next in
 * *next, or LMNGR_OK if the call is done. */
lmngr_status coll_accumulate_step(struct coll_accumulator *accumulator, lmcoll_args *next);

void coll_accumulator_free(struct coll_accumulator *accumulator);

#endif
