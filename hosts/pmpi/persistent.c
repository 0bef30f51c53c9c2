/* Persistent collectives go to the host. They are here only to be counted. */
#include "hosts/mpi/call/entry.h"
#include "hosts/pmpi/words.h"

#define COUNTED(symbol, arity, id)                                                                                     \
    DROPIN_DEFINE_WORDS(symbol, arity)                                                                                 \
    {                                                                                                                  \
        return DROPIN_OR_HOST(DROPIN_FORWARD, DROPIN_HOST_WORDS(symbol, arity)(DROPIN_WORDS(arity, )),                 \
                              .collective = (id), .form = DROPIN_FORM_PERSISTENT, .reason = DROPIN_PERSISTENT);        \
    }

/* A program that is linked with the drop-in must not find a name that the host lacks. */
#define ABSENT(...)
#define SYMBOL ABSENT

#if DROPIN_HOST_HAS_SESSIONS
#define PERSISTENT COUNTED
#else
#define PERSISTENT ABSENT
#endif

#if MPI_VERSION >= 4
#define PERSISTENT_LARGE COUNTED
#else
#define PERSISTENT_LARGE ABSENT
#endif

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#ifdef OMPI_HAVE_MPI_EXT_PCOLLREQ
#define PERSISTENT_X COUNTED
#else
#define PERSISTENT_X ABSENT
#endif

#include "hosts/pmpi/symbols.def"
