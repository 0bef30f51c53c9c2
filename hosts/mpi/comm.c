#include "hosts/mpi/comm.h"

#include "hosts/mpi/network.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct dropin_comm *_Atomic dropin_comm_cache[1 << DROPIN_COMM_CACHE_BITS];

static struct dropin_comm world, self = {.next = &world};
static struct dropin_comm no_world = {.reason = DROPIN_NO_WORLD}, null_comm = {.reason = DROPIN_NULL_COMM};
static struct dropin_comm being_freed = {.reason = DROPIN_BEING_FREED};

static struct {
    enum { NOT_STARTED, RUNNING, STOPPED } _Atomic phase;
    MPI_Group world_group;
    int record_key, session_key;
    pthread_mutex_t lock; /* guards the lists and the making of session_key */
    struct dropin_comm *all, *idle;
} comms = {.session_key = MPI_KEYVAL_INVALID, .lock = PTHREAD_MUTEX_INITIALIZER, .all = &self};

/* The communicators that this thread is freeing, innermost first: an attribute's callback may free another. */
static _Thread_local struct freeing {
    MPI_Comm handle;
    struct freeing *outer;
} * freeing;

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
    free(comm->world_ranks);
    comm->world_ranks = NULL;
}

/* The attribute's callback, which runs before the host can give the handle to another communicator. */
static int release_record(MPI_Comm handle, int key, void *record, void *unused)
{
    (void)handle, (void)key, (void)unused;
    struct dropin_comm *comm = record;
    drop_team(comm);
    pthread_mutex_lock(&comms.lock);
    comm->next_idle = comms.idle;
    comms.idle = comm;
    pthread_mutex_unlock(&comms.lock);
    return MPI_SUCCESS;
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

static bool is_from_session(MPI_Comm handle)
{
    pthread_mutex_lock(&comms.lock);
    int key = comms.session_key, found = 0;
    pthread_mutex_unlock(&comms.lock);
    void *value;
    if (key != MPI_KEYVAL_INVALID)
        PMPI_Comm_get_attr(handle, key, &value, &found);
    return found;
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
    else if (is_from_session(handle))
        comm->reason = DROPIN_SESSION;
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
    return comm->team;
}

static int out_of_memory(MPI_Comm handle)
{
    lmi_warn("there is no memory to keep track of a communicator");
    PMPI_Comm_call_errhandler(handle, MPI_ERR_NO_MEM);
    return MPI_ERR_NO_MEM;
}

static int attach_record(MPI_Comm handle, struct dropin_comm **record)
{
    struct dropin_comm *comm = take_record();
    if (!comm)
        return out_of_memory(handle);
    int code = classify(handle, comm) ? PMPI_Comm_set_attr(handle, comms.record_key, comm) : out_of_memory(handle);
    if (code == MPI_SUCCESS)
        *record = remember(handle, comm);
    else
        release_record(handle, comms.record_key, comm, NULL);
    return code;
}

/* The record of a call that is forwarded whatever its communicator's own record says, or NULL. */
static struct dropin_comm *stand_in(MPI_Comm handle)
{
    if (comms.phase != RUNNING)
        return &no_world;
    if (!world.team)
        return &world;
    if (handle == MPI_COMM_NULL || !handle)
        return &null_comm;
    for (const struct freeing *frame = freeing; frame; frame = frame->outer)
        if (frame->handle == handle)
            return &being_freed;
    return NULL;
}

int dropin_comm_find(MPI_Comm handle, struct dropin_comm **comm)
{
    if ((*comm = dropin_comm_cached(handle)) || (*comm = stand_in(handle)))
        return MPI_SUCCESS;
    /* These two have no attribute, since callbacks that MPI_Finalize runs may still use them. */
    if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) {
        if (handle == MPI_COMM_SELF && !self.handle && !classify(handle, &self))
            return out_of_memory(handle);
        *comm = remember(handle, handle == MPI_COMM_WORLD ? &world : &self);
        return MPI_SUCCESS;
    }
    int found, code = PMPI_Comm_get_attr(handle, comms.record_key, comm, &found);
    if (code != MPI_SUCCESS)
        return code;
    if (!found)
        return attach_record(handle, comm);
    remember(handle, *comm);
    return MPI_SUCCESS;
}

void dropin_comms_start(lmcoll_team *team, enum dropin_reason reason)
{
    world.team = team;
    world.reason = reason;
    PMPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &world.size);
    PMPI_Comm_group(MPI_COMM_WORLD, &comms.world_group);
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, release_record, &comms.record_key, NULL);
    dropin_report_choose(world.rank == 0, true);
    comms.phase = RUNNING;
}

void dropin_comms_stop(void)
{
    comms.phase = STOPPED;
    uint64_t handled[DROPIN_COLLECTIVES] = {0};
    for (const struct dropin_comm *comm = comms.all; comm; comm = comm->next)
        for (size_t i = 0; i < DROPIN_COLLECTIVES; i++)
            handled[i] += comm->handled[i];
    dropin_report_print(world.team, handled);
    for (struct dropin_comm *comm = comms.all; comm; comm = comm->next)
        drop_team(comm);
    PMPI_Group_free(&comms.world_group);
    PMPI_Comm_free_keyval(&comms.record_key);
}

/* The program's own attribute callbacks may call collectives on the dying communicator, before or after ours has run,
 * and in an order that differs between ranks. So every rank lets go of the team first, and forwards those calls. */
static int free_with(int (*host_free)(MPI_Comm *), MPI_Comm *handle)
{
    if (!handle || stand_in(*handle) || *handle == MPI_COMM_WORLD || *handle == MPI_COMM_SELF)
        return host_free(handle);
    void *record;
    int found, code = PMPI_Comm_get_attr(*handle, comms.record_key, &record, &found);
    if (code != MPI_SUCCESS)
        return code;
    if (found)
        PMPI_Comm_delete_attr(*handle, comms.record_key);
    struct freeing frame = {*handle, freeing};
    freeing = &frame;
    code = host_free(handle);
    freeing = frame.outer;
    return code;
}

LMI_SHARED int PMPI_Comm_free(MPI_Comm *comm)
{
    return free_with(DROPIN_HOST(Comm_free), comm);
}
DROPIN_EXPORT(Comm_free);

LMI_SHARED int PMPI_Comm_disconnect(MPI_Comm *comm)
{
    return free_with(DROPIN_HOST(Comm_disconnect), comm);
}
DROPIN_EXPORT(Comm_disconnect);

#if DROPIN_HOST_HAS_SESSIONS
/* A session's communicators may be in use before MPI_Init and after MPI_Finalize, when there is no world team. */
static void mark_session(MPI_Comm handle)
{
    int rank;
    PMPI_Comm_rank(handle, &rank);
    dropin_report_choose(rank == 0, false);
    pthread_mutex_lock(&comms.lock);
    if (comms.session_key == MPI_KEYVAL_INVALID)
        PMPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, &comms.session_key, NULL);
    int key = comms.session_key;
    pthread_mutex_unlock(&comms.lock);
    PMPI_Comm_set_attr(handle, key, NULL);
}

LMI_SHARED int PMPI_Comm_create_from_group(MPI_Group group, const char *stringtag, MPI_Info info,
                                           MPI_Errhandler errhandler, MPI_Comm *newcomm)
{
    int code = DROPIN_HOST(Comm_create_from_group)(group, stringtag, info, errhandler, newcomm);
    if (code == MPI_SUCCESS && *newcomm != MPI_COMM_NULL && comms.phase != STOPPED)
        mark_session(*newcomm);
    return code;
}
DROPIN_EXPORT(Comm_create_from_group);

/* A program that uses only sessions never reaches MPI_Finalize. */
static __attribute__((destructor)) void report_sessions(void)
{
    if (comms.phase == NOT_STARTED)
        dropin_report_print(NULL, NULL);
}
#endif
