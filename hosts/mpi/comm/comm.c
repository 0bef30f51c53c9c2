#include "hosts/mpi/comm/comm.h"

#include "hosts/mpi/comm/nodes.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

static struct dropin_comm world, self = {.next = &world};

static struct {
    atomic_bool running;
    enum dropin_reason reason; /* while not running */
    MPI_Group world_group;
    pthread_mutex_t lock; /* guards the lists */
    struct dropin_comm *all, *idle;
} comms = {.reason = DROPIN_NO_WORLD, .lock = PTHREAD_MUTEX_INITIALIZER, .all = &self};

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

static void clear(struct dropin_comm *comm)
{
    atomic_store_explicit(&comm->handle, 0, memory_order_relaxed);
    if (comm->team) {
        comm->team->topology = comm->topology;
        dropin_team_release(comm->team);
    } else {
        free(comm->topology);
    }
    free(comm->world_ranks);
    size_t kept = offsetof(struct dropin_comm, native);
    memset((char *)comm + kept, 0, sizeof *comm - kept);
}

void dropin_comm_release(struct dropin_comm *record)
{
    clear(record);
    pthread_mutex_lock(&comms.lock);
    record->next_idle = comms.idle;
    comms.idle = record;
    pthread_mutex_unlock(&comms.lock);
    /* Open MPI may end a component's communicator inside its progress, and so inside one of our waits. */
#ifndef DROPIN_COMPONENT
    dropin_free_deferred();
#endif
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
    int likeness = MPI_IDENT, *own = ranks + size;
    for (int i = 0; i < size; i++)
        ranks[i] = own[i] = i;
    PMPI_Comm_group(handle, &group);
    if (handle != MPI_COMM_WORLD)
        PMPI_Group_compare(group, comms.world_group, &likeness);
    if (likeness != MPI_IDENT)
        PMPI_Group_translate_ranks(group, size, own, comms.world_group, ranks);
    PMPI_Group_free(&group);
    for (int i = 0; i < size; i++)
        if (ranks[i] == MPI_UNDEFINED)
            return false;
    return true;
}

static int out_of_memory(void)
{
    return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory to keep track of a communicator");
}

int dropin_comm_survey(struct dropin_comm *comm)
{
    if (comm->world_ranks)
        return MPI_SUCCESS;
    if (!(comm->world_ranks = calloc(2 * (size_t)comm->size, sizeof(int))))
        return out_of_memory();
    if (find_world_ranks(comm->handle, comm->size, comm->world_ranks))
        comm->nodes = dropin_nodes_count(comm->world_ranks, comm->size, comm->world_ranks + comm->size);
    else
        comm->reason = DROPIN_SPAWNED;
    return MPI_SUCCESS;
}

static void describe(MPI_Comm handle, struct dropin_comm *comm)
{
    int inter;
    PMPI_Comm_rank(handle, &comm->rank);
    PMPI_Comm_size(handle, &comm->size);
    PMPI_Comm_test_inter(handle, &inter);
    comm->reason = inter ? DROPIN_INTERCOMM : comm->size > world.size ? DROPIN_SPAWNED : DROPIN_HANDLED;
    /* A lone rank's team waits for nobody, and costs little. */
    comm->grown = comm->size == 1 || comm == &world;
}

static int attach_record(MPI_Comm handle, struct dropin_comm **record)
{
    struct dropin_comm *comm = take_record();
    if (!comm)
        return out_of_memory();
    describe(handle, comm);
    if (!dropin_front_attach(handle, comm)) {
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
    if (!comms.running)
        return dropin_forward(call, comms.reason);
    if (!world.team)
        return dropin_forward(call, world.reason);
    if (handle == MPI_COMM_NULL || !handle)
        return dropin_forward(call, DROPIN_NULL_COMM);
    /* These two are not attached, since callbacks that MPI_Finalize runs may still use them. */
    if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) {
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

void dropin_comms_start(struct dropin_team *team, enum dropin_reason reason)
{
    describe(MPI_COMM_WORLD, &world);
    describe(MPI_COMM_SELF, &self);
    world.team = team;
    if (!team)
        world.reason = reason;
    PMPI_Comm_group(MPI_COMM_WORLD, &comms.world_group);
    comms.running = true;
}

bool dropin_comms_are_running(void)
{
    return comms.running;
}

void dropin_comms_stop(void)
{
    comms.running = false;
    for (struct dropin_comm *comm = comms.all; comm; comm = comm->next)
        clear(comm);
    PMPI_Group_free(&comms.world_group);
}

void dropin_stand_aside(void)
{
    comms.reason = DROPIN_START_FAILED;
}
