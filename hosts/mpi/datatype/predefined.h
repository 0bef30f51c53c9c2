/* The predefined datatypes and operations. The tables are filled in MPI_Init and only read afterwards. */
#ifndef HOSTS_MPI_DATATYPE_PREDEFINED_H
#define HOSTS_MPI_DATATYPE_PREDEFINED_H

#include "hosts/mpi/base/host.h"
#include "hosts/mpi/datatype/layout.h"
#include <lmngr/coll.h>

/* In both tables, a handle that is not there finds a slot that is all zeros. */
struct dropin_type {
    MPI_Datatype handle;
    uint32_t flat_size; /* 0 for a pair with padding */
    uint16_t ops;       /* a bit for each lmcoll_op that the standard allows */
    uint16_t native;    /* an lmcoll_type */
};

struct dropin_op {
    MPI_Op handle;
    uint32_t bit;
    lmcoll_op native;
};

enum {
    DROPIN_TYPE_BITS = 9,
    DROPIN_TYPE_SLOTS = 1 << DROPIN_TYPE_BITS,
    DROPIN_OP_BITS = 7,
    DROPIN_OP_SLOTS = 1 << DROPIN_OP_BITS
};
extern __attribute__((visibility("hidden"))) struct dropin_type dropin_types[DROPIN_TYPE_SLOTS];
extern __attribute__((visibility("hidden"))) struct dropin_op dropin_ops[DROPIN_OP_SLOTS];

static inline struct dropin_type *dropin_type_find(MPI_Datatype handle)
{
    size_t slot = dropin_handle_hash((uintptr_t)handle, DROPIN_TYPE_BITS);
    while (LMI_UNLIKELY(dropin_types[slot].handle != handle) && dropin_types[slot].handle)
        slot = (slot + 1) % DROPIN_TYPE_SLOTS;
    return &dropin_types[slot];
}

static inline struct dropin_op *dropin_op_find(MPI_Op handle)
{
    size_t slot = dropin_handle_hash((uintptr_t)handle, DROPIN_OP_BITS);
    while (LMI_UNLIKELY(dropin_ops[slot].handle != handle) && dropin_ops[slot].handle)
        slot = (slot + 1) % DROPIN_OP_SLOTS;
    return &dropin_ops[slot];
}

void dropin_predefined_start(void);

/* How any valid type reduces, also those for which the table has no operations: Fortran's logicals and kinds. */
struct dropin_type dropin_type_reduces_as(MPI_Datatype handle);

/* The native form of an operation that the type allows. Where Fortran's .TRUE. is not 1, its logicals are combined bit
 * by bit, which keeps that value. */
lmcoll_op dropin_op_for_type(const struct dropin_op *op, MPI_Datatype type);

#endif
