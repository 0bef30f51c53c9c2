/* Finds out who has died.
 *
 * Only a connection can tell death from delay: a device answers for a stopped process, and not for a dead one. A rank
 * probes the peers that it waits for, and asks leaders about those to which it has no connection. The leaders form a
 * ring, in which each probes its two neighbours, and each sees for itself when a process of its node has ended. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#define INQUIRY_GAP (250 * VERBS_MS)

/* ---- Inquiries ---- */

/* Unlike kill(), this does not take a zombie for alive. */
static bool has_ended(pid_t pid)
{
    enum { PIDFD_OPEN = 434 }; /* on every architecture; older headers lack the name */
    struct pollfd process = {.fd = (int)syscall(PIDFD_OPEN, pid, 0), .events = POLLIN};
    if (process.fd < 0)
        return errno == ESRCH;
    bool ended = poll(&process, 1, 0) == 1;
    close(process.fd);
    return ended;
}

enum verbs_fate bcol_verbs_known_fate(const struct verbs_peer *peer)
{
    const struct verbs_endpoint *ep = peer->endpoint;
    if (peer->fate == VERBS_CLOSED || peer->announced)
        return peer->fate == VERBS_CLOSED ? VERBS_CLOSED : VERBS_DEAD;
    bool is_ours = verbs_leader_at(ep, peer->rank, 0) == ep->rank;
    pid_t pid = is_ours ? ep->local_pids[ep->places[peer->rank].local_rank] : 0;
    return pid > 0 && has_ended(pid) ? VERBS_DEAD : VERBS_ALIVE;
}

static bool its_leader_is_dead(const struct verbs_peer *peer)
{
    const struct verbs_peer *leader = peer->endpoint->peers[verbs_leader_at(peer->endpoint, peer->rank, 0)];
    return leader && leader->fate == VERBS_DEAD;
}

void bcol_verbs_hear_fate(struct verbs_peer *sender, struct verbs_peer *subject, int32_t fate)
{
    if (fate == VERBS_SEVERED) {
        bcol_verbs_lose(sender, VERBS_SEVERED, "rank %d could not keep up a connection to this rank", sender->rank);
    } else if (fate == VERBS_CLOSED && subject->stage != VERBS_READY) {
        bcol_verbs_farewell(subject, NULL);
    } else if (fate == VERBS_DEAD) {
        bcol_verbs_poll(sender->endpoint); /* for a farewell, and whatever it sent before */
        bcol_verbs_lose(subject, VERBS_DEAD, "rank %d found that rank %d is gone", sender->rank, subject->rank);
    } else if (!its_leader_is_dead(subject)) {
        subject->unanswered = 0;
    }
}

/* Leaders that are asked about a silent rank also probe their neighbours, which they may not be doing by themselves. */
static void ask_around(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_news inquiry = {.kind = VERBS_INQUIRY, .rank = peer->rank, .what = true};
    for (int steps = -1; steps <= 1; steps++)
        bcol_verbs_notify(ep, verbs_leader_at(ep, peer->rank, steps), inquiry, false);
    bcol_verbs_notify(ep, verbs_leader_at(ep, ep->rank, 0), inquiry, false);
    ep->ring_wanted = true;
    /* Rounds are counted, not seconds, so that a job may be suspended as a whole. */
    bool ring_will_tell = verbs_is_leader(ep, ep->rank) && !its_leader_is_dead(peer);
    if (!ring_will_tell && peer->unanswered++ * INQUIRY_GAP > ep->settings.timeout_ns + 4 * INQUIRY_GAP)
        bcol_verbs_lose(peer, VERBS_SEVERED,
                        "cannot find rank %d: its node's first rank and the others asked have left, or the network "
                        "has been down for longer than LMNGR_VERBS_TIMEOUT (%g s)",
                        peer->rank, (double)ep->settings.timeout_ns / 1e9);
}

static void check_on(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    uint64_t now = lmi_now_ns();
    bcol_verbs_probe(peer, peer->home_rail);
    if (peer->fate != VERBS_ALIVE || now < peer->next_inquiry)
        return;
    peer->next_inquiry = now + INQUIRY_GAP;
    if (peer->stage != VERBS_READY)
        ask_around(peer);
    else if (!ep->watched && !verbs_is_leader(ep, peer->rank))
        bcol_verbs_notify(ep, verbs_leader_at(ep, peer->rank, 0),
                          (struct verbs_news){.kind = VERBS_INQUIRY, .rank = peer->rank}, false);
}

/* ---- The ring ---- */

void bcol_verbs_farewell(struct verbs_peer *peer, const uint32_t neighbours[2])
{
    struct verbs_endpoint *ep = peer->endpoint;
    bcol_verbs_lose(peer, VERBS_CLOSED, "rank %d has destroyed its teams", peer->rank);
    for (unsigned side = 0; neighbours && side < 2; side++)
        if (ep->neighbours[side] == peer->rank && neighbours[side] < (uint32_t)ep->size &&
            verbs_is_leader(ep, (int)neighbours[side]))
            ep->neighbours[side] = (int)neighbours[side];
}

static void watch_side(struct verbs_endpoint *ep, unsigned side, bool probes)
{
    for (int *rank = &ep->neighbours[side]; *rank != ep->rank; *rank = verbs_leader_at(ep, *rank, side ? -1 : 1)) {
        struct verbs_peer *peer = bcol_verbs_peer(ep, *rank);
        if (peer && peer->fate == VERBS_ALIVE && probes) {
            bcol_verbs_connect(peer);
            check_on(peer);
        }
        if (!peer || peer->fate == VERBS_ALIVE)
            return;
        /* One that never answered may just have closed while the connection was being made. */
        if (peer->fate == VERBS_DEAD && peer->paths[0].completed)
            bcol_verbs_publish(ep, (struct verbs_news){.kind = VERBS_DIED, .rank = *rank, .what = ep->rank});
    }
}

void bcol_verbs_watch_ring(struct verbs_endpoint *ep)
{
    bool probes = !ep->watched || ep->ring_wanted;
    watch_side(ep, 0, probes);
    watch_side(ep, 1, probes);
    ep->ring_wanted = false;
}

/* ---- Teams ---- */

static struct verbs_team team_of(const struct verbs_port *port)
{
    return (struct verbs_team){port->ranks[0], port->ids[0]};
}

static void fail_port(struct verbs_port *port, lmcoll_failure failure)
{
    if (!port->failed)
        port->failure = failure;
    port->failed = verbs_endpoint_of(port)->any_failed = true;
}

static void read_bulletins(struct verbs_port *port)
{
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    const struct verbs_news *news = bcol_verbs_team_bulletin(ep, team_of(port));
    if (news)
        fail_port(port, (lmcoll_failure){news->rank, news->what});
    for (int member = 0; ep->deaths && !port->failed && member < port->size; member++) {
        const struct verbs_peer *peer = ep->peers[port->ranks[member]];
        if (peer && peer->announced)
            fail_port(port, (lmcoll_failure){peer->rank, LMNGR_ERR_PEER});
    }
}

bool bcol_verbs_broken(lmcoll_link *base, lmcoll_failure *failure)
{
    struct verbs_link *link = (struct verbs_link *)base;
    struct verbs_peer *peer = link->peer;
    struct verbs_endpoint *ep = link->endpoint;
    if (!peer)
        return false;
    verbs_lock(&ep->lock);
    read_bulletins(link->port);
    bool gone = verbs_is_gone(peer) || (peer->suspect_until && lmi_now_ns() > peer->suspect_until);
    bool broken = link->port->failed || (link->hopeless && gone);
    if (broken) {
        *failure = link->port->failed ? link->port->failure : (lmcoll_failure){peer->rank, LMNGR_ERR_PEER};
        const struct verbs_peer *culprit = ep->peers[failure->rank];
        if (culprit && (verbs_is_gone(culprit) || culprit->suspect_until) && failure->status == LMNGR_ERR_PEER)
            bcol_verbs_explain(culprit);
        else
            lmi_set_error("another rank reported it");
    } else if (!link->sends_by_host || !link->receives_by_host) {
        check_on(peer);
    }
    verbs_unlock(&ep->lock);
    return broken;
}

/* Peers with a link hear it directly too, in case their leader has left. */
static void report(struct verbs_port *port, lmcoll_failure failure)
{
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    struct verbs_news news = {
        .kind = VERBS_TEAM_FAILED, .rank = failure.rank, .what = failure.status, .team = team_of(port)};
    for (int member = 0; port->links && member < port->size; member++) {
        const struct verbs_peer *peer = port->links[member] ? port->links[member]->peer : NULL;
        if (peer && peer->admitted && peer->rank != failure.rank && !verbs_is_leader(ep, peer->rank))
            bcol_verbs_notify(ep, peer->rank, news, true);
    }
    bcol_verbs_publish(ep, news);
}

void bcol_verbs_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct verbs_port *port = (struct verbs_port *)base;
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    if (failure.rank < 0 || failure.rank >= ep->size)
        failure.rank = ep->rank;
    /* What began on another node has been reported from there, and is not worth opening devices for. */
    if (ep->activity != VERBS_ACTIVE && verbs_node_of(ep, failure.rank) != verbs_node_of(ep, ep->rank))
        return;
    if (ep->activity == VERBS_UNUSED || bcol_verbs_activate(ep) != LMNGR_OK)
        return;
    verbs_lock(&ep->lock);
    if (!port->failed && !bcol_verbs_team_bulletin(ep, team_of(port)))
        report(port, failure);
    fail_port(port, failure);
    verbs_unlock(&ep->lock);
}
