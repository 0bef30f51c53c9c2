/* Turning sums into averages. */
#include "bcol/reduce/kernels.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the parameters are types. */
#define DIVIDE(type, quotient)                                                                                         \
    for (size_t at = 0; at < len; at += sizeof(type)) {                                                                \
        type value;                                                                                                    \
        memcpy(&value, values + at, sizeof value);                                                                     \
        value = (quotient);                                                                                            \
        memcpy(values + at, &value, sizeof value == sizeof(long double) && is_x87 ? 10 : sizeof value);                \
    }                                                                                                                  \
    break
/* NOLINTEND(bugprone-macro-parentheses) */

bool bcol_can_divide(lmcoll_type type)
{
    return type >= LMCOLL_FLOAT16 && type <= LMCOLL_COMPLEX_FLOAT128;
}

void bcol_divide(lmcoll_type type, char *values, size_t len, int divisor)
{
    /* Its padding must stay as the sum left it, so that all ranks hold the same bytes. */
    bool is_x87 = LDBL_MANT_DIG == 64 && (type == LMCOLL_LONG_DOUBLE || type == LMCOLL_COMPLEX_LONG_DOUBLE);
    switch (type) {
    case LMCOLL_FLOAT:
    case LMCOLL_COMPLEX_FLOAT:
        DIVIDE(float, value / (float)divisor);
    case LMCOLL_DOUBLE:
    case LMCOLL_COMPLEX_DOUBLE:
        DIVIDE(double, value / divisor);
    case LMCOLL_LONG_DOUBLE:
    case LMCOLL_COMPLEX_LONG_DOUBLE:
        DIVIDE(long double, value / divisor);
    default:
        DIVIDE(bcol_quad, value / divisor);
    }
}
