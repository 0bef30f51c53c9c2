/* Turns Python's buffers into the arguments of a collective. The C library trusts counts, so every length is checked
 * here against the memory that it describes. */
#ifndef LMNGR_PYTHON_COLLECTIVE_H
#define LMNGR_PYTHON_COLLECTIVE_H

#include "hosts/python/native/operand.h"
#include <lmngr/coll.h>

struct collective_call {
    const char *name;
    PyObject *send, *recv;
    int root;
    const char *op;
    const char *dtype; /* NULL takes it from the buffer's format */
    PyObject *counts;  /* reduce_scatter's elements for each rank, or None */
    size_t rank, ranks;
};

/** `args` points into the operands, which the caller releases, after a failure too. */
bool collective_prepare(const struct collective_call *call, struct operand *send, struct operand *recv,
                        lmcoll_args *args);

#endif
