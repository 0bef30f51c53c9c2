/* The progress thread, and the program's own threads on one team. */
#include "common.h"

#include <glob.h>
#include <pthread.h>

static bool has_thread(void)
{
    glob_t found;
    REQUIRE(glob("/proc/self/task/*/comm", 0, NULL, &found) == 0, "cannot list the threads");
    bool has = false;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(found.gl_pathv[i], "r");
        if (!file)
            continue;
        has |= fgets(name, sizeof name, file) && strcmp(name, "lmngr-progress\n") == 0;
        fclose(file);
    }
    globfree(&found);
    return has;
}

static struct {
    pthread_t id;
    atomic_int ends;
} mover;

static void note_end(void *arg, lmngr_status status)
{
    (void)arg;
    MUST(status);
    mover.id = pthread_self();
    mover.ends++;
}

/* Rank 0 starts first, and makes no call until its request has finished. */
static void leave_to_thread(struct rank *self, lmcoll_team *team)
{
    const struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, LONG_LEN);
    struct posted posted = {trial_create(&shape, self->rank, self->seed, NULL), NULL};
    trial_fill(posted.trial);
    MUST(lmcoll_request_create(team, &posted.trial->args, &posted.request));
    MUST(lmcoll_request_notify(posted.request, note_end, NULL));
    mover.ends = 0;
    if (self->rank != 0)
        rank_meet(self);
    MUST(lmcoll_request_start(posted.request));
    if (self->rank == 0)
        rank_meet(self);
    await_count(&mover.ends, 1);
    REQUIRE(self->rank != 0 || !pthread_equal(mover.id, pthread_self()), "the program's thread moved it");
    finish_trial(posted);
}

static double cpu_seconds_of(pthread_t thread)
{
    clockid_t clock;
    struct timespec used;
    REQUIRE(pthread_getcpuclockid(thread, &clock) == 0 && clock_gettime(clock, &used) == 0, "cannot read a clock");
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

/* Until it has used not a nanosecond in a while, which one that naps never manages. */
static void await_idle_thread(void)
{
    double before;
    do {
        before = cpu_seconds_of(mover.id);
        usleep(30000);
    } while (cpu_seconds_of(mover.id) > before);
}

static void compute_meanwhile(struct rank *self)
{
    if (self->rank == 0)
        self->params.flags = LMCOLL_TEAM_PROGRESS_THREAD;
    else
        set_option("LMNGR_PROGRESS_THREAD", "1");
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    lmcoll_team *world = post_team(self, NULL, &meeting);
    leave_to_thread(self, world);
    if (self->rank == 0)
        await_idle_thread();
    lmcoll_team *team = post_team(self, world, &meeting);
    MUST(lmcoll_team_destroy(world));
    leave_to_thread(self, team);
    REQUIRE(has_thread(), "the thread has no name");
    MUST(lmcoll_team_destroy(team));
    while (has_thread())
        usleep(1000);
}

static void the_thread_makes_teams_and_finishes_requests_and_then_sleeps(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, compute_meanwhile);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .limit_s = LIMIT_S}, compute_meanwhile);
}

static void refuse_thread(struct rank *self)
{
    set_option("LMNGR_PROGRESS_THREAD", "1");
    self->params.flags = LMCOLL_TEAM_NO_THREAD;
    lmcoll_team *without = rank_join(self);
    rank_meet(self);
    REQUIRE(!has_thread(), "there is a thread");
    self->params.flags = 0;
    lmcoll_team *with = rank_join(self);
    if (self->rank != 0)
        rank_meet(self);
    lmcoll_request *request = post_barrier(without);
    if (self->rank == 0)
        rank_meet(self);
    leave_to_thread(self, with);
    if (self->rank == 0)
        MUST_FAIL(lmcoll_request_free(request), LMNGR_ERR_STATE, "in flight");
    MUST(wait_and_free(request));
    MUST(lmcoll_team_destroy(with));
    MUST(lmcoll_team_destroy(without));
}

static void another_teams_thread_leaves_a_team_with_no_thread_alone(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, refuse_thread);
}

/* Both threads move the creation, and the blocking call often ends up on the path that has no queue. */
static void race_with_thread(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_PROGRESS_THREAD;
    struct meeting meeting;
    meeting_open(&meeting, self, 1);
    lmcoll_team *world = post_team(self, NULL, &meeting);
    MUST(lmcoll_barrier(world));
    for (int i = 0; i < 30; i++) {
        lmcoll_team *team = post_team(self, world, &meeting);
        usleep((useconds_t)draw(&self->seed, 300));
        MUST(lmcoll_barrier(team));
        MUST(lmcoll_team_destroy(team));
    }
    run_mix(self, world, 15, 100000);
}

static void the_program_and_the_thread_share_the_work(void)
{
    job_run(&(struct job){.ranks = 2, .seed = 1, .limit_s = LIMIT_S}, race_with_thread);
    job_run(&(struct job){.ranks = 3, .seed = 2, .layout.nodes = "2,1", .limit_s = LIMIT_S}, race_with_thread);
}

enum { WORKERS = 3, REQUESTS = 48 };

struct crew {
    struct rank *self;
    lmcoll_team *team;
    struct posted posted[REQUESTS];
    atomic_int started, hired;
};

static void exchange(const struct crew *crew, int tag, int number)
{
    int rank = crew->self->rank, size = crew->self->size, out[] = {rank, tag, number}, in[3];
    lmcoll_request *send, *receive;
    MUST(lmcoll_post_recv(crew->team, in, sizeof in, LMCOLL_ANY_RANK, tag, &receive));
    MUST(lmcoll_post_send(crew->team, out, sizeof out, (rank + 1) % size, tag, &send));
    MUST(wait_and_free(send));
    MUST(wait_and_free(receive));
    REQUIRE(in[0] == (rank + size - 1) % size && in[1] == tag && in[2] == number, "got %d %d %d", in[0], in[1], in[2]);
}

/* Each worker finishes its share of the collectives in a way of its own, and sends messages under a tag of its own. */
static void *work(void *arg)
{
    struct crew *crew = arg;
    int number = crew->hired++;
    current_rank = crew->self->rank;
    for (int i = number; i < REQUESTS; i += WORKERS) {
        await_count(&crew->started, i + 1);
        lmcoll_request *request = crew->posted[i].request;
        while (number == 1 && lmcoll_request_test(request) == LMNGR_PENDING)
            usleep(20);
        while (number == 2 && lmcoll_request_wait_for(request, 1) == LMNGR_PENDING)
            lmcoll_progress();
        finish_trial(crew->posted[i]);
        exchange(crew, number, i);
    }
    return NULL;
}

static void share_a_team(struct rank *self)
{
    self->params.flags = LMCOLL_TEAM_TAGGED | (self->rank == 1 ? LMCOLL_TEAM_PROGRESS_THREAD : 0);
    struct crew crew = {.self = self, .team = rank_join(self)};
    pthread_t threads[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, work, &crew) == 0, "cannot start a thread");
    for (int i = 0; i < REQUESTS; i++) {
        crew.posted[i] = post_trial(crew.team, self, (lmcoll_collective)(i % COLLECTIVES), (size_t)i * (size_t)i * 20);
        crew.started++;
        const struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, 8);
        if (i % 5 == 0)
            trial_run(crew.team, &shape, self->rank, 2);
    }
    for (int i = 0; i < WORKERS; i++)
        pthread_join(threads[i], NULL);
    MUST(lmcoll_team_destroy(crew.team));
}

static void threads_use_one_teams_requests_at_once(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, share_a_team);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .limit_s = LIMIT_S}, share_a_team);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(the_thread_makes_teams_and_finishes_requests_and_then_sleeps),
                                             CASE(another_teams_thread_leaves_a_team_with_no_thread_alone),
                                             CASE(the_program_and_the_thread_share_the_work),
                                             CASE(threads_use_one_teams_requests_at_once)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
