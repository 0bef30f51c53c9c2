/* Ports and links. A frame may come before this rank has started its port, which is then made for it, or after it has
 * closed it.
 *
 * A rank that has waited for a while says so to its peer, which then tells it when the team fails or is destroyed.
 * Over the host that could leave a message unreceived in a healthy job, so there a failure is told to every rank. */
#include "bcol/net/state.h"

#include <stdlib.h>
#include <string.h>

/* A team up to this size hears of a failure at once, even the ranks that wait for a healthy one that is late. */
enum { MOST_TOLD_UNASKED = 64, BETWEEN_LISTENINGS_NS = 50000000 };

static lmngr_status no_memory(void)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team's links; free some");
}

lmngr_status bcol_net_peer(struct net_endpoint *endpoint, int rank, struct net_peer **peer)
{
    struct rank_record record = {.address.id = (uint64_t)rank};
    if (endpoint->records)
        memcpy(&record, endpoint->records + (size_t)rank * endpoint->record_len, endpoint->record_len);
    net_address_of_rank(&record.address, record.address.id, rank);
    net_address_seal(&record.address);
    BCOL_TRY(net_find_peer(endpoint->agent, &record.address, sizeof record.address, peer));
    net_release(*peer);
    return LMNGR_OK;
}

static struct net_link *add_link(struct net_port *port, struct net_peer *peer)
{
    struct net_link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct net_link){.entry = {.number = port->entry.number, .peer_id = net_peer_address(peer)->id},
                              .port = port,
                              .peer = peer,
                              .next = port->links};
    bcol_net_enter(&port->hub->table, &link->entry);
    return port->links = link;
}

static void tell_end(struct net_peer *peer, uint64_t number, const struct notice *notice)
{
    const struct frame_header header = {.kind = notice->failure.status ? FRAME_FAILED : FRAME_CLOSED, .port = number};
    bcol_net_tell(peer, &header, notice, notice->failure.status ? sizeof *notice : 0);
}

/* ---- Frames ---- */

static bool is_well_formed(const struct net_arrival *arrival)
{
    const struct frame_header *header = arrival->header;
    if (arrival->header_len < sizeof *header || header->kind < FRAME_DATA || header->kind > FRAME_FAILED)
        return false;
    size_t body_len = header->kind == FRAME_OFFER    ? sizeof(struct offer)
                      : header->kind == FRAME_FAILED ? sizeof(struct notice)
                                                     : 0;
    if (arrival->header_len != sizeof *header + body_len)
        return false;
    return header->kind == FRAME_DATA ? header->offset <= header->len && arrival->len <= header->len - header->offset
                                      : arrival->len == 0 && header->offset == 0 && header->flags == 0;
}

/* The link of a frame that is the first on it. NULL if nobody will ever want the frame. */
static struct net_link *link_for(struct net_hub *hub, struct net_peer *peer, const struct frame_header *header)
{
    struct net_port *port = bcol_net_find_port(&hub->table, header->port);
    const struct closed_port *closed = &hub->closed[header->port % CLOSED_PORTS];
    if (!port && closed->number == header->port && header->kind == FRAME_WAITING)
        tell_end(peer, header->port, &(struct notice){.failure = closed->failure});
    bool can_be_first = header->kind == FRAME_DATA || header->kind == FRAME_OFFER || header->kind == FRAME_WAITING ||
                        header->kind == FRAME_FAILED;
    if (!can_be_first || (!port && closed->number == header->port))
        return NULL;
    if (!port && (port = malloc(sizeof *port))) {
        *port = (struct net_port){.hub = hub, .entry = {.number = header->port, .peer_id = NO_PEER}};
        bcol_net_enter(&hub->table, &port->entry);
    }
    struct net_link *link = port ? add_link(port, peer) : NULL;
    if (!link)
        net_fail(peer, no_memory());
    return link;
}

static void take_notice(struct net_port *port, const struct notice *notice)
{
    if (port->has_failed)
        return;
    port->has_failed = port->hub->had_failure = true;
    port->notice = *notice;
    port->notice.reason[sizeof notice->reason - 1] = '\0';
    port->notice.failure.status = notice->failure.status < 0 ? notice->failure.status : LMNGR_ERR_PEER;
}

static void begin(struct net_peer *peer, struct net_arrival *arrival)
{
    struct net_hub *hub = net_agent_arg(peer);
    const struct frame_header *header = arrival->header;
    if (!is_well_formed(arrival) || net_peer_address(peer)->id == NO_PEER) {
        net_fail(peer,
                 LMI_FAIL(LMNGR_ERR_PEER, "%s sent a malformed frame; it is faulty", net_peer_address(peer)->name));
        return;
    }
    struct net_link *link = bcol_net_find_link(&hub->table, header->port, peer);
    if (!link && !(link = link_for(hub, peer, header)))
        return;
    switch (header->kind) {
    case FRAME_WAITING:
        link->is_awaited = true;
        link->peers_call = header->len;
        if (link->port->is_announced)
            tell_end(peer, header->port, &link->port->notice);
        break;
    case FRAME_CLOSED:
        link->is_closed = true;
        break;
    case FRAME_FAILED:
        take_notice(link->port, (const void *)(header + 1));
        break;
    default:
        bcol_net_begin_frame(link, arrival);
    }
}

static void end(struct net_peer *peer, struct net_arrival *arrival, lmngr_status status)
{
    const struct net_hub *hub = net_agent_arg(peer);
    const struct frame_header *header = arrival->header;
    if (arrival->arg)
        bcol_net_end_frame(bcol_net_find_link(&hub->table, header->port, peer), arrival, status);
}

const struct net_handlers bcol_net_handlers = {.begin = begin, .end = end};

/* ---- Ports ---- */

lmngr_status bcol_net_port_open(lmcoll_endpoint *endpoint, const struct bcol_port_setup *setup, lmcoll_port **opened)
{
    struct net_port *port = malloc(sizeof *port);
    if (!port)
        return no_memory();
    *port = (struct net_port){
        .base = {endpoint}, .hub = ((struct net_endpoint *)endpoint)->hub, .size = setup->size, .ranks = setup->ranks};
    *opened = &port->base;
    return LMNGR_OK;
}

lmngr_status bcol_net_port_start(lmcoll_port *base, uint64_t number)
{
    struct net_port *port = (struct net_port *)base;
    struct net_hub *hub = port->hub;
    net_lock(hub->agent);
    struct net_port *early = bcol_net_find_port(&hub->table, number);
    if (early && early->is_started) {
        net_unlock(hub->agent);
        return LMI_FAIL(LMNGR_ERR_ARG, "another team has this number; give each a number of its own");
    }
    if (early) {
        bcol_net_remove(&hub->table, &early->entry);
        port->has_failed = early->has_failed;
        port->notice = early->notice;
        port->links = early->links;
        for (struct net_link *link = port->links; link; link = link->next)
            link->port = port;
        free(early);
    }
    port->entry = (struct table_entry){.number = number, .peer_id = NO_PEER};
    port->is_started = true;
    bcol_net_enter(&hub->table, &port->entry);
    net_unlock(hub->agent);
    return LMNGR_OK;
}

static void free_port(struct net_port *port, bool has_agent)
{
    struct net_hub *hub = port->hub;
    for (struct net_link *link; (link = port->links); free(link)) {
        port->links = link->next;
        if (has_agent && link->is_awaited && !port->is_announced)
            tell_end(link->peer, port->entry.number, &port->notice);
        bcol_net_abandon(link);
        bcol_net_remove(&hub->table, &link->entry);
    }
    bcol_net_remove(&hub->table, &port->entry);
    free(port);
}

void bcol_net_port_close(lmcoll_port *base)
{
    struct net_port *port = (struct net_port *)base;
    struct net_hub *hub = port->hub;
    if (!port->is_started) {
        free(port);
        return;
    }
    net_lock(hub->agent);
    hub->closed[port->entry.number % CLOSED_PORTS] = (struct closed_port){port->entry.number, port->notice.failure};
    free_port(port, true);
    net_unlock(hub->agent);
}

/* Only those that this rank never started are left, and they have no message under way. */
void bcol_net_free_ports(struct net_hub *hub)
{
    struct table *table = &hub->table;
    for (size_t i = 0; i < table->bucket_count; i++)
        while (table->buckets[i])
            free_port(bcol_net_find_port(table, table->buckets[i]->number), false);
    free(table->buckets);
}

/* ---- Links ---- */

lmngr_status bcol_net_link_open(lmcoll_port *base, int member, lmcoll_link **opened)
{
    struct net_port *port = (struct net_port *)base;
    struct net_endpoint *endpoint = endpoint_of(port);
    int rank = port->ranks ? port->ranks[member] : member;
    struct net_peer *peer;
    net_lock(endpoint->agent);
    lmngr_status status = bcol_net_peer(endpoint, rank, &peer);
    struct net_link *link = status == LMNGR_OK ? bcol_net_find_link(&port->hub->table, port->entry.number, peer) : NULL;
    if (status == LMNGR_OK && !link && !(link = add_link(port, peer)))
        status = no_memory();
    if (status == LMNGR_OK) {
        link->base.module = endpoint->base.module;
        link->rank = rank;
        *opened = &link->base;
    }
    net_unlock(endpoint->agent);
    return status;
}

/* It goes with its port. */
void bcol_net_link_close(lmcoll_link *link)
{
    (void)link;
}

/* ---- Failures ---- */

/* Visits the team's ranks on other nodes, or only those that it has links to. Without memory for some peer, that one
 * learns of a failure when it asks, or when this rank leaves. */
static void for_each_peer(struct net_port *port, bool includes_unlinked,
                          void (*visit)(struct net_port *port, struct net_peer *peer))
{
    struct net_endpoint *endpoint = endpoint_of(port);
    const lmcoll_place *places = endpoint->setup->places;
    struct net_peer *peer;
    for (int member = 0; includes_unlinked && member < port->size; member++) {
        int rank = port->ranks[member];
        if (places[rank].node != places[endpoint->setup->rank].node && bcol_net_peer(endpoint, rank, &peer) == LMNGR_OK)
            visit(port, peer);
    }
    for (const struct net_link *link = port->links; !includes_unlinked && link; link = link->next)
        visit(port, link->peer);
}

static void tell_failure(struct net_port *port, struct net_peer *peer)
{
    tell_end(peer, port->entry.number, &port->notice);
}

static void listen_to(struct net_port *port, struct net_peer *peer)
{
    net_progress(endpoint_of(port)->agent, peer);
}

/* The words of an error of this rank's own tell the others what to mend. Their own words for the rest say enough. */
void bcol_net_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct net_port *port = (struct net_port *)base;
    struct net_endpoint *endpoint = endpoint_of(port);
    char reason[LMI_ERROR_BYTES];
    struct notice notice = {.failure = failure};
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    if (failure.status != LMNGR_ERR_PEER && failure.status != LMNGR_ERR_TIMEOUT &&
        failure.status != LMNGR_ERR_ABORTED && failure.status != LMNGR_ERR_MISMATCH)
        memcpy(notice.reason, reason, strnlen(reason, sizeof notice.reason - 1));
    net_lock(endpoint->agent);
    take_notice(port, &notice);
    if (!port->is_announced)
        for_each_peer(port, endpoint->has_host || port->size <= MOST_TOLD_UNASKED, tell_failure);
    port->is_announced = true;
    if (endpoint->has_host)
        net_progress(endpoint->agent, NULL);
    net_unlock(endpoint->agent);
    lmi_set_error("%s", reason);
}

static void say_waiting(struct net_link *link, uint64_t call)
{
    if ((link->has_asked && call == link->own_call) || net_route(link->peer) == NET_HOST)
        return;
    link->has_asked = true;
    link->own_call = call;
    bcol_net_tell(link->peer, &(struct frame_header){.kind = FRAME_WAITING, .port = link->entry.number, .len = call},
                  NULL, 0);
}

/* Sets the last error if there is more to say than the failure does. A fault of this rank's own is no failure of a
 * peer's: the link's messages report it. */
static bool find_failure(struct net_link *link, lmcoll_failure *failure)
{
    const struct net_port *port = link->port;
    if (port->has_failed) {
        *failure = port->notice.failure;
        lmi_set_error("%s", port->notice.reason);
        return true;
    }
    lmngr_status status = net_peer_status(link->peer);
    if (status == LMNGR_OK ? !link->is_closed : net_is_own_fault(link->peer))
        return false;
    *failure = (lmcoll_failure){link->rank, status == LMNGR_OK ? LMNGR_ERR_PEER : status};
    return true;
}

bool bcol_net_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    struct net_link *link = (struct net_link *)base;
    struct net_agent *agent = endpoint_of(link->port)->agent;
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    net_lock(agent);
    if (net_peer_status(link->peer) == LMNGR_OK) {
        net_progress(agent, link->peer);
        net_watch(link->peer);
        say_waiting(link, link->own_call);
    }
    /* A notice from the host is read only by asking after its sender. */
    uint64_t now_ns = lmi_now_ns();
    if (endpoint_of(link->port)->has_host && now_ns - link->port->listened_ns > BETWEEN_LISTENINGS_NS) {
        link->port->listened_ns = now_ns;
        for_each_peer(link->port, link->port->size <= MOST_TOLD_UNASKED, listen_to);
    }
    lmi_set_error("%s", reason);
    bool is_broken = find_failure(link, failure);
    net_unlock(agent);
    return is_broken;
}

uint64_t bcol_net_compare_calls(lmcoll_link *base, uint64_t call)
{
    struct net_link *link = (struct net_link *)base;
    struct net_agent *agent = endpoint_of(link->port)->agent;
    net_lock(agent);
    say_waiting(link, call);
    uint64_t peers_call = link->peers_call;
    net_unlock(agent);
    return peers_call;
}
