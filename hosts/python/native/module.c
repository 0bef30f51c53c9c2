#include "hosts/python/native/agent.h"

#include <math.h>
#include <pthread.h>
#include <time.h>

static PyObject *make_error; /* lmngr.errors.for_status */
static unsigned forks;

PyObject *raise_error(lmngr_status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    PyObject *message = PyUnicode_FromFormatV(format, args);
    va_end(args);
    PyObject *error = message ? PyObject_CallFunction(make_error, "sN", lmngr_status_name(status), message) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *raise_last_error(lmngr_status status)
{
    return raise_error(status, "%s", lmngr_last_error());
}

PyObject *none_or_raise(lmngr_status status)
{
    return status == LMNGR_OK ? Py_NewRef(Py_None) : raise_last_error(status);
}

int convert_size(PyObject *object, void *size)
{
    Py_ssize_t value = PyNumber_AsSsize_t(object, PyExc_OverflowError);
    if (value >= 0)
        *(size_t *)size = (size_t)value;
    else if (!PyErr_Occurred())
        raise_error(LMNGR_ERR_ARG, "a size or count is %zd; give one that is not negative", value);
    return value >= 0;
}

int convert_timeout(PyObject *object, void *ms)
{
    static const double forever_seconds = 1e9;
    double seconds = object == Py_None ? forever_seconds : PyFloat_AsDouble(object);
    if (seconds >= 0)
        *(uint64_t *)ms = seconds >= forever_seconds ? LMNGR_WAIT_FOREVER : (uint64_t)ceil(seconds * 1e3);
    else if (!PyErr_Occurred())
        raise_error(LMNGR_ERR_ARG, "the timeout is %R; give seconds from 0 up, or None", object);
    return seconds >= 0;
}

bool find_named(const struct named *table, size_t count, const char *what, const char *name, int *value)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(table[i].name, name) == 0) {
            *value = table[i].value;
            return true;
        }
    }
    char names[512];
    size_t used = 0;
    for (size_t i = 0; i < count && used < sizeof names; i++)
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", table[i].name);
    raise_error(LMNGR_ERR_ARG, "%s is \"%s\"; choose from %s", what, name, count ? names : "");
    return false;
}

static uint64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

int wait_interruptibly(bool (*attempt)(void *arg, size_t ms), void *arg, uint64_t timeout_ms)
{
    uint64_t start_ms = now_ms(), left_ms = timeout_ms;
    while (!attempt(arg, Py_MIN(left_ms, SIGNAL_CHECK_MS))) {
        if (PyErr_CheckSignals() < 0)
            return -1;
        uint64_t waited_ms = now_ms() - start_ms;
        if (waited_ms >= timeout_ms)
            return 0;
        left_ms = timeout_ms - waited_ms;
    }
    return 1;
}

static void count_fork(void)
{
    forks++;
}

unsigned fork_generation(void)
{
    return forks;
}

PyObject *return_self(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self);
}

static bool fill_module(PyObject *module)
{
    static PyStructSequence_Field fields[] = {{"peer", "The sender."}, {"payload", NULL}, {0}};
    static PyStructSequence_Desc notification = {"lmngr.Notification", "What a peer sent after its blocks.", fields, 2};
    PyObject *errors = PyImport_ImportModule("lmngr.errors");
    make_error = errors ? PyObject_GetAttrString(errors, "for_status") : NULL;
    Py_XDECREF(errors);
    if (!make_error || PyType_Ready(&lease_type) < 0 ||
        PyStructSequence_InitType2(&notification_type, &notification) < 0)
        return false;
    PyTypeObject *types[] = {&context_type, &pool_type,     &block_type,       &cache_type,  &registration_type,
                             &team_type,    &request_type,  &agent_type,       &region_type, &peer_type,
                             &remote_type,  &transfer_type, &notification_type};
    for (PyTypeObject **type = types; type < (&types)[1]; type++)
        if (PyModule_AddType(module, *type) < 0)
            return false;
    return PyModule_AddStringConstant(module, "__version__", lmngr_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "lmngr._native", .m_size = -1};
    pthread_atfork(NULL, NULL, count_fork);
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill_module(module))
        Py_CLEAR(module);
    return module;
}
