/* Envelopes for modules that carry only messages of a known length. A frame of the module's short_len has the
 * signature, the length and, if all of it fits, the data. Otherwise the data follows as a message of its own. */
#ifndef BCOL_FRAMING_H
#define BCOL_FRAMING_H

#include <lmngr/bcol.h>

/* The new link owns `inner`, which is closed if this fails. */
lmngr_status bcol_frame_link(lmcoll_link *inner, lmcoll_link **framed);

#endif
