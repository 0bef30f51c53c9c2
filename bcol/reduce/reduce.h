/* Element types, and the kernels that combine vectors of them. */
#ifndef BCOL_REDUCE_H
#define BCOL_REDUCE_H

#include "lmngr/core/error.h"
#include <lmngr/coll.h>

enum { BCOL_TYPE_COUNT = LMCOLL_DOUBLE_DOUBLE + 1, BCOL_OP_COUNT = LMCOLL_MAXLOC + 1 };

/* In the order of LMNGR_SIMD's words. */
enum bcol_simd { BCOL_SIMD_AUTO, BCOL_SIMD_NONE, BCOL_SIMD_AVX2, BCOL_SIMD_AVX512 };

/* Adding up a 16-bit floating type in floats. The 16-bit side may have any alignment. */
struct bcol_accumulation {
    /* sums[i] = halves[i] * scale, and sums[i] += halves[i] * scale. `scale` is a power of two. */
    void (*widen)(float *sums, const void *halves, size_t count, float scale);
    void (*add)(float *sums, const void *halves, size_t count, float scale);
    /* halves[i] = sums[i] / divisor */
    void (*narrow)(void *halves, const float *sums, size_t count, float divisor);
};

static inline bool bcol_is_half(lmcoll_type type)
{
    return type == LMCOLL_FLOAT16 || type == LMCOLL_BFLOAT16;
}

/* NULL where the operation does not apply to the type. A kernel takes any alignment and ignores its last argument,
 * and an element's result has the same bits at every vector level, length and position. */
struct bcol_kernels {
    lmcoll_combine_fn *combine[BCOL_TYPE_COUNT][BCOL_OP_COUNT];
    struct bcol_accumulation accumulation[2]; /* FLOAT16, BFLOAT16 */
};

/* The widest kernels that this processor runs and `limit` allows. */
const struct bcol_kernels *bcol_kernels(enum bcol_simd limit);

/* For LMCOLL_AVG: whether the type can be divided, and dividing each of the elements in `len` bytes. The
 * 16-bit types are divided as they are narrowed instead. */
bool bcol_can_divide(lmcoll_type type);
void bcol_divide(lmcoll_type type, char *values, size_t len, int divisor);

extern const uint8_t bcol_type_sizes[BCOL_TYPE_COUNT];

/* The constants' names without their prefix, such as "INT32" and "SUM". */
extern const char *const bcol_type_names[BCOL_TYPE_COUNT];
extern const char *const bcol_op_names[BCOL_OP_COUNT];

#endif
