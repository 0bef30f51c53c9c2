/* Copies of payload, from a few bytes to more than the caches hold. */
#ifndef BCOL_COPY_H
#define BCOL_COPY_H

#include "bcol/task.h"
#include <string.h>

#if defined(__x86_64__)
enum { BCOL_HAS_STREAMING = true };
#else
enum { BCOL_HAS_STREAMING = false };
#endif

/* With stores that bypass the caches, where the processor has them. They are ordered before later stores. */
void bcol_copy_streaming(char *out, const char *in, size_t len);

/* Into lines that another core read last, which are asked for well ahead. */
void bcol_copy_to_shared(char *out, const char *in, size_t len);

BCOL_INLINE void bcol_prefetch_to_write(const void *line)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* Spares the shortest copies a call. */
BCOL_INLINE void bcol_copy_short(char *out, const char *in, size_t len)
{
    if (len >= 8 && len <= 16) {
        memcpy(out, in, 8);
        memcpy(out + len - 8, in + len - 8, 8);
    } else if (len >= 4 && len < 8) {
        memcpy(out, in, 4);
        memcpy(out + len - 4, in + len - 4, 4);
    } else if (len == 1) {
        *out = *in;
    } else {
        /* Given a bound on the length, gcc would put a slow string instruction in place of the call. */
        __asm__("" : "+r"(len));
        memcpy(out, in, len);
    }
}

static inline void bcol_copy_bytes(char *out, const char *in, size_t len, bool streaming)
{
    if (LMI_UNLIKELY(streaming))
        bcol_copy_streaming(out, in, len);
    else
        bcol_copy_short(out, in, len);
}

#endif
