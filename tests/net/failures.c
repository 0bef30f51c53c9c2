/* Over the transports that LMNGR_TRANSPORTS names, a dead rank is named, a stopped or absent one is not taken for dead,
 * and what was sent arrives. */
#include "tests/coll/harness/cases.h"
#include "tests/coll/harness/usage.h"

#include <signal.h>
#include <stdatomic.h>

static struct shared {
    atomic_int ready, stage;
} * shared;

static void run_on_own_nodes(struct job job, rank_body *body)
{
    shared = job_share(sizeof *shared);
    job.layout.nodes = job.layout.nodes ? job.layout.nodes : "1";
    job.limit_s = 90;
    job_run(&job, body);
}

static void await_stage(int stage)
{
    while (shared->stage < stage)
        usleep(1000);
}

static void kill_the_victim_once_all_run(const struct job *job, const pid_t *pids)
{
    int victim = __builtin_ctzll(job->may_die);
    if (shared->ready == job->ranks && pids[victim] && ++shared->stage == 1 + (int)(job->seed * 7 % 30))
        kill(pids[victim], SIGKILL);
}

/* Whatever succeeds must be right, even while a rank is dying. */
static void run_until_a_death(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    shared->ready++;
    uint64_t seed = self->job->seed;
    lmngr_status status = LMNGR_OK;
    while (status == LMNGR_OK) {
        struct shape shape = shape_draw((lmcoll_collective)draw(&seed, COLLECTIVES), self->size, 2 * MIB, &seed);
        struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
        trial_fill(trial);
        if ((status = lmcoll_run(team, &trial->args)) == LMNGR_OK)
            trial_check(trial, status);
        trial_destroy(trial);
    }
    char words[32];
    snprintf(words, sizeof words, "rank %d died", __builtin_ctzll(self->job->may_die));
    MUST_FAIL(status, LMNGR_ERR_PEER, words);
    MUST(lmcoll_team_destroy(team));
}

/* DEATHS asks for a longer run. */
static void every_survivor_names_a_rank_killed_at_any_point(void)
{
    const char *more = getenv("DEATHS");
    for (uint64_t number = more ? strtoull(more, NULL, 10) : 3; number > 0; number--) {
        uint64_t seed = ~number;
        struct job job = {.ranks = 3 + (int)draw(&seed, 3), .seed = number, .watch = kill_the_victim_once_all_run};
        job.layout.nodes = number % 2 ? "1" : "2";
        job.may_die = UINT64_C(1) << draw(&seed, (size_t)job.ranks);
        run_on_own_nodes(job, run_until_a_death);
    }
}

/* Its child outlives it, with copies of all its descriptors. */
static void die_leaving_a_child(struct rank *self)
{
    static const int others[] = {2, 0};
    lmcoll_team *world = rank_join(self);
    if (self->rank == 1) {
        if (fork() == 0) {
            alarm(90);
            await_stage(2);
            _exit(0);
        }
        raise(SIGKILL);
    }
    lmcoll_team *spared = rank_subteam(self, world, others, 2);
    MUST_FAIL(lmcoll_barrier(world), LMNGR_ERR_PEER, "rank 1 died");
    shared->stage++;
    MUST(lmcoll_team_destroy(world));
    run_each(spared, self->rank == 0, 2, 200000, 1);
    MUST(lmcoll_team_destroy(spared));
}

static void a_death_is_seen_past_a_forked_child_and_spares_other_teams(void)
{
    run_on_own_nodes((struct job){.ranks = 3, .may_die = 1 << 1}, die_leaving_a_child);
}

static void leave_a_subteam_early(struct rank *self)
{
    static const int both[] = {0, 1};
    lmcoll_team *world = rank_join(self), *team = rank_subteam(self, world, both, 2);
    if (self->rank == 0)
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1 died, or left");
    MUST(lmcoll_team_destroy(team));
    rank_meet(self);
    run_each(world, self->rank, 2, 100, 1);
    MUST(lmcoll_team_destroy(world));
}

static void a_rank_that_destroys_its_team_too_early_is_named(void)
{
    run_on_own_nodes((struct job){.ranks = 2}, leave_a_subteam_early);
}

static void resume_after_a_second(const struct job *job, const pid_t *pids)
{
    static double stopped_at;
    (void)job;
    if (shared->stage != 1)
        return;
    if (stopped_at == 0) {
        stopped_at = seconds_now();
        kill(pids[1], SIGSTOP);
        shared->ready = 1;
    } else if (seconds_now() > stopped_at + 1) {
        shared->stage = 2;
        kill(pids[1], SIGCONT);
    }
}

static void wait_for_a_stopped_rank(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    rank_meet(self);
    if (self->rank == 1) {
        shared->stage = 1;
        await_stage(2);
    }
    while (!shared->ready)
        usleep(1000);
    const struct shape shape = shape_of_bytes(LMCOLL_ALLTOALL, self->size, MIB);
    trial_run(team, &shape, self->rank, 1);
    MUST(lmcoll_team_destroy(team));
}

static void a_stopped_rank_is_not_dead(void)
{
    run_on_own_nodes((struct job){.ranks = 3, .watch = resume_after_a_second}, wait_for_a_stopped_rank);
}

/* Rank 0 gives up first. Rank 1 has no timeout, and waits for rank 2, which stays away. */
static void time_out_on_one_rank(struct rank *self)
{
    self->params.timeout_ms = self->rank == 0 ? 150 : 0;
    lmcoll_team *team = rank_join(self);
    const struct shape shape = shape_of_bytes(LMCOLL_ALLTOALL, self->size, MIB);
    struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
    trial_fill(trial);
    if (self->rank == 2)
        await_stage(2);
    MUST_FAIL(lmcoll_run(team, &trial->args), LMNGR_ERR_TIMEOUT, self->rank == 0 ? "timeout" : "rank 0 gave up");
    trial_spoil(trial);
    memcpy(trial->recv.wanted, trial->recv.memory, trial->recv.len);
    shared->stage++;
    await_stage(3);
    MUST(lmcoll_team_destroy(team));
    REQUIRE(!memcmp(trial->recv.wanted, trial->recv.memory, trial->recv.len), "a failed call's buffer was written");
    trial_destroy(trial);
}

static void a_failure_reaches_all_ranks_and_frees_their_buffers(void)
{
    run_on_own_nodes((struct job){.ranks = 3}, time_out_on_one_rank);
}

/* Rank 0 gives up with its sends pending, and from then on calls only its host, which queues sends. */
static void time_out_and_stay_in_the_host(struct rank *self)
{
    self->params.timeout_ms = self->rank == 0 ? 150 : 0;
    lmcoll_team *team = rank_join(self);
    if (self->rank == 1)
        await_stage(1);
    char *data = allocate(1, MIB);
    MUST_FAIL(lmcoll_bcast(team, data, MIB, 0), LMNGR_ERR_TIMEOUT, self->rank == 0 ? "timeout" : "rank 0 gave up");
    shared->stage++;
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
    free(data);
}

static void a_failure_reaches_a_late_rank_behind_pending_sends(void)
{
    run_on_own_nodes((struct job){.ranks = 2, .synchronous = true}, time_out_and_stay_in_the_host);
}

enum ending { STAYS_AWAY, EXITS, DESTROYS, ENDINGS };

/* The root's first message to a late rank needs a connection, and its sender makes no call after it. */
static void send_and_go(struct rank *self)
{
    enum ending ending = (enum ending)self->job->seed;
    lmcoll_team *team = rank_join(self);
    struct shape shape = shape_of_bytes(LMCOLL_SCATTER, self->size, ending == STAYS_AWAY ? 100 : 100 * KIB);
    shape.root = 0;
    if (self->rank > 0)
        usleep(100000);
    trial_run(team, &shape, self->rank, 1);
    if (self->rank == 0 && ending == EXITS) {
        static lmcoll_team *volatile still_reachable;
        still_reachable = team;
        exit(still_reachable == NULL);
    }
    shared->stage++;
    if (self->rank == 0 && ending == STAYS_AWAY)
        await_stage(self->size);
    MUST(lmcoll_team_destroy(team));
}

static void what_was_sent_arrives_whatever_the_sender_does_next(void)
{
    for (uint64_t ending = 0; ending < ENDINGS; ending++)
        run_on_own_nodes((struct job){.ranks = 3, .seed = ending}, send_and_go);
}

/* Without flow control, rank 1's thread would take in all 100 MB while it sleeps. */
static void flood_a_late_rank(struct rank *self)
{
    static char data[50000];
    lmcoll_team *team = rank_join(self);
    run_each(team, self->rank, self->size, sizeof data, 1);
    if (self->rank == 1) {
        size_t before = usage_now().resident;
        usleep(500000);
        REQUIRE(usage_now().resident < before + 24 * MIB, "it grew by %zu KiB", (usage_now().resident - before) / KIB);
    }
    for (int i = 0; i < 2000; i++) {
        data[i] = (char)(self->rank == 0 ? i : ~i);
        MUST(lmcoll_bcast(team, data, sizeof data, 0));
        REQUIRE(data[i] == (char)i, "broadcast %d is wrong", i);
    }
    MUST(lmcoll_team_destroy(team));
}

static void a_late_rank_keeps_little(void)
{
    run_on_own_nodes((struct job){.ranks = 2}, flood_a_late_rank);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(every_survivor_names_a_rank_killed_at_any_point),
                                             CASE(a_death_is_seen_past_a_forked_child_and_spares_other_teams),
                                             CASE(a_rank_that_destroys_its_team_too_early_is_named),
                                             CASE(a_stopped_rank_is_not_dead),
                                             CASE(a_failure_reaches_all_ranks_and_frees_their_buffers),
                                             CASE(a_failure_reaches_a_late_rank_behind_pending_sends),
                                             CASE(what_was_sent_arrives_whatever_the_sender_does_next),
                                             CASE(a_late_rank_keeps_little)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
