/* Non-blocking and persistent collectives as Open MPI's own requests. */
#ifndef HOSTS_OPENMPI_REQUEST_H
#define HOSTS_OPENMPI_REQUEST_H

#include "hosts/mpi/front.h"

/* Makes the request of a call, and starts it unless it is persistent. Gives a result as front.h says. */
int component_request_create(struct dropin_call *call, MPI_Request *handle);

/* For Open MPI's progress loop. */
int component_progress(void);

#endif
