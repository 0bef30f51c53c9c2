/* The two 16-bit floating types. A float has more than twice their precision, so a sum or product that is rounded to
 * float and then to 16 bits is correctly rounded. */
#ifndef BCOL_HALF_H
#define BCOL_HALF_H

#include <stdint.h>
#include <string.h>

enum { FLOAT16_INFINITY = 0x7c00, FLOAT16_NAN = 0x7e00, BFLOAT16_INFINITY = 0x7f80, BFLOAT16_NAN = 0x7fc0 };

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* bits / 2^shift, to nearest even. */
static inline uint32_t round_off(uint32_t bits, uint32_t shift)
{
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline float widen_bfloat16(uint16_t half)
{
    return float_of_bits((uint32_t)half << 16);
}

static inline uint16_t narrow_bfloat16(float value)
{
    return (uint16_t)(value == value ? round_off(bits_of_float(value), 16) : BFLOAT16_NAN);
}

static inline float widen_float16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    uint32_t bias = magnitude >= FLOAT16_INFINITY ? 255 - 31 : 127 - 15;
    uint32_t bits = magnitude < 0x400 ? bits_of_float((float)magnitude * 0x1p-24F) : (magnitude << 13) + (bias << 23);
    return float_of_bits((half & 0x8000U) << 16 | bits);
}

static inline uint16_t narrow_float16(float value)
{
    if (value != value)
        return FLOAT16_NAN;
    uint32_t bits = bits_of_float(value) & 0x7fffffff, exponent = bits >> 23, half = 0;
    if (exponent >= 127 + 16)
        half = FLOAT16_INFINITY;
    else if (exponent >= 127 - 14)
        half = round_off(bits - ((127 - 15) << 23), 13);
    else if (exponent >= 127 - 25)
        half = round_off((bits & 0x7fffff) | 0x800000, 126 - exponent);
    return (uint16_t)((bits_of_float(value) >> 16 & 0x8000) | half);
}

#endif
