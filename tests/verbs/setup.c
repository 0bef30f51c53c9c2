/* Opening and joining, when they work and when they cannot. */
#include "tests/verbs/job.h"

/* Rank 1 is there only to be connected to. */
static void stand_by(void)
{
    barrier();
    if (!job->flag)
        return;
    CHECK(try_open() == LMNGR_OK);
    barrier();
    barrier();
    finish();
}

static lmngr_status set_up_and_close(void)
{
    lmngr_status status = try_open();
    job->flag = status == LMNGR_OK;
    barrier();
    if (status != LMNGR_OK) {
        CHECK(status != LMNGR_ERR_ARG); /* which would forbid falling back */
        CHECK(lmngr_destroy(pool) == LMNGR_OK && status_number("VmPin") == 0);
        pool = NULL;
        return status;
    }
    barrier();
    while ((status = bcol_verbs.join(endpoint, job->addresses)) == LMNGR_PENDING)
        nap(1);
    finish();
    barrier();
    return status;
}

/* Rank 0 fails at each call in turn. The count of heap bytes is exact only without the allocator's caches, which
 * guest.sh turns off. */
static void every_step_fails_cleanly(void)
{
    size_t descriptors = 0, heap = 0, slack = getenv("GLIBC_TUNABLES") ? 64 : 100000;
    int failures = 0;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    for (int step = -1; !job->moment; step++) {
        faults.calls_before_fault = rank == 0 ? step : -1;
        if (rank == 0)
            failures += set_up_and_close() != LMNGR_OK;
        else
            stand_by();
        descriptors = descriptors ? descriptors : entries_in("/proc/self/fd", "");
        CHECK(entries_in("/proc/self/fd", "") == descriptors);
        heap = heap ? heap : heap_bytes();
        CHECK(rank == 1 || heap_bytes() <= heap + slack);
        barrier();
        if (faults.calls_before_fault >= 0)
            job->moment = lmi_now_ns();
        barrier();
    }
    CHECK(rank == 1 || failures > 25);
}

static void the_choice_is_reported_and_overridden(void)
{
    char cut[20];
    CHECK(try_open() == LMNGR_OK);
    CHECK(strstr(description(), "rail rxe0:1, RoCE v2, GID 1 (::ffff:192.0.2.1), MTU 1024, class 106, level 0, key "
                                "0xffff, 256 bytes inline\n"));
    CHECK(strstr(description(), "rail rxe1:1, RoCE v2, GID 1 (::ffff:192.0.2.2), MTU 1024, class 106, level 0, key "
                                "0xffff, 256 bytes inline\n"));
    bcol_verbs.describe(endpoint, cut, sizeof cut);
    CHECK(strlen(cut) < sizeof cut && strncmp(cut, "verbs: rail", 11) == 0);
    finish();
    setenv("LMNGR_VERBS_DEVICES", "rxe1:1", 1);
    setenv("LMNGR_VERBS_GID_INDEX", "0", 1);
    CHECK(try_open() == LMNGR_OK);
    CHECK(strstr(description(), "rail rxe1:1, RoCE v2, GID 0 (fe80::") && !strstr(description(), "rxe0"));
    finish();
    setenv("LMNGR_VERBS_GID_INDEX", "7", 1);
    CHECK(try_open() == LMNGR_ERR_ARG);
    CHECK_ERROR("rxe1:1 has no GID 7");
}

static void a_low_lock_limit_costs_rails_and_then_verbs(void)
{
    limit_locked_memory(4 << 20);
    CHECK(try_open() == LMNGR_OK && strstr(description(), "only 1 of 2 rails"));
    finish();
    for (size_t limit = 1 << 20;; limit /= 1024) {
        limit_locked_memory(limit);
        CHECK(try_open() == LMNGR_ERR_LIMIT && status_number("VmPin") == 0);
        CHECK_ERROR("ulimit -l");
        if (limit == 0)
            break;
    }
}

static void a_pool_may_be_too_small(void)
{
    setenv("LMNGR_LIST_SIZE", "2", 1);
    CHECK(try_open() == LMNGR_ERR_LIMIT);
    CHECK_ERROR("raise LMNGR_LIST_SIZE");
}

static bool lose_everything(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    (void)qp;
    (void)request;
    return false;
}

static void joining_finds_a_silent_peer(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "0.5", 1);
    CHECK(try_open() == LMNGR_OK);
    if (rank == 1)
        spy_on_posts(lose_everything);
    CHECK(try_join() < 0);
    CHECK_ERROR("LMNGR_VERBS_GID_INDEX");
    finish();
}

/* The second rail of rank 1 has only a link-local address, which rank 0's IPv4 address cannot talk to. */
static void joining_finds_a_dead_rail(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "0.5", 1);
    setenv("LMNGR_VERBS_GID_INDEX", rank ? "1,0" : "1", 1);
    CHECK(try_open() == LMNGR_OK);
    CHECK(try_join() < 0);
    CHECK_ERROR("LMNGR_VERBS_GID_INDEX");
    finish();
}

static void another_layout_is_refused(void)
{
    CHECK(try_open() == LMNGR_OK);
    job->addresses[rank].layout += (uint16_t)rank;
    CHECK(try_join() == LMNGR_ERR_MISMATCH);
    CHECK_ERROR("rank 1 speaks another verbs protocol");
    finish();
}

static void options_reach_the_connection(void)
{
    struct team team;
    setenv("LMNGR_VERBS_TRAFFIC_CLASS", rank ? " Auto " : "0x68", 1);
    setenv("LMNGR_VERBS_SERVICE_LEVEL", rank ? "" : "3", 1);
    setenv("LMNGR_VERBS_PKEY", rank ? "ffff" : "0x7FFF", 1);
    start_team(&team);
    exchange(&team, !rank, !rank, 8);
    const struct ibv_qp_attr *attr = &faults.last_connection;
    CHECK(attr->ah_attr.grh.traffic_class == (rank ? 106 : 104) && attr->ah_attr.sl == (rank ? 0 : 3));
    CHECK(attr->timeout == 21 && attr->retry_cnt == 4); /* the last comes after 4 times 8.6 s */
    finish_team(&team);
}

static void bad_options_are_named(void)
{
    static const char *const settings[][2] = {
        {"LMNGR_VERBS_TRAFFIC_CLASS", "256"}, {"LMNGR_VERBS_TRAFFIC_CLASS", "-1"}, {"LMNGR_VERBS_SERVICE_LEVEL", "16"},
        {"LMNGR_VERBS_SERVICE_LEVEL", "a"},   {"LMNGR_VERBS_PKEY", "0x8001"},      {"LMNGR_VERBS_PKEY", "0x18001"},
        {"LMNGR_VERBS_TIMEOUT", "0"},         {"LMNGR_VERBS_TIMEOUT", "soon"},     {"LMNGR_VERBS_MAX_QPS", "all"}};
    for (size_t i = 0; i < LMI_COUNT(settings); i++) {
        setenv(settings[i][0], settings[i][1], 1);
        CHECK(try_open() == LMNGR_ERR_ARG && !has_device_open());
        CHECK_ERROR(settings[i][0]);
        unsetenv(settings[i][0]);
    }
}

static size_t longest_inline;

static bool measure_inline(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    (void)qp;
    if ((request->send_flags & IBV_SEND_INLINE) && request->num_sge == 2)
        longest_inline = lmi_max(longest_inline, request->sg_list[0].length + request->sg_list[1].length);
    return true;
}

static void a_devices_real_limits_are_used_or_named(void)
{
    struct team team;
    setenv("LMNGR_VERBS_DEVICES", "", 1);
    faults.no_srq = true;
    CHECK(try_open() == LMNGR_ERR_UNSUPPORTED);
    CHECK_ERROR("cannot be used: it has no shared receive queue");
    faults.no_srq = false;
    faults.max_inline = 32;
    CHECK(try_open() == LMNGR_ERR_UNSUPPORTED);
    CHECK_ERROR("it takes 32 bytes inline");
    faults.max_inline = 96;
    start_team(&team);
    spy_on_posts(measure_inline);
    for (size_t len = 62; len < 67; len++)
        exchange(&team, !rank, !rank, len);
    CHECK(longest_inline == 96 && strstr(description(), "96 bytes inline"));
    finish_team(&team);
}

const struct job_case setup_cases[] = {
    {"options reach the connection", 2, options_reach_the_connection},
    {"bad options are named", 1, bad_options_are_named},
    {"a device's real limits are used or named", 2, a_devices_real_limits_are_used_or_named},
    {"the choice is reported and overridden", 1, the_choice_is_reported_and_overridden},
    {"a low lock limit costs rails and then verbs", 1, a_low_lock_limit_costs_rails_and_then_verbs},
    {"a pool may be too small", 1, a_pool_may_be_too_small},
    {"joining finds a silent peer", 2, joining_finds_a_silent_peer},
    {"joining finds a dead rail", 2, joining_finds_a_dead_rail},
    {"another layout is refused", 2, another_layout_is_refused},
    {"every step fails cleanly", 2, every_step_fails_cleanly},
    {0}};
