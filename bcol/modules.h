/* The modules that this process has: the built-in ones, and those that have been registered. */
#ifndef BCOL_MODULES_H
#define BCOL_MODULES_H

#include "lmngr/core/error.h"
#include <lmngr/bcol.h>

enum { BCOL_BUILT_IN_MODULES = 4, BCOL_MOST_MODULES = BCOL_BUILT_IN_MODULES + 8 };

/* In the order of LMNGR_SHM_COPY's words. */
enum { BCOL_COPY_AUTO, BCOL_COPY_STAGED, BCOL_COPY_SINGLE };

extern const lmcoll_module bcol_shm, bcol_verbs, bcol_p2p, bcol_ofi;

/* Loads the libraries that LMNGR_MODULES names. Then lists the modules that a team may use, the highest priority
 * first, and ends the list with NULL. `transports` has a bit for each word of LMNGR_TRANSPORTS. */
lmngr_status bcol_list_modules(size_t transports, const lmcoll_module *modules[BCOL_MOST_MODULES + 1]);

#endif
