/* lmngr.Region. Closing it revokes it at once, and lets go of its memory with the last view. */
#include "hosts/python/native/agent.h"

static void free_if_unused(struct region *region)
{
    lmngr_local *handle = region->handle;
    if (!region->is_closed || region->users > 0 || region->lender.views > 0)
        return;
    region->handle = NULL;
    if (handle)
        WITHOUT_GIL(lmngr_local_close(handle));
    buffer_release(&region->buffer);
    struct pool *pool = region->pool;
    region->pool = NULL;
    if (pool) {
        pool_end_use(pool);
        Py_DECREF(pool);
    }
}

static void last_view_gone(struct lender *lender)
{
    free_if_unused((struct region *)lender);
}

bool region_use(struct region *region)
{
    if (region->is_closed)
        return raise_error(LMNGR_ERR_STATE, "the region is closed; make another");
    region->users++;
    return true;
}

void region_end_use(struct region *region)
{
    region->users--;
    free_if_unused(region);
}

static lmngr_status close_region(struct region *region)
{
    lmngr_status status = LMNGR_OK;
    if (region->is_closed)
        return status;
    region->users++;
    WITHOUT_GIL(status = lmngr_local_revoke(region->handle));
    region->is_closed |= status == LMNGR_OK;
    region_end_use(region);
    return status;
}

static PyObject *region_close(struct region *region, PyObject *Py_UNUSED(unused))
{
    return none_or_raise(close_region(region));
}

/* A region that a frozen peer may still write to keeps its memory for good. */
static void region_finalize(struct region *region)
{
    if (close_region(region) != LMNGR_OK)
        Py_INCREF(region);
}

static int region_traverse(struct region *region, visitproc visit, void *arg)
{
    Py_VISIT(region->agent);
    Py_VISIT(region->pool);
    return buffer_traverse(&region->buffer, visit, arg);
}

static void region_dealloc(struct region *region)
{
    if (PyObject_CallFinalizerFromDealloc((PyObject *)region) < 0)
        return;
    PyObject_GC_UnTrack(region);
    Py_DECREF(region->agent);
    PyObject_GC_Del(region);
}

static struct region *region_new(struct agent *agent, bool is_writable)
{
    struct region *region = (struct region *)region_type.tp_alloc(&region_type, 0);
    if (region) {
        region->agent = (struct agent *)Py_NewRef(agent);
        region->is_writable = is_writable;
        region->lender.last_view_gone = last_view_gone;
    }
    return region;
}

/* With no address and no pool, it allocates. */
static PyObject *open_region(struct region *region, const lmngr_region *memory)
{
    unsigned flags = region->is_writable ? LMNGR_WRITABLE : region->buffer.read_only ? LMNGR_CONSTANT : 0;
    lmngr_agent *agent = agent_use(region->agent);
    lmngr_status status = LMNGR_ERR_STATE;
    if (agent) {
        if (region->pool)
            WITHOUT_GIL(status = lmngr_agent_register_pool(agent, region->pool->handle, flags, &region->handle));
        else if (memory->addr)
            WITHOUT_GIL(status = lmngr_agent_register_region(agent, memory, flags, &region->handle));
        else
            WITHOUT_GIL(status = lmngr_agent_alloc(agent, memory->len, flags, &region->handle));
        region->agent->users--;
        if (status == LMNGR_OK)
            return (PyObject *)region;
        raise_last_error(status);
    }
    Py_DECREF(region);
    return NULL;
}

PyObject *region_alloc(struct agent *agent, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"size", "writable", NULL};
    lmngr_region memory = {0};
    int writable = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&|p:alloc", names, convert_size, &memory.len, &writable))
        return NULL;
    struct region *region = region_new(agent, writable);
    return region ? open_region(region, &memory) : NULL;
}

static bool take_memory(struct region *region, PyObject *object)
{
    if (!Py_IS_TYPE(object, &pool_type))
        return buffer_acquire(&region->buffer, object, BUFFER_ANY_ORDER | (region->is_writable ? BUFFER_WRITABLE : 0));
    if (!pool_use((struct pool *)object))
        return false;
    region->pool = (struct pool *)Py_NewRef(object);
    return true;
}

PyObject *region_register(struct agent *agent, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"memory", "writable", "fd", "offset", NULL};
    lmngr_region memory = {.struct_size = sizeof memory, .fd = -1};
    PyObject *object;
    int writable = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|p$iO&:register", names, &object, &writable, &memory.fd,
                                     convert_size, &memory.offset))
        return NULL;
    struct region *region = region_new(agent, writable);
    if (!region || !take_memory(region, object)) {
        Py_XDECREF(region);
        return NULL;
    }
    memory.addr = region->buffer.addr;
    memory.len = region->buffer.len;
    return open_region(region, &memory);
}

static Py_ssize_t region_length(struct region *region)
{
    size_t len;
    if (!region_use(region))
        return -1;
    WITHOUT_GIL(len = lmngr_local_len(region->handle));
    region_end_use(region);
    return (Py_ssize_t)len;
}

static int region_get_buffer(struct region *region, Py_buffer *view, int flags)
{
    view->obj = NULL;
    if (region->agent->generation != fork_generation()) {
        raise_error(LMNGR_ERR_STATE, "a forked child cannot use its parent's region; make an agent after the fork");
        return -1;
    }
    Py_ssize_t len = region_length(region);
    if (len < 0 || !region_use(region))
        return -1;
    int result = lender_export(&region->lender, lmngr_local_addr(region->handle), (size_t)len, region->buffer.read_only,
                               view, flags);
    region_end_use(region);
    return result;
}

static PyObject *region_descriptor(struct region *region, void *Py_UNUSED(unused))
{
    size_t len;
    if (!region_use(region))
        return NULL;
    const char *bytes = lmngr_local_descriptor(region->handle, &len);
    PyObject *descriptor = PyBytes_FromStringAndSize(bytes, (Py_ssize_t)len);
    region_end_use(region);
    return descriptor;
}

static PyObject *region_address(struct region *region, void *Py_UNUSED(unused))
{
    if (!region_use(region))
        return NULL;
    void *addr = lmngr_local_addr(region->handle);
    region_end_use(region);
    return PyLong_FromVoidPtr(addr);
}

static PyObject *region_writable(struct region *region, void *Py_UNUSED(unused))
{
    return PyBool_FromLong(region->is_writable);
}

PyTypeObject region_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Region",
    .tp_doc = "Memory that peers can reach, with the buffer protocol. It is open until close() or its last reference.",
    .tp_basicsize = sizeof(struct region),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)region_traverse,
    .tp_finalize = (destructor)region_finalize,
    .tp_dealloc = (destructor)region_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)region_get_buffer, lender_release},
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)region_length},
    .tp_methods = (PyMethodDef[]){TENSOR_METHOD,
                                  {"close", METHOD(region_close), METH_NOARGS,
                                   "Once it returns, no peer reads or writes the memory. Views of it stay valid."},
                                  {"__enter__", return_self, METH_NOARGS, NULL},
                                  {"__exit__", METHOD(region_close), METH_VARARGS, NULL},
                                  {0}},
    .tp_getset =
        (PyGetSetDef[]){
            {.name = "descriptor", .get = (getter)region_descriptor, .doc = "Bytes with which a peer opens it."},
            {.name = "address", .get = (getter)region_address},
            {.name = "writable", .get = (getter)region_writable},
            {0}},
};
