/* What ranks tell each other by datagram.
 *
 * A leader knows where its node's active ranks are, and answers inquiries about them. Bad news is a bulletin, which
 * each leader passes on once: to the leaders 1, 2, 4 and so on nodes away, and to its own active ranks. So it costs
 * n log n datagrams among n nodes, however many ranks report it, and gets round any leaders that are gone. */
#include "bcol/verbs/verbs.h"

#define FIRST_NOTICE_GAP (50 * VERBS_MS)
#define LAST_NOTICE_GAP (2000 * VERBS_MS)

/* Any thread adds them at the head. Only the service thread removes them, so it may drop the lock among them. */
struct verbs_notice {
    struct verbs_notice *next;
    struct verbs_peer *peer;
    struct verbs_news news;
    uint64_t due, gap, expiry;
};

static bool tell(struct verbs_peer *peer, struct verbs_news news)
{
    return bcol_verbs_mail(peer, &(struct verbs_datagram){.news = news});
}

void bcol_verbs_notify(struct verbs_endpoint *ep, int rank, struct verbs_news news, bool repeat)
{
    struct verbs_peer *peer = rank == ep->rank ? NULL : bcol_verbs_peer(ep, rank);
    struct verbs_notice *notice = peer && peer->mailbox.qp_number ? malloc(sizeof *notice) : NULL;
    if (!notice)
        return;
    news.receipt = repeat ? ++ep->last_receipt : 0;
    *notice = (struct verbs_notice){.next = ep->notices,
                                    .peer = peer,
                                    .news = news,
                                    .gap = FIRST_NOTICE_GAP,
                                    .expiry = lmi_now_ns() + ep->settings.timeout_ns + 2 * LAST_NOTICE_GAP};
    ep->notices = notice;
    if (!notice->next || notice->next->due) /* otherwise the thread has been woken for that one */
        bcol_verbs_wake(ep);
}

uint64_t bcol_verbs_send_notices(struct verbs_endpoint *ep)
{
    uint64_t now = lmi_now_ns(), next = UINT64_MAX;
    for (struct verbs_notice *it = ep->notices; it; it = it->next) {
        if (it->due > now || it->expiry < now || verbs_is_gone(it->peer))
            continue;
        if (!tell(it->peer, it->news))
            break;
        it->expiry = it->news.receipt ? it->expiry : 0;
        it->due = now + it->gap;
        it->gap = lmi_min(2 * it->gap, LAST_NOTICE_GAP);
    }
    for (struct verbs_notice **entry = &ep->notices, *it; (it = *entry);) {
        if (it->expiry < now || verbs_is_gone(it->peer)) {
            *entry = it->next;
            free(it);
        } else {
            next = lmi_min(next, it->due);
            entry = &it->next;
        }
    }
    return next;
}

static void free_list(struct verbs_notice **list)
{
    for (struct verbs_notice *it; (it = *list); free(it))
        *list = it->next;
}

void bcol_verbs_news_free(struct verbs_endpoint *ep)
{
    free_list(&ep->notices);
    free_list(&ep->bulletins);
}

/* ---- Bulletins ---- */

const struct verbs_news *bcol_verbs_team_bulletin(const struct verbs_endpoint *ep, struct verbs_team team)
{
    for (const struct verbs_notice *it = ep->bulletins; it; it = it->next)
        if (it->news.kind == VERBS_TEAM_FAILED && it->news.team.rank == team.rank && it->news.team.port == team.port)
            return &it->news;
    return NULL;
}

/* False if it is old news. */
static bool record(struct verbs_endpoint *ep, struct verbs_news news)
{
    struct verbs_peer *dead = news.kind == VERBS_DIED ? bcol_verbs_peer(ep, news.rank) : NULL;
    if (news.kind == VERBS_DIED ? !dead || dead->announced || dead->fate == VERBS_CLOSED
                                : news.what >= 0 || bcol_verbs_team_bulletin(ep, news.team))
        return false;
    struct verbs_notice *kept = malloc(sizeof *kept);
    if (!kept)
        return false;
    *kept = (struct verbs_notice){.next = ep->bulletins, .news = news};
    ep->bulletins = kept;
    if (dead) {
        bcol_verbs_lose(dead, VERBS_DEAD,
                        "rank %d had no answer from rank %d for as long as LMNGR_VERBS_TIMEOUT allows", news.what,
                        news.rank);
        dead->announced = true;
        ep->deaths++;
    }
    return true;
}

static void spread(struct verbs_endpoint *ep, struct verbs_news news)
{
    for (int steps = 1; steps <= ep->node_count / 2; steps *= 2) {
        bcol_verbs_notify(ep, verbs_leader_at(ep, ep->rank, steps), news, true);
        if (2 * steps != ep->node_count)
            bcol_verbs_notify(ep, verbs_leader_at(ep, ep->rank, -steps), news, true);
    }
    int leader = verbs_leader_at(ep, ep->rank, 0);
    bcol_verbs_notify(ep, leader, news, true);
    for (int rank = leader + 1; leader == ep->rank && rank < ep->size; rank++)
        if (verbs_node_of(ep, rank)->leader == leader && ep->peers[rank])
            bcol_verbs_notify(ep, rank, news, true);
}

void bcol_verbs_publish(struct verbs_endpoint *ep, struct verbs_news bulletin)
{
    if (record(ep, bulletin))
        spread(ep, bulletin);
}

/* ---- What comes in ---- */

static void locate(struct verbs_peer *peer, const struct verbs_route *mailbox)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->mailbox.qp_number)
        return;
    peer->mailbox = *mailbox;
    peer->next_greeting = peer->greeting_gap = 0;
    if (verbs_leader_at(ep, peer->rank, 0) == ep->rank)
        for (const struct verbs_notice *it = ep->bulletins; it; it = it->next)
            bcol_verbs_notify(ep, peer->rank, it->news, true);
}

static void answer(struct verbs_peer *sender, const struct verbs_peer *subject)
{
    struct verbs_datagram reply = {
        .news = {.kind = VERBS_FATE, .rank = subject->rank, .what = (int32_t)bcol_verbs_known_fate(subject)},
        .rail_count = subject->mailbox.qp_number != 0,
        .rails = {subject->mailbox}};
    bcol_verbs_mail(sender, &reply);
}

static void hear(struct verbs_peer *sender, const struct verbs_datagram *datagram)
{
    struct verbs_endpoint *ep = sender->endpoint;
    struct verbs_news news = datagram->news;
    struct verbs_peer *subject = news.rank >= 0 && news.rank < ep->size ? bcol_verbs_peer(ep, news.rank) : NULL;
    if (!subject)
        return;
    if (news.kind == VERBS_INQUIRY) {
        ep->ring_wanted |= news.what != 0;
        answer(sender, subject);
    } else if (news.kind == VERBS_FATE) {
        if (datagram->rail_count)
            locate(subject, &datagram->rails[0]);
        bcol_verbs_hear_fate(sender, subject, news.what);
    } else if (news.kind == VERBS_DIED || news.kind == VERBS_TEAM_FAILED) {
        if (record(ep, news) && verbs_is_leader(ep, ep->rank))
            spread(ep, news);
    }
    if (news.receipt)
        tell(sender, (struct verbs_news){.kind = VERBS_RECEIPT, .receipt = news.receipt});
}

static void take_receipt(const struct verbs_peer *sender, uint32_t receipt)
{
    for (struct verbs_notice *it = sender->endpoint->notices; it; it = it->next)
        if (it->peer == sender && it->news.receipt == receipt)
            it->expiry = 0;
}

void bcol_verbs_read_mail(struct verbs_endpoint *ep)
{
    struct verbs_datagram datagram;
    while (!ep->stopping && bcol_verbs_collect(ep, &datagram)) {
        struct verbs_peer *sender = bcol_verbs_peer(ep, (int)datagram.sender);
        if (!sender)
            continue;
        sender->suspect_until = 0;
        sender->token = datagram.reply_token;
        locate(sender, &datagram.reply_to);
        if (datagram.news.kind == VERBS_GREETING)
            bcol_verbs_greeted(sender, &datagram);
        else if (datagram.news.kind == VERBS_RECEIPT)
            take_receipt(sender, datagram.news.receipt);
        else
            hear(sender, &datagram);
    }
}
