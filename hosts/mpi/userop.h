/* An operation from MPI_Op_create as a native one, whose elements are the datatype's packed bytes. */
#ifndef HOSTS_MPI_USEROP_H
#define HOSTS_MPI_USEROP_H

#include "hosts/mpi/call.h"

struct dropin_user_op {
    lmcoll_user_op native;
    MPI_Op op;
    MPI_Datatype type;
    const struct dropin_layout *layout;
    size_t batch;          /* elements in one call of the program's function */
    uintptr_t left, right; /* origins of its operands */
    struct dropin_scratch scratch;
};

/* Prepares for vectors of up to view->longest elements. Gives MPI_SUCCESS or LMNGR_ERR_NOMEM. */
int dropin_user_op_open(struct dropin_user_op *user, MPI_Op op, const struct dropin_view *view);
void dropin_user_op_close(struct dropin_user_op *user);

#endif
