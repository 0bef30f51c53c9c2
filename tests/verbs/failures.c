/* Ranks that die, stop, leave, give up or send nonsense. */
#include "tests/verbs/job.h"
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { LARGE = 200000 };

static char data[LARGE];

static void start_impatient_team(struct team *team)
{
    setenv("LMNGR_VERBS_TIMEOUT", "1", 1);
    start_team(team);
}

static void expect_death(const struct team *team, lmngr_status status, int victim)
{
    CHECK(status == LMNGR_ERR_PEER && team->failure.rank == victim && team->failure.status == LMNGR_ERR_PEER);
    printf("  rank %d knew after %.2f s: %s\n", rank, (double)(lmi_now_ns() - job->moment) / 1e9, lmngr_last_error());
}

/* The victim's neighbours stay out of the library until the rest know. */
static void death_reaches_every_survivor(void)
{
    struct team team, survivors;
    start_impatient_team(&team);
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
    start_impatient_team(&team);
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
    start_impatient_team(&team);
    if (rank == 1) {
        lmcoll_message message = message_for(&team, 0, data, LARGE);
        while (message.done < LARGE)
            CHECK(bcol_verbs.send(&message) == LMNGR_PENDING);
        verbs_lock(&inside()->lock);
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
    start_impatient_team(&team);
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
    start_impatient_team(&team);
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
    verbs_lock(&inside()->lock);
    bool watched = inside()->peers[neighbour] && inside()->peers[neighbour]->paths[0].completed;
    verbs_unlock(&inside()->lock);
    return watched;
}

static void the_ring_closes_over_those_who_left(void)
{
    struct team team;
    start_impatient_team(&team);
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

static void send_note(int to, const struct verbs_note *note)
{
    struct verbs_peer *peer = inside()->peers[to];
    await_connection(to);
    verbs_lock(&inside()->lock);
    bcol_verbs_post_note(peer, 0, note, NULL);
    verbs_unlock(&inside()->lock);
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
        verbs_lock(&inside()->lock);
        struct ibv_mr *mr = bcol_verbs_pin(inside(), 0, data, 99, LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ, &reg);
        verbs_unlock(&inside()->lock);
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
    verbs_lock(&ep->lock);
    for (uint32_t i = 0; rank == 0 && i < 2; i++) {
        struct verbs_news news = {.kind = VERBS_TEAM_FAILED, .rank = i ? 0 : size, .what = -1, .team = {0, 1}};
        ep->peers[1]->token ^= i;
        CHECK(bcol_verbs_mail(ep->peers[1], &(struct verbs_datagram){.news = news}));
        ep->peers[1]->token ^= i;
    }
    verbs_unlock(&ep->lock);
    nap(rank ? 0 : 500);
    exchange(&team, !rank, !rank, 1);
    finish_team(&team);
}

/* With the default timeout, nothing else could tell in time. Rank 3 had no network work yet, and rank 1 had. */
static void a_leader_sees_its_ranks_end(void)
{
    struct team team;
    nodes = "aabb";
    start_team(&team);
    if (rank == 1 || rank == 2)
        exchange(&team, 3 - rank, 3 - rank, 8);
    team_close(&team);
    team_open(&team, 2 + (uint32_t)rank);
    barrier();
    if (rank % 2)
        die();
    expect_death(&team, receive_from(&team, 3 - rank, data, 1), 3 - rank);
    CHECK_ERROR("is gone");
    job->flag++;
    await_flag(2);
    finish_team(&team);
}

/* Rank 1 reports its own leader's death, though it has had no network work. */
static void a_failure_reaches_latecomers(void)
{
    struct team team;
    nodes = "aabbcc";
    start_team(&team);
    if (rank == 0)
        die();
    if (rank == 1) {
        bcol_verbs.fail(team.port, (lmcoll_failure){0, LMNGR_ERR_PEER});
    } else {
        await_flag(rank % 2 ? 2 : 0);
        CHECK(receive_from(&team, rank < 4 ? rank + 2 : rank - 2, data, 1) == LMNGR_ERR_PEER);
        CHECK(team.failure.rank == 0 && team.failure.status == LMNGR_ERR_PEER);
        job->flag++;
    }
    await_flag(4);
    finish_team(&team);
}

static atomic_uint posts, bulletins;

static bool count_posts(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    static uint32_t times_sent[MAX_RANKS * MAX_RANKS];
    posts++;
    if (qp->qp_type != IBV_QPT_UD)
        return true;
    const struct verbs_news *news = &((const struct verbs_datagram *)(uintptr_t)request->sg_list->addr)->news;
    if (news->kind == VERBS_TEAM_FAILED) /* repeats depend on the machine's load */
        bulletins += times_sent[news->receipt % LMI_COUNT(times_sent)]++ == 0;
    return true;
}

/* Each of 12 tells those 1, 2 and 4 nodes away, whether it finds the failure itself or hears of it. */
static void bad_news_costs_few_datagrams(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    team_flags = LMCOLL_TEAM_WATCHED;
    start_team(&team);
    spy_on_posts(count_posts);
    barrier();
    if (rank < 3)
        bcol_verbs.fail(team.port, (lmcoll_failure){0, LMNGR_ERR_TIMEOUT});
    CHECK(receive_from(&team, (rank + 1) % size, data, 1) == LMNGR_ERR_PEER && team.failure.rank == 0);
    while (bulletins < 6)
        nap(10);
    barrier();
    nap(200);
    CHECK(bulletins == 6);
    finish_team(&team);
}

static void an_idle_job_under_a_launcher_is_silent(void)
{
    struct team team;
    team_flags = LMCOLL_TEAM_WATCHED;
    nodes = "aabb";
    start_team(&team);
    for (int flip = 2; flip <= 3; flip++) {
        exchange(&team, rank ^ flip, rank ^ flip, 8);
        await_connection(rank ^ flip);
    }
    spy_on_posts(count_posts);
    barrier();
    /* Probes would come at every tick. What was still under way may take a while to end. */
    do {
        posts = 0;
        nap(700);
    } while (posts > 0);
    barrier();
    finish_team(&team);
}

/* Rank 0 fails once to resolve rank 2 for datagrams, and once for the connection. */
static void a_lost_arp_reply_is_asked_for_again(void)
{
    struct team team;
    team_flags = LMCOLL_TEAM_WATCHED;
    start_team(&team);
    faults.lost_routes = faults.lost_connections = rank == 0;
    barrier();
    if (rank == 0) {
        message_for(&team, 2, NULL, 0);
        while (!faults.resolving && faults.lost_connections)
            nap(1);
        verbs_lock(&inside()->lock);
        CHECK(faults.lost_connections == 1); /* so the lock was free meanwhile */
        verbs_unlock(&inside()->lock);
    }
    if (rank % 2 == 0)
        exchange(&team, 2 - rank, 2 - rank, LARGE);
    CHECK(faults.lost_routes == 0 && faults.lost_connections == 0);
    barrier();
    finish_team(&team);
}

/* The device itself would repeat it only after many minutes. */
static void a_lost_packet_is_repeated_early(void)
{
    struct team team;
    setenv("LMNGR_VERBS_TIMEOUT", "3600", 1);
    team_flags = LMCOLL_TEAM_WATCHED;
    start_team(&team);
    exchange(&team, !rank, !rank, 8);
    await_connection(!rank);
    nap(300);
    barrier();
    if (rank == 0) {
        job->wire = 1;
        cut_wire(true);
        CHECK(send_to(&team, 1, data, 8) == LMNGR_OK);
        cut_wire(false);
    }
    barrier();
    CHECK(rank == 0 || receive_from(&team, 0, data, 8) == LMNGR_OK);
    finish_team(&team);
}

static int fail_to_poll(struct ibv_cq *cq, int room, struct ibv_wc *completions)
{
    (void)cq;
    (void)room;
    (void)completions;
    return -1;
}

static void expect_adapter_failure(struct team *team, const char *words)
{
    lmngr_status status = receive_from(team, !rank, data, LARGE);
    if (rank == 0) {
        CHECK(status == LMNGR_ERR_SYSTEM && strstr(description(), "has failed"));
        CHECK_ERROR("this rank's adapter rxe1:1 has failed");
        CHECK_ERROR(words);
    } else {
        CHECK(status < 0);
    }
    finish_team(team);
}

static void a_failed_poll_is_an_error(void)
{
    struct team team;
    start_team(&team);
    verbs_lock(&inside()->lock);
    if (rank == 0)
        inside()->rails[1].context->ops.poll_cq = fail_to_poll;
    verbs_unlock(&inside()->lock);
    expect_adapter_failure(&team, "ibv_poll_cq");
}

static void a_fatal_event_is_an_error(void)
{
    struct team team;
    start_team(&team);
    if (rank == 0) {
        faults.event = IBV_EVENT_DEVICE_FATAL;
        CHECK(dup2(eventfd(1, EFD_NONBLOCK), inside()->rails[1].events->async_fd) >= 0); /* which is readable */
    }
    expect_adapter_failure(&team, ibv_event_type_str(IBV_EVENT_DEVICE_FATAL));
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
    {"a leader sees the death of its node's ranks", 4, a_leader_sees_its_ranks_end},
    {"a failure reaches ranks that turn up later", 6, a_failure_reaches_latecomers},
    {"bad news costs few datagrams", 12, bad_news_costs_few_datagrams},
    {"an idle job under a launcher is silent", 4, an_idle_job_under_a_launcher_is_silent},
    {"a lost ARP reply is asked for again", 4, a_lost_arp_reply_is_asked_for_again},
    {"a lost packet is repeated early", 2, a_lost_packet_is_repeated_early},
    {"a failed poll is the adapter's own error", 2, a_failed_poll_is_an_error},
    {"a fatal event is the adapter's own error", 2, a_fatal_event_is_an_error},
    {"bad offers are refused", 7, bad_offers_are_refused},
    {"stray datagrams are ignored", 2, stray_datagrams_are_ignored},
    {0}};
