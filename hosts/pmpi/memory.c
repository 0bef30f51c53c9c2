#include "hosts/pmpi/memory.h"

#include "hosts/pmpi/export.h"
#include "lmngr/rcache/wrappers.h"
#include <lmngr/mpool.h>
#include <pthread.h>
#include <stdlib.h>

LMI_DEFINE_WRAPPERS(lmi_pages_replaced)

static bool started;

/* Made at the first allocation and never destroyed, since a program may use its memory after MPI_Finalize. */
static lmngr_allocator *_Atomic allocator;

void dropin_memory_start(void)
{
    started = true;
}

static void make_allocator(void)
{
    lmngr_allocator_params params = {.struct_size = sizeof params, .flags = LMNGR_ALLOCATOR_LAZY};
    lmngr_mpool *shared;
    lmngr_allocator *made;
    if (lmngr_mpool_open() == LMNGR_OK && lmngr_mpool_create("shared", NULL, &shared) == LMNGR_OK &&
        lmngr_allocator_create(shared, &params, &made) == LMNGR_OK)
        allocator = made;
}

/* False if the program asks for what only the host can give or judge. */
static bool read_hints(MPI_Info info, size_t *alignment)
{
    int keys = 0, found = 0;
    if (info == MPI_INFO_NULL)
        return true;
    if (!info || PMPI_Info_get_nkeys(info, &keys) != MPI_SUCCESS)
        return false;
    char value[32], *end = value;
    PMPI_Info_get(info, "mpi_minimum_memory_alignment", sizeof value - 1, value, &found);
    if (found)
        *alignment = strtoull(value, &end, 10);
    return found ? keys == 1 && *end == '\0' : keys == 0;
}

LMI_SHARED int PMPI_Alloc_mem(MPI_Aint size, MPI_Info info, void *baseptr)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t alignment = 0;
    if (started && size > 0 && baseptr && read_hints(info, &alignment)) {
        pthread_once(&once, make_allocator);
        if (allocator && lmngr_mem_alloc(allocator, (size_t)size, alignment, baseptr) == LMNGR_OK)
            return MPI_SUCCESS;
    }
    return DROPIN_HOST(Alloc_mem)(size, info, baseptr);
}
DROPIN_EXPORT(Alloc_mem);

LMI_SHARED int PMPI_Free_mem(void *base)
{
    lmngr_status status = allocator && base ? lmngr_mem_free(allocator, base) : LMNGR_ERR_NOT_FOUND;
    if (status == LMNGR_ERR_NOT_FOUND)
        return DROPIN_HOST(Free_mem)(base);
    if (status == LMNGR_OK)
        return MPI_SUCCESS;
    lmi_warn("MPI_Free_mem: %s", lmngr_last_error());
    PMPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_BASE);
    return MPI_ERR_BASE;
}
DROPIN_EXPORT(Free_mem);
