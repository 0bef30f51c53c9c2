#include "coll/mpi/datatype.h"

#include "coll/mpi/network.h"
#include <pthread.h>

/* Beside coll_types. These last until MPI_Finalize, so their users count no references. */
static struct coll_layout *predefined_layouts[COLL_TYPE_SLOTS];

/* Any other type keeps its layout as an attribute. The lock keeps two threads from both setting it. */
static int layout_key;
static pthread_mutex_t decoding = PTHREAD_MUTEX_INITIALIZER;

static int release_layout(MPI_Datatype handle, int key, void *layout, void *unused)
{
    (void)handle, (void)key, (void)unused;
    coll_layout_release(layout);
    return MPI_SUCCESS;
}

void coll_types_start(void)
{
    coll_predefined_start();
    for (size_t slot = 0; slot < COLL_TYPE_SLOTS; slot++)
        if (coll_types[slot].handle)
            coll_type_decode(coll_types[slot].handle, &predefined_layouts[slot]);
    PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, release_layout, &layout_key, NULL);
}

void coll_types_stop(void)
{
    PMPI_Type_free_keyval(&layout_key);
    for (size_t slot = 0; slot < COLL_TYPE_SLOTS; slot++) {
        coll_layout_release(predefined_layouts[slot]);
        predefined_layouts[slot] = NULL;
    }
}

static struct coll_layout *predefined_layout(MPI_Datatype handle)
{
    return predefined_layouts[coll_type_find(handle) - coll_types];
}

/* MPI has no query for this, but packing nothing checks it, and errors on the private communicator return. */
static bool is_committed(MPI_Datatype handle)
{
    char from = 0, to;
    int position = 0;
    return PMPI_Pack(&from, 0, handle, &to, 1, &position, coll_network_comm()) == MPI_SUCCESS;
}

static bool find_attached(MPI_Datatype handle, struct coll_layout **layout)
{
    int found = 0;
    return PMPI_Type_get_attr(handle, layout_key, layout, &found) == MPI_SUCCESS && found;
}

static int attach_layout(MPI_Datatype handle, struct coll_layout **layout)
{
    if (!is_committed(handle))
        return LMI_FAIL(MPI_ERR_TYPE, "the datatype is not committed; call MPI_Type_commit first");
    int error = MPI_SUCCESS;
    pthread_mutex_lock(&decoding);
    if (!find_attached(handle, layout) && (error = coll_type_decode(handle, layout)) == MPI_SUCCESS)
        PMPI_Type_set_attr(handle, layout_key, *layout);
    pthread_mutex_unlock(&decoding);
    return error;
}

int coll_type_get(MPI_Datatype handle, struct coll_layout **layout)
{
    if ((*layout = predefined_layout(handle)))
        return MPI_SUCCESS;
    if (handle == MPI_DATATYPE_NULL || !handle)
        return LMI_FAIL(MPI_ERR_TYPE, "the datatype is MPI_DATATYPE_NULL");
    struct coll_layout *attached;
    int error = find_attached(handle, &attached) ? MPI_SUCCESS : attach_layout(handle, &attached);
    if (error == MPI_SUCCESS)
        *layout = coll_layout_retain(attached);
    return error;
}

void coll_type_put(MPI_Datatype handle, struct coll_layout *layout)
{
    if (layout && layout != predefined_layout(handle))
        coll_layout_release(layout);
}
