/* Resources that follow need, and the host's network as the other way. */
#include "tests/verbs/job.h"
#include <lmngr/verbs.h>
#include <sched.h>

enum { LARGE = 100000 };

static void start_with_host(struct team *team, const char *layout)
{
    setenv("LMNGR_VERBS_TRIAL", "0", 1);
    has_host = true;
    nodes = layout;
    start_team(team);
}

static void devices_open_at_the_first_link(void)
{
    struct team team;
    size_t threads = status_number("Threads");
    nodes = "aabb";
    start_team(&team);
    if (rank % 2 == 0)
        exchange(&team, rank ^ 2, rank ^ 2, 8);
    barrier();
    CHECK(has_device_open() == (rank % 2 == 0) && (status_number("VmPin") > 0) == (rank % 2 == 0));
    CHECK(status_number("Threads") == threads + (rank % 2 == 0));
    nap(rank == 3 ? 700 : 0);
    if (rank % 2)
        exchange(&team, rank ^ 2, rank ^ 2, LARGE);
    exchange(&team, 3 - rank, 3 - rank, LARGE);
    barrier();
    finish_team(&team);
}

static void find_each_other_without(int leaders)
{
    struct team team;
    setenv("LMNGR_VERBS_TIMEOUT", "1", 1);
    nodes = "abab";
    start_team(&team);
    if (rank < leaders) {
        finish_team(&team);
        job->flag++;
        return;
    }
    await_flag(leaders);
    if (rank >= 2 && leaders == 1)
        exchange(&team, 5 - rank, 5 - rank, LARGE);
    if (leaders == 2) {
        CHECK(receive_from(&team, 5 - rank, &leaders, 1) == LMNGR_ERR_SYSTEM);
        CHECK_ERROR("cannot find rank");
    }
    job->flag += rank >= 2 ? 10 : 0;
    await_flag(20);
    finish_team(&team);
}

static void one_leader_is_enough(void)
{
    find_each_other_without(1);
}

static void no_leader_is_an_error(void)
{
    find_each_other_without(2);
}

static void links_move_from_the_host_to_verbs(void)
{
    struct team team;
    start_with_host(&team, "aabb");
    /* The receiver has not opened its devices, and does not until the sender has gone on. */
    if (rank == 1)
        CHECK(send_to(&team, 3, &rank, sizeof rank) == LMNGR_OK);
    barrier();
    int sender = 0;
    CHECK(rank != 3 ||
          (!has_device_open() && receive_from(&team, 1, &sender, sizeof sender) == LMNGR_OK && sender == 1));
    unsigned seed = 1;
    for (int i = 0; i < 6; i++)
        exchange(&team, rank ^ 2, rank ^ 2, 1 + (size_t)rand_r(&seed) % (40U << 2 * i));
    await_connection(rank ^ 2);
    exchange(&team, rank ^ 2, rank ^ 2, LARGE);
    host_bytes_sent = 0;
    for (size_t len = 1; len < LARGE; len = 9 * len + 1)
        exchange(&team, rank ^ 2, rank ^ 2, len);
    CHECK(host_bytes_sent == 0);
    barrier();
    finish_team(&team);
}

static void a_late_failure_leaves_the_host(void)
{
    struct team team;
    start_with_host(&team, "aabb");
    if (rank == 1)
        limit_locked_memory(64 << 10);
    for (size_t len = 1; len < LARGE; len = 4 * len + 60)
        exchange_with_all(&team, len);
    CHECK(rank != 1 || (strstr(description(), "no verbs: ") && strstr(description(), "ulimit -l")));
    CHECK(rank != 1 || (!has_device_open() && status_number("VmPin") == 0));
    finish_team(&team);
}

static void a_late_failure_without_a_host_is_an_error(void)
{
    struct team team;
    lmcoll_link *link;
    nodes = "aab";
    start_team(&team);
    if (rank == 1) {
        limit_locked_memory(64 << 10);
        CHECK(bcol_verbs.link_open(team.port, 2, &link) < 0);
        CHECK_ERROR("ulimit -l");
    }
    barrier();
    finish_team(&team);
}

/* A quarter of the 48 is the node's: 8 for its leader, and 2 for each other rank, of which one takes datagrams. */
static void an_alltoall_passes_the_devices_limit(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    faults.max_qp = 48;
    start_with_host(&team, "aaabbbccc");
    for (size_t len = 1; len < LARGE; len *= 12) {
        exchange_with_all(&team, len);
        CHECK(job->qps <= 3 * 12);
        nap(100);
    }
    CHECK(inside()->max_peers == (rank % 3 ? 1 : 7) && inside()->connected <= inside()->max_peers);
    CHECK(rank % 3 == 0 || strstr(description(), "the host's network serves"));
    barrier();
    finish_team(&team);
}

/* Other jobs have taken what the bound counted on. */
static void a_refused_queue_pair_leaves_the_host(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    start_with_host(&team, NULL);
    faults.max_qp = 1;
    for (size_t len = 1; len < LARGE; len *= 12) {
        exchange_with_all(&team, len);
        nap(50);
    }
    while (!strstr(description(), "the host's network serves 1 peers"))
        nap(10);
    barrier();
    finish_team(&team);
}

static void receives_follow_the_senders(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    start_team(&team);
    for (int round = 0; round < 4; round++) {
        int value = rank + round;
        CHECK(rank == 0 || send_to(&team, 0, &value, sizeof value) == LMNGR_OK);
        for (int from = 1; rank == 0 && from < size; from++)
            CHECK(receive_from(&team, from, &value, sizeof value) == LMNGR_OK && value == from + round);
    }
    for (size_t receives = 0; receives != (rank ? 20 : 52); nap(10)) {
        verbs_lock(&inside()->lock);
        receives = inside()->rails[0].receives;
        verbs_unlock(&inside()->lock);
    }
    for (size_t i = 0; rank < 2 && i < 60; i++)
        exchange(&team, !rank, !rank, 200 + i);
    barrier();
    finish_team(&team);
}

static void a_pool_that_has_its_devices_is_pinned_once(void)
{
    struct team team;
    lmngr_nc *ncs[2];
    size_t count;
    CHECK(lmngr_create(NULL, &pool) == LMNGR_OK && lmngr_nc_open_devices(NULL, ncs, 2, &count) == LMNGR_OK);
    CHECK(lmngr_append_nc(pool, ncs[0]) == LMNGR_OK && lmngr_append_nc(pool, ncs[1]) == LMNGR_OK);
    CHECK(lmngr_init(pool) == LMNGR_OK);
    size_t pinned = status_number("VmPin");
    start_team(&team);
    CHECK(pinned >= 3072 && status_number("VmPin") < pinned + 128);
    exchange(&team, !rank, !rank, 20000);
    exchange(&team, !rank, !rank, LARGE);
    team_close(&team);
    close_endpoint();
    CHECK(status_number("VmPin") == pinned && lmngr_destroy(pool) == LMNGR_OK);
    CHECK(lmngr_nc_destroy(ncs[0]) == LMNGR_OK && lmngr_nc_destroy(ncs[1]) == LMNGR_OK && !has_device_open());
}

static void without_a_monitor_messages_are_staged(void)
{
    struct team team;
    setenv("LMNGR_MONITOR", rank ? "1" : "0", 1);
    start_team(&team);
    exchange(&team, !rank, !rank, LARGE);
    CHECK((inside()->cache == NULL) == (rank == 0));
    CHECK((strstr(description(), "no monitor") != NULL) == (rank == 0));
    finish_team(&team);
}

/* Only one pair's host is slow or fast enough to tell, and all must follow it. */
static void hold_trial(bool verbs_win)
{
    struct team team;
    int carriers[VERBS_MAX_RAILS];
    has_host = true;
    nodes = "aabbc";
    host_delay_ms = verbs_win && rank == 2 ? 20 : 0;
    CHECK(try_open() == LMNGR_OK);
    if (!verbs_win && rank == 2)
        spy_on_posts(post_slowly);
    CHECK(try_join() == LMNGR_OK);
    host_delay_ms = 0;
    CHECK(strcmp(endpoint->module->name, verbs_win ? "verbs" : "p2p") == 0);
    CHECK(strstr(description(), "round trips in the trial: 8 bytes ") && strstr(description(), "us (host "));
    CHECK((strstr(description(), "the host's network was faster") == NULL) == verbs_win);
    if (rank == 0)
        printf("  %.*s\n", (int)strcspn(description(), "\n"), description());
    job->figures[rank] = inside()->figures;
    team_open(&team, 0);
    barrier();
    CHECK(memcmp(&job->figures[0], &job->figures[rank], sizeof *job->figures) == 0);
    CHECK(endpoint->module->carriers(endpoint, 0, carriers, VERBS_MAX_RAILS) == 2);
    exchange_with_all(&team, 1000);
    CHECK(has_device_open() == verbs_win && (status_number("VmPin") > 0) == verbs_win);
    barrier();
    finish_team(&team);
}

static void verbs_win_the_trial(void)
{
    hold_trial(true);
}

static void verbs_lose_the_trial(void)
{
    hold_trial(false);
}

static void a_dead_rail_does_not_hang_the_trial(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "0.5", 1);
    setenv("LMNGR_VERBS_GID_INDEX", rank == 2 ? "1,0" : "1", 1);
    has_host = true;
    nodes = "aabb";
    CHECK(try_open() == LMNGR_OK);
    CHECK((try_join() < 0) == (rank % 2 == 0));
    finish();
}

/* The guest's devices are on no NUMA node, so the leaders claim that theirs are. */
static void carriers_are_near_their_rails(void)
{
    int carriers[VERBS_MAX_RAILS];
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(rank == 2 || rank == 3 ? 2 : 0, &cpus);
    CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
    nodes = "aaabb";
    CHECK(try_open() == LMNGR_OK);
    job->addresses[rank].rail_numa_nodes[0] = 0;
    job->addresses[rank].rail_numa_nodes[1] = 1;
    CHECK(try_join() == LMNGR_OK);
    CHECK(bcol_verbs.carriers(endpoint, 0, carriers, VERBS_MAX_RAILS) == 2 && carriers[0] == 0 && carriers[1] == 2);
    CHECK(bcol_verbs.carriers(endpoint, 1, carriers, VERBS_MAX_RAILS) == 2 && carriers[0] == 1 && carriers[1] == 0);
    CHECK(inside()->home_rail == (rank == 2 || rank == 3));
    finish();
}

const struct job_case need_cases[] = {
    {"devices open at the first link", 4, devices_open_at_the_first_link},
    {"one leader is enough to find a peer", 4, one_leader_is_enough},
    {"no leader is an error", 4, no_leader_is_an_error},
    {"links move from the host to verbs", 4, links_move_from_the_host_to_verbs},
    {"a late failure leaves the host", 4, a_late_failure_leaves_the_host},
    {"a late failure without a host is an error", 3, a_late_failure_without_a_host_is_an_error},
    {"an alltoall passes the device's limit", 9, an_alltoall_passes_the_devices_limit},
    {"a refused queue pair leaves the host", 4, a_refused_queue_pair_leaves_the_host},
    {"receives follow the senders", 12, receives_follow_the_senders},
    {"a pool that has its devices is pinned once", 2, a_pool_that_has_its_devices_is_pinned_once},
    {"without a monitor messages are staged", 2, without_a_monitor_messages_are_staged},
    {"verbs win the trial", 5, verbs_win_the_trial},
    {"verbs lose the trial", 5, verbs_lose_the_trial},
    {"a dead rail does not hang the trial", 4, a_dead_rail_does_not_hang_the_trial},
    {"carriers are near their rails", 5, carriers_are_near_their_rails},
    {0}};
