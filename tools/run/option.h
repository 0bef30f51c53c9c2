/* Reading an LMNGR_ variable as the library does, which is not loaded yet. */
#ifndef RUN_OPTION_H
#define RUN_OPTION_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Whether its value is one of the comma-separated words. An empty word stands for a variable that is not set. */
static inline bool option_is(const char *variable, const char *words)
{
    static const char blanks[] = " \t\r\n";
    const char *value = getenv(variable);
    value = value ? value + strspn(value, blanks) : "";
    for (;; words++) {
        size_t len = strcspn(words, ",");
        if (strncasecmp(value, words, len) == 0 && !value[len + strspn(value + len, blanks)])
            return true;
        words += len;
        if (!*words)
            return false;
    }
}

#endif
