#include "hosts/mpi/comm.h"

#include "hosts/mpi/call.h"
#include "hosts/mpi/network.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

static struct dropin_comm world, self = {.next = &world};
static enum dropin_reason reason_for_no_world = DROPIN_NO_WORLD;

static struct {
    enum { NOT_STARTED, RUNNING, STOPPED } _Atomic phase;
    MPI_Group world_group;
    pthread_mutex_t lock; /* guards the lists */
    struct dropin_comm *all, *idle;
} comms = {.lock = PTHREAD_MUTEX_INITIALIZER, .all = &self};

static struct dropin_comm *take_record(void)
{
    pthread_mutex_lock(&comms.lock);
    struct dropin_comm *comm = comms.idle;
    if (comm) {
        comms.idle = comm->next_idle;
    } else if ((comm = aligned_alloc(LMI_CACHE_LINE, sizeof *comm))) {
        memset(comm, 0, sizeof *comm);
        comm->next = comms.all;
        comms.all = comm;
    }
    pthread_mutex_unlock(&comms.lock);
    return comm;
}

static void drop_team(struct dropin_comm *comm)
{
    atomic_store_explicit(&comm->handle, 0, memory_order_relaxed);
    if (comm->team)
        lmcoll_team_destroy(comm->team);
    comm->team = NULL;
    comm->direct = 0;
    free(comm->world_ranks);
    comm->world_ranks = NULL;
}

void dropin_comm_release(struct dropin_comm *comm)
{
    drop_team(comm);
    pthread_mutex_lock(&comms.lock);
    comm->next_idle = comms.idle;
    comms.idle = comm;
    pthread_mutex_unlock(&comms.lock);
}

static struct dropin_comm *remember(MPI_Comm handle, struct dropin_comm *comm)
{
    /* Both releases pair with dropin_comm_cached(). */
    atomic_store_explicit(&comm->handle, handle, memory_order_release);
    atomic_store_explicit(&dropin_comm_cache[dropin_handle_hash((uintptr_t)handle, DROPIN_COMM_CACHE_BITS)], comm,
                          memory_order_release);
    return comm;
}

/* Fills the first `size` of `ranks` with ranks in the world, using the next `size` as scratch. If any member is from
 * another world then every member sees such a one, so all get the same answer. */
static bool find_world_ranks(MPI_Comm handle, int size, int *ranks)
{
    MPI_Group group;
    int likeness, *own = ranks + size;
    for (int i = 0; i < size; i++)
        ranks[i] = own[i] = i;
    PMPI_Comm_group(handle, &group);
    PMPI_Group_compare(group, comms.world_group, &likeness);
    if (likeness != MPI_IDENT)
        PMPI_Group_translate_ranks(group, size, own, comms.world_group, ranks);
    PMPI_Group_free(&group);
    for (int i = 0; i < size; i++)
        if (ranks[i] == MPI_UNDEFINED)
            return false;
    return true;
}

static bool is_intercomm(MPI_Comm handle)
{
    int inter;
    PMPI_Comm_test_inter(handle, &inter);
    return inter;
}

/* Leaves either the ranks for a team or a reason, alike on all ranks. False if memory ran out. */
static bool classify(MPI_Comm handle, struct dropin_comm *comm)
{
    PMPI_Comm_rank(handle, &comm->rank);
    PMPI_Comm_size(handle, &comm->size);
    comm->world_ranks = NULL;
    int *ranks = calloc(2 * (size_t)comm->size, sizeof *ranks);
    if (!ranks)
        return false;
    if (is_intercomm(handle))
        comm->reason = DROPIN_INTERCOMM;
    else if (!find_world_ranks(handle, comm->size, ranks))
        comm->reason = DROPIN_SPAWNED;
    else
        comm->world_ranks = ranks;
    if (!comm->world_ranks)
        free(ranks);
    return true;
}

bool dropin_comm_join(struct dropin_comm *comm)
{
    if (LMI_LIKELY(!comm->world_ranks))
        return comm->team;
    MPI_Comm handle = comm->handle;
    lmcoll_bootstrap bootstrap = dropin_network_bootstrap(&handle);
    if (lmcoll_team_create_subset(world.team, comm->world_ranks, comm->size, &bootstrap, &comm->team) != LMNGR_OK) {
        comm->reason = DROPIN_NO_TEAM;
        dropin_report_note(lmngr_last_error());
    }
    free(comm->world_ranks);
    comm->world_ranks = NULL;
    comm->direct = comm->team ? UINT32_MAX : 0;
    return comm->team;
}

static int out_of_memory(void)
{
    return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory to keep track of a communicator");
}

static int attach_record(MPI_Comm handle, struct dropin_comm **record)
{
    struct dropin_comm *comm = take_record();
    if (!comm)
        return out_of_memory();
    if (!classify(handle, comm) || !dropin_front_attach(handle, comm)) {
        dropin_comm_release(comm);
        return out_of_memory();
    }
    *record = remember(handle, comm);
    return MPI_SUCCESS;
}

int dropin_comm_find(struct dropin_call *call, struct dropin_comm **comm)
{
    MPI_Comm handle = call->comm;
    if (dropin_calling_host)
        return dropin_forward(call, DROPIN_OWN_CALL);
    if ((*comm = dropin_comm_cached(handle)))
        return MPI_SUCCESS;
    if (comms.phase != RUNNING)
        return dropin_forward(call, reason_for_no_world);
    if (!world.team)
        return dropin_forward(call, world.reason);
    if (handle == MPI_COMM_NULL || !handle)
        return dropin_forward(call, DROPIN_NULL_COMM);
    /* These two are not attached, since callbacks that MPI_Finalize runs may still use them. */
    if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) {
        if (handle == MPI_COMM_SELF && !self.handle && !classify(handle, &self))
            return out_of_memory();
        *comm = remember(handle, handle == MPI_COMM_WORLD ? &world : &self);
        return MPI_SUCCESS;
    }
    enum dropin_reason reason = dropin_front_recall(handle, comm);
    if (reason != DROPIN_HANDLED)
        return dropin_forward(call, reason);
    if (!*comm)
        return attach_record(handle, comm);
    remember(handle, *comm);
    return MPI_SUCCESS;
}

void dropin_comms_start(lmcoll_team *team, enum dropin_reason reason)
{
    world.team = team;
    world.direct = team ? UINT32_MAX : 0;
    world.reason = reason;
    PMPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &world.size);
    PMPI_Comm_group(MPI_COMM_WORLD, &comms.world_group);
    comms.phase = RUNNING;
}

void dropin_comms_stop(void)
{
    comms.phase = STOPPED;
    for (struct dropin_comm *comm = comms.all; comm; comm = comm->next)
        drop_team(comm);
    PMPI_Group_free(&comms.world_group);
}

void dropin_stand_aside(void)
{
    reason_for_no_world = DROPIN_START_FAILED;
}
