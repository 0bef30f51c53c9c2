#include "hosts/pmpi/comm.h"

#include "hosts/pmpi/export.h"
#include "hosts/pmpi/progress.h"

static int record_key = MPI_KEYVAL_INVALID;

static _Thread_local MPI_Comm duplicated;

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

static int copy_record(MPI_Comm handle, int key, void *unused, void *parent, void *copy, int *is_copied)
{
    (void)key, (void)unused;
    if (!(*is_copied = handle == duplicated))
        return MPI_SUCCESS;
    return (*(struct dropin_comm **)copy = dropin_comm_duplicate(parent)) ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

void dropin_attributes_start(void)
{
    PMPI_Comm_create_keyval(copy_record, release_record, &record_key, NULL);
}

void dropin_attributes_begin_duplicate(MPI_Comm parent)
{
    if (!dropin_comms_have_teams())
        return;
    struct dropin_comm *record;
    if ((parent == MPI_COMM_WORLD || parent == MPI_COMM_SELF) &&
        dropin_comm_find(&(struct dropin_call){.comm = parent}, &record) == MPI_SUCCESS)
        dropin_front_attach(parent, record);
    duplicated = parent;
}

void dropin_attributes_end_duplicate(void)
{
    duplicated = 0;
}

enum dropin_reason dropin_front_recall(MPI_Comm handle, struct dropin_comm **record)
{
    for (const struct freeing *frame = freeing; frame; frame = frame->outer)
        if (frame->handle == handle)
            return DROPIN_BEING_FREED;
    int found;
    if (PMPI_Comm_get_attr(handle, record_key, record, &found) != MPI_SUCCESS)
        return DROPIN_NULL_COMM;
    if (!found)
        *record = NULL;
    return DROPIN_HANDLED;
}

bool dropin_front_attach(MPI_Comm handle, struct dropin_comm *record)
{
    return PMPI_Comm_set_attr(handle, record_key, record) == MPI_SUCCESS;
}

/* This takes Open MPI a time that grows as the product of the two groups' sizes. */
bool dropin_front_find_members(MPI_Comm handle, int size, int *ranks)
{
    int *own = ranks + size;
    for (int i = 0; i < size; i++)
        ranks[i] = own[i] = i;
    if (handle == MPI_COMM_WORLD)
        return true;
    MPI_Group group, world;
    PMPI_Comm_group(handle, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    if (group != world)
        PMPI_Group_translate_ranks(group, size, own, world, ranks);
    PMPI_Group_free(&world);
    PMPI_Group_free(&group);
    for (int i = 0; i < size; i++)
        if (ranks[i] == MPI_UNDEFINED)
            return false;
    return true;
}

/* The program's own attribute callbacks may call collectives on the dying communicator, before or after ours has run,
 * and in an order that differs between ranks. So every rank lets go of the team first, and forwards those calls. */
static int free_with(int (*host_free)(MPI_Comm *), MPI_Comm *handle)
{
    if (!handle || !*handle || *handle == MPI_COMM_NULL || record_key == MPI_KEYVAL_INVALID ||
        *handle == MPI_COMM_WORLD || *handle == MPI_COMM_SELF)
        return host_free(handle);
    void *record;
    int found, code = PMPI_Comm_get_attr(*handle, record_key, &record, &found);
    if (code != MPI_SUCCESS)
        return code;
    if (found)
        PMPI_Comm_delete_attr(*handle, record_key);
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
