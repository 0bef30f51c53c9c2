/* The body of a front end's function for a row of collectives.def. `fields` initialise a struct dropin_call, and
 * `host_call` is evaluated only if the call is forwarded. */
#ifndef HOSTS_MPI_CALL_ENTRY_H
#define HOSTS_MPI_CALL_ENTRY_H

#include "hosts/mpi/call/short.h"

/* Takes the parentheses off a row's parameters or arguments. */
#define DROPIN_LIST(...) __VA_ARGS__

/* Both name every field, since GCC would otherwise clear the struct with a string instruction that is slow to start. */
DROPIN_INLINE struct dropin_buffer dropin_spell_buffer(struct dropin_buffer is)
{
    return (struct dropin_buffer){is.address, is.type, is.count, is.counts, is.displs, is.types};
}

DROPIN_INLINE struct dropin_call dropin_spell_call(struct dropin_call is)
{
    return (struct dropin_call){is.collective,
                                is.form,
                                is.large,
                                is.root,
                                is.op,
                                is.comm,
                                dropin_spell_buffer(is.send),
                                dropin_spell_buffer(is.recv),
                                is.reason,
                                is.bytes};
}

/* `ours` is an expression that may use the struct dropin_call `call`, and gives a result as front.h says. */
#define DROPIN_OR_HOST(ours, host_call, ...)                                                                           \
    __extension__({                                                                                                    \
        uint64_t began = dropin_report_begin();                                                                        \
        struct dropin_call call = dropin_spell_call((struct dropin_call){__VA_ARGS__});                                \
        int result = (ours);                                                                                           \
        if (result == DROPIN_FORWARD)                                                                                  \
            result = (host_call);                                                                                      \
        if (began || call.reason != DROPIN_HANDLED)                                                                    \
            dropin_call_count(&call, began);                                                                           \
        result;                                                                                                        \
    })

/* The fields are spelt twice, so that those of the short path stay in registers. */
#define DROPIN_BLOCKING(host_call, ...)                                                                                \
    __extension__({                                                                                                    \
        int code = LMI_LIKELY(!dropin_report_is_on) ? dropin_short_run(&(const struct dropin_call){__VA_ARGS__})       \
                                                    : DROPIN_NOT_SHORT;                                                \
        LMI_LIKELY(code != DROPIN_NOT_SHORT) ? code : DROPIN_OR_HOST(dropin_call_run(&call), host_call, __VA_ARGS__);  \
    })

#endif
