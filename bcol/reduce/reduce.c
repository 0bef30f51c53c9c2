/* Names and sizes of the types, and the choice of a vector level. */
#include "bcol/reduce/kernels.h"

#define TYPES(X)                                                                                                       \
    X(BYTE, 1)                                                                                                         \
    X(INT8, 1)                                                                                                         \
    X(UINT8, 1)                                                                                                        \
    X(INT16, 2)                                                                                                        \
    X(UINT16, 2)                                                                                                       \
    X(INT32, 4)                                                                                                        \
    X(UINT32, 4)                                                                                                       \
    X(INT64, 8)                                                                                                        \
    X(UINT64, 8)                                                                                                       \
    X(FLOAT16, 2)                                                                                                      \
    X(BFLOAT16, 2)                                                                                                     \
    X(FLOAT, sizeof(float))                                                                                            \
    X(DOUBLE, sizeof(double))                                                                                          \
    X(LONG_DOUBLE, sizeof(long double))                                                                                \
    X(FLOAT128, sizeof(bcol_quad))                                                                                     \
    X(COMPLEX_FLOAT, 2 * sizeof(float))                                                                                \
    X(COMPLEX_DOUBLE, 2 * sizeof(double))                                                                              \
    X(COMPLEX_LONG_DOUBLE, 2 * sizeof(long double))                                                                    \
    X(COMPLEX_FLOAT128, 2 * sizeof(bcol_quad))                                                                         \
    X(INT16_INT32, sizeof(struct bcol_int16_int32))                                                                    \
    X(INT32_INT32, sizeof(struct bcol_int32_int32))                                                                    \
    X(INT64_INT32, sizeof(struct bcol_int64_int32))                                                                    \
    X(FLOAT_INT32, sizeof(struct bcol_float_int32))                                                                    \
    X(DOUBLE_INT32, sizeof(struct bcol_double_int32))                                                                  \
    X(LONG_DOUBLE_INT32, sizeof(struct bcol_long_double_int32))                                                        \
    X(FLOAT_FLOAT, sizeof(struct bcol_float_float))                                                                    \
    X(DOUBLE_DOUBLE, sizeof(struct bcol_double_double))

#define SIZE_OF(name, size) [LMCOLL_##name] = (size),
#define NAME_OF(name, size) [LMCOLL_##name] = #name,

const uint8_t bcol_type_sizes[BCOL_TYPE_COUNT] = {TYPES(SIZE_OF)};
const char *const bcol_type_names[BCOL_TYPE_COUNT] = {TYPES(NAME_OF)};
const char *const bcol_op_names[BCOL_OP_COUNT] = {"SUM",  "PROD", "MIN", "MAX",  "LAND",   "LOR",
                                                  "LXOR", "BAND", "BOR", "BXOR", "MINLOC", "MAXLOC"};

#ifdef __x86_64__
const struct bcol_kernels *bcol_kernels(enum bcol_simd limit)
{
    /* Every processor with AVX2 has F16C, and CPUID is too slow under a hypervisor to ask again. */
    if (limit == BCOL_SIMD_NONE || !__builtin_cpu_supports("avx2"))
        return &bcol_kernels_portable;
    bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != BCOL_SIMD_AVX2 ? &bcol_kernels_avx512 : &bcol_kernels_avx2;
}
#else
const struct bcol_kernels *bcol_kernels(enum bcol_simd limit)
{
    (void)limit;
    return &bcol_kernels_portable;
}
#endif
