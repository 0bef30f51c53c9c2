/* The collectives that always go to the host. They are here only to be counted. */
#include "hosts/mpi/front.h"
#include "hosts/pmpi/words.h"

static void count(int function)
{
    int form = function - function % DROPIN_COLLECTIVES;
    struct dropin_call call = {.collective = function - form,
                               .form = form,
                               .reason = form == DROPIN_FORM_POSTED ? DROPIN_NON_BLOCKING : DROPIN_PERSISTENT};
    dropin_call_count(&call, dropin_report_begin());
}

#define FORWARD(prefix, name, arity, function)                                                                         \
    LMI_SHARED int dropin_pmpi_##prefix##name(DROPIN_WORDS(arity, uintptr_t)) __asm__("P" #prefix #name);              \
    int dropin_pmpi_##prefix##name(DROPIN_WORDS(arity, uintptr_t))                                                     \
    {                                                                                                                  \
        count(function);                                                                                               \
        return ((__typeof__(&dropin_pmpi_##prefix##name))DROPIN_HOST_SYMBOL("P" #prefix #name))(                       \
            DROPIN_WORDS(arity, ));                                                                                    \
    }                                                                                                                  \
    LMI_SHARED __typeof__(dropin_pmpi_##prefix##name) dropin_mpi_##prefix##name __asm__(#prefix #name)                 \
        __attribute__((alias("P" #prefix #name)));

#define OURS(name, arity)
#define HOSTS(name, arity, function) FORWARD(MPI_, name, arity, function)

#if MPI_VERSION >= 4
#define LARGE(symbols) symbols
#else
#define LARGE(symbols)
#endif

#if DROPIN_HOST_HAS_SESSIONS
#define MPI4(symbols) symbols
#else
#define MPI4(symbols)
#endif

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#ifdef OMPI_HAVE_MPI_EXT_PCOLLREQ
#define HOSTS_X(name, arity, function) FORWARD(MPIX_, name, arity, function)
#else
#define HOSTS_X(name, arity, function)
#endif

#include "hosts/pmpi/symbols.def"
