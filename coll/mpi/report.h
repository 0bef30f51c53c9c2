/* What LMNGR_REPORT=1 prints. */
#ifndef COLL_MPI_REPORT_H
#define COLL_MPI_REPORT_H

#include "lmngr/core/base.h"
#include <lmngr/coll.h>

enum { COLL_COLLECTIVES = LMCOLL_EXSCAN + 1 };

/* Why a call went to the host. */
enum coll_reason {
    COLL_NO_WORLD,
    COLL_START_FAILED,
    COLL_GPU,
    COLL_INTERCOMM,
    COLL_SESSION,
    COLL_SPAWNED,
    COLL_NO_TEAM,
    COLL_BEING_FREED,
    COLL_NULL_COMM,
    COLL_UNDEFINED_REDUCTION,
    COLL_NON_BLOCKING,
    COLL_PERSISTENT,
    COLL_NEIGHBOURHOOD,
    COLL_TYPE_PER_RANK
};

extern const char *const coll_collective_names[COLL_COLLECTIVES];

/* Counts a call of the function `name`, a string that lasts. Any thread may call it. */
void coll_report_forwarded(const char *name, enum coll_reason reason);

/* How many calls this process has forwarded, so that lmcoll-bench never compares the host with itself. */
LMI_SHARED uint64_t lmi_mpi_forwarded(void);

/* Adds a line to the report, unless it is there already. Any thread may call it. */
void coll_report_note(const char *note);

/* Says whether this rank is the one that prints. The first call counts, unless a later one knows for sure. */
void coll_report_choose(bool prints, bool sure);

/* Prints the report if it was asked for, once. `world` and `handled` may be NULL. */
void coll_report_print(lmcoll_team *world, const uint64_t handled[COLL_COLLECTIVES]);

#endif
