/* Making the world's team, and ending it. */
#include "hosts/mpi/comm/comm.h"
#include "hosts/mpi/comm/nodes.h"
#include "hosts/mpi/datatype/datatype.h"
#include "hosts/mpi/forward/rules.h"
#include "hosts/mpi/start/gpu.h"
#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

struct dropin_settings dropin_settings;

static bool network_is_open;
static struct dropin_team *world_team;

/* A bad value keeps the world's team from being made, which says so. */
static bool is_set(enum lmi_option option)
{
    size_t value = 0;
    lmi_option(option, &value);
    return value;
}

static void read_settings(int rank)
{
    int level;
    PMPI_Query_thread(&level);
    dropin_settings = (struct dropin_settings){.checking = is_set(LMI_OPT_CHECK),
                                               .reproducible = is_set(LMI_OPT_REPRODUCIBLE),
                                               .threaded = level == MPI_THREAD_MULTIPLE};
    PMPI_Comm_size(MPI_COMM_WORLD, &dropin_settings.ranks);
    if (rank == 0 && !dropin_settings.threaded && is_set(LMI_OPT_PROGRESS_THREAD))
        lmi_warn("LMNGR_PROGRESS_THREAD has no effect, since MPI was not started with MPI_THREAD_MULTIPLE; ask for "
                 "that level in MPI_Init_thread");
}

/* Open MPI's revoked communicators and dead ranks would go unseen in lmngr's waits. */
static bool host_tolerates_faults(void)
{
    const bool *enabled = dlsym(RTLD_DEFAULT, "ompi_ftmpi_enabled");
    return enabled && *enabled;
}

static bool wants_gpu_forwarding(void)
{
    enum { FORWARD, IGNORE };
    size_t choice = FORWARD;
    if (lmi_option(LMI_OPT_GPU, &choice) != LMNGR_OK)
        lmi_warn("%s", lmngr_last_error());
    return choice == FORWARD && dropin_host_may_see_gpu_memory();
}

/* Gives DROPIN_HANDLED, or else a reason with the details in lmngr_last_error(). All ranks fare alike. */
static enum dropin_reason make_world_team(void)
{
    if (dropin_rules_start(dropin_network_comm()) != LMNGR_OK)
        return DROPIN_START_FAILED;
    if (dropin_rules.forwarding == DROPIN_FORWARD_ALL)
        return DROPIN_TURNED_OFF;
    int here[] = {host_tolerates_faults(), wants_gpu_forwarding(), !dropin_settings.threaded};
    int anywhere[] = {1, 1, 1};
    DROPIN_HOST(Allreduce)(here, anywhere, LMI_COUNT(here), MPI_INT, MPI_MAX, dropin_network_comm());
#ifndef OPEN_MPI
    dropin_settings.progress_has_gaps = anywhere[2];
#endif
    if (anywhere[0])
        return LMI_FAIL(DROPIN_FAULT_TOLERANCE, "this MPI's fault tolerance is on, and lmngr would not see a "
                                                "communicator being revoked");
    if (anywhere[1])
        return LMI_FAIL(DROPIN_GPU, "a rank has a GPU whose buffers this MPI may take; set LMNGR_GPU=ignore if every "
                                    "collective's buffers are in host memory");
    lmi_budget_share(2);
    struct dropin_team *team;
    if (dropin_team_make_world(&team) != LMNGR_OK || dropin_nodes_start(team->native) != LMNGR_OK)
        return DROPIN_START_FAILED;
    world_team = team;
    return DROPIN_HANDLED;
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
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    read_settings(rank);
    dropin_calling_host = true;
    enum dropin_reason reason = DROPIN_START_FAILED;
    network_is_open = dropin_network_open() == MPI_SUCCESS;
    if (network_is_open) {
        dropin_report_start(dropin_network_comm(), front_end);
        reason = make_world_team();
    }
    if (!world_team && reason != DROPIN_TURNED_OFF && rank == 0)
        explain_forwarding();
    if (network_is_open)
        dropin_types_start();
    dropin_comms_start(world_team, reason);
    dropin_calling_host = false;
    return world_team;
}

void dropin_stop(void)
{
    dropin_calling_host = true;
    if (network_is_open)
        dropin_report_finish(dropin_network_comm(), world_team ? world_team->native : NULL);
    dropin_comms_stop();
    dropin_teams_stop();
    dropin_nodes_stop();
    if (network_is_open) {
        dropin_types_stop();
        dropin_network_close();
    }
    dropin_calling_host = false;
}

static int call_stop(MPI_Comm comm, int key, void *stop, void *unused)
{
    (void)comm, (void)key, (void)unused;
    ((void (*)(void))stop)();
    return MPI_SUCCESS;
}

/* MPI_Finalize begins by deleting MPI_COMM_SELF's attributes, the oldest last. */
void dropin_at_finalize(void (*stop)(void))
{
    int key;
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_stop, &key, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, key, (void *)stop);
    PMPI_Comm_free_keyval(&key);
}
