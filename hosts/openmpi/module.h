/* A coll module: what Open MPI keeps of us for each communicator. */
#ifndef HOSTS_OPENMPI_MODULE_H
#define HOSTS_OPENMPI_MODULE_H

#include <ompi_config.h>

#include "hosts/mpi/front.h"
#include <ompi/communicator/communicator.h>
#include <ompi/mca/coll/coll.h>

typedef struct component_module {
    mca_coll_base_module_t super;
    mca_coll_base_comm_coll_t below; /* the communicator's functions without us, with a reference to each's module */
    uint64_t number;
    struct dropin_comm *record; /* from the first call */
} component_module;

/* NULL if there is no memory. */
mca_coll_base_module_t *component_module_create(void);

/* Sets the module's functions, leaving out those that nothing below could take over. */
void component_module_offer(component_module *module);

#endif
