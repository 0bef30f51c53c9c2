/* The memory on one side of a collective or a message, held for as long as that runs. */
#ifndef LMNGR_PYTHON_OPERAND_H
#define LMNGR_PYTHON_OPERAND_H

#include "hosts/python/native/buffer.h"

struct piece {
    char *addr;
    size_t len;
    struct buffer held;
    char *copy; /* what `addr` points to after operand_separate() */
};

/* All zero is an absent operand. It points into itself, so it cannot be moved. */
struct operand {
    struct piece *pieces, only;
    size_t count;
    bool is_list;
    size_t *counts; /* for the v collectives, in bytes */
    ptrdiff_t *displs;
};

/** Takes None, a buffer, or a list with one for each of `ranks`.
 *  With no ranks it refuses a list. The operand must be released after a failure too. */
bool operand_acquire(struct operand *operand, PyObject *object, bool writable, size_t ranks);
void operand_release(struct operand *operand);

/** Replaces with a copy each piece of `send` that overlaps one of `recv`. */
bool operand_separate(struct operand *send, const struct operand *recv);

/** The bytes that belong to one of `ranks`: its piece of a list, or its equal share. */
struct piece operand_share(const struct operand *operand, size_t rank, size_t ranks);

/** Sets counts and displs to the ranks' shares, counted from *base. */
bool operand_lay_out(struct operand *operand, size_t ranks, char **base);

#endif
