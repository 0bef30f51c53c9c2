/* The types that can be reduced, by NumPy's names and by the buffer protocol's formats. */
#ifndef LMNGR_PYTHON_ELEMENT_H
#define LMNGR_PYTHON_ELEMENT_H

#include "hosts/python/native/operand.h"
#include <lmngr/coll.h>

/** Sets args->type and args->op, and *size to an element's bytes. Without `dtype` the operands' formats say the type.
 *  Both operands must hold whole, aligned elements. */
bool element_resolve(const char *dtype, const char *op, const struct piece *send, const struct piece *recv,
                     lmcoll_args *args, size_t *size);

#endif
