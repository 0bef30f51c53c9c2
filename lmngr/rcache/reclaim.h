#ifndef LMI_RECLAIM_H
#define LMI_RECLAIM_H

#include <stdbool.h>

/* Deregisters at least one idle entry of some cache, to make room in the pinned budget. False if there is none. */
bool lmi_rcache_reclaim(void);

#endif
