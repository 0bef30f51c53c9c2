/* Open MPI 5.0's threads.h includes this header, which Open MPI does not install. It needs one function, for code that
 * we never call. */
#include <sched.h>

static inline void opal_thread_yield(void)
{
    sched_yield();
}
