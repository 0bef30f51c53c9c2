/* The module's functions, three for each collective. */
#include "hosts/openmpi/module.h"

#include "hosts/mpi/call/entry.h"
#include "hosts/openmpi/caller.h"
#include "hosts/openmpi/request.h"
#include <ompi/datatype/ompi_datatype.h>

typedef int dropin_count, dropin_displ;

/* This thread is in a call that was forwarded, and so are the collectives of which the module below makes it. */
static _Thread_local bool is_below;

struct descent {
    mca_coll_base_comm_coll_t *table;
    bool was_below;
};

/* Modules call and even rewrite their communicator's functions as if they were on top, so while one runs it is. */
static struct descent descend(MPI_Comm comm, mca_coll_base_comm_coll_t *below)
{
    struct descent descent = {comm->c_coll, is_below};
    comm->c_coll = below;
    is_below = true;
    return descent;
}

static int ascend(MPI_Comm comm, struct descent descent, int result)
{
    comm->c_coll = descent.table;
    is_below = descent.was_below;
    return result;
}

/* MPI_Type_get_contents() cannot describe the types that Open MPI makes for itself. */
static bool is_describable(MPI_Datatype type)
{
    return !type || ompi_datatype_is_predefined(type) || type->args;
}

/* Open MPI's blocking collectives are in the same order on all ranks, as the program's are. In these four, all ranks
 * also run the same line of its code, and so agree on whether the types can be described. */
static bool is_safe(const struct dropin_call *call)
{
    return (call->collective == LMCOLL_BARRIER || call->collective == LMCOLL_BCAST ||
            call->collective == LMCOLL_ALLREDUCE || call->collective == LMCOLL_ALLGATHER) &&
           is_describable(call->recv.type) && (call->send.address == MPI_IN_PLACE || is_describable(call->send.type));
}

static int run_internal(struct dropin_call *call)
{
    int result = !is_below && is_safe(call) ? dropin_call_run(call) : DROPIN_FORWARD;
    if (result != DROPIN_FORWARD && dropin_report_is_on)
        dropin_report_internal();
    return result;
}

#define TABLE(module) (&((component_module *)(module))->below)
#define BELOW(name, ...) TABLE(module)->coll_##name(__VA_ARGS__, TABLE(module)->coll_##name##_module)
#define PROGRAM_CALLS(function) component_program_calls(function, __builtin_return_address(0))

#define BLOCKING(name, id, parameters, arguments, ...)                                                                 \
    static int forward_##name(DROPIN_LIST parameters MPI_Comm comm, mca_coll_base_module_t *module)                    \
    {                                                                                                                  \
        struct descent descent = descend(comm, TABLE(module));                                                         \
        return ascend(comm, descent, BELOW(name, DROPIN_LIST arguments comm));                                         \
    }                                                                                                                  \
    static __attribute__((noinline)) int internal_##name(DROPIN_LIST parameters MPI_Comm comm,                         \
                                                         mca_coll_base_module_t *module)                               \
    {                                                                                                                  \
        int result = run_internal(&(struct dropin_call){.collective = (id), .comm = comm, __VA_ARGS__});               \
        return result == DROPIN_FORWARD ? forward_##name(DROPIN_LIST arguments comm, module) : result;                 \
    }                                                                                                                  \
    static int run_##name(DROPIN_LIST parameters MPI_Comm comm, mca_coll_base_module_t *module)                        \
    {                                                                                                                  \
        if (!PROGRAM_CALLS(id))                                                                                        \
            return internal_##name(DROPIN_LIST arguments comm, module);                                                \
        return DROPIN_BLOCKING(forward_##name(DROPIN_LIST arguments comm, module), .collective = (id), .comm = comm,   \
                               __VA_ARGS__);                                                                           \
    }

/* Open MPI starts non-blocking collectives of its own from its progress loop, at points that differ between ranks. */
#define REQUESTED(name, id, its_form, parameters, arguments, ...)                                                      \
    static int run_##name(DROPIN_LIST parameters, ompi_request_t **request, mca_coll_base_module_t *module)            \
    {                                                                                                                  \
        if (!PROGRAM_CALLS((id) + (its_form)))                                                                         \
            return BELOW(name, DROPIN_LIST arguments, request);                                                        \
        return DROPIN_OR_HOST(component_request_create(&call, request), BELOW(name, DROPIN_LIST arguments, request),   \
                              .collective = (id), .form = (its_form), .comm = comm, __VA_ARGS__);                      \
    }

#define COLLECTIVE(Name, name, id, parameters, arguments, ...)                                                         \
    BLOCKING(name, id, parameters, arguments, __VA_ARGS__)                                                             \
    REQUESTED(i##name, id, DROPIN_FORM_POSTED, (DROPIN_LIST parameters MPI_Comm comm), (DROPIN_LIST arguments comm),   \
              __VA_ARGS__)                                                                                             \
    REQUESTED(name##_init, id, DROPIN_FORM_PERSISTENT, (DROPIN_LIST parameters MPI_Comm comm, MPI_Info info),          \
              (DROPIN_LIST arguments comm, info), __VA_ARGS__)
#include "hosts/mpi/call/collectives.def"
#undef COLLECTIVE

void component_module_offer(component_module *module)
{
#define OFFER(name) module->super.coll_##name = module->below.coll_##name ? run_##name : NULL;
#define COLLECTIVE(Name, name, ...) OFFER(name) OFFER(i##name) OFFER(name##_init)
#include "hosts/mpi/call/collectives.def"
}
