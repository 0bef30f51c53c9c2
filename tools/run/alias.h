/* A second name for a library. */
#ifndef RUN_ALIAS_H
#define RUN_ALIAS_H

#include <stdbool.h>

/* Whatever needs `soname` from now on gets the loaded library at `path`. False, with errno set, if that fails. */
bool alias_library(const char *soname, const char *path);

#endif
