/* Whole teams over verbs, where the transport's promises must reach the user. */
#include "coll/team.h"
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
    sched_yield();
}

/* Each letter of `nodes` is the node of one rank. */
static lmngr_status create_team(const char *nodes, lmcoll_team **team)
{
    lmcoll_bootstrap bootstrap = {sizeof bootstrap, NULL, allgather, never_pending};
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .rank = rank,
                                 .size = size,
                                 .bootstrap = &bootstrap,
                                 .progress = give_way,
                                 .node_id = (char[]){nodes[rank], '\0'}};
    return lmcoll_team_create(&params, team);
}

static lmngr_status sum(lmcoll_team *team, size_t count)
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
    CHECK(strcmp(info.transports, "shm,verbs") == 0 && strstr(info.notes, "rxe0:1") && strstr(info.notes, "rxe1:1"));
    for (size_t count = 3; count < 1 << 20; count *= 8)
        CHECK(sum(team, count) == LMNGR_OK && status_kib("VmPin") <= 4096);
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK && status_kib("VmPin") == 0);
}

static size_t bytes_sent_in_place;

/* A copy follows its header in one piece, and what is not inline or a copy comes from a block. */
static bool count_bytes_in_place(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    (void)qp;
    if (request->num_sge == 2 && !(request->send_flags & IBV_SEND_INLINE))
        bytes_sent_in_place += request->sg_list[1].length;
    return true;
}

static void leaders_send_from_the_block_that_they_reduced_into(void)
{
    static int own[4096], total[4096];
    lmcoll_team *team;
    CHECK(create_team("aabb", &team) == LMNGR_OK);
    endpoint = team->context->network;
    spy_on_posts(count_bytes_in_place);
    own[4095] = rank; /* the last few bytes may go inline */
    CHECK(lmcoll_reduce(team, own, total, 4096, LMCOLL_INT32, LMCOLL_SUM, 0) == LMNGR_OK);
    CHECK(rank != 0 || total[4095] == 6);
    CHECK(rank != 2 || bytes_sent_in_place >= sizeof own - 160);
    bytes_sent_in_place = 0;
    CHECK(lmcoll_allreduce(team, own, total, 4096, LMCOLL_INT32, LMCOLL_SUM) == LMNGR_OK && total[4095] == 6);
    CHECK(rank % 2 || bytes_sent_in_place >= sizeof own - 160);
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK);
}

static void lose_rank(const char *nodes, int victim, size_t count)
{
    lmcoll_team *team;
    char name[32];
    CHECK(create_team(nodes, &team) == LMNGR_OK && sum(team, 1) == LMNGR_OK);
    barrier();
    if (rank == victim)
        die();
    CHECK(sum(team, count) == LMNGR_ERR_PEER);
    printf("  rank %d knew after %.2f s: %s\n", rank, (double)(lmi_now_ns() - job->moment) / 1e9, lmngr_last_error());
    snprintf(name, sizeof name, "rank %d died", victim);
    CHECK_ERROR(name);
    job->flag += strstr(lmngr_last_error(), "no answer from") != NULL;
    CHECK(lmcoll_team_destroy(team) == LMNGR_OK && status_kib("VmPin") == 0);
}

static void lose_a_whole_node(void)
{
    lose_rank("aabcc", 2, 100000);
    await_flag(1); /* some rank has the completion's own words */
}

static void lose_a_follower(void)
{
    lose_rank("abab", 3, 1);
}

static void a_bad_option_on_one_rank_fails_all(void)
{
    lmcoll_team *team;
    if (rank == 1)
        setenv("LMNGR_VERBS_DEVICES", "rxe9", 1);
    CHECK(create_team("ab", &team) == LMNGR_ERR_ARG && status_kib("VmPin") == 0);
    CHECK_ERROR("LMNGR_VERBS_DEVICES=rxe9");
}

const struct job_case team_cases[] = {
    {"a team fits half of the lock limit", 3, a_team_fits_half_of_the_lock_limit},
    {"a team's leaders send from the block", 4, leaders_send_from_the_block_that_they_reduced_into},
    {"a team names the death of a node", 5, lose_a_whole_node},
    {"a team names the death of a follower", 4, lose_a_follower},
    {"a bad option on one rank fails all", 2, a_bad_option_on_one_rank_fails_all},
    {0}};
