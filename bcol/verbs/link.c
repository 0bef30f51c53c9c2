/* Ports and links, and the sorting of what arrives into them. Nothing from a peer is used unchecked. */
#include "bcol/verbs/verbs.h"
#include <stdlib.h>
#include <string.h>

lmngr_status bcol_verbs_port_open(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                  const uint32_t *ids, lmcoll_port **port)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    struct verbs_port *new = malloc(sizeof *new);
    if (!new)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team's port");
    *new = (struct verbs_port){.base = {endpoint}, .id = *id, .size = size, .self = -1, .ranks = ranks, .ids = ids};
    pthread_mutex_lock(&ep->lock);
    *verbs_port_entry(ep, *id) = new;
    pthread_mutex_unlock(&ep->lock);
    *port = &new->base;
    return LMNGR_OK;
}

void bcol_verbs_fragment_free(struct verbs_endpoint *ep, struct verbs_fragment *fragment)
{
    if (fragment->reg)
        lmngr_rcache_put(fragment->reg);
    if (fragment->slot) {
        ep->rails[fragment->rail].holdable++;
        bcol_verbs_post_receive(ep, fragment->rail, fragment->slot);
    } else {
        free(fragment);
    }
}

void bcol_verbs_port_close(lmcoll_port *base)
{
    struct verbs_port *port = (struct verbs_port *)base;
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    pthread_mutex_lock(&ep->lock);
    *verbs_port_entry(ep, port->id) = NULL;
    for (int member = 0; port->links && member < port->size; member++) {
        struct verbs_link *link = port->links[member];
        for (unsigned i = 0; link && i < VERBS_WINDOW; i++)
            if (link->inbox[i])
                bcol_verbs_fragment_free(ep, link->inbox[i]);
        free(link);
    }
    pthread_mutex_unlock(&ep->lock);
    free(port->links);
    free(port);
}

/* Made by whichever comes first, its opening or the peer's first fragment. NULL without memory. */
static struct verbs_link *find_link(struct verbs_port *port, size_t member, struct verbs_peer *peer)
{
    if (!port->links && !(port->links = calloc((size_t)port->size, sizeof(struct verbs_link *))))
        return NULL;
    if (!port->links[member] && (port->links[member] = malloc(sizeof(struct verbs_link))))
        *port->links[member] = (struct verbs_link){.base = {&bcol_verbs},
                                                   .port = port,
                                                   .peer = peer,
                                                   .sent = VERBS_FIRST_NUMBER,
                                                   .credited = VERBS_FIRST_NUMBER,
                                                   .retired = VERBS_FIRST_NUMBER,
                                                   .consumed = VERBS_FIRST_NUMBER,
                                                   .reported = VERBS_FIRST_NUMBER};
    return port->links[member];
}

lmngr_status bcol_verbs_link_open(lmcoll_port *base, int member, lmcoll_link **opened)
{
    struct verbs_port *port = (struct verbs_port *)base;
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    for (int i = 0; port->self < 0 && i < port->size; i++)
        if (port->ranks[i] == ep->rank)
            port->self = i;
    pthread_mutex_lock(&ep->lock);
    struct verbs_peer *peer = bcol_verbs_peer(ep, port->ranks[member]);
    struct verbs_link *link = peer ? find_link(port, (size_t)member, peer) : NULL;
    pthread_mutex_unlock(&ep->lock);
    if (!link)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to rank %d", port->ranks[member]);
    if (link->peer != peer)
        return LMI_FAIL(LMNGR_ERR_MISMATCH, "ranks %d and %d both claim to be rank %d of a team", link->peer->rank,
                        peer->rank, member);
    link->remote_port = port->ids[member];
    *opened = &link->base;
    return LMNGR_OK;
}

/* Its state lasts as long as the port, since fragments may still come. */
void bcol_verbs_link_close(lmcoll_link *link)
{
    (void)link;
}

struct verbs_header bcol_verbs_header(struct verbs_link *link, enum verbs_kind kind)
{
    link->reported = link->consumed;
    return (struct verbs_header){.kind = kind,
                                 .sender = (uint32_t)link->peer->endpoint->rank,
                                 .port = link->remote_port,
                                 .member = (uint32_t)link->port->self,
                                 .number = link->sent,
                                 .consumed = link->consumed};
}

static bool reject(struct verbs_peer *peer, unsigned rail, const char *what)
{
    bcol_verbs_lose(peer, VERBS_SEVERED, "cannot take a message from rank %d on %s: %s", peer->rank,
                    peer->endpoint->rails[rail].name, what);
    return false;
}

/* Rails overtake each other, so credit may be old. It is never for what was not sent. */
static bool take_credit(struct verbs_link *link, uint32_t consumed)
{
    uint32_t gain = consumed - link->credited;
    if (gain <= link->sent - link->credited)
        link->credited = consumed;
    return (int32_t)(consumed - link->sent) <= 0;
}

/* A team that does not collect its fragments must not use up the slots that all teams share, so once half of them
 * are held, fragments move to the heap. */
static bool file_fragment(struct verbs_link *link, struct verbs_slot *slot, struct verbs_fragment fragment)
{
    const struct verbs_header *header = (const struct verbs_header *)slot->addr;
    struct verbs_rail *rail = &link->peer->endpoint->rails[fragment.rail];
    struct verbs_fragment **entry = &link->inbox[header->number % VERBS_WINDOW];
    if (header->number - link->consumed >= VERBS_WINDOW || *entry)
        return reject(link->peer, fragment.rail, "it has no credit");
    if (fragment.len == 0 || fragment.len > fragment.left)
        return reject(link->peer, fragment.rail, "its length is wrong");
    if (rail->holdable > 0 && fragment.bytes) {
        rail->holdable--;
        fragment.slot = slot;
        *entry = &slot->fragment;
    } else if (!(*entry = malloc(sizeof fragment + (fragment.bytes ? fragment.len + sizeof *header : 0)))) {
        return reject(link->peer, fragment.rail, "there is no memory");
    } else if (fragment.bytes) {
        fragment.bytes =
            memcpy((char *)lmi_align_up((uintptr_t)(*entry + 1), sizeof *header), fragment.bytes, fragment.len);
    }
    **entry = fragment;
    return fragment.slot != NULL;
}

bool bcol_verbs_arrived(struct verbs_peer *peer, unsigned rail, struct verbs_slot *slot, uint32_t len)
{
    const struct verbs_note *note = (const struct verbs_note *)slot->addr;
    const struct verbs_header *header = &note->header;
    if (peer->fate == VERBS_SEVERED)
        return false;
    peer->stage = VERBS_READY;
    if (header->kind != VERBS_DATA && len != sizeof *note)
        return reject(peer, rail, "its length is wrong");
    if (header->kind == VERBS_FAREWELL) {
        bcol_verbs_farewell(peer, note->neighbours);
        return false;
    }
    struct verbs_port *port = verbs_find_port(peer->endpoint, header->port);
    if (!port)
        return false;
    if (header->member >= (uint32_t)port->size)
        return reject(peer, rail, "its sender is not in the team");
    struct verbs_link *link = find_link(port, header->member, peer);
    if (!link || link->peer != peer)
        return reject(peer, rail, link ? "it claims another rank's place" : "there is no memory");
    if (!take_credit(link, header->consumed))
        return reject(peer, rail, "it gives credit for what was never sent");

    struct verbs_fragment fragment = {.left = header->left, .rail = rail};
    switch (header->kind) {
    case VERBS_DATA:
        fragment.bytes = (const char *)(header + 1);
        fragment.len = len - (uint32_t)sizeof *header;
        return file_fragment(link, slot, fragment);
    case VERBS_OFFER:
        fragment.remote_addr = note->offer.addr;
        fragment.remote_key = note->offer.key;
        fragment.len = note->offer.len;
        return file_fragment(link, slot, fragment);
    case VERBS_WITHDRAW:
        link->withdrawn = true;
        return false;
    case VERBS_CREDIT:
        return false;
    default:
        return reject(peer, rail, "its kind is unknown");
    }
}
