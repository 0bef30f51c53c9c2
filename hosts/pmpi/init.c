/* Starting with MPI_Init. */
#include "hosts/pmpi/comm.h"
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/memory.h"

static bool started;

static int start_after(int host_code)
{
    /* A host's MPI_Init may call its MPI_Init_thread through us. */
    if (host_code != MPI_SUCCESS || started)
        return host_code;
    started = true;
    dropin_attributes_start();
    if (dropin_start("preload"))
        dropin_memory_start();
    dropin_stop_at_finalize();
    return MPI_SUCCESS;
}

void dropin_front_wake(void)
{
}

/* A program that uses only sessions never reaches MPI_Finalize. */
static __attribute__((destructor)) void report_sessions(void)
{
    if (!started)
        dropin_report_exit();
}

LMI_SHARED int PMPI_Init(int *argc, char ***argv)
{
    return start_after(DROPIN_HOST(Init)(argc, argv));
}
DROPIN_EXPORT(Init);

LMI_SHARED int PMPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    return start_after(DROPIN_HOST(Init_thread)(argc, argv, required, provided));
}
DROPIN_EXPORT(Init_thread);
