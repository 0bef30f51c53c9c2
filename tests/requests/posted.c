/* Teams that are made as a request, and creations that fail. */
#include "common.h"

static const bool subteam = true, first_team = false;

static lmcoll_team *parent_for(struct rank *self)
{
    return *(const bool *)self->job->arg ? rank_join(self) : NULL;
}

static void destroy_both(lmcoll_team *team, lmcoll_team *parent)
{
    if (team)
        MUST(lmcoll_team_destroy(team));
    if (parent)
        MUST(lmcoll_team_destroy(parent));
}

static void run_both_kinds(int ranks, const char *nodes, rank_body *body)
{
    job_run(&(struct job){.ranks = ranks, .layout.nodes = nodes, .limit_s = LIMIT_S, .arg = &first_team}, body);
    job_run(&(struct job){.ranks = ranks, .layout.nodes = nodes, .limit_s = LIMIT_S, .arg = &subteam}, body);
}

/* Rank 0 posts all of its part before any other has begun. Rank 1 posts too, and rank 2 blocks. */
static void use_at_once(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *parent = parent_for(self), *team = NULL;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    if (self->rank != 0)
        rank_meet(self);
    if (self->rank == 2)
        MUST(create_team(self, parent, &meeting, &team));
    else
        team = post_team(self, parent, &meeting);
    struct posted posted[] = {post_trial(team, self, LMCOLL_ALLREDUCE, LONG_LEN),
                              post_trial(team, self, LMCOLL_BCAST, 8), post_trial(team, self, LMCOLL_ALLTOALLV, 5000)};
    int from_left = -1;
    lmcoll_request *send, *receive;
    MUST(lmcoll_post_send(team, &self->rank, sizeof self->rank, (self->rank + 1) % 3, 0, &send));
    MUST(lmcoll_post_recv(team, &from_left, sizeof from_left, LMCOLL_ANY_RANK, 0, &receive));
    if (self->rank == 0) {
        lmcoll_team_info info = {.struct_size = sizeof info};
        MUST_FAIL(lmcoll_team_test(team), LMNGR_PENDING, "");
        MUST_FAIL(lmcoll_request_wait_for(posted[1].request, 1), LMNGR_PENDING, "");
        MUST_FAIL(lmcoll_team_query(team, &info), LMNGR_ERR_STATE, "being made");
        MUST_FAIL(create_team(self, team, &meeting, &(lmcoll_team *){NULL}), LMNGR_ERR_STATE, "has not been made");
        rank_meet(self);
    }
    const struct shape shape = shape_of_bytes(LMCOLL_SCAN, self->size, 100);
    trial_run(team, &shape, self->rank, 1);
    MUST(lmcoll_team_test(team));
    for (size_t i = 0; i < COUNT(posted); i++) {
        MUST(lmcoll_request_test(posted[i].request));
        finish_trial(posted[i]);
    }
    MUST(wait_and_free(send));
    MUST(wait_and_free(receive));
    REQUIRE(from_left == (self->rank + 2) % 3, "got %d", from_left);
    layout_check(team, self->places, self->world.ranks, self->size);
    destroy_both(team, parent);
}

static void a_posted_team_takes_requests_and_blocking_calls_at_once(void)
{
    run_both_kinds(3, NULL, use_at_once);
    run_both_kinds(3, "2,1", use_at_once);
}

static void post_alone(struct rank *self)
{
    lmcoll_team *parent = parent_for(self);
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    lmcoll_team *team = post_team(self, parent, &meeting);
    run_each(team, 0, 1, 100, 1);
    destroy_both(team, parent);
}

static void a_team_of_one_can_be_posted(void)
{
    run_both_kinds(1, NULL, post_alone);
}

static void require_all_calls_fail(lmcoll_team *team, lmngr_status status, const char *words)
{
    lmcoll_request *barrier = post_barrier(team);
    MUST_FAIL(lmcoll_barrier(team), status, words);
    MUST_FAIL(wait_and_free(barrier), status, words);
    MUST_FAIL(lmcoll_team_test(team), status, words);
    MUST_FAIL(lmcoll_barrier(team), status, words);
    MUST_FAIL(wait_and_free(post_barrier(team)), status, words);
    MUST_FAIL(lmcoll_team_query(team, &(lmcoll_team_info){.struct_size = sizeof(lmcoll_team_info)}), status, words);
    MUST_FAIL(lmcoll_team_create_subset(team, (int[]){0}, 1, NULL, &(lmcoll_team *){NULL}), status, words);
}

static void fail_on_rank_1(struct rank *self)
{
    static const char words[] = "rank 1: the team's flags";
    self->params.flags = LMCOLL_TEAM_TAGGED | (self->rank == 1 ? 1U << 20 : 0);
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    lmcoll_team *team = NULL;
    if (self->rank == 2) {
        MUST_FAIL(create_team(self, NULL, &meeting, &team), LMNGR_ERR_ARG, words);
        return;
    }
    team = post_team(self, NULL, &meeting);
    lmcoll_request *receive;
    MUST(lmcoll_post_recv(team, NULL, 0, 2, 0, &receive));
    require_all_calls_fail(team, LMNGR_ERR_ARG, words);
    MUST_FAIL(wait_and_free(receive), LMNGR_ERR_ARG, words);
    MUST(lmcoll_team_destroy(team));
}

static void a_failed_creation_fails_its_requests_on_all_ranks(void)
{
    job_run(&(struct job){.ranks = 3, .limit_s = LIMIT_S}, fail_on_rank_1);
}

static void pass_bad_lists(struct rank *self)
{
    static const struct {
        int ranks[4], size;
        const char *words;
    } bad[] = {{{0, 1, 1}, 3, "rank 1: `ranks` names rank 1 twice"},
               {{0, 0, 2}, 3, "rank 1: `ranks` names rank 0 twice"},
               {{0, 1, 2, 2}, 4, "rank 1: `ranks` names rank 2 twice"},
               {{0, 1, 3}, 3, "rank 1: ranks[2] is 3"},
               {{-1, 1, 2}, 3, "rank 1: ranks[0] is -1"}};
    lmcoll_team *world = rank_join(self), *team = NULL;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    for (size_t i = 0; i < COUNT(bad); i++) {
        const int *ranks = self->rank == 1 ? bad[i].ranks : self->world.ranks, size = self->rank == 1 ? bad[i].size : 3;
        MUST_FAIL(lmcoll_team_create_subset(world, ranks, size, &meeting.bootstrap, &team), LMNGR_ERR_ARG,
                  bad[i].words);
        if (self->rank != 1)
            rank_meet(self);
        MUST(lmcoll_team_post_subset(world, ranks, size, &meeting.bootstrap, &team));
        if (self->rank == 1)
            rank_meet(self);
        require_all_calls_fail(team, LMNGR_ERR_ARG, bad[i].words);
        MUST(lmcoll_team_destroy(team));
    }
    run_mix(self, world, 3, 10000);
}

static void one_ranks_bad_list_fails_all(void)
{
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .limit_s = 20}, pass_bad_lists);
}

static struct {
    lmcoll_bootstrap real;
    int starts;
    void *volatile records; /* a creation that was given up leaves them to the host */
} spy;

static lmngr_status start_watched(void *arg, const void *send, void *recv, size_t len, void **request)
{
    spy.starts++;
    spy.records = recv;
    return spy.real.allgather_start(arg, send, recv, len, request);
}

static void spy_on(struct meeting *meeting)
{
    spy.real = meeting->bootstrap;
    meeting->bootstrap.allgather_start = start_watched;
}

static void count_allgathers(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *world = rank_join(self);
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    spy_on(&meeting);
    lmcoll_team *team = post_team(self, world, &meeting);
    REQUIRE(spy.starts == 1, "%d allgathers had started", spy.starts);
    MUST(await_team(team));
    REQUIRE(spy.starts == 1, "it took %d allgathers", spy.starts);
    destroy_both(team, world);
}

static void a_posted_subteam_starts_its_one_allgather_before_it_returns(void)
{
    run_on_layouts((struct job){.ranks = 3}, count_allgathers);
}

/* Rank 0 aborts before rank 1 has begun. */
static void abort_early(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *parent = parent_for(self), *team = NULL;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    if (self->rank == 0) {
        team = post_team(self, parent, &meeting);
        lmcoll_request *barrier = post_barrier(team), *receive;
        MUST(lmcoll_post_recv(team, NULL, 0, 1, 0, &receive));
        MUST(lmcoll_team_abort(team, "too slow"));
        MUST_FAIL(lmcoll_request_test(barrier), LMNGR_ERR_ABORTED, "too slow");
        MUST_FAIL(lmcoll_request_test(receive), LMNGR_ERR_ABORTED, "too slow");
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_ABORTED, "too slow");
        MUST(lmcoll_request_free(barrier));
        MUST(lmcoll_request_free(receive));
    }
    rank_meet(self);
    if (self->rank == 0) {
        MUST_FAIL(await_team(team), LMNGR_ERR_ABORTED, "too slow");
    } else {
        MUST(create_team(self, parent, &meeting, &team));
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 0 aborted the team");
    }
    destroy_both(team, parent);
}

static void an_abort_ends_the_requests_of_a_team_that_is_being_made(void)
{
    run_both_kinds(2, NULL, abort_early);
}

enum { TIMEOUT_MS = 40 };

static void give_up_by_abort(lmcoll_team *team)
{
    MUST_FAIL(lmcoll_team_destroy(team), LMNGR_ERR_STATE, "being made");
    MUST(lmcoll_team_abort(team, NULL));
}

/* Only a collective's wait counts. */
static void give_up_by_timeout(lmcoll_team *team)
{
    for (double start = seconds_now(); seconds_now() < start + 1.5 * TIMEOUT_MS / 1e3; usleep(1000))
        MUST_FAIL(lmcoll_team_test(team), LMNGR_PENDING, "");
    double start = seconds_now();
    MUST_FAIL(wait_and_free(post_barrier(team)), LMNGR_ERR_TIMEOUT, "to join");
    REQUIRE(seconds_now() - start >= TIMEOUT_MS / 1e3, "it gave up early");
    require_all_calls_fail(team, LMNGR_ERR_TIMEOUT, "to join");
}

static void (*give_up)(lmcoll_team *team);

static void post_and_give_up(struct rank *self, lmcoll_team *parent, struct meeting *meeting)
{
    spy_on(meeting);
    lmcoll_team *team = post_team(self, parent, meeting);
    give_up(team);
    MUST(lmcoll_team_destroy(team));
}

static void never_meet(struct rank *self)
{
    if (self->rank == 1)
        return;
    self->params.timeout_ms = TIMEOUT_MS;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    post_and_give_up(self, NULL, &meeting);
    for (int i = 0; i < 2 * self->size; i++)
        if (meeting.circle.requests[i])
            self->p2p.cancel(self->p2p.arg, meeting.circle.requests[i]);
}

/* Rank 1 gets the subteam that rank 0 has given up, and what it does with that must not reach their next one. */
static void meet_too_late(struct rank *self)
{
    self->params.timeout_ms = self->rank == 0 ? TIMEOUT_MS : 0;
    lmcoll_team *world = rank_join(self), *late = NULL;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    if (self->rank == 0)
        post_and_give_up(self, world, &meeting);
    rank_meet(self);
    if (self->rank == 1)
        MUST(create_team(self, world, &meeting, &late));
    while (meeting.bootstrap.allgather_test(meeting.bootstrap.arg, NULL) == LMNGR_PENDING)
        continue;
    lmcoll_team *next = rank_subteam(self, world, self->world.ranks, self->size);
    char stray[100] = "stray", data[100] = "";
    if (late) {
        MUST(lmcoll_bcast(late, stray, sizeof stray, 1));
        MUST(lmcoll_team_abort(late, NULL));
        MUST(lmcoll_bcast(next, strcpy(data, "right"), sizeof data, 1));
    }
    rank_meet(self);
    if (!late)
        MUST(lmcoll_bcast(next, data, sizeof data, 1));
    REQUIRE(strcmp(data, "right") == 0, "got \"%s\"", data);
    rank_meet(self);
    MUST(lmcoll_team_destroy(next));
    destroy_both(late, world);
}

static void run_giving_up(void (*how)(lmcoll_team *team))
{
    give_up = how;
    job_run(&(struct job){.ranks = 2, .limit_s = 20}, never_meet);
    job_run(&(struct job){.ranks = 2, .limit_s = 20}, meet_too_late);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .limit_s = 20}, meet_too_late);
}

static void an_aborted_team_can_be_destroyed_before_it_is_made(void)
{
    run_giving_up(give_up_by_abort);
}

static void a_collective_times_out_behind_a_creation(void)
{
    run_giving_up(give_up_by_timeout);
}

/* Rank 1 comes only once rank 0 has warned. */
static void warn_while_meeting(struct rank *self)
{
    set_option("LMNGR_STALL_WARNING", self->rank == 0 ? "0.02" : "0");
    lmcoll_team *parent = NULL, *team = NULL;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    if (*(const bool *)self->job->arg)
        parent = rank_join(self);
    while (self->rank == 1 && !strstr(warnings(), parent ? "join a subteam" : "join its team"))
        usleep(1000);
    team = post_team(self, parent, &meeting);
    MUST(await_team(team));
    destroy_both(team, parent);
}

static void a_posted_creation_warns_of_a_stall_and_goes_on(void)
{
    capture_warnings();
    job_run(&(struct job){.ranks = 2, .limit_s = 20, .arg = &first_team}, warn_while_meeting);
    REQUIRE(count_lines(warnings()) == 1 && strstr(warnings(), "rank 0 of 2 has waited"), "%s", warnings());
    job_run(&(struct job){.ranks = 2, .limit_s = 20, .arg = &subteam}, warn_while_meeting);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_posted_team_takes_requests_and_blocking_calls_at_once),
                                             CASE(a_team_of_one_can_be_posted),
                                             CASE(a_failed_creation_fails_its_requests_on_all_ranks),
                                             CASE(one_ranks_bad_list_fails_all),
                                             CASE(a_posted_subteam_starts_its_one_allgather_before_it_returns),
                                             CASE(an_abort_ends_the_requests_of_a_team_that_is_being_made),
                                             CASE(an_aborted_team_can_be_destroyed_before_it_is_made),
                                             CASE(a_collective_times_out_behind_a_creation),
                                             CASE(a_posted_creation_warns_of_a_stall_and_goes_on)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
