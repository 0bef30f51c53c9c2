/* A communicator's number, from Open MPI's own id for it. */
#ifndef HOSTS_OPENMPI_NUMBER_H
#define HOSTS_OPENMPI_NUMBER_H

#include <ompi_config.h>

#include <ompi/communicator/communicator.h>

/* Every member calls it once, as the communicator is made, and gets the same. Gives 0 if there is no memory. */
uint64_t component_take_number(ompi_communicator_t *comm);

#endif
