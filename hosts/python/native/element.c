#include "hosts/python/native/element.h"

/* Stored as a byte. Its sum is "any" and its product "all", as in NumPy and PyTorch. */
enum { BOOLEAN = LMCOLL_BYTE };

static const struct named dtypes[] = {
    {"float32", LMCOLL_FLOAT},
    {"bfloat16", LMCOLL_BFLOAT16},
    {"float16", LMCOLL_FLOAT16},
    {"float64", LMCOLL_DOUBLE},
    {"int64", LMCOLL_INT64},
    {"int32", LMCOLL_INT32},
    {"int16", LMCOLL_INT16},
    {"int8", LMCOLL_INT8},
    {"uint64", LMCOLL_UINT64},
    {"uint32", LMCOLL_UINT32},
    {"uint16", LMCOLL_UINT16},
    {"uint8", LMCOLL_UINT8},
    {"bool", BOOLEAN},
    {"complex64", LMCOLL_COMPLEX_FLOAT},
    {"complex128", LMCOLL_COMPLEX_DOUBLE},
    {"longdouble", LMCOLL_LONG_DOUBLE},
};

static const struct named ops[] = {
    {"sum", LMCOLL_SUM},   {"avg", LMCOLL_AVG},   {"prod", LMCOLL_PROD}, {"min", LMCOLL_MIN},
    {"max", LMCOLL_MAX},   {"band", LMCOLL_BAND}, {"bor", LMCOLL_BOR},   {"bxor", LMCOLL_BXOR},
    {"land", LMCOLL_LAND}, {"lor", LMCOLL_LOR},   {"lxor", LMCOLL_LXOR},
};

/* `codes` are the struct module's, whose integers differ in size from one platform and prefix to another. */
static const struct {
    const char *codes;
    size_t size, alignment;
} elements[] = {
    [BOOLEAN] = {"?", 1, 1},
    [LMCOLL_INT8] = {"b", 1, 1},
    [LMCOLL_UINT8] = {"B", 1, 1},
    [LMCOLL_INT16] = {"h", 2, 2},
    [LMCOLL_UINT16] = {"H", 2, 2},
    [LMCOLL_INT32] = {"il", 4, 4},
    [LMCOLL_UINT32] = {"IL", 4, 4},
    [LMCOLL_INT64] = {"lqn", 8, 8},
    [LMCOLL_UINT64] = {"LQN", 8, 8},
    [LMCOLL_FLOAT16] = {"e", 2, 2},
    [LMCOLL_BFLOAT16] = {"", 2, 2},
    [LMCOLL_FLOAT] = {"f", 4, 4},
    [LMCOLL_DOUBLE] = {"d", 8, 8},
    [LMCOLL_LONG_DOUBLE] = {"g", sizeof(long double), _Alignof(long double)},
    [LMCOLL_COMPLEX_FLOAT] = {"F", 8, 4},
    [LMCOLL_COMPLEX_DOUBLE] = {"D", 16, 8},
};

/* One code in this machine's byte order, or 0. */
static char code_of(const char *format)
{
    format += strspn(format, PY_LITTLE_ENDIAN ? "@=<" : "@=>!");
    if (strcmp(format, "Zf") == 0)
        return 'F';
    if (strcmp(format, "Zd") == 0)
        return 'D';
    if (strlen(format) == 1)
        return format[0];
    return 0;
}

static bool find_type(const struct buffer *buffer, int *type)
{
    const Py_buffer *view = &buffer->view;
    if (buffer->dtype)
        return find_named(dtypes, COUNT_OF(dtypes), "the type to reduce", buffer->dtype, type);
    if (!view->obj)
        return raise_error(LMNGR_ERR_ARG, "an address has no type to reduce; pass dtype");
    const char *format = view->format ? view->format : "B";
    char code = code_of(format);
    for (size_t i = 0; code && i < COUNT_OF(elements); i++) {
        if (elements[i].size == (size_t)view->itemsize && elements[i].codes && strchr(elements[i].codes, code)) {
            *type = (int)i;
            return true;
        }
    }
    return raise_error(LMNGR_ERR_ARG, "format \"%s\" cannot be reduced; give numbers in this machine's byte order",
                       format);
}

static const char *type_name(const struct buffer *buffer)
{
    return buffer->dtype ? buffer->dtype : buffer->view.format;
}

static bool infer_type(const struct piece *send, const struct piece *recv, int *type)
{
    int received = 0;
    if (!find_type(&send->held, type) || !find_type(&recv->held, &received))
        return false;
    if (*type != received)
        return raise_error(LMNGR_ERR_ARG, "the input has format \"%s\" and the output \"%s\"; give them one type",
                           type_name(&send->held), type_name(&recv->held));
    return true;
}

static bool holds_elements(const struct piece *piece, int type)
{
    if (piece->len % elements[type].size != 0)
        return raise_error(LMNGR_ERR_ARG, "a buffer has %zu bytes; give whole elements of %zu", piece->len,
                           elements[type].size);
    if (piece->len > 0 && (uintptr_t)piece->addr % elements[type].alignment != 0)
        return raise_error(LMNGR_ERR_ARG, "a buffer is not aligned to %zu bytes; pass a copy that is",
                           elements[type].alignment);
    return true;
}

bool element_resolve(const char *dtype, const char *op, const struct piece *send, const struct piece *recv,
                     lmcoll_args *args, size_t *size)
{
    int type = 0, operation = 0;
    if (!find_named(ops, COUNT_OF(ops), "op", op, &operation) ||
        !(dtype ? find_named(dtypes, COUNT_OF(dtypes), "dtype", dtype, &type) : infer_type(send, recv, &type)))
        return false;
    args->type = (lmcoll_type)type;
    args->op = type == BOOLEAN && operation == LMCOLL_SUM ? LMCOLL_LOR : (lmcoll_op)operation;
    *size = elements[type].size;
    return holds_elements(send, type) && holds_elements(recv, type);
}
