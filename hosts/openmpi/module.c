#include "hosts/openmpi/module.h"

#include "hosts/mpi/comm/comm.h"
#include "hosts/openmpi/number.h"
#include <ompi/mca/coll/base/coll_base_util.h>

typedef void module_visitor(mca_coll_base_module_t **below, ompi_communicator_t *comm);

/* Visits the module behind each of the functions that we stand in for. */
static void visit_below(component_module *module, module_visitor *visit, ompi_communicator_t *comm)
{
#define COLLECTIVE(Name, name, ...)                                                                                    \
    offsetof(mca_coll_base_comm_coll_t, coll_##name##_module),                                                         \
        offsetof(mca_coll_base_comm_coll_t, coll_i##name##_module),                                                    \
        offsetof(mca_coll_base_comm_coll_t, coll_##name##_init_module),
    static const size_t offsets[] = {
#include "hosts/mpi/call/collectives.def"
    };
#undef COLLECTIVE
    for (size_t i = 0; i < LMI_COUNT(offsets); i++) {
        mca_coll_base_module_t **below = (mca_coll_base_module_t **)((char *)&module->below + offsets[i]);
        if (*below)
            visit(below, comm);
    }
}

static void retain(mca_coll_base_module_t **below, ompi_communicator_t *comm)
{
    (void)comm;
    OBJ_RETAIN(*below);
}

/* Open MPI disables only the modules that it finds on top. */
static void let_go(mca_coll_base_module_t **below, ompi_communicator_t *comm)
{
    if ((*below)->coll_module_disable)
        (*below)->coll_module_disable(*below, comm);
    OBJ_RELEASE(*below);
    *below = NULL;
}

/* Modules are enabled from the lowest priority up, so the communicator's functions are now those below us. */
static int enable(mca_coll_base_module_t *base, ompi_communicator_t *comm)
{
    component_module *module = (component_module *)base;
    module->below = *comm->c_coll;
    visit_below(module, retain, comm);
    component_module_offer(module);
    module->number = OMPI_COMM_IS_INTER(comm) ? 0 : component_take_number(comm);
    return OMPI_SUCCESS;
}

/* Open MPI calls it for each function that it finds to be ours, which may be none. */
static int disable(mca_coll_base_module_t *base, ompi_communicator_t *comm)
{
    base->coll_module_disable = NULL;
    visit_below((component_module *)base, let_go, comm);
    return OMPI_SUCCESS;
}

static void release(mca_coll_base_module_t **below, ompi_communicator_t *comm)
{
    (void)comm;
    OBJ_RELEASE(*below);
}

static void construct(component_module *module)
{
    module->super.coll_module_enable = enable;
    module->super.coll_module_disable = disable;
    module->below = (mca_coll_base_comm_coll_t){0};
    module->record = NULL;
}

static void destruct(component_module *module)
{
    if (module->super.coll_module_disable)
        visit_below(module, release, NULL);
    if (module->record)
        dropin_comm_release(module->record);
}

static OBJ_CLASS_INSTANCE(component_module, mca_coll_base_module_t, construct, destruct);

mca_coll_base_module_t *component_module_create(void)
{
    return (mca_coll_base_module_t *)OBJ_NEW(component_module);
}

/* Every call that reaches us has come through the communicator's module. */
static component_module *module_of(MPI_Comm comm)
{
    mca_coll_base_avail_coll_t *enabled;
    OPAL_LIST_FOREACH_REV(enabled, comm->c_coll->module_list, mca_coll_base_avail_coll_t)
    {
        if (enabled->ac_module->coll_module_enable == enable)
            return (component_module *)enabled->ac_module;
    }
    __builtin_unreachable();
}

enum dropin_reason dropin_front_recall(MPI_Comm handle, struct dropin_comm **record)
{
#if DROPIN_HOST_HAS_SESSIONS
    if (handle->instance != MPI_COMM_WORLD->instance)
        return DROPIN_SESSION;
#endif
    *record = module_of(handle)->record;
    return DROPIN_HANDLED;
}

bool dropin_front_attach(MPI_Comm handle, struct dropin_comm *record)
{
    component_module *module = module_of(handle);
    if (!module->number && !OMPI_COMM_IS_INTER(handle))
        return false;
    record->number = module->number;
    module->record = record;
    return true;
}
