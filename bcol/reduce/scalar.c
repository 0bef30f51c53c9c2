/* Kernels for the widest floating types and for pairs. */
#include "bcol/reduce/kernels.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the parameters are types. */

/* x87's long double fills 10 of its bytes. */
enum { LONG_DOUBLE_BYTES = LDBL_MANT_DIG == 64 ? 10 : sizeof(long double) };

/* get and put take element i at any alignment. */
#define ACCESSORS(name, type, settled, bytes)                                                                          \
    static inline type get_##name(const void *from, size_t i)                                                          \
    {                                                                                                                  \
        type value;                                                                                                    \
        memcpy(&value, (const char *)from + i * sizeof value, sizeof value);                                           \
        return value;                                                                                                  \
    }                                                                                                                  \
    static inline void put_##name(void *to, size_t i, type value)                                                      \
    {                                                                                                                  \
        char *at = (char *)to + i * sizeof value;                                                                      \
        value = (settled);                                                                                             \
        memset(at, 0, sizeof value);                                                                                   \
        memcpy(at, &value, bytes);                                                                                     \
    }

/* lead is positive if a wins and 0 for a tie; `sense` is 1 for a maximum and -1 for a minimum. A NaN always wins. */
#define INTEGER(name, type)                                                                                            \
    ACCESSORS(name, type, value, sizeof(type))                                                                         \
    static inline int lead_##name(type a, type b, int sense)                                                           \
    {                                                                                                                  \
        return sense * ((a > b) - (a < b));                                                                            \
    }

#define FLOATING(name, type, bytes)                                                                                    \
    ACCESSORS(name, type, value == value ? value : (type)NAN, bytes)                                                   \
    static inline int lead_##name(type a, type b, int sense)                                                           \
    {                                                                                                                  \
        if (__builtin_isunordered(a, b))                                                                               \
            return (a != a) - (b != b);                                                                                \
        if (a == 0 && b == 0)                                                                                          \
            return sense * (!signbit((double)a) - !signbit((double)b));                                                \
        return sense * ((a > b) - (a < b));                                                                            \
    }

INTEGER(int16, int16_t)
INTEGER(int32, int32_t)
INTEGER(int64, int64_t)
FLOATING(float, float, sizeof(float))
FLOATING(double, double, sizeof(double))
FLOATING(long_double, long double, LONG_DOUBLE_BYTES)
FLOATING(quad, bcol_quad, sizeof(bcol_quad))

#define ELEMENTWISE(op, name, type, expression)                                                                        \
    BCOL_KERNEL(bcol_##op##_##name)                                                                                    \
    {                                                                                                                  \
        for (size_t i = 0; i < count; i++) {                                                                           \
            type a = get_##name(left, i), b = get_##name(right, i);                                                    \
            put_##name(out, i, expression);                                                                            \
        }                                                                                                              \
    }

#define WIDE_KERNELS(name, type)                                                                                       \
    ELEMENTWISE(sum, name, type, a + b)                                                                                \
    ELEMENTWISE(prod, name, type, (a * b))                                                                             \
    ELEMENTWISE(min, name, type, lead_##name(a, b, -1) > 0 ? a : b)                                                    \
    ELEMENTWISE(max, name, type, lead_##name(a, b, 1) > 0 ? a : b)                                                     \
    BCOL_KERNEL(bcol_sum_complex_##name)                                                                               \
    {                                                                                                                  \
        bcol_sum_##name(out, left, right, 2 * count, NULL);                                                            \
    }                                                                                                                  \
    BCOL_KERNEL(bcol_prod_complex_##name)                                                                              \
    {                                                                                                                  \
        for (size_t i = 0; i < 2 * count; i += 2) {                                                                    \
            type a = get_##name(left, i), b = get_##name(left, i + 1);                                                 \
            type c = get_##name(right, i), d = get_##name(right, i + 1);                                               \
            put_##name(out, i, (a * c - b * d));                                                                       \
            put_##name(out, i + 1, (a * d + b * c));                                                                   \
        }                                                                                                              \
    }

WIDE_KERNELS(long_double, long double)
WIDE_KERNELS(quad, bcol_quad)

#define PAIR_KERNELS(first, second)                                                                                    \
    static inline void locate_##first##_##second(char *out, const char *left, const char *right, size_t count,         \
                                                 int sense)                                                            \
    {                                                                                                                  \
        typedef struct bcol_##first##_##second pair;                                                                   \
        for (size_t at = 0; at < count * sizeof(pair); at += sizeof(pair)) {                                           \
            size_t index = at + offsetof(pair, index);                                                                 \
            int lead = lead_##first(get_##first(left + at, 0), get_##first(right + at, 0), sense);                     \
            if (lead == 0)                                                                                             \
                lead = lead_##second(get_##second(left + index, 0), get_##second(right + index, 0), -1);               \
            const char *winner = lead > 0 ? left : right;                                                              \
            pair best = {get_##first(winner + at, 0), get_##second(winner + index, 0)};                                \
            memset(out + at, 0, sizeof(pair));                                                                         \
            put_##first(out + at, 0, best.value);                                                                      \
            put_##second(out + index, 0, best.index);                                                                  \
        }                                                                                                              \
    }                                                                                                                  \
    BCOL_KERNEL(bcol_minloc_##first##_##second)                                                                        \
    {                                                                                                                  \
        locate_##first##_##second(out, left, right, count, -1);                                                        \
    }                                                                                                                  \
    BCOL_KERNEL(bcol_maxloc_##first##_##second)                                                                        \
    {                                                                                                                  \
        locate_##first##_##second(out, left, right, count, 1);                                                         \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

PAIR_KERNELS(int16, int32)
PAIR_KERNELS(int32, int32)
PAIR_KERNELS(int64, int32)
PAIR_KERNELS(float, int32)
PAIR_KERNELS(double, int32)
PAIR_KERNELS(long_double, int32)
PAIR_KERNELS(float, float)
PAIR_KERNELS(double, double)
