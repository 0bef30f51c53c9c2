/* Keeping a communicator's record as an attribute. */
#ifndef HOSTS_PMPI_COMM_H
#define HOSTS_PMPI_COMM_H

#include "hosts/mpi/comm/comm.h"

void dropin_attributes_start(void);

/* The result of MPI_Comm_idup cannot be given an attribute until its request has ended, but the host copies attributes
 * within the call. Between these two, the duplicate that this thread makes of `parent` gets its record in that way. */
void dropin_attributes_begin_duplicate(MPI_Comm parent);
void dropin_attributes_end_duplicate(void);

/* Whether the program has made a communicator from a session's group. */
extern __attribute__((visibility("hidden"))) atomic_bool dropin_has_session_comms;

#endif
