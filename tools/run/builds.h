/* The MPIs for which this installation has a drop-in. */
#ifndef RUN_BUILDS_H
#define RUN_BUILDS_H

#include "lmngr/core/base.h"

static const struct build {
    const char *name;
    const char *host, *drop_in; /* the sonames of the library that it was built against, and its own */
} builds[] = {RUN_BUILDS};

#define BUILDS_END (builds + LMI_COUNT(builds))

#endif
