/* Standing in for the host's functions. */
#ifndef HOSTS_PMPI_EXPORT_H
#define HOSTS_PMPI_EXPORT_H

#include "hosts/mpi/front.h"

/* Follows the body of PMPI_name. Fortran bindings and profilers call that name, and programs call MPI_name. */
#define DROPIN_EXPORT(name) DROPIN_EXPORT_EXPANDED(name)
#define DROPIN_EXPORT_EXPANDED(name) LMI_SHARED __typeof__(PMPI_##name) MPI_##name __attribute__((alias("PMPI_" #name)))

#endif
