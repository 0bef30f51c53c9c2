/* Watching lmngr's start, which waits in the host for every rank and so would hang if one ran without lmngr. */
#ifndef HOSTS_MPI_START_WATCHDOG_H
#define HOSTS_MPI_START_WATCHDOG_H

/* Waits for all ranks of the world. From its start until dropin_watchdog_stop(), a thread warns after
 * LMNGR_STALL_WARNING, and ends the process after LMNGR_TIMEOUT or else three minutes. `remedy` is for its message. */
void dropin_watchdog_meet(const char *remedy);
void dropin_watchdog_stop(void);

#endif
