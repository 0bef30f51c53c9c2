#include "hosts/mpi/base/host.h"

#include <dlfcn.h>

void *dropin_host_find(const char *symbol, void *_Atomic *known)
{
    void *address = dlsym(RTLD_NEXT, symbol);
    /* A program that was linked with the host before us can still reach us through lmngr-run. */
    if (!address)
        address = dlsym(dlopen(DROPIN_HOST_SONAME, RTLD_LAZY | RTLD_NOLOAD), symbol);
    atomic_store_explicit(known, address, memory_order_relaxed);
    return address;
}
