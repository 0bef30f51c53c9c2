#include "hosts/python/native/agent.h"

enum { MOST_NOTIFICATIONS_AT_ONCE = 1 << 16 };

PyTypeObject notification_type;

lmngr_agent *agent_use(struct agent *agent)
{
    if (agent->handle)
        agent->users++;
    else
        raise_error(LMNGR_ERR_STATE, "the agent is closed; make another");
    return agent->handle;
}

static PyObject *agent_create(struct agent *agent, PyObject *timeout)
{
    lmngr_agent_params params = {.struct_size = sizeof params};
    if (agent->handle)
        return raise_error(LMNGR_ERR_STATE, "the agent has been made already; make another");
    if (timeout != Py_None && !convert_timeout(timeout, &params.timeout_ms))
        return NULL;
    if (timeout != Py_None && params.timeout_ms == 0)
        return raise_error(LMNGR_ERR_ARG, "an agent's timeout is 0; give more, or None for the default");
    lmngr_agent *handle = NULL;
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_agent_create(&params, &handle));
    STAILQ_INIT(&agent->dropped);
    agent->generation = fork_generation();
    agent->handle = handle;
    return none_or_raise(status);
}

/* A wait for notifications or completions looks at the handle again within SIGNAL_CHECK_MS. */
static lmngr_status close_agent(struct agent *agent)
{
    lmngr_agent *handle = agent->handle;
    lmngr_status status = LMNGR_OK;
    agent->handle = NULL;
    if (!handle || agent->generation != fork_generation())
        return status;
    while (agent->users > 0)
        WITHOUT_GIL(usleep(1000));
    WITHOUT_GIL(status = lmngr_agent_close(handle));
    return status;
}

static PyObject *agent_close(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    lmngr_status status = close_agent(agent);
    char reason[512];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    transfer_collect_dropped(agent, SIZE_MAX);
    return status == LMNGR_OK ? Py_NewRef(Py_None) : raise_error(status, "%s", reason);
}

static void agent_dealloc(struct agent *agent)
{
    close_agent(agent);
    transfer_collect_dropped(agent, SIZE_MAX);
    Py_TYPE(agent)->tp_free(agent);
}

static PyObject *agent_address(struct agent *agent, void *Py_UNUSED(unused))
{
    size_t len;
    if (!agent_use(agent))
        return NULL;
    agent->users--;
    const char *address = lmngr_agent_address(agent->handle, &len);
    return PyBytes_FromStringAndSize(address, (Py_ssize_t)len);
}

static PyObject *agent_connect(struct agent *agent, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"address", "timeout", NULL};
    uint64_t timeout_ms = LMNGR_WAIT_FOREVER;
    struct buffer address = {0};
    PyObject *object, *peer = NULL;
    lmngr_agent *handle;
    if (PyArg_ParseTupleAndKeywords(args, keywords, "O|O&:connect", names, &object, convert_timeout, &timeout_ms) &&
        buffer_acquire(&address, object, 0) && (handle = agent_use(agent))) {
        lmngr_peer *connected = NULL;
        lmngr_status status;
        WITHOUT_GIL(status = lmngr_agent_connect(handle, address.addr, address.len, timeout_ms, &connected));
        agent->users--;
        peer = status == LMNGR_OK ? peer_wrap(agent, connected) : raise_last_error(status);
    }
    buffer_release(&address);
    return peer;
}

struct inbox {
    struct agent *agent;
    lmngr_notification notification;
    lmngr_status status;
};

/* True unless the time passed. If the agent is closed, an exception is set. */
static bool take_notification(void *arg, size_t ms)
{
    struct inbox *inbox = arg;
    lmngr_agent *handle = agent_use(inbox->agent);
    inbox->status = LMNGR_ERR_STATE;
    if (handle) {
        WITHOUT_GIL(inbox->status = lmngr_agent_notification(handle, ms, &inbox->notification));
        inbox->agent->users--;
    }
    return inbox->status != LMNGR_PENDING;
}

static bool append_notification(PyObject *list, struct agent *agent, const lmngr_notification *taken)
{
    PyObject *peer = peer_wrap(agent, taken->peer);
    PyObject *payload = peer ? PyBytes_FromStringAndSize(taken->payload, (Py_ssize_t)taken->len) : NULL;
    PyObject *notification = payload ? PyStructSequence_New(&notification_type) : NULL;
    free(taken->payload);
    if (!notification) {
        Py_XDECREF(peer);
        Py_XDECREF(payload);
        return false;
    }
    PyStructSequence_SetItem(notification, 0, peer);
    PyStructSequence_SetItem(notification, 1, payload);
    bool is_appended = PyList_Append(list, notification) == 0;
    Py_DECREF(notification);
    return is_appended;
}

static PyObject *agent_notifications(struct agent *agent, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", NULL};
    uint64_t timeout_ms = 0;
    struct inbox inbox = {.agent = agent, .notification.struct_size = sizeof inbox.notification};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&:notifications", names, convert_timeout, &timeout_ms))
        return NULL;
    PyObject *list = PyList_New(0);
    bool is_well = list && wait_interruptibly(take_notification, &inbox, timeout_ms) >= 0;
    if (is_well && inbox.status < 0)
        is_well = PyErr_Occurred() ? false : raise_last_error(inbox.status);
    while (is_well && inbox.status == LMNGR_OK && (is_well = append_notification(list, agent, &inbox.notification)) &&
           agent->handle && PyList_GET_SIZE(list) < MOST_NOTIFICATIONS_AT_ONCE)
        take_notification(&inbox, 0);
    if (!is_well)
        Py_CLEAR(list);
    return list;
}

static PyObject *agent_fileno(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    if (!agent_use(agent))
        return NULL;
    agent->users--;
    return PyLong_FromLong(lmngr_agent_notification_fd(agent->handle));
}

static PyObject *agent_completion(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    lmngr_agent *handle = agent_use(agent);
    if (!handle)
        return NULL;
    void *tag = NULL;
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_agent_completion(handle, SIGNAL_CHECK_MS, &tag));
    agent->users--;
    return status < 0 ? raise_last_error(status) : PyLong_FromVoidPtr(tag);
}

PyTypeObject agent_type = {
    TYPE_HEAD,
    .tp_name = "lmngr._native.Agent",
    .tp_basicsize = sizeof(struct agent),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)agent_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"_create", METHOD(agent_create), METH_O, NULL},
            {"_completion", METHOD(agent_completion), METH_NOARGS, NULL},
            {"alloc", METHOD(region_alloc), METH_VARARGS | METH_KEYWORDS,
             "alloc($self, size, writable=False)\n--\n\nA region of new, zeroed shared memory. Peers may write to it "
             "only if it is writable."},
            {"register", METHOD(region_register), METH_VARARGS | METH_KEYWORDS,
             "register($self, memory, writable=False, *, fd=-1, offset=0)\n--\n\nA region of a buffer or of a whole "
             "Pool. With the descriptor of the file that the buffer maps, peers on this host map it too."},
            {"connect", METHOD(agent_connect), METH_VARARGS | METH_KEYWORDS,
             "connect($self, address, timeout=None)\n--\n\nThe peer that has the address. With no timeout, the agent's "
             "holds."},
            {"notifications", METHOD(agent_notifications), METH_VARARGS | METH_KEYWORDS,
             "notifications($self, timeout=0)\n--\n\nThose that have arrived, after waiting so many seconds for the "
             "first; None is for ever."},
            {"fileno", METHOD(agent_fileno), METH_NOARGS,
             "A descriptor that is readable while there are notifications."},
            {"close", METHOD(agent_close), METH_NOARGS, "Cancels its transfers, revokes its regions and disconnects."},
            {"__enter__", return_self, METH_NOARGS, NULL},
            {"__exit__", METHOD(agent_close), METH_VARARGS, NULL},
            {0}},
    .tp_getset =
        (PyGetSetDef[]){
            {.name = "address", .get = (getter)agent_address, .doc = "Secret bytes with which a peer connects."}, {0}},
};
