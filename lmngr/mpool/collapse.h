#ifndef LMI_COLLAPSE_H
#define LMI_COLLAPSE_H

#include "lmngr/core/base.h"

enum { LMI_HUGE_PAGE = 2 << 20 };

/* False where transparent huge pages are "never" or LMNGR_COLLAPSE is 0. */
LMI_SHARED bool lmi_collapse_allowed(void);

/* If allowed, turns each aligned 2 MiB that lies wholly in the range into a huge page, keeping its contents. That
 * commits all of a 2 MiB that has a page, and can take a millisecond for each. Pinned pages stay as they are, so no
 * registration goes stale. True if there was at least one and all are huge now. Keeps errno. */
LMI_SHARED bool lmi_collapse(const void *addr, size_t len);

#endif
