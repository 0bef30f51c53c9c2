/* Persistent collectives go to the host. They are here only to be counted. */
#include "hosts/mpi/entry.h"
#include "hosts/pmpi/words.h"

#define SYMBOL(symbol, arity)
#define PERSISTENT(symbol, arity, id)                                                                                  \
    DROPIN_DEFINE_WORDS(symbol, arity)                                                                                 \
    {                                                                                                                  \
        return DROPIN_OR_HOST(DROPIN_FORWARD, DROPIN_HOST_WORDS(symbol, arity)(DROPIN_WORDS(arity, )),                 \
                              .collective = (id), .form = DROPIN_FORM_PERSISTENT, .reason = DROPIN_PERSISTENT);        \
    }
#include "hosts/pmpi/symbols.def"
