/* lmngr.Context: a network context. */
#ifndef LMNGR_PYTHON_CONTEXT_H
#define LMNGR_PYTHON_CONTEXT_H

#include "hosts/python/native/binding.h"
#include <sys/queue.h>

struct context {
    PyObject ob_base;
    lmngr_nc *nc;
    PyObject *on_register, *on_deregister; /* NULL for shared memory */
    LIST_HEAD(, handle) handles;
};

/** Raises TypeError and returns NULL unless the object is a context. */
struct context *as_context(PyObject *object);

/** What Python sees of a handle that the context gave, or an error if it is NULL. */
PyObject *context_handle(const struct context *context, void *handle);

/** Makes a tuple of the contexts in an iterable, which may be NULL. */
PyObject *context_tuple(PyObject *iterable);

/** As raise_last_error(), with what a callback raised on this thread as the cause. */
PyObject *raise_registration_error(lmngr_status status);

#endif
