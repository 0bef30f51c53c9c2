/* A library for LMNGR_MODULES. Its module declines, which leaves a note that shows that it was loaded. */
#include <lmngr/bcol.h>
#include <stdlib.h>

#ifndef NAME
#define NAME "loadable"
#endif

#if defined(IS_empty)
const char loadable_name[] = NAME;
#elif defined(IS_failing)
lmngr_status lmcoll_module_init(void)
{
    return lmcoll_module_error(LMNGR_ERR_SYSTEM, "a cable is loose");
}
#else
static lmngr_status decline(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint)
{
    (void)setup, (void)address, (void)endpoint;
    return lmcoll_module_error(LMNGR_ERR_UNSUPPORTED, "it was loaded");
}

/* As this allocates its module, a second call would find the name taken. */
lmngr_status lmcoll_module_init(void)
{
    static lmcoll_module *module;
    if (!(module = malloc(sizeof *module)))
        return LMNGR_ERR_NOMEM;
    void (*never_called)(void) = abort;
    *module = (lmcoll_module){.struct_size = sizeof *module,
                              .version = LMCOLL_MODULE_VERSION,
                              .name = NAME,
                              .open = decline,
                              .close = (__typeof__(module->close))never_called,
                              .port_open = (__typeof__(module->port_open))never_called,
                              .port_close = (__typeof__(module->port_close))never_called,
                              .group_open = (__typeof__(module->group_open))never_called,
                              .group_close = (__typeof__(module->group_close))never_called};
    return lmcoll_module_register(module);
}
#endif
