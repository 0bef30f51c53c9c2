/* Opens a rank's agent for one of the four modules, and joins it to the others'. */
#include "bcol/net/state.h"

#include "lmngr/core/numa.h"
#include "lmngr/core/options.h"
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_MAX_TAG = 32767, JOIN_MS = 15000, VERBS_JOIN_MS = 8000, FAILED_DRAIN_MS = 1500, MILLISECOND = 1000000 };

/* A wrong interface or a dead port should be an error now, rather than a hang later. So ranks greet the next node. */
struct joining {
    uint64_t began_ns;
    int next, previous; /* ranks to reach, or -1 */
    lmngr_status reached;
    char reason[LMI_ERROR_BYTES];
    struct trial *trial;
};

static void end_joining(struct net_endpoint *endpoint)
{
    if (endpoint->joining)
        bcol_net_trial_close(endpoint->joining->trial);
    free(endpoint->joining);
    endpoint->joining = NULL;
}

/* With the lock. */
static void begin_leaving(struct net_endpoint *endpoint)
{
    if (endpoint->draining_ns)
        return;
    endpoint->draining_ns = lmi_now_ns();
    endpoint->is_last = --endpoint->hub->stayers == 0;
}

static void drop_hub(struct net_endpoint *endpoint)
{
    struct net_hub *hub = endpoint->hub;
    if (hub->agent) {
        net_lock(hub->agent);
        begin_leaving(endpoint);
        bool is_held = --hub->holders > 0;
        net_unlock(hub->agent);
        if (is_held)
            return;
        net_close(hub->agent);
    }
    bcol_net_free_ports(hub);
    free(hub);
}

static void close_endpoint(lmcoll_endpoint *base)
{
    struct net_endpoint *endpoint = (struct net_endpoint *)base;
    end_joining(endpoint);
    if (endpoint->hub)
        drop_hub(endpoint);
    free(endpoint->records);
    free(endpoint->rail_leaders);
    free(endpoint);
}

/* ---- Opening ---- */

/* The module's own transport, and the one that takes over when that cannot. */
static lmngr_status open_hub(struct net_endpoint *endpoint)
{
    struct net_hub *hub = endpoint->hub = calloc(1, sizeof *hub);
    if (!hub || !bcol_net_table_open(&hub->table))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an endpoint; free some");
    hub->holders = hub->stayers = 1;
    const lmcoll_setup *setup = endpoint->setup;
    const lmcoll_place *place = &setup->places[setup->rank];
    size_t allowed;
    BCOL_TRY(lmi_option(LMI_OPT_TRANSPORTS, &allowed));
    bool is_watched = setup->team_flags & LMCOLL_TEAM_WATCHED, is_verbs = endpoint->transport == NET_VERBS;
    struct net_params params = {
        .handlers = &bcol_net_handlers,
        .arg = hub,
        .transports = endpoint->transport | (endpoint->has_host ? NET_HOST : (unsigned)allowed & NET_TCP),
        .required = endpoint->transport | (is_verbs && !endpoint->has_host ? NET_TCP : 0),
        /* Only a node's first rank is sure to have network work. */
        .deferred = is_verbs && place->local_rank > 0 && net_has_device("infiniband") ? NET_VERBS : 0,
        .has_no_sockets = endpoint->has_host && (is_watched || !is_verbs),
        .interfaces = setup->interfaces,
        .rank = setup->rank,
        .size = setup->size,
        .local_rank = place->local_rank,
        .host = endpoint->has_host ? setup->p2p : NULL};
    for (int rank = 0; rank < setup->size; rank++)
        params.node_ranks += setup->places[rank].node == place->node;
    endpoint->has_sockets = !params.has_no_sockets;
    BCOL_TRY(net_open(&params, &hub->agent));
    endpoint->agent = hub->agent;
    return LMNGR_OK;
}

/* A rank that had no network work may now be its node's first. */
static lmngr_status share_hub(struct net_endpoint *endpoint, struct net_hub *hub)
{
    endpoint->hub = hub;
    endpoint->agent = hub->agent;
    endpoint->has_sockets = true;
    net_lock(hub->agent);
    hub->holders++;
    hub->stayers++;
    bool is_first = endpoint->setup->places[endpoint->setup->rank].local_rank == 0;
    lmngr_status status = is_first ? net_require(hub->agent, endpoint->transport) : LMNGR_OK;
    net_unlock(hub->agent);
    return status;
}

static lmngr_status make_record(const struct net_endpoint *endpoint, struct rank_record *record)
{
    const lmcoll_p2p *host = endpoint->setup->p2p;
    size_t wants_trial = 0;
    int numa_nodes[NET_MOST_RAILS];
    if (endpoint->transport == NET_VERBS) {
        BCOL_TRY(lmi_option(LMI_OPT_VERBS_TRIAL, &wants_trial));
        /* Where it happens to run would let timing choose the rail leaders. */
        record->numa_node = (int16_t)lmi_numa_bound();
    }
    record->max_tag = host && host->max_tag ? (uint32_t)lmi_min(host->max_tag, DEFAULT_MAX_TAG) : DEFAULT_MAX_TAG;
    record->has_host = endpoint->has_host;
    record->wants_trial = wants_trial != 0;
    net_lock(endpoint->agent);
    record->rails = (uint8_t)net_list_rails(endpoint->agent, NET_VERBS, numa_nodes);
    net_unlock(endpoint->agent);
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        record->rail_numa_nodes[rail] = (int16_t)numa_nodes[rail];
    record->address = *net_address(endpoint->agent);
    return net_random(&record->token, sizeof record->token);
}

static bool gets_host(const lmcoll_setup *setup, unsigned transport)
{
    return setup->p2p && transport <= NET_HOST;
}

/* A host knows ranks by their numbers in one team, so an agent that has a host serves no other. */
static lmngr_status open_after(lmcoll_endpoint *predecessor, const lmcoll_setup *setup, void *address,
                               lmcoll_endpoint **opened)
{
    const struct net_endpoint *earlier = (struct net_endpoint *)predecessor;
    const lmcoll_module *module = setup->arg;
    unsigned transport = NET_VERBS;
    while (strcmp(net_transport_name(transport), module->name) != 0)
        transport *= 2;
    if (transport == NET_HOST && !setup->p2p)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "the host gave no p2p callbacks");
    struct net_endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an endpoint; free some");
    endpoint->base.module = module;
    endpoint->setup = setup;
    endpoint->transport = transport;
    endpoint->has_host = gets_host(setup, transport);
    endpoint->record_len = module->address_len;
    struct rank_record record = {0};
    bool shares = earlier && !gets_host(earlier->setup, transport) && !endpoint->has_host;
    lmngr_status status = shares ? share_hub(endpoint, earlier->hub) : open_hub(endpoint);
    if (status != LMNGR_OK || (status = make_record(endpoint, &record)) != LMNGR_OK) {
        close_endpoint(&endpoint->base);
        return status;
    }
    memcpy(address, &record, endpoint->record_len);
    *opened = &endpoint->base;
    return LMNGR_OK;
}

static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    return open_after(NULL, setup, address, opened);
}

/* ---- Joining ---- */

/* The rank of the node so many further round the ring that has this one's place there, or else the last. */
static int counterpart(const lmcoll_setup *setup, int steps)
{
    const lmcoll_place *own = &setup->places[setup->rank];
    int node = (own->node + setup->nodes + steps) % setup->nodes, found = -1;
    for (int rank = 0; rank < setup->size; rank++)
        if (setup->places[rank].node == node && setup->places[rank].local_rank <= own->local_rank)
            found = rank;
    return found;
}

static lmngr_status learn_ranks(struct net_endpoint *endpoint, const char *records, bool *all_want_trial)
{
    size_t len = (size_t)endpoint->setup->size * endpoint->record_len;
    uint32_t token = ((const struct rank_record *)(const void *)records)->token, max_tag = UINT32_MAX;
    bool all_have_host = true;
    for (size_t at = 0; at < len; at += endpoint->record_len) {
        const struct rank_record *record = (const void *)(records + at);
        max_tag = (uint32_t)lmi_min(max_tag, record->max_tag);
        all_have_host &= record->has_host != 0;
        *all_want_trial &= record->wants_trial != 0;
    }
    if (endpoint->has_sockets && !(endpoint->records = calloc((size_t)endpoint->setup->size, endpoint->record_len)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks; free some", endpoint->setup->size);
    net_lock(endpoint->agent);
    if (endpoint->records)
        memcpy(endpoint->records, records, len);
    /* A tag of its own keeps this job from meeting what an earlier one left unreceived. */
    net_set_host_tag(endpoint->agent, (int)(token % (max_tag + UINT64_C(1))), token);
    if (endpoint->has_host && !all_have_host) {
        lmi_set_error("some rank's host gave no p2p callbacks");
        net_withdraw(endpoint->agent, NET_HOST);
    }
    endpoint->has_host &= all_have_host;
    net_unlock(endpoint->agent);
    return endpoint->transport == NET_VERBS ? bcol_net_choose_leaders(endpoint, records) : LMNGR_OK;
}

static lmngr_status begin_joining(struct net_endpoint *endpoint, const char *records)
{
    const lmcoll_setup *setup = endpoint->setup;
    const lmcoll_place *place = &setup->places[setup->rank];
    bool all_want_trial = true, is_first = place->local_rank == 0;
    BCOL_TRY(learn_ranks(endpoint, records, &all_want_trial));
    struct joining *joining = endpoint->joining = malloc(sizeof *joining);
    if (!joining)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to join the other ranks; free some");
    *joining = (struct joining){.began_ns = lmi_now_ns(), .next = -1, .previous = -1, .reached = LMNGR_PENDING};
    if (endpoint->has_sockets || (endpoint->transport == NET_VERBS && is_first))
        joining->next = counterpart(setup, 1);
    /* Only a rank that asks after another reads its card from the host. */
    if (endpoint->transport == NET_VERBS && is_first)
        joining->previous = counterpart(setup, -1);
    if (!endpoint->has_host || !all_want_trial)
        return LMNGR_OK;
    int partner = place->node % 2 ? joining->previous : joining->next;
    return bcol_net_trial_open(endpoint, is_first && (place->node ^ 1) < setup->nodes ? partner : -1, &joining->trial);
}

/* A rank that has opened no device only sees to it that TCP gets through, if it may. */
static lmngr_status greet(struct net_endpoint *endpoint, int rank)
{
    struct net_peer *peer;
    if (rank < 0)
        return LMNGR_OK;
    BCOL_TRY(bcol_net_peer(endpoint, rank, &peer));
    net_watch(peer);
    net_progress(endpoint->agent, peer);
    if (endpoint->transport != NET_VERBS || endpoint->joining->previous >= 0)
        return net_reach(peer, endpoint->transport);
    return endpoint->has_host ? LMNGR_OK : net_reach(peer, NET_TCP);
}

static const char *remedy_for(unsigned transport)
{
    return transport == NET_VERBS ? "LMNGR_VERBS_DEVICES and LMNGR_VERBS_GID_INDEX choose other ports and addresses"
           : transport == NET_OFI
               ? "set LMNGR_OFI_INTERFACE to a network that joins the nodes, and check their firewalls"
               : "set LMNGR_TCP_INTERFACES to a network that joins the nodes, and check their firewalls";
}

static lmngr_status reach_neighbours(struct net_endpoint *endpoint, const struct joining *joining)
{
    uint64_t limit_ms = endpoint->transport == NET_VERBS ? VERBS_JOIN_MS : JOIN_MS;
    net_lock(endpoint->agent);
    lmngr_status before = greet(endpoint, joining->previous), status = greet(endpoint, joining->next);
    if (status == LMNGR_OK && before != LMNGR_OK)
        status = greet(endpoint, joining->previous);
    net_unlock(endpoint->agent);
    if (status == LMNGR_OK || (status == LMNGR_PENDING && (lmi_now_ns() - joining->began_ns) / MILLISECOND < limit_ms))
        return status;
    return LMI_FAIL(status == LMNGR_PENDING   ? LMNGR_ERR_TIMEOUT
                    : status == LMNGR_ERR_ARG ? LMNGR_ERR_PEER
                                              : status,
                    "%.300s; %s", lmngr_last_error(), remedy_for(endpoint->transport));
}

static lmngr_status advance_joining(struct net_endpoint *endpoint, struct joining *joining)
{
    if (joining->reached == LMNGR_PENDING) {
        if ((joining->reached = reach_neighbours(endpoint, joining)) == LMNGR_PENDING)
            return LMNGR_PENDING;
        snprintf(joining->reason, sizeof joining->reason, "%s", lmngr_last_error());
    }
    lmngr_status status = joining->trial ? bcol_net_trial_run(joining->trial) : LMNGR_OK;
    return status == LMNGR_PENDING || joining->reached == LMNGR_OK ? status
                                                                   : LMI_FAIL(joining->reached, "%s", joining->reason);
}

/* Giving way to the p2p module would change the rail leaders, and so let timing change the order of a reduction. */
static void obey_trial(struct net_endpoint *endpoint)
{
    const struct trial_figures *figures = &endpoint->figures;
    net_lock(endpoint->agent);
    if (figures->short_ns[TRIAL_HOST] < figures->short_ns[TRIAL_VERBS] ||
        figures->long_ns[TRIAL_HOST] < figures->long_ns[TRIAL_VERBS]) {
        lmi_set_error("the host's network was faster; LMNGR_VERBS_TRIAL=0 keeps verbs regardless");
        net_withdraw(endpoint->agent, NET_VERBS);
        endpoint->base.module = &bcol_p2p.module;
    }
    net_restrict(endpoint->agent, ~0U);
    net_unlock(endpoint->agent);
}

static lmngr_status join(lmcoll_endpoint *base, const void *records)
{
    struct net_endpoint *endpoint = (struct net_endpoint *)base;
    lmngr_status status = endpoint->joining ? LMNGR_OK : begin_joining(endpoint, records);
    if (status == LMNGR_OK && (status = advance_joining(endpoint, endpoint->joining)) == LMNGR_PENDING)
        return status;
    if (status == LMNGR_OK && endpoint->joining->trial)
        obey_trial(endpoint);
    end_joining(endpoint);
    return status;
}

/* ---- The rest of the table ---- */

static void describe(lmcoll_endpoint *base, char *text, size_t room)
{
    const struct net_endpoint *endpoint = (struct net_endpoint *)base;
    const struct trial_figures *figures = &endpoint->figures;
    FILE *out = room > 0 ? fmemopen(text, room, "w") : NULL;
    if (!out)
        return;
    text[0] = '\0';
    if (figures->short_ns[TRIAL_HOST])
        fprintf(out, "verbs: round trips in the trial: %d bytes %.1f us (host %.1f), %d KiB %.1f us (host %.1f)\n",
                TRIAL_SHORT, (double)figures->short_ns[TRIAL_VERBS] / 1e3, (double)figures->short_ns[TRIAL_HOST] / 1e3,
                TRIAL_LONG >> 10, (double)figures->long_ns[TRIAL_VERBS] / 1e3,
                (double)figures->long_ns[TRIAL_HOST] / 1e3);
    net_lock(endpoint->agent);
    net_describe(endpoint->agent, out);
    net_unlock(endpoint->agent);
    fclose(out);
    text[room - 1] = '\0';
}

/* An agent that another team still uses goes on sending. After a failure a peer may be stuck for good. */
static bool drained(lmcoll_endpoint *base)
{
    struct net_endpoint *endpoint = (struct net_endpoint *)base;
    net_lock(endpoint->agent);
    begin_leaving(endpoint);
    net_progress(endpoint->agent, NULL);
    bool is_drained =
        !endpoint->is_last || net_is_drained(endpoint->agent) ||
        (endpoint->hub->had_failure && (lmi_now_ns() - endpoint->draining_ns) / MILLISECOND > FAILED_DRAIN_MS);
    net_unlock(endpoint->agent);
    return is_drained;
}

static void sleep_on(lmcoll_port *port, uint64_t ns)
{
    net_sleep(((struct net_endpoint *)port->endpoint)->agent, ns);
}

#define MODULE(self, module_name, module_priority, record_len)                                                         \
    const struct bcol_built_in self = {.module = {.struct_size = sizeof(lmcoll_module),                                \
                                                  .version = LMCOLL_MODULE_VERSION,                                    \
                                                  .priority = (module_priority),                                       \
                                                  .name = (module_name),                                               \
                                                  .flags = LMCOLL_MODULE_ENVELOPES | BCOL_MODULE_BUILT_IN,             \
                                                  .arg = (void *)&(self).module,                                       \
                                                  .address_len = (record_len),                                         \
                                                  .open = open_endpoint,                                               \
                                                  .join = join,                                                        \
                                                  .describe = describe,                                                \
                                                  .carriers = bcol_net_carriers,                                       \
                                                  .drained = drained,                                                  \
                                                  .close = close_endpoint,                                             \
                                                  .port_close = bcol_net_port_close,                                   \
                                                  .fail = bcol_net_fail,                                               \
                                                  .sleep = sleep_on,                                                   \
                                                  .link_open = bcol_net_link_open,                                     \
                                                  .link_close = bcol_net_link_close,                                   \
                                                  .send = bcol_net_send,                                               \
                                                  .peek = bcol_net_peek,                                               \
                                                  .release = bcol_net_release,                                         \
                                                  .cancel = bcol_net_cancel,                                           \
                                                  .broken = bcol_net_broken,                                           \
                                                  .compare_calls = bcol_net_compare_calls,                             \
                                                  .has_arrival = bcol_net_has_arrival},                                \
                                       .open_after = open_after,                                                       \
                                       .port_open = bcol_net_port_open,                                                \
                                       .port_start = bcol_net_port_start}

MODULE(bcol_verbs, "verbs", 60, offsetof(struct rank_record, address.fabric));
MODULE(bcol_p2p, "p2p", 40, offsetof(struct rank_record, address));
MODULE(bcol_ofi, "ofi", 20, offsetof(struct rank_record, address.name));
MODULE(bcol_tcp, "tcp", 10, offsetof(struct rank_record, address.fabric));
