/* Whole teams over verbs, where the transport's promises must reach the user. */
#include "tests/verbs/job.h"

static lmngr_status allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    (void)arg;
    (void)request;
    CHECK(len * (size_t)size <= sizeof job->gathered);
    memcpy(job->gathered + (size_t)rank * len, send, len);
    barrier();
    memcpy(recv, job->gathered, (size_t)size * len);
    barrier();
    return LMNGR_OK;
}

static lmngr_status never_pending(void *arg, void *request)
{
    (void)arg;
    (void)request;
    return LMNGR_ERR_STATE;
}

static void give_way(void *arg)
{
    (void)arg;
    nap(1);
}

lmngr_status create_team(const char *layout, lmcoll_team **team)
{
    if (rank % 2)
        setenv("LMNGR_VERBS_DEVICES", "rxe1,rxe0", 0);
    lmcoll_bootstrap bootstrap = {sizeof bootstrap, NULL, allgather, never_pending};
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .rank = rank,
                                 .size = size,
                                 .bootstrap = &bootstrap,
                                 .progress = give_way,
                                 .p2p = has_host ? &host_network : NULL,
                                 .flags = team_flags,
                                 .node_id = (char[]){layout[rank], '\0'}};
    return lmcoll_team_create(&params, team);
}

lmngr_status sum(lmcoll_team *team, size_t count)
{
    int *values = malloc(count * sizeof *values);
    CHECK(values);
    for (size_t i = 0; i < count; i++)
        values[i] = (int)i + rank;
    lmngr_status status = lmcoll_allreduce(team, LMCOLL_IN_PLACE, values, count, LMCOLL_INT32, LMCOLL_SUM);
    for (size_t i = 0; i < count && status == LMNGR_OK; i++)
        CHECK(values[i] == size * (int)i + size * (size - 1) / 2);
    free(values);
    return status;
}

static void a_team_fits_half_of_the_lock_limit(void)
{
    lmcoll_team *team;
    lmcoll_team_info info = {.struct_size = sizeof info};
    limit_locked_memory(8 << 20);
    CHECK(create_team("aba", &team) == LMNGR_OK && lmcoll_team_query(team, &info) == LMNGR_OK);
    CHECK(strcmp(info.transports, "shm,verbs") == 0);
    CHECK(rank == 2 || (strstr(info.notes, "rxe0:1") && strstr(info.notes, "rxe1:1")));
    for (size_t count = 3; count < 1 << 20; count *= 8)
        CHECK(sum(team, count) == LMNGR_OK && status_number("VmPin") <= 4096);
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK && status_number("VmPin") == 0);
}

static void short_allreduces_open_two_devices(void)
{
    lmcoll_team *team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    CHECK(create_team("aabb", &team) == LMNGR_OK);
    for (size_t count = 1; count < 300; count *= 2)
        CHECK(sum(team, count) == LMNGR_OK && lmcoll_barrier(team) == LMNGR_OK);
    CHECK(has_device_open() == (rank % 2 == 0) && (status_number("VmPin") > 0) == (rank % 2 == 0));
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

/* Every rank connected to all of the other node would take 24. */
static void an_alltoall_passes_the_devices_limit(void)
{
    static char out[6][40000], in[6][sizeof *out];
    lmcoll_team *team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    setenv("LMNGR_VERBS_TRIAL", "0", 1);
    has_host = true;
    faults.max_qp = 20;
    CHECK(create_team("aaabbb", &team) == LMNGR_OK);
    for (size_t round = 0; round < 3; round++) {
        for (size_t to = 0; to < 6; to++)
            fill(out[to], sizeof *out, round + 6 * (size_t)rank + to);
        CHECK(lmcoll_alltoall(team, out, in, sizeof *out) == LMNGR_OK && job->qps <= 20 / 4 * 2);
        for (size_t from = 0; from < 6; from++)
            CHECK(holds(in[from], sizeof *in, round + 6 * from + (size_t)rank));
    }
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

static void sums_do_not_depend_on_the_trial(void)
{
    enum { COUNT = 70000 };
    static float own[COUNT];
    static uint32_t sums[2][COUNT];
    unsigned seed = 1 + (unsigned)rank;
    for (size_t i = 0; i < COUNT; i++)
        own[i] = (float)rand_r(&seed) / (float)(1 + rand_r(&seed) % 9999);
    has_host = true;
    for (int lost = 0; lost < 2; lost++) {
        lmcoll_team *team;
        lmcoll_team_info info = {.struct_size = sizeof info};
        setenv("LMNGR_VERBS_TRIAL", lost ? "1" : "0", 1); /* an emulated device cannot beat shared memory */
        CHECK(create_team("abab", &team) == LMNGR_OK && lmcoll_team_query(team, &info) == LMNGR_OK);
        CHECK(strcmp(info.transports, lost ? "shm,p2p" : "shm,verbs") == 0);
        CHECK((strstr(info.notes, "round trips in the trial") != NULL) == lost);
        CHECK(lmcoll_allreduce(team, own, sums[lost], COUNT, LMCOLL_FLOAT, LMCOLL_SUM) == LMNGR_OK);
        CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
    }
    CHECK(memcmp(sums[0], sums[1], sizeof *sums) == 0);
}

static size_t bytes_sent_in_place, posts_by_device[2];

/* A copy follows its header in one piece, and what is not inline or a copy comes from a block. */
static bool count_posts(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    if (request->num_sge == 2 && !(request->send_flags & IBV_SEND_INLINE))
        bytes_sent_in_place += request->sg_list[1].length;
    if (qp->qp_type == IBV_QPT_RC && request->num_sge > 0)
        posts_by_device[qp->context == faults.devices[1]]++;
    return true;
}

static void leaders_send_from_the_block_that_they_reduced_into(void)
{
    static int own[4096], total[4096];
    lmcoll_team *team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0", 1);
    CHECK(create_team("aabb", &team) == LMNGR_OK);
    spy_on_posts(count_posts);
    own[4095] = rank; /* the last few bytes may go inline */
    CHECK(lmcoll_allreduce(team, own, total, 4096, LMCOLL_INT32, LMCOLL_SUM) == LMNGR_OK && total[4095] == 6);
    CHECK(rank % 2 || bytes_sent_in_place >= sizeof own - 224);
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

static void each_rail_has_a_carrier(void)
{
    lmcoll_team *team;
    setenv("LMNGR_VERBS_DEVICES", "rxe0,rxe1", 1);
    CHECK(create_team("aaabbb", &team) == LMNGR_OK && sum(team, 300000) == LMNGR_OK);
    CHECK(has_device_open() == (rank % 3 < 2));
    spy_on_posts(count_posts);
    CHECK(sum(team, 300000) == LMNGR_OK);
    CHECK((posts_by_device[0] > 0) == (rank % 3 == 0) && (posts_by_device[1] > 0) == (rank % 3 == 1));
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

static void lose_rank(const char *layout, int victim, size_t count)
{
    lmcoll_team *team;
    char name[32];
    CHECK(create_team(layout, &team) == LMNGR_OK && sum(team, 1) == LMNGR_OK);
    barrier();
    if (rank == victim)
        die();
    CHECK(sum(team, count) == LMNGR_ERR_PEER);
    printf("  rank %d knew after %.2f s: %s\n", rank, (double)(lmi_now_ns() - job->moment) / 1e9, lmngr_last_error());
    snprintf(name, sizeof name, "rank %d died", victim);
    CHECK_ERROR(name);
    job->flag += strstr(lmngr_last_error(), "no answer from") != NULL;
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK && status_number("VmPin") == 0);
}

static void lose_a_whole_node(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "1", 1);
    lose_rank("aabcc", 2, 100000);
    await_flag(1); /* some rank has the completion's own words */
}

static void lose_a_follower(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "3600", 1); /* so only its node can tell */
    lose_rank("abab", 3, 1);
}

static void lose_a_leader(void)
{
    setenv("LMNGR_VERBS_TIMEOUT", "3600", 1);
    lose_rank("abab", 1, 1);
}

static void a_bad_option_on_one_rank_fails_all(void)
{
    lmcoll_team *team;
    if (rank == 1)
        setenv("LMNGR_VERBS_DEVICES", "rxe9", 1);
    CHECK(create_team("ab", &team) == LMNGR_ERR_ARG && status_number("VmPin") == 0);
    CHECK_ERROR("LMNGR_VERBS_DEVICES=rxe9");
}

const struct job_case team_cases[] = {
    {"a team fits half of the lock limit", 3, a_team_fits_half_of_the_lock_limit},
    {"a team's leaders send from the block", 4, leaders_send_from_the_block_that_they_reduced_into},
    {"a team has a carrier for each rail", 6, each_rail_has_a_carrier},
    {"a team names the death of a node", 5, lose_a_whole_node},
    {"a team names the death of a follower", 4, lose_a_follower},
    {"a team names the death of a leader", 4, lose_a_leader},
    {"a team's short allreduces open two devices", 4, short_allreduces_open_two_devices},
    {"a team's alltoall passes the device's limit", 6, an_alltoall_passes_the_devices_limit},
    {"a team's sums do not depend on the trial", 4, sums_do_not_depend_on_the_trial},
    {"a bad option on one rank fails all", 2, a_bad_option_on_one_rank_fails_all},
    {0}};
