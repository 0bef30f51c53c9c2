#include "bcol/modules.h"

#include "bcol/executor/framing.h"
#include "bcol/task.h"
#include "lmngr/core/options.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_NAME = 15, LONGEST_ADDRESS = 1 << 16 };

#if !defined(BCOL_HAS_VERBS) || !defined(BCOL_HAS_OFI)
static lmngr_status not_built(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint)
{
    (void)setup, (void)address, (void)endpoint;
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "lmngr was built without it");
}
#endif
#ifndef BCOL_HAS_VERBS
const lmcoll_module bcol_verbs = {.priority = 60, .name = "verbs", .open = not_built};
#endif
#ifndef BCOL_HAS_OFI
const lmcoll_module bcol_ofi = {.priority = 20, .name = "ofi", .open = not_built};
#endif

/* The built-in ones come first, in the order of LMNGR_TRANSPORTS's words. */
static struct {
    pthread_mutex_t lock;
    size_t count;
    const lmcoll_module *modules[BCOL_MOST_MODULES];
} registry = {PTHREAD_MUTEX_INITIALIZER, BCOL_BUILT_IN_MODULES, {&bcol_shm, &bcol_verbs, &bcol_p2p, &bcol_ofi}};

static const char *missing_callback(const lmcoll_module *module)
{
    bool has_messages = module->link_open || module->send || module->peek;
    if (!module->open || !module->close || !module->port_open || !module->port_close)
        return "open, close, port_open and port_close";
    if (has_messages && !(module->link_open && module->link_close && module->send && module->peek && module->release))
        return "all of link_open, link_close, send, peek and release, or none";
    if (module->group_open && !module->group_close)
        return "group_close beside group_open";
    return has_messages || module->group_open ? NULL : "messages or group_open";
}

static lmngr_status check_module(const lmcoll_module *module)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    if (!module || module->version < 1 || module->struct_size < sizeof *module)
        return LMI_FAIL(LMNGR_ERR_ARG, "a module needs its struct_size, and LMCOLL_MODULE_VERSION as its version");
    if (!module->name || !module->name[0] || module->name[strspn(module->name, letters)] ||
        strlen(module->name) > LONGEST_NAME)
        return LMI_FAIL(LMNGR_ERR_ARG, "a module needs a name of 1 to %d letters, digits and underscores",
                        LONGEST_NAME);
    if (module->version > LMCOLL_MODULE_VERSION)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "the module %s is for version %d of the interface, and this lmngr has %d; "
                        "upgrade lmngr",
                        module->name, module->version, LMCOLL_MODULE_VERSION);
    if (missing_callback(module))
        return LMI_FAIL(LMNGR_ERR_ARG, "the module %s lacks a callback; give it %s", module->name,
                        missing_callback(module));
    if (module->flags & ~(size_t)(LMCOLL_MODULE_WITHIN_NODE | LMCOLL_MODULE_ENVELOPES))
        return LMI_FAIL(LMNGR_ERR_ARG, "the module %s has unknown flags in %#zx", module->name, module->flags);
    if (module->short_len > BCOL_LONGEST_FRAME || module->address_len > LONGEST_ADDRESS)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module %s may have a short_len up to %d and an address_len up to %d",
                        module->name, BCOL_LONGEST_FRAME, LONGEST_ADDRESS);
    return LMNGR_OK;
}

static lmngr_status add_module(const lmcoll_module *module)
{
    for (size_t i = 0; i < registry.count; i++) {
        if (registry.modules[i] == module)
            return LMNGR_OK;
        if (strcmp(registry.modules[i]->name, module->name) == 0)
            return LMI_FAIL(LMNGR_ERR_ARG, "there is a module named %s already; choose another name", module->name);
    }
    if (registry.count == BCOL_MOST_MODULES)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a process can register %d modules, so %s is one too many",
                        BCOL_MOST_MODULES - BCOL_BUILT_IN_MODULES, module->name);
    registry.modules[registry.count++] = module;
    return LMNGR_OK;
}

lmngr_status lmcoll_module_register(const lmcoll_module *module)
{
    BCOL_TRY(check_module(module));
    pthread_mutex_lock(&registry.lock);
    lmngr_status status = add_module(module);
    pthread_mutex_unlock(&registry.lock);
    return status;
}

/* A library is never unloaded, since its modules stay registered. */
static lmngr_status load_library(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    lmngr_status (*init)(void) = NULL;
    if (library)
        *(void **)&init = dlsym(library, "lmcoll_module_init");
    lmngr_status status = init ? init() : LMI_FAIL(LMNGR_ERR_ARG, "%s", dlerror());
    if (library)
        dlclose(library);
    return status == LMNGR_OK ? status
                              : LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_MODULES: cannot load \"%s\": %s; mend or remove it",
                                         path, lmngr_last_error());
}

static lmngr_status load_libraries(void)
{
    lmngr_status status = LMNGR_OK;
    for (const char *text = lmi_option_text(LMI_OPT_MODULES); status == LMNGR_OK && *(text += strspn(text, ",: \t"));) {
        size_t len = strcspn(text, ",:");
        while (text[len - 1] == ' ' || text[len - 1] == '\t')
            len--;
        char *path = strndup(text, len);
        status = path ? load_library(path) : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a module's path; free some");
        free(path);
        text += len;
    }
    return status;
}

static int by_priority(const void *left, const void *right)
{
    const lmcoll_module *a = *(const lmcoll_module *const *)left, *b = *(const lmcoll_module *const *)right;
    return a->priority != b->priority ? (a->priority < b->priority ? 1 : -1) : strcmp(a->name, b->name);
}

lmngr_status bcol_list_modules(size_t transports, const lmcoll_module *modules[BCOL_MOST_MODULES + 1])
{
    BCOL_TRY(load_libraries());
    size_t count = 0;
    pthread_mutex_lock(&registry.lock);
    for (size_t i = 0; i < registry.count; i++)
        if (i >= BCOL_BUILT_IN_MODULES || transports >> i & 1)
            modules[count++] = registry.modules[i];
    pthread_mutex_unlock(&registry.lock);
    modules[count] = NULL;
    qsort(modules, count, sizeof(void *), by_priority);
    return LMNGR_OK;
}
