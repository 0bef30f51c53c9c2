/* Ports and links, and the sorting of what arrives into them. Nothing from a peer is used unchecked. */
#include "bcol/verbs/verbs.h"
#include <string.h>

lmngr_status bcol_verbs_port_open(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks,
                                  const uint32_t *ids, lmcoll_port **port)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    struct verbs_port *new = malloc(sizeof *new);
    if (!new)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team's port");
    *new = (struct verbs_port){.base = {endpoint}, .size = size, .self = -1, .ranks = ranks, .ids = ids};
    /* The trial's port, which comes before the end of joining, has verbs alone. */
    lmngr_status status =
        ep->host && ep->joined ? bcol_p2p.port_open(ep->host, id, size, ranks, ids, &new->host) : LMNGR_OK;
    if (status != LMNGR_OK) {
        free(new);
        return status;
    }
    new->id = *id;
    verbs_lock(&ep->lock);
    *verbs_port_entry(ep, *id) = new;
    verbs_unlock(&ep->lock);
    *port = &new->base;
    return LMNGR_OK;
}

void bcol_verbs_port_close(lmcoll_port *base)
{
    struct verbs_port *port = (struct verbs_port *)base;
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    verbs_lock(&ep->lock);
    *verbs_port_entry(ep, port->id) = NULL;
    for (int member = 0; port->links && member < port->size; member++) {
        struct verbs_link *link = port->links[member];
        for (unsigned i = 0; link && i < VERBS_WINDOW; i++)
            if (link->inbox[i])
                verbs_fragment_free(ep, link->inbox[i]);
        free(link);
    }
    verbs_unlock(&ep->lock);
    if (port->host)
        bcol_p2p.port_close(port->host);
    free(port->links);
    free(port);
}

/* Made by whichever comes first, its opening or the peer's first fragment. NULL without memory. */
__attribute__((noinline)) static struct verbs_link *find_link(struct verbs_port *port, size_t member,
                                                              struct verbs_peer *peer)
{
    if (!port->links && !(port->links = calloc((size_t)port->size, sizeof(struct verbs_link *))))
        return NULL;
    if (!port->links[member] && (port->links[member] = malloc(sizeof(struct verbs_link))))
        *port->links[member] = (struct verbs_link){.base = {port->base.endpoint->module},
                                                   .endpoint = verbs_endpoint_of(port),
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
    lmngr_status status = bcol_verbs_activate(ep);
    if (status != LMNGR_OK && !port->host)
        return status == LMNGR_ERR_ARG ? LMNGR_ERR_SYSTEM : status; /* the call's arguments are not at fault */
    for (int i = 0; port->self < 0 && i < port->size; i++)
        if (port->ranks[i] == ep->rank)
            port->self = i;
    verbs_lock(&ep->lock);
    struct verbs_peer *peer = status == LMNGR_OK ? bcol_verbs_peer(ep, port->ranks[member]) : NULL;
    struct verbs_link *link = peer || status != LMNGR_OK ? find_link(port, (size_t)member, peer) : NULL;
    if (peer)
        bcol_verbs_connect(peer);
    verbs_unlock(&ep->lock);
    if (!link)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link to rank %d", port->ranks[member]);
    if (link->peer != peer)
        return LMI_FAIL(LMNGR_ERR_MISMATCH, "ranks %d and %d both claim to be rank %d of a team", link->peer->rank,
                        port->ranks[member], member);
    link->remote_port = port->ids[member];
    link->member = (uint32_t)port->self;
    if (port->host && (status = bcol_verbs_host_open(link, member)) != LMNGR_OK)
        return status;
    *opened = &link->base;
    return LMNGR_OK;
}

/* The rest of its state lasts as long as the port, since fragments may still come. */
void bcol_verbs_link_close(lmcoll_link *base)
{
    bcol_verbs_host_close((struct verbs_link *)base);
}

/* ---- Arrivals ---- */

__attribute__((cold)) static bool reject(struct verbs_peer *peer, unsigned rail, const char *what)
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

static inline void describe_fragment(struct verbs_fragment *fragment, const struct verbs_header *header, unsigned rail,
                                     uint32_t len)
{
    fragment->left = header->left;
    fragment->len = len;
    fragment->signature = header->signature;
    fragment->rail = rail;
}

/* NULL without memory. */
__attribute__((noinline)) static struct verbs_fragment *copy_to_heap(const struct verbs_note *note, unsigned rail,
                                                                     uint32_t len)
{
    const struct verbs_header *header = &note->header;
    bool is_offer = header->kind == VERBS_OFFER;
    struct verbs_fragment *fragment = malloc(sizeof *fragment + (is_offer ? 0 : len + sizeof *header));
    if (!fragment)
        return NULL;
    if (is_offer)
        *fragment = (struct verbs_fragment){.remote_addr = note->offer.addr, .remote_key = note->offer.key};
    else
        *fragment = (struct verbs_fragment){
            .bytes = memcpy((char *)lmi_align_up((uintptr_t)(fragment + 1), sizeof *header), header + 1, len)};
    describe_fragment(fragment, header, rail, len);
    return fragment;
}

/* A team that does not collect its fragments must not use up the slots that all teams share, so once half of them
 * are held, fragments move to the heap. */
static inline bool file_fragment(struct verbs_link *link, unsigned rail, struct verbs_slot *slot, uint32_t len)
{
    const struct verbs_note *note = (const struct verbs_note *)slot->addr;
    const struct verbs_header *header = &note->header;
    struct verbs_rail *owner = &link->endpoint->rails[rail];
    struct verbs_fragment **entry = &link->inbox[header->number % VERBS_WINDOW];
    if (LMI_UNLIKELY(header->number - link->consumed >= VERBS_WINDOW || *entry))
        return reject(link->peer, rail, "it has no credit");
    if (LMI_UNLIKELY(len > header->left || len == 0))
        return reject(link->peer, rail, "its length is wrong");
    if (LMI_UNLIKELY(owner->holdable == 0 || header->kind != VERBS_DATA))
        return !(*entry = copy_to_heap(note, rail, len)) && reject(link->peer, rail, "there is no memory");
    owner->holdable--;
    *entry = &slot->fragment;
    describe_fragment(*entry, header, rail, len);
    return true;
}

/* NULL if the message is rejected, or its port has closed since the peer learnt the id. */
static inline struct verbs_link *link_for(struct verbs_peer *peer, unsigned rail, const struct verbs_header *header)
{
    struct verbs_port *port = *verbs_port_entry(peer->endpoint, header->port);
    if (LMI_UNLIKELY(!port || port->id != header->port))
        return NULL;
    if (LMI_UNLIKELY(header->member >= (uint32_t)port->size)) {
        reject(peer, rail, "its sender is not in the team");
        return NULL;
    }
    struct verbs_link *link = port->links ? port->links[header->member] : NULL;
    if (LMI_UNLIKELY(!link))
        link = find_link(port, header->member, peer);
    if (LMI_UNLIKELY(!link || link->peer != peer))
        reject(peer, rail, link ? "it claims another rank's place" : "there is no memory");
    else if (LMI_UNLIKELY(!take_credit(link, header->consumed)))
        reject(peer, rail, "it gives credit for what was never sent");
    else
        return link;
    return NULL;
}

__attribute__((noinline)) static void take_note(struct verbs_peer *peer, unsigned rail, struct verbs_slot *slot)
{
    const struct verbs_note *note = (const struct verbs_note *)slot->addr;
    if (note->header.kind == VERBS_FAREWELL) {
        bcol_verbs_farewell(peer, note->neighbours);
        return;
    }
    struct verbs_link *link = link_for(peer, rail, &note->header);
    if (!link || note->header.kind == VERBS_CREDIT)
        return;
    if (note->header.kind == VERBS_OFFER)
        file_fragment(link, rail, slot, note->offer.len);
    else if (note->header.kind == VERBS_TAKEN)
        link->taken[(note->header.consumed - 1) % VERBS_WINDOW] = true;
    else if (note->header.kind == VERBS_WITHDRAW)
        link->withdrawn = true;
    else
        reject(peer, rail, "its kind is unknown");
}

bool bcol_verbs_arrived(struct verbs_peer *peer, unsigned rail, struct verbs_slot *slot, uint32_t len)
{
    const struct verbs_header *header = (const struct verbs_header *)slot->addr;
    if (LMI_UNLIKELY(!peer->inline_limit)) {
        if (peer->fate == VERBS_SEVERED || peer->stage < VERBS_LISTENING)
            return false;
        bcol_verbs_set_ready(peer);
    }
    if (LMI_LIKELY(header->kind == VERBS_DATA)) {
        struct verbs_link *link = link_for(peer, rail, header);
        return link && file_fragment(link, rail, slot, len - (uint32_t)sizeof *header);
    }
    if (len != sizeof(struct verbs_note))
        return reject(peer, rail, "its length is wrong");
    take_note(peer, rail, slot);
    return false;
}
