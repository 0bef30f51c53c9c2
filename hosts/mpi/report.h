/* What LMNGR_REPORT=1 prints. */
#ifndef HOSTS_MPI_REPORT_H
#define HOSTS_MPI_REPORT_H

#include "lmngr/core/base.h"
#include <lmngr/coll.h>

enum { DROPIN_COLLECTIVES = LMCOLL_EXSCAN + 1 };

/* Why a call went to the host. */
enum dropin_reason {
    DROPIN_NO_WORLD,
    DROPIN_START_FAILED,
    DROPIN_GPU,
    DROPIN_INTERCOMM,
    DROPIN_SESSION,
    DROPIN_SPAWNED,
    DROPIN_NO_TEAM,
    DROPIN_BEING_FREED,
    DROPIN_NULL_COMM,
    DROPIN_UNDEFINED_REDUCTION,
    DROPIN_NON_BLOCKING,
    DROPIN_PERSISTENT,
    DROPIN_NEIGHBOURHOOD,
    DROPIN_TYPE_PER_RANK
};

extern const char *const dropin_collective_names[DROPIN_COLLECTIVES];

/* Counts a call of the function `name`, a string that lasts. Any thread may call it. */
void dropin_report_forwarded(const char *name, enum dropin_reason reason);

/* How many calls this process has forwarded, so that lmcoll-bench never compares the host with itself. */
LMI_SHARED uint64_t lmi_mpi_forwarded(void);

/* Adds a line to the report, unless it is there already. Any thread may call it. */
void dropin_report_note(const char *note);

/* Says whether this rank is the one that prints. The first call counts, unless a later one knows for sure. */
void dropin_report_choose(bool prints, bool sure);

/* Prints the report if it was asked for, once. `world` and `handled` may be NULL. */
void dropin_report_print(lmcoll_team *world, const uint64_t handled[DROPIN_COLLECTIVES]);

#endif
