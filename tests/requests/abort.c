/* An abort ends a team's calls here, and tells the ranks that it can reach. */
#include "common.h"

#include <pthread.h>

static void *abort_soon(void *team)
{
    usleep(5000);
    MUST(lmcoll_team_abort(team, "enough"));
    return NULL;
}

/* Rank 2 makes no call until the others have failed, so theirs cannot finish. */
static void abort_from_thread(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    for (int form = 0; form < 4; form++) {
        lmcoll_team *team = rank_subteam(self, world, self->world.ranks, self->size);
        const struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, form & 1 ? LONG_LEN : 8);
        struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
        trial_fill(trial);
        const bool aborts = self->rank == 1;
        pthread_t thread;
        if (aborts)
            REQUIRE(pthread_create(&thread, NULL, abort_soon, team) == 0, "cannot start a thread");
        if (self->rank == 2)
            rank_meet(self);
        lmngr_status status = aborts ? LMNGR_ERR_ABORTED : LMNGR_ERR_PEER;
        const char *words = aborts ? "rank 1 aborted the team: enough" : "rank 1 aborted the team";
        lmcoll_request *request = NULL;
        if (form & 2)
            MUST(lmcoll_post(team, &trial->args, &request));
        lmngr_status got = request ? wait_and_free(request) : lmcoll_run(team, &trial->args);
        /* What the others sent before they failed may be enough for the latecomer. */
        if (self->rank == 2 && got == LMNGR_OK)
            trial_check(trial, got);
        else
            MUST_FAIL(got, status, words);
        trial_destroy(trial);
        MUST_FAIL(lmcoll_barrier(team), status, words);
        /* The abort may still be under way. */
        MUST(lmcoll_team_destroy(team));
        if (aborts)
            pthread_join(thread, NULL);
        if (self->rank != 2)
            rank_meet(self);
    }
    run_mix(self, world, 2, 10000);
}

static void another_thread_ends_a_wait_and_peers_name_the_rank(void)
{
    job_run(&(struct job){.ranks = 3, .limit_s = LIMIT_S}, abort_from_thread);
}

static void destroy_as_soon_as_aborted(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    set_option("LMNGR_WAIT", "spin");
    lmcoll_team *world = rank_join(self);
    for (int i = 0; i < 10; i++) {
        lmcoll_team *team = rank_subteam(self, world, self->world.ranks, 1);
        lmcoll_request *receive;
        MUST(lmcoll_post_recv(team, NULL, 0, 0, 0, &receive));
        pthread_t thread;
        REQUIRE(pthread_create(&thread, NULL, abort_soon, team) == 0, "cannot start a thread");
        MUST_FAIL(wait_and_free(receive), LMNGR_ERR_ABORTED, "enough");
        MUST(lmcoll_team_destroy(team));
        pthread_join(thread, NULL);
    }
    MUST(lmcoll_team_destroy(world));
}

static void a_waiter_may_destroy_the_team_before_the_abort_returns(void)
{
    job_run(&(struct job){.ranks = 1, .limit_s = LIMIT_S}, destroy_as_soon_as_aborted);
}

static void destroy_in_callback(void *arg, lmngr_status status)
{
    void **both = arg;
    MUST_FAIL(status, LMNGR_ERR_ABORTED, "rank 0 aborted the team;");
    MUST(lmcoll_request_free(both[0]));
    MUST(lmcoll_team_destroy(both[1]));
    both[1] = NULL;
}

static void abort_with_callback(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    if (self->rank == 0) {
        lmcoll_request *request;
        MUST(lmcoll_request_create(team, &(lmcoll_args){.struct_size = sizeof(lmcoll_args)}, &request));
        void *both[] = {request, team};
        MUST(lmcoll_request_notify(request, destroy_in_callback, both));
        MUST(lmcoll_request_start(request));
        MUST(lmcoll_team_abort(team, NULL));
        REQUIRE(!both[1], "the callback has not run");
    }
    rank_meet(self);
    if (self->rank != 0)
        MUST(lmcoll_team_destroy(team));
    MUST_FAIL(lmcoll_team_abort(NULL, NULL), LMNGR_ERR_ARG, "NULL");
}

static void an_abort_runs_callbacks_which_may_destroy_the_team(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, abort_with_callback);
}

/* Ranks 0 and 1 share a node, and only p2p joins them to rank 2. */
static void abort_beside_p2p(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *team = rank_join(self);
    lmcoll_request *receive, *send;
    char *data = allocate(LONG_LEN, 1);
    MUST(lmcoll_post_recv(team, NULL, 0, LMCOLL_ANY_RANK, 0, &receive));
    if (self->rank == 0) {
        MUST(lmcoll_post_send(team, data, LONG_LEN, 1, 1, &send));
        MUST(lmcoll_team_abort(team, NULL));
        MUST_FAIL(wait_and_free(send), LMNGR_ERR_ABORTED, "");
    }
    free(data);
    rank_meet(self);
    if (self->rank == 2)
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 0 aborted the team");
    MUST_FAIL(wait_and_free(receive), self->rank == 0 ? LMNGR_ERR_ABORTED : LMNGR_ERR_PEER, "rank 0 aborted the team");
    MUST(lmcoll_team_destroy(team));
}

/* The same with nothing sent, so that only the abort itself can end rank 1's receive. */
static void abort_a_listener(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *team = rank_join(self);
    if (self->rank == 0)
        MUST(lmcoll_team_abort(team, NULL));
    if (self->rank == 1) {
        lmcoll_request *receive;
        MUST(lmcoll_post_recv(team, NULL, 0, LMCOLL_ANY_RANK, LMCOLL_ANY_TAG, &receive));
        MUST_FAIL(wait_and_free(receive), LMNGR_ERR_PEER, "rank 0 aborted the team");
    }
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void an_abort_reaches_the_node_and_crosses_p2p(void)
{
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .limit_s = 20}, abort_beside_p2p);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .limit_s = 20}, abort_a_listener);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(another_thread_ends_a_wait_and_peers_name_the_rank),
                                             CASE(a_waiter_may_destroy_the_team_before_the_abort_returns),
                                             CASE(an_abort_runs_callbacks_which_may_destroy_the_team),
                                             CASE(an_abort_reaches_the_node_and_crosses_p2p)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
