/* A library for LMNGR_MODULES. Its module joins every team and offers no operation. */
#include <lmngr/bcol.h>
#include <stdlib.h>

static const lmcoll_module module;

static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    static lmcoll_endpoint endpoint = {&module};
    (void)setup, (void)address;
    *opened = &endpoint;
    return LMNGR_OK;
}

static void close_endpoint(lmcoll_endpoint *endpoint)
{
    (void)endpoint;
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
static lmngr_status open_port(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                              lmcoll_port **opened)
{
    (void)id, (void)size, (void)ranks, (void)ids;
    if (!(*opened = malloc(sizeof **opened)))
        return LMNGR_ERR_NOMEM;
    **opened = (lmcoll_port){endpoint};
    return LMNGR_OK;
}

static void close_port(lmcoll_port *port)
{
    free(port);
}

static lmngr_status open_group(lmcoll_port *port, const lmcoll_group_setup *setup, void **group)
{
    (void)port, (void)setup, (void)group;
    return LMNGR_ERR_UNSUPPORTED;
}

static void close_group(void *group)
{
    (void)group;
}

static const lmcoll_module module = {.struct_size = sizeof module,
                                     .version = LMCOLL_MODULE_VERSION,
                                     .name = "idle",
                                     .open = open_endpoint,
                                     .close = close_endpoint,
                                     .port_open = open_port,
                                     .port_close = close_port,
                                     .group_open = open_group,
                                     .group_close = close_group};

lmngr_status lmcoll_module_init(void)
{
    return lmcoll_module_register(&module);
}
