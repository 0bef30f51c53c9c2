#include "hosts/mpi/datatype.h"

#include "hosts/mpi/network.h"
#include <pthread.h>

/* Beside dropin_types. These last until MPI_Finalize, so their users count no references. */
static struct dropin_layout *predefined_layouts[DROPIN_TYPE_SLOTS];

/* Any other type keeps its layout as an attribute. The lock keeps two threads from both setting it. */
static int layout_key;
static pthread_mutex_t decoding = PTHREAD_MUTEX_INITIALIZER;

static int release_layout(MPI_Datatype handle, int key, void *layout, void *unused)
{
    (void)handle, (void)key, (void)unused;
    dropin_layout_release(layout);
    return MPI_SUCCESS;
}

void dropin_types_start(void)
{
    dropin_predefined_start();
    for (size_t slot = 0; slot < DROPIN_TYPE_SLOTS; slot++)
        if (dropin_types[slot].handle)
            dropin_type_decode(dropin_types[slot].handle, &predefined_layouts[slot]);
    PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, release_layout, &layout_key, NULL);
}

void dropin_types_stop(void)
{
    PMPI_Type_free_keyval(&layout_key);
    for (size_t slot = 0; slot < DROPIN_TYPE_SLOTS; slot++) {
        dropin_layout_release(predefined_layouts[slot]);
        predefined_layouts[slot] = NULL;
    }
}

static struct dropin_layout *predefined_layout(MPI_Datatype handle)
{
    return predefined_layouts[dropin_type_find(handle) - dropin_types];
}

int dropin_type_check(MPI_Datatype handle)
{
    if (dropin_type_find(handle)->handle)
        return MPI_SUCCESS;
    if (handle == MPI_DATATYPE_NULL || !handle)
        return LMI_FAIL(MPI_ERR_TYPE, "the datatype is MPI_DATATYPE_NULL");
    /* MPI has no query for this, but packing nothing checks it, and errors on the private communicator return. */
    char from = 0, to;
    int position = 0;
    if (PMPI_Pack(&from, 0, handle, &to, 1, &position, dropin_network_comm()) != MPI_SUCCESS)
        return LMI_FAIL(MPI_ERR_TYPE, "the datatype is invalid or not committed; call MPI_Type_commit first");
    return MPI_SUCCESS;
}

static bool find_attached(MPI_Datatype handle, struct dropin_layout **layout)
{
    int found = 0;
    return PMPI_Type_get_attr(handle, layout_key, layout, &found) == MPI_SUCCESS && found;
}

static int attach_layout(MPI_Datatype handle, struct dropin_layout **layout)
{
    int error = MPI_SUCCESS;
    pthread_mutex_lock(&decoding);
    if (!find_attached(handle, layout) && (error = dropin_type_decode(handle, layout)) == MPI_SUCCESS)
        PMPI_Type_set_attr(handle, layout_key, *layout);
    pthread_mutex_unlock(&decoding);
    return error;
}

int dropin_type_get(MPI_Datatype handle, struct dropin_layout **layout)
{
    if ((*layout = predefined_layout(handle)))
        return MPI_SUCCESS;
    struct dropin_layout *attached = NULL;
    int error = dropin_type_check(handle);
    if (error == MPI_SUCCESS && !find_attached(handle, &attached))
        error = attach_layout(handle, &attached);
    if (error == MPI_SUCCESS)
        *layout = dropin_layout_retain(attached);
    return error;
}

void dropin_type_put(MPI_Datatype handle, struct dropin_layout *layout)
{
    if (layout && layout != predefined_layout(handle))
        dropin_layout_release(layout);
}
