/* What the files of the extension module lmngr._native share.
 *
 * The GIL guards every field of every object unless its comment says otherwise. It is released around each call that
 * may take one of lmngr's locks, since the holder of that lock may be waiting for the GIL in a callback.
 *
 * A context's callbacks often refer back to the pool or cache, so the garbage collector knows these types. It runs the
 * finalizers of a cycle in any order, but before it clears anything. So each object is closed by its finalizer, or else
 * as its last user is, while the callbacks still work. */
#ifndef LMNGR_PYTHON_BINDING_H
#define LMNGR_PYTHON_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <lmngr/lmngr.h>
#include <stdbool.h>

#define WITHOUT_GIL(statement)                                                                                         \
    do {                                                                                                               \
        PyThreadState *saved_thread = PyEval_SaveThread();                                                             \
        statement;                                                                                                     \
        PyEval_RestoreThread(saved_thread);                                                                            \
    } while (0)

/* Python's tables hold functions of several signatures under one type. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define TYPE_HEAD .ob_base = {.ob_base = {.ob_refcnt = 1}}
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* How long a wait goes between looks for Ctrl-C. */
enum { SIGNAL_CHECK_MS = 50 };

extern PyTypeObject context_type, pool_type, block_type, cache_type, registration_type, team_type, request_type;

/** Both set the lmngr.Error for the status and return NULL. */
PyObject *raise_error(lmngr_status status, const char *format, ...);
PyObject *raise_last_error(lmngr_status status);

PyObject *none_or_raise(lmngr_status status);

/** For PyArg_Parse's "O&": a size_t from any integer that is not negative. */
int convert_size(PyObject *object, void *size);
/** For "O&": milliseconds in a uint64_t from seconds, rounded up; LMNGR_WAIT_FOREVER from None. */
int convert_timeout(PyObject *object, void *ms);

struct named {
    const char *name;
    int value;
};

/** Raises an error that lists the table if `name` is not in it. */
bool find_named(const struct named *table, size_t count, const char *what, const char *name, int *value);

/** Calls attempt(arg, ms) with slices of the timeout until it gives true, and runs signal handlers in between.
 *  Returns 1 if it did, 0 once the time has passed, and -1 if a handler raised. */
int wait_interruptibly(bool (*attempt)(void *arg, size_t ms), void *arg, uint64_t timeout_ms);

/** Differs between a process and its forked child. */
unsigned fork_generation(void);

/* For the objects that `with` takes. */
PyObject *return_self(PyObject *self, PyObject *unused);

#endif
