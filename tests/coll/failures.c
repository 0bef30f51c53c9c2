/* A dead or late rank becomes an error or a warning that names it. */
#include "harness/cases.h"
#include "harness/usage.h"

#include <lmngr/mpool.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

/* The promise is 2 s; the rest allows for a loaded machine. */
enum { LONGEST_DELAY_S = 45 };

static struct death {
    int victim;
    double kill_after;
    atomic_int ready;
    _Atomic double ready_at, killed_at;
    double delays[MOST_RANKS];
} * death;

static void kill_when_due(const struct job *job, const pid_t *pids)
{
    if (death->ready < job->ranks || death->killed_at > 0 || seconds_now() < death->ready_at + death->kill_after)
        return;
    REQUIRE(pids[death->victim] > 0, "rank %d ended before it was killed", death->victim);
    death->killed_at = seconds_now();
    kill(pids[death->victim], SIGKILL);
}

/* What has no name cannot outlive the processes that map it. */
static void require_nameless_memory(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps, "cannot read the mappings");
    for (char line[1024]; fgets(line, sizeof line, maps);)
        REQUIRE(!strstr(line, " rw-s ") || strstr(line, "/memfd:") || strstr(line, "/dev/zero (deleted)"),
                "shared memory has a name: %s", line);
    fclose(maps);
}

static lmngr_status run_either_way(struct rank *self, lmcoll_team *team, const lmcoll_args *args)
{
    if (one_in(&self->seed, 2))
        return lmcoll_run(team, args);
    lmcoll_request *request;
    MUST(lmcoll_post(team, args, &request));
    lmngr_status status = LMNGR_PENDING;
    for (bool polls = one_in(&self->seed, 4); polls && status == LMNGR_PENDING; usleep(10))
        status = lmcoll_request_test(request);
    status = lmcoll_request_wait(request);
    MUST(lmcoll_request_free(request));
    return status;
}

/* Whatever succeeds must be right, even while a rank is dying. */
static lmngr_status run_until_failure(struct mix *mix)
{
    struct rank *self = mix->self;
    lmngr_status status = LMNGR_OK;
    while (status == LMNGR_OK) {
        struct shape shape =
            shape_draw((lmcoll_collective)draw(&mix->seed, COLLECTIVES), self->size, mix->most_bytes, &mix->seed);
        struct trial *trial = trial_create(&shape, self->rank, self->seed, mix->allocator);
        for (size_t passes = 1 + draw(&mix->seed, 12); passes > 0 && status == LMNGR_OK; passes--) {
            trial_fill(trial);
            status = run_either_way(self, mix->teams[0].team, &trial->args);
            if (status == LMNGR_OK)
                trial_check(trial, status);
        }
        trial_destroy(trial);
    }
    return status;
}

static void run_until_a_death(struct rank *self)
{
    struct usage before = usage_now();
    struct mix mix;
    uint64_t seed = self->job->seed;
    mix_open(&mix, self, rank_join(self), one_in(&seed, 3) ? 4 * KIB : 2 * MIB, one_in(&seed, 2));
    require_nameless_memory();
    death->ready_at = seconds_now();
    death->ready++;
    lmngr_status status = run_until_failure(&mix);
    double delay = death->delays[self->rank] = seconds_now() - death->killed_at;
    char words[32];
    snprintf(words, sizeof words, "rank %d died", death->victim);
    MUST_FAIL(status, LMNGR_ERR_PEER, words);
    REQUIRE(delay < LONGEST_DELAY_S, "the error came after %.1f s", delay);
    MUST_FAIL(lmcoll_barrier(mix.teams[0].team), LMNGR_ERR_PEER, words);
    mix_close(&mix);
    usage_require_released(&before);
}

/* DEATHS asks for a longer run. */
static void every_survivor_names_a_rank_killed_at_any_point(void)
{
    static const char *const copies[] = {"auto", "staged", "single"};
    const char *more = getenv("DEATHS");
    uint64_t deaths = more ? strtoull(more, NULL, 10) : 18;
    double longest = 0;
    death = job_share(sizeof *death);
    for (uint64_t number = 1; number <= deaths; number++) {
        uint64_t seed = ~number;
        struct job job = {.ranks = 2 + (int)draw(&seed, 5), .seed = number, .watch = kill_when_due};
        job.layout.binding = one_in(&seed, 3) ? BIND_SCATTERED : BIND_NONE;
        *death =
            (struct death){.victim = (int)draw(&seed, (size_t)job.ranks), .kill_after = (double)draw(&seed, 40) / 1e3};
        job.may_die = UINT64_C(1) << death->victim;
        set_option("LMNGR_SHM_COPY", PICK(&seed, copies));
        job_run(&job, run_until_a_death);
        for (int rank = 0; rank < job.ranks; rank++)
            longest = death->delays[rank] > longest ? death->delays[rank] : longest;
    }
    printf("the longest delay over %llu deaths was %.2f s\n", (unsigned long long)deaths, longest);
}

static void lose_a_rank_of_some_teams(struct rank *self)
{
    static const int with[] = {3, 0, 2}, without[] = {2, 1, 0};
    lmcoll_team *world = rank_join(self);
    lmcoll_team *hit = self->rank != 1 ? rank_subteam(self, world, with, 3) : NULL;
    if (self->rank == 3)
        raise(SIGKILL);
    lmcoll_team *spared = rank_subteam(self, world, without, 3);
    if (hit) {
        MUST_FAIL(lmcoll_barrier(hit), LMNGR_ERR_PEER, "barrier: rank 0 died");
        MUST(lmcoll_team_destroy(hit));
    }
    MUST_FAIL(lmcoll_barrier(world), LMNGR_ERR_PEER, "barrier: rank 3 died");
    MUST(lmcoll_team_destroy(world));
    run_each(spared, 2 - self->rank, 3, 50000, 1);
    MUST(lmcoll_team_destroy(spared));
}

static void a_death_fails_only_the_teams_that_had_the_rank(void)
{
    job_run(&(struct job){.ranks = 4, .may_die = 1 << 3}, lose_a_rank_of_some_teams);
}

static void die_after_own_part(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    if (self->rank == 1)
        usleep(350000);
    trial_run(team, self->job->arg, self->rank, 1);
    if (self->rank == 2)
        raise(SIGKILL);
    MUST(lmcoll_team_destroy(team));
}

static void a_rank_that_has_done_its_part_is_not_missed(void)
{
    const struct shape shapes[] = {shape_of_bytes(LMCOLL_REDUCE, 3, 100), shape_of_bytes(LMCOLL_REDUCE, 3, 6000),
                                   shape_of_bytes(LMCOLL_GATHER, 3, 6000)};
    for (size_t i = 0; i < COUNT(shapes); i++)
        job_run(&(struct job){.ranks = 3, .may_die = 1 << 2, .arg = &shapes[i]}, die_after_own_part);
}

static void destroy_with_unread_messages(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    char data[1000] = "";
    if (self->rank == 0)
        MUST(lmcoll_bcast(team, data, sizeof data, 0));
    rank_meet(self);
    if (self->rank == 1)
        raise(SIGKILL);
    MUST(lmcoll_team_destroy(team));
}

static void destroy_does_not_wait_for_the_dead(void)
{
    job_run(&(struct job){.ranks = 2, .may_die = 1 << 1, .limit_s = 60}, destroy_with_unread_messages);
}

enum { TIMEOUT_MS = 150 };

/* Rank 2 comes only after the others have given up and have taken their buffers back. */
static void time_out(struct rank *self)
{
    if (!getenv("LMNGR_TIMEOUT"))
        self->params.timeout_ms = TIMEOUT_MS;
    lmcoll_team *team = rank_join(self);
    struct trial *trial = trial_create(self->job->arg, self->rank, self->seed, NULL);
    trial_fill(trial);
    double start = seconds_now();
    if (self->rank != 2) {
        MUST_FAIL(run_either_way(self, team, &trial->args), LMNGR_ERR_TIMEOUT, "timeout");
        REQUIRE(strstr(lmngr_last_error(), collective_names[trial->shape.collective]), "%s", lmngr_last_error());
        REQUIRE(strstr(lmngr_last_error(), "gave up") || seconds_now() - start >= TIMEOUT_MS / 1e3, "gave up early");
        trial_spoil(trial);
        memcpy(trial->recv.wanted, trial->recv.memory, trial->recv.len);
    }
    rank_meet(self);
    if (self->rank == 2) {
        lmngr_status status = lmcoll_run(team, &trial->args);
        if (status == LMNGR_OK)
            trial_check(trial, status);
    }
    MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_TIMEOUT, "");
    rank_meet(self);
    REQUIRE(self->rank == 2 || memcmp(trial->recv.wanted, trial->recv.memory, trial->recv.len) == 0,
            "a buffer was written after its call had failed");
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(team));
}

static void a_timeout_fails_the_team_and_frees_the_buffers(void)
{
    const struct shape shapes[] = {shape_of_bytes(LMCOLL_BARRIER, 3, 0), shape_of_bytes(LMCOLL_ALLREDUCE, 3, 1000),
                                   shape_of_bytes(LMCOLL_ALLGATHER, 3, 30000),
                                   shape_of_bytes(LMCOLL_ALLTOALL, 3, 500000)};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        set_option("LMNGR_TIMEOUT", i == 1 ? "0.15" : NULL);
        job_run(&(struct job){.ranks = 3, .seed = i, .arg = &shapes[i]}, time_out);
    }
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .arg = &shapes[1]}, time_out);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "1", .arg = &shapes[3]}, time_out);
}

static bool slows_next_push;

ssize_t process_vm_writev(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                          unsigned long riovcnt, unsigned long flags)
{
    if (slows_next_push)
        usleep(3 * TIMEOUT_MS * 1000);
    slows_next_push = false;
    return syscall(SYS_process_vm_writev, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

/* Rank 0 gives up while rank 1 is writing the first of several slices into its buffer. */
static void time_out_during_push(struct rank *self)
{
    static char in[2 * MIB], out[2][sizeof in];
    self->params.timeout_ms = self->rank == 0 ? TIMEOUT_MS : 0;
    lmcoll_team *team = rank_join(self);
    const lmcoll_args args = {sizeof args, LMCOLL_GATHER, 0, memset(in, 1, sizeof in), out, .count = sizeof in};
    lmcoll_request *request = NULL;
    if (self->rank == 1)
        MUST(lmcoll_post(team, &args, &request));
    rank_meet(self);
    if (self->rank == 0) {
        MUST(lmcoll_post(team, &args, &request));
        MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_TIMEOUT, "rank 1");
    }
    for (slows_next_push = self->rank == 1; slows_next_push && lmcoll_request_test(request) == LMNGR_PENDING;)
        usleep(100);
    memset(out, 0, sizeof out);
    rank_meet(self);
    MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_TIMEOUT, "");
    rank_meet(self);
    REQUIRE(!memchr(out, 1, sizeof out), "a peer wrote to the buffer after the call had failed");
    MUST(lmcoll_request_free(request));
    MUST(lmcoll_team_destroy(team));
}

static void a_push_ends_when_its_receiver_gives_up(void)
{
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2, .limit_s = 60}, time_out_during_push);
}

static atomic_bool *has_timed_out;

/* Only once: a later SIGCONT could cancel the stop that LeakSanitizer waits for at exit. */
static void resume_after_timeout(const struct job *job, const pid_t *pids)
{
    (void)job;
    siginfo_t stopped = {0};
    if (*has_timed_out && pids[0] && waitid(P_PID, (id_t)pids[0], &stopped, WSTOPPED | WNOHANG) == 0 && stopped.si_pid)
        kill(pids[0], SIGCONT);
}

/* To map a shared buffer, its receiver must ask the owner, which cannot answer while it is stopped. */
static void offer_and_stop(struct rank *self)
{
    enum { LEN = 100000 };
    self->params.timeout_ms = self->rank == 1 ? TIMEOUT_MS : 0;
    struct mix mix;
    mix_open(&mix, self, rank_join(self), 0, true);
    lmcoll_team *team = mix.teams[0].team;
    void *data;
    MUST(lmngr_mem_alloc(mix.allocator, LEN, 0, &data));
    lmcoll_request *request = NULL;
    if (self->rank == 0)
        MUST(
            lmcoll_post(team, &(lmcoll_args){sizeof(lmcoll_args), LMCOLL_BCAST, .recv = data, .count = LEN}, &request));
    rank_meet(self);
    if (request) {
        raise(SIGSTOP);
        lmcoll_request_wait(request);
        MUST(lmcoll_request_free(request));
    } else {
        usleep(100000);
        lmngr_status status = lmcoll_bcast(team, data, LEN, 0);
        MUST_FAIL(status == LMNGR_OK ? lmcoll_barrier(team) : status, LMNGR_ERR_TIMEOUT, "rank 0");
        *has_timed_out = true;
    }
    MUST(lmngr_mem_free(mix.allocator, data));
    mix_close(&mix);
}

static void a_stopped_rank_cannot_hold_a_peer_past_its_timeout(void)
{
    has_timed_out = job_share(sizeof *has_timed_out);
    job_run(&(struct job){.ranks = 2, .limit_s = 60, .watch = resume_after_timeout}, offer_and_stop);
}

static int warnings;

static void come_late(void)
{
    while (lseek(warnings, 0, SEEK_END) == 0)
        usleep(1000);
    usleep(250000);
}

/* Ranks 1 and 3 are late, and rank 2 is not. Only rank 0 has the warning on. */
static void stall(struct rank *self)
{
    set_option("LMNGR_STALL_WARNING", self->rank == 0 ? "0.05" : "0");
    lmcoll_team *team = rank_join(self);
    struct trial *trial = trial_create(self->job->arg, self->rank, self->seed, NULL);
    trial_fill(trial);
    lmcoll_request *request = NULL;
    if (self->rank == 2)
        MUST(lmcoll_post(team, &trial->args, &request));
    rank_meet(self);
    if (self->rank % 2 == 1)
        come_late();
    int standard_error = dup(STDERR_FILENO);
    dup2(warnings, STDERR_FILENO);
    lmngr_status status = request ? lmcoll_request_wait(request) : lmcoll_run(team, &trial->args);
    dup2(standard_error, STDERR_FILENO);
    trial_check(trial, status);
    if (request)
        MUST(lmcoll_request_free(request));
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(team));
}

static void require_one_warning(struct shape shape, const char *nodes)
{
    warnings = memfd_create("warnings", 0);
    job_run(&(struct job){.ranks = 4, .layout.nodes = nodes, .arg = &shape, .limit_s = 60}, stall);
    char text[1024] = "", start[64];
    ssize_t len = pread(warnings, text, sizeof text - 1, 0);
    snprintf(start, sizeof start, "lmngr: %s: rank 0 of 4 has waited", collective_names[shape.collective]);
    REQUIRE(len > 0 && strstr(text, start) == text && strstr(text, "for ranks 1, 3,") &&
                strchr(text, '\n') == text + len - 1,
            "the warnings were: %s", text);
    close(warnings);
}

static void a_stall_is_reported_once_and_the_wait_goes_on(void)
{
    require_one_warning(shape_of_bytes(LMCOLL_BARRIER, 4, 0), NULL);
    require_one_warning(shape_of_bytes(LMCOLL_REDUCE, 4, 4200), NULL);
    require_one_warning(shape_of_bytes(LMCOLL_GATHER, 4, 100), "1");
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(every_survivor_names_a_rank_killed_at_any_point),    CASE(a_death_fails_only_the_teams_that_had_the_rank),
        CASE(a_rank_that_has_done_its_part_is_not_missed),        CASE(destroy_does_not_wait_for_the_dead),
        CASE(a_timeout_fails_the_team_and_frees_the_buffers),     CASE(a_push_ends_when_its_receiver_gives_up),
        CASE(a_stopped_rank_cannot_hold_a_peer_past_its_timeout), CASE(a_stall_is_reported_once_and_the_wait_goes_on)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
