/* A link's messages. The sender sends eagerly as much as fits a window, which bounds what a late receiver must keep.
 * For the rest it awaits a grant, which the receiver gives once the receive has begun. So no credit need ever travel
 * by itself, and over the host none does. Where the network can, a long message is offered instead, and read. */
#include "bcol/net/state.h"

#include <stdlib.h>
#include <string.h>

enum {
    WINDOW = 512 << 10,
    FRAGMENT_COST = 128, /* what a kept fragment takes beside its bytes */
    LONGEST_FRAGMENT = 256 << 10,
    /* The agent keeps a copy of a message up to this long. For a longer one the sender waits until it has arrived. */
    LONGEST_COPIED = 64 << 10,
    MOST_BORROWED = 16,
    ALIGNMENT = 64 /* of a fragment's place in its message, so that it holds whole elements */
};

/* A message's state. */
enum { NEW, SENDING, OFFERED, RECEIVING };

struct reading {
    struct net_rma rma;
    struct net_block block;
    struct frame_header header;
    lmngr_reg *reg;
};

static struct net_link *link_of(const lmcoll_message *message)
{
    return (struct net_link *)message->link;
}

static struct net_agent *agent_of(const struct net_link *link)
{
    return link->port->hub->agent;
}

static struct frame_header header_for(struct net_link *link, enum frame_kind kind, uint32_t number)
{
    link->reported = link->consumed;
    return (struct frame_header){
        .kind = (uint16_t)kind, .port = link->entry.number, .number = number, .consumed = link->consumed};
}

void bcol_net_tell(struct net_peer *peer, const struct frame_header *header, const void *body, size_t len)
{
    struct {
        struct frame_header header;
        struct notice longest_body;
    } frame;
    frame.header = *header;
    if (len > 0)
        memcpy(&frame.longest_body, body, len);
    lmngr_status status =
        net_send(peer, &(struct net_frame_params){.header = &frame, .header_len = sizeof *header + len}, NULL);
    if (status != LMNGR_OK)
        net_fail(peer, status);
}

static void answer(struct net_link *link, enum frame_kind kind)
{
    const struct frame_header header = header_for(link, kind, link->in_number);
    bcol_net_tell(link->peer, &header, NULL, 0);
}

/* NULL if the bytes must travel in frames. A peer's key opens these bytes alone, and only for reading. */
static lmngr_reg *register_buffer(const struct net_link *link, const void *data, size_t len, bool is_for_peer,
                                  struct net_key *key)
{
    const lmngr_get_params params = {.struct_size = sizeof params, .flags = is_for_peer ? LMNGR_GET_EXACT : 0};
    unsigned access = is_for_peer ? LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ : LMNGR_ACCESS_WRITE;
    size_t longest;
    lmngr_reg *reg;
    lmngr_rcache *cache = net_has_rma(link->peer) ? net_cache(agent_of(link), &longest) : NULL;
    if (!cache || len > longest || lmngr_rcache_get_with(cache, data, len, access, &params, &reg) != LMNGR_OK)
        return NULL;
    if (net_key_of(agent_of(link), reg, data, len, is_for_peer, key))
        return reg;
    lmngr_rcache_put(reg);
    return NULL;
}

/* ---- Sending ---- */

static void returned(void *link, lmngr_status status)
{
    ((struct net_link *)link)->borrowed -= status == LMNGR_OK;
}

static lmngr_status send_fragment(struct net_link *link, lmcoll_message *message, size_t end)
{
    const struct iovec piece = {message->data + message->done, lmi_min(end - message->done, LONGEST_FRAGMENT)};
    struct frame_header header = header_for(link, FRAME_DATA, link->out_number);
    header.signature = message->signature;
    header.len = message->len;
    header.offset = message->done;
    if (!link->is_granted)
        header.flags = FRAME_EAGER | (message->done == 0 && end < message->len ? FRAME_ASKS : 0);
    bool borrows = message->len > LONGEST_COPIED;
    bool is_urgent =
        message->done + piece.iov_len == message->len || link->borrowed % (MOST_BORROWED / 2) == MOST_BORROWED / 2 - 1;
    const struct net_frame_params frame = {&header,
                                           sizeof header,
                                           &piece,
                                           1,
                                           NET_BEGINS_EARLY | (is_urgent ? 0 : NET_UNHURRIED),
                                           borrows ? returned : NULL,
                                           link};
    BCOL_TRY(net_send(link->peer, &frame, &link->last_frame));
    link->sent += link->is_granted ? 0 : (uint32_t)piece.iov_len + FRAGMENT_COST;
    link->borrowed += borrows;
    message->done += piece.iov_len;
    return LMNGR_OK;
}

static lmngr_status begin_send(struct net_link *link, lmcoll_message *message)
{
    struct offer offer = {.addr = (uintptr_t)message->data};
    link->is_granted = link->is_taken = false;
    if (message->len > LONGEST_COPIED &&
        (link->offered = register_buffer(link, message->data, message->len, true, &offer.key))) {
        struct frame_header header = header_for(link, FRAME_OFFER, link->out_number);
        header.signature = message->signature;
        header.len = message->len;
        message->state = OFFERED;
        link->eager_len = 0;
        bcol_net_tell(link->peer, &header, &offer, sizeof offer);
        return LMNGR_OK;
    }
    size_t room = WINDOW - lmi_min(WINDOW, link->sent - link->credited);
    link->eager_len = message->len <= room ? message->len : lmi_align_down(room, ALIGNMENT);
    message->state = SENDING;
    return send_fragment(link, message, link->eager_len);
}

static lmngr_status continue_send(struct net_link *link, lmcoll_message *message)
{
    if (message->state == OFFERED && (link->is_granted || link->is_taken)) {
        lmngr_rcache_put(link->offered);
        link->offered = NULL;
        message->state = SENDING;
    }
    size_t end = link->is_granted ? message->len : link->eager_len;
    while (message->done < end && link->borrowed < MOST_BORROWED)
        BCOL_TRY(send_fragment(link, message, end));
    if (link->is_taken ||
        (message->done == message->len && link->borrowed == 0 && net_has_left(link->peer, link->last_frame))) {
        link->out_number++;
        return LMNGR_OK;
    }
    BCOL_TRY(net_peer_status(link->peer));
    return LMNGR_PENDING;
}

/* Its first call does not poll a socket, or what the peer is sending would come before the receive that follows. */
lmngr_status bcol_net_send(lmcoll_message *message)
{
    struct net_link *link = link_of(message);
    struct net_agent *agent = agent_of(link);
    bool is_new = message->state == NEW;
    net_lock(agent);
    lmngr_status status = is_new ? begin_send(link, message) : LMNGR_OK;
    if (status == LMNGR_OK && (!is_new || endpoint_of(link->port)->has_host))
        net_progress(agent, link->peer);
    if (status == LMNGR_OK)
        status = continue_send(link, message);
    net_unlock(agent);
    return status;
}

/* ---- Receiving ---- */

static struct fragment *make_fragment(const struct net_link *link, const struct frame_header *header, size_t len,
                                      bool is_placed)
{
    struct fragment *fragment = malloc(sizeof *fragment + (is_placed ? 0 : len));
    if (fragment)
        *fragment = (struct fragment){NULL, *header, is_placed ? link->room + header->offset : fragment->copy, len};
    else
        net_fail(link->peer, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to keep %zu bytes of a message; free some", len));
    return fragment;
}

static void append(struct net_link *link, struct fragment *fragment)
{
    if (!fragment)
        return;
    *(link->first ? &link->last->next : &link->first) = fragment;
    link->last = fragment;
}

static void drop_first(struct net_link *link)
{
    struct fragment *fragment = link->first;
    link->first = fragment->next;
    link->consumed += fragment->header.flags & FRAME_EAGER ? (uint32_t)fragment->len + FRAGMENT_COST : 0;
    free(fragment);
}

static void end_reading(struct net_link *link)
{
    lmngr_rcache_put(link->reading->reg);
    free(link->reading);
    link->reading = NULL;
}

static void finish_reading(void *arg, lmngr_status status)
{
    struct net_link *link = arg;
    if (status == LMNGR_OK)
        append(link, make_fragment(link, &link->reading->header, link->reading->header.len, true));
    end_reading(link);
    answer(link, status == LMNGR_OK ? FRAME_TAKEN : FRAME_GRANT);
}

static bool start_reading(struct net_link *link)
{
    const struct frame_header *header = &link->question;
    struct reading *reading = header->len <= link->room_len ? malloc(sizeof *reading) : NULL;
    if (!reading)
        return false;
    *reading = (struct reading){.rma = {.keeps_to_home_rail = link->keeps_to_home_rail,
                                        .remote_key = link->offer.key,
                                        .blocks = &reading->block,
                                        .count = 1,
                                        .done = finish_reading,
                                        .arg = link},
                                .block = {(uintptr_t)link->room, link->offer.addr, header->len},
                                .header = *header};
    if (!(reading->reg = register_buffer(link, link->room, header->len, false, &reading->rma.local_key))) {
        free(reading);
        return false;
    }
    link->reading = reading;
    net_rma(link->peer, &reading->rma);
    return true;
}

static void answer_question(struct net_link *link)
{
    if (!link->question.kind || !link->room || link->question.number != link->in_number || link->reading)
        return;
    if (link->question.kind != FRAME_OFFER || !start_reading(link))
        answer(link, FRAME_GRANT);
    link->question.kind = 0;
}

void bcol_net_begin_frame(struct net_link *link, struct net_arrival *arrival)
{
    const struct frame_header *header = arrival->header;
    if ((int32_t)(header->consumed - link->credited) > 0)
        link->credited = header->consumed;
    if (header->kind == FRAME_GRANT && header->number == link->out_number) {
        /* The receiver has finished with all before this message, and is taking that. */
        link->is_granted = true;
        link->credited = link->sent;
    }
    link->is_taken |= header->kind == FRAME_TAKEN && header->number == link->out_number;
    if (link->is_cancelled)
        return;
    if (header->kind == FRAME_OFFER)
        memcpy(&link->offer, header + 1, sizeof link->offer);
    if (header->kind == FRAME_OFFER || header->flags & FRAME_ASKS) {
        link->question = *header;
        answer_question(link);
    }
    if (header->kind != FRAME_DATA)
        return;
    if (link->room && header->number == link->in_number && header->len <= link->room_len) {
        arrival->piece = (struct iovec){link->room + header->offset, arrival->len};
        arrival->arg = link;
        return;
    }
    struct fragment *fragment = arrival->arg = make_fragment(link, header, arrival->len, false);
    if (fragment)
        arrival->piece = (struct iovec){fragment->copy, arrival->len};
}

void bcol_net_end_frame(struct net_link *link, struct net_arrival *arrival, lmngr_status status)
{
    bool is_wanted = link && !link->is_cancelled && status == LMNGR_OK;
    if (is_wanted && arrival->arg)
        append(link, arrival->arg == link ? make_fragment(link, arrival->header, arrival->len, true) : arrival->arg);
    else if (arrival->arg != link)
        free(arrival->arg);
}

static const struct fragment *next_fragment(struct net_link *link)
{
    while (link->first && link->first->len == 0)
        drop_first(link);
    return link->first;
}

static lmngr_status lend(struct net_link *link, lmcoll_message *message, const char **bytes, size_t *len)
{
    const struct fragment *fragment = next_fragment(link);
    if (!fragment) {
        BCOL_TRY(net_peer_status(link->peer));
        return LMNGR_PENDING;
    }
    if (fragment->header.number != link->in_number || fragment->header.offset != message->done)
        return LMI_FAIL(LMNGR_ERR_PEER, "rank %d sent a fragment out of its place; it is faulty", link->rank);
    message->signature = fragment->header.signature;
    message->sent_len = fragment->header.len;
    *bytes = fragment->bytes;
    *len = fragment->len;
    return LMNGR_OK;
}

lmngr_status bcol_net_peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    struct net_link *link = link_of(message);
    struct net_agent *agent = agent_of(link);
    net_lock(agent);
    bool answers = false;
    if (message->state == NEW) {
        message->state = RECEIVING;
        link->room = message->data;
        link->room_len = message->len;
        link->keeps_to_home_rail = message->by_carrier && endpoint_of(link->port)->has_leader_for_each_rail;
        answers = link->question.kind;
        answer_question(link);
    }
    if (answers || !next_fragment(link))
        net_progress(agent, link->peer);
    lmngr_status status = lend(link, message, bytes, len);
    net_unlock(agent);
    return status;
}

/* Even after a whole message, a faulty peer may have more of it under way. */
static void give_back_room(struct net_link *link)
{
    if (link->room)
        net_discard(link->peer, link);
    if (link->reading) {
        net_rma_cancel(link->peer, &link->reading->rma);
        end_reading(link);
    }
    link->room = NULL;
}

lmngr_status bcol_net_release(lmcoll_message *message)
{
    struct net_link *link = link_of(message);
    net_lock(agent_of(link));
    bool is_last = message->done >= link->first->header.len, was_eager = link->first->header.flags & FRAME_EAGER;
    drop_first(link);
    if (is_last) {
        give_back_room(link);
        link->in_number++;
    }
    /* It spares a sender that only sends the wait for a grant. */
    if (is_last && was_eager && link->consumed - link->reported > WINDOW / 2 && net_route(link->peer) != NET_HOST)
        answer(link, FRAME_CREDIT);
    net_unlock(agent_of(link));
    return LMNGR_OK;
}

bool bcol_net_has_arrival(lmcoll_link *base)
{
    struct net_link *link = (struct net_link *)base;
    net_lock(agent_of(link));
    if (!link->first && !link->question.kind)
        net_progress(agent_of(link), link->peer);
    bool has_arrival = link->first || link->question.kind || link->reading;
    net_unlock(agent_of(link));
    return has_arrival;
}

/* ---- Cancelling ---- */

/* With its registration gone, a late read fails instead of getting whatever the buffer holds by then. */
static void cancel_send(struct net_link *link)
{
    if (link->borrowed > 0)
        net_recall(link->peer, link);
    link->borrowed = 0;
    if (link->offered)
        lmngr_rcache_delete(link->offered);
    lmngr_rcache_put(link->offered);
    link->offered = NULL;
}

static void cancel_receive(struct net_link *link)
{
    give_back_room(link);
    while (link->first)
        drop_first(link);
    link->is_cancelled = true;
}

void bcol_net_cancel(lmcoll_message *message)
{
    struct net_link *link = link_of(message);
    net_lock(agent_of(link));
    if (message->state == RECEIVING)
        cancel_receive(link);
    else if (message->state != NEW)
        cancel_send(link);
    net_unlock(agent_of(link));
}

void bcol_net_abandon(struct net_link *link)
{
    cancel_send(link);
    cancel_receive(link);
}
