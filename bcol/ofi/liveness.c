/* Finds out that a wait cannot end. A lifeline shows that a peer has died. A probe, which the peer's thread answers,
 * shows that its team has failed or is gone, and what it has sent and received. */
#include "bcol/ofi/ofi.h"

#define CHECK_EVERY_NS (20 * OFI_MILLISECOND)
#define PROBE_AGAIN_NS (5 * OFI_SECOND)
/* Before a lost peer is blamed, so that its last packets and other ranks' reports of the real cause can come. */
#define GRACE_NS (250 * OFI_MILLISECOND)
#define SILENCE_NS (OFI_SILENCE_S * OFI_SECOND)
#define DRAIN_AFTER_FAILURE_NS (3 * OFI_SECOND)

void bcol_ofi_check_peer(struct ofi_endpoint *endpoint, struct ofi_peer *peer, uint64_t now_ns)
{
    if (peer->loss || !endpoint->trusts_lifelines || now_ns - peer->checked_ns < CHECK_EVERY_NS)
        return;
    peer->checked_ns = now_ns;
    enum ofi_life life = bcol_ofi_lifeline_check(&peer->lifeline, &peer->address.lifeline, now_ns);
    if (life == OFI_LIFE_ENDED)
        bcol_ofi_lose_peer(endpoint, peer, "its sockets are closed");
    else if (life == OFI_LIFE_SILENT)
        bcol_ofi_lose_peer(endpoint, peer, "its node no longer answers");
}

/* ---- Probes ---- */

/* *probed_ns is 0 unless an answer is due. */
static void probe(struct ofi_endpoint *endpoint, struct ofi_peer *peer, struct ofi_header header, uint64_t *probed_ns,
                  uint64_t now_ns)
{
    if (*probed_ns && (now_ns - *probed_ns < PROBE_AGAIN_NS || peer->outgoing))
        return;
    *probed_ns = now_ns;
    bcol_ofi_send(endpoint, peer, NULL, header, NULL, 0);
}

void bcol_ofi_receive_probe(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const struct ofi_header *header)
{
    struct ofi_status status = {.sent = peer->sent, .port_state = OFI_PORT_CLOSED};
    const struct ofi_link *link = bcol_ofi_link_of(endpoint, header);
    if (link) {
        status.port_state = link->port->has_failed ? OFI_PORT_FAILED : OFI_PORT_OPEN;
        status.failure = link->port->failure;
        status.call = link->port->call;
    }
    const struct ofi_header answer = {
        .kind = OFI_STATUS, .to_port = header->from_port, .from_member = header->to_member};
    bcol_ofi_send(endpoint, peer, NULL, answer, &status, sizeof status);
}

static void learn_failure(struct ofi_port *port, lmcoll_failure failure)
{
    if (!port->has_failed)
        port->failure = failure;
    port->has_failed = true;
}

/* A provider that reconnects drops what the old connection held, and may tell neither side. */
static void check_for_missing_packets(struct ofi_endpoint *endpoint, struct ofi_peer *peer, uint32_t sent)
{
    uint64_t now_ns = ofi_now_ns();
    bool has_stalled = ofi_is_before(peer->received, peer->owed) && now_ns - peer->answered_ns < 2 * PROBE_AGAIN_NS;
    peer->answered_ns = now_ns;
    if (!has_stalled) {
        peer->owed = sent;
        peer->owed_since_ns = now_ns;
    } else if (now_ns - peer->owed_since_ns >= SILENCE_NS) {
        bcol_ofi_lose_peer(endpoint, peer, "the network lost some of its messages");
    }
}

void bcol_ofi_receive_status(struct ofi_endpoint *endpoint, struct ofi_peer *peer, const struct ofi_header *header,
                             const struct ofi_status *status)
{
    check_for_missing_packets(endpoint, peer, status->sent);
    if (header->from_member == OFI_NO_MEMBER)
        peer->probed_ns = 0;
    struct ofi_link *link = bcol_ofi_link_of(endpoint, header);
    if (!link)
        return;
    link->probed_ns = 0;
    link->peers_call = status->call;
    if (status->port_state == OFI_PORT_FAILED)
        learn_failure(link->port, status->failure);
    if (status->port_state == OFI_PORT_CLOSED && !ofi_is_before(peer->received, status->sent) && !link->closed_ns)
        link->closed_ns = peer->answered_ns;
}

/* ---- Failures ---- */

void bcol_ofi_receive_failure(struct ofi_endpoint *endpoint, const struct ofi_header *header, lmcoll_failure failure)
{
    struct ofi_link *link = bcol_ofi_link_of(endpoint, header);
    if (link)
        learn_failure(link->port, failure);
}

/* The ranks that know a cause at first hand tell the whole team. The others tell only those that they talk to. */
static bool is_witness(const struct ofi_port *port, lmcoll_failure failure)
{
    const struct ofi_endpoint *endpoint = port->endpoint;
    bool is_neighbour = failure.rank >= 0 && failure.rank < endpoint->size &&
                        endpoint->places[failure.rank].node == endpoint->places[endpoint->rank].node;
    return failure.rank == endpoint->rank || port->found_death || (is_neighbour && !port->has_failed);
}

static void announce(struct ofi_port *port, lmcoll_failure failure, bool to_all)
{
    for (int member = 0; member < port->size; member++) {
        if (member == port->me || port->ranks[member] == failure.rank || !(to_all || port->links[member]))
            continue;
        struct ofi_peer *peer = bcol_ofi_peer_of(port->endpoint, port->ranks[member]);
        if (peer)
            bcol_ofi_send(port->endpoint, peer, NULL, bcol_ofi_header_to(port, member, OFI_FAILURE), &failure,
                          sizeof failure);
    }
}

void bcol_ofi_port_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct ofi_port *port = (struct ofi_port *)base;
    struct ofi_endpoint *endpoint = port->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (!port->is_failure_announced)
        announce(port, failure, is_witness(port, failure));
    port->is_failure_announced = endpoint->had_failure = true;
    learn_failure(port, failure);
    pthread_mutex_unlock(&endpoint->lock);
}

/* Why the peer will never do its part, or NULL. */
static const char *find_absence(struct ofi_link *link)
{
    struct ofi_peer *peer = link->peer;
    bcol_ofi_check_peer(link->port->endpoint, peer, ofi_now_ns());
    uint64_t now_ns = ofi_now_ns();
    if (bcol_ofi_link_has_arrival(link) && !link->is_sending)
        return NULL;
    if (peer->loss)
        return now_ns - peer->lost_ns >= GRACE_NS ? peer->loss : NULL;
    if (link->closed_ns)
        return now_ns - link->closed_ns >= GRACE_NS ? "it has destroyed the team" : NULL;
    probe(link->port->endpoint, peer, bcol_ofi_header_to(link->port, link->member, OFI_PROBE), &link->probed_ns,
          now_ns);
    return NULL;
}

bool bcol_ofi_link_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    struct ofi_link *link = (struct ofi_link *)base;
    struct ofi_port *port = link->port;
    pthread_mutex_lock(&port->endpoint->lock);
    bcol_ofi_progress(port->endpoint);
    const char *absence = port->has_failed ? NULL : find_absence(link);
    bool is_broken = absence || port->has_failed;
    port->found_death |= absence != NULL;
    if (is_broken) {
        *failure = absence ? (lmcoll_failure){link->peer->rank, LMNGR_ERR_PEER} : port->failure;
        lmcoll_module_error(LMNGR_ERR_PEER, "%s", absence ? absence : "");
    }
    pthread_mutex_unlock(&port->endpoint->lock);
    return is_broken;
}

uint64_t bcol_ofi_link_compare_calls(lmcoll_link *base, uint64_t call)
{
    struct ofi_link *link = (struct ofi_link *)base;
    pthread_mutex_lock(&link->port->endpoint->lock);
    link->port->call = call;
    uint64_t peers_call = link->peers_call;
    pthread_mutex_unlock(&link->port->endpoint->lock);
    return peers_call;
}

/* ---- Draining ---- */

/* Closing a socket can drop what it has not sent yet, so only the peer's word counts. */
static bool is_peer_drained(struct ofi_endpoint *endpoint, struct ofi_peer *peer, uint64_t now_ns)
{
    if (peer->loss || (peer->acknowledged == peer->sent && !peer->outgoing))
        return true;
    uint64_t waited_ns = now_ns - endpoint->draining_since_ns;
    if (waited_ns >= CHECK_EVERY_NS)
        bcol_ofi_check_peer(endpoint, peer, now_ns);
    const struct ofi_header header = {.kind = OFI_PROBE, .to_member = OFI_NO_MEMBER, .from_member = OFI_NO_MEMBER};
    if (peer->acknowledged != peer->sent)
        probe(endpoint, peer, header, &peer->probed_ns, now_ns);
    /* Only a peer that is known to live, but does not answer, is worth waiting for without end. */
    return waited_ns >= SILENCE_NS && !(peer->lifeline.is_connected && peer->probed_ns);
}

bool bcol_ofi_drained(lmcoll_endpoint *base)
{
    struct ofi_endpoint *endpoint = (struct ofi_endpoint *)base;
    pthread_mutex_lock(&endpoint->lock);
    bcol_ofi_progress(endpoint);
    uint64_t now_ns = ofi_now_ns();
    if (!endpoint->draining_since_ns)
        endpoint->draining_since_ns = now_ns;
    bool is_drained = true;
    for (int rank = 0; rank < endpoint->size; rank++)
        if (endpoint->peers[rank] && !is_peer_drained(endpoint, endpoint->peers[rank], now_ns))
            is_drained = false;
    /* A team may have failed because a peer is stopped. */
    bool gives_up = endpoint->error != LMNGR_OK || !endpoint->has_joined ||
                    (endpoint->had_failure && now_ns - endpoint->draining_since_ns >= DRAIN_AFTER_FAILURE_NS);
    pthread_mutex_unlock(&endpoint->lock);
    return is_drained || gives_up;
}
