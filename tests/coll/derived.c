/* Teams that are made with no exchange: members come and go at any time, and nothing is left behind. */
#include "harness/cases.h"
#include "harness/usage.h"

#include <pthread.h>
#include <signal.h>

/* Sanitizers are slow, and keep memory of their own for what is freed. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { IS_SANITIZED = true };
#else
enum { IS_SANITIZED = false };
#endif

enum { LIMIT_S = 100 };

static void run_over(const char *transports, const char *nodes, struct job job, rank_body *body)
{
    set_option("LMNGR_TRANSPORTS", transports);
    job.layout.nodes = nodes;
    job.arg = transports;
    job.limit_s = LIMIT_S;
    job_run(&job, body);
}

static void on_layouts(int ranks, rank_body *body)
{
    run_over("shm", NULL, (struct job){.ranks = ranks}, body);
    run_over("shm,p2p", ranks > 2 ? "2,1" : "1", (struct job){.ranks = ranks}, body);
    run_over("shm,tcp", ranks > 2 ? "2,1" : "1", (struct job){.ranks = ranks}, body);
}

static lmcoll_team *derive(struct rank *self, lmcoll_team *parent, uint64_t number)
{
    lmcoll_team *team = NULL;
    MUST(lmcoll_team_derive(parent, self->world.ranks, self->size, number, &team));
    return team;
}

static void require_sum(lmcoll_team *team, int size, int own, int wanted)
{
    int sum = 0;
    MUST(lmcoll_allreduce(team, &own, &sum, 1, LMCOLL_INT32, LMCOLL_SUM));
    REQUIRE(sum == wanted, "the sum of %d ranks is %d, not %d", size, sum, wanted);
}

/* The root has sent on every team and destroyed it before any other rank derives the first. They take the last first.
 */
static void come_after_the_root_has_gone(struct rank *self)
{
    enum { TEAMS = 200, WORDS = 100 };
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *world = rank_join(self);
    if (self->rank != 0)
        rank_meet(self);
    for (int turn = 0; turn < TEAMS; turn++) {
        int number = self->rank == 0 ? turn : TEAMS - 1 - turn, words[WORDS] = {0}, tagged = self->rank ? -1 : -number;
        size_t count = number % 2 ? WORDS : 1;
        lmcoll_team *team = derive(self, world, (uint64_t)number);
        words[count - 1] = self->rank == 0 ? number : -1;
        MUST(lmcoll_bcast(team, words, count * sizeof *words, 0));
        REQUIRE(words[count - 1] == number, "team %d got team %d's broadcast", number, words[count - 1]);
        if (self->rank == 0 || self->rank == self->size - 1) {
            lmcoll_request *request;
            MUST(self->rank == 0 ? lmcoll_post_send(team, &tagged, sizeof tagged, self->size - 1, 0, &request)
                                 : lmcoll_post_recv(team, &tagged, sizeof tagged, 0, 0, &request));
            MUST(lmcoll_request_wait(request));
            MUST(lmcoll_request_free(request));
            REQUIRE(tagged == -number, "team %d got team %d's message", number, -tagged);
        }
        MUST(lmcoll_team_destroy(team));
    }
    if (self->rank == 0)
        rank_meet(self);
    MUST(lmcoll_team_destroy(world));
}

static void what_was_sent_waits_for_a_late_member(void)
{
    on_layouts(3, come_after_the_root_has_gone);
}

static void pass_message(struct rank *self, lmcoll_team *team, int value, bool is_received)
{
    lmcoll_request *request;
    int got = -1;
    if (self->rank == 1 && !is_received)
        return;
    MUST(self->rank == 0 ? lmcoll_post_send(team, &value, sizeof value, 1, 0, &request)
                         : lmcoll_post_recv(team, &got, sizeof got, LMCOLL_ANY_RANK, LMCOLL_ANY_TAG, &request));
    MUST(lmcoll_request_wait(request));
    MUST(lmcoll_request_free(request));
    REQUIRE(self->rank == 0 || got == value, "message %d came in place of %d", got, value);
}

static void leave_messages(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *world = rank_join(self);
    for (int number = 0; number < 40; number++) {
        lmcoll_team *team =
            number % 4 < 2 ? derive(self, world, (uint64_t)number) : rank_subteam(self, world, self->world.ranks, 2);
        pass_message(self, team, number, number % 2);
        MUST(lmcoll_team_destroy(team));
    }
    MUST(lmcoll_team_destroy(world));
}

static void a_message_that_is_left_reaches_no_later_team(void)
{
    on_layouts(2, leave_messages);
}

static void come_after_an_abort(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    for (int turn = 0; turn < self->size; turn++) {
        if (turn == self->rank) {
            lmcoll_team *team = derive(self, world, 1);
            if (turn == 0)
                MUST(lmcoll_team_abort(team, NULL));
            else
                MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 0 aborted");
            MUST(lmcoll_team_destroy(team));
        }
        /* Other teams must neither inherit the failure nor wipe it out. */
        for (int other = 0; other < 10; other++) {
            lmcoll_team *team = derive(self, world, (uint64_t)turn * 10 + (uint64_t)other + 2);
            require_sum(team, self->size, 1, self->size);
            MUST(lmcoll_team_destroy(team));
        }
    }
    MUST(lmcoll_team_destroy(world));
}

static void a_late_member_hears_of_an_abort(void)
{
    on_layouts(3, come_after_an_abort);
}

static void die_before_deriving(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    rank_meet(self);
    if (self->rank == 1)
        raise(SIGKILL);
    lmcoll_team *team = derive(self, world, 0);
    MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1 died");
    MUST(lmcoll_team_destroy(team));
    MUST(lmcoll_team_destroy(world));
}

static void a_member_that_died_before_it_came_is_named(void)
{
    run_over("shm", NULL, (struct job){.ranks = 3, .may_die = 1 << 1}, die_before_deriving);
    run_over("tcp", "1", (struct job){.ranks = 3, .may_die = 1 << 1}, die_before_deriving);
}

/* All have the number 7, and differ in their parent or in their list. Odd ranks start them in the opposite order. */
static void share_a_number(struct rank *self)
{
    enum { TEAMS = 4 };
    lmcoll_team *world = rank_join(self), *teams[TEAMS] = {derive(self, world, 7)};
    teams[1] = derive(self, teams[0], 7);
    MUST(lmcoll_team_derive(world, (const int[]){3, 2, 1, 0}, 4, 7, &teams[2]));
    MUST(lmcoll_team_derive(world, (const int[]){self->rank % 2, self->rank % 2 + 2}, 2, 7, &teams[3]));
    MUST(lmcoll_team_destroy(world));
    int sums[TEAMS];
    lmcoll_request *requests[TEAMS];
    for (int turn = 0; turn < TEAMS; turn++) {
        int i = self->rank % 2 ? TEAMS - 1 - turn : turn;
        sums[i] = 100 * i + self->rank;
        const lmcoll_args args = {sizeof args, LMCOLL_ALLREDUCE, 0, LMCOLL_IN_PLACE, &sums[i], 1, .type = LMCOLL_INT32};
        MUST(lmcoll_post(teams[i], &args, &requests[i]));
    }
    for (int i = 0; i < TEAMS; i++) {
        MUST(lmcoll_request_wait(requests[i]));
        MUST(lmcoll_request_free(requests[i]));
        REQUIRE(sums[i] == (i < 3 ? 400 * i + 6 : 602 + self->rank % 2 * 2), "team %d's sum is %d", i, sums[i]);
    }
    for (int i = 0; i < TEAMS; i++)
        MUST(lmcoll_team_destroy(teams[i]));
}

static void the_parent_and_the_list_keep_equal_numbers_apart(void)
{
    on_layouts(4, share_a_number);
}

/* A team is used by all, by two ranks that the third never joins, by nobody, or is aborted. */
static void use_once(struct rank *self, lmcoll_team *world, int number)
{
    enum { ALL, TWO, NOBODY, ABORTED, USES };
    if (number % USES == TWO && self->rank == 1)
        return;
    lmcoll_team *team = derive(self, world, (uint64_t)number);
    int value = self->rank == 2 ? number : -1;
    const size_t counts[] = {0, 0, 1};
    const lmcoll_args gather = {sizeof gather,
                                LMCOLL_GATHERV,
                                .send = self->rank ? &value : LMCOLL_IN_PLACE,
                                .recv = &value,
                                .count = counts[self->rank],
                                .type = LMCOLL_INT32,
                                .recv_counts = counts,
                                .recv_displs = (const ptrdiff_t[]){0, 0, 0}};
    if (number % USES == ALL || number % USES == ABORTED)
        require_sum(team, self->size, number, self->size * number);
    if (number % USES == TWO) {
        MUST(lmcoll_run(team, &gather));
        REQUIRE(value == number, "team %d gathered %d", number, value);
    }
    /* The host keeps a failure notice from a rank that this one never listens to. */
    if (number % USES == ABORTED && !strstr(self->job->arg, "p2p")) {
        MUST(lmcoll_barrier(world));
        MUST(lmcoll_team_abort(team, NULL));
    }
    MUST(lmcoll_team_destroy(team));
}

static void come_and_go(struct rank *self)
{
    enum { TEAMS = IS_SANITIZED ? 2000 : 30000 };
    self->params.flags = LMCOLL_TEAM_TAGGED;
    lmcoll_team *world = rank_join(self);
    struct usage warm = {0};
    for (int number = 0; number < TEAMS; number++) {
        use_once(self, world, number);
        if (number == TEAMS / 10)
            warm = usage_now();
    }
    if (!IS_SANITIZED)
        usage_require_flat(&warm, MIB); /* under 40 bytes for each team */
    MUST(lmcoll_team_destroy(world));
}

static void thirty_thousand_leak_nothing(void)
{
    on_layouts(3, come_and_go);
}

struct worker {
    struct rank *self;
    lmcoll_team *world;
    uint64_t seed; /* the same on all ranks */
};

/* Many teams are alive at once and end in any order, so peers walk chains of areas that are changing. */
static void *churn(void *arg)
{
    enum { LIVE = 1500, TEAMS = IS_SANITIZED ? 2000 : 5000 };
    const struct worker *worker = arg;
    struct rank *self = worker->self;
    lmcoll_team **live = allocate(LIVE, sizeof(void *));
    uint64_t seed = worker->seed, own = scramble(seed, self->seed);
    current_rank = self->rank;
    for (int i = 0; i < TEAMS; i++) {
        int value = (int)draw(&seed, 1000000), root = (int)draw(&seed, (size_t)self->size);
        int got = self->rank == root ? value : -1;
        lmcoll_team *team = derive(self, worker->world, seed), **slot = &live[draw(&own, LIVE)];
        MUST(lmcoll_bcast(team, &got, sizeof got, root));
        REQUIRE(got == value, "team %d brought %d, not %d", i, got, value);
        if (*slot)
            MUST(lmcoll_team_destroy(*slot));
        *slot = team;
    }
    for (int i = 0; i < LIVE; i++)
        if (live[i])
            MUST(lmcoll_team_destroy(live[i]));
    free(live);
    return NULL;
}

static void churn_on_two_threads(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    struct worker workers[] = {{self, world, 1}, {self, world, 2}};
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, churn, &workers[0]) == 0, "cannot start a thread");
    churn(&workers[1]);
    pthread_join(thread, NULL);
    MUST(lmcoll_team_destroy(world));
}

static void threads_derive_and_destroy_at_once(void)
{
    on_layouts(3, churn_on_two_threads);
}

/* Rank 1 joins each team only once rank 0 has waited past the first team's timeout. */
static void differ_in_timeouts(struct rank *self)
{
    self->params.timeout_ms = 50;
    lmcoll_team *world = rank_join(self), *hasty = derive(self, world, 0), *patient = derive(self, world, 1);
    MUST(lmcoll_team_set_timeout(patient, 0));
    lmcoll_team *heir = derive(self, patient, 0);
    lmcoll_request *requests[2];
    const lmcoll_args barrier = {.struct_size = sizeof barrier, .collective = LMCOLL_BARRIER};
    if (self->rank == 1)
        rank_meet(self);
    MUST(lmcoll_post(patient, &barrier, &requests[0]));
    if (self->rank == 0) {
        MUST(lmcoll_post(heir, &barrier, &requests[1]));
        MUST_FAIL(lmcoll_barrier(hasty), LMNGR_ERR_TIMEOUT, "rank 1");
        MUST_FAIL(lmcoll_request_wait_for(requests[1], 100), LMNGR_PENDING, "");
        MUST(lmcoll_team_set_timeout(heir, 1));
        MUST_FAIL(lmcoll_request_wait(requests[1]), LMNGR_ERR_TIMEOUT, "rank 1");
        MUST(lmcoll_request_free(requests[1]));
        rank_meet(self);
    }
    MUST(lmcoll_request_wait(requests[0]));
    MUST(lmcoll_request_free(requests[0]));
    MUST(lmcoll_team_destroy(world));
    MUST(lmcoll_team_destroy(hasty));
    MUST(lmcoll_team_destroy(heir));
    MUST(lmcoll_team_destroy(patient));
}

static void each_team_has_its_own_timeout(void)
{
    on_layouts(2, differ_in_timeouts);
}

static void refuse(struct rank *self)
{
    lmcoll_team *world = rank_join(self), *team = NULL;
    int me = self->rank, other = !me;
    MUST_FAIL(lmcoll_team_derive(NULL, &me, 1, 0, &team), LMNGR_ERR_ARG, "parent");
    MUST_FAIL(lmcoll_team_derive(world, NULL, 1, 0, &team), LMNGR_ERR_ARG, "ranks");
    MUST_FAIL(lmcoll_team_derive(world, &me, 1, 0, NULL), LMNGR_ERR_ARG, "place");
    MUST_FAIL(lmcoll_team_derive(world, &other, 1, 0, &team), LMNGR_ERR_ARG, "lacks rank");
    MUST_FAIL(lmcoll_team_derive(world, &me, 0, 0, &team), LMNGR_ERR_ARG, "lacks rank");
    MUST_FAIL(lmcoll_team_derive(world, &me, -1, 0, &team), LMNGR_ERR_ARG, "lacks rank");
    MUST_FAIL(lmcoll_team_derive(world, (const int[]){me, me}, 2, 0, &team), LMNGR_ERR_ARG, "twice");
    MUST_FAIL(lmcoll_team_derive(world, (const int[]){me, 2}, 2, 0, &team), LMNGR_ERR_ARG, "0 to 1");
    MUST_FAIL(lmcoll_team_set_timeout(NULL, 1), LMNGR_ERR_ARG, "NULL");
    REQUIRE(!team, "a failed call wrote its output");
    lmcoll_team *first = derive(self, world, 5);
    MUST_FAIL(lmcoll_team_derive(world, self->world.ranks, 2, 5, &team), LMNGR_ERR_ARG, "a number of its own");
    require_sum(first, 2, 1, 2);
    MUST(lmcoll_team_destroy(first));
    MUST(lmcoll_team_derive(world, &me, 1, 0, &team));
    require_sum(team, 1, 5, 5);
    MUST(lmcoll_team_destroy(team));
    MUST(lmcoll_team_destroy(world));
}

static void bad_arguments_are_named(void)
{
    on_layouts(2, refuse);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(what_was_sent_waits_for_a_late_member),
                                             CASE(a_message_that_is_left_reaches_no_later_team),
                                             CASE(a_late_member_hears_of_an_abort),
                                             CASE(a_member_that_died_before_it_came_is_named),
                                             CASE(the_parent_and_the_list_keep_equal_numbers_apart),
                                             CASE(thirty_thousand_leak_nothing),
                                             CASE(threads_derive_and_destroy_at_once),
                                             CASE(each_team_has_its_own_timeout),
                                             CASE(bad_arguments_are_named)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
