/* The library that lmngr-run preloads. Which MPI a script or an interpreter will load cannot be known before it does,
 * so this stands in for the MPI functions and loads the right drop-in at the first call. It needs only libc, and so
 * costs next to nothing in the processes that never call MPI. */
#include "tools/run/select.h"

#include "hosts/pmpi/words.h"
#include "lmngr/rcache/wrappers.h"
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

const char *const select_symbols[] = {
#define SYMBOL(symbol, arity) #symbol, "P" #symbol,
#include "hosts/pmpi/symbols.def"
    NULL};

static void *require_target(const char *symbol)
{
    void *target = select_target(symbol);
    if (target)
        return target;
    /* As the dynamic linker would have done, had we not defined it. */
    fprintf(stderr, "lmngr: the program calls %s, which none of its libraries has\n", symbol);
    _Exit(127);
}

/* Each function is one jump through a pointer, which its first call sets. The release pairs with the acquire, so that
 * another thread sees the drop-in loaded. */
#define STAND_IN(symbol, arity)                                                                                        \
    static int first_##symbol(DROPIN_WORDS(arity, uintptr_t));                                                         \
    static __typeof__(&first_##symbol) _Atomic target_##symbol = first_##symbol;                                       \
    static int first_##symbol(DROPIN_WORDS(arity, uintptr_t))                                                          \
    {                                                                                                                  \
        __typeof__(&first_##symbol) target = (__typeof__(target))require_target(#symbol);                              \
        atomic_store_explicit(&target_##symbol, target, memory_order_release);                                         \
        return target(DROPIN_WORDS(arity, ));                                                                          \
    }                                                                                                                  \
    LMI_SHARED int symbol(DROPIN_WORDS(arity, uintptr_t))                                                              \
    {                                                                                                                  \
        return atomic_load_explicit(&target_##symbol, memory_order_acquire)(DROPIN_WORDS(arity, ));                    \
    }

/* A program that found this with dlsym() in a process with no MPI gets an error, and can go on without. */
#define STAND_IN_FOR_INIT(symbol, arity)                                                                               \
    LMI_SHARED int symbol(DROPIN_WORDS(arity, uintptr_t))                                                              \
    {                                                                                                                  \
        __typeof__(&(symbol)) target = (__typeof__(target))select_target(#symbol);                                     \
        int code = target ? target(DROPIN_WORDS(arity, )) : 1;                                                         \
        if (code == 0)                                                                                                 \
            select_after_init();                                                                                       \
        return code;                                                                                                   \
    }

#define SYMBOL(symbol, arity) STAND_IN(symbol, arity) STAND_IN(P##symbol, arity)
#define INIT(symbol, arity) STAND_IN_FOR_INIT(symbol, arity) STAND_IN_FOR_INIT(P##symbol, arity)
#include "hosts/pmpi/symbols.def"

static void tell_liblmngr(void *addr, size_t len)
{
    void (*replaced)(void *, size_t) = (void (*)(void *, size_t))select_own_symbol("lmi_pages_replaced");
    if (replaced)
        replaced(addr, len);
}

/* A library that is loaded late comes after libc, so liblmngr's own wrappers would be missed. */
LMI_DEFINE_WRAPPERS(tell_liblmngr)

/* AddressSanitizer wants to be loaded first, for fear of libraries that replace malloc. This one does not. */
LMI_SHARED const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
