#include "probe.h"

#include "tests/coll/harness/usage.h"
#include <sys/mman.h>

enum { MOST_PROBES = 10, MOST_AREAS = 128, JOIN_POLLS = 3 };

struct endpoint {
    lmcoll_endpoint base;
    struct probe *probe;
    const lmcoll_setup *setup;
    int polls;
};

static struct probe probes[MOST_PROBES];
static size_t probe_count;
static rank_body *job_body;

/* No area is used twice. */
static struct shared {
    atomic_uint taken;
    struct area areas[MOST_AREAS];
} * shared;

struct area *probe_area(const struct probe_port *port, int member)
{
    return &shared->areas[port->ids[member]];
}

lmngr_status probe_enter(const struct probe *probe, enum callback callback)
{
    if (probe->fault.callback != callback)
        return LMNGR_OK;
    lmngr_status status = (lmngr_status)probe->fault.status;
    return probe->fault.is_mute ? status : lmcoll_module_error(status, "a cable is loose");
}

void *probe_allocate(struct probe *probe, size_t len)
{
    probe->objects++;
    return allocate(1, len);
}

void probe_free(struct probe *probe, void *object)
{
    REQUIRE(probe->objects-- > 0, "%s closes more than it opened", probe->module.name);
    free(object);
}

static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    struct probe *probe = setup->arg;
    probe->opens++;
    lmngr_status status = probe_enter(probe, OPEN);
    if (status != LMNGR_OK)
        return status;
    struct endpoint *endpoint = probe_allocate(probe, sizeof *endpoint);
    *endpoint = (struct endpoint){{probe->fault.callback == OPEN ? NULL : &probe->module}, probe, setup, 0};
    memcpy(address, &setup->rank, sizeof setup->rank);
    *opened = &endpoint->base;
    return LMNGR_OK;
}

static lmngr_status join(lmcoll_endpoint *base, const void *addresses)
{
    struct endpoint *endpoint = (struct endpoint *)base;
    for (int rank = 0; rank < endpoint->setup->size; rank++)
        REQUIRE(((const int *)addresses)[rank] == rank, "the address of rank %d is wrong", rank);
    return endpoint->polls++ < JOIN_POLLS ? LMNGR_PENDING : probe_enter(endpoint->probe, JOIN);
}

static size_t carriers(lmcoll_endpoint *base, int node, int *local_ranks, size_t room)
{
    (void)node;
    size_t count = least(((struct endpoint *)base)->probe->carriers, room);
    for (size_t i = 0; i < count; i++)
        local_ranks[i] = (int)i;
    return count;
}

static void close_endpoint(lmcoll_endpoint *base)
{
    probe_free(((struct endpoint *)base)->probe, base);
}

static lmngr_status open_port(lmcoll_endpoint *base, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                              lmcoll_port **opened)
{
    const struct endpoint *endpoint = (struct endpoint *)base;
    struct probe *probe = endpoint->probe;
    lmngr_status status = probe_enter(probe, PORT_OPEN);
    if (status != LMNGR_OK)
        return status;
    *id = shared->taken++;
    REQUIRE(*id < MOST_AREAS && size <= PROBE_RANKS, "the probe is too small for this test");
    struct probe_port *port = probe_allocate(probe, sizeof *port);
    *port = (struct probe_port){{probe->fault.callback == PORT_OPEN ? NULL : base}, probe, size, 0, ids};
    while (ranks[port->me] != endpoint->setup->rank)
        port->me++;
    *opened = &port->base;
    return LMNGR_OK;
}

static lmngr_status join_port(lmcoll_port *base)
{
    return probe_enter(((struct probe_port *)base)->probe, PORT_JOIN);
}

static void close_port(lmcoll_port *base)
{
    probe_free(((struct probe_port *)base)->probe, base);
}

static void fail(lmcoll_port *base, lmcoll_failure failure)
{
    const struct probe_port *port = (struct probe_port *)base;
    uint64_t word;
    memcpy(&word, &failure, sizeof word);
    for (int member = 0; member < port->size; member++)
        atomic_compare_exchange_strong(&probe_area(port, member)->failure, &(uint64_t){0}, word);
}

struct probe *probe_create(const char *name, int priority, unsigned kinds)
{
    REQUIRE(probe_count < MOST_PROBES, "too many probes");
    struct probe *probe = &probes[probe_count++];
    *probe = (struct probe){.module = {.struct_size = sizeof probe->module,
                                       .version = LMCOLL_MODULE_VERSION,
                                       .priority = priority,
                                       .name = name,
                                       .arg = probe,
                                       .address_len = sizeof(int),
                                       .open = open_endpoint,
                                       .join = join,
                                       .carriers = carriers,
                                       .close = close_endpoint,
                                       .port_open = open_port,
                                       .port_join = join_port,
                                       .port_close = close_port,
                                       .fail = fail},
                            .offer = {.max_len = PROBE_VECTOR, .types = UINT64_MAX, .ops = UINT64_MAX},
                            .collectives = UINT64_MAX,
                            .levels = UINT64_MAX};
    if (kinds & MESSAGES)
        probe_add_messages(&probe->module);
    if (kinds & OPERATIONS)
        probe_add_operations(&probe->module);
    return probe;
}

struct probe *probe_register(const char *name, int priority, unsigned kinds)
{
    struct probe *probe = probe_create(name, priority, kinds);
    MUST(lmcoll_module_register(&probe->module));
    return probe;
}

size_t probe_tasks(const struct probe *probe)
{
    return probe->tasks[LMCOLL_LEVEL_NODE] + probe->tasks[LMCOLL_LEVEL_NETWORK];
}

void require_transports(lmcoll_team *team, const char *transports)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE(strcmp(info.transports, transports) == 0, "the team uses %s, not %s; its notes: %s", info.transports,
            transports, info.notes);
}

static void run_and_count(struct rank *self)
{
    const struct usage before = usage_now();
    job_body(self);
    for (const struct probe *probe = probes; probe < probes + probe_count; probe++)
        REQUIRE(probe->objects == 0, "%s still has %zu objects open", probe->module.name, probe->objects);
    usage_require_released(&before);
}

void probe_job(struct job job, rank_body *body)
{
    shared = job_share(sizeof *shared);
    job_body = body;
    job.has_modules = true;
    job.limit_s = job.limit_s ? job.limit_s : 60;
    job_run(&job, run_and_count);
    munmap(shared, sizeof *shared);
}
