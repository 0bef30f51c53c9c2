#include "hosts/openmpi/caller.h"

#include <dlfcn.h>
#include <string.h>

/* Open MPI has at most a few dozen calls of any one function. */
enum { SITES = 64 };

const void *_Atomic component_program_sites[DROPIN_FUNCTIONS];

/* Answers of dladdr(), which takes tens of microseconds: twice the address, plus 1 if it is the program's. */
static _Atomic uintptr_t answers[DROPIN_FUNCTIONS][SITES];

/* Whether the site is in MPI_Name, PMPI_Name or, for Open MPI 4's persistent collectives, their MPIX_ forms. */
static bool look_up(int function, const void *site)
{
    Dl_info symbol;
    if (!dladdr(site, &symbol) || !symbol.dli_sname)
        return false;
    const char *name = symbol.dli_sname + (*symbol.dli_sname == 'P'), *ours = dropin_function_names[function];
    if (strncmp(name, "MPI", 3) != 0 || !(name = strchr(name, '_')))
        return false;
    return name[1] == ours[0] - ('a' - 'A') && strcmp(name + 2, ours + 1) == 0;
}

bool component_site_is_programs(int function, const void *site)
{
    _Atomic uintptr_t *slot = answers[function], *last = slot + SITES - 1;
    uintptr_t answer;
    while ((answer = atomic_load_explicit(slot, memory_order_relaxed)) && answer / 2 != (uintptr_t)site && slot < last)
        slot++;
    if (answer / 2 == (uintptr_t)site)
        return answer % 2;
    bool is_programs = look_up(function, site);
    atomic_store_explicit(slot, (uintptr_t)site * 2 + is_programs, memory_order_relaxed);
    if (is_programs)
        atomic_store_explicit(&component_program_sites[function], site, memory_order_relaxed);
    return is_programs;
}
