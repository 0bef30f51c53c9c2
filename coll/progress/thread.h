/* The process's progress thread, which runs while any team wants it. */
#ifndef COLL_THREAD_H
#define COLL_THREAD_H

#include <lmngr/status.h>

lmngr_status coll_thread_hold(void);
void coll_thread_drop(void);

/* After a team of the thread's has been listed. */
void coll_thread_wake(void);

#endif
