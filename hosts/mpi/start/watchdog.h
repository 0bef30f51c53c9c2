/* Watching lmngr's start, which waits in the host for every rank and so hangs if one runs without lmngr. */
#ifndef HOSTS_MPI_START_WATCHDOG_H
#define HOSTS_MPI_START_WATCHDOG_H

/* Between these two, a thread warns after LMNGR_STALL_WARNING and ends the process after LMNGR_TIMEOUT. */
void dropin_watchdog_start(int rank, int size);
void dropin_watchdog_stop(void);

#endif
