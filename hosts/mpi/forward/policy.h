/* Whether lmngr or the host runs a call. Only what all ranks share decides: its shape and the user's rules. */
#ifndef HOSTS_MPI_FORWARD_POLICY_H
#define HOSTS_MPI_FORWARD_POLICY_H

#include "hosts/mpi/work/work.h"

/* Both give MPI_SUCCESS, DROPIN_FORWARD or a failure. */

/* Finds the communicator and judges the call. On success the communicator has a team, or can derive one for a
 * persistent call. */
int dropin_policy_screen(struct dropin_call *call, struct dropin_comm **record);

/* The part of that which depends on a reduction's operation and type. */
int dropin_policy_screen_reduction(struct dropin_call *call);

/* The size that functions.h defines, or 0 if the arguments are bad. */
size_t dropin_call_bytes(const struct dropin_call *call);

#endif
