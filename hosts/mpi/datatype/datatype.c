#include "hosts/mpi/datatype/datatype.h"

#include "hosts/mpi/base/network.h"

/* Beside dropin_types. These are never freed, since the layouts of types that outlive MPI_Finalize refer to them. */
static struct dropin_layout *predefined_layouts[DROPIN_TYPE_SLOTS];

/* Any other type may keep its layout as an attribute, which only the thread that has set the flag attaches. */
static int layout_key;
static atomic_flag attaching = ATOMIC_FLAG_INIT;

/* How many types with each hash have one, since asking a host for an attribute is slow. */
enum { ATTACHED_BITS = 10 };
static atomic_uint attached_counts[1 << ATTACHED_BITS];

static atomic_uint *attached_count(MPI_Datatype handle)
{
    return &attached_counts[dropin_handle_hash((uintptr_t)handle, ATTACHED_BITS)];
}

static int release_layout(MPI_Datatype handle, int key, void *layout, void *unused)
{
    (void)key, (void)unused;
    --*attached_count(handle);
    dropin_layout_release(layout);
    return MPI_SUCCESS;
}

void dropin_types_start(void)
{
    dropin_predefined_start();
    for (size_t slot = 0; slot < DROPIN_TYPE_SLOTS; slot++)
        if (dropin_types[slot].handle &&
            dropin_type_decode(dropin_types[slot].handle, &predefined_layouts[slot]) == MPI_SUCCESS)
            predefined_layouts[slot]->is_permanent = true;
    PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, release_layout, &layout_key, NULL);
}

void dropin_types_stop(void)
{
    PMPI_Type_free_keyval(&layout_key);
}

struct dropin_layout *dropin_type_predefined_layout(MPI_Datatype handle)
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
    return *attached_count(handle) > 0 && PMPI_Type_get_attr(handle, layout_key, layout, &found) == MPI_SUCCESS &&
           found;
}

/* Attaching costs a host more than decoding a simple type does, and many types are used only once. One that is kept
 * gets its turn soon, whatever the program's own period. */
static bool is_worth_attaching(const struct dropin_layout *layout)
{
    enum { SIMPLE_WEIGHT = 16, PERIOD = 61 };
    static _Thread_local unsigned decoded;
    return layout->weight > SIMPLE_WEIGHT || ++decoded % PERIOD == 0;
}

static void attach(MPI_Datatype handle, struct dropin_layout *layout)
{
    if (atomic_flag_test_and_set(&attaching))
        return;
    struct dropin_layout *attached;
    if (!find_attached(handle, &attached)) {
        ++*attached_count(handle);
        PMPI_Type_set_attr(handle, layout_key, dropin_layout_retain(layout));
    }
    atomic_flag_clear(&attaching);
}

int dropin_type_get(MPI_Datatype handle, struct dropin_layout **layout)
{
    if ((*layout = dropin_type_predefined_layout(handle)))
        return MPI_SUCCESS;
    int error = dropin_type_check(handle);
    if (error != MPI_SUCCESS)
        return error;
    struct dropin_layout *attached;
    if (find_attached(handle, &attached))
        *layout = dropin_layout_retain(attached);
    else if ((error = dropin_type_decode(handle, layout)) == MPI_SUCCESS && is_worth_attaching(*layout))
        attach(handle, *layout);
    return error;
}
