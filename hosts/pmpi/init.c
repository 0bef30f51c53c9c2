/* Starting with MPI_Init, and ending early with MPI_Abort. */
#include "hosts/mpi/start/watchdog.h"
#include "hosts/pmpi/comm.h"
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/memory.h"
#include "hosts/pmpi/progress.h"
#include "hosts/pmpi/selector.h"
#include "lmngr/core/options.h"

static bool started;

static struct {
    const char *tool, *symbol;
} obstacle;

void lmi_mpi_obstruct(const char *tool, const char *symbol)
{
    obstacle.tool = tool;
    obstacle.symbol = symbol;
}

static bool is_any_rank_obstructed(int rank)
{
    int own = obstacle.tool ? rank : INT_MAX, first = INT_MAX;
    DROPIN_HOST(Allreduce)(&own, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (first == rank)
        lmi_warn("all collectives go to the host MPI: on rank %d, %s takes %s past lmngr; to have both, put that "
                 "library in LD_PRELOAD ahead of lmngr's",
                 rank, obstacle.tool, obstacle.symbol);
    return first != INT_MAX;
}

static void stop(void)
{
    /* A request on a session's communicator may outlast MPI_Finalize, and its team does not. */
    for (unsigned idle_turns = 0; dropin_has_session_comms && dropin_in_flight > 0;) {
        dropin_network_progress(NULL);
        dropin_poll_before_testing(1, &idle_turns);
    }
    dropin_stop();
    dropin_requests_stop();
}

void lmi_mpi_start(void)
{
    int host_has_started = 0, rank;
    if (started || PMPI_Initialized(&host_has_started) != MPI_SUCCESS || !host_has_started)
        return;
    started = true;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    dropin_watchdog_meet("without lmngr-run; start every rank under it");
    bool is_obstructed = is_any_rank_obstructed(rank);
    dropin_watchdog_stop();
    if (is_obstructed) {
        dropin_stand_aside();
        return;
    }
    dropin_attributes_start();
    if (dropin_start("preload"))
        dropin_memory_start();
    dropin_at_finalize(stop);
}

static int start_after(int host_code)
{
    if (host_code == MPI_SUCCESS)
        lmi_mpi_start();
    return host_code;
}

/* That thread calls the host. */
static bool wants_progress_thread(void)
{
    size_t wanted = 0;
    return lmi_option(LMI_OPT_PROGRESS_THREAD, &wanted) == LMNGR_OK && wanted;
}

LMI_SHARED int PMPI_Init(int *argc, char ***argv)
{
    int provided;
    if (wants_progress_thread())
        return start_after(DROPIN_HOST(Init_thread)(argc, argv, MPI_THREAD_MULTIPLE, &provided));
    return start_after(DROPIN_HOST(Init)(argc, argv));
}
DROPIN_EXPORT(Init);

LMI_SHARED int PMPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    bool raises = wants_progress_thread();
    int code = DROPIN_HOST(Init_thread)(argc, argv, raises ? MPI_THREAD_MULTIPLE : required, provided);
    /* Some programs take any other level than theirs for a failure. */
    if (raises && code == MPI_SUCCESS && provided && *provided > required)
        *provided = required;
    return start_after(code);
}
DROPIN_EXPORT(Init_thread);

LMI_SHARED int PMPI_Abort(MPI_Comm comm, int errorcode)
{
    dropin_report_abort();
    return DROPIN_HOST(Abort)(comm, errorcode);
}
DROPIN_EXPORT(Abort);

/* A program that uses only sessions never reaches MPI_Finalize. */
static __attribute__((destructor)) void report_sessions(void)
{
    if (!started)
        dropin_report_exit();
}
