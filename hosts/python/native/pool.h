/* lmngr.Pool, for the objects that use one. */
#ifndef LMNGR_PYTHON_POOL_H
#define LMNGR_PYTHON_POOL_H

#include "hosts/python/native/buffer.h"

struct pool {
    PyObject ob_base;
    lmngr_pool *handle; /* NULL once closed */
    PyObject *contexts;
    size_t users;    /* lent blocks, regions, and calls that have released the GIL */
    bool is_garbage; /* its last user closes it */
};

/** Keeps close() away until pool_end_use(). Raises StateError if the pool is closed. */
bool pool_use(struct pool *pool);
void pool_end_use(struct pool *pool);

#endif
