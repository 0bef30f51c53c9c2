/* Cuts messages into fragments and puts them together again. Each end decides alone whether its own buffer is
 * registered or staged, so neither ever waits to hear what the other chose. */
#include "bcol/verbs/verbs.h"
#include <string.h>

enum {
    MIN_OFFER = 16 << 10,
    MAX_OFFER = 4 << 20,
    READ_PACKETS = 256,
    MIN_IN_PLACE = 1024 /* copying less is cheaper than finding its block and waiting for the completion */
};

#define SETTLE_TIME (1500 * VERBS_MS)
#define CULPRITS_SETTLE_TIME (200 * VERBS_MS)

/* A carrier keeps to the rail near it, since the node's other carriers fill the rest. */
static unsigned rails_for(const struct verbs_peer *peer, const lmcoll_message *message)
{
    return message->by_carrier && peer->endpoint->has_carrier_for_each_rail ? 1 : peer->rail_count;
}

static unsigned next_rail(const struct verbs_peer *peer, const lmcoll_message *message, size_t stripe)
{
    return (unsigned)((peer->home_rail + message->done / stripe % rails_for(peer, message)) % peer->rail_count);
}

/* The caller sends it, so the credit in it counts as reported. */
static inline struct verbs_header header_for(struct verbs_link *link, enum verbs_kind kind, uint32_t signature,
                                             uint64_t left)
{
    link->reported = link->consumed;
    return (struct verbs_header){.sender = (uint32_t)link->endpoint->rank,
                                 .port = link->remote_port,
                                 .member = link->member,
                                 .number = link->sent,
                                 .consumed = link->consumed,
                                 .signature = signature,
                                 .kind = kind,
                                 .left = left & VERBS_LONGEST};
}

/* ---- Sending ---- */

static inline void post_inline(struct verbs_link *link, lmcoll_message *message, unsigned rail, uint32_t len)
{
    struct verbs_header header = header_for(link, VERBS_DATA, message->signature, message->len - message->done);
    struct ibv_sge pieces[] = {{(uintptr_t)&header, sizeof header, 0},
                               {(uintptr_t)message->data + message->done, len, 0}};
    struct ibv_send_wr request; /* zeroing the fields that a send ignores would take longer than all the rest */
    request.next = NULL;
    request.sg_list = pieces;
    request.num_sge = 2;
    request.opcode = IBV_WR_SEND;
    request.send_flags = IBV_SEND_INLINE;
    request.imm_data = 0;
    link->sent++;
    message->done += len;
    verbs_post(link->peer, rail, &request, (struct verbs_op){0});
}

static void post_from_slot(struct verbs_link *link, lmcoll_message *message, unsigned rail, uint32_t len,
                           struct verbs_slot *slot)
{
    const char *bytes = message->data + message->done;
    struct verbs_header *header = (struct verbs_header *)slot->addr;
    struct verbs_op op = {.slot = slot};
    struct ibv_sge pieces[] = {{(uintptr_t)header, sizeof *header, slot->keys[rail]}, {(uintptr_t)bytes, len, 0}};
    struct ibv_send_wr request = {.sg_list = pieces, .num_sge = 2, .opcode = IBV_WR_SEND};
    *header = header_for(link, VERBS_DATA, message->signature, message->len - message->done);
    if (message->len > MIN_IN_PLACE && bcol_verbs_pool_key(link->endpoint, rail, bytes, len, &pieces[1].lkey)) {
        op.busy = &link->sends_busy;
    } else {
        memcpy(header + 1, bytes, len);
        pieces[0].length += len;
        request.num_sge = 1;
    }
    link->sent++;
    message->done += len;
    verbs_post(link->peer, rail, &request, op);
}

/* False if it must wait for room. */
static bool send_bytes(struct verbs_link *link, lmcoll_message *message)
{
    struct verbs_peer *peer = link->peer;
    unsigned rail = next_rail(peer, message, peer->fragment_len);
    uint32_t len = (uint32_t)lmi_min(message->len - message->done, peer->fragment_len);
    if (!verbs_can_post(peer, rail))
        return false;
    if (len < peer->inline_limit) {
        post_inline(link, message, rail, len);
        return true;
    }
    struct verbs_slot *slot = bcol_verbs_take_slot(peer);
    if (slot)
        post_from_slot(link, message, rail, len, slot);
    return slot != NULL;
}

/* Each stripe is registered only on the rail that carries it. False if it must be staged. */
static bool send_offer(struct verbs_link *link, lmcoll_message *message)
{
    struct verbs_peer *peer = link->peer;
    size_t share = lmi_align_up((message->len - 1) / rails_for(peer, message) + 1, 4096);
    size_t stripe = lmi_min(lmi_max(share, MIN_OFFER), MAX_OFFER);
    unsigned rail = next_rail(peer, message, stripe);
    const char *bytes = message->data + message->done;
    uint32_t len = (uint32_t)lmi_min(message->len - message->done, stripe);
    struct ibv_mr *mr = bcol_verbs_pin(peer->endpoint, rail, bytes, len, LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ,
                                       &link->offered[link->sent % VERBS_WINDOW]);
    if (!mr)
        return false;
    struct verbs_note note = {.header = header_for(link, VERBS_OFFER, message->signature, message->len - message->done),
                              .offer = {.addr = (uintptr_t)bytes, .len = len, .key = mr->rkey}};
    bcol_verbs_post_note(peer, rail, &note, NULL);
    link->taken[link->sent++ % VERBS_WINDOW] = false;
    link->offers++;
    message->done += len;
    return true;
}

/* Credit by another rail is not enough. The peer's device may have repeated a read that it thought lost, and if that
 * finds its key gone, the queue pair breaks. */
static void retire_offers(struct verbs_link *link)
{
    for (; link->offers && link->retired != link->credited; link->retired++) {
        lmngr_reg **reg = &link->offered[link->retired % VERBS_WINDOW];
        if (!*reg)
            continue;
        if (!link->taken[link->retired % VERBS_WINDOW])
            return;
        lmngr_rcache_put(*reg);
        *reg = NULL;
        link->offers--;
    }
    link->retired = link->credited;
}

static bool is_staged(struct verbs_endpoint *ep, const lmcoll_message *message)
{
    uint32_t key;
    /* The pool's own key would open every block to the peer. */
    return message->len <= VERBS_EAGER_LIMIT || message->len > ep->direct_limit ||
           bcol_verbs_pool_key(ep, 0, message->data, message->len, &key);
}

static lmngr_status advance_send(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_peer *peer = link->peer;
    if (!message->state)
        message->state = VERBS_SENDING | (is_staged(peer->endpoint, message) ? VERBS_STAGED : 0);
    if (peer->stage != VERBS_READY)
        return LMNGR_PENDING;
    retire_offers(link);
    while (message->done < message->len && link->sent - link->retired < VERBS_WINDOW && peer->fate == VERBS_ALIVE) {
        if (!(message->state & VERBS_STAGED) && !send_offer(link, message))
            message->state |= VERBS_STAGED;
        else if ((message->state & VERBS_STAGED) && !send_bytes(link, message))
            break;
    }
    bool finished = message->done == message->len && !link->offers && !link->sends_busy;
    return finished && peer->fate != VERBS_SEVERED ? LMNGR_OK : LMNGR_PENDING;
}

/* Polls only if the message cannot move without. */
__attribute__((noinline)) static lmngr_status drive(lmcoll_message *message, lmngr_status (*advance)(lmcoll_message *))
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    lmngr_status status = advance(message);
    if (status != LMNGR_PENDING)
        return status;
    bool lost = link->peer->fate != VERBS_ALIVE;
    bcol_verbs_poll(link->endpoint);
    status = advance(message);
    if (LMI_LIKELY(status != LMNGR_PENDING || !lost))
        return status;
    link->hopeless = true;
    if (link->peer->fate != VERBS_SEVERED || link->peer->suspect_until)
        return LMNGR_PENDING; /* broken() names the rank that is gone */
    bcol_verbs_explain(link->peer);
    return LMNGR_ERR_SYSTEM;
}

lmngr_status bcol_verbs_send(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    lmngr_status status;
    if (LMI_UNLIKELY(link->sends_by_host) &&
        ((status = bcol_verbs_host_send(message)) != LMNGR_OK || link->sends_by_host))
        return status;
    struct verbs_lock *lock = &link->endpoint->lock;
    verbs_lock(lock);
    const struct verbs_peer *peer = link->peer;
    bool goes_at_once = message->len < peer->inline_limit && link->sent - link->credited < VERBS_WINDOW &&
                        verbs_can_post(peer, peer->home_rail);
    if (LMI_LIKELY(goes_at_once))
        post_inline(link, message, peer->home_rail, (uint32_t)message->len);
    status = goes_at_once && peer->inline_limit ? LMNGR_OK : drive(message, advance_send);
    verbs_unlock(lock);
    return status;
}

/* ---- Receiving ---- */

static lmngr_status place_offer(struct verbs_endpoint *ep, struct verbs_fragment *fragment,
                                const lmcoll_message *message, size_t offset)
{
    if (offset + fragment->len > message->len) {
        fragment->destination = fragment->overflow = malloc(fragment->len);
        return fragment->overflow ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a message that is too long");
    }
    fragment->destination = message->data + offset;
    fragment->direct =
        bcol_verbs_pool_key(ep, fragment->rail, fragment->destination, fragment->len, &fragment->local_key);
    if (fragment->direct || offset + fragment->left > ep->direct_limit)
        return LMNGR_OK;
    struct ibv_mr *mr = bcol_verbs_pin(ep, fragment->rail, fragment->destination, fragment->len,
                                       LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE, &fragment->reg);
    fragment->direct = mr != NULL;
    fragment->local_key = mr ? mr->lkey : 0;
    return LMNGR_OK;
}

/* Bytes that may be asked for at once. Ethernet drops the end of a long burst, and a lost response is slow to repeat.
 */
static size_t read_window(const struct verbs_rail *rail)
{
    return rail->attr.link_layer == IBV_LINK_LAYER_ETHERNET ? (size_t)READ_PACKETS * 128 << rail->attr.active_mtu
                                                            : SIZE_MAX;
}

static void read_offer(struct verbs_link *link, struct verbs_fragment *fragment)
{
    struct verbs_peer *peer = link->peer;
    struct verbs_endpoint *ep = peer->endpoint;
    unsigned rail = fragment->rail;
    size_t window = read_window(&ep->rails[rail]);
    size_t most = fragment->direct ? lmi_min(ep->rails[rail].attr.max_msg_sz, window / 4) : ep->slot_size;
    while (fragment->requested < fragment->len && peer->paths[rail].reading < window && !link->withdrawn &&
           verbs_can_post(peer, rail)) {
        struct verbs_op op = {.busy = &link->reads_busy,
                              .fragment = fragment,
                              .offset = fragment->requested,
                              .len = (uint32_t)lmi_min(fragment->len - fragment->requested, most)};
        struct ibv_sge piece = {(uintptr_t)fragment->destination + op.offset, op.len, fragment->local_key};
        if (!fragment->direct) {
            if (!(op.slot = bcol_verbs_take_slot(peer)))
                return;
            piece = (struct ibv_sge){(uintptr_t)op.slot->addr, op.len, op.slot->keys[rail]};
        }
        struct ibv_send_wr request = {.sg_list = &piece,
                                      .num_sge = 1,
                                      .opcode = IBV_WR_RDMA_READ,
                                      .wr.rdma = {fragment->remote_addr + op.offset, fragment->remote_key}};
        fragment->requested += op.len;
        peer->paths[rail].reading += op.len;
        verbs_post(peer, rail, &request, op);
    }
}

/* Checks that the message's fragments fit together, and reads all that is offered, so that rails work at once. */
static lmngr_status advance_receive(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_fragment *first = link->inbox[link->consumed % VERBS_WINDOW], *fragment;
    if (!first)
        return LMNGR_PENDING;
    size_t offset = message->done, total = offset ? message->sent_len : first->left;
    for (uint32_t i = 0; i < VERBS_WINDOW && offset < total; i++, offset += fragment->len) {
        if (!(fragment = link->inbox[(link->consumed + i) % VERBS_WINDOW]))
            break;
        if (LMI_UNLIKELY(fragment->left != total - offset))
            return LMI_FAIL(LMNGR_ERR_SYSTEM, "the fragments of a message from rank %d do not fit together",
                            link->peer->rank);
        if (fragment->bytes)
            continue;
        lmngr_status status = fragment->destination ? LMNGR_OK : place_offer(link->endpoint, fragment, message, offset);
        if (status != LMNGR_OK)
            return status;
        read_offer(link, fragment);
    }
    return first->bytes || (first->arrived == first->len && !link->withdrawn) ? LMNGR_OK : LMNGR_PENDING;
}

lmngr_status bcol_verbs_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    lmngr_status status;
    if (LMI_UNLIKELY(link->receives_by_host) &&
        ((status = bcol_verbs_host_peek(message, bytes, len)) != LMNGR_OK || link->receives_by_host))
        return status;
    struct verbs_lock *lock = &link->endpoint->lock;
    verbs_lock(lock);
    struct verbs_fragment *const *entry = &link->inbox[link->consumed % VERBS_WINDOW];
    if (!*entry)
        bcol_verbs_poll(link->endpoint);
    status = *entry ? LMNGR_OK : LMNGR_PENDING;
    if (LMI_UNLIKELY(*entry ? !(*entry)->bytes || (*entry)->len != (*entry)->left || message->done
                            : link->peer->fate != VERBS_ALIVE))
        status = drive(message, advance_receive);
    if (status == LMNGR_OK) {
        const struct verbs_fragment *fragment = *entry;
        *bytes = fragment->bytes ? fragment->bytes : fragment->destination;
        *len = fragment->len;
        message->signature = fragment->signature;
        message->sent_len = message->done + fragment->left;
    }
    verbs_unlock(lock);
    return status;
}

__attribute__((noinline)) static void send_note(struct verbs_link *link, unsigned rail, enum verbs_kind kind,
                                                unsigned *busy)
{
    bcol_verbs_post_note(link->peer, rail, &(struct verbs_note){.header = header_for(link, kind, 0, 0)}, busy);
}

lmngr_status bcol_verbs_release(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    if (LMI_UNLIKELY(link->receives_by_host))
        return bcol_verbs_host_release(message);
    struct verbs_endpoint *ep = link->endpoint;
    verbs_lock(&ep->lock);
    struct verbs_fragment **entry = &link->inbox[link->consumed++ % VERBS_WINDOW], *fragment = *entry;
    bool was_offer = !fragment->bytes;
    unsigned rail = fragment->rail;
    *entry = NULL;
    verbs_fragment_free(ep, fragment);
    if (LMI_UNLIKELY(was_offer))
        send_note(link, rail, VERBS_TAKEN, NULL);
    else if (LMI_UNLIKELY(link->consumed - link->reported >= VERBS_WINDOW / 2))
        send_note(link, link->peer->home_rail, VERBS_CREDIT, NULL);
    verbs_unlock(&ep->lock);
    return LMNGR_OK;
}

/* ---- Cancelling ---- */

/* The peer may be about to read. Once its device has the withdrawal, which completes there before any later read
 * on that rail does, it cannot mistake what the buffer holds next for the message. */
static void withdraw_offers(struct verbs_link *link)
{
    for (unsigned rail = 0; link->offers && rail < link->peer->rail_count; rail++)
        send_note(link, rail, VERBS_WITHDRAW, &link->sends_busy);
    for (unsigned i = 0; i < VERBS_WINDOW; i++) {
        if (link->offered[i])
            bcol_verbs_unpin_later(link->endpoint, link->offered[i]);
        link->offered[i] = NULL;
    }
    link->offers = 0;
}

void bcol_verbs_cancel(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    const struct verbs_port *port = link->port;
    bool sends = message->state & VERBS_SENDING;
    if (message->state & VERBS_ON_HOST)
        bcol_verbs_host_cancel(message);
    if (!link->peer)
        return;
    verbs_lock(&link->endpoint->lock);
    link->endpoint->any_failed = true;
    if (sends)
        withdraw_offers(link);
    bool died = port->failed && port->failure.status == LMNGR_ERR_PEER && port->failure.rank == link->peer->rank;
    bcol_verbs_settle(link->peer, sends ? &link->sends_busy : &link->reads_busy,
                      died ? CULPRITS_SETTLE_TIME : SETTLE_TIME);
    verbs_unlock(&link->endpoint->lock);
}
