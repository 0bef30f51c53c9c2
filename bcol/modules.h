/* The modules that this process has: the built-in ones, and those that have been registered. */
#ifndef BCOL_MODULES_H
#define BCOL_MODULES_H

#include "bcol/built_in.h"
#include "lmngr/core/error.h"

enum { BCOL_BUILT_IN_MODULES = 5, BCOL_MOST_MODULES = BCOL_BUILT_IN_MODULES + 8 };

/* The bounds of lmcoll_module.short_len. */
enum { BCOL_SHORTEST_FRAME = 64, BCOL_LONGEST_FRAME = 1024 };

/* In the order of LMNGR_SHM_COPY's words. */
enum { BCOL_COPY_AUTO, BCOL_COPY_STAGED, BCOL_COPY_SINGLE };

extern const struct bcol_built_in bcol_shm, bcol_verbs, bcol_p2p, bcol_ofi, bcol_tcp;

/* Loads the libraries that LMNGR_MODULES names. Then lists the modules that a team may use, the highest priority
 * first, and ends the list with NULL. `transports` has a bit for each word of LMNGR_TRANSPORTS. */
lmngr_status bcol_list_modules(size_t transports, const lmcoll_module *modules[BCOL_MOST_MODULES + 1]);

/* Before a callback that is not on the fast path, so that an older error cannot pass for its reason. */
void bcol_expect_reason(const lmcoll_module *module);

/* For what a callback gave in place of success. The result is a known failure, and the last error names the module. */
__attribute__((cold)) lmngr_status bcol_blame(const lmcoll_module *module, const char *callback, lmngr_status status);

static inline lmngr_status bcol_judge(const lmcoll_module *module, const char *callback, lmngr_status status)
{
    return LMI_LIKELY(status == LMNGR_OK) ? status : bcol_blame(module, callback, status);
}

/* The same for a callback that may give LMNGR_PENDING. */
static inline lmngr_status bcol_judge_poll(const lmcoll_module *module, const char *callback, lmngr_status status)
{
    return status == LMNGR_PENDING ? status : bcol_judge(module, callback, status);
}

#define BCOL_FAULTY(module, what) LMI_FAIL(LMNGR_ERR_SYSTEM, "the module %s is faulty: " what, (module)->name)

#endif
