/* Finds out who has died, and spreads the news.
 *
 * Only a connection can tell death from delay: a device answers for a stopped process, and not for a dead one. So
 * the ranks form a ring, in which a thread probes each rank's two neighbours and tells everyone of a death. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { TICK_MS = 100 };

#define FIRST_NOTICE_GAP (50 * VERBS_MS)
#define LAST_NOTICE_GAP (2000 * VERBS_MS)

struct verbs_notice {
    struct verbs_notice *next;
    struct verbs_peer *peer;
    struct verbs_news news;
    uint64_t due, gap;
};

/* ---- News ---- */

static bool tell(struct verbs_peer *peer, struct verbs_news news)
{
    return bcol_verbs_mail(peer, &(struct verbs_datagram){.news = news});
}

void bcol_verbs_notify(struct verbs_peer *peer, struct verbs_news news)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_notice *notice = malloc(sizeof *notice);
    if (!notice) {
        tell(peer, news);
        return;
    }
    news.receipt = ++ep->last_receipt;
    *notice = (struct verbs_notice){.next = ep->notices, .peer = peer, .news = news, .gap = FIRST_NOTICE_GAP};
    ep->notices = notice;
}

static void notify_rank(struct verbs_endpoint *ep, int rank, struct verbs_news news)
{
    struct verbs_peer *peer = rank == ep->rank ? NULL : bcol_verbs_peer(ep, rank);
    if (peer)
        bcol_verbs_notify(peer, news);
}

static bool is_gone(const struct verbs_peer *peer)
{
    return peer && (peer->fate == VERBS_DEAD || peer->fate == VERBS_CLOSED);
}

/* Drops the notice with that receipt, and all that can no longer be delivered. */
static void drop_notices(struct verbs_endpoint *ep, const struct verbs_peer *from, uint32_t receipt)
{
    for (struct verbs_notice **entry = &ep->notices, *it; (it = *entry);) {
        bool no_route = it->peer->fate == VERBS_SEVERED && it->due && !it->peer->ah;
        if ((it->peer == from && it->news.receipt == receipt) || is_gone(it->peer) || no_route) {
            *entry = it->next;
            free(it);
        } else {
            entry = &it->next;
        }
    }
}

static void send_notices(struct verbs_endpoint *ep)
{
    uint64_t now = lmi_now_ns();
    drop_notices(ep, NULL, 0);
    for (struct verbs_notice *it = ep->notices; it; it = it->next) {
        if (it->due > now)
            continue;
        if (!tell(it->peer, it->news))
            return;
        it->due = now + it->gap;
        it->gap = lmi_min(2 * it->gap, LAST_NOTICE_GAP);
    }
}

static void fail_port(struct verbs_port *port, lmcoll_failure failure)
{
    if (!port->failed)
        port->failure = failure;
    port->failed = verbs_endpoint_of(port)->any_failed = true;
}

static void mark_announced(struct verbs_peer *dead)
{
    dead->endpoint->deaths += !dead->announced;
    dead->announced = true;
}

static void hear_fate(struct verbs_peer *sender, struct verbs_peer *subject, int32_t fate)
{
    if (fate == VERBS_SEVERED) {
        bcol_verbs_lose(sender, VERBS_SEVERED, "rank %d could not keep up its connection to this rank", sender->rank);
    } else if (fate == VERBS_CLOSED && subject->stage != VERBS_READY) {
        bcol_verbs_farewell(subject, NULL);
    } else if (fate == VERBS_DEAD && subject->fate != VERBS_CLOSED) {
        bcol_verbs_lose(subject, VERBS_DEAD, "rank %d had no answer from rank %d", sender->rank, subject->rank);
        mark_announced(subject);
    }
}

static void hear(struct verbs_peer *sender, struct verbs_news news)
{
    struct verbs_endpoint *ep = sender->endpoint;
    struct verbs_port *port = verbs_find_port(ep, news.port);
    struct verbs_peer *subject = news.rank >= 0 && news.rank < ep->size ? bcol_verbs_peer(ep, news.rank) : NULL;
    if (!subject)
        return;
    if (news.kind == VERBS_TEAM_FAILED && port && news.what < 0)
        fail_port(port, (lmcoll_failure){news.rank, news.what});
    else if (news.kind == VERBS_FATE)
        hear_fate(sender, subject, news.what);
    else if (news.kind == VERBS_INQUIRY && (subject->fate == VERBS_CLOSED || subject->announced))
        tell(sender, (struct verbs_news){.kind = VERBS_FATE, .rank = news.rank, .what = (int)subject->fate});
    if (news.receipt)
        tell(sender, (struct verbs_news){.kind = VERBS_RECEIPT, .receipt = news.receipt});
}

void bcol_verbs_read_mail(struct verbs_endpoint *ep)
{
    struct verbs_datagram datagram;
    while (bcol_verbs_collect(ep, &datagram)) {
        struct verbs_peer *sender = bcol_verbs_peer(ep, (int)datagram.sender);
        if (!sender)
            continue;
        sender->suspect_until = 0;
        if (datagram.news.kind == VERBS_GREETING)
            bcol_verbs_greeted(sender, &datagram);
        else if (datagram.news.kind == VERBS_RECEIPT)
            drop_notices(ep, sender, datagram.news.receipt);
        else
            hear(sender, datagram.news);
    }
    if (ep->notices)
        send_notices(ep);
}

/* ---- The ring ---- */

/* Steps of about half the job put a rank's neighbours on other nodes, where they outlive the loss of its own. */
static int ring_stride(int size)
{
    for (int stride = size / 2;; stride++) {
        int a = size, b = stride;
        while (b) {
            int rest = a % b;
            a = b;
            b = rest;
        }
        if (a == 1)
            return stride;
    }
}

static int ring_step(const struct verbs_endpoint *ep, int rank, unsigned side)
{
    return (int)(((int64_t)rank + (side ? ep->size - ep->stride : ep->stride)) % ep->size);
}

void bcol_verbs_farewell(struct verbs_peer *peer, const uint32_t neighbours[2])
{
    struct verbs_endpoint *ep = peer->endpoint;
    bcol_verbs_lose(peer, VERBS_CLOSED, "rank %d has destroyed its teams", peer->rank);
    for (unsigned side = 0; neighbours && side < 2; side++)
        if (ep->neighbours[side] == peer->rank && neighbours[side] < (uint32_t)ep->size)
            ep->neighbours[side] = (int)neighbours[side];
}

/* Anything under way serves as a probe. */
static void check_on(struct verbs_peer *peer)
{
    bcol_verbs_greet(peer);
    if (!peer->pending)
        bcol_verbs_probe(peer, 0);
}

void bcol_verbs_inquire(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    for (unsigned side = 0; side < 2; side++) {
        int rank = ring_step(ep, peer->rank, side);
        struct verbs_peer *neighbour = rank == ep->rank ? NULL : bcol_verbs_peer(ep, rank);
        if (neighbour && !is_gone(neighbour))
            tell(neighbour, (struct verbs_news){.kind = VERBS_INQUIRY, .rank = peer->rank});
    }
}

static void watch_side(struct verbs_endpoint *ep, unsigned side)
{
    for (int *rank = &ep->neighbours[side]; *rank != ep->rank; *rank = ring_step(ep, *rank, side)) {
        struct verbs_peer *peer = bcol_verbs_peer(ep, *rank);
        if (!peer)
            return;
        if (peer->fate == VERBS_ALIVE) {
            check_on(peer);
            return;
        }
        /* One that never answered may just have closed while the connection was being made. */
        if (peer->fate == VERBS_DEAD && peer->answered && !peer->announced) {
            mark_announced(peer);
            for (int other = 0; other < ep->size; other++)
                notify_rank(ep, other, (struct verbs_news){.kind = VERBS_FATE, .rank = *rank, .what = VERBS_DEAD});
        }
    }
}

/* It also answers greetings and empties the receive queues while the application is busy elsewhere. */
static void *serve(void *arg)
{
    struct verbs_endpoint *ep = arg;
    uint64_t next_tick = 0;
    do {
        pthread_mutex_lock(&ep->lock);
        uint64_t now = lmi_now_ns();
        if (now >= next_tick && !ep->closing) {
            next_tick = now + TICK_MS * VERBS_MS / 2;
            bcol_verbs_poll(ep);
            watch_side(ep, 0);
            watch_side(ep, 1);
            bcol_verbs_unpin_due(ep, now);
        }
        bcol_verbs_read_mail(ep);
        pthread_mutex_unlock(&ep->lock);
    } while (bcol_verbs_await_mail(ep, TICK_MS));
    return NULL;
}

lmngr_status bcol_verbs_watch_start(struct verbs_endpoint *ep)
{
    ep->stride = ring_stride(ep->size);
    for (unsigned side = 0; side < 2; side++)
        ep->neighbours[side] = ring_step(ep, ep->rank, side);
    if ((ep->stop_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "eventfd failed: %m; the limit on descriptors (ulimit -n) may be too low");
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&ep->service, NULL, serve, ep);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        close(ep->stop_fd);
        ep->stop_fd = -1;
        errno = error;
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start a thread to watch other ranks: %m");
    }
    pthread_setname_np(ep->service, "lmngr-verbs");
    return LMNGR_OK;
}

void bcol_verbs_watch_stop(struct verbs_endpoint *ep)
{
    if (ep->stop_fd >= 0) {
        eventfd_write(ep->stop_fd, 1);
        pthread_join(ep->service, NULL);
        close(ep->stop_fd);
    }
    for (struct verbs_notice *it; (it = ep->notices); free(it))
        ep->notices = it->next;
}

/* ---- The seam ---- */

static void find_dead_member(struct verbs_port *port)
{
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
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
    struct verbs_endpoint *ep = peer->endpoint;
    pthread_mutex_lock(&ep->lock);
    bcol_verbs_read_mail(ep);
    find_dead_member(link->port);
    bool gone = is_gone(peer) || (peer->suspect_until && lmi_now_ns() > peer->suspect_until);
    bool broken = link->port->failed || (link->hopeless && gone);
    if (broken) {
        *failure = link->port->failed ? link->port->failure : (lmcoll_failure){peer->rank, LMNGR_ERR_PEER};
        const struct verbs_peer *culprit = ep->peers[failure->rank];
        if (culprit && culprit->fate != VERBS_ALIVE && failure->status == LMNGR_ERR_PEER)
            bcol_verbs_explain(culprit);
        else
            lmi_set_error("another rank reported it");
    } else {
        check_on(peer);
    }
    pthread_mutex_unlock(&ep->lock);
    return broken;
}

void bcol_verbs_fail(lmcoll_port *base, lmcoll_failure failure)
{
    struct verbs_port *port = (struct verbs_port *)base;
    struct verbs_endpoint *ep = verbs_endpoint_of(port);
    struct verbs_news news = {.kind = VERBS_TEAM_FAILED, .rank = failure.rank, .what = failure.status};
    pthread_mutex_lock(&ep->lock);
    /* Whoever told this rank is telling the others too. */
    for (int member = 0; !port->failed && member < port->size; member++) {
        news.port = port->ids[member];
        notify_rank(ep, port->ranks[member], news);
    }
    fail_port(port, failure);
    bcol_verbs_read_mail(ep);
    pthread_mutex_unlock(&ep->lock);
}
