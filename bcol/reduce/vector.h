/* The kernels that vectorise, and KERNEL_TABLE. One file for each instruction set includes this. */
#ifndef BCOL_VECTOR_H
#define BCOL_VECTOR_H

#include "bcol/reduce/half.h"
#include "bcol/reduce/kernels.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the parameters are types and operators. */

#define LOOSE __attribute__((aligned(1), may_alias))

/* A kernel from an expression in a and b. `out` may be an operand but never overlaps one in part, so the iterations
 * are independent, as the pragma promises. One element, the commonest count, skips the loop's set-up. */
#define ELEMENTWISE(name, type, expression)                                                                            \
    static inline type name##_one(type a, type b)                                                                      \
    {                                                                                                                  \
        return (type)(expression);                                                                                     \
    }                                                                                                                  \
    static BCOL_KERNEL(name)                                                                                           \
    {                                                                                                                  \
        typedef type LOOSE element;                                                                                    \
        element *result = out;                                                                                         \
        const element *a = left, *b = right;                                                                           \
        if (count == 1) {                                                                                              \
            *result = name##_one(*a, *b);                                                                              \
            return;                                                                                                    \
        }                                                                                                              \
        _Pragma("omp simd") for (size_t i = 0; i < count; i++) result[i] = name##_one(a[i], b[i]);                     \
    }

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* Signed types share the unsigned kernels, which wrap. */
#define INTEGER_KERNELS(bits)                                                                                          \
    ELEMENTWISE(sum_##bits, uint##bits##_t, a + b)                                                                     \
    ELEMENTWISE(prod_##bits, uint##bits##_t, 1U * a * b)                                                               \
    ELEMENTWISE(min_uint##bits, uint##bits##_t, LESSER(a, b))                                                          \
    ELEMENTWISE(max_uint##bits, uint##bits##_t, GREATER(a, b))                                                         \
    ELEMENTWISE(min_int##bits, int##bits##_t, LESSER(a, b))                                                            \
    ELEMENTWISE(max_int##bits, int##bits##_t, GREATER(a, b))                                                           \
    ELEMENTWISE(land_##bits, uint##bits##_t, (a != 0) & (b != 0))                                                      \
    ELEMENTWISE(lor_##bits, uint##bits##_t, (a | b) != 0)                                                              \
    ELEMENTWISE(lxor_##bits, uint##bits##_t, (a != 0) ^ (b != 0))                                                      \
    ELEMENTWISE(band_##bits, uint##bits##_t, (a & b))                                                                  \
    ELEMENTWISE(bor_##bits, uint##bits##_t, a | b)                                                                     \
    ELEMENTWISE(bxor_##bits, uint##bits##_t, a ^ b)

INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)

#define EITHER_IS_NAN(type, bits)                                                                                      \
    static inline bool either_is_nan_##type(int##bits##_t a, int##bits##_t b)                                          \
    {                                                                                                                  \
        union {                                                                                                        \
            int##bits##_t integer;                                                                                     \
            type real;                                                                                                 \
        } x = {a}, y = {b};                                                                                            \
        return __builtin_isunordered(x.real, y.real);                                                                  \
    }

EITHER_IS_NAN(float, 32)
EITHER_IS_NAN(double, 64)

static inline bool either_is_nan_float16(int16_t a, int16_t b)
{
    return ((a & INT16_MAX) > FLOAT16_INFINITY) | ((b & INT16_MAX) > FLOAT16_INFINITY);
}

static inline bool either_is_nan_bfloat16(int16_t a, int16_t b)
{
    return ((a & INT16_MAX) > BFLOAT16_INFINITY) | ((b & INT16_MAX) > BFLOAT16_INFINITY);
}

/* Read as signed integers, floating values are in order with -0 below +0, but reversed when both are negative. Unlike
 * the processor's own order, this one holds when a program has subnormals treated as zero. */
#define EXTREME_KERNELS(name, type, nan)                                                                               \
    static inline type extreme_##name(type a, type b, type if_a_is_greater, type otherwise)                            \
    {                                                                                                                  \
        type chosen = (type)((type)(-(type)(a > b) ^ (a & b)) < 0 ? if_a_is_greater : otherwise);                      \
        return (type)(either_is_nan_##name(a, b) ? (nan) : chosen);                                                    \
    }                                                                                                                  \
    ELEMENTWISE(min_##name, type, extreme_##name(a, b, b, a))                                                          \
    ELEMENTWISE(max_##name, type, extreme_##name(a, b, a, b))

EXTREME_KERNELS(float16, int16_t, FLOAT16_NAN)
EXTREME_KERNELS(bfloat16, int16_t, BFLOAT16_NAN)
EXTREME_KERNELS(float, int32_t, 0x7fc00000)
EXTREME_KERNELS(double, int64_t, 0x7ff8000000000000)

/* gcc 12 fuses a vectorised complex product even under -ffp-contract=off, unless a step stands between the
 * multiplication and the addition. Settling the products is such a step, and changes no result. */
#define ARITHMETIC_KERNELS(type)                                                                                       \
    static inline type settle_##type(type value)                                                                       \
    {                                                                                                                  \
        return value == value ? value : (type)NAN;                                                                     \
    }                                                                                                                  \
    ELEMENTWISE(sum_##type, type, settle_##type(a + b))                                                                \
    ELEMENTWISE(prod_##type, type, settle_##type((a * b)))                                                             \
    static BCOL_KERNEL(sum_complex_##type)                                                                             \
    {                                                                                                                  \
        sum_##type(out, left, right, 2 * count, NULL);                                                                 \
    }                                                                                                                  \
    static BCOL_KERNEL(prod_complex_##type)                                                                            \
    {                                                                                                                  \
        typedef type LOOSE part;                                                                                       \
        part *result = out;                                                                                            \
        const part *x = left, *y = right;                                                                              \
        _Pragma("omp simd") for (size_t i = 0; i < count; i++)                                                         \
        {                                                                                                              \
            type a = x[2 * i], b = x[2 * i + 1], c = y[2 * i], d = y[2 * i + 1];                                       \
            result[2 * i] = settle_##type(settle_##type((a * c)) - settle_##type((b * d)));                            \
            result[2 * i + 1] = settle_##type(settle_##type((a * d)) + settle_##type((b * c)));                        \
        }                                                                                                              \
    }

ARITHMETIC_KERNELS(float)
ARITHMETIC_KERNELS(double)

ELEMENTWISE(sum_bfloat16, uint16_t, narrow_bfloat16(widen_bfloat16(a) + widen_bfloat16(b)))
ELEMENTWISE(prod_bfloat16, uint16_t, narrow_bfloat16(widen_bfloat16(a) * widen_bfloat16(b)))

#define ACCUMULATION(name, type)                                                                                       \
    static void name##_widen(float *sums, const void *halves, size_t count, float scale)                               \
    {                                                                                                                  \
        const loose_half *from = halves;                                                                               \
        _Pragma("omp simd") for (size_t i = 0; i < count; i++) sums[i] = widen_##type(from[i]) * scale;                \
    }                                                                                                                  \
    static void name##_add(float *sums, const void *halves, size_t count, float scale)                                 \
    {                                                                                                                  \
        const loose_half *from = halves;                                                                               \
        _Pragma("omp simd") for (size_t i = 0; i < count; i++) sums[i] += widen_##type(from[i]) * scale;               \
    }                                                                                                                  \
    static void name##_narrow(void *halves, const float *sums, size_t count, float divisor)                            \
    {                                                                                                                  \
        loose_half *to = halves;                                                                                       \
        if (divisor == 1) {                                                                                            \
            _Pragma("omp simd") for (size_t i = 0; i < count; i++) to[i] = narrow_##type(sums[i]);                     \
        } else {                                                                                                       \
            _Pragma("omp simd") for (size_t i = 0; i < count; i++) to[i] = narrow_##type(sums[i] / divisor);           \
        }                                                                                                              \
    }

typedef uint16_t LOOSE loose_half;

ACCUMULATION(bfloat16, bfloat16)

#ifdef __F16C__
#include <immintrin.h>

static inline __m128i narrow_eight(__m256 wide)
{
    wide = _mm256_blendv_ps(wide, _mm256_set1_ps(NAN), _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q));
    return _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
}

ACCUMULATION(float16_rest, float16)

static void float16_widen(float *sums, const void *halves, size_t count, float scale)
{
    const __m128i_u *from = halves;
    for (; count >= 8; count -= 8, sums += 8)
        _mm256_storeu_ps(sums, _mm256_cvtph_ps(_mm_loadu_si128(from++)) * scale);
    float16_rest_widen(sums, from, count, scale);
}

static void float16_add(float *sums, const void *halves, size_t count, float scale)
{
    const __m128i_u *from = halves;
    for (; count >= 8; count -= 8, sums += 8)
        _mm256_storeu_ps(sums, _mm256_loadu_ps(sums) + _mm256_cvtph_ps(_mm_loadu_si128(from++)) * scale);
    float16_rest_add(sums, from, count, scale);
}

static void float16_narrow(void *halves, const float *sums, size_t count, float divisor)
{
    __m128i_u *to = halves;
    for (; count >= 8; count -= 8, sums += 8) {
        __m256 wide = _mm256_loadu_ps(sums);
        if (divisor != 1)
            wide /= divisor;
        _mm_storeu_si128(to++, narrow_eight(wide));
    }
    float16_rest_narrow(to, sums, count, divisor);
}

/* Compilers do not find the processor's own conversions. */
#define FLOAT16_KERNEL(name, op)                                                                                       \
    ELEMENTWISE(name##_rest, uint16_t, narrow_float16(widen_float16(a) op widen_float16(b)))                           \
    static BCOL_KERNEL(name)                                                                                           \
    {                                                                                                                  \
        __m128i_u *result = out;                                                                                       \
        const __m128i_u *a = left, *b = right;                                                                         \
        for (; count >= 8; count -= 8) {                                                                               \
            __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(a++)) op _mm256_cvtph_ps(_mm_loadu_si128(b++));              \
            _mm_storeu_si128(result++, narrow_eight(wide));                                                            \
        }                                                                                                              \
        name##_rest(result, a, b, count, NULL);                                                                        \
    }
#else
ACCUMULATION(float16, float16)

#define FLOAT16_KERNEL(name, op) ELEMENTWISE(name, uint16_t, narrow_float16(widen_float16(a) op widen_float16(b)))
#endif

FLOAT16_KERNEL(sum_float16, +)
FLOAT16_KERNEL(prod_float16, *)

/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
#define INTEGER_ROW(sign, bits) {                                                                                      \
    [LMCOLL_SUM] = sum_##bits, [LMCOLL_PROD] = prod_##bits,                                                            \
    [LMCOLL_MIN] = min_##sign##bits, [LMCOLL_MAX] = max_##sign##bits,                                                  \
    [LMCOLL_LAND] = land_##bits, [LMCOLL_LOR] = lor_##bits, [LMCOLL_LXOR] = lxor_##bits,                               \
    [LMCOLL_BAND] = band_##bits, [LMCOLL_BOR] = bor_##bits, [LMCOLL_BXOR] = bxor_##bits}
#define REAL_ROW(from, name) {                                                                                         \
    [LMCOLL_SUM] = from##sum_##name, [LMCOLL_PROD] = from##prod_##name,                                                \
    [LMCOLL_MIN] = from##min_##name, [LMCOLL_MAX] = from##max_##name}
#define COMPLEX_ROW(from, name) {[LMCOLL_SUM] = from##sum_complex_##name, [LMCOLL_PROD] = from##prod_complex_##name}
#define PAIR_ROW(name) {[LMCOLL_MINLOC] = bcol_minloc_##name, [LMCOLL_MAXLOC] = bcol_maxloc_##name}

#define KERNEL_TABLE {                                                                                                 \
    [LMCOLL_BYTE] = INTEGER_ROW(uint, 8),                                                                              \
    [LMCOLL_INT8] = INTEGER_ROW(int, 8),                                                                               \
    [LMCOLL_UINT8] = INTEGER_ROW(uint, 8),                                                                             \
    [LMCOLL_INT16] = INTEGER_ROW(int, 16),                                                                             \
    [LMCOLL_UINT16] = INTEGER_ROW(uint, 16),                                                                           \
    [LMCOLL_INT32] = INTEGER_ROW(int, 32),                                                                             \
    [LMCOLL_UINT32] = INTEGER_ROW(uint, 32),                                                                           \
    [LMCOLL_INT64] = INTEGER_ROW(int, 64),                                                                             \
    [LMCOLL_UINT64] = INTEGER_ROW(uint, 64),                                                                           \
    [LMCOLL_FLOAT16] = REAL_ROW(, float16),                                                                            \
    [LMCOLL_BFLOAT16] = REAL_ROW(, bfloat16),                                                                          \
    [LMCOLL_FLOAT] = REAL_ROW(, float),                                                                                \
    [LMCOLL_DOUBLE] = REAL_ROW(, double),                                                                              \
    [LMCOLL_LONG_DOUBLE] = REAL_ROW(bcol_, long_double),                                                               \
    [LMCOLL_FLOAT128] = REAL_ROW(bcol_, quad),                                                                         \
    [LMCOLL_COMPLEX_FLOAT] = COMPLEX_ROW(, float),                                                                     \
    [LMCOLL_COMPLEX_DOUBLE] = COMPLEX_ROW(, double),                                                                   \
    [LMCOLL_COMPLEX_LONG_DOUBLE] = COMPLEX_ROW(bcol_, long_double),                                                    \
    [LMCOLL_COMPLEX_FLOAT128] = COMPLEX_ROW(bcol_, quad),                                                              \
    [LMCOLL_INT16_INT32] = PAIR_ROW(int16_int32),                                                                      \
    [LMCOLL_INT32_INT32] = PAIR_ROW(int32_int32),                                                                      \
    [LMCOLL_INT64_INT32] = PAIR_ROW(int64_int32),                                                                      \
    [LMCOLL_FLOAT_INT32] = PAIR_ROW(float_int32),                                                                      \
    [LMCOLL_DOUBLE_INT32] = PAIR_ROW(double_int32),                                                                    \
    [LMCOLL_LONG_DOUBLE_INT32] = PAIR_ROW(long_double_int32),                                                          \
    [LMCOLL_FLOAT_FLOAT] = PAIR_ROW(float_float),                                                                      \
    [LMCOLL_DOUBLE_DOUBLE] = PAIR_ROW(double_double)},                                                                 \
    {{float16_widen, float16_add, float16_narrow}, {bfloat16_widen, bfloat16_add, bfloat16_narrow}}
/* clang-format on */

#endif
