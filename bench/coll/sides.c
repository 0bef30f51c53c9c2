/* The two implementations under comparison, and proof that they are two. */
#include "bench.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define OUR_FUNCTION(name) .name = MPI_##name,

struct side ours = {.name = "lmngr", SIDE_FUNCTIONS(OUR_FUNCTION)};
struct side host = {.name = "the host"};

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

static void *find_in_host(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        quit(EXIT_FAILURE, "the host MPI has no %s", name);
    return function;
}

static void refuse_if_bypassed(void *library, const char *name)
{
    if (dlsym(library, name) == dlsym(RTLD_DEFAULT, name))
        quit(EXIT_FAILURE,
             "%s leads straight to the host MPI, which would be compared with itself; "
             "take the host's library out of LD_PRELOAD",
             name);
}

#define FIND_IN_HOST(name) host.name = (__typeof__(host.name))find_in_host(library, "MPI_" #name);
#define REFUSE_IF_BYPASSED(name) refuse_if_bypassed(library, "MPI_" #name);

void sides_find(void)
{
    void *library = open_host();
    SIDE_FUNCTIONS(FIND_IN_HOST)
    SIDE_COLLECTIVES(REFUSE_IF_BYPASSED)
    count_forwarded = (uint64_t(*)(void))dlsym(RTLD_DEFAULT, "lmi_mpi_forwarded");
    if (!count_forwarded)
        quit(EXIT_FAILURE, "lmngr's drop-in is not loaded, or is of another release; reinstall lmngr");
}

void refuse_if_forwarded(const char *collective)
{
    if (on_any_rank(count_forwarded() > 0))
        quit(EXIT_FAILURE,
             "lmngr passed %s to the host MPI, which would be compared with itself; LMNGR_REPORT=1 says why",
             collective);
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
