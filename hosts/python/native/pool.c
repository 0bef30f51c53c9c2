/* lmngr.Pool and lmngr.Block. A view holds its block, and a block its pool. */
#include "hosts/python/native/pool.h"

#include "hosts/python/native/context.h"

struct block {
    struct lender lender;
    struct pool *pool;
    lmngr_block *handle; /* NULL once freed */
};

static lmngr_status destroy_pool(struct pool *pool)
{
    lmngr_pool *handle = pool->handle;
    lmngr_status status = LMNGR_OK;
    pool->handle = NULL;
    if (handle)
        WITHOUT_GIL(status = lmngr_destroy(handle));
    return status;
}

bool pool_use(struct pool *pool)
{
    if (pool->handle)
        pool->users++;
    else
        raise_error(LMNGR_ERR_STATE, "the pool is closed; make another");
    return pool->handle;
}

void pool_end_use(struct pool *pool)
{
    if (--pool->users == 0 && pool->is_garbage)
        destroy_pool(pool);
}

static bool block_is_lent(const struct block *block)
{
    if (!block->handle)
        raise_error(LMNGR_ERR_STATE, "the block has been freed; take another from the pool");
    return block->handle;
}

static lmngr_status give_back(struct block *block)
{
    lmngr_block *handle = block->handle;
    lmngr_status status = LMNGR_OK;
    if (handle) {
        block->handle = NULL;
        WITHOUT_GIL(status = lmngr_free(handle));
        pool_end_use(block->pool);
    }
    return status;
}

static PyObject *block_free(struct block *block, PyObject *Py_UNUSED(unused))
{
    if (block->lender.views > 0)
        return PyErr_Format(PyExc_BufferError, "the block still has %zu views; delete or release them first",
                            block->lender.views);
    return none_or_raise(give_back(block));
}

static void give_back_lender(struct lender *lender)
{
    give_back((struct block *)lender);
}

static void block_finalize(struct block *block)
{
    block->lender.last_view_gone = give_back_lender;
    if (block->lender.views == 0)
        give_back(block);
}

static int block_traverse(struct block *block, visitproc visit, void *arg)
{
    Py_VISIT(block->pool);
    return 0;
}

static void block_dealloc(struct block *block)
{
    PyObject_GC_UnTrack(block);
    give_back(block);
    Py_DECREF(block->pool);
    PyObject_GC_Del(block);
}

static int block_get_buffer(struct block *block, Py_buffer *view, int flags)
{
    view->obj = NULL;
    if (!block_is_lent(block))
        return -1;
    return lender_export(&block->lender, lmngr_block_addr(block->handle), lmngr_block_size(block->handle), false, view,
                         flags);
}

static Py_ssize_t block_length(struct block *block)
{
    return block_is_lent(block) ? (Py_ssize_t)lmngr_block_size(block->handle) : -1;
}

static PyObject *block_address(struct block *block, void *Py_UNUSED(unused))
{
    return block_is_lent(block) ? PyLong_FromVoidPtr(lmngr_block_addr(block->handle)) : NULL;
}

static PyObject *block_handle(struct block *block, PyObject *object)
{
    struct context *context = as_context(object);
    if (!context || !block_is_lent(block))
        return NULL;
    return context_handle(context, lmngr_block_handle(block->handle, context->nc));
}

PyTypeObject block_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Block",
    .tp_doc = "A block of a pool, with the buffer protocol. It goes back at free(), or with its last reference.",
    .tp_basicsize = sizeof(struct block),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)block_traverse,
    .tp_finalize = (destructor)block_finalize,
    .tp_dealloc = (destructor)block_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)block_get_buffer, lender_release},
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)block_length},
    .tp_methods =
        (PyMethodDef[]){
            {"free", METHOD(block_free), METH_NOARGS, "Gives the block back. Raises BufferError while it has views."},
            TENSOR_METHOD,
            {"handle", METHOD(block_handle), METH_O, "The context's handle for the region that holds the block."},
            {"__enter__", return_self, METH_NOARGS, NULL},
            {"__exit__", METHOD(block_free), METH_VARARGS, NULL},
            {0}},
    .tp_getset = (PyGetSetDef[]){{.name = "address", .get = (getter)block_address}, {0}},
};

static lmngr_status open_pool(struct pool *pool, const lmngr_params *params)
{
    lmngr_status status = lmngr_create(params, &pool->handle);
    for (Py_ssize_t i = 0; status == LMNGR_OK && i < PyTuple_GET_SIZE(pool->contexts); i++)
        status = lmngr_append_nc(pool->handle, ((struct context *)PyTuple_GET_ITEM(pool->contexts, i))->nc);
    return status == LMNGR_OK ? lmngr_init(pool->handle) : status;
}

static bool read_placement(lmngr_params *params, const char *huge_pages, PyObject *numa_node)
{
    static const struct named choices[] = {
        {"off", LMNGR_HUGE_OFF}, {"prefer", LMNGR_HUGE_PREFER}, {"require", LMNGR_HUGE_REQUIRE}};
    int huge = LMNGR_HUGE_DEFAULT;
    if (huge_pages && !find_named(choices, COUNT_OF(choices), "huge_pages", huge_pages, &huge))
        return false;
    params->huge_pages = (lmngr_huge_pages)huge;
    if (numa_node == Py_None)
        return true;
    params->placement = LMNGR_PLACE_NODE;
    return PyArg_Parse(numa_node, "i", &params->numa_node);
}

static PyObject *pool_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"block_size", "list_size",  "alignment", "max_list_size",
                            "contexts",   "huge_pages", "numa_node", NULL};
    lmngr_params params = {.struct_size = sizeof params};
    PyObject *contexts = NULL, *numa_node = Py_None;
    const char *huge_pages = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&O&$O&O&OzO:Pool", names, convert_size, &params.block_size,
                                     convert_size, &params.list_size, convert_size, &params.alignment, convert_size,
                                     &params.max_list_size, &contexts, &huge_pages, &numa_node) ||
        !read_placement(&params, huge_pages, numa_node))
        return NULL;
    struct pool *pool = (struct pool *)type->tp_alloc(type, 0);
    if (pool && (pool->contexts = context_tuple(contexts))) {
        lmngr_status status;
        WITHOUT_GIL(status = open_pool(pool, &params));
        if (status == LMNGR_OK)
            return (PyObject *)pool;
        raise_registration_error(status);
    }
    Py_XDECREF(pool);
    return NULL;
}

static PyObject *pool_close(struct pool *pool, PyObject *Py_UNUSED(unused))
{
    if (pool->users > 0)
        return raise_error(LMNGR_ERR_STATE, "%zu blocks are lent or awaited; free them before closing the pool",
                           pool->users);
    lmngr_status status = destroy_pool(pool);
    return status == LMNGR_OK ? Py_NewRef(Py_None) : raise_registration_error(status);
}

static void pool_finalize(struct pool *pool)
{
    pool->is_garbage = true;
    if (pool->users == 0)
        destroy_pool(pool);
}

static int pool_traverse(struct pool *pool, visitproc visit, void *arg)
{
    Py_VISIT(pool->contexts);
    return 0;
}

static void pool_dealloc(struct pool *pool)
{
    PyObject_GC_UnTrack(pool);
    destroy_pool(pool);
    Py_XDECREF(pool->contexts);
    PyObject_GC_Del(pool);
}

struct allocation {
    lmngr_pool *pool;
    lmngr_block *block;
    lmngr_status status;
};

static bool try_alloc(void *arg, size_t ms)
{
    struct allocation *wanted = arg;
    WITHOUT_GIL(wanted->status = ms ? lmngr_alloc_wait(wanted->pool, ms, &wanted->block)
                                    : lmngr_alloc(wanted->pool, &wanted->block));
    return wanted->status != LMNGR_ERR_TIMEOUT;
}

static PyObject *pool_alloc(struct pool *pool, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", NULL};
    uint64_t timeout_ms = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&:alloc", names, convert_timeout, &timeout_ms))
        return NULL;
    struct block *block = (struct block *)block_type.tp_alloc(&block_type, 0);
    if (!block)
        return NULL;
    block->pool = (struct pool *)Py_NewRef(pool);
    if (pool_use(pool)) {
        struct allocation wanted = {.pool = pool->handle};
        int outcome = wait_interruptibly(try_alloc, &wanted, timeout_ms);
        block->handle = wanted.block;
        if (block->handle)
            return (PyObject *)block;
        pool_end_use(pool);
        if (outcome == 0)
            raise_error(LMNGR_ERR_TIMEOUT, "no block came back in %zu ms; free some, or make the pool larger",
                        (size_t)timeout_ms);
        else if (outcome > 0)
            raise_registration_error(wanted.status);
    }
    Py_DECREF(block);
    return NULL;
}

static PyObject *pool_trim(struct pool *pool, PyObject *Py_UNUSED(unused))
{
    if (!pool_use(pool))
        return NULL;
    size_t blocks = 0;
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_trim(pool->handle, &blocks));
    pool_end_use(pool);
    return status == LMNGR_OK ? PyLong_FromSize_t(blocks) : raise_registration_error(status);
}

static PyObject *pool_info(struct pool *pool, PyObject *Py_UNUSED(unused))
{
    if (!pool_use(pool))
        return NULL;
    lmngr_pool_info info = {.struct_size = sizeof info};
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_query(pool->handle, &info));
    pool_end_use(pool);
    if (status != LMNGR_OK)
        return raise_last_error(status);
    return Py_BuildValue("{sk sk sk sk sk sk sk sk sk si}", "block_size", info.block_size, "alignment", info.alignment,
                         "list_size", info.list_size, "max_list_size", info.max_list_size, "page_size", info.page_size,
                         "contexts", info.contexts, "lent", info.lent, "peak", info.peak, "pinned_bytes",
                         info.pinned_bytes, "numa_node", info.numa_node);
}

PyTypeObject pool_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Pool",
    .tp_doc = "Pool(block_size=0, list_size=0, *, alignment=0, max_list_size=0, contexts=(), huge_pages=None, "
              "numa_node=None)\n--\n\nEqual blocks, registered with every context. Zero means the default.",
    .tp_basicsize = sizeof(struct pool),
    .tp_new = pool_new,
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)pool_traverse,
    .tp_finalize = (destructor)pool_finalize,
    .tp_dealloc = (destructor)pool_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"alloc", METHOD(pool_alloc), METH_VARARGS | METH_KEYWORDS,
             "alloc($self, timeout=0)\n--\n\nLends a block, waiting so many seconds for one; None is for ever."},
            {"trim", METHOD(pool_trim), METH_NOARGS, "Gives back idle growth, and returns the number of blocks."},
            {"info", METHOD(pool_info), METH_NOARGS, "The pool's sizes and counts."},
            {"close", METHOD(pool_close), METH_NOARGS, "Unmaps the pool. Raises StateError while blocks are lent."},
            {"__enter__", return_self, METH_NOARGS, NULL},
            {"__exit__", METHOD(pool_close), METH_VARARGS, NULL},
            {0}},
};
