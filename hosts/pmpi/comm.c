#include "hosts/pmpi/comm.h"

#include "hosts/pmpi/export.h"
#include "hosts/pmpi/progress.h"
#include <pthread.h>

static struct {
    int record_key, session_key;
    pthread_mutex_t lock; /* guards the making of session_key */
} comms = {MPI_KEYVAL_INVALID, MPI_KEYVAL_INVALID, PTHREAD_MUTEX_INITIALIZER};

/* The communicators that this thread is freeing, innermost first: an attribute's callback may free another. */
static _Thread_local struct freeing {
    MPI_Comm handle;
    struct freeing *outer;
} * freeing;

static int release_record(MPI_Comm handle, int key, void *record, void *unused)
{
    (void)handle, (void)key, (void)unused;
    dropin_comm_release(record);
    return MPI_SUCCESS;
}

void dropin_attributes_start(void)
{
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, release_record, &comms.record_key, NULL);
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

enum dropin_reason dropin_front_recall(MPI_Comm handle, struct dropin_comm **record)
{
    for (const struct freeing *frame = freeing; frame; frame = frame->outer)
        if (frame->handle == handle)
            return DROPIN_BEING_FREED;
    int found;
    if (PMPI_Comm_get_attr(handle, comms.record_key, record, &found) != MPI_SUCCESS)
        return DROPIN_NULL_COMM;
    if (found)
        return DROPIN_HANDLED;
    *record = NULL;
    return is_from_session(handle) ? DROPIN_SESSION : DROPIN_HANDLED;
}

bool dropin_front_attach(MPI_Comm handle, struct dropin_comm *record)
{
    return PMPI_Comm_set_attr(handle, comms.record_key, record) == MPI_SUCCESS;
}

/* The program's own attribute callbacks may call collectives on the dying communicator, before or after ours has run,
 * and in an order that differs between ranks. So every rank lets go of the team first, and forwards those calls. */
static int free_with(int (*host_free)(MPI_Comm *), MPI_Comm *handle)
{
    if (!handle || !*handle || *handle == MPI_COMM_NULL || comms.record_key == MPI_KEYVAL_INVALID ||
        *handle == MPI_COMM_WORLD || *handle == MPI_COMM_SELF)
        return host_free(handle);
    void *record;
    int found, code = PMPI_Comm_get_attr(*handle, comms.record_key, &record, &found);
    if (code != MPI_SUCCESS)
        return code;
    if (found)
        PMPI_Comm_delete_attr(*handle, comms.record_key);
    struct freeing frame = {*handle, freeing};
    freeing = &frame;
    code = DROPIN_BLOCK_IN_HOST(host_free(handle));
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
    dropin_report_choose(rank == 0);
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
    int code = DROPIN_BLOCK_IN_HOST(DROPIN_HOST(Comm_create_from_group)(group, stringtag, info, errhandler, newcomm));
    if (code == MPI_SUCCESS && *newcomm != MPI_COMM_NULL)
        mark_session(*newcomm);
    return code;
}
DROPIN_EXPORT(Comm_create_from_group);
#endif
