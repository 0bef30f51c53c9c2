#include "bcol/ofi/ofi.h"

#include <arpa/inet.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { JOIN_S = 15, LIFELINE_TRIAL_S = 2 };

static void close_endpoint(lmcoll_endpoint *base)
{
    struct ofi_endpoint *endpoint = (struct ofi_endpoint *)base;
    bcol_ofi_thread_stop(endpoint);
    bcol_ofi_packets_close(endpoint);
    bcol_ofi_provider_close(&endpoint->provider);
    if (endpoint->listener)
        bcol_ofi_listener_close(endpoint->listener);
    pthread_mutex_destroy(&endpoint->lock);
    free(endpoint->addresses);
    free(endpoint->peers);
    free(endpoint->ports);
    free(endpoint);
}

static lmngr_status make_address(struct ofi_endpoint *endpoint)
{
    const struct ofi_provider *provider = &endpoint->provider;
    struct ofi_address *address = &endpoint->address;
    int code = fi_getname(&provider->ep->fid, address->name, &(size_t){sizeof address->name});
    if (code != 0)
        return bcol_ofi_provider_error(provider, "fi_getname", code);
    snprintf(address->provider, sizeof address->provider, "%s", provider->info->fabric_attr->prov_name);
    address->format = provider->info->addr_format;
    if (getrandom(&address->key, sizeof address->key, GRND_NONBLOCK) != sizeof address->key)
        address->key = (uint32_t)ofi_now_ns();
    struct sockaddr_storage ip_address = {0};
    if (bcol_ofi_provider_ip_address(provider, &ip_address))
        endpoint->listener = bcol_ofi_listener_open(&ip_address, &address->lifeline);
    return LMNGR_OK;
}

static lmngr_status start(struct ofi_endpoint *endpoint)
{
    endpoint->peers = bcol_ofi_allocate(endpoint, (size_t)endpoint->size * sizeof(struct ofi_peer *));
    endpoint->ports = bcol_ofi_allocate(endpoint, sizeof(struct ofi_port *) << LMCOLL_PORT_INDEX_BITS);
    lmngr_status status = bcol_ofi_check(endpoint);
    if (status == LMNGR_OK)
        status = bcol_ofi_provider_open(&endpoint->provider, OFI_LONG_PACKET, 2 * OFI_MOST_POSTED_SENDS);
    if (status == LMNGR_OK)
        status = make_address(endpoint);
    if (status == LMNGR_OK)
        status = bcol_ofi_packets_open(endpoint);
    return status == LMNGR_OK ? bcol_ofi_thread_start(endpoint) : status;
}

static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    struct ofi_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory for the ofi module; free some");
    *endpoint =
        (struct ofi_endpoint){.base = {&bcol_ofi}, .rank = setup->rank, .size = setup->size, .places = setup->places};
    pthread_mutex_init(&endpoint->lock, NULL);
    lmngr_status status = start(endpoint);
    if (status != LMNGR_OK) {
        bcol_ofi_fail(endpoint, status);
        char reason[sizeof endpoint->error_text];
        memcpy(reason, endpoint->error_text, sizeof reason);
        close_endpoint(&endpoint->base);
        return lmcoll_module_error(status, "%s", reason);
    }
    memcpy(address, &endpoint->address, sizeof endpoint->address);
    *opened = &endpoint->base;
    return LMNGR_OK;
}

/* ---- Joining ---- */

static const char *print_ip(const struct ofi_address *address, char text[INET6_ADDRSTRLEN])
{
    const union ofi_ip_address *ip = &address->lifeline;
    const void *bytes = ip->any.sa_family == AF_INET ? (const void *)&ip->v4.sin_addr : &ip->v6.sin6_addr;
    return inet_ntop(ip->any.sa_family, bytes, text, INET6_ADDRSTRLEN) ? text : "no IP address";
}

static lmngr_status keep_addresses(struct ofi_endpoint *endpoint, const void *addresses)
{
    size_t len = (size_t)endpoint->size * sizeof *endpoint->addresses;
    if (!(endpoint->addresses = bcol_ofi_allocate(endpoint, len)))
        return bcol_ofi_check(endpoint);
    memcpy(endpoint->addresses, addresses, len);
    const struct ofi_address *first = &endpoint->addresses[0];
    for (int rank = 1; rank < endpoint->size; rank++) {
        const struct ofi_address *other = &endpoint->addresses[rank];
        char first_ip[INET6_ADDRSTRLEN], other_ip[INET6_ADDRSTRLEN];
        if (strcmp(other->provider, first->provider) != 0 || other->format != first->format)
            return lmcoll_module_error(LMNGR_ERR_MISMATCH,
                                       "rank 0 has provider %s at %s, but rank %d has %s at %s; set "
                                       "LMNGR_OFI_PROVIDER and LMNGR_OFI_INTERFACE to a network that all have",
                                       first->provider, print_ip(first, first_ip), rank, other->provider,
                                       print_ip(other, other_ip));
    }
    return LMNGR_OK;
}

/* Each rank tries one rank of the next node, so a wrong interface is an error now rather than a hang later. */
static int rank_to_greet(const struct ofi_endpoint *endpoint)
{
    const lmcoll_place *own = &endpoint->places[endpoint->rank];
    int nodes = 1, chosen = (endpoint->rank + 1) % endpoint->size;
    for (int rank = 0; rank < endpoint->size; rank++)
        nodes = endpoint->places[rank].node < nodes ? nodes : endpoint->places[rank].node + 1;
    for (int rank = 0; rank < endpoint->size && nodes > 1; rank++)
        if (endpoint->places[rank].node == (own->node + 1) % nodes &&
            endpoint->places[rank].local_rank <= own->local_rank)
            chosen = rank;
    return chosen;
}

static lmngr_status begin_join(struct ofi_endpoint *endpoint, const void *addresses)
{
    lmngr_status status = keep_addresses(endpoint, addresses);
    if (status != LMNGR_OK)
        return status;
    if (!(endpoint->greeted = bcol_ofi_peer_of(endpoint, rank_to_greet(endpoint))))
        return bcol_ofi_check(endpoint);
    const struct ofi_header hello = {.kind = OFI_HELLO, .to_member = OFI_NO_MEMBER, .from_member = OFI_NO_MEMBER};
    bcol_ofi_send(endpoint, endpoint->greeted, NULL, hello, &endpoint->address, sizeof endpoint->address);
    endpoint->joining_since_ns = ofi_now_ns();
    return LMNGR_OK;
}

static lmngr_status report_unreachable(const struct ofi_endpoint *endpoint, const struct ofi_peer *peer)
{
    char own_ip[INET6_ADDRSTRLEN], peers_ip[INET6_ADDRSTRLEN];
    return lmcoll_module_error(LMNGR_ERR_PEER,
                               "provider %s on %s (%s) cannot reach rank %d (%s): %s; set LMNGR_OFI_INTERFACE to a "
                               "network that joins the nodes, and check their firewalls",
                               endpoint->address.provider, endpoint->provider.info->domain_attr->name,
                               print_ip(&endpoint->address, own_ip), peer->rank, print_ip(&peer->address, peers_ip),
                               peer->loss ? peer->loss : "no answer");
}

static lmngr_status continue_join(struct ofi_endpoint *endpoint)
{
    struct ofi_peer *peer = endpoint->greeted;
    bcol_ofi_progress(endpoint);
    if (endpoint->error != LMNGR_OK)
        return bcol_ofi_check(endpoint);
    uint64_t now_ns = ofi_now_ns();
    if (!peer->answered_ns)
        return peer->loss || now_ns - endpoint->joining_since_ns >= JOIN_S * OFI_SECOND
                   ? report_unreachable(endpoint, peer)
                   : LMNGR_PENDING;
    /* Where a firewall refuses lifelines, living peers would seem dead. */
    enum ofi_life life = bcol_ofi_lifeline_check(&peer->lifeline, &peer->address.lifeline, now_ns);
    if (life == OFI_LIFE_UNKNOWN && now_ns - peer->answered_ns < LIFELINE_TRIAL_S * OFI_SECOND)
        return LMNGR_PENDING;
    endpoint->trusts_lifelines = life == OFI_LIFE_ALIVE;
    endpoint->has_joined = true;
    return LMNGR_OK;
}

static lmngr_status join(lmcoll_endpoint *base, const void *addresses)
{
    struct ofi_endpoint *endpoint = (struct ofi_endpoint *)base;
    pthread_mutex_lock(&endpoint->lock);
    lmngr_status status = endpoint->greeted ? LMNGR_OK : begin_join(endpoint, addresses);
    if (status == LMNGR_OK)
        status = continue_join(endpoint);
    pthread_mutex_unlock(&endpoint->lock);
    return status;
}

static void describe(lmcoll_endpoint *base, char *text, size_t room)
{
    const struct ofi_endpoint *endpoint = (struct ofi_endpoint *)base;
    char ip[INET6_ADDRSTRLEN];
    snprintf(text, room, "ofi: provider %s, interface %s (%s)\n%s", endpoint->address.provider,
             endpoint->provider.info->domain_attr->name, print_ip(&endpoint->address, ip),
             endpoint->trusts_lifelines
                 ? ""
                 : "no notice of dead ranks: the nodes cannot reach each other over TCP; set LMNGR_TIMEOUT\n");
}

const lmcoll_module bcol_ofi = {.struct_size = sizeof(lmcoll_module),
                                .version = LMCOLL_MODULE_VERSION,
                                .priority = 20,
                                .name = "ofi",
                                .flags = LMCOLL_MODULE_ENVELOPES,
                                .address_len = sizeof(struct ofi_address),
                                .open = open_endpoint,
                                .join = join,
                                .describe = describe,
                                .drained = bcol_ofi_drained,
                                .close = close_endpoint,
                                .port_open = bcol_ofi_port_open,
                                .port_close = bcol_ofi_port_close,
                                .fail = bcol_ofi_port_fail,
                                .link_open = bcol_ofi_link_open,
                                .link_close = bcol_ofi_link_close,
                                .send = bcol_ofi_link_send,
                                .peek = bcol_ofi_link_peek,
                                .release = bcol_ofi_link_release,
                                .cancel = bcol_ofi_link_cancel,
                                .broken = bcol_ofi_link_broken,
                                .compare_calls = bcol_ofi_link_compare_calls};
