/* The process's one userfaultfd, and the thread that copies its events into the journal of releases. */
#ifndef LMI_MONITOR_H
#define LMI_MONITOR_H

#include "lmngr/core/error.h"

/* Whether the options let memory be watched, and every way of releasing it would be seen. */
lmngr_status lmi_monitor_wanted(bool *wanted);

/* The monitor runs while it has users. False if it cannot run here. A forked child starts with no users. */
bool lmi_monitor_acquire(void);
void lmi_monitor_release(void);

/* False for a user once the program has closed the monitor's descriptor, or is exiting. */
bool lmi_monitor_running(void);

/* One system call. True if the monitor runs and has read the event of every mapping that is already gone. */
bool lmi_monitor_quiet(void);

/* Waits for that, for about as long as given. */
bool lmi_monitor_await_quiet(uint64_t patience_ns);

/* Both take whole pages, and are for users only. lmi_monitor_watch() gives 0 or an errno. */
int lmi_monitor_watch(uintptr_t start, uintptr_t end);
void lmi_monitor_unwatch(uintptr_t start, uintptr_t end);

#endif
