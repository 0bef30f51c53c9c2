#include "bcol/reduce/reduce.h"
#include "reference.h"

#include <criterion/criterion.h>
#include <string.h>

enum { LONGEST = 130, SAMPLES = 4096, GUARD = 64, UNTOUCHED = 0xa5 };
enum alias { APART, ONTO_LEFT, ONTO_RIGHT };

/* Operands for one type and operation, with the reference's results. */
struct samples {
    lmcoll_type type;
    lmcoll_op op;
    size_t size;
    uint8_t *left, *right, *expected;
};

static struct samples samples_create(lmcoll_type type, lmcoll_op op, size_t count)
{
    size_t size = reference_size(type);
    uint8_t *bytes = malloc(3 * count * size);
    struct samples samples = {type, op, size, bytes, bytes + count * size, bytes + 2 * count * size};
    uint64_t seed = type * 100U + op;
    for (size_t i = 0; i < 2 * count; i++)
        reference_draw(type, bytes + i * size, &seed);
    return samples;
}

static void samples_solve(struct samples *samples, size_t count)
{
    for (size_t at = 0; at < count * samples->size; at += samples->size)
        reference_combine(samples->type, samples->op, samples->expected + at, samples->left + at, samples->right + at);
}

static bool is_untouched(const uint8_t *bytes, size_t len)
{
    while (len > 0 && bytes[len - 1] == UNTOUCHED)
        len--;
    return len == 0;
}

/* The operands end where their allocations do, so that ASan sees a read too far. */
static bool matches(lmcoll_combine_fn *kernel, const struct samples *samples, size_t first, size_t count,
                    enum alias alias)
{
    size_t len = count * samples->size, from = first * samples->size;
    size_t left_skew = 1 + first % 16, right_skew = 1 + first % 17, out_skew = 1 + first % GUARD;
    uint8_t *left = malloc(left_skew + len), *right = malloc(right_skew + len);
    uint8_t *area = memset(malloc(out_skew + len + GUARD), UNTOUCHED, out_skew + len + GUARD), *out = area + out_skew;
    const void *a = memcpy(alias == ONTO_LEFT ? out : left + left_skew, samples->left + from, len);
    const void *b = memcpy(alias == ONTO_RIGHT ? out : right + right_skew, samples->right + from, len);
    kernel(out, a, b, count, NULL);
    bool same = memcmp(out, samples->expected + from, len) == 0;
    same = same && is_untouched(area, out_skew) && is_untouched(out + len, GUARD);
    free(left);
    free(right);
    free(area);
    return same;
}

static void check(const struct samples *samples, size_t first, size_t count)
{
    for (enum bcol_simd level = BCOL_SIMD_NONE; level <= BCOL_SIMD_AVX512; level++)
        for (enum alias alias = APART; alias <= ONTO_RIGHT; alias++)
            if (!matches(bcol_kernels(level)->combine[samples->type][samples->op], samples, first, count, alias))
                cr_assert_fail("%s %s: level %d, alias %d, %zu elements from %zu", bcol_type_names[samples->type],
                               bcol_op_names[samples->op], level, alias, count, first);
}

Test(reduce, has_a_kernel_for_exactly_the_legal_pairs)
{
    for (int type = 0; type < BCOL_TYPE_COUNT; type++) {
        cr_assert_eq(bcol_type_sizes[type], reference_size((lmcoll_type)type));
        for (int op = 0; op < BCOL_OP_COUNT; op++)
            for (enum bcol_simd level = BCOL_SIMD_AUTO; level <= BCOL_SIMD_AVX512; level++)
                cr_assert_eq(bcol_kernels(level)->combine[type][op] != NULL,
                             reference_applies((lmcoll_type)type, (lmcoll_op)op));
    }
    cr_assert_str_eq(bcol_type_names[LMCOLL_DOUBLE_INT32], "DOUBLE_INT32");
    cr_assert_str_eq(bcol_op_names[LMCOLL_MAXLOC], "MAXLOC");
}

#ifdef __x86_64__
Test(reduce, takes_the_widest_level_allowed)
{
    cr_assert_eq(bcol_kernels(BCOL_SIMD_AUTO), bcol_kernels(BCOL_SIMD_AVX512));
    cr_assert_eq(bcol_kernels(BCOL_SIMD_AVX2) != bcol_kernels(BCOL_SIMD_NONE), !!__builtin_cpu_supports("avx2"));
    cr_assert_eq(bcol_kernels(BCOL_SIMD_AVX512) != bcol_kernels(BCOL_SIMD_AVX2), !!__builtin_cpu_supports("avx512bw"));
}
#endif

Test(reduce, equals_scalar_code_at_every_level_length_alignment_and_order)
{
    for (int pair = 0; pair < BCOL_TYPE_COUNT * BCOL_OP_COUNT; pair++) {
        lmcoll_type type = (lmcoll_type)(pair / BCOL_OP_COUNT);
        lmcoll_op op = (lmcoll_op)(pair % BCOL_OP_COUNT);
        if (!reference_applies(type, op))
            continue;
        struct samples samples = samples_create(type, op, SAMPLES);
        samples_solve(&samples, SAMPLES);
        check(&samples, 0, SAMPLES);
        for (size_t count = 0; count <= LONGEST; count++) {
            check(&samples, count * 29, count);
            check(&samples, count, 1);
        }
        struct samples swapped = {type, op, samples.size, samples.right, samples.left, samples.expected};
        check(&swapped, 0, SAMPLES);
        free(samples.left);
    }
}

Test(reduce, rounds_every_16_bit_value_to_nearest_even)
{
    enum { VALUES = 1 << 16 };
    for (lmcoll_type type = LMCOLL_FLOAT16; type <= LMCOLL_BFLOAT16; type++)
        for (lmcoll_op op = LMCOLL_SUM; op <= LMCOLL_MAX; op++) {
            struct samples samples = samples_create(type, op, VALUES);
            for (size_t i = 0; i < VALUES; i++)
                memcpy(samples.left + 2 * i, &(uint16_t){(uint16_t)i}, 2);
            samples_solve(&samples, VALUES);
            check(&samples, 0, VALUES);
            free(samples.left);
        }
}

Test(reduce, gives_known_16_bit_results)
{
    static const struct {
        lmcoll_type type;
        lmcoll_op op;
        uint16_t left, right, expected;
    } cases[] = {
        {LMCOLL_FLOAT16, LMCOLL_SUM, 0x6800, 0x3c00, 0x6800},  /* 2048 + 1 ties down */
        {LMCOLL_FLOAT16, LMCOLL_SUM, 0x6801, 0x3c00, 0x6802},  /* 2050 + 1 ties up */
        {LMCOLL_FLOAT16, LMCOLL_SUM, 0x7bff, 0x4c00, 0x7c00},  /* 65504 + 16 overflows */
        {LMCOLL_FLOAT16, LMCOLL_PROD, 0x0003, 0x3800, 0x0002}, /* half of a subnormal */
        {LMCOLL_FLOAT16, LMCOLL_MIN, 0x0000, 0x8000, 0x8000},  /* -0 is less than +0 */
        {LMCOLL_BFLOAT16, LMCOLL_SUM, 0x4380, 0x3f80, 0x4380}, /* 256 + 1 ties down */
        {LMCOLL_BFLOAT16, LMCOLL_MAX, 0xffc1, 0x7f80, 0x7fc0}, /* NaN beats infinity */
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        uint16_t result;
        lmcoll_combine_fn *kernel = bcol_kernels(BCOL_SIMD_AUTO)->combine[cases[i].type][cases[i].op];
        kernel(&result, &cases[i].left, &cases[i].right, 1, NULL);
        cr_expect_eq(result, cases[i].expected, "case %zu gave %#x", i, result);
    }
}

/* Adding two values up in floats must give what the plain kernel, which the tests above check, gives for them. */
Test(reduce, accumulates_as_it_adds_at_every_level_length_and_alignment)
{
    for (int half = 0; half < 2; half++) {
        lmcoll_type type = half ? LMCOLL_BFLOAT16 : LMCOLL_FLOAT16;
        struct samples samples = samples_create(type, LMCOLL_SUM, SAMPLES);
        samples_solve(&samples, SAMPLES);
        for (enum bcol_simd level = BCOL_SIMD_NONE; level <= BCOL_SIMD_AVX512; level++) {
            const struct bcol_accumulation *kernels = &bcol_kernels(level)->accumulation[half];
            for (size_t count = 0, first = 0; first + count <= SAMPLES; first += count++) {
                float sums[SAMPLES];
                uint8_t operand[2 * SAMPLES + 1], out[2 * SAMPLES + 3];
                memset(out, UNTOUCHED, sizeof out);
                memcpy(operand + 1, samples.right + 2 * first, 2 * count);
                float scale = count % 3 == 0 ? 1 : 0.25F;
                kernels->widen(sums, samples.left + 2 * first, count, scale);
                kernels->add(sums, operand + 1, count, scale);
                kernels->narrow(out + 1, sums, count, scale);
                cr_assert(memcmp(out + 1, samples.expected + 2 * first, 2 * count) == 0, "type %d, level %d, count %zu",
                          type, level, count);
                cr_assert(is_untouched(out + 1 + 2 * count, 2));
            }
        }
        free(samples.left);
    }
}
