#include "bcol/copy.h"

enum { WRITE_AHEAD = 1024, READ_AHEAD = 2048, TO_SECOND_LEVEL = 2 };

void bcol_copy_to_shared(char *out, const char *in, size_t len)
{
    size_t done = 0;
    for (; len - done >= LMI_CACHE_LINE; done += LMI_CACHE_LINE) {
        bcol_prefetch_to_write(out + lmi_min(done + WRITE_AHEAD, len - 1));
        __builtin_prefetch(in + lmi_min(done + READ_AHEAD, len - 1), 0, TO_SECOND_LEVEL);
        memcpy(out + done, in + done, LMI_CACHE_LINE);
    }
    memcpy(out + done, in + done, len - done);
}

#if defined(__x86_64__)
#include <emmintrin.h>

void bcol_copy_streaming(char *out, const char *in, size_t len)
{
    size_t done = lmi_min(len, lmi_align_up((uintptr_t)out, LMI_CACHE_LINE) - (uintptr_t)out);
    memcpy(out, in, done);
    for (; len - done >= LMI_CACHE_LINE; done += LMI_CACHE_LINE)
        for (size_t i = done; i < done + LMI_CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(void *)(out + i), _mm_loadu_si128((const __m128i_u *)(in + i)));
    memcpy(out + done, in + done, len - done);
    /* A release store alone does not order these. */
    _mm_sfence();
}
#else
void bcol_copy_streaming(char *out, const char *in, size_t len)
{
    memcpy(out, in, len);
}
#endif
