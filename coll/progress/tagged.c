/* A message is a header and then, unless it is empty, its data. A rank listens to a peer only while it has a receive
 * that the peer could match. What matches none is kept on the heap until one does. */
#include "coll/progress/tagged.h"

#include "coll/progress/failure.h"
#include "coll/progress/queue.h"
#include <stdlib.h>
#include <string.h>

struct header {
    uint64_t len;
    int64_t tag;
};

struct unexpected {
    struct unexpected *next;
    int peer;
    struct header header;
    char data[];
};

/* One direction of a pair. */
struct flow {
    enum { IDLE, IN_HEADER, IN_DATA } stage;
    struct header header;
    union {
        lmcoll_message message;
        struct bcol_message hints;
    };
};

struct peer {
    struct flow out, in;
    lmcoll_request *sends, *receive; /* a list; the one whose data is arriving */
    struct unexpected *arriving;
    lmngr_status loss; /* see coll_loss_of() */
};

struct coll_tagged {
    struct bcol_routes routes;
    lmcoll_request *receives; /* in the order of their starts */
    struct unexpected *unexpected, **unexpected_end;
    uint64_t checked_ns;
    bool moved;
    struct coll_callbacks *due;
    struct peer **peers; /* by rank, from their first use */
};

static const char name[] = "a tagged message";

lmngr_status coll_tagged_create(lmcoll_team *team)
{
    size_t size = (size_t)team->size;
    struct coll_tagged *tagged = calloc(1, sizeof *tagged + size * (sizeof(struct bcol_route) + sizeof(void *)));
    if (!(team->tagged = tagged))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %zu ranks; free some", size);
    tagged->routes = (struct bcol_routes){
        .to = (struct bcol_route *)(tagged + 1), .size = team->size, .me = team->rank, .node_of = team->routes.node_of};
    tagged->peers = (struct peer **)(tagged->routes.to + size);
    tagged->unexpected_end = &tagged->unexpected;
    return LMNGR_OK;
}

struct bcol_routes *coll_tagged_routes(lmcoll_team *team)
{
    return &team->tagged->routes;
}

static void append(lmcoll_request **list, lmcoll_request *request)
{
    while (*list)
        list = &(*list)->next;
    *list = request;
    request->next = NULL;
}

static lmcoll_request *take(lmcoll_request **place)
{
    lmcoll_request *request = *place;
    if (request)
        *place = request->next;
    return request;
}

static void finish(lmcoll_request *request, lmngr_status status, struct coll_callbacks *due)
{
    request->team->tagged_in_flight--;
    coll_finish_request(request, status, due);
}

/* ---- Matching ---- */

static bool listens_to(const lmcoll_request *receive, int peer)
{
    return receive->message.peer == peer || receive->message.peer == LMCOLL_ANY_RANK;
}

static bool matches(const lmcoll_request *receive, int peer, const struct header *header)
{
    return listens_to(receive, peer) && (receive->message.tag == header->tag || receive->message.tag == LMCOLL_ANY_TAG);
}

static lmcoll_request **find_receive(struct coll_tagged *tagged, int peer, const struct header *header)
{
    lmcoll_request **place = &tagged->receives;
    while (*place && !matches(*place, peer, header))
        place = &(*place)->next;
    return place;
}

static void finish_receive(struct coll_tagged *tagged, lmcoll_request *receive, int peer, const struct header *header)
{
    receive->message.matched = (lmcoll_envelope){.peer = peer, .tag = (int)header->tag, .len = header->len};
    lmngr_status status = LMNGR_OK;
    if (header->len > receive->message.len)
        status = LMI_FAIL(LMNGR_ERR_TRUNCATED,
                          "rank %d sent %zu bytes with tag %d, and the receive has room for %zu; "
                          "give it more",
                          peer, (size_t)header->len, (int)header->tag, receive->message.len);
    finish(receive, status, tagged->due);
}

static void deliver(struct coll_tagged *tagged, lmcoll_request *receive, struct unexpected *message)
{
    size_t len = lmi_min(message->header.len, receive->message.len);
    if (len > 0)
        memcpy(receive->message.data, message->data, len);
    finish_receive(tagged, receive, message->peer, &message->header);
    free(message);
}

static lmngr_status allocate_unexpected(int peer, struct header header, struct unexpected **message)
{
    if (header.len > PTRDIFF_MAX || !(*message = malloc(sizeof **message + header.len)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to keep %zu bytes from rank %d; post their receive first",
                        (size_t)header.len, peer);
    **message = (struct unexpected){NULL, peer, header};
    return LMNGR_OK;
}

static void deliver_or_keep(struct coll_tagged *tagged, struct unexpected *message)
{
    lmcoll_request *receive = take(find_receive(tagged, message->peer, &message->header));
    if (receive) {
        deliver(tagged, receive, message);
        return;
    }
    *tagged->unexpected_end = message;
    tagged->unexpected_end = &message->next;
}

static void post_receive(struct coll_tagged *tagged, lmcoll_request *receive)
{
    struct unexpected **place = &tagged->unexpected, *message;
    while ((message = *place) && !matches(receive, message->peer, &message->header))
        place = &message->next;
    if (!message) {
        append(&tagged->receives, receive);
        return;
    }
    if (!(*place = message->next))
        tagged->unexpected_end = place;
    deliver(tagged, receive, message);
}

/* ---- Moving ---- */

static lmngr_status peer_ready(struct coll_tagged *tagged, int rank)
{
    if (!tagged->peers[rank] && !(tagged->peers[rank] = calloc(1, sizeof(struct peer))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link; free some");
    return bcol_route_ready(&tagged->routes, rank);
}

static void start(struct flow *flow, lmcoll_link *link, char *data, size_t len)
{
    enum { SINGLE_COPY_FROM = 32 * 1024 };
    flow->stage = flow->stage == IDLE ? IN_HEADER : IN_DATA;
    flow->hints =
        (struct bcol_message){.base = {.link = link, .data = data, .len = len}, .single_copy = len >= SINGLE_COPY_FROM};
}

static lmngr_status move_out(struct coll_tagged *tagged, lmcoll_message *message)
{
    size_t before = message->done;
    lmngr_status status = message->len > 0 ? message->link->module->send(message) : LMNGR_OK;
    tagged->moved |= status == LMNGR_OK || message->done != before;
    return status;
}

static lmngr_status move_in(struct coll_tagged *tagged, lmcoll_message *message)
{
    while (message->done < message->len) {
        const char *bytes = NULL;
        size_t len = 0;
        BCOL_TRY(message->link->module->peek(message, &bytes, &len));
        if (message->sent_len != message->len)
            return LMI_FAIL(LMNGR_ERR_PEER, "%zu bytes came in place of %zu", message->sent_len, message->len);
        BCOL_TRY(bcol_check_lent(message, message->len, bytes, len));
        if (bytes != message->data + message->done)
            memcpy(message->data + message->done, bytes, len);
        message->done += len;
        tagged->moved = true;
        BCOL_TRY(message->link->module->release(message));
    }
    return LMNGR_OK;
}

static lmngr_status advance_sends(struct coll_tagged *tagged, struct peer *peer, lmcoll_link *link)
{
    struct flow *flow = &peer->out;
    for (lmcoll_request *send; (send = peer->sends); flow->stage = IDLE) {
        if (flow->stage == IDLE) {
            flow->header = (struct header){send->message.len, send->message.tag};
            start(flow, link, (char *)&flow->header, sizeof flow->header);
        }
        if (flow->stage == IN_HEADER) {
            BCOL_TRY(move_out(tagged, &flow->message));
            start(flow, link, send->message.data, send->message.len);
        }
        BCOL_TRY(move_out(tagged, &flow->message));
        finish(take(&peer->sends), LMNGR_OK, tagged->due);
    }
    return LMNGR_OK;
}

static bool is_wanted(const struct coll_tagged *tagged, int rank)
{
    const lmcoll_request *receive = tagged->receives;
    while (receive && !listens_to(receive, rank))
        receive = receive->next;
    return receive != NULL;
}

static lmngr_status advance_receives(struct coll_tagged *tagged, struct peer *peer, lmcoll_link *link, int rank)
{
    struct flow *flow = &peer->in;
    for (; flow->stage == IN_DATA || is_wanted(tagged, rank); flow->stage = IDLE) {
        if (flow->stage == IDLE)
            start(flow, link, (char *)&flow->header, sizeof flow->header);
        if (flow->stage == IN_HEADER) {
            BCOL_TRY(move_in(tagged, &flow->message));
            lmcoll_request **place = find_receive(tagged, rank, &flow->header);
            if (*place && flow->header.len <= (*place)->message.len)
                peer->receive = take(place);
            else
                BCOL_TRY(allocate_unexpected(rank, flow->header, &peer->arriving));
            start(flow, link, peer->receive ? peer->receive->message.data : peer->arriving->data, flow->header.len);
        }
        BCOL_TRY(move_in(tagged, &flow->message));
        if (peer->receive)
            finish_receive(tagged, peer->receive, rank, &flow->header);
        else
            deliver_or_keep(tagged, peer->arriving);
        peer->receive = NULL;
        peer->arriving = NULL;
    }
    return LMNGR_OK;
}

static lmngr_status post_send(struct coll_tagged *tagged, lmcoll_request *send)
{
    int rank = send->message.peer;
    if (rank != tagged->routes.me) {
        BCOL_TRY(peer_ready(tagged, rank));
        append(&tagged->peers[rank]->sends, take(&send->team->new_messages));
        return LMNGR_OK;
    }
    struct unexpected *message;
    BCOL_TRY(allocate_unexpected(rank, (struct header){send->message.len, send->message.tag}, &message));
    if (send->message.len > 0)
        memcpy(message->data, send->message.data, send->message.len);
    finish(take(&send->team->new_messages), LMNGR_OK, tagged->due);
    deliver_or_keep(tagged, message);
    return LMNGR_OK;
}

/* A receive from any rank outlasts a rank that has died, as long as another is there, but not the team's failure. */
static bool depends_on(const struct coll_tagged *tagged, int rank)
{
    const struct peer *peer = tagged->peers[rank];
    bool depends = peer->sends || peer->receive || peer->loss != LMNGR_ERR_PEER, is_last = true;
    for (int other = 0; other < tagged->routes.size; other++)
        is_last &= other == tagged->routes.me || (tagged->peers[other] && tagged->peers[other]->loss != LMNGR_OK);
    for (const lmcoll_request *receive = tagged->receives; receive; receive = receive->next)
        depends |= receive->message.peer == rank || (receive->message.peer == LMCOLL_ANY_RANK && is_last);
    return depends;
}

/* A peer is lost for good only after one more poll has shown that its last message did not come. */
static lmngr_status advance_peer(struct coll_tagged *tagged, int rank, bool checks)
{
    BCOL_TRY(peer_ready(tagged, rank));
    struct peer *peer = tagged->peers[rank];
    lmcoll_link *link = tagged->routes.to[rank].link;
    if (checks)
        peer->loss = coll_loss_of(link);
    lmngr_status sent = advance_sends(tagged, peer, link);
    lmngr_status received = sent < 0 ? sent : advance_receives(tagged, peer, link, rank);
    if (received < 0)
        return received;
    return checks && peer->loss != LMNGR_OK && !tagged->moved && depends_on(tagged, rank)
               ? LMI_FAIL(LMNGR_ERR_PEER, "%s", "")
               : LMNGR_OK;
}

static void advance_all(lmcoll_team *team, bool watches)
{
    struct coll_tagged *tagged = team->tagged;
    for (lmcoll_request *request; (request = team->new_messages) && !team->failure; tagged->moved = true) {
        lmngr_status status = LMNGR_OK;
        if (request->kind == COLL_RECEIVE)
            post_receive(tagged, take(&team->new_messages));
        else if ((status = post_send(tagged, request)) != LMNGR_OK)
            coll_fail_in(team, name, status, NULL);
    }
    uint64_t now_ns = watches ? lmi_now_ns() : tagged->checked_ns;
    bool checks = now_ns - tagged->checked_ns >= COLL_CHECK_EVERY_NS;
    tagged->checked_ns = checks ? now_ns : tagged->checked_ns;
    for (int rank = 0; rank < team->size && !team->failure; rank++) {
        const struct peer *peer = tagged->peers[rank];
        if (rank == team->rank || !((peer && (peer->sends || peer->in.stage == IN_DATA)) || is_wanted(tagged, rank)))
            continue;
        lmngr_status status = advance_peer(tagged, rank, checks);
        if (status != LMNGR_OK)
            coll_fail_in(team, name, status, tagged->routes.to[rank].link);
    }
}

/* ---- Ending ---- */

static void cancel(struct flow *flow)
{
    if (flow->stage != IDLE && flow->message.link->module->cancel)
        flow->message.link->module->cancel(&flow->message);
    flow->stage = IDLE;
}

static void fail_list(lmcoll_team *team, lmcoll_request **list, struct coll_callbacks *due)
{
    for (lmcoll_request *request; (request = take(list));)
        finish(request, coll_repeat_failure(team), due);
}

static void fail_all(lmcoll_team *team, struct coll_callbacks *due)
{
    struct coll_tagged *tagged = team->tagged;
    for (int rank = 0; tagged && rank < team->size; rank++) {
        struct peer *peer = tagged->peers[rank];
        if (!peer)
            continue;
        /* An abort on another thread may not have told the peers yet. */
        if (peer->out.stage != IDLE)
            coll_fail_in(team, name, LMNGR_ERR_STATE, NULL);
        cancel(&peer->out);
        cancel(&peer->in);
        fail_list(team, &peer->sends, due);
        if (peer->receive)
            finish(peer->receive, coll_repeat_failure(team), due);
        peer->receive = NULL;
    }
    if (tagged)
        fail_list(team, &tagged->receives, due);
    fail_list(team, &team->new_messages, due);
}

void coll_tagged_admit(lmcoll_team *team, lmcoll_request *request)
{
    append(&team->new_messages, request);
}

bool coll_tagged_advance(lmcoll_team *team, bool watches, struct coll_callbacks *due)
{
    if (!team->failure) {
        team->tagged->moved = false;
        team->tagged->due = due;
        advance_all(team, watches);
    }
    if (!team->failure)
        return team->tagged->moved;
    fail_all(team, due);
    return true;
}

void coll_tagged_free(lmcoll_team *team)
{
    struct coll_tagged *tagged = team->tagged;
    if (!tagged)
        return;
    for (int rank = 0; rank < team->size; rank++) {
        if (tagged->peers[rank]) {
            cancel(&tagged->peers[rank]->in);
            free(tagged->peers[rank]->arriving);
            free(tagged->peers[rank]);
        }
    }
    for (struct unexpected *message; (message = tagged->unexpected); free(message))
        tagged->unexpected = message->next;
    bcol_routes_close(&tagged->routes);
    free(tagged);
}

/* ---- The calls ---- */

static lmngr_status check_message(const lmcoll_team *team, bool receives, const void *data, size_t len, int peer,
                                  int tag)
{
    const struct coll_context *context = team->context;
    if (!(context->setup.team_flags & LMCOLL_TEAM_TAGGED))
        return LMI_FAIL(LMNGR_ERR_STATE, "the team carries no tagged messages; make it with LMCOLL_TEAM_TAGGED");
    if (peer >= team->size || (peer < 0 && !(receives && peer == LMCOLL_ANY_RANK)))
        return LMI_FAIL(LMNGR_ERR_ARG, "peer %d is not in the team, whose ranks are 0 to %d", peer, team->size - 1);
    if (tag < 0 && !(receives && tag == LMCOLL_ANY_TAG))
        return LMI_FAIL(LMNGR_ERR_ARG, "the tag is %d; give one from 0 up", tag);
    if (len > PTRDIFF_MAX || (!data && len > 0))
        return LMI_FAIL(LMNGR_ERR_ARG, "a message of %zu bytes needs a buffer that holds them", len);
    if (peer == LMCOLL_ANY_RANK && context->p2p.send && !context->p2p.cancel)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "a receive from any rank needs lmcoll_p2p.cancel; give it, or name a rank");
    return LMNGR_OK;
}

static lmngr_status create(lmcoll_team *team, bool receives, void *data, size_t len, int peer, int tag,
                           lmcoll_request **created)
{
    if (!team || !created)
        return LMI_FAIL(LMNGR_ERR_ARG, "a message needs a team and a place for its request");
    BCOL_TRY(check_message(team, receives, data, len, peer, tag));
    lmcoll_request *request = coll_allocate_request(team);
    if (!request)
        return LMNGR_ERR_NOMEM;
    request->kind = receives ? COLL_RECEIVE : COLL_SEND;
    request->message = (struct coll_message){.data = data, .len = len, .peer = peer, .tag = tag};
    *created = request;
    coll_enqueue(request);
    return LMNGR_OK;
}

lmngr_status lmcoll_post_send(lmcoll_team *team, const void *data, size_t len, int peer, int tag,
                              lmcoll_request **request)
{
    return create(team, false, (void *)data, len, peer, tag, request);
}

lmngr_status lmcoll_post_recv(lmcoll_team *team, void *data, size_t len, int peer, int tag, lmcoll_request **request)
{
    return create(team, true, data, len, peer, tag, request);
}

lmngr_status lmcoll_request_envelope(lmcoll_request *request, lmcoll_envelope *envelope)
{
    if (!request || request->kind != COLL_RECEIVE)
        return LMI_FAIL(LMNGR_ERR_ARG, "only a request from lmcoll_post_recv() has an envelope");
    if (request->status != LMNGR_OK && request->status != LMNGR_ERR_TRUNCATED)
        return LMI_FAIL(LMNGR_ERR_STATE, "the receive has matched no message; wait until it has");
    return lmi_write_struct(envelope, &request->message.matched, sizeof *envelope, "lmcoll_envelope");
}
