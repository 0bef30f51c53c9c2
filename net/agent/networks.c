/* The table of drivers: which an agent opens, and what it says of them. */
#include "net/agent/agent.h"

#include "net/host/host.h"
#include "net/ofi/ofi.h"
#include "net/tcp/tcp.h"
#include "net/verbs/verbs.h"
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    const struct net_driver *driver; /* NULL if the build lacks it */
} known[NET_NETWORKS] = {
#if LMNGR_WITH_VERBS
    [NET_BY_VERBS] = {"verbs", &net_verbs},
#else
    [NET_BY_VERBS] = {"verbs", NULL},
#endif
    [NET_BY_HOST] = {"p2p", &net_host},
#if LMNGR_WITH_FABRIC
    [NET_BY_OFI] = {"ofi", &net_ofi},
#else
    [NET_BY_OFI] = {"ofi", NULL},
#endif
    [NET_BY_TCP] = {"tcp", &net_tcp}};

const char *net_transport_name(unsigned transport)
{
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++)
        if (net_transport_of(index) == transport)
            return known[index].name;
    return "none";
}

void net_close_network(struct net_agent *agent, enum net_network_index index)
{
    struct net_slot *slot = &agent->slots[index];
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    if (slot->state == NET_OPEN)
        slot->network.driver->close(&slot->network);
    if (slot->state != NET_ABSENT)
        slot->why_absent = strdup(reason);
    slot->state = NET_ABSENT;
    slot->network.needs_thread = false;
    lmi_set_error("%s", reason);
}

static lmngr_status open_network(struct net_agent *agent, enum net_network_index index)
{
    struct net_slot *slot = &agent->slots[index];
    slot->state = known[index].driver ? NET_OPEN : NET_DEFERRED;
    lmngr_status status = known[index].driver ? known[index].driver->open(&slot->network, &agent->address)
                                              : LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "lmngr was built without it");
    if (status != LMNGR_OK)
        net_close_network(agent, index);
    return status;
}

struct net_network *net_use_network(struct net_agent *agent, enum net_network_index index)
{
    struct net_slot *slot = &agent->slots[index];
    if (slot->state == NET_DEFERRED)
        open_network(agent, index);
    if (slot->state == NET_OPEN)
        return &slot->network;
    lmi_set_error("%s has no %s: %s", agent->address.name, known[index].name,
                  slot->why_absent ? slot->why_absent : "LMNGR_TRANSPORTS leaves it out");
    return NULL;
}

lmngr_status net_require(struct net_agent *agent, unsigned transport)
{
    return net_use_network(agent, net_index_of(transport)) ? LMNGR_OK : LMNGR_ERR_UNSUPPORTED;
}

static struct net_network describe_needs(struct net_agent *agent, enum net_network_index index,
                                         const struct net_events *events)
{
    const struct net_params *params = &agent->params;
    unsigned worse = ~(2 * net_transport_of(index) - 1);
    struct net_network network = {.driver = known[index].driver,
                                  .events = events,
                                  .lock = &agent->lock,
                                  .epoll_fd = agent->epoll_fd,
                                  .host = params->host ? &agent->host : NULL,
                                  .interfaces = params->interfaces,
                                  .is_for_team = net_is_team(agent),
                                  .peers = net_is_team(agent) ? params->size - 1 : INT32_MAX,
                                  .local_rank = params->local_rank,
                                  .node_ranks = params->node_ranks > 0 ? params->node_ranks : 1,
                                  .has_fallback = (agent->carriers & worse) != 0};
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        network.numa_nodes[rail] = -1;
    return network;
}

lmngr_status net_open_networks(struct net_agent *agent, const struct net_events *events)
{
    struct net_params *params = &agent->params;
    agent->carriers = params->transports & (NET_VERBS | NET_OFI | NET_TCP | (params->host ? NET_HOST : 0));
    if (agent->carriers == 0) {
        agent->carriers = NET_TCP;
        params->interfaces = "lo";
    }
    agent->routes = agent->carriers;
    agent->allowed = agent->carriers | (params->has_no_sockets ? 0 : NET_TCP);
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++) {
        unsigned transport = net_transport_of(index);
        if (!(agent->allowed & transport))
            continue;
        agent->slots[index].network = describe_needs(agent, index, events);
        agent->slots[index].state = NET_DEFERRED;
        lmngr_status status = params->deferred & transport ? LMNGR_OK : open_network(agent, index);
        if (status == LMNGR_ERR_ARG || (status != LMNGR_OK && params->required & transport))
            return status;
    }
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++)
        if (agent->slots[index].state != NET_ABSENT && agent->carriers & net_transport_of(index))
            return LMNGR_OK;
    enum net_network_index last = NET_BY_TCP;
    while (!(agent->carriers & net_transport_of(last)))
        last--;
    net_use_network(agent, last);
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s; LMNGR_TRANSPORTS must allow a network that works", lmngr_last_error());
}

static struct net_network *network_with_access(struct net_agent *agent)
{
    return agent->slots[NET_BY_VERBS].state == NET_OPEN ? &agent->slots[NET_BY_VERBS].network : NULL;
}

lmngr_rcache *net_cache(struct net_agent *agent, size_t *longest)
{
    struct net_network *network = network_with_access(agent);
    return network ? network->driver->cache(network, longest ? longest : &(size_t){0}) : NULL;
}

bool net_key_of(struct net_agent *agent, const lmngr_reg *reg, const void *addr, size_t len, bool is_remote,
                struct net_key *key)
{
    struct net_network *network = network_with_access(agent);
    return network && network->driver->key(network, reg, addr, len, is_remote, key);
}

unsigned net_list_rails(const struct net_agent *agent, unsigned transport, int numa_nodes[NET_MOST_RAILS])
{
    const struct net_slot *slot = &agent->slots[net_index_of(transport)];
    memcpy(numa_nodes, slot->network.numa_nodes, sizeof slot->network.numa_nodes);
    return slot->state == NET_OPEN ? slot->network.rails : 0;
}

void net_set_home_rail(struct net_agent *agent, unsigned transport, unsigned rail)
{
    agent->slots[net_index_of(transport)].network.home_rail = rail;
}

void net_set_host_tag(struct net_agent *agent, int tag, uint32_t token)
{
    agent->slots[NET_BY_HOST].network.host_tag = tag;
    agent->slots[NET_BY_HOST].network.host_token = token;
}

static void describe_history(const struct net_slot *slot, const char *name, FILE *out)
{
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++) {
        const struct net_rail_history *history = &slot->history[rail];
        if (history->failures > 0)
            fprintf(out, "%s: rail %u lost %zu connection%s and regained %zu; the first because %s\n", name, rail,
                    history->failures, history->failures == 1 ? "" : "s", history->returns,
                    history->first_reason ? history->first_reason : "it fell silent");
    }
    if (slot->declined > 0)
        fprintf(out, "%s: other transports serve %zu peer%s; the first because %s\n", name, slot->declined,
                slot->declined == 1 ? "" : "s", slot->why_declined ? slot->why_declined : "it was refused");
}

void net_describe(struct net_agent *agent, FILE *out)
{
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++) {
        struct net_slot *slot = &agent->slots[index];
        if (slot->why_absent)
            fprintf(out, "no %s: %s\n", known[index].name, slot->why_absent);
        if (slot->state == NET_OPEN && slot->network.driver->describe && agent->carriers & net_transport_of(index))
            slot->network.driver->describe(&slot->network, out);
        describe_history(slot, known[index].name, out);
    }
}
