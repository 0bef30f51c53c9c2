#ifndef EXAMPLE_CHECK_H
#define EXAMPLE_CHECK_H

#include <lmngr/lmngr.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(lmngr_status status)
{
    if (status != LMNGR_OK) {
        fprintf(stderr, "%s: %s\n", lmngr_status_name(status), lmngr_last_error());
        exit(EXIT_FAILURE);
    }
}

#endif
