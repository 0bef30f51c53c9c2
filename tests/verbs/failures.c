/* Ranks that die, stop, leave, give up or send nonsense. */
#include "tests/verbs/job.h"
#include <signal.h>

enum { LARGE = 200000 };

static char data[LARGE];

static void expect_death(const struct team *team, lmngr_status status, int victim)
{
    CHECK(status == LMNGR_ERR_PEER && team->failure.rank == victim && team->failure.status == LMNGR_ERR_PEER);
    printf("  rank %d knew after %.2f s: %s\n", rank, (double)(lmi_now_ns() - job->moment) / 1e9, lmngr_last_error());
}

/* The ring of six is 0, 5, 4, 3, 2, 1. The victim's neighbours stay out of the library until the rest know. */
static void death_reaches_every_survivor(void)
{
    struct team team, survivors;
    start_team(&team);
    team_open(&survivors, 2);
    survivors.ranks[1] = 0; /* stands in for the victim, so that this team lacks it */
    barrier();
    if (rank == 1)
        die();
    if (rank == 0 || rank == 2)
        await_flag(3);
    int awaited = rank == 5 ? 2 : 1;
    expect_death(&team, (rank == 4 ? send_to : receive_from)(&team, awaited, data, LARGE), 1);
    job->flag++;
    if (rank == 3)
        nap(300);
    if (rank == 3 || rank == 5)
        exchange(&survivors, 8 - rank, 8 - rank, LARGE);
    team_close(&survivors);
    finish_team(&team);
}

static void death_in_mid_transfer(void)
{
    struct team team;
    start_team(&team);
    if (rank == 1) {
        lmcoll_message message = message_for(&team, 0, data, LARGE);
        while (message.done < LARGE)
            CHECK(bcol_verbs.send(&message) == LMNGR_PENDING);
        nap(50);
        die();
    }
    while (!job->moment)
        nap(1);
    nap(300);
    expect_death(&team, receive_from(&team, 1, data, LARGE), 1);
    CHECK_ERROR("rank 1 on rxe");
    CHECK_ERROR("(status ");
    finish_team(&team);
}

/* Draws out the moment in which a killed process has lost its keys and its device still answers. */
static void death_that_takes_the_keys_first(void)
{
    struct team team;
    setenv("LMNGR_LEAVE_PINNED", "0", 1);
    start_team(&team);
    if (rank == 1) {
        lmcoll_message message = message_for(&team, 0, data, LARGE);
        while (message.done < LARGE)
            CHECK(bcol_verbs.send(&message) == LMNGR_PENDING);
        pthread_mutex_lock(&inside()->lock);
        for (unsigned i = 0; i < VERBS_WINDOW; i++)
            lmngr_rcache_put(((struct verbs_link *)message.link)->offered[i]);
        job->flag = 1;
        await_flag(2);
        die();
    }
    await_flag(1);
    CHECK(receive_from(&team, 1, data, LARGE) == LMNGR_ERR_PEER && team.failure.rank == 1);
    CHECK(team.failure.status == LMNGR_ERR_PEER);
    CHECK_ERROR("remote access error");
    job->flag = 2;
    finish_team(&team);
}

static void a_stopped_rank_is_not_dead(void)
{
    struct team team, others[3];
    start_team(&team);
    for (uint32_t i = 0; i < LMI_COUNT(others); i++)
        team_open(&others[i], 2 + i);
    barrier();
    if (rank == 1)
        raise(SIGSTOP);
    nap(200);
    /* Rank 0 is connected to it, and fills its receive queue; rank 3 is not connected. */
    for (size_t i = 0; rank == 0 && i < 30; i++)
        CHECK(send_to(&others[i % 3], 1, &i, sizeof i) == LMNGR_OK);
    for (size_t i = 0, got; rank == 1 && i < 30; i++)
        CHECK(receive_from(&others[i % 3], 0, &got, sizeof got) == LMNGR_OK && got == i);
    if (rank == 0 || rank == 2)
        exchange(&team, 2 - rank, 2 - rank, LARGE);
    if (rank == 2) {
        nap(3000);
        for (; !job->flag; nap(10))
            kill(job->pids[1], SIGCONT);
    } else if (rank == 1) {
        job->flag = 1;
        exchange(&team, 0, 0, LARGE);
        exchange(&team, 3, 3, LARGE);
    } else {
        exchange(&team, 1, 1, LARGE);
    }
    for (size_t i = 0; i < LMI_COUNT(others); i++)
        team_close(&others[i]);
    finish_team(&team);
}

static void leaving_fails_only_those_who_wait(void)
{
    struct team team;
    start_team(&team);
    if (rank == 1) {
        fill(data, 20000, 1);
        CHECK(send_to(&team, 0, data, 20000) == LMNGR_OK);
        finish_team(&team);
        return;
    }
    if (rank == 0) {
        nap(2000);
        CHECK(receive_from(&team, 1, data, 20000) == LMNGR_OK && holds(data, 20000, 1));
    }
    exchange(&team, rank == 3 ? 0 : rank ? 3 : 2, rank == 2 ? 0 : rank ? 2 : 3, 100);
    team_close(&team);
    /* In a team each, so that each finds out for itself, connected or not. */
    team_open(&team, 2 + (uint32_t)rank);
    CHECK(receive_from(&team, 1, data, 1) == LMNGR_ERR_PEER && team.failure.rank == 1);
    CHECK_ERROR("rank 1 has destroyed its teams");
    job->flag++;
    await_flag(3);
    finish_team(&team);
}

static bool is_watched_by(int neighbour)
{
    pthread_mutex_lock(&inside()->lock);
    bool watched = inside()->peers[neighbour] && inside()->peers[neighbour]->answered;
    pthread_mutex_unlock(&inside()->lock);
    return watched;
}

static void the_ring_closes_over_those_who_left(void)
{
    struct team team;
    start_team(&team);
    if (rank == 1) {
        while (!is_watched_by(3) || !is_watched_by(5))
            nap(10);
        nap(500);
        die();
    }
    if (rank == 4)
        expect_death(&team, receive_from(&team, 1, data, 1), 1);
    job->flag += rank == 4;
    if (rank > 2)
        await_flag(1);
    finish_team(&team);
}

static void one_failure_reaches_the_whole_team(void)
{
    struct team team;
    start_team(&team);
    if (rank == 0) {
        bcol_verbs.fail(team.port, (lmcoll_failure){0, LMNGR_ERR_TIMEOUT});
    } else {
        CHECK(receive_from(&team, rank == 1 ? 0 : rank - 1, data, 1) == LMNGR_ERR_PEER);
        CHECK(team.failure.rank == 0 && team.failure.status == LMNGR_ERR_TIMEOUT);
    }
    finish_team(&team);
}

static void a_cancelled_offer_is_never_taken(void)
{
    struct team team, other;
    start_team(&team);
    team_open(&other, 2);
    lmcoll_message message = message_for(&team, !rank, data, LARGE);
    if (rank == 0) {
        while (message.done < LARGE)
            CHECK(bcol_verbs.send(&message) == LMNGR_PENDING);
        job->flag = 1;
        await_flag(2);
        bcol_verbs.cancel(&message);
        fill(data, LARGE, 1);
    } else {
        await_flag(1);
        nap(250); /* for the offers to be filed */
        job->flag = 2;
    }
    barrier();
    const char *bytes;
    size_t len;
    for (int i = 0; rank == 1 && i < 100; i++, nap(3))
        CHECK(bcol_verbs.peek(&message, &bytes, &len) == LMNGR_PENDING);
    if (rank == 1)
        bcol_verbs.cancel(&message);
    team_close(&team);
    exchange(&other, !rank, !rank, LARGE);
    finish_team(&other);
}

static void lengths_must_agree(void)
{
    struct team team;
    start_team(&team);
    if (rank == 0) {
        CHECK(send_to(&team, 1, data, 100) == LMNGR_OK);
    } else {
        CHECK(receive_from(&team, 0, data, 99) == LMNGR_ERR_MISMATCH);
        CHECK_ERROR("rank 0 sent 100 bytes where 99 were expected");
    }
    finish_team(&team);
}

static void send_note(int to, const struct verbs_note *note)
{
    struct verbs_peer *peer = inside()->peers[to];
    pthread_mutex_lock(&inside()->lock);
    for (; peer->stage != VERBS_READY; verbs_pause(inside()))
        bcol_verbs_greet(peer);
    bcol_verbs_post_note(peer, 0, note, NULL);
    pthread_mutex_unlock(&inside()->lock);
}

/* Rank 0 makes each other rank an offer that is wrong in one way, in a team of that rank's own. */
static void bad_offers_are_refused(void)
{
    static const char *const reasons[] = {NULL,
                                          "it has no credit",
                                          "its length is wrong",
                                          "its sender is not in the team",
                                          "credit for what was never sent",
                                          "its kind is unknown",
                                          "a transfer failed with rank 0 on rxe0:1: remote access error"};
    struct team team;
    lmngr_reg *reg = NULL;
    start();
    team_open(&team, (uint32_t)rank);
    barrier();
    if (rank == 0) {
        pthread_mutex_lock(&inside()->lock);
        struct ibv_mr *mr = bcol_verbs_pin(inside(), 0, data, 99, LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ, &reg);
        pthread_mutex_unlock(&inside()->lock);
        CHECK(mr);
        for (int to = 1; to < size; to++) {
            message_for(&team, to, NULL, 0);
            send_note(to, &(struct verbs_note){.header = {.kind = to == 5 ? 99 : VERBS_OFFER,
                                                          .port = (uint32_t)to,
                                                          .member = to == 3 ? MAX_RANKS : 0,
                                                          .number = VERBS_FIRST_NUMBER + (to == 1 ? VERBS_WINDOW : 0),
                                                          .consumed = VERBS_FIRST_NUMBER + (to == 4),
                                                          .left = 100},
                                               /* A key opens not one byte more than was registered. */
                                               .offer = {(uintptr_t)data, to == 2 ? 101 : 100, mr->rkey}});
        }
    } else {
        CHECK(receive_from(&team, 0, data, 100) == LMNGR_ERR_SYSTEM);
        CHECK_ERROR(reasons[rank]);
    }
    barrier();
    CHECK(inside()->deaths == 0);
    lmngr_rcache_put(reg);
    finish_team(&team);
}

/* As if from an earlier job whose rank had the same queue pair number. */
static void stray_datagrams_are_ignored(void)
{
    struct team team;
    start_team(&team);
    struct verbs_endpoint *ep = inside();
    uint32_t *tokens[] = {&ep->address.token, &ep->addresses[!rank].token};
    pthread_mutex_lock(&ep->lock);
    for (size_t i = 0; rank == 0 && i < 3; i++) {
        struct verbs_news news = {.kind = VERBS_TEAM_FAILED, .port = 1, .rank = i < 2 ? 0 : size, .what = -1};
        *tokens[i % 2] ^= i < 2;
        CHECK(bcol_verbs_mail(ep->peers[1], &(struct verbs_datagram){.news = news}));
        *tokens[i % 2] ^= i < 2;
    }
    pthread_mutex_unlock(&ep->lock);
    nap(rank ? 0 : 500);
    exchange(&team, !rank, !rank, 1);
    finish_team(&team);
}

const struct job_case failure_cases[] = {
    {"death reaches every survivor", 6, death_reaches_every_survivor},
    {"death in mid transfer", 2, death_in_mid_transfer},
    {"death that takes the keys first", 2, death_that_takes_the_keys_first},
    {"a stopped rank is not dead", 4, a_stopped_rank_is_not_dead},
    {"leaving fails only those who wait", 4, leaving_fails_only_those_who_wait},
    {"the ring closes over those who left", 6, the_ring_closes_over_those_who_left},
    {"one failure reaches the whole team", 5, one_failure_reaches_the_whole_team},
    {"a cancelled offer is never taken", 2, a_cancelled_offer_is_never_taken},
    {"lengths must agree", 2, lengths_must_agree},
    {"bad offers are refused", 7, bad_offers_are_refused},
    {"stray datagrams are ignored", 2, stray_datagrams_are_ignored},
    {0}};
