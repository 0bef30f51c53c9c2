/* What the files of this folder share.
 *
 * Every kernel is commutative to the last bit. Which of two NaNs a processor keeps depends on the order in which the
 * compiler put the operands, so every NaN that comes out is the positive quiet one with no payload. Padding comes out
 * as zero. A complex product is (ac - bd) + (ad + bc)i with each step rounded, as in Fortran. */
#ifndef BCOL_KERNELS_H
#define BCOL_KERNELS_H

#include "bcol/reduce/reduce.h"

#include <float.h>
#include <math.h>
#include <string.h>

#if LDBL_MANT_DIG == 113
typedef long double bcol_quad;
#else
typedef __float128 bcol_quad;
#endif

/* clang-format off */
struct bcol_int16_int32 { int16_t value; int32_t index; };
struct bcol_int32_int32 { int32_t value; int32_t index; };
struct bcol_int64_int32 { int64_t value; int32_t index; };
struct bcol_float_int32 { float value; int32_t index; };
struct bcol_double_int32 { double value; int32_t index; };
struct bcol_long_double_int32 { long double value; int32_t index; };
struct bcol_float_float { float value; float index; };
struct bcol_double_double { double value; double index; };
/* clang-format on */

#define BCOL_KERNEL(name)                                                                                              \
    void name(void *out, const void *left, const void *right, size_t count, __attribute__((unused)) void *arg)

extern const struct bcol_kernels bcol_kernels_portable, bcol_kernels_avx2, bcol_kernels_avx512;

/* Kernels that gain nothing from vectors, which all levels take from scalar.c. */
lmcoll_combine_fn bcol_sum_long_double, bcol_prod_long_double, bcol_min_long_double, bcol_max_long_double;
lmcoll_combine_fn bcol_sum_quad, bcol_prod_quad, bcol_min_quad, bcol_max_quad;
lmcoll_combine_fn bcol_sum_complex_long_double, bcol_prod_complex_long_double;
lmcoll_combine_fn bcol_sum_complex_quad, bcol_prod_complex_quad;
lmcoll_combine_fn bcol_minloc_int16_int32, bcol_maxloc_int16_int32;
lmcoll_combine_fn bcol_minloc_int32_int32, bcol_maxloc_int32_int32;
lmcoll_combine_fn bcol_minloc_int64_int32, bcol_maxloc_int64_int32;
lmcoll_combine_fn bcol_minloc_float_int32, bcol_maxloc_float_int32;
lmcoll_combine_fn bcol_minloc_double_int32, bcol_maxloc_double_int32;
lmcoll_combine_fn bcol_minloc_long_double_int32, bcol_maxloc_long_double_int32;
lmcoll_combine_fn bcol_minloc_float_float, bcol_maxloc_float_float;
lmcoll_combine_fn bcol_minloc_double_double, bcol_maxloc_double_double;

#endif
