/* The two implementations under comparison, and proof that they are two. */
#include "bench.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct side ours, host;
int neighbors[2 * MOST_DIMENSIONS], neighbor_count;

static bool has_drop_in;
static uint64_t (*count_forwarded)(void);

/* The drop-in takes the PMPI_ names too, so only the host library's own handle leads past it. */
static void *open_host(void)
{
    Dl_info info;
    void *library = NULL;
    if (dladdr(dlsym(RTLD_DEFAULT, "PMPI_Get_library_version"), &info))
        library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        quit(EXIT_FAILURE, "cannot find the host MPI, which must be a shared library");
    return library;
}

/* Gives the host's function, and ours of the same name. Before MPI 4, the persistent forms were extensions. */
static void *find(void *library, const char *name, bool is_needed, void **our_function)
{
    char symbol[64];
    snprintf(symbol, sizeof symbol, "MPI_%s", name);
    if (!dlsym(library, symbol))
        snprintf(symbol, sizeof symbol, "MPIX_%s", name);
    void *function = dlsym(library, symbol);
    if (!function && is_needed)
        quit(EXIT_FAILURE, "the host MPI has no MPI_%s", name);
    *our_function = dlsym(RTLD_DEFAULT, symbol);
    return function;
}

#define FIND(name, is_needed)                                                                                          \
    host.name = (__typeof__(host.name))find(library, #name, is_needed, &our_function);                                 \
    ours.name = (__typeof__(ours.name))our_function;
#define FIND_HELPER(name) FIND(name, true)
#define FIND_COLLECTIVE(name, iname, ...) FIND(name, true) FIND(iname, true) FIND(name##_init, needs_persistent)

static void find_functions(bool needs_persistent)
{
    void *library = open_host(), *our_function;
    SIDE_HELPERS(FIND_HELPER)
    SIDE_COLLECTIVES(FIND_COLLECTIVE)
    ours.world = host.world = MPI_COMM_WORLD;
}

static void refuse_if_bypassed(bool is_bypassed, const char *name)
{
    if (is_bypassed)
        quit(EXIT_FAILURE,
             "MPI_%s leads straight to the host MPI, which would be compared with itself; take the host's library "
             "out of LD_PRELOAD, or start lmcoll-bench-component under lmngr-run --component",
             name);
}

#define REFUSE_IF_BYPASSED(name, iname, ...)                                                                           \
    refuse_if_bypassed(ours.name == host.name, #name);                                                                 \
    refuse_if_bypassed(ours.iname == host.iname, #iname);

/* Open MPI gives a communicator its modules when it is made, and passes over one whose priority is then negative.
 * Returns false if lmngr's component is not there. */
static bool swap_component_priority(int *priority)
{
    int provided, index, count, old;
    MPI_T_cvar_handle handle;
    if (MPI_T_init_thread(MPI_THREAD_SINGLE, &provided) != MPI_SUCCESS)
        return false;
    bool swapped = MPI_T_cvar_get_index("coll_lmngr_priority", &index) == MPI_SUCCESS &&
                   MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) == MPI_SUCCESS;
    if (swapped) {
        swapped = MPI_T_cvar_read(handle, &old) == MPI_SUCCESS && old != *priority &&
                  MPI_T_cvar_write(handle, priority) == MPI_SUCCESS;
        MPI_T_cvar_handle_free(&handle);
    }
    MPI_T_finalize();
    if (swapped)
        *priority = old;
    return swapped;
}

static void make_grid(struct side *side, int dimensions)
{
    int sizes[MOST_DIMENSIONS] = {0}, periodic[MOST_DIMENSIONS];
    for (int i = 0; i < dimensions; i++)
        periodic[i] = 1;
    MPI_Dims_create(ranks, dimensions, sizes);
    MPI_Cart_create(MPI_COMM_WORLD, dimensions, sizes, periodic, 0, &side->grid);
    for (neighbor_count = 0; neighbor_count < 2 * dimensions; neighbor_count += 2)
        MPI_Cart_shift(side->grid, neighbor_count / 2, 1, &neighbors[neighbor_count], &neighbors[neighbor_count + 1]);
}

/* Under the drop-in the sides differ in their functions, and under the component in their communicators. */
void sides_open(const struct options *options)
{
    find_functions(memchr(options->chosen[PERSISTENT], true, COLLECTIVE_COUNT) != NULL);
    has_drop_in = ours.Barrier != host.Barrier;
    int priority = -1;
    bool has_component = !has_drop_in && swap_component_priority(&priority);
    if (!has_component) {
        SIDE_COLLECTIVES(REFUSE_IF_BYPASSED)
    }
    make_grid(&host, (int)options->dimensions);
    if (has_component) {
        MPI_Comm_dup(MPI_COMM_WORLD, &host.world);
        swap_component_priority(&priority);
    }
    make_grid(&ours, (int)options->dimensions);
    count_forwarded = (uint64_t(*)(void))dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded");
    if (!count_forwarded)
        quit(EXIT_FAILURE, "lmngr's drop-in is not loaded, or is of another release; reinstall lmngr");
}

void sides_close(void)
{
    MPI_Comm_free(&ours.grid);
    MPI_Comm_free(&host.grid);
    if (!has_drop_in)
        MPI_Comm_free(&host.world);
}

void refuse_if_forwarded(const char *name, enum form form)
{
    if (on_any_rank(count_forwarded() > 0))
        quit(EXIT_FAILURE, "lmngr passed %s to the host MPI, which would be compared with itself; %s", name,
             form == PERSISTENT && has_drop_in ? "only the component runs persistent collectives, so use "
                                                 "lmngr-run --component lmcoll-bench-component"
                                               : "LMNGR_REPORT=1 says why, and LMNGR_FORWARD=none may help");
}

static unsigned char *allocate(const struct side *side, size_t bytes, bool alloc_mem)
{
    enum { PAGE = 4096 };
    void *buffer = NULL;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (!alloc_mem)
        buffer = aligned_alloc(PAGE, lmi_align_up(bytes, PAGE));
    else if (side->Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &buffer) != MPI_SUCCESS)
        buffer = NULL;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    if (on_any_rank(!buffer) || !buffer)
        quit(EXIT_FAILURE, "no memory for 4 buffers of %zu bytes on each rank; lower -m", bytes);
    return memset(buffer, 0, bytes);
}

static struct side *const sides[] = {&ours, &host};

void sides_allocate(size_t bytes, bool alloc_mem)
{
    for (size_t i = 0; i < LMI_COUNT(sides); i++) {
        sides[i]->in = allocate(sides[i], bytes, alloc_mem);
        sides[i]->out = allocate(sides[i], bytes, alloc_mem);
    }
}

void sides_free(bool alloc_mem)
{
    for (size_t i = 0; i < LMI_COUNT(sides); i++) {
        if (alloc_mem) {
            sides[i]->Free_mem(sides[i]->in);
            sides[i]->Free_mem(sides[i]->out);
        } else {
            free(sides[i]->in);
            free(sides[i]->out);
        }
    }
}
