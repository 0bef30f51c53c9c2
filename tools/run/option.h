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
    size_t value_len = strlen(value);
    while (value_len > 0 && strchr(blanks, value[value_len - 1]))
        value_len--;
    for (const char *word = words, *end;; word = end + 1) {
        end = strchrnul(word, ',');
        if ((size_t)(end - word) == value_len && strncasecmp(value, word, value_len) == 0)
            return true;
        if (!*end)
            return false;
    }
}

#endif
