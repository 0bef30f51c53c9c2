/* The one way in which every call takes memory from Python, and the way in which lmngr's objects lend theirs. */
#ifndef LMNGR_PYTHON_BUFFER_H
#define LMNGR_PYTHON_BUFFER_H

#include "hosts/python/native/binding.h"

/* All zero is no buffer. It may point into itself, so it cannot be moved. */
struct buffer {
    char *addr;
    size_t len;
    bool read_only;
    Py_buffer view;    /* if the object has the buffer protocol */
    PyObject *owner;   /* or else a tuple whose first item keeps the memory alive */
    const char *dtype; /* a tensor's, in `owner` */
};

enum {
    BUFFER_WRITABLE = 1,
    BUFFER_ANY_ORDER = 2 /* the call cares where the bytes are, and not which element each belongs to */
};

/** Holds a contiguous object with the buffer protocol, a NumPy array, a CPU tensor, or a tuple (owner, address,
 *  length). It refuses memory that holds Python objects. The buffer must be released after a failure too. */
bool buffer_acquire(struct buffer *buffer, PyObject *object, unsigned needs);
void buffer_release(struct buffer *buffer);
int buffer_traverse(const struct buffer *buffer, visitproc visit, void *arg);

/* An object that lends its memory through the buffer protocol. */
struct lender {
    PyObject ob_base;
    size_t views;
    void (*last_view_gone)(struct lender *lender); /* may be NULL */
};

/** For bf_getbuffer. The view counts, and holds the lender, until its consumer lets go of `view->obj`. That is later
 *  than the view's release for a consumer such as torch.frombuffer(). */
int lender_export(struct lender *lender, void *addr, size_t len, bool read_only, Py_buffer *view, int flags);
/** For bf_releasebuffer. NumPy keeps a view only of an object that has one. */
void lender_release(PyObject *lender, Py_buffer *view);
/** The method tensor(dtype=None, shape=None). */
PyObject *lender_tensor(PyObject *lender, PyObject *args, PyObject *keywords);
#define TENSOR_METHOD                                                                                                  \
    {                                                                                                                  \
        "tensor", METHOD(lender_tensor), METH_VARARGS | METH_KEYWORDS,                                                 \
            "tensor($self, dtype=None, shape=None)\n--\n\nThe memory as a PyTorch tensor, which keeps it alive."       \
    }

extern PyTypeObject lease_type;

#endif
