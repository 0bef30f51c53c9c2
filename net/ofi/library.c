#include "net/ofi/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

struct ofi_library net_ofi_library;

static char load_error[256];

/* The PSM libraries that libfabric links replace handlers when they are loaded, even with no such device. */
static void *open_keeping_signal_handlers(const char *name)
{
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
    enum { COUNT = sizeof signals / sizeof *signals };
    static struct sigaction handlers[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        sigaction(signals[i], NULL, &handlers[i]);
    void *handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < COUNT; i++)
        sigaction(signals[i], &handlers[i], NULL);
    return handle;
}

static bool find(void *handle, const char *name, void *function)
{
    void *address = dlsym(handle, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static void load(void)
{
    struct ofi_library *library = &net_ofi_library;
    void *handle = open_keeping_signal_handlers("libfabric.so.1");
    if (!handle || !find(handle, "fi_version", &library->version) || !find(handle, "fi_getinfo", &library->getinfo) ||
        !find(handle, "fi_dupinfo", &library->dupinfo) || !find(handle, "fi_freeinfo", &library->freeinfo) ||
        !find(handle, "fi_fabric", &library->fabric) || !find(handle, "fi_strerror", &library->strerror))
        snprintf(load_error, sizeof load_error, "%s", dlerror());
}

lmngr_status net_ofi_library_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (*load_error)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s; install libfabric (Debian's libfabric1)", load_error);
    return LMNGR_OK;
}
