/* How a stream becomes a connection.
 *
 * The caller knows the callee's secret from its address. Each end proves that it knows it, over fresh nonces of both,
 * so the secret never travels, and nothing else that a stream brings is believed before. A stream that cannot listen
 * needs no proof: its two ends exchange cards over a connection that has given one. */
#include "net/agent/agent.h"

#include <string.h>

struct challenge {
    struct net_greeting greeting;
    struct net_verdict verdict;
};

enum { MASK = NET_KINDS };

static uint64_t proof_of(const struct net_connection *conn, uint64_t purpose)
{
    const struct net_address *callee = conn->is_ours ? &conn->peer->address : &conn->agent->address;
    const uint64_t words[] = {purpose, conn->nonces[0], purpose == NET_HELLO ? 0 : conn->nonces[1]};
    return net_proof(&callee->secret, words, LMI_COUNT(words));
}

/* A second masking undoes the first. */
static void mask_secret(const struct net_connection *conn, struct net_address *address)
{
    for (size_t i = 0; i < LMI_COUNT(address->secret.words); i++)
        address->secret.words[i] ^= proof_of(conn, MASK + i);
}

/* The last error is the reason, unless the status is LMNGR_OK. */
static struct net_verdict verdict_of(lmngr_status status, uint64_t session)
{
    struct net_verdict verdict = {.session = session, .status = status};
    if (status < 0)
        snprintf(verdict.reason, sizeof verdict.reason, "%.*s", (int)sizeof verdict.reason - 1, lmngr_last_error());
    return verdict;
}

static lmngr_status read_verdict(const struct net_verdict *verdict)
{
    if (verdict->status == LMNGR_OK || verdict->status == LMNGR_PENDING)
        return (lmngr_status)verdict->status;
    return LMI_FAIL(verdict->status < 0 ? (lmngr_status)verdict->status : LMNGR_ERR_PEER, "%.*s",
                    (int)sizeof verdict->reason, verdict->reason);
}

static bool draw_nonce(struct net_connection *conn, size_t index)
{
    lmngr_status status = net_random(&conn->nonces[index], sizeof *conn->nonces);
    if (status != LMNGR_OK)
        net_lose(conn, status);
    return status == LMNGR_OK;
}

/* ---- The caller ---- */

void net_say_hello(struct net_connection *conn)
{
    if (draw_nonce(conn, 0))
        net_send_control(conn, NET_HELLO, &(struct net_greeting){conn->nonces[0], proof_of(conn, NET_HELLO)},
                         sizeof(struct net_greeting));
}

static void take_challenge(struct net_connection *conn, const struct challenge *challenge)
{
    struct net_peer *peer = conn->peer;
    conn->nonces[1] = challenge->greeting.nonce;
    if (challenge->greeting.proof != proof_of(conn, NET_CHALLENGE)) {
        net_reject(conn, "a wrong proof");
        return;
    }
    lmngr_status status = read_verdict(&challenge->verdict);
    if (status != LMNGR_OK) {
        net_drop(conn);
        net_decline(peer, conn->network, conn->stream->rail, status, false);
        return;
    }
    /* The callee must see only one of the places that were tried. */
    for (struct net_connection *other = peer->conns; other; other = other->next)
        if (other != conn && other->stage == NET_AWAITS_CHALLENGE && net_path_of(other) == net_path_of(conn))
            net_drop(other);
    struct net_join join = {proof_of(conn, NET_JOIN), peer->session,    peer->known_session,
                            conn->stream->rail,       conn->generation, conn->agent->address};
    mask_secret(conn, &join.address);
    conn->stage = NET_AWAITS_WELCOME;
    net_send_control(conn, NET_JOIN, &join, sizeof join);
}

static void take_welcome(struct net_connection *conn, const struct net_verdict *verdict)
{
    struct net_peer *peer = conn->peer;
    lmngr_status status = read_verdict(verdict);
    if (status == LMNGR_OK && peer->known_session && peer->known_session != verdict->session)
        status = LMI_FAIL(LMNGR_ERR_PEER, "%s has closed its connection", peer->address.name);
    if (status == LMNGR_OK) {
        peer->known_session = verdict->session;
        net_bring_up(conn);
        return;
    }
    if (status < 0 && peer->status == LMNGR_OK) {
        net_fail(peer, status);
        peer->is_own_fault = false;
    }
    net_drop(conn);
}

/* ---- The callee ---- */

static void take_hello(struct net_connection *conn, const struct net_greeting *hello)
{
    struct challenge challenge = {0};
    conn->nonces[0] = hello->nonce;
    bool is_proven = hello->proof == proof_of(conn, NET_HELLO);
    if (is_proven && draw_nonce(conn, 1))
        challenge.greeting = (struct net_greeting){conn->nonces[1], proof_of(conn, NET_CHALLENGE)};
    if (is_proven && conn->stream->is_surplus)
        challenge.verdict = verdict_of(
            LMI_FAIL(LMNGR_ERR_LIMIT, "%s has no file descriptor left; raise ulimit -n", conn->agent->address.name), 0);
    conn->stage = NET_AWAITS_JOIN;
    net_send_control(conn, NET_CHALLENGE, &challenge, sizeof challenge);
    if (!is_proven)
        net_drop(conn);
}

static lmngr_status find_caller(struct net_agent *agent, const struct net_join *join, const struct net_address *address,
                                struct net_peer **found)
{
    /* An agent that calls itself has a second peer for the other end. */
    uint64_t key = address->id == agent->address.id ? ~address->id : address->id;
    struct net_peer *peer = net_look_up(agent, key);
    bool starts_anew = peer && !join->known_session && join->session > peer->known_session &&
                       (peer->known_session || peer->status != LMNGR_OK);
    if (starts_anew && !net_is_team(agent)) {
        net_fail(peer, LMI_FAIL(LMNGR_ERR_PEER, "%s has closed its connection", address->name));
        net_forget(peer);
        peer = NULL;
    }
    if (peer && peer->status != LMNGR_OK && peer->is_own_fault)
        return LMI_FAIL(peer->status, "%s says: %s", agent->address.name, peer->why ? peer->why : "no memory");
    if (peer ? !net_is_alive(peer) || (peer->known_session && peer->known_session != join->session) ||
                   (join->known_session && join->known_session != peer->session)
             : join->known_session != 0)
        return LMI_FAIL(LMNGR_ERR_PEER, "%s has given up its connection to this process", agent->address.name);
    *found = peer ? peer : net_add_peer(agent, key, address);
    return *found ? LMNGR_OK : LMNGR_ERR_NOMEM;
}

/* When both ends call at once, each must keep the same connection: the later generation, or else the lower id's. */
static bool is_superseded(const struct net_peer *peer, const struct net_path *path, uint32_t generation)
{
    for (const struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (conn->loss == LMNGR_OK && conn->stage >= NET_AWAITS_WELCOME && net_path_of(conn) == path &&
            (net_is_before(generation, conn->generation) ||
             (generation == conn->generation && conn->is_ours && peer->agent->address.id < peer->address.id)))
            return true;
    return false;
}

static void adopt(struct net_connection *conn, struct net_peer *peer)
{
    struct net_connection **entry = &conn->agent->strangers;
    while (*entry != conn)
        entry = &(*entry)->next;
    *entry = conn->next;
    conn->next = peer->conns;
    conn->peer = peer;
    peer->conns = conn;
    net_bring_up(conn);
}

static void take_join(struct net_connection *conn, const struct net_join *join)
{
    struct net_address masked = join->address, address;
    struct net_peer *peer = NULL;
    mask_secret(conn, &masked);
    if (join->proof != proof_of(conn, NET_JOIN) || join->rail >= conn->stream->network->rails ||
        net_address_read(&masked, sizeof masked, &address) != LMNGR_OK) {
        net_drop(conn);
        return;
    }
    lmngr_status status = find_caller(conn->agent, join, &address, &peer);
    if (status == LMNGR_OK && is_superseded(peer, &peer->paths[conn->network][join->rail], join->generation))
        status = LMNGR_PENDING;
    struct net_verdict verdict = verdict_of(status, peer ? peer->session : 0);
    net_send_control(conn, NET_WELCOME, &verdict, sizeof verdict);
    if (status != LMNGR_OK || conn->loss != LMNGR_OK) {
        net_drop(conn);
        return;
    }
    peer->known_session = join->session;
    conn->stream->rail = join->rail;
    conn->generation = join->generation;
    adopt(conn, peer);
}

/* ---- Cards ---- */

/* The thread reads any other connection than the host's, so that one comes last. */
struct net_connection *net_courier(const struct net_peer *peer)
{
    struct net_connection *found = NULL;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (net_is_up(conn) && !net_driver_of(conn)->link &&
            (!found || found->network == NET_BY_HOST ||
             (conn->network != NET_BY_HOST && conn->heard_ns > found->heard_ns)))
            found = conn;
    return found;
}

static void send_card(struct net_connection *conn, bool is_answer)
{
    struct net_connection *courier = net_courier(conn->peer);
    struct net_card card = {conn->stream->rail, conn->generation, is_answer, {0}, {0}};
    memcpy(card.card, conn->stream->card, sizeof card.card);
    conn->came_by_host = courier && courier->network == NET_BY_HOST;
    if (courier)
        net_send_control(courier, NET_CARD, &card, sizeof card);
}

void net_offer_card(struct net_connection *conn)
{
    send_card(conn, false);
}

/* An answer says that the far end listens. So the first bytes follow it, and prove the stream in both directions. */
void net_take_link(struct net_connection *conn)
{
    conn->stage = NET_AWAITS_BYTES;
    if (conn->has_answer)
        net_send_control(conn, NET_PING, NULL, 0);
    if (conn->owes_answer)
        send_card(conn, true);
}

static lmngr_status answer_offer(struct net_peer *peer, const struct net_card *card, struct net_connection **made)
{
    struct net_network *network = net_use_network(peer->agent, NET_BY_VERBS);
    struct net_stream *stream;
    if (!network)
        return LMNGR_ERR_UNSUPPORTED;
    if (card->rail >= network->rails)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND, "%s has fewer rails", peer->agent->address.name);
    struct net_path *path = &peer->paths[NET_BY_VERBS][card->rail];
    for (struct net_connection *old = peer->conns; old; old = old->next)
        if (net_path_of(old) == path)
            net_drop(old);
    NET_TRY(network->driver->connect(network, card->rail, &peer->address, 0, &stream));
    if (!(*made = net_add_connection(peer->agent, peer, stream, NET_AWAITS_CARD))) {
        network->driver->disconnect(stream);
        return LMNGR_ERR_NOMEM;
    }
    (*made)->generation = path->generation = card->generation;
    return LMNGR_OK;
}

static void take_card(struct net_connection *courier, const struct net_card *card)
{
    struct net_peer *peer = courier->peer;
    if (card->rail >= NET_MOST_RAILS) {
        net_reject(courier, "a card for a rail that cannot exist");
        return;
    }
    const struct net_path *path = &peer->paths[NET_BY_VERBS][card->rail];
    struct net_connection *conn = peer->conns;
    while (conn && (conn->loss != LMNGR_OK || net_path_of(conn) != path || conn->generation != card->generation))
        conn = conn->next;
    lmngr_status status = read_verdict(&card->verdict);
    if (status < 0 && conn) {
        net_drop(conn);
        net_decline(peer, NET_BY_VERBS, card->rail, status, false);
    }
    if (status != LMNGR_OK || peer->is_gone ||
        (!conn && (card->is_answer || !net_is_before(path->generation, card->generation))))
        return;
    if (!conn && (status = answer_offer(peer, card, &conn)) != LMNGR_OK) {
        const struct net_card refusal = {card->rail, card->generation, true, {0}, verdict_of(status, 0)};
        net_send_control(courier, NET_CARD, &refusal, sizeof refusal);
        net_decline(peer, NET_BY_VERBS, card->rail, status, true);
        return;
    }
    *(card->is_answer ? &conn->has_answer : &conn->owes_answer) = true;
    if (conn->stage == NET_AWAITS_CARD) {
        conn->stage = NET_AWAITS_LINK;
        net_driver_of(conn)->link(conn->stream, card->card);
    } else if (conn->stage == NET_AWAITS_BYTES && card->is_answer) {
        net_send_control(conn, NET_PING, NULL, 0);
    }
}

void net_take_control(struct net_connection *conn, const struct net_wire *wire, const void *header)
{
    switch (wire->kind) {
    case NET_HELLO:
        take_hello(conn, header);
        break;
    case NET_CHALLENGE:
        take_challenge(conn, header);
        break;
    case NET_JOIN:
        take_join(conn, header);
        break;
    case NET_WELCOME:
        take_welcome(conn, header);
        break;
    case NET_CARD:
        take_card(conn, header);
        break;
    default:
        lmi_set_error("%s has closed its connections", conn->peer->address.name);
        net_mourn(conn->peer);
    }
}
