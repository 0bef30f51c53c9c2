/* Keeping a communicator's record as an attribute. */
#ifndef HOSTS_PMPI_COMM_H
#define HOSTS_PMPI_COMM_H

void dropin_attributes_start(void);

#endif
