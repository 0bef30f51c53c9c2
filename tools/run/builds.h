/* The MPIs for which this installation has a drop-in. */
#ifndef RUN_BUILDS_H
#define RUN_BUILDS_H

#include "lmngr/core/base.h"
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct build {
    const char *name;
    const char *host, *drop_in; /* the sonames of the library that it was built against, and its own */
} builds[] = {RUN_BUILDS};

#define BUILDS_END (builds + LMI_COUNT(builds))

/* Whether LMNGR_MPI is this word. It is read as the library reads its options, which are not loaded yet. */
static inline bool mpi_option_is(const char *word)
{
    static const char blanks[] = " \t\r\n";
    const char *value = getenv("LMNGR_MPI");
    value = value ? value + strspn(value, blanks) : "";
    if (!*value)
        value = "auto";
    size_t len = strlen(word);
    return strncasecmp(value, word, len) == 0 && !value[len + strspn(value + len, blanks)];
}

#endif
