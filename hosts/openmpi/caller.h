/* Telling the program's collectives from those that Open MPI makes for itself.
 *
 * Both reach a module in the same way, so only the return address shows which is which: the program's come straight
 * from the MPI function of the same name. */
#ifndef HOSTS_OPENMPI_CALLER_H
#define HOSTS_OPENMPI_CALLER_H

#include "hosts/mpi/base/functions.h"
#include "lmngr/core/base.h"
#include <stdatomic.h>

/* For each function, a return address that is known to be in its MPI function. */
extern __attribute__((visibility("hidden"))) const void *_Atomic component_program_sites[DROPIN_FUNCTIONS];

bool component_site_is_programs(int function, const void *site);

static inline bool component_program_calls(int function, const void *site)
{
    return LMI_LIKELY(atomic_load_explicit(&component_program_sites[function], memory_order_relaxed) == site) ||
           component_site_is_programs(function, site);
}

#endif
