#include "hosts/python/native/context.h"

#include <lmngr/shm.h>

/* What on_register returned, where the garbage collector can see it. */
struct handle {
    PyObject *object;
    LIST_ENTRY(handle) link;
};

/* What a callback last raised, until the call that it ran under reports it. */
static _Thread_local PyObject *refusal;

static PyObject *take_exception(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

PyObject *raise_registration_error(lmngr_status status)
{
    raise_last_error(status);
    if (refusal) {
        PyObject *error = take_exception();
        PyException_SetCause(error, refusal);
        refusal = NULL;
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

/* Saves an exception that is on its way, since a destructor may be what deregisters. A collection of garbage could free
 * a block of the very pool that is calling, so none runs. */
static PyObject *call_back(PyObject *function, const char *format, ...)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    bool was_collecting = PyGC_Disable();
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = args ? PyObject_CallObject(function, args) : NULL;
    Py_XDECREF(args);
    if (!result)
        Py_XSETREF(refusal, take_exception());
    if (was_collecting)
        PyGC_Enable();
    PyErr_Restore(type, value, traceback);
    return result;
}

static int register_region(void *arg, const lmngr_region *region, void **handle)
{
    struct context *context = arg;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_CLEAR(refusal);
    struct handle *made = PyMem_Malloc(sizeof *made);
    int error = made ? ECANCELED : ENOMEM;
    if (made && (made->object = call_back(context->on_register, "(Nn)", PyLong_FromVoidPtr(region->addr),
                                          (Py_ssize_t)region->len))) {
        LIST_INSERT_HEAD(&context->handles, made, link);
        *handle = made;
        error = 0;
    } else {
        PyMem_Free(made);
    }
    PyGILState_Release(gil);
    return error;
}

static void forget(struct handle *handle)
{
    LIST_REMOVE(handle, link);
    Py_DECREF(handle->object);
    PyMem_Free(handle);
}

static int deregister_region(void *arg, void *handle)
{
    struct context *context = arg;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = call_back(context->on_deregister, "(O)", ((struct handle *)handle)->object);
    int error = result ? 0 : ECANCELED;
    if (result) {
        Py_DECREF(result);
        forget(handle);
    }
    PyGILState_Release(gil);
    return error;
}

static PyObject *finish_context(struct context *context, lmngr_status status)
{
    if (status == LMNGR_OK)
        return (PyObject *)context;
    Py_DECREF(context);
    return raise_last_error(status);
}

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"name", "register", "deregister", "pins", NULL};
    lmngr_nc_ops ops = {.struct_size = sizeof ops, .reg = register_region, .dereg = deregister_region};
    PyObject *on_register, *on_deregister;
    int pins = true;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "sOO|$p:Context", names, &ops.name, &on_register, &on_deregister,
                                     &pins))
        return NULL;
    if (!PyCallable_Check(on_register) || !PyCallable_Check(on_deregister))
        return PyErr_Format(PyExc_TypeError, "register and deregister must be callable");
    struct context *context = (struct context *)type->tp_alloc(type, 0);
    if (!context)
        return NULL;
    context->on_register = Py_NewRef(on_register);
    context->on_deregister = Py_NewRef(on_deregister);
    ops.flags = pins ? 0 : LMNGR_NC_NO_PIN;
    return finish_context(context, lmngr_nc_create(&ops, context, &context->nc));
}

static PyObject *context_shared_memory(PyTypeObject *type, PyObject *Py_UNUSED(unused))
{
    struct context *context = (struct context *)type->tp_alloc(type, 0);
    return context ? finish_context(context, lmngr_nc_create_shm(&context->nc)) : NULL;
}

static int context_traverse(struct context *context, visitproc visit, void *arg)
{
    Py_VISIT(context->on_register);
    Py_VISIT(context->on_deregister);
    for (struct handle *handle = LIST_FIRST(&context->handles); handle; handle = LIST_NEXT(handle, link))
        Py_VISIT(handle->object);
    return 0;
}

/* A handle that on_deregister refused stays for good, as its memory does. */
static void context_dealloc(struct context *context)
{
    PyObject_GC_UnTrack(context);
    if (context->nc)
        WITHOUT_GIL(lmngr_nc_destroy(context->nc));
    Py_XDECREF(context->on_register);
    Py_XDECREF(context->on_deregister);
    PyObject_GC_Del(context);
}

static PyObject *context_name(struct context *context, void *Py_UNUSED(unused))
{
    return PyUnicode_FromString(lmngr_nc_name(context->nc));
}

struct context *as_context(PyObject *object)
{
    if (Py_IS_TYPE(object, &context_type))
        return (struct context *)object;
    PyErr_Format(PyExc_TypeError, "expected an lmngr.Context, not %s", Py_TYPE(object)->tp_name);
    return NULL;
}

PyObject *context_handle(const struct context *context, void *handle)
{
    if (!handle)
        return raise_error(LMNGR_ERR_NOT_FOUND, "the memory is not registered with \"%s\"; list it among the contexts",
                           lmngr_nc_name(context->nc));
    return context->on_register ? Py_NewRef(((struct handle *)handle)->object) : PyLong_FromVoidPtr(handle);
}

PyObject *context_tuple(PyObject *iterable)
{
    PyObject *contexts = iterable ? PySequence_Tuple(iterable) : PyTuple_New(0);
    for (Py_ssize_t i = 0; contexts && i < PyTuple_GET_SIZE(contexts); i++)
        if (!as_context(PyTuple_GET_ITEM(contexts, i)))
            Py_CLEAR(contexts);
    return contexts;
}

PyTypeObject context_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Context",
    .tp_doc = "Context(name, register, deregister, *, pins=True)\n--\n\n"
              "A network context. register(address, length) returns a handle, which deregister(handle) later gets.",
    .tp_basicsize = sizeof(struct context),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = context_new,
    .tp_traverse = (traverseproc)context_traverse,
    .tp_dealloc = (destructor)context_dealloc,
    .tp_methods = (PyMethodDef[]){{"shared_memory", METHOD(context_shared_memory), METH_NOARGS | METH_CLASS,
                                   "A context that lets this user's other processes map a pool."},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "name", .get = (getter)context_name}, {0}},
};
