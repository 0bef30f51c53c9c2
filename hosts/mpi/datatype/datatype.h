/* From a datatype to its layout. */
#ifndef HOSTS_MPI_DATATYPE_DATATYPE_H
#define HOSTS_MPI_DATATYPE_DATATYPE_H

#include "hosts/mpi/datatype/predefined.h"

void dropin_types_start(void);
void dropin_types_stop(void);

/* Gives MPI_ERR_TYPE and sets lmngr_last_error() unless the type may be used to communicate. */
int dropin_type_check(MPI_Datatype handle);

/* Gives the layout, to be released; until then it outlasts an MPI_Type_free.
 * On failure it gives an MPI error class and sets lmngr_last_error(). */
int dropin_type_get(MPI_Datatype handle, struct dropin_layout **layout);

/* NULL unless the type is predefined. */
struct dropin_layout *dropin_type_predefined_layout(MPI_Datatype handle);

/* ---- decode.c ---- */

int dropin_type_combiner(MPI_Datatype handle);

/* Builds a layout from the host's record of the type's constructors. Fails as dropin_type_get() does. */
int dropin_type_decode(MPI_Datatype handle, struct dropin_layout **result);

#endif
