/* Huge pages. */
#ifndef LMI_COLLAPSE_H
#define LMI_COLLAPSE_H

#include "lmngr/core/base.h"

enum { LMI_HUGE_PAGE = 2 << 20 };

/* Inaccessible address space, to be mapped over, or NULL. Both arguments are multiples of a page. */
char *lmi_reserve_aligned(size_t len, size_t alignment);

/* False where transparent huge pages are "never" or LMNGR_COLLAPSE is 0. */
LMI_SHARED bool lmi_collapse_allowed(void);

/* Both act, if allowed, on each aligned 2 MiB that lies wholly in the range, and can take a millisecond for each.
 * Pinned pages stay as they are, so no registration goes stale. True if there was at least one and all are huge pages
 * now. They keep errno. */

/* Turns those of which every page is in use into huge pages, keeping their contents. It commits no more memory. */
LMI_SHARED bool lmi_collapse(const void *addr, size_t len);

/* Commits them as huge pages. Only for memory whose contents do not matter yet. */
bool lmi_commit_huge(void *addr, size_t len);

#endif
