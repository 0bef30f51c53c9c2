#include "values.h"

#include "tests/reduce/reference.h"
#include <stdlib.h>
#include <string.h>

/* Vectors repeat after a prime number of elements, so that long ones are cheap and a wrong offset still shows. */
enum { PERIOD = 61, LONG_ELEMENT = 256, LONG_ELEMENT_PERIOD = 3, BYTE_PERIOD = 2039, FACTORS = 5, EXACT_RANKS = 64 };

static bool rounds(const struct element *element)
{
    return element->kind == BUILT_IN && element->op <= LMCOLL_PROD && element->type >= LMCOLL_FLOAT16;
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
    } while (ranks > EXACT_RANKS && element.type >= LMCOLL_FLOAT16);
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

/* For -3 to 3, in a format with `fraction_bits` in its top 64 bits and the rest zero. */
static void store_ieee(uint8_t *to, size_t size, int fraction_bits, int value)
{
    size_t top = least(size, sizeof(uint64_t));
    int sign_bit = 8 * (int)top - 1, magnitude = abs(value);
    uint64_t bias = (UINT64_C(1) << (sign_bit - fraction_bits - 1)) - 1;
    uint64_t bits = (uint64_t)(value < 0) << sign_bit | (bias + (magnitude > 1)) << fraction_bits |
                    (uint64_t)(magnitude == 3) << (fraction_bits - 1);
    memset(to, 0, size);
    if (value != 0)
        memcpy(to + size - top, &bits, top);
}

static void store_small(lmcoll_type type, uint8_t *to, int value)
{
    static const int fraction_bits[] = {[LMCOLL_FLOAT16] = 10,
                                        [LMCOLL_BFLOAT16] = 7,
                                        [LMCOLL_FLOAT] = 23,
                                        [LMCOLL_DOUBLE] = 52,
                                        [LMCOLL_FLOAT128] = 48};
    long double wide = value;
    if (type == LMCOLL_LONG_DOUBLE)
        memcpy(to, &wide, sizeof wide);
    else
        store_ieee(to, reference_size(type), fraction_bits[type], value);
    if (type == LMCOLL_LONG_DOUBLE && __LDBL_MANT_DIG__ == 64)
        memset(to + 10, 0, sizeof wide - 10);
}

/* Small integers add and multiply exactly. Only a few ranks have a factor other than 1 or -1. A complex one is a
 * multiple of 2 + i, whose powers have no zero part, so no sign of zero depends on the order. */
static void draw_exact(const struct element *element, uint64_t seed, bool has_factor, uint8_t *out)
{
    bool is_complex = element->type >= LMCOLL_COMPLEX_FLOAT;
    int sign = one_in(&seed, 2) ? 1 : -1, real = (int)draw(&seed, 7) - 3, imaginary = (int)draw(&seed, 7) - 3;
    if (element->op == LMCOLL_PROD) {
        real = sign * (!has_factor ? 1 : is_complex ? 2 : 2 + (int)draw(&seed, 2));
        imaginary = has_factor ? sign : 0;
    }
    lmcoll_type part = is_complex ? element->type - LMCOLL_COMPLEX_FLOAT + LMCOLL_FLOAT : element->type;
    store_small(part, out, real);
    if (is_complex)
        store_small(part, out + element->size / 2, imaginary);
}

static void draw_input(const struct element *element, uint64_t seed, int rank, int ranks, size_t index, uint8_t *out)
{
    seed = scramble(scramble(seed, (uint64_t)rank), index);
    if (element->kind != BUILT_IN)
        bytes_fill(seed, out, element->size);
    else if (rounds(element))
        draw_exact(element, seed, rank == 0 || ((size_t)rank + index) % (size_t)ranks < FACTORS - 1, out);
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
