/* Makes a team of a failed team's survivors. They vote over the links of two derived teams that nobody ever fails, so a
 * link that breaks there tells of its own peer alone. One carries the votes. The other carries at most one message for
 * each pair, the notice that its receiver is excluded, so a node's shared memory always has room for that. */
#include "coll/create/agreement.h"
#include "coll/progress/queue.h"
#include <stdio.h>

/* For lmcoll_team_derive(), far from any that a caller counts. */
#define FIRST_NUMBER UINT64_C(0xc1b5f0d39e4a7620)
enum { VOTES, NOTICES, CHANNELS, SHRUNK = CHANNELS };

enum {
    /* A vote must be a short message, whose sender does not wait for its receiver. */
    MOST_RANKS = 8192,
    MILLISECOND = 1000000,
    CHECK_EVERY_NS = 10 * MILLISECOND,
    /* A rank that is dying closes its connections a moment before its node can prove its death. */
    QUORUM_GRACE_MS = 1000
};

struct transfer {
    struct bcol_message message;
    bool is_under_way;
};

struct peer {
    struct transfer out[CHANNELS], in[CHANNELS];
    struct coll_vote *sent, *received;
    uint64_t sent_version;
    char notice;
    bool is_told;       /* that it is excluded */
    bool has_told;      /* this rank the same */
    bool is_unreadable; /* so it may have, unseen */
};

struct shrinking {
    lmcoll_team *team, *channels[CHANNELS];
    struct coll_agreement agreement;
    struct peer *peers;
    char *votes; /* two for each peer */
    int *ranks;
    bool moved, has_warned;
    uint64_t moved_ns, checked_ns;
};

static bool is_near(const struct shrinking *shrinking, int rank)
{
    const struct coll_hierarchy *hierarchy = &shrinking->team->hierarchy;
    return coll_node_of(hierarchy, rank) == coll_node_of(hierarchy, shrinking->team->rank);
}

static bool is_excluded(const struct shrinking *shrinking, int rank)
{
    return coll_is_in(&shrinking->agreement, COLL_EXCLUDED, rank);
}

/* ---- Messages ---- */

static lmcoll_message *message_of(struct transfer *transfer, lmcoll_link *link, void *data, size_t len)
{
    if (!transfer->is_under_way)
        *transfer = (struct transfer){{.base = {.link = link, .data = data, .len = len}}, true};
    return &transfer->message.base;
}

static lmngr_status send_to(struct shrinking *shrinking, int channel, int rank, void *data, size_t len)
{
    struct transfer *transfer = &shrinking->peers[rank].out[channel];
    lmcoll_link *link = shrinking->channels[channel]->routes.to[rank].link;
    BCOL_TRY(link->module->send(message_of(transfer, link, data, len)));
    transfer->is_under_way = false;
    shrinking->moved = true;
    return LMNGR_OK;
}

static lmngr_status receive_from(struct shrinking *shrinking, int channel, int rank, void *data, size_t room)
{
    struct transfer *transfer = &shrinking->peers[rank].in[channel];
    lmcoll_link *link = shrinking->channels[channel]->routes.to[rank].link;
    for (lmcoll_message *message = message_of(transfer, link, data, room); message->done < room;) {
        const char *bytes = NULL;
        size_t len = 0;
        BCOL_TRY(link->module->peek(message, &bytes, &len));
        if (message->sent_len != room)
            return LMI_FAIL(LMNGR_ERR_PEER, "%zu bytes came in place of %zu", message->sent_len, room);
        BCOL_TRY(bcol_check_lent(message, room, bytes, len));
        memmove(message->data + message->done, bytes, len);
        message->done += len;
        BCOL_TRY(link->module->release(message));
    }
    transfer->is_under_way = false;
    shrinking->moved = true;
    return LMNGR_OK;
}

static void cancel(struct transfer *transfer)
{
    lmcoll_message *message = &transfer->message.base;
    if (transfer->is_under_way && message->link->module->cancel)
        message->link->module->cancel(message);
}

/* ---- Voting ---- */

/* A death is looked for first and a notice next, so that all which the peer sent before them has been read by then. */
static void listen_to(struct shrinking *shrinking, int rank, bool checks)
{
    struct coll_agreement *agreement = &shrinking->agreement;
    struct peer *peer = &shrinking->peers[rank];
    bool is_lost = checks && coll_loss_of(shrinking->channels[VOTES]->routes.to[rank].link) != LMNGR_OK;
    lmngr_status status = peer->has_told ? LMNGR_OK : receive_from(shrinking, NOTICES, rank, &peer->notice, 1);
    peer->has_told = status == LMNGR_OK;
    peer->is_unreadable |= status < 0;
    while ((status = receive_from(shrinking, VOTES, rank, peer->received, coll_vote_len(agreement->size))) == LMNGR_OK)
        coll_take_vote(agreement, rank, peer->received);
    peer->is_unreadable |= status < 0;
    bool may_have_told = peer->has_told || peer->is_unreadable;
    if (is_lost || may_have_told)
        coll_exclude(agreement, rank, is_lost && !may_have_told && is_near(shrinking, rank));
}

/* Of an excluded rank, only a proof of its death can still matter. */
static bool is_listened_to(const struct shrinking *shrinking, int rank)
{
    const struct peer *peer = &shrinking->peers[rank];
    return rank != shrinking->team->rank && !peer->has_told && !peer->is_unreadable &&
           (!is_excluded(shrinking, rank) ||
            (is_near(shrinking, rank) && !coll_is_in(&shrinking->agreement, COLL_SEEN_DEAD, rank)));
}

/* Across the network the notice only saves its receiver a wait, so one try is enough. */
static lmngr_status tell_excluded(struct shrinking *shrinking, int rank)
{
    static char notice;
    struct peer *peer = &shrinking->peers[rank];
    if (peer->is_told || rank == shrinking->team->rank || coll_is_in(&shrinking->agreement, COLL_SEEN_DEAD, rank))
        return LMNGR_OK;
    peer->is_told = true;
    lmngr_status status = send_to(shrinking, NOTICES, rank, &notice, 1);
    return is_near(shrinking, rank) ? status : LMNGR_OK;
}

static bool needs_our_vote(const struct shrinking *shrinking, int rank)
{
    const struct peer *peer = &shrinking->peers[rank];
    return rank != shrinking->team->rank && !is_excluded(shrinking, rank) &&
           shrinking->agreement.stages[rank] != COLL_DECIDED &&
           (peer->out[VOTES].is_under_way || peer->sent_version != shrinking->agreement.version);
}

/* A link that fails is excluded at the next poll, so that the notices go before any vote which says so. */
static void send_vote(struct shrinking *shrinking, int rank)
{
    struct peer *peer = &shrinking->peers[rank];
    size_t len = coll_vote_len(shrinking->agreement.size);
    if (!peer->out[VOTES].is_under_way) {
        memcpy(peer->sent, shrinking->agreement.own, len);
        peer->sent_version = shrinking->agreement.version;
    }
    peer->is_unreadable |= send_to(shrinking, VOTES, rank, peer->sent, len) < 0;
}

static bool is_awaited(const struct shrinking *shrinking, int rank)
{
    return coll_awaits_vote(&shrinking->agreement, rank) || needs_our_vote(shrinking, rank);
}

static int first_awaited(const struct shrinking *shrinking)
{
    for (int rank = 0; rank < shrinking->team->size; rank++)
        if (is_awaited(shrinking, rank))
            return rank;
    return -1;
}

static lmngr_status poll_peers(struct shrinking *shrinking, bool checks)
{
    int size = shrinking->team->size;
    for (int rank = 0; rank < size; rank++) {
        if (is_listened_to(shrinking, rank))
            listen_to(shrinking, rank, checks);
        else if (shrinking->peers[rank].is_unreadable)
            coll_exclude(&shrinking->agreement, rank, false);
    }
    for (int rank = 0; rank < size; rank++)
        if (is_excluded(shrinking, rank))
            BCOL_TRY(tell_excluded(shrinking, rank));
    coll_count_votes(&shrinking->agreement);
    for (int rank = 0; rank < size; rank++)
        if (needs_our_vote(shrinking, rank))
            send_vote(shrinking, rank);
    return LMNGR_OK;
}

/* Of the ranks that are there, only the first warns. */
static void warn_of_stall(struct shrinking *shrinking, size_t waited_ms)
{
    const lmcoll_team *team = shrinking->team;
    size_t warning_ms = team->context->settings.stall_warning_ms;
    if (shrinking->has_warned || warning_ms == 0 || waited_ms < warning_ms)
        return;
    shrinking->has_warned = true;
    for (int rank = 0; rank < team->rank; rank++)
        if (!is_excluded(shrinking, rank) && !is_awaited(shrinking, rank))
            return;
    lmi_warn("shrink: rank %d of %d has waited %.1f s for rank %d, and goes on waiting", team->rank, team->size,
             (double)waited_ms / 1e3, first_awaited(shrinking));
}

static lmngr_status watch(struct shrinking *shrinking, uint64_t now_ns)
{
    const lmcoll_team *team = shrinking->team;
    size_t waited_ms = (now_ns - shrinking->moved_ns) / MILLISECOND, timeout_ms = coll_timeout_ms(team);
    if (shrinking->agreement.lacks_quorum && waited_ms >= QUORUM_GRACE_MS) {
        int count = 0;
        for (int rank = 0; rank < team->size; rank++)
            count += !is_excluded(shrinking, rank);
        return LMI_FAIL(LMNGR_ERR_PEER,
                        "shrink: rank %d is in touch with %d of %d ranks, and the others may be going on without them; "
                        "if they are not, name the survivors to lmcoll_team_derive()",
                        team->rank, count, team->size);
    }
    warn_of_stall(shrinking, waited_ms);
    if (timeout_ms == 0 || waited_ms < timeout_ms)
        return LMNGR_OK;
    int late = 0;
    for (int rank = 0; rank < team->size; rank++)
        if (is_awaited(shrinking, rank))
            shrinking->ranks[late++] = rank;
    for (int i = 0; i < late; i++)
        coll_exclude(&shrinking->agreement, shrinking->ranks[i], false);
    return LMNGR_OK;
}

static lmngr_status vote(struct shrinking *shrinking)
{
    struct coll_agreement *agreement = &shrinking->agreement;
    lmcoll_team *channel = shrinking->channels[VOTES];
    struct coll_patience patience = {0};
    /* The clock is read before a poll, so that a rank which was held up does not take the others for silent. */
    for (uint64_t version = 0, now_ns = lmi_now_ns();; now_ns = lmi_now_ns()) {
        bool checks = now_ns - shrinking->checked_ns >= CHECK_EVERY_NS;
        shrinking->moved = false;
        BCOL_TRY(poll_peers(shrinking, checks));
        shrinking->checked_ns = checks ? lmi_now_ns() : shrinking->checked_ns;
        if (agreement->own->stage == COLL_DECIDED && first_awaited(shrinking) < 0)
            return LMNGR_OK;
        if (shrinking->moved || version != agreement->version) {
            version = agreement->version;
            shrinking->moved_ns = lmi_now_ns();
            patience = (struct coll_patience){0};
            continue;
        }
        BCOL_TRY(watch(shrinking, now_ns));
        coll_rest(channel, &patience, now_ns, bcol_port_to_sleep_on(&channel->routes));
    }
}

/* ---- Beginning and ending ---- */

static lmngr_status open_shrinking(struct shrinking *shrinking)
{
    lmcoll_team *team = shrinking->team;
    size_t size = (size_t)team->size, vote_len = coll_vote_len(team->size);
    BCOL_TRY(coll_agreement_open(&shrinking->agreement, team->size, team->rank));
    if (!(shrinking->peers = calloc(size, sizeof *shrinking->peers)) ||
        !(shrinking->votes = calloc(2 * size, vote_len)) ||
        !(shrinking->ranks = malloc(size * sizeof *shrinking->ranks)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the votes of %zu ranks; free some", size);
    for (int rank = 0; rank < team->size; rank++) {
        shrinking->ranks[rank] = rank;
        shrinking->peers[rank].sent = (void *)(shrinking->votes + 2 * (size_t)rank * vote_len);
        shrinking->peers[rank].received = (void *)((char *)shrinking->peers[rank].sent + vote_len);
    }
    for (int i = 0; i < CHANNELS; i++) {
        lmcoll_team *channel;
        BCOL_TRY(lmcoll_team_derive(team, shrinking->ranks, team->size, FIRST_NUMBER + (uint64_t)i, &channel));
        shrinking->channels[i] = channel;
        for (int rank = 0; rank < team->size; rank++)
            if (rank != team->rank)
                BCOL_TRY(bcol_route_ready(&channel->routes, rank));
    }
    return LMNGR_OK;
}

/* A rank that `withdraws` excludes all the others, so that none waits for it. The last error is left alone. */
static void close_shrinking(struct shrinking *shrinking, bool withdraws)
{
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    for (int rank = 0; withdraws && rank < shrinking->team->size; rank++)
        tell_excluded(shrinking, rank);
    for (int i = 0; i < CHANNELS; i++) {
        for (int rank = 0; shrinking->peers && rank < shrinking->team->size; rank++) {
            cancel(&shrinking->peers[rank].out[i]);
            cancel(&shrinking->peers[rank].in[i]);
        }
        if (shrinking->channels[i])
            lmcoll_team_destroy(shrinking->channels[i]);
    }
    coll_agreement_close(&shrinking->agreement);
    free(shrinking->peers);
    free(shrinking->votes);
    free(shrinking->ranks);
    lmi_set_error("%s", reason);
}

/* The team keeps the list of ranks, with the members at its start and those that are gone behind them. */
static lmngr_status derive_survivors(struct shrinking *shrinking, lmcoll_team **shrunk)
{
    lmcoll_team *team = shrinking->team;
    int count = 0;
    for (int rank = 0; rank < team->size; rank++)
        if (coll_is_in(&shrinking->agreement, COLL_MEMBERS, rank))
            shrinking->ranks[count++] = rank;
    for (int rank = 0, next = count; rank < team->size; rank++)
        if (!coll_is_in(&shrinking->agreement, COLL_MEMBERS, rank))
            shrinking->ranks[next++] = rank;
    BCOL_TRY(lmcoll_team_derive(team, shrinking->ranks, count, FIRST_NUMBER + SHRUNK, shrunk));
    team->survivors = shrinking->ranks;
    team->survivor_count = count;
    shrinking->ranks = NULL;
    return LMNGR_OK;
}

lmngr_status lmcoll_team_shrink(lmcoll_team *team, lmcoll_team **shrunk)
{
    if (!team || !shrunk)
        return LMI_FAIL(LMNGR_ERR_ARG, "a shrink needs a team and a place for the new one");
    BCOL_TRY(coll_check_made(team));
    if (team->context->needs_ids)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "a team that uses a module from outside cannot shrink; make a new team");
    if (team->size > MOST_RANKS)
        return LMI_FAIL(LMNGR_ERR_LIMIT,
                        "a team of more than %d ranks cannot shrink; name the survivors to lmcoll_team_derive()",
                        MOST_RANKS);
    if (team->has_voted)
        return LMI_FAIL(LMNGR_ERR_STATE, "the team has been shrunk, or has failed to; it can only be destroyed");
    struct shrinking shrinking = {.team = team};
    lmngr_status status = open_shrinking(&shrinking);
    if (status == LMNGR_OK) {
        team->has_voted = true;
        lmcoll_team_abort(team, "it is being shrunk");
        status = vote(&shrinking);
    }
    if (status == LMNGR_OK)
        status = derive_survivors(&shrinking, shrunk);
    close_shrinking(&shrinking, status != LMNGR_OK && team->has_voted);
    return status;
}
