/* Turns the inside of large buffers that keep coming back into huge pages, which single copy pins far faster. */
#ifndef COLL_RECURRING_H
#define COLL_RECURRING_H

#include "coll/call.h"

void coll_note_buffers(const struct coll_call *call);

#endif
