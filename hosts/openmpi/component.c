/* What Open MPI loads: the component's description, and its start. */
#include "hosts/openmpi/module.h"

#include "hosts/mpi/start/watchdog.h"
#include "hosts/openmpi/abort.h"
#include "hosts/openmpi/request.h"
#include "hosts/openmpi/version.h"
#include <link.h>
#include <ompi/mca/hook/base/base.h>
#include <ompi/runtime/mpiruntime.h>
#include <opal/runtime/opal_progress.h>
#include <string.h>

/* Above hcoll's 90, the highest of Open MPI's own, so that LMNGR_FORWARD can leave calls to any of them. */
static int priority = 95;

extern LMI_SHARED const mca_coll_base_component_t mca_coll_lmngr_component;

static int register_parameters(void)
{
    int index = mca_base_component_var_register(&mca_coll_lmngr_component.collm_version, "priority",
                                                "Priority of lmngr's collectives; below 0 turns them off",
                                                MCA_BASE_VAR_TYPE_INT, NULL, 0, MCA_BASE_VAR_FLAG_SETTABLE,
                                                OPAL_INFO_LVL_1, MCA_BASE_VAR_SCOPE_ALL_EQ, &priority);
    return index < 0 ? index : OMPI_SUCCESS;
}

/* The last thing that MPI_Init does. */
static void start(int argc, char **argv, int requested, int *provided) /* NOLINT(readability-non-const-parameter) */
{
    (void)argc, (void)argv, (void)requested, (void)provided;
    dropin_watchdog_meet("without lmngr's component; give every rank the same MCA parameters and LMNGR_MPI");
    dropin_watchdog_stop();
    opal_progress_register(component_progress);
    dropin_start("component");
    dropin_at_finalize(dropin_stop);
    if (dropin_report_is_on)
        component_watch_for_abort();
}

static int is_preload(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)size, (void)unused;
    return strncmp(basename(library->dlpi_name), "liblmngr-mpi-", strlen("liblmngr-mpi-")) == 0;
}

/* The preload has been loaded by the time that it calls the host's MPI_Init, and it takes the calls first. */
static int query_process(bool has_progress_threads, bool has_mpi_threads)
{
    (void)has_progress_threads, (void)has_mpi_threads;
    static ompi_hook_base_component_t hooks = {.hookm_mpi_init_bottom = start};
    struct component_host host;
    if (priority < 0 || component_is_switched_off() || !component_fits_host(&host) || dl_iterate_phdr(is_preload, NULL))
        return OMPI_ERR_NOT_AVAILABLE;
    return ompi_hook_base_register_callbacks(&hooks);
}

/* Every communicator gets a module, so that calls which lmngr cannot run are in the report too. */
static mca_coll_base_module_t *query_communicator(ompi_communicator_t *comm, int *its_priority)
{
    if (ompi_mpi_state == OMPI_MPI_STATE_NOT_INITIALIZED)
        dropin_report_choose(ompi_comm_rank(comm) == 0);
    *its_priority = priority;
    return priority < 0 ? NULL : component_module_create();
}

/* A program that uses only sessions never reaches MPI_Finalize. */
static __attribute__((destructor)) void report_sessions(void)
{
    dropin_report_exit();
}

const mca_coll_base_component_t mca_coll_lmngr_component = {
    .collm_version = {COMPONENT_INTERFACE, .mca_component_name = "lmngr",
                      MCA_BASE_MAKE_VERSION(component, RELEASE_MAJOR, RELEASE_MINOR, RELEASE_PATCH),
                      .mca_register_component_params = register_parameters},
    .collm_init_query = query_process,
    .collm_comm_query = query_communicator,
};
