/* Working memory for one collective. Taking it never waits. */
#ifndef COLL_SCRATCH_H
#define COLL_SCRATCH_H

#include "coll/context.h"

/* False if no block is free, or blocks are too small or too oddly aligned to hold a vector of `len` bytes. */
bool coll_borrow_block(struct coll_context *context, size_t len, lmngr_block **block);

/* Heap memory that starts on a cache line. */
lmngr_status coll_take_scratch(struct coll_context *context, size_t len, char **scratch);
void coll_return_scratch(struct coll_context *context, char *scratch);

#endif
