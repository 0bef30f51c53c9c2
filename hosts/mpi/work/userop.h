/* An operation from MPI_Op_create as a native one, whose elements are the datatype's packed bytes. */
#ifndef HOSTS_MPI_WORK_USEROP_H
#define HOSTS_MPI_WORK_USEROP_H

#include "hosts/mpi/base/call.h"
#include "hosts/mpi/datatype/layout.h"
#include "hosts/mpi/work/scratch.h"

struct dropin_user_op {
    lmcoll_user_op native;
    MPI_Op op;
    MPI_Datatype type;
    const struct dropin_layout *layout;
    size_t batch;          /* elements in one call of the program's function */
    uintptr_t left, right; /* origins of its operands */
    /* While the program may free the two handles. */
    MPI_Datatype holder; /* made of `type`, which the host therefore keeps */
    bool op_is_freed;
    struct dropin_user_op *next, **link;
};

/* Prepares for vectors of up to `longest` elements, in `scratch`. NULL if there is no memory. */
struct dropin_user_op *dropin_user_op_open(const struct dropin_call *call, const struct dropin_layout *layout,
                                           size_t longest, struct dropin_scratch *scratch);
void dropin_user_op_close(struct dropin_user_op *user);

#endif
