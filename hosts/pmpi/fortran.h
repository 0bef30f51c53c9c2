/* Open MPI 5's Fortran bindings take a collective's request to be of Open MPI's own kind. After a call that has arrays
 * they write into that request the arrays that it is to free, past the end of a generalized request. So they are given
 * a proxy to write into, which MPI_Request_c2f turns into the real request. */
#ifndef HOSTS_PMPI_FORTRAN_H
#define HOSTS_PMPI_FORTRAN_H

#include "hosts/mpi/front.h"

#ifdef OPEN_MPI
/* Replaces the request of a call with arrays that has just started, if `caller` is an address in those bindings. */
void dropin_fortran_shield(const struct dropin_call *call, const void *caller, MPI_Request *handle);
#else
#define dropin_fortran_shield(call, caller, handle) ((void)(caller))
#endif

#endif
