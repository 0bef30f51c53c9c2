/* MPI_Alloc_mem gives memory that the node's other ranks can map, so collectives on it need no staging. */
#ifndef HOSTS_PMPI_MEMORY_H
#define HOSTS_PMPI_MEMORY_H

/* Until this is called, the host allocates. */
void dropin_memory_start(void);

#endif
