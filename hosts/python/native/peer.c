/* lmngr.Peer and lmngr.RemoteRegion. */
#include "hosts/python/native/agent.h"

static void free_if_unused(struct remote *remote)
{
    lmngr_remote *handle = remote->handle;
    if (handle && remote->is_closed && remote->users == 0) {
        remote->handle = NULL;
        WITHOUT_GIL(lmngr_remote_close(handle));
    }
}

bool remote_use(struct remote *remote)
{
    if (remote->is_closed)
        return raise_error(LMNGR_ERR_STATE, "the remote region is closed here; open it again");
    remote->users++;
    return true;
}

void remote_end_use(struct remote *remote)
{
    remote->users--;
    free_if_unused(remote);
}

static PyObject *remote_close(struct remote *remote, PyObject *Py_UNUSED(unused))
{
    remote->is_closed = true;
    free_if_unused(remote);
    Py_RETURN_NONE;
}

static int remote_traverse(struct remote *remote, visitproc visit, void *arg)
{
    Py_VISIT(remote->peer);
    return 0;
}

static void remote_dealloc(struct remote *remote)
{
    PyObject_GC_UnTrack(remote);
    remote->is_closed = true;
    free_if_unused(remote);
    Py_DECREF(remote->peer);
    PyObject_GC_Del(remote);
}

static bool query(struct remote *remote, lmngr_remote_info *info)
{
    lmngr_status status;
    *info = (lmngr_remote_info){.struct_size = sizeof *info};
    if (!remote_use(remote))
        return false;
    WITHOUT_GIL(status = lmngr_remote_query(remote->handle, info));
    if (status != LMNGR_OK)
        raise_last_error(status);
    remote_end_use(remote);
    return status == LMNGR_OK;
}

static Py_ssize_t remote_length(struct remote *remote)
{
    lmngr_remote_info info;
    return query(remote, &info) ? (Py_ssize_t)info.len : -1;
}

static PyObject *remote_way(struct remote *remote, void *Py_UNUSED(unused))
{
    lmngr_remote_info info;
    return query(remote, &info) ? PyUnicode_FromString(info.way_name) : NULL;
}

static PyObject *remote_writable(struct remote *remote, void *Py_UNUSED(unused))
{
    lmngr_remote_info info;
    return query(remote, &info) ? PyBool_FromLong(info.flags & LMNGR_WRITABLE) : NULL;
}

PyTypeObject remote_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.RemoteRegion",
    .tp_doc = "A peer's region, as Peer.open() gives it.",
    .tp_basicsize = sizeof(struct remote),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)remote_traverse,
    .tp_dealloc = (destructor)remote_dealloc,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)remote_length},
    .tp_methods = (PyMethodDef[]){{"close", METHOD(remote_close), METH_NOARGS, "Lets go of it. Its transfers go on."},
                                  {"__enter__", return_self, METH_NOARGS, NULL},
                                  {"__exit__", METHOD(remote_close), METH_VARARGS, NULL},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "way",
                                  .get = (getter)remote_way,
                                  .doc = "How blocks move: mapping, single-copy, rdma, verbs, ofi or tcp."},
                                 {.name = "writable", .get = (getter)remote_writable},
                                 {0}},
};

PyObject *peer_wrap(struct agent *agent, lmngr_peer *handle)
{
    struct peer *peer = (struct peer *)peer_type.tp_alloc(&peer_type, 0);
    if (!peer) {
        WITHOUT_GIL(lmngr_peer_release(handle));
        return NULL;
    }
    peer->agent = (struct agent *)Py_NewRef(agent);
    peer->handle = handle;
    return (PyObject *)peer;
}

static int peer_traverse(struct peer *peer, visitproc visit, void *arg)
{
    Py_VISIT(peer->agent);
    return 0;
}

static void peer_dealloc(struct peer *peer)
{
    PyObject_GC_UnTrack(peer);
    WITHOUT_GIL(lmngr_peer_release(peer->handle));
    Py_DECREF(peer->agent);
    PyObject_GC_Del(peer);
}

static PyObject *open_remote(struct peer *peer, const struct buffer *descriptor, int way, uint64_t timeout_ms)
{
    struct remote *remote = (struct remote *)remote_type.tp_alloc(&remote_type, 0);
    if (!remote)
        return NULL;
    remote->peer = (struct peer *)Py_NewRef(peer);
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_peer_open(peer->handle, descriptor->addr, descriptor->len, (lmngr_way)way, timeout_ms,
                                         &remote->handle));
    if (status != LMNGR_OK) {
        raise_last_error(status);
        Py_CLEAR(remote);
    }
    return (PyObject *)remote;
}

static PyObject *peer_open(struct peer *peer, PyObject *args, PyObject *keywords)
{
    static const struct named ways[] = {{"auto", LMNGR_WAY_AUTO},
                                        {"mapping", LMNGR_WAY_MAPPING},
                                        {"single-copy", LMNGR_WAY_SINGLE_COPY},
                                        {"rdma", LMNGR_WAY_RDMA},
                                        {"messages", LMNGR_WAY_MESSAGES}};
    static char *names[] = {"descriptor", "timeout", "way", NULL};
    uint64_t timeout_ms = LMNGR_WAIT_FOREVER;
    const char *way_name = "auto";
    struct buffer descriptor = {0};
    PyObject *object, *remote = NULL;
    int way;
    if (PyArg_ParseTupleAndKeywords(args, keywords, "O|O&$s:open", names, &object, convert_timeout, &timeout_ms,
                                    &way_name) &&
        find_named(ways, COUNT_OF(ways), "way", way_name, &way) && buffer_acquire(&descriptor, object, 0))
        remote = open_remote(peer, &descriptor, way, timeout_ms);
    buffer_release(&descriptor);
    return remote;
}

static PyObject *peer_name(struct peer *peer, void *Py_UNUSED(unused))
{
    return PyUnicode_DecodeFSDefault(lmngr_peer_name(peer->handle));
}

static PyObject *peer_address(struct peer *peer, void *Py_UNUSED(unused))
{
    size_t len;
    const char *address = lmngr_peer_address(peer->handle, &len);
    return PyBytes_FromStringAndSize(address, (Py_ssize_t)len);
}

static PyObject *peer_repr(struct peer *peer)
{
    return PyUnicode_FromFormat("<lmngr.Peer %s>", lmngr_peer_name(peer->handle));
}

static Py_hash_t peer_hash(struct peer *peer)
{
    return (Py_hash_t)((uintptr_t)peer->handle >> 4);
}

static PyObject *peer_compare(struct peer *peer, PyObject *other, int operation)
{
    if (!Py_IS_TYPE(other, &peer_type) || (operation != Py_EQ && operation != Py_NE))
        Py_RETURN_NOTIMPLEMENTED;
    return PyBool_FromLong((peer->handle == ((struct peer *)other)->handle) == (operation == Py_EQ));
}

#define BATCH_ARGUMENTS "($self, region, offsets, remote, remote_offsets, length, notify=None)\n--\n\n"

PyTypeObject peer_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Peer",
    .tp_doc = "Another agent. Two objects for one connection are equal.",
    .tp_basicsize = sizeof(struct peer),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)peer_traverse,
    .tp_dealloc = (destructor)peer_dealloc,
    .tp_repr = (reprfunc)peer_repr,
    .tp_hash = (hashfunc)peer_hash,
    .tp_richcompare = (richcmpfunc)peer_compare,
    .tp_methods =
        (PyMethodDef[]){
            {"open", METHOD(peer_open), METH_VARARGS | METH_KEYWORDS,
             "open($self, descriptor, timeout=None, *, way='auto')\n--\n\nThe peer's region that has the descriptor."},
            {"put", METHOD(transfer_put), METH_VARARGS | METH_KEYWORDS,
             "put" BATCH_ARGUMENTS
             "Starts to copy blocks to the remote region. `length` is one for all, or one for each."},
            {"get", METHOD(transfer_get), METH_VARARGS | METH_KEYWORDS,
             "get" BATCH_ARGUMENTS "Starts to copy blocks from the remote region."},
            {"notify", METHOD(transfer_notify), METH_O, "Starts to send a notification with no blocks."},
            {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "name", .get = (getter)peer_name},
                                 {.name = "address", .get = (getter)peer_address},
                                 {0}},
};
