/* The collectives that always go to the host. They are here only to be counted. */
#include "hosts/mpi/host.h"
#include "hosts/mpi/report.h"
#include "hosts/mpi/words.h"

#define FORWARD(prefix, name, arity, reason)                                                                           \
    LMI_SHARED int dropin_pmpi_##prefix##name(DROPIN_WORDS(arity, uintptr_t)) __asm__("P" #prefix #name);              \
    int dropin_pmpi_##prefix##name(DROPIN_WORDS(arity, uintptr_t))                                                     \
    {                                                                                                                  \
        dropin_report_forwarded(#name, DROPIN_##reason);                                                               \
        return ((__typeof__(&dropin_pmpi_##prefix##name))DROPIN_HOST_SYMBOL("P" #prefix #name))(                       \
            DROPIN_WORDS(arity, ));                                                                                    \
    }                                                                                                                  \
    LMI_SHARED __typeof__(dropin_pmpi_##prefix##name) dropin_mpi_##prefix##name __asm__(#prefix #name)                 \
        __attribute__((alias("P" #prefix #name)));

#define OURS(name, arity)
#define HOSTS(name, arity, reason) FORWARD(MPI_, name, arity, reason)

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
#define HOSTS_X(name, arity, reason) FORWARD(MPIX_, name, arity, reason)
#else
#define HOSTS_X(name, arity, reason)
#endif

#include "hosts/mpi/symbols.def"
