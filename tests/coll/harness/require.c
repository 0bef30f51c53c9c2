#include "require.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Thread_local int current_rank = -1;

void fail_at(const char *file, int line, const char *format, ...)
{
    char text[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    fflush(stdout);
    fprintf(stderr, "%s:%d: rank %d: %s\n", file, line, current_rank, text);
    _exit(1);
}

void require_status(const char *file, int line, const char *call, lmngr_status got, lmngr_status wanted,
                    const char *words)
{
    if (got != wanted || (*words && !strstr(lmngr_last_error(), words)))
        fail_at(file, line, "%s gave %s \"%s\", not %s \"%s\"", call, lmngr_status_name(got),
                got < 0 ? lmngr_last_error() : "", lmngr_status_name(wanted), words);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    REQUIRE(memory, "no memory for %zu times %zu bytes", count, size);
    return memory;
}

void shuffle(int *order, int count, uint64_t *seed)
{
    for (int i = 0; i < count; i++) {
        size_t other = draw(seed, (size_t)i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}
