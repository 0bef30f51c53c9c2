/* LMNGR_FORWARD: what the user leaves to the host. */
#ifndef HOSTS_MPI_FORWARD_RULES_H
#define HOSTS_MPI_FORWARD_RULES_H

#include "hosts/mpi/forward/rules_parse.h"
#include <mpi.h>

/* Only dropin_rules_start() writes it. */
extern __attribute__((visibility("hidden"))) struct dropin_rules dropin_rules;

/* Reads LMNGR_FORWARD. Collective over `world`, a private communicator whose collectives are the host's. If a rank's
 * value is bad, or ranks differ, all fail with the same lmngr_last_error() and have DROPIN_FORWARD_ALL. */
lmngr_status dropin_rules_start(MPI_Comm world);

/* Whether a call's size and nodes are worth finding for dropin_rules_match(). */
static inline bool dropin_rules_name(int function)
{
    return LMI_UNLIKELY(dropin_rules.names[function]);
}

/* Whether a rule sends the call to the host. `bytes` is the size that functions.h defines, and is ignored where ranks
 * do not share it. `nodes` is how many the communicator spans. */
bool dropin_rules_match(int function, size_t bytes, int nodes);

#endif
