/* Turns the inside of large buffers that keep coming back into huge pages, which single copy pins far faster. */
#ifndef COLL_HUGE_PAGES_H
#define COLL_HUGE_PAGES_H

#include "coll/schedule/call.h"

void coll_note_buffers(const struct coll_call *call);

#endif
