/* The library that lmngr-run preloads. Which MPI a script or an interpreter will load cannot be known before it does,
 * so this stands in for the MPI functions and loads the right drop-in at the first call. It needs only libc, and so
 * costs next to nothing in the processes that never call MPI. */
#include "hosts/pmpi/words.h"
#include "tools/run/builds.h"
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>

static void *host, *drop_in;

static struct link_map *library_holding(const void *address)
{
    Dl_info info;
    struct link_map *library = NULL;
    dladdr1(address, &info, (void **)&library, RTLD_DL_LINKMAP);
    return library;
}

/* What the program would have called without us. An interpreter's MPI may be outside the global scope. */
static void *find_next(const char *symbol)
{
    void *address = dlsym(RTLD_NEXT, symbol);
    for (struct link_map *library = library_holding(&host)->l_next; !address && library; library = library->l_next) {
        void *handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
        if (handle && !(address = dlsym(handle, symbol)))
            dlclose(handle);
    }
    return address;
}

static void *open_drop_in(const struct build *build)
{
    /* The program may have been linked with it. */
    void *handle = dlopen(build->drop_in, RTLD_LAZY | RTLD_NOLOAD);
    if (handle)
        return handle;
    const char *own = library_holding(&host)->l_name;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", (int)(basename(own) - own), own, build->drop_in);
    if (!(handle = dlopen(path, RTLD_NOW | RTLD_GLOBAL)))
        fprintf(stderr, "lmngr: %s, so the program runs untouched; reinstall lmngr\n", dlerror());
    return handle;
}

static void choose_drop_in(void)
{
    /* Every MPI has this, and no profiler does. A serial stand-in for MPI lacks it, and is left alone. */
    static const char mark[] = "PMPI_Comm_size";
    void *in_use = find_next(mark);
    if (!in_use)
        return;
    for (const struct build *build = builds; build < BUILDS_END; build++)
        if ((host = dlopen(build->host, RTLD_LAZY | RTLD_NOLOAD)) && dlsym(host, mark) == in_use) {
            drop_in = open_drop_in(build);
            return;
        }
    say_no_build(library_holding(in_use)->l_name);
}

static void *resolve(const char *symbol)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_drop_in);
    void *next = find_next(symbol);
    if (!next) {
        /* As the dynamic linker would have done, had we not defined it. */
        fprintf(stderr, "lmngr: the program calls %s, which its MPI lacks; name that MPI in LMNGR_MPI\n", symbol);
        _Exit(127);
    }
    /* A profiler that was linked into the program stays on top, and comes back to us through PMPI_. */
    bool profiled = symbol[0] == 'M' && drop_in && next != dlsym(host, symbol);
    return drop_in && !profiled ? dlsym(drop_in, symbol) : next;
}

/* Each function is one jump through a pointer, which its first call sets. The release pairs with the acquire, so that
 * another thread sees the drop-in loaded. */
#define STAND_IN(symbol, arity)                                                                                        \
    static int first_##symbol(DROPIN_WORDS(arity, uintptr_t));                                                         \
    static __typeof__(&first_##symbol) _Atomic target_##symbol = first_##symbol;                                       \
    static int first_##symbol(DROPIN_WORDS(arity, uintptr_t))                                                          \
    {                                                                                                                  \
        __typeof__(&first_##symbol) target = (__typeof__(target))resolve(#symbol);                                     \
        atomic_store_explicit(&target_##symbol, target, memory_order_release);                                         \
        return target(DROPIN_WORDS(arity, ));                                                                          \
    }                                                                                                                  \
    LMI_SHARED int symbol(DROPIN_WORDS(arity, uintptr_t))                                                              \
    {                                                                                                                  \
        return atomic_load_explicit(&target_##symbol, memory_order_acquire)(DROPIN_WORDS(arity, ));                    \
    }

#define OURS(name, arity) STAND_IN(MPI_##name, arity) STAND_IN(PMPI_##name, arity)
#define HOSTS(name, arity, reason) OURS(name, arity)
#define HOSTS_X(name, arity, reason) STAND_IN(MPIX_##name, arity) STAND_IN(PMPIX_##name, arity)
#define MPI4(symbols) symbols
#define LARGE(symbols) symbols
#include "hosts/pmpi/symbols.def"

/* A library that is loaded late comes after libc, so liblmngr's own wrapper (lmngr/rcache/shmat.h) would be missed. */
LMI_SHARED void *shmat(int shmid, const void *shmaddr, int shmflg)
{
    void *attached = ((__typeof__(&shmat))dlsym(RTLD_NEXT, "shmat"))(shmid, shmaddr, shmflg);
    if (attached != (void *)-1 && (shmflg & SHM_REMAP)) {
        void (*replaced)(int, void *) = (void (*)(int, void *))dlsym(RTLD_DEFAULT, "lmi_shmat_replaced");
        if (replaced)
            replaced(shmid, attached);
    }
    return attached;
}
