/* Cuts messages into fragments and puts them together again. Each end decides alone whether its own buffer is
 * registered or staged, so neither ever waits to hear what the other chose. */
#include "bcol/verbs/verbs.h"
#include <string.h>

enum { MIN_OFFER = 16 << 10, MAX_OFFER = 4 << 20 };

/* A message's state. */
enum { SENDING = 1, STAGED = 2 };

static unsigned rail_for(const struct verbs_peer *peer, size_t offset, size_t stripe)
{
    return peer->order[offset < stripe ? 0 : offset / stripe % peer->rail_count];
}

/* ---- Sending ---- */

/* False if it must wait for room. */
static bool send_bytes(struct verbs_link *link, lmcoll_message *message)
{
    struct verbs_peer *peer = link->peer;
    struct verbs_endpoint *ep = peer->endpoint;
    unsigned rail = rail_for(peer, message->done, peer->fragment_len);
    const char *bytes = message->data + message->done;
    uint32_t len = (uint32_t)lmi_min(message->len - message->done, peer->fragment_len);
    bool inlined = sizeof(struct verbs_header) + len <= ep->rails[rail].inline_len;
    struct verbs_op op = {0};
    if (!bcol_verbs_can_post(peer, rail) || (!inlined && !(op.slot = bcol_verbs_take_slot(peer))))
        return false;

    struct verbs_header header = bcol_verbs_header(link, VERBS_DATA);
    header.left = message->len - message->done;
    struct ibv_sge pieces[] = {{(uintptr_t)&header, sizeof header, 0}, {(uintptr_t)bytes, len, 0}};
    struct ibv_send_wr request = {
        .sg_list = pieces, .num_sge = 2, .opcode = IBV_WR_SEND, .send_flags = inlined ? IBV_SEND_INLINE : 0};
    if (op.slot) {
        pieces[0].addr = (uintptr_t)memcpy(op.slot->addr, &header, sizeof header);
        pieces[0].lkey = op.slot->keys[rail];
        if (bcol_verbs_pool_key(ep, rail, bytes, len, &pieces[1].lkey)) {
            op.busy = &link->sends_busy;
        } else {
            memcpy(op.slot->addr + sizeof header, bytes, len);
            pieces[0].length += len;
            request.num_sge = 1;
        }
    }
    bcol_verbs_post(peer, rail, &request, op);
    link->sent++;
    message->done += len;
    return true;
}

/* Each stripe is registered only on the rail that carries it. False if it must be staged. */
static bool send_offer(struct verbs_link *link, lmcoll_message *message)
{
    struct verbs_peer *peer = link->peer;
    size_t share = lmi_align_up((message->len - 1) / peer->rail_count + 1, 4096);
    size_t stripe = lmi_min(lmi_max(share, MIN_OFFER), MAX_OFFER);
    unsigned rail = rail_for(peer, message->done, stripe);
    const char *bytes = message->data + message->done;
    uint32_t len = (uint32_t)lmi_min(message->len - message->done, stripe);
    struct ibv_mr *mr = bcol_verbs_pin(peer->endpoint, rail, bytes, len, LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ,
                                       &link->offered[link->sent % VERBS_WINDOW]);
    if (!mr)
        return false;
    struct verbs_note note = {.header = bcol_verbs_header(link, VERBS_OFFER),
                              .offer = {.addr = (uintptr_t)bytes, .len = len, .key = mr->rkey}};
    note.header.left = message->len - message->done;
    bcol_verbs_post_note(peer, rail, &note, NULL);
    link->sent++;
    link->offers++;
    message->done += len;
    return true;
}

/* Credit for an offer says that it has been read. */
static void retire_offers(struct verbs_link *link)
{
    for (; link->offers && link->retired != link->credited; link->retired++) {
        lmngr_reg **reg = &link->offered[link->retired % VERBS_WINDOW];
        if (*reg) {
            lmngr_rcache_put(*reg);
            *reg = NULL;
            link->offers--;
        }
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
        message->state = SENDING | (is_staged(peer->endpoint, message) ? STAGED : 0);
    if (LMI_UNLIKELY(peer->stage != VERBS_READY)) {
        bcol_verbs_read_mail(peer->endpoint);
        bcol_verbs_greet(peer);
        return LMNGR_PENDING;
    }
    retire_offers(link);
    while (message->done < message->len && link->sent - link->retired < VERBS_WINDOW && peer->fate == VERBS_ALIVE) {
        if (!(message->state & STAGED) && !send_offer(link, message))
            message->state |= STAGED;
        else if ((message->state & STAGED) && !send_bytes(link, message))
            break;
    }
    bool finished = message->done == message->len && !link->offers && !link->sends_busy;
    return finished && peer->fate != VERBS_SEVERED ? LMNGR_OK : LMNGR_PENDING;
}

/* ---- Receiving ---- */

static void place_offer(struct verbs_endpoint *ep, struct verbs_fragment *fragment, char *destination, size_t total)
{
    fragment->placed = true;
    fragment->direct = bcol_verbs_pool_key(ep, fragment->rail, destination, fragment->len, &fragment->local_key);
    if (fragment->direct || total > ep->direct_limit)
        return;
    struct ibv_mr *mr = bcol_verbs_pin(ep, fragment->rail, destination, fragment->len,
                                       LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE, &fragment->reg);
    fragment->direct = mr != NULL;
    fragment->local_key = mr ? mr->lkey : 0;
}

static void read_offer(struct verbs_link *link, struct verbs_fragment *fragment, char *destination)
{
    struct verbs_peer *peer = link->peer;
    struct verbs_endpoint *ep = peer->endpoint;
    unsigned rail = fragment->rail;
    size_t most = fragment->direct ? ep->rails[rail].attr.max_msg_sz : ep->slot_size;
    while (fragment->requested < fragment->len && !link->withdrawn && bcol_verbs_can_post(peer, rail)) {
        struct verbs_op op = {.busy = &link->reads_busy,
                              .fragment = fragment,
                              .destination = destination + fragment->requested,
                              .len = (uint32_t)lmi_min(fragment->len - fragment->requested, most)};
        struct ibv_sge piece = {(uintptr_t)op.destination, op.len, fragment->local_key};
        if (!fragment->direct) {
            if (!(op.slot = bcol_verbs_take_slot(peer)))
                return;
            piece = (struct ibv_sge){(uintptr_t)op.slot->addr, op.len, op.slot->keys[rail]};
        }
        struct ibv_send_wr request = {.sg_list = &piece,
                                      .num_sge = 1,
                                      .opcode = IBV_WR_RDMA_READ,
                                      .wr.rdma = {fragment->remote_addr + fragment->requested, fragment->remote_key}};
        fragment->requested += op.len;
        bcol_verbs_post(peer, rail, &request, op);
    }
}

/* Checks this message's fragments against its length, and reads all that is offered, so that rails work at once. */
static lmngr_status advance_receive(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    struct verbs_fragment *fragment;
    size_t offset = message->done;
    for (uint32_t i = 0; i < VERBS_WINDOW && offset < message->len; i++, offset += fragment->len) {
        if (!(fragment = link->inbox[(link->consumed + i) % VERBS_WINDOW]))
            break;
        if (LMI_UNLIKELY(fragment->left != message->len - offset))
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "rank %d sent %zu bytes where %zu were expected; LMNGR_CHECK=1 finds the cause",
                            link->peer->rank, (size_t)fragment->left + offset, message->len);
        if (fragment->bytes)
            continue;
        if (!fragment->placed)
            place_offer(link->peer->endpoint, fragment, message->data + offset, message->len);
        read_offer(link, fragment, message->data + offset);
    }
    fragment = link->inbox[link->consumed % VERBS_WINDOW];
    bool whole = fragment && (fragment->bytes || (fragment->arrived == fragment->len && !link->withdrawn));
    return whole ? LMNGR_OK : LMNGR_PENDING;
}

/* ---- The seam ---- */

/* Polls only if the message cannot move without. */
static inline lmngr_status drive(lmcoll_message *message, lmngr_status (*advance)(lmcoll_message *))
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    lmngr_status status = advance(message);
    if (status != LMNGR_PENDING)
        return status;
    bool lost = link->peer->fate != VERBS_ALIVE;
    bcol_verbs_poll(link->peer->endpoint);
    status = advance(message);
    if (LMI_LIKELY(status != LMNGR_PENDING || !lost))
        return status;
    link->hopeless = true;
    if (link->peer->fate != VERBS_SEVERED || link->peer->suspect_until)
        return LMNGR_PENDING; /* broken() names the rank that is gone */
    bcol_verbs_explain(link->peer);
    return LMNGR_ERR_SYSTEM;
}

static pthread_mutex_t *lock_of(const lmcoll_message *message)
{
    return &((struct verbs_link *)message->link)->peer->endpoint->lock;
}

lmngr_status bcol_verbs_send(lmcoll_message *message)
{
    pthread_mutex_lock(lock_of(message));
    lmngr_status status = drive(message, advance_send);
    pthread_mutex_unlock(lock_of(message));
    return status;
}

lmngr_status bcol_verbs_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    pthread_mutex_lock(lock_of(message));
    lmngr_status status = drive(message, advance_receive);
    if (status == LMNGR_OK) {
        const struct verbs_fragment *fragment = link->inbox[link->consumed % VERBS_WINDOW];
        *bytes = fragment->bytes ? fragment->bytes : message->data + message->done;
        *len = fragment->len;
    }
    pthread_mutex_unlock(lock_of(message));
    return status;
}

lmngr_status bcol_verbs_release(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    pthread_mutex_lock(lock_of(message));
    struct verbs_fragment **entry = &link->inbox[link->consumed++ % VERBS_WINDOW];
    bool awaited = !(*entry)->bytes;
    bcol_verbs_fragment_free(link->peer->endpoint, *entry);
    *entry = NULL;
    if (awaited || link->consumed - link->reported >= VERBS_WINDOW / 2)
        bcol_verbs_post_note(link->peer, link->peer->order[0],
                             &(struct verbs_note){.header = bcol_verbs_header(link, VERBS_CREDIT)}, NULL);
    pthread_mutex_unlock(lock_of(message));
    return LMNGR_OK;
}

/* The peer may be about to read. Once its device has the withdrawal, which completes there before any later read
 * on that rail does, it cannot mistake what the buffer holds next for the message. */
static void withdraw_offers(struct verbs_link *link)
{
    struct verbs_peer *peer = link->peer;
    for (unsigned rail = 0; link->offers && rail < peer->rail_count; rail++)
        bcol_verbs_post_note(peer, rail, &(struct verbs_note){.header = bcol_verbs_header(link, VERBS_WITHDRAW)},
                             &link->sends_busy);
    for (unsigned i = 0; i < VERBS_WINDOW; i++) {
        if (link->offered[i])
            bcol_verbs_unpin_later(peer->endpoint, link->offered[i]);
        link->offered[i] = NULL;
    }
    link->offers = 0;
}

void bcol_verbs_cancel(lmcoll_message *message)
{
    struct verbs_link *link = (struct verbs_link *)message->link;
    pthread_mutex_lock(lock_of(message));
    link->peer->endpoint->any_failed = true;
    if (message->state & SENDING)
        withdraw_offers(link);
    bcol_verbs_settle(link->peer, message->state & SENDING ? &link->sends_busy : &link->reads_busy);
    pthread_mutex_unlock(lock_of(message));
}
