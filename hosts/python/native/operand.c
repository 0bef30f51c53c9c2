#include "hosts/python/native/operand.h"

static bool acquire_piece(struct piece *piece, PyObject *object, bool writable)
{
    if (!buffer_acquire(&piece->held, object, writable ? BUFFER_WRITABLE : 0))
        return false;
    piece->addr = piece->held.addr;
    piece->len = piece->held.len;
    return true;
}

static bool acquire_list(struct operand *operand, PyObject *list, bool writable, size_t ranks)
{
    if (ranks == 0)
        return raise_error(LMNGR_ERR_ARG, "a list was given where one buffer is needed; pass an array instead");
    if ((size_t)PyList_GET_SIZE(list) != ranks)
        return raise_error(LMNGR_ERR_ARG, "a list has %zd buffers; give one for each of the %zu ranks",
                           PyList_GET_SIZE(list), ranks);
    operand->pieces = PyMem_Calloc(ranks, sizeof *operand->pieces);
    if (!operand->pieces)
        return PyErr_NoMemory();
    operand->count = ranks;
    operand->is_list = true;
    bool acquired = true;
    for (size_t i = 0; acquired && i < ranks; i++) {
        PyObject *item = PySequence_GetItem(list, (Py_ssize_t)i);
        acquired = item && acquire_piece(&operand->pieces[i], item, writable);
        Py_XDECREF(item);
    }
    return acquired;
}

bool operand_acquire(struct operand *operand, PyObject *object, bool writable, size_t ranks)
{
    if (object == Py_None)
        return true;
    if (PyList_Check(object))
        return acquire_list(operand, object, writable, ranks);
    operand->pieces = &operand->only;
    operand->count = 1;
    return acquire_piece(&operand->only, object, writable);
}

void operand_release(struct operand *operand)
{
    for (size_t i = 0; i < operand->count; i++) {
        buffer_release(&operand->pieces[i].held);
        PyMem_Free(operand->pieces[i].copy);
    }
    if (operand->is_list)
        PyMem_Free(operand->pieces);
    PyMem_Free(operand->counts);
    PyMem_Free(operand->displs);
    *operand = (struct operand){0};
}

static bool overlaps(const struct piece *piece, const struct operand *operand)
{
    uintptr_t start = (uintptr_t)piece->addr;
    for (size_t i = 0; i < operand->count && piece->len > 0; i++) {
        uintptr_t other = (uintptr_t)operand->pieces[i].addr;
        if (start < other + operand->pieces[i].len && other < start + piece->len)
            return true;
    }
    return false;
}

bool operand_separate(struct operand *send, const struct operand *recv)
{
    for (size_t i = 0; i < send->count; i++) {
        struct piece *piece = &send->pieces[i];
        if (!overlaps(piece, recv))
            continue;
        piece->copy = PyMem_Malloc(piece->len);
        if (!piece->copy)
            return PyErr_NoMemory();
        piece->addr = memcpy(piece->copy, piece->addr, piece->len);
    }
    return true;
}

struct piece operand_share(const struct operand *operand, size_t rank, size_t ranks)
{
    if (operand->is_list)
        return (struct piece){.addr = operand->pieces[rank].addr, .len = operand->pieces[rank].len};
    size_t len = operand->only.len / ranks;
    return (struct piece){.addr = len ? operand->only.addr + rank * len : NULL, .len = len};
}

bool operand_lay_out(struct operand *operand, size_t ranks, char **base)
{
    operand->counts = PyMem_Calloc(ranks, sizeof *operand->counts);
    operand->displs = PyMem_Calloc(ranks, sizeof *operand->displs);
    if (!operand->counts || !operand->displs)
        return PyErr_NoMemory();
    *base = NULL;
    for (size_t rank = 0; rank < ranks; rank++) {
        struct piece share = operand_share(operand, rank, ranks);
        if (share.len == 0)
            continue;
        *base = *base ? *base : share.addr;
        operand->counts[rank] = share.len;
        operand->displs[rank] = (ptrdiff_t)((uintptr_t)share.addr - (uintptr_t)*base);
    }
    return true;
}
