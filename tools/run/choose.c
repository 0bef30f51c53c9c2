/* Finding the MPI that the process has loaded, its drop-in, and the tools that stand between the two. */
#include "hosts/mpi/base/option.h"
#include "hosts/pmpi/selector.h"
#include "tools/run/alias.h"
#include "tools/run/builds.h"
#include "tools/run/select.h"
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

/* An MPI is known by what it defines, since its file may be called anything. */
static const struct family {
    const char *build, *mark;
    bool abi_follows_soname;
} families[] = {
    {"openmpi", "ompi_mpi_comm_world", true}, {"mpich", "MPIR_Dup_fn", false}, {"abi", "MPI_Abi_get_version", false}};

static struct {
    void *scope; /* for dlsym(): the libraries among which the program finds its MPI */
    struct object host, drop_in;
    void *_Atomic handle;             /* the drop-in's */
    __typeof__(&lmi_mpi_start) start; /* NULL if there is no drop-in */
} chosen;

/* All ranks would say the same. */
static __attribute__((format(printf, 1, 2))) void say(const char *format, ...)
{
    if (!option_rank_is_first())
        return;
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) >= 0) {
        fprintf(stderr, "lmngr: %s\n", text);
        free(text);
    }
    va_end(args);
}

static const struct link_map *own_library(void)
{
    Dl_info info;
    struct link_map *library = NULL;
    dladdr1(&chosen, &info, (void **)&library, RTLD_DL_LINKMAP);
    return library;
}

/* Sets *scope to where the program would have found the symbol without us: an interpreter's modules are outside the
 * global scope. */
static bool find_scope(const char *symbol, void **scope)
{
    if (dlsym(*scope = RTLD_NEXT, symbol))
        return true;
    for (const struct link_map *library = own_library()->l_next; library; library = library->l_next) {
        if (!(*scope = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD)))
            continue;
        if (dlsym(*scope, symbol))
            return true;
        dlclose(*scope);
    }
    return false;
}

static void *find_next(const char *symbol)
{
    void *address = dlsym(RTLD_NEXT, symbol);
    return address ? address : dlsym(chosen.scope, symbol);
}

static void *definition_in(const struct object *object, const char *symbol)
{
    const Elf64_Sym *entry = object_symbol(object, symbol);
    return entry ? (void *)(object->base + entry->st_value) : NULL;
}

bool select_is_host(const struct object *object)
{
    for (size_t i = 0; i < LMI_COUNT(families); i++)
        if (object_defines(object, families[i].mark))
            return object_defines(object, RUN_REAL_MPI);
    return false;
}

static bool has_standard_abi(void)
{
    int (*get_version)(int *, int *) = (int (*)(int *, int *))find_next("MPI_Abi_get_version");
    int major = -1, minor;
    return get_version && get_version(&major, &minor) == 0 && major == 1;
}

/* Also sets chosen.host. */
static const struct family *identify_host(void)
{
    bool is_standard = has_standard_abi();
    for (const struct family *family = families; family < families + LMI_COUNT(families); family++)
        if (is_standard == (strcmp(family->build, "abi") == 0) && object_holding(find_next(family->mark), &chosen.host))
            return family;
    object_holding(find_next(RUN_REAL_MPI), &chosen.host);
    return NULL;
}

static bool host_is_called(const char *soname)
{
    void *library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
    return library && object_holds(&chosen.host, dlsym(library, "PMPI_Init"));
}

static const struct build *find_build(const struct family *family)
{
    for (const struct build *build = builds; family && build < BUILDS_END; build++)
        if (strcmp(build->name, family->build) == 0 && (!family->abi_follows_soname || host_is_called(build->host)))
            return build;
    return NULL;
}

static void *open_drop_in(const struct build *build)
{
    /* The program may have been linked with it. */
    void *handle = dlopen(build->drop_in, RTLD_LAZY | RTLD_NOLOAD);
    if (handle)
        return handle;
    if (!host_is_called(build->host) &&
        !(alias_library(build->host, chosen.host.path) && host_is_called(build->host))) {
        say("%s cannot be given the name %s, so the program runs untouched; check that /proc is mounted and that the "
            "program loads only one MPI",
            chosen.host.path, build->host);
        return NULL;
    }
    const char *own = own_library()->l_name;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", (int)(basename(own) - own), own, build->drop_in);
    /* The host would become global with it, and then other modules would find it in place of their stand-ins. */
    if (!(handle = dlopen(path, RTLD_NOW | (chosen.scope == RTLD_NEXT ? RTLD_GLOBAL : RTLD_LOCAL))))
        say("%s, so the program runs untouched; reinstall lmngr, built against this MPI", dlerror());
    return handle;
}

static bool is_tools(const void *function)
{
    return function && !object_holds(&chosen.host, function) && !object_holds(&chosen.drop_in, function);
}

/* A tool stays on top of us. A profiler of the standard's kind comes back through the PMPI_ name, but one that looks
 * its successor up with RTLD_NEXT goes straight on to the host. */
static bool keeps_calls_from_us(const char *symbol, struct object *tool)
{
    void *next = find_next(symbol);
    if (!object_defines(&chosen.drop_in, symbol) || !is_tools(next) || !object_holding(next, tool))
        return false;
    char profiling_name[64];
    snprintf(profiling_name, sizeof profiling_name, "P%s", symbol);
    return symbol[0] == 'P' || (object_refers_to(tool, "dlsym") && !object_refers_to(tool, profiling_name));
}

/* We can do without seeing these. */
static bool is_dispensable(const char *symbol)
{
    return strstr(symbol, "MPI_Init") || strstr(symbol, "MPI_Abort") || strstr(symbol, "MPI_File_");
}

static void look_for_obstacle(__typeof__(&lmi_mpi_obstruct) obstruct)
{
    struct object tool;
    for (const char *const *symbol = select_symbols; *symbol; symbol++)
        if (!is_dispensable(*symbol) && keeps_calls_from_us(*symbol, &tool)) {
            obstruct(basename(tool.path), *symbol);
            return;
        }
}

void *select_own_symbol(const char *symbol)
{
    void *handle = chosen.handle;
    return dlsym(handle ? handle : RTLD_DEFAULT, symbol);
}

static void choose(void)
{
    find_scope(RUN_REAL_MPI, &chosen.scope);
    if (option_is("LMNGR_MPI", "none"))
        return;
    const struct build *build = find_build(identify_host());
    if (!build) {
        say("there is no build for the MPI in %s (`lmngr-run --version` lists the builds), so the program runs "
            "untouched; rebuild lmngr against that MPI",
            chosen.host.path);
        return;
    }
    if (!option_is("LMNGR_MPI", ",auto") && !option_is("LMNGR_MPI", build->name))
        say("LMNGR_MPI is \"%s\", but the program has loaded %s, so the build for %s is used; unset LMNGR_MPI",
            getenv("LMNGR_MPI"), chosen.host.path, build->name);
    void *handle = open_drop_in(build);
    if (!handle || !(chosen.start = (__typeof__(chosen.start))dlsym(handle, "lmi_mpi_start")))
        return;
    chosen.handle = handle;
    object_holding((void *)chosen.start, &chosen.drop_in);
    look_for_obstacle((__typeof__(&lmi_mpi_obstruct))dlsym(handle, "lmi_mpi_obstruct"));
}

void *select_target(const char *symbol)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    void *scope, *target = NULL;
    if (find_scope(RUN_REAL_MPI, &scope)) {
        pthread_once(&once, choose);
        target = find_next(symbol);
        if (target && chosen.start && !is_tools(target) && object_defines(&chosen.drop_in, symbol))
            target = definition_in(&chosen.drop_in, symbol);
    } else if (find_scope(symbol, &scope)) {
        target = dlsym(scope, symbol);
    }
    dlerror();
    return target;
}

void select_after_init(void)
{
    if (chosen.start)
        chosen.start();
}
