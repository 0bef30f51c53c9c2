/* Wrong arguments and options give clear errors, the same on every rank, and spoil nothing. */
#include "harness/cases.h"

#include <lmngr/lmngr.h>

static void combine_nothing(void *out, const void *left, const void *right, size_t count, void *arg)
{
    (void)out, (void)left, (void)right, (void)count, (void)arg;
}

static void refuse_bad_collectives(lmcoll_team *team)
{
    static int in[4], out[4];
    static const size_t counts[] = {1, 1}, none[] = {0, 0}, huge[] = {1, SIZE_MAX};
    static const ptrdiff_t displs[] = {0, 1};
    static const lmcoll_user_op no_function = {sizeof no_function, NULL, NULL, 4, 0},
                                no_size = {sizeof no_size, combine_nothing, NULL, 0, 0},
                                odd_flag = {sizeof odd_flag, combine_nothing, NULL, 4, 2};
    static const struct {
        const char *words;
        lmcoll_args args;
    } calls[] = {
        {"collective 17", {.collective = (lmcoll_collective)17}},
        {"root 2", {.collective = LMCOLL_BCAST, .root = 2, .recv = out, .count = 1}},
        {"root -1", {.collective = LMCOLL_GATHERV, .root = -1}},
        {"`recv` is NULL", {.collective = LMCOLL_BCAST, .count = 1}},
        {"`recv` is LMCOLL_IN_PLACE", {.collective = LMCOLL_BCAST, .recv = LMCOLL_IN_PLACE, .count = 1}},
        {"`send` is NULL", {.collective = LMCOLL_ALLREDUCE, .recv = out, .count = 1}},
        {"`recv` is NULL", {.collective = LMCOLL_ALLGATHER, .send = LMCOLL_IN_PLACE, .count = 1}},
        {"`recv` is LMCOLL_IN_PLACE",
         {.collective = LMCOLL_ALLGATHER, .send = LMCOLL_IN_PLACE, .recv = LMCOLL_IN_PLACE, .count = 1}},
        {"`send` is LMCOLL_IN_PLACE", {.collective = LMCOLL_REDUCE, .root = 1, .send = LMCOLL_IN_PLACE, .count = 1}},
        {"`recv` is LMCOLL_IN_PLACE", {.collective = LMCOLL_SCATTER, .root = 1, .recv = LMCOLL_IN_PLACE, .count = 1}},
        {"`send` is", {.collective = LMCOLL_SCATTER, .send = LMCOLL_IN_PLACE, .recv = out, .count = 1}},
        {"negative", {.collective = LMCOLL_ALLTOALL, .send = in, .recv = out, .count = SIZE_MAX}},
        {"negative", {.collective = LMCOLL_SCAN, .send = in, .recv = out, .count = SIZE_MAX / 4, .type = LMCOLL_INT64}},
        {"type 27", {.collective = LMCOLL_BCAST, .recv = out, .count = 1, .type = (lmcoll_type)27}},
        {"operation 13", {.collective = LMCOLL_SCAN, .send = in, .recv = out, .count = 1, .op = (lmcoll_op)13}},
        {"does not apply", {.collective = LMCOLL_ALLREDUCE, .type = LMCOLL_DOUBLE, .op = LMCOLL_BXOR}},
        {"does not apply", {.collective = LMCOLL_ALLREDUCE, .type = LMCOLL_INT32, .op = LMCOLL_MINLOC}},
        {"combine function", {.collective = LMCOLL_ALLREDUCE, .user_op = &no_function}},
        {"element_size", {.collective = LMCOLL_ALLREDUCE, .user_op = &no_size}},
        {"flags", {.collective = LMCOLL_ALLREDUCE, .user_op = &odd_flag}},
        {"recv_counts", {.collective = LMCOLL_REDUCE_SCATTER, .send = in, .recv = out}},
        {"displacements", {.collective = LMCOLL_ALLGATHERV, .send = in, .recv = out, .recv_counts = counts}},
        {"send_counts", {.collective = LMCOLL_SCATTERV, .send = in, .recv = out, .count = 1}},
        {"negative", {.collective = LMCOLL_GATHERV, .recv = out, .recv_counts = huge, .recv_displs = displs}},
        {"sends itself",
         {.collective = LMCOLL_ALLTOALLV,
          .send = in,
          .send_counts = counts,
          .send_displs = displs,
          .recv_counts = none,
          .recv_displs = displs}},
        {"own count",
         {.collective = LMCOLL_GATHERV, .send = in, .recv = out, .recv_counts = counts, .recv_displs = displs}},
    };
    for (size_t i = 0; i < COUNT(calls); i++) {
        lmcoll_args args = calls[i].args;
        args.struct_size = sizeof args;
        lmcoll_request *request = NULL;
        MUST_FAIL(lmcoll_run(team, &args), LMNGR_ERR_ARG, calls[i].words);
        MUST_FAIL(lmcoll_post(team, &args, &request), LMNGR_ERR_ARG, calls[i].words);
        REQUIRE(!request, "a failed call wrote its output");
    }
    MUST_FAIL(lmcoll_bcast(team, out, 1, 2), LMNGR_ERR_ARG, "root 2");
    MUST_FAIL(lmcoll_allreduce(team, in, NULL, 1, LMCOLL_INT32, LMCOLL_SUM), LMNGR_ERR_ARG, "allreduce: `recv`");
    MUST_FAIL(lmcoll_alltoall(team, in, out, SIZE_MAX), LMNGR_ERR_ARG, "negative");
    MUST_FAIL(lmcoll_run(team, &(lmcoll_args){0}), LMNGR_ERR_ARG, "struct_size");
    MUST_FAIL(lmcoll_post(team, &(lmcoll_args){.struct_size = sizeof(lmcoll_args)}, NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_run(team, NULL), LMNGR_ERR_ARG, "arguments");
}

static void refuse_bad_subteams(struct rank *self, lmcoll_team *team)
{
    lmcoll_team *subteam = NULL;
    const lmcoll_bootstrap *bootstrap = &self->bootstrap;
    MUST_FAIL(lmcoll_team_create_subset(team, (int[]){1}, 1, bootstrap, &subteam), LMNGR_ERR_ARG, "lacks rank 0");
    MUST_FAIL(lmcoll_team_create_subset(team, (int[]){0}, -1, bootstrap, &subteam), LMNGR_ERR_ARG, "");
    MUST_FAIL(lmcoll_team_create_subset(team, (int[]){0, 1}, 2, NULL, &subteam), LMNGR_ERR_ARG, "bootstrap");
    MUST_FAIL(lmcoll_team_create_subset(team, NULL, 2, bootstrap, &subteam), LMNGR_ERR_ARG, "ranks");
    REQUIRE(!subteam, "a failed call wrote its output");
}

static void err_alone_then_go_on(struct rank *self)
{
    lmcoll_team *team = rank_join(self), *subteam = NULL;
    if (self->rank == 0) {
        refuse_bad_collectives(team);
        refuse_bad_subteams(self, team);
    }
    MUST_FAIL(lmcoll_team_create_subset(team, (int[]){1, 0}, 2, &self->bootstrap, &subteam), LMNGR_ERR_MISMATCH,
              "one order");
    run_mix(self, team, 20, 100000);
}

static void a_refused_call_leaves_the_team_in_step(void)
{
    job_run(&(struct job){.ranks = 2}, err_alone_then_go_on);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, err_alone_then_go_on);
}

static void null_handles_and_bad_params_are_refused(void)
{
    lmcoll_team *team = NULL;
    lmcoll_request *request;
    const lmcoll_args barrier = {.struct_size = sizeof barrier};
    MUST_FAIL(lmcoll_barrier(NULL), LMNGR_ERR_ARG, "team");
    MUST_FAIL(lmcoll_run(NULL, &barrier), LMNGR_ERR_ARG, "team");
    MUST_FAIL(lmcoll_post(NULL, &barrier, &request), LMNGR_ERR_ARG, "team");
    MUST_FAIL(lmcoll_team_destroy(NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_team_query(NULL, NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_request_start(NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_request_test(NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_request_wait(NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_request_free(NULL), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_team_create(NULL, &team), LMNGR_ERR_ARG, "params");
    const lmcoll_p2p no_callbacks = {.struct_size = sizeof no_callbacks};
    const size_t size = sizeof(lmcoll_team_params);
    const struct {
        const char *words;
        lmcoll_team_params params;
    } bad[] = {{"struct_size", {.size = 1}},
               {"team of 0", {.struct_size = size}},
               {"rank 1", {.struct_size = size, .rank = 1, .size = 1}},
               {"bootstrap", {.struct_size = size, .size = 2}},
               {"callback", {.struct_size = size, .size = 1, .p2p = &no_callbacks}},
               {"0-3,8", {.struct_size = size, .size = 1, .cpus = "all"}}};
    for (size_t i = 0; i < COUNT(bad); i++)
        MUST_FAIL(lmcoll_team_create(&bad[i].params, &team), LMNGR_ERR_ARG, bad[i].words);
    REQUIRE(!team, "a failed call wrote its output");
}

static void structs_of_other_releases_are_read(void)
{
    lmcoll_team *team;
    MUST(lmcoll_team_create(&(lmcoll_team_params){.struct_size = offsetof(lmcoll_team_params, bootstrap), .size = 1},
                            &team));
    char in = 7, out = 0;
    struct {
        lmcoll_args args;
        size_t later;
    } longer = {{sizeof longer, LMCOLL_ALLREDUCE, .send = &in, .recv = &out, .count = 1}, 0};
    MUST(lmcoll_run(team, &longer.args));
    REQUIRE(out == in, "the result is %d", out);
    longer.later = 1;
    MUST_FAIL(lmcoll_run(team, &longer.args), LMNGR_ERR_UNSUPPORTED, "upgrade");
    lmcoll_team_info info = {.struct_size = offsetof(lmcoll_team_info, transports), .notes = &in};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE(info.size == 1 && info.notes == &in, "a shorter struct was not filled to its own end");
    MUST(lmcoll_team_destroy(team));
}

static void misuse_a_request(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    lmcoll_request *request;
    MUST(lmcoll_request_create(team, &(lmcoll_args){.struct_size = sizeof(lmcoll_args)}, &request));
    if (self->rank == 0) {
        MUST(lmcoll_request_start(request));
        MUST_FAIL(lmcoll_request_test(request), LMNGR_PENDING, "");
        MUST_FAIL(lmcoll_request_start(request), LMNGR_ERR_STATE, "in flight");
        MUST_FAIL(lmcoll_request_free(request), LMNGR_ERR_STATE, "in flight");
    }
    MUST_FAIL(lmcoll_team_destroy(team), LMNGR_ERR_STATE, "requests");
    rank_meet(self);
    if (self->rank != 0)
        MUST(lmcoll_request_start(request));
    MUST(lmcoll_request_wait(request));
    MUST(lmcoll_request_test(request));
    MUST(lmcoll_request_free(request));
    MUST(lmcoll_team_destroy(team));
}

static void a_request_in_flight_is_left_alone(void)
{
    job_run(&(struct job){.ranks = 3}, misuse_a_request);
}

static void require_refusal(struct rank *self, lmngr_status status, const char *words, const char *more_words)
{
    lmcoll_team *team = NULL;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), status, words);
    REQUIRE(strstr(lmngr_last_error(), more_words), "\"%s\" lacks \"%s\"", lmngr_last_error(), more_words);
    REQUIRE(!team, "a failed call wrote its output");
}

static void set_options_on_one_rank(struct rank *self)
{
    static const struct {
        const char *name, *value;
        lmngr_status status;
    } options[] = {{"LMNGR_RADIX", "1", LMNGR_ERR_ARG},
                   {"LMNGR_RADIX", "65", LMNGR_ERR_ARG},
                   {"LMNGR_ALGORITHM", "allreduce:bruck", LMNGR_ERR_ARG},
                   {"LMNGR_ALGORITHM", "allreduce", LMNGR_ERR_ARG},
                   {"LMNGR_ALGORITHM", "shuffle:ring", LMNGR_ERR_ARG},
                   {"LMNGR_TRANSPORTS", "pigeon", LMNGR_ERR_ARG},
                   {"LMNGR_TIMEOUT", "-1", LMNGR_ERR_ARG},
                   {"LMNGR_WAIT", "nap", LMNGR_ERR_ARG},
                   {"LMNGR_CPUS", "3-x", LMNGR_ERR_ARG},
                   {"LMNGR_BLOCK_SIZE", "0", LMNGR_ERR_ARG},
                   {"LMNGR_BLOCK_SIZE", "32k", LMNGR_ERR_MISMATCH},
                   {"LMNGR_RADIX", "2", LMNGR_ERR_MISMATCH},
                   {"LMNGR_ALGORITHM", "allreduce:ring", LMNGR_ERR_MISMATCH},
                   {"LMNGR_CHECK", "1", LMNGR_ERR_MISMATCH},
                   {"LMNGR_REPRODUCIBLE", "1", LMNGR_ERR_MISMATCH},
                   {"LMNGR_SHM_COPY", "staged", LMNGR_ERR_MISMATCH}};
    for (size_t i = 0; i < COUNT(options); i++) {
        set_option(options[i].name, self->rank == 2 ? options[i].value : NULL);
        require_refusal(self, options[i].status, options[i].name, "rank 2");
        set_option(options[i].name, NULL);
    }
    /* These may differ. */
    set_option("LMNGR_LIST_SIZE", self->rank == 2 ? "2" : NULL);
    set_option("LMNGR_SIMD", self->rank == 1 ? "none" : NULL);
    set_option("LMNGR_WAIT", self->rank == 0 ? "sleep" : NULL);
    run_mix(self, rank_join(self), 30, 500000);
}

static void one_ranks_option_is_refused_by_all(void)
{
    job_run(&(struct job){.ranks = 3}, set_options_on_one_rank);
}

static lmcoll_bootstrap real_bootstrap;

/* The first byte that any release sends is its layout's number. */
static lmngr_status gather_as_other_release(void *arg, const void *send, void *recv, size_t len, void **request)
{
    static unsigned char record[64];
    REQUIRE(len <= sizeof record, "ranks of different layouts went on to exchange %zu bytes", len);
    memcpy(record, send, len);
    record[0]++;
    return real_bootstrap.allgather_start(arg, record, recv, len, request);
}

static void differ_in_set_up(struct rank *self)
{
    real_bootstrap = self->bootstrap;
    if (self->rank == 1)
        self->bootstrap.allgather_start = gather_as_other_release;
    require_refusal(self, LMNGR_ERR_MISMATCH, "library layout", "rank 1");
    self->bootstrap = real_bootstrap;

    self->params.rank = self->rank == 1 ? 0 : self->rank;
    require_refusal(self, LMNGR_ERR_MISMATCH, "rank 1", "number them alike");
    self->params.rank = self->rank;

    MUST(lmngr_create(NULL, &self->params.pool));
    MUST(lmngr_tune(self->params.pool, self->rank == 2 ? 8192 : 4096, 4, 64));
    require_refusal(self, LMNGR_ERR_MISMATCH, "rank 2 has blocks of 8192", "4096");
    MUST(lmngr_destroy(self->params.pool));
}

static void ranks_of_different_layouts_or_blocks_refuse_each_other(void)
{
    job_run(&(struct job){.ranks = 3}, differ_in_set_up);
}

static void lack_a_transport(struct rank *self)
{
    set_option("LMNGR_TRANSPORTS", "shm");
    require_refusal(self, LMNGR_ERR_UNSUPPORTED, "no transport", "LMNGR_TRANSPORTS");
    set_option("LMNGR_TRANSPORTS", self->rank == 1 ? "shm" : "p2p");
    require_refusal(self, LMNGR_ERR_UNSUPPORTED, "no transport", "LMNGR_TRANSPORTS");
    set_option("LMNGR_TRANSPORTS", "shm,p2p");
    self->params.p2p = self->rank == 2 ? NULL : &self->p2p;
    require_refusal(self, LMNGR_ERR_UNSUPPORTED, "no transport", "rank 2: the host gave no p2p callbacks");

    /* Ranks use what all of them allow. */
    self->params.p2p = &self->p2p;
    set_option("LMNGR_TRANSPORTS", self->rank == 1 ? "p2p" : NULL);
    lmcoll_team *team;
    MUST(lmcoll_team_create(&self->params, &team));
    set_option("LMNGR_TRANSPORTS", "p2p");
    layout_check(team, self->places, self->world.ranks, self->size);
    run_mix(self, team, 10, 100000);
}

static void without_a_common_transport_creation_fails_with_the_reason(void)
{
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1"}, lack_a_transport);
}

static void place_by_option(struct rank *self)
{
    set_option("LMNGR_NODE_ID", self->params.node_id);
    set_option("LMNGR_CPUS", self->params.cpus);
    self->params.node_id = self->params.cpus = NULL;
    run_mix(self, rank_join(self), 5, 100000);
}

static void options_place_ranks_as_params_do(void)
{
    job_run(&(struct job){.ranks = 7, .layout = {"5,2", ORDER_CYCLIC, BIND_PACKED}}, place_by_option);
}

static lmcoll_p2p any_tag;

static lmngr_status send_with_small_tag(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags,
                                        void **request)
{
    REQUIRE(tag == 0 || tag == 1, "the tag %d is above a host's largest", tag);
    return any_tag.send(arg, peer, tag, data, len, flags, request);
}

static void share_two_tags(struct rank *self)
{
    any_tag = self->p2p;
    self->p2p.send = send_with_small_tag;
    self->p2p.max_tag = self->rank == 1 ? 1 : 0;
    enum { TEAMS = 4 };
    lmcoll_team *teams[TEAMS] = {rank_join(self)};
    for (size_t i = 1; i < TEAMS; i++)
        teams[i] = rank_subteam(self, teams[0], self->world.ranks, self->size);
    for (size_t i = 0; i < TEAMS; i++) {
        run_each(teams[i], self->rank, self->size, 100, 1);
        MUST(lmcoll_team_destroy(teams[i]));
    }
}

static void give_an_unknown_flag(struct rank *self)
{
    lmcoll_team *team;
    self->p2p.flags = 2;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_ARG, "LMCOLL_P2P_");
}

static void a_hosts_unknown_flag_is_refused(void)
{
    job_run(&(struct job){.ranks = 1}, give_an_unknown_flag);
}

static void any_number_of_teams_keeps_within_the_hosts_largest_tag(void)
{
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1"}, share_two_tags);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_refused_call_leaves_the_team_in_step),
                                             CASE(null_handles_and_bad_params_are_refused),
                                             CASE(structs_of_other_releases_are_read),
                                             CASE(a_request_in_flight_is_left_alone),
                                             CASE(one_ranks_option_is_refused_by_all),
                                             CASE(ranks_of_different_layouts_or_blocks_refuse_each_other),
                                             CASE(without_a_common_transport_creation_fails_with_the_reason),
                                             CASE(options_place_ranks_as_params_do),
                                             CASE(a_hosts_unknown_flag_is_refused),
                                             CASE(any_number_of_teams_keeps_within_the_hosts_largest_tag)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
