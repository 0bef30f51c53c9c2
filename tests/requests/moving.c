/* The ways to move a request and to learn of its end, on one thread. */
#include "common.h"

/* A persistent request that its callback restarts, and frees at the end. */
struct chain {
    struct trial *trial;
    lmcoll_request *request;
    int left;
    uintptr_t lowest, highest; /* of the callback's frames */
};

static void go_on(void *arg, lmngr_status status)
{
    struct chain *chain = arg;
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    chain->lowest = frame < chain->lowest ? frame : chain->lowest;
    chain->highest = frame > chain->highest ? frame : chain->highest;
    trial_check(chain->trial, status);
    lmcoll_progress();
    if (--chain->left == 0) {
        MUST(lmcoll_request_free(chain->request));
        return;
    }
    trial_fill(chain->trial);
    MUST(lmcoll_request_start(chain->request));
}

static void run_chain(struct rank *self, lmcoll_team *team, lmcoll_collective collective, size_t len, int calls)
{
    const struct shape shape = shape_of_bytes(collective, self->size, len);
    struct chain chain = {trial_create(&shape, self->rank, self->seed, NULL), .left = calls, .lowest = UINTPTR_MAX};
    trial_fill(chain.trial);
    MUST(lmcoll_request_create(team, &chain.trial->args, &chain.request));
    MUST(lmcoll_request_notify(chain.request, go_on, &chain));
    MUST(lmcoll_request_start(chain.request));
    while (chain.left > 0)
        if (lmcoll_progress() == 0)
            usleep(20);
    REQUIRE(chain.highest - chain.lowest < 4 * KIB, "callbacks nest %zu bytes deep", chain.highest - chain.lowest);
    trial_destroy(chain.trial);
}

static void run_chains(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    run_chain(self, team, LMCOLL_ALLREDUCE, 8, self->size == 1 ? 2000 : 30);
    run_chain(self, team, LMCOLL_BCAST, 100, 100);
    run_chain(self, team, LMCOLL_ALLTOALL, 50000, 3);
    REQUIRE(lmcoll_progress() == 0, "something moved with nothing in flight");
    MUST(lmcoll_team_destroy(team));
}

static void a_callback_restarts_and_frees_its_request(void)
{
    job_run(&(struct job){.ranks = 1, .limit_s = LIMIT_S}, run_chains);
    run_on_layouts((struct job){.ranks = 3}, run_chains);
}

struct turn {
    lmcoll_request *request;
    int number, *finished;
};

static void take_turn(void *arg, lmngr_status status)
{
    struct turn *turn = arg;
    /* Each fifth has too little room. */
    if (turn->number % 5 == 4 && current_rank == 1)
        MUST_FAIL(status, LMNGR_ERR_TRUNCATED, "rank 0 sent 8 bytes");
    else
        MUST(status);
    REQUIRE((*turn->finished)++ == turn->number, "request %d finished out of turn", turn->number);
    MUST(lmcoll_request_free(turn->request));
}

static void finish_in_turn(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    struct turn turns[20];
    char data[8] = "";
    int finished = 0;
    if (self->rank == 0)
        rank_meet(self);
    for (int i = 0; i < (int)COUNT(turns); i++) {
        turns[i] = (struct turn){.number = i, .finished = &finished};
        const lmcoll_args args = {sizeof args, LMCOLL_BCAST, .recv = data, .count = i % 5 == 4 && self->rank ? 4 : 8};
        MUST(lmcoll_request_create(team, &args, &turns[i].request));
        MUST(lmcoll_request_notify(turns[i].request, take_turn, &turns[i]));
        MUST(lmcoll_request_start(turns[i].request));
    }
    if (self->rank == 1) {
        MUST_FAIL(lmcoll_request_notify(turns[0].request, NULL, NULL), LMNGR_ERR_STATE, "in flight");
        MUST_FAIL(lmcoll_request_start(turns[0].request), LMNGR_ERR_STATE, "in flight");
        MUST_FAIL(lmcoll_request_free(turns[0].request), LMNGR_ERR_STATE, "in flight");
        rank_meet(self);
    }
    MUST(lmcoll_barrier(team));
    REQUIRE(finished == COUNT(turns), "%d callbacks have run", finished);
    MUST(lmcoll_team_destroy(team));
}

static void callbacks_come_in_order_each_with_its_own_error(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, finish_in_turn);
}

static void wait_a_while(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    if (self->rank != 0)
        rank_meet(self);
    struct posted posted = post_trial(team, self, LMCOLL_ALLREDUCE, LONG_LEN);
    if (self->rank == 0) {
        MUST_FAIL(lmcoll_request_wait_for(posted.request, 0), LMNGR_PENDING, "");
        double start = seconds_now();
        MUST_FAIL(lmcoll_request_wait_for(posted.request, 20), LMNGR_PENDING, "");
        REQUIRE(seconds_now() - start >= 0.02, "it returned early");
        rank_meet(self);
    }
    MUST(lmcoll_request_wait_for(posted.request, SIZE_MAX));
    MUST(lmcoll_request_wait_for(posted.request, 0));
    MUST_FAIL(lmcoll_request_wait_for(NULL, 0), LMNGR_ERR_ARG, "NULL");
    finish_trial(posted);
    MUST(lmcoll_team_destroy(team));
}

static void a_bounded_wait_returns_and_the_request_goes_on(void)
{
    run_on_layouts((struct job){.ranks = 3}, wait_a_while);
}

static lmngr_status glance(lmcoll_request *request)
{
    return lmcoll_request_wait_for(request, 0);
}

/* Rank 1 starts its second request only when its first has finished, and rank 0 attends to that second one alone. */
static void start_in_opposite_orders(struct rank *self)
{
    static lmngr_status (*const ways[])(lmcoll_request *) = {lmcoll_request_wait, lmcoll_request_test, glance};
    lmcoll_team *teams[2] = {rank_join(self)};
    teams[1] = rank_subteam(self, teams[0], self->world.ranks, self->size);
    struct posted posted[2];
    for (int i = 0; i < 2; i++) {
        const struct shape shape = shape_of_bytes(i ? LMCOLL_ALLREDUCE : LMCOLL_ALLTOALL, self->size, LONG_LEN);
        posted[i].trial = trial_create(&shape, self->rank, self->seed, NULL);
        MUST(lmcoll_request_create(teams[i], &posted[i].trial->args, &posted[i].request));
    }
    for (size_t way = 0; way < COUNT(ways); way++) {
        if (self->rank == 1)
            rank_meet(self);
        for (int turn = 0; turn < 2; turn++) {
            const struct posted *next = &posted[turn ^ self->rank];
            trial_fill(next->trial);
            MUST(lmcoll_request_start(next->request));
            if (self->rank == 1)
                MUST(lmcoll_request_wait(next->request));
        }
        if (self->rank == 0)
            rank_meet(self);
        while (ways[way](posted[0].request) == LMNGR_PENDING)
            usleep(20);
        for (int i = 0; i < 2; i++)
            trial_check(posted[i].trial, lmcoll_request_wait(posted[i].request));
    }
    for (int i = 0; i < 2; i++) {
        finish_trial(posted[i]);
        MUST(lmcoll_team_destroy(teams[i]));
    }
}

static void persistent_requests_of_two_teams_start_in_opposite_orders(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = 20}, start_in_opposite_orders);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .limit_s = 20}, start_in_opposite_orders);
}

static void count_moving_teams(struct rank *self)
{
    lmcoll_team *teams[2] = {rank_join(self)};
    teams[1] = rank_subteam(self, teams[0], self->world.ranks, self->size);
    lmcoll_request *requests[2] = {0};
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < 2 && turn == self->rank; i++)
            requests[i] = post_barrier(teams[i]);
        if (turn == 0)
            REQUIRE(lmcoll_progress() == 0, "a barrier moved without its peer");
        rank_meet(self);
    }
    if (self->rank == 0)
        REQUIRE(lmcoll_progress() == 2, "not both teams moved");
    for (int i = 0; i < 2; i++) {
        MUST(self->rank == 0 ? lmcoll_request_free(requests[i]) : wait_and_free(requests[i]));
        MUST(lmcoll_team_destroy(teams[i]));
    }
}

static void progress_moves_every_team_and_counts_them(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, count_moving_teams);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_callback_restarts_and_frees_its_request),
                                             CASE(callbacks_come_in_order_each_with_its_own_error),
                                             CASE(a_bounded_wait_returns_and_the_request_goes_on),
                                             CASE(persistent_requests_of_two_teams_start_in_opposite_orders),
                                             CASE(progress_moves_every_team_and_counts_them)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
