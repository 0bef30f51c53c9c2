/* What the parts of liblmngr-select.so share. */
#ifndef RUN_SELECT_H
#define RUN_SELECT_H

#include "hosts/pmpi/object.h"

/* Every MPI has this function, and serial stand-ins for MPI lack it. */
#define RUN_REAL_MPI "PMPI_Comm_size"

/* The functions that the selector stands in for, and then NULL. */
extern const char *const select_symbols[];

/* Whether the object is the C library of an MPI of a family that lmngr knows. */
bool select_is_host(const struct object *object);

/* Where a call of one of those functions is to go, or NULL if no library has it. The first call that finds an MPI loads
 * the drop-in for it. */
void *select_target(const char *symbol);

/* A function of lmngr's libraries, or NULL if they are not loaded. */
void *select_own_symbol(const char *symbol);

/* Follows MPI_Init, which a tool may have taken straight to the host. */
void select_after_init(void);

#endif
