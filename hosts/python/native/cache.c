/* lmngr.Cache and lmngr.Registration. A registration holds its buffer and its cache. */
#include "hosts/python/native/buffer.h"
#include "hosts/python/native/context.h"

struct cache {
    PyObject ob_base;
    lmngr_rcache *handle; /* NULL once closed */
    PyObject *contexts;
    size_t users;    /* registrations, and calls that have released the GIL */
    bool is_garbage; /* its last user closes it */
};

struct registration {
    PyObject ob_base;
    struct cache *cache;
    lmngr_reg *handle; /* NULL once released */
    struct buffer buffer;
};

static lmngr_status destroy_cache(struct cache *cache)
{
    lmngr_rcache *handle = cache->handle;
    lmngr_status status = LMNGR_OK;
    cache->handle = NULL;
    if (handle)
        WITHOUT_GIL(status = lmngr_rcache_destroy(handle));
    if (status != LMNGR_OK)
        cache->handle = handle;
    return status;
}

static void discard_cache(struct cache *cache)
{
    if (destroy_cache(cache) == LMNGR_ERR_REGISTER)
        destroy_cache(cache);
}

static void end_use(struct cache *cache)
{
    if (--cache->users == 0 && cache->is_garbage)
        discard_cache(cache);
}

static void put_back(struct registration *registration)
{
    lmngr_reg *handle = registration->handle;
    if (handle) {
        registration->handle = NULL;
        WITHOUT_GIL(lmngr_rcache_put(handle));
        end_use(registration->cache);
        buffer_release(&registration->buffer);
    }
}

static PyObject *registration_release(struct registration *registration, PyObject *Py_UNUSED(unused))
{
    put_back(registration);
    Py_RETURN_NONE;
}

static int registration_traverse(struct registration *registration, visitproc visit, void *arg)
{
    Py_VISIT(registration->cache);
    return buffer_traverse(&registration->buffer, visit, arg);
}

static void registration_dealloc(struct registration *registration)
{
    PyObject_GC_UnTrack(registration);
    put_back(registration);
    buffer_release(&registration->buffer);
    Py_DECREF(registration->cache);
    PyObject_GC_Del(registration);
}

static PyObject *registration_handle(struct registration *registration, PyObject *object)
{
    struct context *context = as_context(object);
    if (!context)
        return NULL;
    if (!registration->handle)
        return raise_error(LMNGR_ERR_STATE, "the registration has been released; get another from the cache");
    return context_handle(context, lmngr_reg_handle(registration->handle, context->nc));
}

PyTypeObject registration_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Registration",
    .tp_doc = "A hold on a buffer and its entry in a cache, until release() or its last reference.",
    .tp_basicsize = sizeof(struct registration),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)registration_traverse,
    .tp_finalize = (destructor)put_back,
    .tp_dealloc = (destructor)registration_dealloc,
    .tp_methods = (PyMethodDef[]){{"handle", METHOD(registration_handle), METH_O, "The context's handle."},
                                  {"release", METHOD(registration_release), METH_NOARGS, "Ends the hold."},
                                  {"__enter__", return_self, METH_NOARGS, NULL},
                                  {"__exit__", METHOD(registration_release), METH_VARARGS, NULL},
                                  {0}},
};

/* Keeps close() away until end_use(). */
static bool use_cache(struct cache *cache)
{
    if (cache->handle)
        cache->users++;
    else
        raise_error(LMNGR_ERR_STATE, "the cache is closed; make another");
    return cache->handle;
}

static lmngr_status open_cache(struct cache *cache, const lmngr_rcache_params *params)
{
    lmngr_status status = lmngr_rcache_create(params, &cache->handle);
    for (Py_ssize_t i = 0; status == LMNGR_OK && i < PyTuple_GET_SIZE(cache->contexts); i++)
        status = lmngr_rcache_append_nc(cache->handle, ((struct context *)PyTuple_GET_ITEM(cache->contexts, i))->nc);
    return status;
}

static PyObject *cache_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"contexts", "max_bytes", "max_entries", NULL};
    lmngr_rcache_params params = {.struct_size = sizeof params};
    PyObject *contexts;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|$O&O&:Cache", names, &contexts, convert_size, &params.max_bytes,
                                     convert_size, &params.max_entries))
        return NULL;
    struct cache *cache = (struct cache *)type->tp_alloc(type, 0);
    if (cache && (cache->contexts = context_tuple(contexts))) {
        lmngr_status status;
        WITHOUT_GIL(status = open_cache(cache, &params));
        if (status == LMNGR_OK)
            return (PyObject *)cache;
        raise_last_error(status);
    }
    Py_XDECREF(cache);
    return NULL;
}

static PyObject *cache_close(struct cache *cache, PyObject *Py_UNUSED(unused))
{
    if (cache->users > 0)
        return raise_error(LMNGR_ERR_STATE, "%zu registrations are held; release them before closing the cache",
                           cache->users);
    lmngr_status status = destroy_cache(cache);
    return status == LMNGR_OK ? Py_NewRef(Py_None) : raise_registration_error(status);
}

static void cache_finalize(struct cache *cache)
{
    cache->is_garbage = true;
    if (cache->users == 0)
        discard_cache(cache);
}

static int cache_traverse(struct cache *cache, visitproc visit, void *arg)
{
    Py_VISIT(cache->contexts);
    return 0;
}

static void cache_dealloc(struct cache *cache)
{
    PyObject_GC_UnTrack(cache);
    discard_cache(cache);
    Py_XDECREF(cache->contexts);
    PyObject_GC_Del(cache);
}

static bool hold(struct cache *cache, struct registration *registration, bool stable)
{
    const struct buffer *buffer = &registration->buffer;
    unsigned access = buffer->read_only ? LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ : LMNGR_ACCESS_ALL;
    lmngr_get_params params = {.struct_size = sizeof params, .flags = stable ? LMNGR_GET_STABLE : 0};
    if (!use_cache(cache))
        return false;
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_rcache_get_with(cache->handle, buffer->addr, buffer->len, access, &params,
                                               &registration->handle));
    if (status != LMNGR_OK) {
        end_use(cache);
        raise_registration_error(status);
    }
    return status == LMNGR_OK;
}

static PyObject *cache_get(struct cache *cache, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"", "stable", NULL};
    PyObject *object;
    int stable = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|$p:get", names, &object, &stable))
        return NULL;
    struct registration *registration = (struct registration *)registration_type.tp_alloc(&registration_type, 0);
    if (!registration)
        return NULL;
    registration->cache = (struct cache *)Py_NewRef(cache);
    if (!buffer_acquire(&registration->buffer, object, BUFFER_ANY_ORDER) || !hold(cache, registration, stable))
        Py_CLEAR(registration);
    return (PyObject *)registration;
}

static PyObject *cache_flush(struct cache *cache, PyObject *Py_UNUSED(unused))
{
    if (!use_cache(cache))
        return NULL;
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_rcache_flush(cache->handle));
    end_use(cache);
    return status == LMNGR_OK ? Py_NewRef(Py_None) : raise_registration_error(status);
}

static PyObject *cache_stats(struct cache *cache, PyObject *Py_UNUSED(unused))
{
    if (!use_cache(cache))
        return NULL;
    lmngr_rcache_stats stats = {.struct_size = sizeof stats};
    lmngr_status status;
    WITHOUT_GIL(status = lmngr_rcache_get_stats(cache->handle, &stats));
    end_use(cache);
    if (status != LMNGR_OK)
        return raise_last_error(status);
    return Py_BuildValue("{sk sk sk sk sk sk sk}", "entries", stats.entries, "bytes", stats.bytes, "hits", stats.hits,
                         "misses", stats.misses, "evictions", stats.evictions, "invalidations", stats.invalidations,
                         "uncached", stats.uncached);
}

PyTypeObject cache_type = {
    TYPE_HEAD,
    .tp_name = "lmngr.Cache",
    .tp_doc = "Cache(contexts, *, max_bytes=0, max_entries=0)\n--\n\n"
              "Registers any buffer on demand, and forgets it when its memory is released.",
    .tp_basicsize = sizeof(struct cache),
    .tp_new = cache_new,
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)cache_traverse,
    .tp_finalize = (destructor)cache_finalize,
    .tp_dealloc = (destructor)cache_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"get", METHOD(cache_get), METH_VARARGS | METH_KEYWORDS,
             "get($self, buffer, /, *, stable=False)\n--\n\nHolds a registration of a contiguous buffer. While a "
             "stable "
             "hold lasts, gets inside it are hits."},
            {"flush", METHOD(cache_flush), METH_NOARGS, "Empties the cache. Held registrations stay valid."},
            {"stats", METHOD(cache_stats), METH_NOARGS, "The cache's counts."},
            {"close", METHOD(cache_close), METH_NOARGS, "Deregisters everything. Raises StateError while any is held."},
            {"__enter__", return_self, METH_NOARGS, NULL},
            {"__exit__", METHOD(cache_close), METH_VARARGS, NULL},
            {0}},
};
