/* The MPIs for which this installation has a drop-in. */
#ifndef RUN_BUILDS_H
#define RUN_BUILDS_H

#include "lmngr/core/base.h"
#include <stdio.h>

static const struct build {
    const char *name;
    const char *host, *drop_in; /* the libraries' sonames */
} builds[] = {RUN_BUILDS};

#define BUILDS_END (builds + LMI_COUNT(builds))

static inline void say_no_build(const char *library)
{
    char known[256] = "";
    for (size_t i = 0, used = 0; i < LMI_COUNT(builds) && used < sizeof known; i++)
        used += (size_t)snprintf(known + used, sizeof known - used, "%s%s", i ? " and " : "", builds[i].host);
    fprintf(stderr,
            "lmngr: there is no build for the MPI in %s (only for %s), so the program runs untouched; "
            "rebuild lmngr against that MPI\n",
            library, known);
}

#endif
