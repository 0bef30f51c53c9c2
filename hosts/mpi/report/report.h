/* Counting and timing calls, for LMNGR_REPORT and LMNGR_REPORT_FILE. Any thread may call the hooks.
 *
 *     uint64_t began = dropin_report_begin();
 *     ... the call, ours or the host's ...
 *     if (began)
 *         dropin_report_end(began, function, bytes, reason);
 */
#ifndef HOSTS_MPI_REPORT_REPORT_H
#define HOSTS_MPI_REPORT_REPORT_H

#include "hosts/mpi/base/call.h"

extern __attribute__((visibility("hidden"))) bool dropin_report_is_on;

/* A reading of the report's clock, never 0. */
uint64_t dropin_report_now(void);

/* 0 if the report is off. */
static inline uint64_t dropin_report_begin(void)
{
    return LMI_UNLIKELY(dropin_report_is_on) ? dropin_report_now() : 0;
}

/* Counts and times a call. `bytes` is the size that functions.h defines, or 0 if the arguments are bad. Of a
 * non-blocking or persistent collective it times only the start. */
void dropin_report_end(uint64_t began, int function, size_t bytes, enum dropin_reason reason);

/* Counts a collective that the host made for its own purposes and lmngr ran. It stays out of the totals. */
void dropin_report_internal(void);

/* To be called for every forwarded call, whether the report is on or not. */
void dropin_report_count_forwarded(void);

/* That count, so that lmcoll-bench never compares the host with itself. */
LMI_SHARED uint64_t lmi_mpi_forwarded(void);

/* Adds a line to the report, unless it is there already. */
void dropin_report_note(const char *note);

/* Both are collective over `world`, a private communicator whose collectives are the host's. The report is on if rank
 * 0 asks for it. `front_end` is "preload" or "component". `team` is the world's, or NULL. */
void dropin_report_start(MPI_Comm world, const char *front_end);
void dropin_report_finish(MPI_Comm world, lmcoll_team *team);

/* For a program with no world: says whether this rank prints at exit. The first call counts. */
void dropin_report_choose(bool prints);

/* Gives this rank's own report, unless one has been given: in MPI_Abort, or at exit if it was chosen to. */
void dropin_report_abort(void);
void dropin_report_exit(void);

#endif
