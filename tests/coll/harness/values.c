#include "values.h"

#include "tests/reduce/reference.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if __LDBL_MANT_DIG__ == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

/* Vectors repeat after a prime number of elements, so that long ones are cheap and a wrong offset still shows. */
enum { PERIOD = 61, LONG_ELEMENT = 256, LONG_ELEMENT_PERIOD = 3, BYTE_PERIOD = 2039, FACTORS = 5, EXACT_RANKS = 64 };

static bool rounds(const struct element *element)
{
    return element->kind == BUILT_IN && (element->op <= LMCOLL_PROD || element->op == LMCOLL_AVG) &&
           element->type >= LMCOLL_FLOAT16;
}

void element_average(struct element *element)
{
    if (rounds(element) && element->op == LMCOLL_SUM)
        element->op = LMCOLL_AVG;
}

struct element element_draw(uint64_t *seed, int ranks, size_t largest)
{
    static const size_t sizes[] = {1, 2, 3, 6, 7, 8, 12, 24, 55, 57, 100, 1000, 4097, 20001, 70001, 300001};
    struct element element = {.kind = one_in(seed, 3) ? USER_COMMUTATIVE : USER_ORDERED};
    if (one_in(seed, 3)) {
        do
            element.size = PICK(seed, sizes);
        while (element.size > largest && element.size > 1);
        return element;
    }
    element.kind = BUILT_IN;
    do {
        element.type = (lmcoll_type)draw(seed, LMCOLL_DOUBLE_DOUBLE + 1);
        do
            element.op = (lmcoll_op)draw(seed, LMCOLL_MAXLOC + 1);
        while (!reference_applies(element.type, element.op));
    } while (ranks > EXACT_RANKS && (element.type == LMCOLL_FLOAT16 || element.type == LMCOLL_BFLOAT16));
    element.size = reference_size(element.type);
    return element;
}

/* A pair of bytes (a, b) is the map x -> (2a + 1)x + b, and composing maps does not commute. The rest add. */
static void user_combine(void *out, const void *left, const void *right, size_t count, void *arg)
{
    const struct element *element = arg;
    size_t size = element->size, paired = element->kind == USER_ORDERED ? size & ~(size_t)1 : 0;
    for (size_t at = 0; at < count * size; at += size) {
        const uint8_t *l = (const uint8_t *)left + at, *r = (const uint8_t *)right + at;
        uint8_t *o = (uint8_t *)out + at;
        for (size_t i = 0; i < paired; i += 2) {
            uint8_t a = (uint8_t)(2 * l[i] * r[i] + l[i] + r[i]), b = (uint8_t)((2 * r[i] + 1) * l[i + 1] + r[i + 1]);
            o[i] = a;
            o[i + 1] = b;
        }
        for (size_t i = paired; i < size; i++)
            o[i] = (uint8_t)(l[i] + r[i]);
    }
}

lmcoll_user_op element_user_op(const struct element *element)
{
    return (lmcoll_user_op){sizeof(lmcoll_user_op), user_combine, (void *)element, element->size,
                            element->kind == USER_COMMUTATIVE ? LMCOLL_OP_COMMUTATIVE : 0};
}

static void repeat(uint8_t *out, size_t period, size_t len)
{
    for (size_t done = period; done < len; done *= 2)
        memcpy(out + done, out, least(done, len - done));
}

void bytes_fill(uint64_t seed, uint8_t *out, size_t len)
{
    for (size_t at = 0, end = least(len, BYTE_PERIOD); at < end; at += sizeof seed) {
        seed = scramble(seed, at);
        memcpy(out + at, &seed, least(sizeof seed, end - at));
    }
    repeat(out, BYTE_PERIOD, len);
}

/* For a value in the format's normal range, or 0. */
static uint16_t round_to_half(double value, int fraction_bits)
{
    if (value == 0)
        return 0;
    int exponent = ilogb(value), bias = (1 << (14 - fraction_bits)) - 1;
    int significand = (int)rint(ldexp(fabs(value), fraction_bits - exponent));
    return (uint16_t)((value < 0) << 15 | (((exponent + bias - 1) << fraction_bits) + significand));
}

static void store_quotient(lmcoll_type type, uint8_t *to, int dividend, int divisor)
{
    union {
        uint16_t half;
        float single;
        double wide;
        long double extended;
        quad widest;
    } value;
    if (type == LMCOLL_FLOAT16 || type == LMCOLL_BFLOAT16)
        value.half = round_to_half((double)dividend / divisor, type == LMCOLL_FLOAT16 ? 10 : 7);
    else if (type == LMCOLL_FLOAT)
        value.single = (float)dividend / (float)divisor;
    else if (type == LMCOLL_DOUBLE)
        value.wide = (double)dividend / divisor;
    else if (type == LMCOLL_LONG_DOUBLE)
        value.extended = (long double)dividend / divisor;
    else
        value.widest = (quad)dividend / divisor;
    memcpy(to, &value, reference_size(type));
    if (type == LMCOLL_LONG_DOUBLE && __LDBL_MANT_DIG__ == 64)
        memset(to + 10, 0, sizeof value.extended - 10);
}

struct integers {
    int real, imaginary;
};

static bool is_complex(const struct element *element)
{
    return element->type >= LMCOLL_COMPLEX_FLOAT;
}

static void store_exact(const struct element *element, struct integers value, int divisor, uint8_t *out)
{
    lmcoll_type part = is_complex(element) ? element->type - LMCOLL_COMPLEX_FLOAT + LMCOLL_FLOAT : element->type;
    store_quotient(part, out, value.real, divisor);
    if (is_complex(element))
        store_quotient(part, out + element->size / 2, value.imaginary, divisor);
}

/* Small integers add and multiply exactly. Only a few ranks have a factor other than 1 or -1. A complex one is a
 * multiple of 2 + i, whose powers have no zero part, so no sign of zero depends on the order. */
static struct integers draw_exact(const struct element *element, uint64_t seed, bool has_factor)
{
    int sign = one_in(&seed, 2) ? 1 : -1, real = (int)draw(&seed, 7) - 3, imaginary = (int)draw(&seed, 7) - 3;
    if (element->op == LMCOLL_PROD) {
        real = sign * (!has_factor ? 1 : is_complex(element) ? 2 : 2 + (int)draw(&seed, 2));
        imaginary = has_factor ? sign : 0;
    }
    return (struct integers){real, imaginary};
}

static uint64_t input_seed(uint64_t seed, int rank, size_t index)
{
    return scramble(scramble(seed, (uint64_t)rank), index);
}

static void average(const struct element *element, uint64_t seed, struct span span, size_t index, uint8_t *out)
{
    struct integers sum = {0};
    for (int rank = span.from; rank < span.to; rank++) {
        struct integers term = draw_exact(element, input_seed(seed, rank, index), false);
        sum = (struct integers){sum.real + term.real, sum.imaginary + term.imaginary};
    }
    store_exact(element, sum, span.to - span.from, out);
}

static void draw_input(const struct element *element, uint64_t seed, int rank, int ranks, size_t index, uint8_t *out)
{
    seed = input_seed(seed, rank, index);
    bool has_factor = rank == 0 || ((size_t)rank + index) % (size_t)ranks < FACTORS - 1;
    if (element->kind != BUILT_IN)
        bytes_fill(seed, out, element->size);
    else if (rounds(element))
        store_exact(element, draw_exact(element, seed, has_factor), 1, out);
    else
        reference_draw(element->type, out, &seed);
}

void element_fill(const struct element *element, uint64_t seed, struct span span, uint8_t *out)
{
    size_t size = element->size, period = size > LONG_ELEMENT ? LONG_ELEMENT_PERIOD : PERIOD;
    uint8_t *right = allocate(2, size), *left = right + size;
    for (size_t i = 0; i < least(span.count, period); i++) {
        uint8_t *result = out + i * size;
        size_t index = (span.first + i) % period;
        if (element->kind == BUILT_IN && element->op == LMCOLL_AVG) {
            average(element, seed, span, index, result);
            continue;
        }
        draw_input(element, seed, span.from, span.ranks, index, result);
        for (int rank = span.from + 1; rank < span.to; rank++) {
            draw_input(element, seed, rank, span.ranks, index, right);
            memcpy(left, result, size);
            if (element->kind == BUILT_IN)
                reference_combine(element->type, element->op, result, left, right);
            else
                user_combine(result, left, right, 1, (void *)element);
        }
    }
    repeat(out, period * size, span.count * size);
    free(right);
}
