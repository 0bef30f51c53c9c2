/* A short message travels as it is, with its tag as its signature. Any other is announced by its length, and its data,
 * if it has any, follows straight into the receive's buffer. A rank listens to a peer only while it has a receive that
 * the peer could match. What matches none is kept on the heap until one does. */
#include "coll/progress/tagged.h"

#include "bcol/copy.h"
#include "coll/progress/queue.h"
#include "coll/team/failure.h"
#include <stdlib.h>

/* In a signature, above the tag. */
#define ANNOUNCES (UINT32_C(1) << 31)

/* One direction of a pair. */
struct flow {
    enum { IDLE, IN_FIRST, IN_DATA } stage; /* the first is a short message or an announcement */
    uint64_t announced_len;
    struct bcol_message message;
};

struct peer {
    int rank;
    bool is_active;
    struct peer *next_active;
    lmngr_status loss; /* see coll_loss_of() */

    struct flow out;
    lmcoll_request *first_send, *last_send;

    struct flow in;
    size_t receives; /* that name this peer and have no message yet */
    /* Where the arriving data goes: at most one of the two. */
    lmcoll_request *receive;
    struct coll_unexpected *unexpected;
    char first[BCOL_SHORT_BYTES];
};

struct coll_tagged {
    struct bcol_routes routes;
    struct coll_matcher matcher;
    size_t wildcard_receives; /* from any rank, with no message yet */
    struct peer **peers;      /* by rank, from their first use */
    struct peer *active;      /* includes all that have anything to move */
    uint64_t checked_ns;
    bool moved;
    struct coll_callbacks *due;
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
    return LMNGR_OK;
}

struct bcol_routes *coll_tagged_routes(lmcoll_team *team)
{
    return &team->tagged->routes;
}

static void finish(lmcoll_request *request, lmngr_status status, struct coll_callbacks *due)
{
    request->team->tagged_in_flight--;
    coll_finish_request(request, status, due);
}

static lmngr_status activate(struct coll_tagged *tagged, int rank)
{
    struct peer *peer = tagged->peers[rank];
    if (LMI_UNLIKELY(!peer)) {
        BCOL_TRY(bcol_route_ready(&tagged->routes, rank));
        if (!(peer = tagged->peers[rank] = malloc(sizeof *peer)))
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a link; free some");
        memset(peer, 0, offsetof(struct peer, first));
        peer->rank = rank;
        peer->out.message.base.link = peer->in.message.base.link = tagged->routes.to[rank].link;
    }
    if (!peer->is_active) {
        peer->is_active = true;
        peer->next_active = tagged->active;
        tagged->active = peer;
    }
    return LMNGR_OK;
}

/* ---- Matching ---- */

static lmcoll_request *request_of(struct coll_posted_receive *posted)
{
    return (lmcoll_request *)(void *)((char *)posted - offsetof(lmcoll_request, message.posted));
}

/* The oldest receive that matches, if there is one and it has room for `needed` bytes. */
static lmcoll_request *take_receive(struct coll_tagged *tagged, int peer, int tag, size_t needed)
{
    struct coll_posted_receive *posted = coll_find_receive(&tagged->matcher, peer, tag);
    if (!posted || request_of(posted)->message.len < needed)
        return NULL;
    coll_remove_receive(&tagged->matcher, posted);
    if (request_of(posted)->message.peer == LMCOLL_ANY_RANK)
        tagged->wildcard_receives--;
    else if (peer != tagged->routes.me)
        tagged->peers[peer]->receives--;
    return request_of(posted);
}

static void deliver(struct coll_tagged *tagged, lmcoll_request *receive, struct coll_unexpected *message)
{
    size_t room = receive->message.len;
    if (room > 0)
        memcpy(receive->message.data, message->data, lmi_min(message->len, room));
    receive->message.matched = (lmcoll_envelope){.peer = message->peer, .tag = message->tag, .len = message->len};
    lmngr_status status = LMNGR_OK;
    if (message->len > room)
        status = LMI_FAIL(LMNGR_ERR_TRUNCATED,
                          "rank %d sent %zu bytes with tag %d, and the receive has room for %zu; give it more",
                          message->peer, message->len, message->tag, room);
    free(message);
    finish(receive, status, tagged->due);
}

static lmngr_status allocate_unexpected(int peer, int tag, size_t len, struct coll_unexpected **message)
{
    if (len > PTRDIFF_MAX || !(*message = malloc(sizeof **message + len)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to keep %zu bytes from rank %d; post their receive first", len,
                        peer);
    (*message)->peer = peer;
    (*message)->tag = tag;
    (*message)->len = len;
    return LMNGR_OK;
}

static void deliver_or_keep(struct coll_tagged *tagged, struct coll_unexpected *message)
{
    lmcoll_request *receive = take_receive(tagged, message->peer, message->tag, 0);
    if (receive)
        deliver(tagged, receive, message);
    else
        coll_add_unexpected(&tagged->matcher, message);
}

/* ---- Moving ---- */

/* Field by field, since a string instruction to clear the message would take longer than sending it. */
static void start(struct flow *flow, void *data, size_t len, uint32_t signature)
{
    lmcoll_message *message = &flow->message.base;
    flow->stage = flow->stage == IDLE ? IN_FIRST : IN_DATA;
    message->data = data;
    message->len = len;
    message->done = message->state = message->sent_len = 0;
    message->signature = signature;
    flow->message.sender_share = 0;
    flow->message.is_timed = false;
}

static lmngr_status move_out(struct coll_tagged *tagged, lmcoll_message *message)
{
    size_t before = message->done;
    lmngr_status status = message->link->module->send(message);
    tagged->moved |= status == LMNGR_OK || message->done != before;
    return status;
}

static lmngr_status advance_send(struct coll_tagged *tagged, struct flow *flow, const struct coll_message *send)
{
    bool is_short = send->len > 0 && send->len <= BCOL_SHORT_BYTES;
    if (flow->stage == IDLE && is_short) {
        start(flow, send->data, send->len, (uint32_t)send->tag);
    } else if (flow->stage == IDLE) {
        flow->announced_len = send->len;
        start(flow, &flow->announced_len, sizeof flow->announced_len, (uint32_t)send->tag | ANNOUNCES);
    }
    if (flow->stage == IN_FIRST && send->len > BCOL_SHORT_BYTES) {
        BCOL_TRY(move_out(tagged, &flow->message.base));
        start(flow, send->data, send->len, (uint32_t)send->tag);
    }
    return move_out(tagged, &flow->message.base);
}

static lmngr_status advance_sends(struct coll_tagged *tagged, struct peer *peer)
{
    for (lmcoll_request *send; (send = peer->first_send); peer->out.stage = IDLE) {
        BCOL_TRY(advance_send(tagged, &peer->out, &send->message));
        bcol_end_round(&peer->out.message.base);
        peer->first_send = send->next;
        finish(send, LMNGR_OK, tagged->due);
    }
    return LMNGR_OK;
}

static lmngr_status find_destination(struct coll_tagged *tagged, struct peer *peer, int tag, size_t len)
{
    if (!(peer->receive = take_receive(tagged, peer->rank, tag, len)))
        return allocate_unexpected(peer->rank, tag, len, &peer->unexpected);
    peer->receive->message.matched = (lmcoll_envelope){.peer = peer->rank, .tag = tag, .len = len};
    return LMNGR_OK;
}

static char *destination_of(const struct peer *peer)
{
    return peer->receive ? peer->receive->message.data : peer->unexpected->data;
}

/* Says where the message that has begun to arrive goes, and how long it must be. */
static lmngr_status place_arrival(struct coll_tagged *tagged, struct peer *peer, struct bcol_span *room)
{
    const lmcoll_message *message = &peer->in.message.base;
    if (peer->in.stage == IN_FIRST && message->signature & ANNOUNCES) {
        *room = (struct bcol_span){(char *)&peer->in.announced_len, sizeof peer->in.announced_len};
        return LMNGR_OK;
    }
    if (!peer->receive && !peer->unexpected)
        BCOL_TRY(find_destination(tagged, peer, (int)message->signature, lmi_min(message->sent_len, message->len)));
    *room = (struct bcol_span){destination_of(peer),
                               peer->receive ? peer->receive->message.matched.len : peer->unexpected->len};
    return LMNGR_OK;
}

static lmngr_status move_in(struct coll_tagged *tagged, struct peer *peer)
{
    lmcoll_message *message = &peer->in.message.base;
    struct bcol_span room;
    do {
        const char *bytes = NULL;
        size_t len = 0;
        BCOL_TRY(message->link->module->peek(message, &bytes, &len));
        BCOL_TRY(place_arrival(tagged, peer, &room));
        if (message->sent_len != room.len)
            return LMI_FAIL(LMNGR_ERR_PEER, "%zu bytes came in place of %zu", message->sent_len, room.len);
        BCOL_TRY(bcol_check_lent(message, room.len, bytes, len));
        if (bytes != room.at + message->done)
            bcol_copy_short(room.at + message->done, bytes, len);
        message->done += len;
        tagged->moved = true;
        BCOL_TRY(message->link->module->release(message));
    } while (message->done < room.len);
    return LMNGR_OK;
}

static lmngr_status advance_receive(struct coll_tagged *tagged, struct peer *peer)
{
    struct flow *flow = &peer->in;
    if (flow->stage == IDLE)
        start(flow, peer->first, sizeof peer->first, 0);
    if (flow->stage == IN_FIRST) {
        BCOL_TRY(move_in(tagged, peer));
        uint32_t signature = flow->message.base.signature;
        if (!(signature & ANNOUNCES))
            return LMNGR_OK;
        BCOL_TRY(find_destination(tagged, peer, (int)(signature & ~ANNOUNCES), flow->announced_len));
        if (flow->announced_len == 0)
            return LMNGR_OK;
        start(flow, destination_of(peer), flow->announced_len, 0);
        bcol_begin_round(&flow->message.base);
        /* So that the peer has something to copy meanwhile. */
        lmngr_status sent = advance_sends(tagged, peer);
        if (sent < 0)
            return sent;
    }
    return move_in(tagged, peer);
}

static bool is_listened_to(const struct coll_tagged *tagged, const struct peer *peer)
{
    return peer->receives > 0 || tagged->wildcard_receives > 0 || peer->receive || peer->unexpected;
}

static lmngr_status advance_receives(struct coll_tagged *tagged, struct peer *peer)
{
    while (is_listened_to(tagged, peer)) {
        BCOL_TRY(advance_receive(tagged, peer));
        bcol_end_round(&peer->in.message.base);
        if (peer->receive)
            finish(peer->receive, LMNGR_OK, tagged->due);
        else
            deliver_or_keep(tagged, peer->unexpected);
        peer->receive = NULL;
        peer->unexpected = NULL;
        peer->in.stage = IDLE;
    }
    return LMNGR_OK;
}

/* A receive from any rank outlasts a rank that has died, as long as another is there, but not the team's failure. */
static bool depends_on(const struct coll_tagged *tagged, const struct peer *peer)
{
    if (peer->first_send || peer->receive || peer->receives > 0 || peer->loss != LMNGR_ERR_PEER)
        return true;
    bool is_last = tagged->wildcard_receives > 0;
    for (int other = 0; is_last && other < tagged->routes.size; other++)
        is_last = other == tagged->routes.me || tagged->peers[other]->loss != LMNGR_OK;
    return is_last;
}

/* A peer is lost for good only after one more poll has shown that its last message did not come. */
static lmngr_status advance_peer(struct coll_tagged *tagged, struct peer *peer, bool checks)
{
    if (checks)
        peer->loss = coll_loss_of(tagged->routes.to[peer->rank].link);
    lmngr_status sent = advance_sends(tagged, peer);
    lmngr_status received = sent < 0 ? sent : advance_receives(tagged, peer);
    if (received < 0)
        return received;
    return checks && peer->loss != LMNGR_OK && !tagged->moved && depends_on(tagged, peer)
               ? LMI_FAIL(LMNGR_ERR_PEER, "%s", "")
               : LMNGR_OK;
}

static void advance_peers(lmcoll_team *team, bool watches)
{
    struct coll_tagged *tagged = team->tagged;
    uint64_t now_ns = watches ? lmi_now_ns() : tagged->checked_ns;
    bool checks = now_ns - tagged->checked_ns >= COLL_CHECK_EVERY_NS;
    tagged->checked_ns = checks ? now_ns : tagged->checked_ns;
    for (struct peer **place = &tagged->active, *peer; (peer = *place) && !team->failure;) {
        if (!peer->first_send && !is_listened_to(tagged, peer)) {
            peer->is_active = false;
            *place = peer->next_active;
            continue;
        }
        lmngr_status status = advance_peer(tagged, peer, checks);
        if (status != LMNGR_OK)
            coll_fail_in(team, name, status, tagged->routes.to[peer->rank].link);
        place = &peer->next_active;
    }
}

/* ---- Starting. It takes in nothing, so that a rank's sends are out before it spends time on its peers' ---- */

static lmngr_status post_receive(struct coll_tagged *tagged, lmcoll_request *receive)
{
    int from = receive->message.peer, me = tagged->routes.me;
    struct coll_unexpected *message = coll_take_unexpected(&tagged->matcher, from, receive->message.tag);
    if (message) {
        deliver(tagged, receive, message);
        return LMNGR_OK;
    }
    if (from == LMCOLL_ANY_RANK) {
        for (int rank = 0; tagged->wildcard_receives == 0 && rank < tagged->routes.size; rank++)
            if (rank != me)
                BCOL_TRY(activate(tagged, rank));
        tagged->wildcard_receives++;
    } else if (from != me) {
        BCOL_TRY(activate(tagged, from));
        tagged->peers[from]->receives++;
    }
    coll_add_receive(&tagged->matcher, &receive->message.posted, from, receive->message.tag);
    return LMNGR_OK;
}

static lmngr_status post_send(struct coll_tagged *tagged, lmcoll_request *send)
{
    int to = send->message.peer;
    if (to != tagged->routes.me) {
        BCOL_TRY(activate(tagged, to));
        struct peer *peer = tagged->peers[to];
        *(peer->first_send ? &peer->last_send->next : &peer->first_send) = send;
        peer->last_send = send;
        lmngr_status status = advance_sends(tagged, peer);
        if (status < 0)
            coll_fail_in(send->team, name, status, tagged->routes.to[to].link);
        return LMNGR_OK;
    }
    struct coll_unexpected *message;
    BCOL_TRY(allocate_unexpected(to, send->message.tag, send->message.len, &message));
    if (send->message.len > 0)
        memcpy(message->data, send->message.data, send->message.len);
    finish(send, LMNGR_OK, tagged->due);
    deliver_or_keep(tagged, message);
    return LMNGR_OK;
}

void coll_tagged_admit(lmcoll_team *team, lmcoll_request *request, struct coll_callbacks *due)
{
    struct coll_tagged *tagged = team->tagged;
    team->tagged_in_flight++;
    if (LMI_LIKELY(!team->failure)) {
        tagged->due = due;
        lmngr_status status =
            request->kind == COLL_RECEIVE ? post_receive(tagged, request) : post_send(tagged, request);
        if (LMI_LIKELY(status == LMNGR_OK))
            return;
        coll_fail_in(team, name, status, NULL);
    }
    finish(request, coll_repeat_failure(team), due);
}

/* ---- Ending ---- */

static void cancel(struct flow *flow)
{
    lmcoll_message *message = &flow->message.base;
    if (flow->stage != IDLE && message->link->module->cancel)
        message->link->module->cancel(message);
    flow->stage = IDLE;
}

static void fail_receive(struct coll_posted_receive *posted, void *due)
{
    finish(request_of(posted), coll_repeat_failure(request_of(posted)->team), due);
}

static void fail_all(lmcoll_team *team, struct coll_callbacks *due)
{
    struct coll_tagged *tagged = team->tagged;
    for (struct peer *peer = tagged->active; peer; peer = peer->next_active) {
        /* An abort on another thread may not have told the peers yet. */
        if (peer->out.stage != IDLE)
            coll_fail_in(team, name, LMNGR_ERR_STATE, NULL);
        cancel(&peer->out);
        cancel(&peer->in);
        for (lmcoll_request *send; (send = peer->first_send);) {
            peer->first_send = send->next;
            finish(send, coll_repeat_failure(team), due);
        }
        if (peer->receive)
            finish(peer->receive, coll_repeat_failure(team), due);
        peer->receive = NULL;
    }
    coll_remove_receives(&tagged->matcher, fail_receive, due);
}

bool coll_tagged_advance(lmcoll_team *team, unsigned polls, bool watches, struct coll_callbacks *due)
{
    struct coll_tagged *tagged = team->tagged;
    if (!team->failure) {
        tagged->moved = false;
        tagged->due = due;
        for (advance_peers(team, watches); polls > 0 && !tagged->moved; polls--) {
            lmi_cpu_relax();
            advance_peers(team, false);
        }
    }
    if (!team->failure)
        return tagged->moved;
    if (tagged)
        fail_all(team, due);
    return true;
}

void coll_tagged_close(lmcoll_team *team)
{
    if (!team->tagged)
        return;
    for (int rank = 0; rank < team->size; rank++)
        if (team->tagged->peers[rank])
            cancel(&team->tagged->peers[rank]->in);
    bcol_routes_close(&team->tagged->routes);
}

void coll_tagged_free(lmcoll_team *team)
{
    struct coll_tagged *tagged = team->tagged;
    if (!tagged)
        return;
    for (int rank = 0; rank < team->size; rank++) {
        if (tagged->peers[rank])
            free(tagged->peers[rank]->unexpected);
        free(tagged->peers[rank]);
    }
    coll_matcher_free(&tagged->matcher);
    free(tagged);
}

/* ---- The calls ---- */

BCOL_INLINE lmngr_status check_message(const lmcoll_team *team, bool receives, const void *data, size_t len, int peer,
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

BCOL_INLINE lmngr_status create(lmcoll_team *team, bool receives, void *data, size_t len, int peer, int tag,
                                lmcoll_request **created)
{
    if (!team || !created)
        return LMI_FAIL(LMNGR_ERR_ARG, "a message needs a team and a place for its request");
    BCOL_TRY(check_message(team, receives, data, len, peer, tag));
    return coll_post_message(team, receives ? COLL_RECEIVE : COLL_SEND, (struct bcol_span){data, len}, peer, tag,
                             created);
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
