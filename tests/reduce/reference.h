/* The rules of <lmngr/coll.h> for one element, written without the kernels' methods. */
#ifndef REFERENCE_H
#define REFERENCE_H

#include <lmngr/coll.h>
#include <stdbool.h>
#include <stdint.h>

size_t reference_size(lmcoll_type type);
bool reference_applies(lmcoll_type type, lmcoll_op op);

/* `out` overlaps neither operand. */
void reference_combine(lmcoll_type type, lmcoll_op op, uint8_t *out, const uint8_t *left, const uint8_t *right);

/* An element that is often a tie, a limit, a zero, an infinity or a NaN, with junk in its padding. */
void reference_draw(lmcoll_type type, uint8_t *element, uint64_t *seed);

#endif
