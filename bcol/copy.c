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
#include <immintrin.h>

static void stream_lines(char *out, const char *in, size_t len)
{
    for (size_t i = 0; i < len; i += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(void *)(out + i), _mm_loadu_si128((const __m128i_u *)(in + i)));
}

static __attribute__((target("avx"))) void stream_lines_widely(char *out, const char *in, size_t len)
{
    for (size_t i = 0; i < len; i += LMI_CACHE_LINE) {
        __m256i low = _mm256_loadu_si256((const __m256i_u *)(in + i));
        __m256i high = _mm256_loadu_si256((const __m256i_u *)(in + i) + 1);
        _mm256_stream_si256((__m256i *)(void *)(out + i), low);
        _mm256_stream_si256((__m256i *)(void *)(out + i) + 1, high);
    }
}

void bcol_copy_streaming(char *out, const char *in, size_t len)
{
    size_t head = lmi_min(len, lmi_align_up((uintptr_t)out, LMI_CACHE_LINE) - (uintptr_t)out);
    size_t lines = lmi_align_down(len - head, LMI_CACHE_LINE);
    memcpy(out, in, head);
    (__builtin_cpu_supports("avx") ? stream_lines_widely : stream_lines)(out + head, in + head, lines);
    memcpy(out + head + lines, in + head + lines, len - head - lines);
    /* A release store alone does not order these. */
    _mm_sfence();
}
#else
void bcol_copy_streaming(char *out, const char *in, size_t len)
{
    memcpy(out, in, len);
}
#endif
