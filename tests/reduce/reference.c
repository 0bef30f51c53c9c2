#include "reference.h"

#include <float.h>
#include <math.h>
#include <string.h>

#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

enum form { UNSIGNED, SIGNED, REAL, COMPLEX, PAIR };

static const struct {
    enum form form;
    size_t size;
    lmcoll_type first, second; /* the parts of a complex number or a pair, each in one half */
} types[] = {
    [LMCOLL_BYTE] = {.form = UNSIGNED, .size = 1},
    [LMCOLL_INT8] = {.form = SIGNED, .size = 1},
    [LMCOLL_UINT8] = {.form = UNSIGNED, .size = 1},
    [LMCOLL_INT16] = {.form = SIGNED, .size = 2},
    [LMCOLL_UINT16] = {.form = UNSIGNED, .size = 2},
    [LMCOLL_INT32] = {.form = SIGNED, .size = 4},
    [LMCOLL_UINT32] = {.form = UNSIGNED, .size = 4},
    [LMCOLL_INT64] = {.form = SIGNED, .size = 8},
    [LMCOLL_UINT64] = {.form = UNSIGNED, .size = 8},
    [LMCOLL_FLOAT16] = {.form = REAL, .size = 2},
    [LMCOLL_BFLOAT16] = {.form = REAL, .size = 2},
    [LMCOLL_FLOAT] = {.form = REAL, .size = 4},
    [LMCOLL_DOUBLE] = {.form = REAL, .size = 8},
    [LMCOLL_LONG_DOUBLE] = {.form = REAL, .size = 16},
    [LMCOLL_FLOAT128] = {.form = REAL, .size = 16},
    [LMCOLL_COMPLEX_FLOAT] = {COMPLEX, 8, LMCOLL_FLOAT, LMCOLL_FLOAT},
    [LMCOLL_COMPLEX_DOUBLE] = {COMPLEX, 16, LMCOLL_DOUBLE, LMCOLL_DOUBLE},
    [LMCOLL_COMPLEX_LONG_DOUBLE] = {COMPLEX, 32, LMCOLL_LONG_DOUBLE, LMCOLL_LONG_DOUBLE},
    [LMCOLL_COMPLEX_FLOAT128] = {COMPLEX, 32, LMCOLL_FLOAT128, LMCOLL_FLOAT128},
    [LMCOLL_INT16_INT32] = {PAIR, 8, LMCOLL_INT16, LMCOLL_INT32},
    [LMCOLL_INT32_INT32] = {PAIR, 8, LMCOLL_INT32, LMCOLL_INT32},
    [LMCOLL_INT64_INT32] = {PAIR, 16, LMCOLL_INT64, LMCOLL_INT32},
    [LMCOLL_FLOAT_INT32] = {PAIR, 8, LMCOLL_FLOAT, LMCOLL_INT32},
    [LMCOLL_DOUBLE_INT32] = {PAIR, 16, LMCOLL_DOUBLE, LMCOLL_INT32},
    [LMCOLL_LONG_DOUBLE_INT32] = {PAIR, 32, LMCOLL_LONG_DOUBLE, LMCOLL_INT32},
    [LMCOLL_FLOAT_FLOAT] = {PAIR, 8, LMCOLL_FLOAT, LMCOLL_FLOAT},
    [LMCOLL_DOUBLE_DOUBLE] = {PAIR, 16, LMCOLL_DOUBLE, LMCOLL_DOUBLE},
};

union scalar {
    uint64_t bits;
    float f;
    double d;
    long double l;
    quad q;
};

size_t reference_size(lmcoll_type type)
{
    return types[type].size;
}

bool reference_applies(lmcoll_type type, lmcoll_op op)
{
    switch (types[type].form) {
    case REAL:
        return op <= LMCOLL_MAX;
    case COMPLEX:
        return op <= LMCOLL_PROD;
    case PAIR:
        return op >= LMCOLL_MINLOC;
    default:
        return op < LMCOLL_MINLOC;
    }
}

static size_t value_bytes(lmcoll_type type)
{
    return type == LMCOLL_LONG_DOUBLE && LDBL_MANT_DIG == 64 ? 10 : types[type].size;
}

static union scalar load(lmcoll_type type, const uint8_t *from)
{
    union scalar value = {.q = 0};
    memcpy(&value, from, value_bytes(type));
    return value;
}

/* The 16-bit formats, by their number of fraction bits. */
static double decode_half(int bits, int fraction_bits)
{
    int top = (1 << (15 - fraction_bits)) - 1, unit = 1 << fraction_bits;
    int exponent = (bits >> fraction_bits) & top, fraction = bits % unit;
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent      ? ldexp(unit + fraction, exponent - top / 2 - fraction_bits)
                                  : ldexp(fraction, 1 - top / 2 - fraction_bits);
    return bits & 0x8000 ? -size : size;
}

static uint64_t encode_half(double value, int fraction_bits)
{
    int top = (1 << (15 - fraction_bits)) - 1, unit = 1 << fraction_bits, least = 1 - top / 2;
    double infinity = top * unit, bits = infinity;
    if (isnan(value))
        return (uint64_t)infinity + (uint64_t)unit / 2;
    if (!isinf(value)) {
        int exponent = ilogb(value) > least ? ilogb(value) : least;
        bits = (exponent - least) * unit + rint(ldexp(fabs(value), fraction_bits - exponent));
    }
    return (uint64_t)fmin(bits, infinity) + (signbit(value) ? 0x8000 : 0);
}

/* Exact for every real and integer type. */
static quad value_of(lmcoll_type type, const uint8_t *from)
{
    union scalar value = load(type, from);
    switch (type) {
    case LMCOLL_FLOAT16:
    case LMCOLL_BFLOAT16:
        return decode_half((int)value.bits, type == LMCOLL_FLOAT16 ? 10 : 7);
    case LMCOLL_FLOAT:
        return value.f;
    case LMCOLL_DOUBLE:
        return value.d;
    case LMCOLL_LONG_DOUBLE:
        return value.l;
    case LMCOLL_FLOAT128:
        return value.q;
    default:
        if (types[type].form == SIGNED && from[types[type].size - 1] >= 128)
            return (quad)value.bits - (quad)ldexp(1, 8 * (int)types[type].size);
        return (quad)value.bits;
    }
}

static void store_real(lmcoll_type type, uint8_t *to, quad exact)
{
    union scalar value = {.q = exact == exact ? exact : NAN};
    if (type == LMCOLL_FLOAT16 || type == LMCOLL_BFLOAT16)
        value.bits = encode_half((double)value.q, type == LMCOLL_FLOAT16 ? 10 : 7);
    else if (type == LMCOLL_FLOAT)
        value.f = (float)value.q;
    else if (type == LMCOLL_DOUBLE)
        value.d = (double)value.q;
    else if (type == LMCOLL_LONG_DOUBLE)
        value.l = (long double)value.q;
    memcpy(to, &value, value_bytes(type));
}

/* Rounding twice is harmless where a quad has over twice the type's precision, which leaves out long double. */
static quad rounded(lmcoll_type type, lmcoll_op op, quad a, quad b)
{
    if (type == LMCOLL_LONG_DOUBLE)
        return op == LMCOLL_SUM ? (long double)a + (long double)b : (long double)a * (long double)b;
    uint8_t bytes[sizeof(quad)] = {0};
    store_real(type, bytes, op == LMCOLL_SUM ? a + b : a * b);
    return value_of(type, bytes);
}

static bool beats(quad a, quad b, bool greatest)
{
    if (a != a || b != b)
        return b == b;
    if (a == 0 && b == 0) {
        a = 1 / a;
        b = 1 / b;
    }
    return greatest ? a > b : a < b;
}

static void copy_scalar(lmcoll_type type, uint8_t *to, const uint8_t *from)
{
    if (types[type].form == REAL)
        store_real(type, to, value_of(type, from));
    else
        memcpy(to, from, types[type].size);
}

static void combine_scalars(lmcoll_type type, lmcoll_op op, uint8_t *out, const uint8_t *left, const uint8_t *right)
{
    quad x = value_of(type, left), y = value_of(type, right);
    if (op == LMCOLL_MIN || op == LMCOLL_MAX) {
        copy_scalar(type, out, beats(x, y, op == LMCOLL_MAX) ? left : right);
    } else if (types[type].form == REAL) {
        store_real(type, out, rounded(type, op, x, y));
    } else {
        uint64_t a = load(type, left).bits, b = load(type, right).bits;
        uint64_t results[] = {a + b, a * b, 0, 0, a && b, a || b, !a != !b, a & b, a | b, a ^ b};
        memcpy(out, &results[op], types[type].size);
    }
}

void reference_combine(lmcoll_type type, lmcoll_op op, uint8_t *out, const uint8_t *left, const uint8_t *right)
{
    memset(out, 0, types[type].size);
    if (types[type].form < COMPLEX) {
        combine_scalars(type, op, out, left, right);
        return;
    }
    lmcoll_type first = types[type].first, second = types[type].second;
    size_t half = types[type].size / 2;
    quad a = value_of(first, left), b = value_of(second, left + half);
    quad c = value_of(first, right), d = value_of(second, right + half);
    if (op == LMCOLL_SUM) {
        store_real(first, out, rounded(first, op, a, c));
        store_real(first, out + half, rounded(first, op, b, d));
    } else if (op == LMCOLL_PROD) {
        store_real(first, out, rounded(first, LMCOLL_SUM, rounded(first, op, a, c), -rounded(first, op, b, d)));
        store_real(first, out + half, rounded(first, LMCOLL_SUM, rounded(first, op, a, d), rounded(first, op, b, c)));
    } else {
        bool greatest = op == LMCOLL_MAXLOC;
        bool left_wins = beats(a, c, greatest) || (!beats(c, a, greatest) && beats(b, d, false));
        copy_scalar(first, out, left_wins ? left : right);
        copy_scalar(second, out + half, (left_wins ? left : right) + half);
    }
}

static uint32_t draw(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 32);
}

/* `to` holds random bytes, which it sometimes keeps. */
static void draw_scalar(lmcoll_type type, uint8_t *to, uint64_t *seed)
{
    static const double reals[] = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, 0x1p-24, 0x1p-133, 0x1p-1074, 65504};
    size_t last = value_bytes(type) - 1;
    uint32_t choice = draw(seed) % 4;
    if (types[type].form != REAL) {
        if (choice < 2) { /* 0, -1, the signed limits, and values with one byte set */
            memset(to, draw(seed) % 2 ? 0 : 0xff, last + 1);
            to[choice ? last : draw(seed) & last] ^= draw(seed) % 2 ? 0 : 0x80;
        }
    } else if (choice == 0) {
        store_real(type, to, reals[draw(seed) % (sizeof reals / sizeof *reals)]);
        if (value_of(type, to) != value_of(type, to)) { /* NaNs of either sign, with payloads */
            to[0] |= draw(seed) % 16;
            to[last] |= draw(seed) & 0x80;
        }
    } else if (choice < 3 || type == LMCOLL_LONG_DOUBLE) { /* not every x87 bit pattern is a value */
        store_real(type, to, ((quad)draw(seed) - 0x1p31) / (draw(seed) | 1));
    }
}

void reference_draw(lmcoll_type type, uint8_t *element, uint64_t *seed)
{
    for (size_t i = 0; i < types[type].size; i++)
        element[i] = (uint8_t)draw(seed);
    if (types[type].form < COMPLEX) {
        draw_scalar(type, element, seed);
    } else {
        draw_scalar(types[type].first, element, seed);
        draw_scalar(types[type].second, element + types[type].size / 2, seed);
    }
}
