/* What a drop-in offers to liblmngr-select.so, which loads it. */
#ifndef HOSTS_PMPI_SELECTOR_H
#define HOSTS_PMPI_SELECTOR_H

#include "lmngr/core/base.h"

/* Starts lmngr if the host has started and lmngr has not. */
LMI_SHARED void lmi_mpi_start(void);

/* Says, before that, that calls of `symbol` will go from the library `tool` to the host. Both strings last. */
LMI_SHARED void lmi_mpi_obstruct(const char *tool, const char *symbol);

#endif
