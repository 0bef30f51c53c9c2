#include "hosts/mpi/start/watchdog.h"

#include "hosts/mpi/base/thread.h"
#include "lmngr/core/options.h"
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#define STALL                                                                                                          \
    "MPI_Init: rank %d of %d has waited %.1f s for the other ranks to start lmngr. Most likely some rank runs "        \
    "without lmngr-run; start every rank under it"

static struct {
    pthread_t thread;
    sem_t stopped;
    bool runs;
    int rank, size;
    struct timespec began;
    size_t warning_ms, timeout_ms;
} watchdog;

static bool is_stopped_within(size_t ms)
{
    struct timespec end = {watchdog.began.tv_sec + (time_t)(ms / 1000),
                           watchdog.began.tv_nsec + (long)(ms % 1000) * 1000000};
    end.tv_sec += end.tv_nsec / 1000000000;
    end.tv_nsec %= 1000000000;
    while (sem_timedwait(&watchdog.stopped, &end) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

static void *watch(void *unused)
{
    size_t warning_ms = watchdog.warning_ms, timeout_ms = watchdog.timeout_ms;
    if (warning_ms > 0 && (timeout_ms == 0 || warning_ms < timeout_ms)) {
        if (is_stopped_within(warning_ms))
            return unused;
        lmi_warn(STALL, watchdog.rank, watchdog.size, (double)warning_ms / 1000);
    }
    if (timeout_ms == 0 || is_stopped_within(timeout_ms))
        return unused;
    /* The host cannot be called from here, and its launcher ends the other ranks. */
    lmi_warn(STALL ", or raise LMNGR_TIMEOUT, which now ends the job", watchdog.rank, watchdog.size,
             (double)timeout_ms / 1000);
    _Exit(EXIT_FAILURE);
}

/* A few ranks speak for the job. The rest speak much later, in case those few are the ones without lmngr. */
static size_t patience(int rank, int size)
{
    return rank == 0 || rank == size - 1 || lmi_is_power_of_two((size_t)rank) ? 1 : 10;
}

void dropin_watchdog_start(int rank, int size)
{
    watchdog.rank = rank;
    watchdog.size = size;
    clock_gettime(CLOCK_REALTIME, &watchdog.began);
    /* A bad value is reported when the team is made. */
    lmi_option(LMI_OPT_STALL_WARNING, &watchdog.warning_ms);
    lmi_option(LMI_OPT_TIMEOUT, &watchdog.timeout_ms);
    watchdog.warning_ms *= patience(rank, size);
    sem_init(&watchdog.stopped, 0, 0);
    watchdog.runs = size > 1 && dropin_thread_start(&watchdog.thread, watch) == 0;
}

void dropin_watchdog_stop(void)
{
    sem_post(&watchdog.stopped);
    if (watchdog.runs)
        pthread_join(watchdog.thread, NULL);
    sem_destroy(&watchdog.stopped);
}
