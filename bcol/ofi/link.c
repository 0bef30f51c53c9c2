/* Messages. A sender may run EAGER_WINDOW ahead of what its receiver has used, which bounds what a late rank keeps
 * for each peer. A receiver that has begun a long message opens the window wider, for that message only. */
#include "bcol/ofi/ofi.h"

#include <stdlib.h>

enum {
    EAGER_WINDOW = 512 * 1024,
    LONG_WINDOW = 4 * 1024 * 1024,
    FRAGMENT_COST = 128,
    /* More would let a few stopped peers hold every block. */
    MOST_FRAGMENTS_TO_A_PEER = 4
};

/* A send's state. */
enum { COPYING, COPIED };

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

static struct ofi_port **slot_of(const struct ofi_endpoint *endpoint, uint32_t id)
{
    return &endpoint->ports[id & ((1U << LMCOLL_PORT_INDEX_BITS) - 1)];
}

static struct ofi_link *link_to(struct ofi_port *port, int member)
{
    struct ofi_link **link = &port->links[member];
    if (*link)
        return *link;
    struct ofi_peer *peer = bcol_ofi_peer_of(port->endpoint, port->ranks[member]);
    if (peer && (*link = bcol_ofi_allocate(port->endpoint, sizeof **link)))
        **link = (struct ofi_link){.base = {&bcol_ofi},
                                   .port = port,
                                   .peer = peer,
                                   .member = member,
                                   .send_limit = EAGER_WINDOW,
                                   .receive_limit = EAGER_WINDOW};
    return *link;
}

struct ofi_link *bcol_ofi_link_of(struct ofi_endpoint *endpoint, const struct ofi_header *header)
{
    struct ofi_port *port = *slot_of(endpoint, header->to_port);
    int member = header->from_member;
    if (!port || port->id != header->to_port || member < 0 || member >= port->size ||
        port->ranks[member] != header->rank)
        return NULL;
    return link_to(port, member);
}

struct ofi_header bcol_ofi_header_to(const struct ofi_port *port, int member, enum ofi_kind kind)
{
    return (struct ofi_header){.kind = kind,
                               .to_port = port->ids[member],
                               .from_port = port->id,
                               .to_member = member,
                               .from_member = port->me};
}

/* ---- Ports and links ---- */

lmngr_status bcol_ofi_port_open(lmcoll_endpoint *base, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                                lmcoll_port **opened)
{
    struct ofi_endpoint *endpoint = (struct ofi_endpoint *)base;
    struct ofi_port *port = calloc(1, sizeof *port + (size_t)size * sizeof(struct ofi_link *));
    if (!port)
        return lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory for a team of %d ranks; free some", size);
    *port =
        (struct ofi_port){.base = {base}, .endpoint = endpoint, .id = *id, .size = size, .ranks = ranks, .ids = ids};
    while (ranks[port->me] != endpoint->rank)
        port->me++;
    pthread_mutex_lock(&endpoint->lock);
    *slot_of(endpoint, *id) = port;
    pthread_mutex_unlock(&endpoint->lock);
    *opened = &port->base;
    return LMNGR_OK;
}

static void free_link(struct ofi_endpoint *endpoint, struct ofi_link *link)
{
    for (struct ofi_packet *packet = link->peer->outgoing; packet; packet = packet->next)
        if (packet->link == link)
            packet->link = NULL;
    for (struct ofi_fragment *fragment = link->first, *next; fragment; fragment = next) {
        next = fragment->next;
        bcol_ofi_fragment_free(endpoint, fragment);
    }
    free(link);
}

void bcol_ofi_port_close(lmcoll_port *base)
{
    struct ofi_port *port = (struct ofi_port *)base;
    struct ofi_endpoint *endpoint = port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    *slot_of(endpoint, port->id) = NULL;
    for (int member = 0; member < port->size; member++)
        if (port->links[member])
            free_link(endpoint, port->links[member]);
    pthread_mutex_unlock(&endpoint->lock);
    free(port);
}

lmngr_status bcol_ofi_link_open(lmcoll_port *base, int member, lmcoll_link **opened)
{
    struct ofi_port *port = (struct ofi_port *)base;
    pthread_mutex_lock(&port->endpoint->lock);
    struct ofi_link *link = link_to(port, member);
    lmngr_status status = link ? LMNGR_OK : bcol_ofi_check(port->endpoint);
    pthread_mutex_unlock(&port->endpoint->lock);
    if (link)
        *opened = &link->base;
    return status;
}

/* Packets may still come for it, so a link lasts as long as its port. */
void bcol_ofi_link_close(lmcoll_link *base)
{
    (void)base;
}

/* ---- Sending ---- */

static void send_fragment(struct ofi_link *link, lmcoll_message *message)
{
    if (link->send_position >= link->send_limit || link->peer->fragments_in_flight >= MOST_FRAGMENTS_TO_A_PEER)
        return;
    struct ofi_header header = bcol_ofi_header_to(link->port, link->member, OFI_DATA);
    header.sequence = link->next_to_send;
    header.signature = message->signature;
    header.amount = message->len;
    size_t len = least(message->len - message->done, OFI_FRAGMENT);
    if (!bcol_ofi_send(link->port->endpoint, link->peer, link, header, len ? message->data + message->done : NULL, len))
        return;
    link->next_to_send++;
    link->send_position += len + FRAGMENT_COST;
    message->done += len;
    message->state = message->done == message->len ? COPIED : COPYING;
}

/* It ends only once the provider is done with every fragment, so that a process may end right after it. */
lmngr_status bcol_ofi_link_send(lmcoll_message *message)
{
    struct ofi_link *link = (struct ofi_link *)message->link;
    struct ofi_endpoint *endpoint = link->port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (message->state == COPYING)
        send_fragment(link, message);
    if (message->state == COPYING || link->in_flight > 0)
        bcol_ofi_progress(endpoint);
    link->is_sending = message->state == COPYING || link->in_flight > 0;
    lmngr_status status = link->is_sending ? LMNGR_PENDING : LMNGR_OK;
    if (endpoint->error != LMNGR_OK)
        status = bcol_ofi_check(endpoint);
    pthread_mutex_unlock(&endpoint->lock);
    return status;
}

void bcol_ofi_receive_credit(struct ofi_endpoint *endpoint, const struct ofi_header *header)
{
    struct ofi_link *link = bcol_ofi_link_of(endpoint, header);
    if (link && header->amount > link->send_limit)
        link->send_limit = header->amount;
}

/* ---- Receiving ---- */

static void insert_in_sequence(struct ofi_link *link, struct ofi_fragment *fragment)
{
    struct ofi_fragment **at =
        link->first && ofi_is_before(link->last->sequence, fragment->sequence) ? &link->last->next : &link->first;
    while (*at && ofi_is_before((*at)->sequence, fragment->sequence))
        at = &(*at)->next;
    fragment->next = *at;
    *at = fragment;
    if (!fragment->next)
        link->last = fragment;
}

void bcol_ofi_receive_data(struct ofi_endpoint *endpoint, const struct ofi_header *header, struct ofi_packet *receive)
{
    struct ofi_link *link = bcol_ofi_link_of(endpoint, header);
    struct ofi_fragment *fragment = link ? bcol_ofi_fragment_take(endpoint, receive) : NULL;
    if (!fragment)
        return;
    fragment->sequence = header->sequence;
    fragment->signature = header->signature;
    fragment->message_len = header->amount;
    insert_in_sequence(link, fragment);
}

bool bcol_ofi_link_has_arrival(const struct ofi_link *link)
{
    return link->first && link->first->sequence == link->next_to_receive;
}

/* Once half of the window is used, the sender gets a whole one. */
static void grant_credit(struct ofi_link *link, size_t rest_of_message)
{
    uint64_t window = EAGER_WINDOW + least(rest_of_message, LONG_WINDOW);
    if (link->receive_limit >= link->receive_position + window / 2)
        return;
    struct ofi_header header = bcol_ofi_header_to(link->port, link->member, OFI_CREDIT);
    header.amount = link->receive_limit = link->receive_position + window;
    bcol_ofi_send(link->port->endpoint, link->peer, NULL, header, NULL, 0);
}

lmngr_status bcol_ofi_link_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct ofi_link *link = (struct ofi_link *)message->link;
    struct ofi_endpoint *endpoint = link->port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (!bcol_ofi_link_has_arrival(link))
        bcol_ofi_progress(endpoint);
    lmngr_status status = bcol_ofi_link_has_arrival(link) ? LMNGR_OK : LMNGR_PENDING;
    if (status == LMNGR_OK) {
        *bytes = link->first->bytes;
        *len = link->first->len;
        message->signature = link->first->signature;
        message->sent_len = link->first->message_len;
    } else if (endpoint->error != LMNGR_OK) {
        status = bcol_ofi_check(endpoint);
    }
    pthread_mutex_unlock(&endpoint->lock);
    return status;
}

lmngr_status bcol_ofi_link_release(lmcoll_message *message)
{
    struct ofi_link *link = (struct ofi_link *)message->link;
    struct ofi_endpoint *endpoint = link->port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    struct ofi_fragment *fragment = link->first;
    link->first = fragment->next;
    link->next_to_receive++;
    link->receive_position += fragment->len + FRAGMENT_COST;
    grant_credit(link, fragment->message_len - least(message->done, fragment->message_len));
    bcol_ofi_fragment_free(endpoint, fragment);
    pthread_mutex_unlock(&endpoint->lock);
    return LMNGR_OK;
}

/* Nothing refers to a message's data between calls. */
void bcol_ofi_link_cancel(lmcoll_message *message)
{
    (void)message;
}
