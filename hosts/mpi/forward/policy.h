/* Whether lmngr or the host runs a call. Only what all ranks share decides: shape and counts, never time. */
#ifndef HOSTS_MPI_FORWARD_POLICY_H
#define HOSTS_MPI_FORWARD_POLICY_H

#include "hosts/mpi/work/work.h"

/* All give MPI_SUCCESS, DROPIN_FORWARD or a failure. */

/* Finds the communicator, and forwards what it always will of such a call. */
int dropin_policy_screen(struct dropin_call *call, struct dropin_comm **record);

/* The part of that which depends on a reduction's operation and type. */
int dropin_policy_screen_reduction(struct dropin_call *call);

/* For a screened call whose arguments are right, since it counts and may wait. On success the communicator has a team,
 * which for a blocking call is made; or a persistent call can be given one. `rounds` is as in struct dropin_work. */
int dropin_policy_admit(struct dropin_call *call, struct dropin_comm *comm, bool rounds);

/* The size that functions.h defines, or 0 if the arguments are bad. */
size_t dropin_call_bytes(const struct dropin_call *call);

#endif
