#include "hosts/mpi/start/watchdog.h"

#include "hosts/mpi/base/network.h"
#include "hosts/mpi/base/thread.h"
#include "lmngr/core/options.h"
#include <semaphore.h>
#include <stdlib.h>

#define STALL                                                                                                          \
    "MPI_Init: rank %d of %d has waited %.1f s for the other ranks to start lmngr. Most likely some rank runs %s"

/* The host's own MPI_Init has returned by now, so no rank should be far behind. */
enum { USUAL_LIMIT_MS = 180000, NAP_MS = 100 };

static struct {
    pthread_t thread;
    sem_t stopped;
    bool runs;
    int rank, size;
    const char *remedy;
    size_t waited_ms, warning_ms, limit_ms;
} watchdog;

/* It counts naps and not the clock, so that a job may be suspended. */
static bool is_stopped_within(size_t ms)
{
    for (; watchdog.waited_ms < ms; watchdog.waited_ms += NAP_MS) {
        struct timespec end;
        clock_gettime(CLOCK_REALTIME, &end);
        end.tv_nsec += NAP_MS * 1000000L;
        end.tv_sec += end.tv_nsec / 1000000000;
        end.tv_nsec %= 1000000000;
        if (sem_timedwait(&watchdog.stopped, &end) == 0)
            return true;
    }
    return false;
}

static void *watch(void *unused)
{
    size_t warning_ms = watchdog.warning_ms, limit_ms = watchdog.limit_ms;
    if (warning_ms > 0 && warning_ms < limit_ms) {
        if (is_stopped_within(warning_ms))
            return unused;
        lmi_warn(STALL, watchdog.rank, watchdog.size, (double)warning_ms / 1000, watchdog.remedy);
    }
    if (is_stopped_within(limit_ms))
        return unused;
    /* The host cannot be called from here, and its launcher ends the other ranks. */
    lmi_warn(STALL ". This ends the job; to wait longer, set LMNGR_TIMEOUT to more seconds", watchdog.rank,
             watchdog.size, (double)limit_ms / 1000, watchdog.remedy);
    _Exit(EXIT_FAILURE);
}

static void read_limits(void)
{
    /* A bad value is reported when the team is made. */
    lmi_option(LMI_OPT_STALL_WARNING, &watchdog.warning_ms);
    lmi_option(LMI_OPT_TIMEOUT, &watchdog.limit_ms);
    if (watchdog.limit_ms == 0)
        watchdog.limit_ms = USUAL_LIMIT_MS;
    /* A few ranks speak for the job. The rest speak later, in case those few are the ones without lmngr. */
    if (watchdog.rank != 0 && watchdog.rank != watchdog.size - 1 && !lmi_is_power_of_two((size_t)watchdog.rank)) {
        watchdog.warning_ms *= 10;
        watchdog.limit_ms += watchdog.limit_ms / 4;
    }
}

void dropin_watchdog_meet(const char *remedy)
{
    PMPI_Comm_rank(MPI_COMM_WORLD, &watchdog.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &watchdog.size);
    watchdog.remedy = remedy;
    read_limits();
    sem_init(&watchdog.stopped, 0, 0);
    watchdog.runs = watchdog.size > 1 && dropin_thread_start(&watchdog.thread, watch) == 0;

    /* A rank that runs without lmngr may be in a collective of its own by now. A barrier that does not block can
     * neither match a blocking call nor give it data. */
    MPI_Request request;
    dropin_calling_host = true;
    if (DROPIN_HOST(Ibarrier)(MPI_COMM_WORLD, &request) == MPI_SUCCESS)
        DROPIN_HOST(Wait)(&request, MPI_STATUS_IGNORE);
    dropin_calling_host = false;
}

void dropin_watchdog_stop(void)
{
    sem_post(&watchdog.stopped);
    if (watchdog.runs)
        pthread_join(watchdog.thread, NULL);
    sem_destroy(&watchdog.stopped);
}
