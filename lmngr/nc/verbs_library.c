#include "lmngr/nc/verbs_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

struct lmi_verbs_library lmi_verbs;

static char load_error[256];

/* As the linker would, it prefers what the program or a preloaded tool defines. */
static void find(void *handle, const char *name, void *function)
{
    void *address = dlsym(RTLD_DEFAULT, name);
    if (!address && !(address = dlsym(handle, name)))
        snprintf(load_error, sizeof load_error, "libibverbs is too old to have %s", name);
    memcpy(function, &address, sizeof address);
}

static void load(void)
{
    void *handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
        snprintf(load_error, sizeof load_error, "%s", dlerror());
        return;
    }
#define FIND(name) find(handle, #name, &lmi_verbs.name);
    LMI_VERBS_CALLS(FIND)
}

lmngr_status lmi_verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *load_error ? LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s; for RDMA, install rdma-core 33 or later", load_error)
                       : LMNGR_OK;
}
