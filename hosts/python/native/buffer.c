#include "hosts/python/native/buffer.h"

/* What a view of a lender's memory refers to. */
struct lease {
    PyObject ob_base;
    struct lender *lender;
};

/* A function of lmngr._buffers. */
static PyObject *helper(const char *name)
{
    static PyObject *module;
    if (!module)
        module = PyImport_ImportModule("lmngr._buffers");
    return module ? PyObject_GetAttrString(module, name) : NULL;
}

static PyObject *call_helper(const char *name, PyObject *object)
{
    PyObject *function = helper(name), *result = function ? PyObject_CallOneArg(function, object) : NULL;
    Py_XDECREF(function);
    return result;
}

/* Takes over the tuple, which is (owner, address, length), and from the helper also (dtype, read_only, is_row_major).
 */
static bool take_description(struct buffer *buffer, PyObject *tuple, bool *is_row_major)
{
    PyObject *owner, *address;
    int read_only = false, row_major = true;
    buffer->owner = tuple;
    if (!tuple || !PyArg_ParseTuple(tuple, "OOO&|zpp", &owner, &address, convert_size, &buffer->len, &buffer->dtype,
                                    &read_only, &row_major))
        return false;
    buffer->addr = PyLong_AsVoidPtr(address);
    buffer->read_only = read_only;
    *is_row_major = row_major;
    if (!buffer->addr && buffer->len > 0 && !PyErr_Occurred())
        raise_error(LMNGR_ERR_ARG, "a buffer of %zu bytes has no memory; give a real one", buffer->len);
    return !PyErr_Occurred();
}

/* Fields' names stand between colons. */
static bool format_has_objects(const char *format)
{
    for (bool in_name = false; *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

static bool take_view(struct buffer *buffer, PyObject *object, bool *is_row_major)
{
    const Py_buffer *view = &buffer->view;
    if (view->format && format_has_objects(view->format))
        return raise_error(LMNGR_ERR_ARG,
                           "a buffer holds Python objects, which other processes cannot read; pickle them");
    if (view->format && view->format[0] == 'T') { /* a selection of fields shows the others as padding */
        PyObject *none = call_helper("refuse_objects", object);
        Py_XDECREF(none);
        if (!none)
            return false;
    }
    if (!PyBuffer_IsContiguous(view, 'A'))
        return raise_error(LMNGR_ERR_ARG, "a buffer is not contiguous; pass a copy that is");
    buffer->addr = view->buf;
    buffer->len = (size_t)view->len;
    buffer->read_only = view->readonly;
    *is_row_major = PyBuffer_IsContiguous(view, 'C');
    return true;
}

static bool take_any(struct buffer *buffer, PyObject *object, bool *is_row_major)
{
    if (PyTuple_Check(object)) {
        if (PyTuple_GET_SIZE(object) == 3 && PyLong_Check(PyTuple_GET_ITEM(object, 1)))
            return take_description(buffer, Py_NewRef(object), is_row_major);
        PyErr_Format(PyExc_TypeError, "a tuple stands for (owner, address, length); put several buffers in a list");
        return false;
    }
    if (PyObject_CheckBuffer(object)) {
        if (PyObject_GetBuffer(object, &buffer->view, PyBUF_RECORDS_RO) == 0)
            return take_view(buffer, object, is_row_major);
        /* NumPy has types, such as datetime64, that the protocol cannot describe. */
        if (!PyErr_ExceptionMatches(PyExc_ValueError) || !PyObject_HasAttrString((PyObject *)Py_TYPE(object), "dtype"))
            return false;
        PyErr_Clear();
    }
    return take_description(buffer, call_helper("describe", object), is_row_major);
}

bool buffer_acquire(struct buffer *buffer, PyObject *object, unsigned needs)
{
    bool is_row_major = true;
    if (!take_any(buffer, object, &is_row_major))
        return false;
    if (!is_row_major && !(needs & BUFFER_ANY_ORDER))
        return raise_error(LMNGR_ERR_ARG, "a buffer is not contiguous in row-major order; pass a copy that is");
    if (buffer->read_only && (needs & BUFFER_WRITABLE))
        return raise_error(LMNGR_ERR_ARG, "a read-only %s cannot receive; pass a writable buffer",
                           Py_TYPE(object)->tp_name);
    return true;
}

void buffer_release(struct buffer *buffer)
{
    PyBuffer_Release(&buffer->view);
    Py_CLEAR(buffer->owner);
}

/* The collector does not know leases, so it never frees memory under a view. A lease that only this buffer holds is
 * part of the buffer. */
int buffer_traverse(const struct buffer *buffer, visitproc visit, void *arg)
{
    PyObject *exporter = buffer->view.obj;
    if (exporter && Py_IS_TYPE(exporter, &lease_type) && Py_REFCNT(exporter) == 1)
        exporter = (PyObject *)((struct lease *)exporter)->lender;
    if (exporter && !PyMemoryView_Check(exporter)) /* which Python before 3.13 cannot clear while it is exported */
        Py_VISIT(exporter);
    Py_VISIT(buffer->owner);
    return 0;
}

int lender_export(struct lender *lender, void *addr, size_t len, bool read_only, Py_buffer *view, int flags)
{
    struct lease *lease = PyObject_New(struct lease, &lease_type);
    if (!lease)
        return -1;
    lease->lender = (struct lender *)Py_NewRef(lender);
    lender->views++;
    int result = PyBuffer_FillInfo(view, (PyObject *)lease, addr, (Py_ssize_t)len, read_only, flags);
    Py_DECREF(lease);
    return result;
}

void lender_release(PyObject *Py_UNUSED(lender), Py_buffer *Py_UNUSED(view))
{
}

PyObject *lender_tensor(PyObject *lender, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"dtype", "shape", NULL};
    PyObject *dtype = Py_None, *shape = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|OO:tensor", names, &dtype, &shape))
        return NULL;
    PyObject *function = helper("as_tensor");
    PyObject *tensor = function ? PyObject_CallFunctionObjArgs(function, lender, dtype, shape, NULL) : NULL;
    Py_XDECREF(function);
    return tensor;
}

static void lease_dealloc(struct lease *lease)
{
    struct lender *lender = lease->lender;
    PyObject_Free(lease);
    if (--lender->views == 0 && lender->last_view_gone)
        lender->last_view_gone(lender);
    Py_DECREF(lender);
}

static int lease_get_buffer(struct lease *lease, Py_buffer *view, int flags)
{
    return PyObject_GetBuffer((PyObject *)lease->lender, view, flags);
}

PyTypeObject lease_type = {
    TYPE_HEAD,
    .tp_name = "lmngr._native.Lease",
    .tp_basicsize = sizeof(struct lease),
    .tp_dealloc = (destructor)lease_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)lease_get_buffer, lender_release},
};
