/* Memory that lmngr owns. Caches trust it with no monitor, because its owner announces each release in the journal. */
#ifndef LMI_OWNED_H
#define LMI_OWNED_H

#include "lmngr/core/ranges.h"

struct lmi_owned {
    struct lmi_range range;
    int fd; /* what backs it, at offset, or -1 */
    size_t offset;
    size_t kind;   /* an LMNGR_MEMORY_ value */
    bool forkable; /* a forked child is meant to have it */
};

void lmi_owned_add(struct lmi_owned *owned);

/* Announces the release too. Call it before unmapping. */
void lmi_owned_remove(struct lmi_owned *owned);

/* Copies the description of the owned range that holds all of [start, end), if there is one. */
LMI_SHARED bool lmi_owned_find(uintptr_t start, uintptr_t end, struct lmi_owned *found);

#endif
