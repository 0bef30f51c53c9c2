/* LMNGR_CHECK: ranks compare their arguments, by collectives of the library's own, before they run a call. */
#ifndef COLL_CHECK_H
#define COLL_CHECK_H

#include "coll/schedule/call.h"

struct coll_check;

lmngr_status coll_check_create(int size, struct coll_check **created);

/* Called with step 0, 1, ... : LMNGR_PENDING with `next` to run first, then LMNGR_OK or LMNGR_ERR_MISMATCH. */
lmngr_status coll_check_step(struct coll_check *check, const struct coll_call *call, int step, lmcoll_args *next);

#endif
