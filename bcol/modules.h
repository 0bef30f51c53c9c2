/* The built-in modules. */
#ifndef BCOL_MODULES_H
#define BCOL_MODULES_H

#include "lmngr/core/error.h"
#include <lmngr/bcol.h>

extern const lmcoll_module bcol_shm, bcol_verbs, bcol_p2p, bcol_ofi;

#endif
