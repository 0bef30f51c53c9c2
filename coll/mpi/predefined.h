/* The predefined datatypes and operations. The tables are filled in MPI_Init and only read afterwards. */
#ifndef COLL_MPI_PREDEFINED_H
#define COLL_MPI_PREDEFINED_H

#include "coll/mpi/host.h"
#include "coll/mpi/layout.h"
#include <lmngr/coll.h>

/* In both tables, a handle that is not there finds a slot that is all zeros. */
struct coll_type {
    MPI_Datatype handle;
    uint32_t flat_size; /* 0 for a pair with padding */
    uint16_t ops;       /* a bit for each lmcoll_op that the standard allows */
    uint16_t native;    /* an lmcoll_type */
};

struct coll_op {
    MPI_Op handle;
    uint32_t bit;
    lmcoll_op native;
};

enum { COLL_TYPE_BITS = 9, COLL_TYPE_SLOTS = 1 << COLL_TYPE_BITS, COLL_OP_BITS = 7, COLL_OP_SLOTS = 1 << COLL_OP_BITS };
extern __attribute__((visibility("hidden"))) struct coll_type coll_types[COLL_TYPE_SLOTS];
extern __attribute__((visibility("hidden"))) struct coll_op coll_ops[COLL_OP_SLOTS];

static inline struct coll_type *coll_type_find(MPI_Datatype handle)
{
    size_t slot = coll_handle_hash((uintptr_t)handle, COLL_TYPE_BITS);
    while (LMI_UNLIKELY(coll_types[slot].handle != handle) && coll_types[slot].handle)
        slot = (slot + 1) % COLL_TYPE_SLOTS;
    return &coll_types[slot];
}

static inline struct coll_op *coll_op_find(MPI_Op handle)
{
    size_t slot = coll_handle_hash((uintptr_t)handle, COLL_OP_BITS);
    while (LMI_UNLIKELY(coll_ops[slot].handle != handle) && coll_ops[slot].handle)
        slot = (slot + 1) % COLL_OP_SLOTS;
    return &coll_ops[slot];
}

void coll_predefined_start(void);

/* How a type from MPI_Type_create_f90_integer, _real or _complex reduces; for any other, `ops` is 0. */
struct coll_type coll_type_of_fortran_kind(MPI_Datatype handle);

#endif
