#include "hosts/python/native/bootstrap.h"

static bool copy_records(const struct bootstrap *bootstrap, PyObject *records)
{
    if (PySequence_Fast_GET_SIZE(records) != bootstrap->ranks)
        return raise_error(LMNGR_ERR_ARG, "allgather returned %zd items; return one for each of the %zd ranks",
                           PySequence_Fast_GET_SIZE(records), bootstrap->ranks);
    for (Py_ssize_t rank = 0; rank < bootstrap->ranks; rank++) {
        char *bytes;
        Py_ssize_t len;
        if (PyBytes_AsStringAndSize(PySequence_Fast_GET_ITEM(records, rank), &bytes, &len) < 0)
            return false;
        if (len != bootstrap->len)
            return raise_error(LMNGR_ERR_MISMATCH,
                               "allgather returned %zd bytes for rank %zd instead of %zd; all ranks must make the same "
                               "team, with one release of lmngr",
                               len, rank, bootstrap->len);
        memcpy(bootstrap->recv + rank * len, bytes, (size_t)len);
    }
    return true;
}

static bool gather(const struct bootstrap *bootstrap)
{
    PyObject *result = PyObject_CallFunction(bootstrap->allgather, "y#", bootstrap->send, bootstrap->len);
    PyObject *records = result ? PySequence_Fast(result, "allgather must return a sequence of bytes") : NULL;
    bool gathered = records && copy_records(bootstrap, records);
    Py_XDECREF(result);
    Py_XDECREF(records);
    return gathered;
}

static lmngr_status allgather_test(void *arg, void *Py_UNUSED(request))
{
    struct bootstrap *bootstrap = arg;
    if (!pthread_equal(pthread_self(), bootstrap->caller))
        return LMNGR_PENDING;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool gathered = !PyErr_Occurred() && gather(bootstrap);
    PyGILState_Release(gil);
    return gathered ? LMNGR_OK : LMNGR_ERR_SYSTEM;
}

static lmngr_status allgather_start(void *arg, const void *send, void *recv, size_t len, void **request)
{
    struct bootstrap *bootstrap = *request = arg;
    bootstrap->send = send;
    bootstrap->recv = recv;
    bootstrap->len = (Py_ssize_t)len;
    return allgather_test(bootstrap, *request);
}

void bootstrap_init(struct bootstrap *bootstrap, PyObject *allgather, int ranks)
{
    *bootstrap = (struct bootstrap){.allgather = allgather, .ranks = ranks, .caller = pthread_self()};
    bootstrap->ops = (lmcoll_bootstrap){.struct_size = sizeof bootstrap->ops,
                                        .arg = bootstrap,
                                        .allgather_start = allgather == Py_None ? NULL : allgather_start,
                                        .allgather_test = allgather_test};
}
