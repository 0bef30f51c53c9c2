/* Reading the environment as the library does, where that is not loaded. */
#ifndef HOSTS_MPI_BASE_OPTION_H
#define HOSTS_MPI_BASE_OPTION_H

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

/* Whether the launcher calls this process rank 0, or there is no launcher. */
static inline bool option_rank_is_first(void)
{
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID", NULL};
    const char *rank = NULL;
    for (const char *const *variable = variables; *variable && !rank; variable++)
        rank = getenv(*variable);
    return !rank || strcmp(rank, "0") == 0;
}

#endif
