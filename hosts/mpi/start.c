/* Making the world's team, and ending it. */
#include "hosts/mpi/call.h"
#include "hosts/mpi/gpu.h"
#include "hosts/mpi/network.h"
#include "hosts/mpi/rules.h"
#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include <stdio.h>

static bool network_is_open;
static lmcoll_team *world_team;

static bool wants_gpu_forwarding(void)
{
    enum { FORWARD, IGNORE };
    size_t choice = FORWARD;
    if (lmi_option(LMI_OPT_GPU, &choice) != LMNGR_OK)
        lmi_warn("%s", lmngr_last_error());
    return choice == FORWARD && dropin_host_may_see_gpu_memory();
}

static bool on_any_rank(bool here)
{
    int mine = here, any = 1;
    DROPIN_HOST(Allreduce)(&mine, &any, 1, MPI_INT, MPI_MAX, dropin_network_comm());
    return any;
}

/* Sets *team, or else gives the reason and leaves the details in lmngr_last_error(). All ranks fare alike. */
static enum dropin_reason make_world_team(int rank, int size, lmcoll_team **team)
{
    if (dropin_rules_start(dropin_network_comm()) != LMNGR_OK)
        return DROPIN_START_FAILED;
    if (dropin_rules.forwarding == DROPIN_FORWARD_ALL)
        return DROPIN_TURNED_OFF;
    if (on_any_rank(wants_gpu_forwarding()))
        return LMI_FAIL(DROPIN_GPU, "this MPI takes GPU buffers and a GPU runtime is loaded; set LMNGR_GPU=ignore if "
                                    "every collective's buffers are in host memory");
    lmi_budget_share(2);
    MPI_Comm comm = dropin_network_comm();
    lmcoll_bootstrap bootstrap = dropin_network_bootstrap(&comm);
    lmcoll_p2p p2p = dropin_network_p2p();
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .rank = rank,
                                 .size = size,
                                 .bootstrap = &bootstrap,
                                 .p2p = &p2p,
                                 .progress = dropin_network_progress};
    lmcoll_team_create(&params, team);
    return DROPIN_START_FAILED;
}

static void explain_forwarding(void)
{
    char line[2 * LMI_ERROR_BYTES];
    snprintf(line, sizeof line, "all collectives go to the host MPI: %s", lmngr_last_error());
    lmi_warn("%s", line);
    dropin_report_note(line);
}

bool dropin_start(const char *front_end)
{
    int rank, size;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    dropin_calling_host = true;
    enum dropin_reason reason = DROPIN_START_FAILED;
    network_is_open = dropin_network_open() == MPI_SUCCESS;
    if (network_is_open) {
        dropin_report_start(dropin_network_comm(), front_end);
        reason = make_world_team(rank, size, &world_team);
    }
    if (!world_team && reason != DROPIN_TURNED_OFF && rank == 0)
        explain_forwarding();
    dropin_types_start();
    dropin_calls_start();
    dropin_comms_start(world_team, reason);
    dropin_calling_host = false;
    return world_team;
}

void dropin_stop(void)
{
    dropin_calling_host = true;
    if (network_is_open)
        dropin_report_finish(dropin_network_comm(), world_team);
    dropin_comms_stop();
    dropin_types_stop();
    if (network_is_open)
        dropin_network_close();
    dropin_calling_host = false;
}

static int stop(MPI_Comm comm, int key, void *value, void *unused)
{
    (void)comm, (void)key, (void)value, (void)unused;
    dropin_stop();
    return MPI_SUCCESS;
}

/* MPI_Finalize begins by deleting MPI_COMM_SELF's attributes, the oldest last. */
void dropin_stop_at_finalize(void)
{
    int key;
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &key, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    PMPI_Comm_free_keyval(&key);
}
