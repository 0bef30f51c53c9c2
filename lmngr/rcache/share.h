/* Registrations that their owner, such as a pool, lends to caches. The last to let go of one deregisters it. */
#ifndef LMI_SHARE_H
#define LMI_SHARE_H

#include "lmngr/core/ranges.h"
#include "lmngr/nc/nc.h"

/* Borrowers may read the first four fields, which are fixed while they have it. */
struct lmi_share {
    void *handle;
    lmngr_nc *nc;
    lmngr_region region;
    uint64_t generation; /* the owner's, when it was listed */
    lmngr_watch *watch;  /* the owner's, if the program could release the memory; used only while it is listed */
    bool listed;
    struct lmi_range range;
    atomic_size_t holders;
};

/* ---- The owner ---- */

/* As lmi_nc_register(). The caller is the one holder. */
lmngr_status lmi_share_register(lmngr_nc *nc, const lmngr_region *region, struct lmi_share **share);

/* Lets caches find it. The owner keeps its pages in place until it has withdrawn it. `watch` may be NULL. */
void lmi_share_list(struct lmi_share *share, lmngr_watch *watch, uint64_t generation);

/* Undoes that, if it was done: no get hits it any more, and caches let go of it unless an entry is held. It takes
 * caches' locks, and may run contexts' callbacks. */
void lmi_share_withdraw(struct lmi_share *share);

/* ---- Caches ---- */

/* Holds a listed registration that covers [start, end) with that access, or gives NULL. It takes a lock that nests
 * inside all others. Note the journal's clock first: a withdrawal after this call is announced there. */
struct lmi_share *lmi_share_find(const lmngr_nc *nc, uintptr_t start, uintptr_t end, unsigned access);

/* Ends a hold. The last one deregisters, as lmi_nc_deregister() does, so hold no lock. */
lmngr_status lmi_share_drop(struct lmi_share *share);

#endif
