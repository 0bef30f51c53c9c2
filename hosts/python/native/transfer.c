/* lmngr.Transfer, and the reading of a batch. */
#include "hosts/python/native/agent.h"

struct transfer {
    PyObject ob_base;
    struct agent *agent;
    struct region *region; /* NULL once it is known to have finished */
    lmngr_transfer *handle;
};

struct dropped {
    lmngr_transfer *handle;
    struct region *region;
    STAILQ_ENTRY(dropped) link;
};

/* ---- Batches ---- */

/* All zero is empty. It may point into itself, so it cannot be moved. */
struct integers {
    const uint64_t *values;
    size_t count;
    bool is_scalar;
    struct buffer buffer;
    uint64_t few[8], *many;
};

static bool read_integer(PyObject *object, uint64_t *value)
{
    Py_ssize_t number = PyNumber_AsSsize_t(object, NULL); /* lmngr refuses one that is negative or too large */
    *value = (uint64_t)number;
    return number != -1 || !PyErr_Occurred();
}

static bool has_64_bit_integers(const struct buffer *buffer)
{
    const char *format =
        buffer->view.format ? buffer->view.format + strspn(buffer->view.format, PY_LITTLE_ENDIAN ? "@=<" : "@=>") : "";
    if ((uintptr_t)buffer->addr % sizeof(uint64_t) != 0)
        return false;
    if (buffer->dtype)
        return strcmp(buffer->dtype, "int64") == 0 || strcmp(buffer->dtype, "uint64") == 0;
    return buffer->view.itemsize == sizeof(uint64_t) && strlen(format) == 1 && strchr("lLqQnN", *format);
}

static bool read_sequence(struct integers *integers, PyObject *object)
{
    PyObject *items = PySequence_Tuple(object);
    if (!items)
        return false;
    integers->count = (size_t)PyTuple_GET_SIZE(items);
    uint64_t *values = integers->few;
    if (integers->count > COUNT_OF(integers->few))
        values = integers->many = PyMem_New(uint64_t, integers->count);
    bool is_read = values || PyErr_NoMemory();
    for (size_t i = 0; values && is_read && i < integers->count; i++)
        is_read = read_integer(PyTuple_GET_ITEM(items, i), &values[i]);
    integers->values = values;
    Py_DECREF(items);
    return is_read;
}

/* An array of 64-bit integers is read where it lies. Any other sequence of integers is converted. */
static bool integers_acquire(struct integers *integers, PyObject *object)
{
    if (PyList_Check(object) || PyTuple_Check(object) || PyRange_Check(object))
        return read_sequence(integers, object);
    if (PyLong_Check(object) || PyObject_Size(object) < 0) {
        PyErr_Clear();
        integers->is_scalar = true;
        integers->count = 1;
        integers->values = integers->few;
        return read_integer(object, integers->few);
    }
    if (buffer_acquire(&integers->buffer, object, 0) && has_64_bit_integers(&integers->buffer)) {
        integers->values = (const void *)integers->buffer.addr;
        integers->count = integers->buffer.len / sizeof(uint64_t);
        return true;
    }
    PyErr_Clear();
    if (integers->buffer.view.obj && integers->buffer.view.itemsize == 1) {
        PyErr_SetString(PyExc_TypeError, "offsets and lengths are 64-bit integers, not bytes; cast them");
        return false;
    }
    return read_sequence(integers, object);
}

static void integers_release(struct integers *integers)
{
    buffer_release(&integers->buffer);
    PyMem_Free(integers->many);
}

struct arguments {
    struct region *region;
    struct remote *remote;
    struct integers offsets, remote_offsets, lengths;
    struct buffer notify;
};

static bool fill_batch(const struct peer *peer, const struct arguments *given, bool notifies, lmngr_batch *batch)
{
    size_t count = given->offsets.count;
    if (given->remote->peer->handle != peer->handle)
        return raise_error(LMNGR_ERR_ARG, "the remote region is of another peer; use the peer that opened it");
    if (given->remote_offsets.count != count || (!given->lengths.is_scalar && given->lengths.count != count))
        return raise_error(
            LMNGR_ERR_ARG,
            "a batch has %zu offsets, %zu remote offsets and %zu lengths; give as many of each, or one length", count,
            given->remote_offsets.count, given->lengths.count);
    *batch = (lmngr_batch){.struct_size = sizeof *batch,
                           .local_offsets = given->offsets.values,
                           .remote_offsets = given->remote_offsets.values,
                           .count = count,
                           .length = given->lengths.few[0],
                           .lengths = given->lengths.is_scalar ? NULL : given->lengths.values,
                           .notify = !notifies            ? NULL
                                     : given->notify.addr ? given->notify.addr
                                                          : "",
                           .notify_len = given->notify.len};
    return true;
}

static struct transfer *transfer_new(struct agent *agent)
{
    transfer_collect_dropped(agent, 2);
    struct transfer *transfer = (struct transfer *)transfer_type.tp_alloc(&transfer_type, 0);
    if (transfer)
        transfer->agent = (struct agent *)Py_NewRef(agent);
    return transfer;
}

static PyObject *post(struct peer *peer, const struct arguments *given, lmngr_batch *batch, bool writes)
{
    struct transfer *transfer = transfer_new(peer->agent);
    if (transfer && region_use(given->region)) {
        if (remote_use(given->remote)) {
            lmngr_status status;
            batch->local = given->region->handle;
            batch->remote = given->remote->handle;
            transfer->region = (struct region *)Py_NewRef(given->region);
            WITHOUT_GIL(status = (writes ? lmngr_put : lmngr_get)(batch, &transfer->handle));
            if (status != LMNGR_OK)
                raise_last_error(status);
            remote_end_use(given->remote);
        }
        region_end_use(given->region);
    }
    if (transfer && !transfer->handle)
        Py_CLEAR(transfer);
    return (PyObject *)transfer;
}

static PyObject *start_batch(struct peer *peer, PyObject *args, PyObject *keywords, bool writes)
{
    static char *names[] = {"region", "offsets", "remote", "remote_offsets", "length", "notify", NULL};
    struct arguments given = {0};
    PyObject *offsets, *remote_offsets, *lengths, *notify = Py_None, *transfer = NULL;
    lmngr_batch batch;
    if (PyArg_ParseTupleAndKeywords(args, keywords, writes ? "O!OO!OO|O:put" : "O!OO!OO|O:get", names, &region_type,
                                    &given.region, &offsets, &remote_type, &given.remote, &remote_offsets, &lengths,
                                    &notify) &&
        integers_acquire(&given.offsets, offsets) && integers_acquire(&given.remote_offsets, remote_offsets) &&
        integers_acquire(&given.lengths, lengths) && (notify == Py_None || buffer_acquire(&given.notify, notify, 0)) &&
        fill_batch(peer, &given, notify != Py_None, &batch))
        transfer = post(peer, &given, &batch, writes);
    integers_release(&given.offsets);
    integers_release(&given.remote_offsets);
    integers_release(&given.lengths);
    buffer_release(&given.notify);
    return transfer;
}

PyObject *transfer_put(struct peer *peer, PyObject *args, PyObject *keywords)
{
    return start_batch(peer, args, keywords, true);
}

PyObject *transfer_get(struct peer *peer, PyObject *args, PyObject *keywords)
{
    return start_batch(peer, args, keywords, false);
}

PyObject *transfer_notify(struct peer *peer, PyObject *payload)
{
    struct buffer buffer = {0};
    struct transfer *transfer = buffer_acquire(&buffer, payload, 0) ? transfer_new(peer->agent) : NULL;
    lmngr_status status = LMNGR_OK;
    if (transfer)
        WITHOUT_GIL(status = lmngr_notify(peer->handle, buffer.addr, buffer.len, &transfer->handle));
    if (status != LMNGR_OK) {
        raise_last_error(status);
        Py_CLEAR(transfer);
    }
    buffer_release(&buffer);
    return (PyObject *)transfer;
}

/* ---- Transfers ---- */

/* It takes no lock, so it can keep the GIL. */
static bool is_pending(lmngr_transfer *handle)
{
    return lmngr_transfer_wait(handle, 0) == LMNGR_PENDING;
}

static bool wait_a_while(void *handle, size_t ms)
{
    if (ms > 0)
        WITHOUT_GIL(lmngr_transfer_wait(handle, ms));
    return !is_pending(handle);
}

static PyObject *transfer_wait(struct transfer *transfer, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", NULL};
    uint64_t timeout_ms = LMNGR_WAIT_FOREVER;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&:wait", names, convert_timeout, &timeout_ms))
        return NULL;
    int outcome = is_pending(transfer->handle) ? wait_interruptibly(wait_a_while, transfer->handle, timeout_ms) : 1;
    if (outcome <= 0)
        return outcome < 0 ? NULL : Py_NewRef(Py_False);
    Py_CLEAR(transfer->region);
    lmngr_status status = lmngr_transfer_wait(transfer->handle, 0);
    return status == LMNGR_OK ? Py_NewRef(Py_True) : raise_last_error(status);
}

static PyObject *transfer_done(struct transfer *transfer, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(!is_pending(transfer->handle));
}

static PyObject *transfer_cancel(struct transfer *transfer, PyObject *Py_UNUSED(unused))
{
    WITHOUT_GIL(lmngr_transfer_cancel(transfer->handle));
    return PyBool_FromLong(lmngr_transfer_wait(transfer->handle, 0) == LMNGR_ERR_ABORTED);
}

static PyObject *transfer_report(struct transfer *transfer, PyObject *Py_UNUSED(unused))
{
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_transfer_report(transfer->handle, transfer));
    return none_or_raise(status);
}

static PyObject *transfer_add_done_callback(struct transfer *transfer, PyObject *callback)
{
    return PyObject_CallMethod((PyObject *)transfer->agent, "_add_done_callback", "OO", transfer, callback);
}

static PyObject *transfer_await(struct transfer *transfer)
{
    return PyObject_CallMethod((PyObject *)transfer->agent, "_await", "O", transfer);
}

void transfer_collect_dropped(struct agent *agent, size_t most)
{
    for (struct dropped *first; most-- > 0 && (first = STAILQ_FIRST(&agent->dropped));) {
        STAILQ_REMOVE_HEAD(&agent->dropped, link);
        if (agent->handle && is_pending(first->handle)) {
            STAILQ_INSERT_TAIL(&agent->dropped, first, link);
            continue;
        }
        WITHOUT_GIL(lmngr_transfer_free(first->handle));
        Py_DECREF(first->region);
        PyMem_Free(first);
    }
}

static int transfer_traverse(struct transfer *transfer, visitproc visit, void *arg)
{
    Py_VISIT(transfer->agent);
    Py_VISIT(transfer->region);
    return 0;
}

static void transfer_dealloc(struct transfer *transfer)
{
    PyObject_GC_UnTrack(transfer);
    struct dropped *dropped =
        transfer->region && transfer->handle && is_pending(transfer->handle) ? PyMem_New(struct dropped, 1) : NULL;
    if (dropped) {
        *dropped = (struct dropped){.handle = transfer->handle, .region = transfer->region};
        STAILQ_INSERT_TAIL(&transfer->agent->dropped, dropped, link);
    } else {
        WITHOUT_GIL(lmngr_transfer_free(transfer->handle));
        Py_XDECREF(transfer->region);
    }
    Py_DECREF(transfer->agent);
    PyObject_GC_Del(transfer);
}

PyTypeObject transfer_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Transfer",
    .tp_doc = "The request for a put, a get or a notification. It can be awaited, and goes on even if it is dropped.",
    .tp_basicsize = sizeof(struct transfer),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)transfer_traverse,
    .tp_dealloc = (destructor)transfer_dealloc,
    .tp_as_async = &(PyAsyncMethods){.am_await = (unaryfunc)transfer_await},
    .tp_methods =
        (PyMethodDef[]){
            {"wait", METHOD(transfer_wait), METH_VARARGS | METH_KEYWORDS,
             "wait($self, timeout=None)\n--\n\nReturns whether the data landed within so many seconds, and raises if "
             "the transfer failed."},
            {"done", METHOD(transfer_done), METH_NOARGS, "Whether it has finished, even if it failed."},
            {"cancel", METHOD(transfer_cancel), METH_NOARGS, "Finishes it now. False if it had finished otherwise."},
            {"add_done_callback", METHOD(transfer_add_done_callback), METH_O,
             "Calls the function with the transfer once it has finished: now, or on a thread of the agent's."},
            {"_report", METHOD(transfer_report), METH_NOARGS, NULL},
            {0}},
};
