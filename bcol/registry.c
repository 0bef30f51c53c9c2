#include "bcol/modules.h"

#include "bcol/task.h"
#include "lmngr/core/fork.h"
#include "lmngr/core/options.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>

#define BLANKS " \t"
#define SEPARATORS ",;:\r\n"

enum { LONGEST_NAME = 15, LONGEST_ADDRESS = 1 << 16 };

/* The built-in ones come first, in the order of LMNGR_TRANSPORTS's words. */
static struct {
    pthread_mutex_t lock;
    size_t count;
    const lmcoll_module *modules[BCOL_MOST_MODULES];
} registry = {PTHREAD_MUTEX_INITIALIZER,
              BCOL_BUILT_IN_MODULES,
              {&bcol_shm.module, &bcol_verbs.module, &bcol_p2p.module, &bcol_ofi.module, &bcol_tcp.module}};

/* Those that LMNGR_MODULES has named. None is ever unloaded, since its modules stay registered. */
static struct {
    pthread_mutex_t lock; /* held while one is initialised, so that no other thread lists its modules too early */
    struct library {
        void *handle;
        struct library *next;
    } * first;
} libraries = {PTHREAD_MUTEX_INITIALIZER, NULL};

static void reset_locks(void)
{
    pthread_mutex_init(&registry.lock, NULL);
    pthread_mutex_init(&libraries.lock, NULL);
}

LMI_ON_FORK(LMI_FORK_COLLECTIVES, NULL, NULL, reset_locks)

static lmngr_status check_callbacks(const lmcoll_module *module)
{
    bool has_messages = module->link_open || module->link_close || module->send || module->peek || module->release;
    const struct {
        bool is_missing;
        const char *name, *needer;
    } callbacks[] = {{!module->open, "open", "every module"},
                     {!module->close, "close", "every module"},
                     {!module->port_open, "port_open", "every module"},
                     {!module->port_close, "port_close", "every module"},
                     {!has_messages && !module->group_open, "send or group_open", "every module"},
                     {has_messages && !module->link_open, "link_open", "one with messages"},
                     {has_messages && !module->link_close, "link_close", "one with messages"},
                     {has_messages && !module->send, "send", "one with messages"},
                     {has_messages && !module->peek, "peek", "one with messages"},
                     {has_messages && !module->release, "release", "one with messages"},
                     {module->group_open && !module->group_close, "group_close", "one with group_open"}};
    for (size_t i = 0; i < LMI_COUNT(callbacks); i++)
        if (callbacks[i].is_missing)
            return LMI_FAIL(LMNGR_ERR_ARG, "the module %s lacks %s, which %s needs", module->name, callbacks[i].name,
                            callbacks[i].needer);
    return LMNGR_OK;
}

static lmngr_status check_module(const lmcoll_module *module)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    if (!module)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module to register is NULL");
    size_t size;
    memcpy(&size, (const void *)module, sizeof size);
    if (size < sizeof *module)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_module.struct_size is %zu; set it to sizeof(lmcoll_module)", size);
    if (!module->name || !module->name[0] || module->name[strspn(module->name, letters)] ||
        strlen(module->name) > LONGEST_NAME)
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "a module needs a name of 1 to %d letters, digits and underscores, not \"%.40s\"", LONGEST_NAME,
                        module->name ? module->name : "");
    if (module->version < 1)
        return LMI_FAIL(LMNGR_ERR_ARG, "the module %s has the version %d; set it to LMCOLL_MODULE_VERSION",
                        module->name, module->version);
    if (module->version > LMCOLL_MODULE_VERSION)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "the module %s is for version %d of the interface, and this lmngr has %d; "
                        "upgrade lmngr",
                        module->name, module->version, LMCOLL_MODULE_VERSION);
    lmcoll_module known;
    BCOL_TRY(lmi_read_struct(&known, sizeof known, module, "lmcoll_module"));
    BCOL_TRY(check_callbacks(module));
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

static size_t count_modules(void)
{
    pthread_mutex_lock(&registry.lock);
    size_t count = registry.count;
    pthread_mutex_unlock(&registry.lock);
    return count;
}

static bool uses_another_copy(void *handle)
{
    Dl_info theirs, ours;
    void *function = dlsym(handle, "lmcoll_module_register");
    return function && dladdr(function, &theirs) && dladdr(&registry, &ours) && theirs.dli_fbase != ours.dli_fbase;
}

static lmngr_status initialise(void *handle)
{
    lmngr_status (*init)(void);
    if (!(*(void **)&init = dlsym(handle, "lmcoll_module_init")))
        return LMI_FAIL(LMNGR_ERR_ARG, "it defines no lmcoll_module_init()");
    size_t before = count_modules();
    lmi_set_error("its lmcoll_module_init() failed, and gave no reason");
    BCOL_TRY(init());
    lmi_set_error("%s", "");
    if (count_modules() == before && uses_another_copy(handle))
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "it uses another copy of lmcoll than this program, which must link liblmcoll.so");
    return LMNGR_OK;
}

/* With the lock. One that fails is tried again by the next team. */
static lmngr_status initialise_once(void *handle)
{
    struct library *library = libraries.first;
    while (library && library->handle != handle)
        library = library->next;
    if (library)
        return LMNGR_OK;
    if (!(library = malloc(sizeof *library)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory");
    *library = (struct library){handle, libraries.first};
    lmngr_status status = initialise(handle);
    if (status == LMNGR_OK)
        libraries.first = library;
    else
        free(library);
    return status;
}

static bool is_file(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode);
}

static lmngr_status load_library(const char *path)
{
    if (getauxval(AT_SECURE))
        return LMI_FAIL(LMNGR_ERR_ARG, "a program with raised privileges loads nothing that its environment names");
    void *handle = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (!handle && !strchr(path, '/') && is_file(path))
        return LMI_FAIL(LMNGR_ERR_ARG, "%s (for the one in this folder, write ./%s)", dlerror(), path);
    if (!handle)
        return LMI_FAIL(LMNGR_ERR_ARG, "%s", dlerror());
    pthread_mutex_lock(&libraries.lock);
    lmngr_status status = initialise_once(handle);
    pthread_mutex_unlock(&libraries.lock);
    dlclose(handle);
    return status;
}

/* A blank may be part of a path, so it ends one only after what looks like a library. */
static void cut_at_blank(char *entry)
{
    if (is_file(entry))
        return;
    for (char *end = entry; *(end += strcspn(end, BLANKS)); end++) {
        char blank = *end;
        *end = '\0';
        if (strstr(entry, ".so") || is_file(entry) || !end[1 + strspn(end + 1, BLANKS)])
            return;
        *end = blank;
    }
}

static lmngr_status load_libraries(void)
{
    lmngr_status status = LMNGR_OK;
    const char *text = lmi_option_text(LMI_OPT_MODULES);
    while (status == LMNGR_OK && *(text += strspn(text, SEPARATORS BLANKS))) {
        char *path = strndup(text, strcspn(text, SEPARATORS));
        if (!path)
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a module's path; free some");
        cut_at_blank(path);
        if (load_library(path) != LMNGR_OK)
            status = LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_MODULES: cannot load \"%s\": %s; mend or remove it", path,
                              lmngr_last_error());
        text += strlen(path);
        free(path);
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
