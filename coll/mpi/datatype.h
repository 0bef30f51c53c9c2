/* From a datatype to its layout. */
#ifndef COLL_MPI_DATATYPE_H
#define COLL_MPI_DATATYPE_H

#include "coll/mpi/predefined.h"

void coll_types_start(void);
void coll_types_stop(void);

/* Gives the layout, to be returned with coll_type_put(); until then it outlasts an MPI_Type_free by another thread.
 * On failure it gives an MPI error class and sets lmngr_last_error(). */
int coll_type_get(MPI_Datatype handle, struct coll_layout **layout);
void coll_type_put(MPI_Datatype handle, struct coll_layout *layout);

/* ---- decode.c ---- */

int coll_type_combiner(MPI_Datatype handle);

/* Builds a layout from the host's record of the type's constructors. Fails as coll_type_get() does. */
int coll_type_decode(MPI_Datatype handle, struct coll_layout **layout);

#endif
