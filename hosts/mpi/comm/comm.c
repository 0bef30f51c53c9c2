#include "hosts/mpi/comm/comm.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

static struct dropin_comm world, self = {.next = &world};

static struct {
    atomic_bool running;
    enum dropin_reason reason; /* while not running */
    pthread_mutex_t lock;      /* guards the lists */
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
    dropin_members_release(comm->members);
    size_t kept = offsetof(struct dropin_comm, native);
    memset((char *)comm + kept, 0, sizeof *comm - kept);
}

void dropin_comm_release(struct dropin_comm *record)
{
    if (record == &world || record == &self)
        return;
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

struct dropin_comm *dropin_comm_remember(MPI_Comm handle, struct dropin_comm *comm)
{
    /* Both releases pair with dropin_comm_cached(). */
    atomic_store_explicit(&comm->handle, handle, memory_order_release);
    atomic_store_explicit(&dropin_comm_cache[dropin_handle_hash((uintptr_t)handle, DROPIN_COMM_CACHE_BITS)], comm,
                          memory_order_release);
    return comm;
}

static int out_of_memory(void)
{
    return LMI_FAIL(MPI_ERR_NO_MEM, "there is no memory to keep track of a communicator");
}

int dropin_comm_survey(struct dropin_comm *comm)
{
    if (comm->members || comm->reason != DROPIN_HANDLED)
        return MPI_SUCCESS;
    struct dropin_members *members = dropin_members_create(comm->size);
    if (!members)
        return out_of_memory();
    if (dropin_front_find_members(comm->handle, comm->size, members->ranks)) {
        dropin_members_count_nodes(members);
        comm->members = members;
    } else {
        dropin_members_release(members);
        comm->reason = DROPIN_SPAWNED;
    }
    return MPI_SUCCESS;
}

int dropin_comm_exchange_team(struct dropin_comm *comm)
{
    lmngr_status status = dropin_team_exchange(comm->handle, comm->members, &comm->team);
    if (status == LMNGR_OK || status == LMNGR_ERR_TIMEOUT)
        return status;
    dropin_report_note(lmngr_last_error());
    comm->reason = DROPIN_NO_TEAM;
    return MPI_SUCCESS;
}

struct dropin_comm *dropin_comm_duplicate(struct dropin_comm *parent)
{
    uint64_t number = dropin_comm_next_number(parent);
    struct dropin_comm *comm = take_record();
    if (!comm)
        return NULL;
    comm->rank = parent->rank;
    comm->size = parent->size;
    comm->reason = parent->reason == DROPIN_NO_TEAM ? DROPIN_HANDLED : parent->reason;
    comm->members = dropin_members_retain(parent->members);
    comm->number = number;
    return comm;
}

static void describe(MPI_Comm handle, struct dropin_comm *comm)
{
    int inter;
    PMPI_Comm_rank(handle, &comm->rank);
    PMPI_Comm_size(handle, &comm->size);
    PMPI_Comm_test_inter(handle, &inter);
    comm->reason = inter ? DROPIN_INTERCOMM : comm->size > world.size ? DROPIN_SPAWNED : DROPIN_HANDLED;
}

int dropin_comm_attach(MPI_Comm handle, struct dropin_comm **record)
{
    struct dropin_comm *comm = take_record();
    if (!comm)
        return out_of_memory();
    describe(handle, comm);
    if (!dropin_front_attach(handle, comm)) {
        dropin_comm_release(comm);
        return out_of_memory();
    }
    *record = dropin_comm_remember(handle, comm);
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
    /* These two last until lmngr stops, since callbacks that MPI_Finalize runs may still use them. */
    if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) {
        *comm = dropin_comm_remember(handle, handle == MPI_COMM_WORLD ? &world : &self);
        return MPI_SUCCESS;
    }
    enum dropin_reason reason = dropin_front_recall(handle, comm);
    if (reason != DROPIN_HANDLED)
        return dropin_forward(call, reason);
    if (!*comm)
        return dropin_comm_attach(handle, comm);
    dropin_comm_remember(handle, *comm);
    return MPI_SUCCESS;
}

void dropin_comms_start(struct dropin_team *team, enum dropin_reason reason)
{
    describe(MPI_COMM_WORLD, &world);
    describe(MPI_COMM_SELF, &self);
    world.number = 1;
    self.number = 2;
    world.team = team;
    if (!team)
        world.reason = reason;
    else
        dropin_comm_survey(dropin_comm_remember(MPI_COMM_WORLD, &world)); /* for its duplicates to share */
    comms.running = true;
}

bool dropin_comms_are_running(void)
{
    return comms.running;
}

bool dropin_comms_have_teams(void)
{
    return comms.running && world.team;
}

void dropin_comms_stop(void)
{
    comms.running = false;
    for (struct dropin_comm *comm = comms.all; comm; comm = comm->next)
        clear(comm);
}

void dropin_stand_aside(void)
{
    comms.reason = DROPIN_START_FAILED;
}
