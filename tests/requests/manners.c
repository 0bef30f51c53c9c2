/* What calls must not cost a program: its terminal, its stack, or waits that it did not ask for. */
#include "common.h"

#include "bcol/copy.h"
#include "bcol/shm/link_tuner.h"
#include "coll/schedule/run.h"
#include "tests/coll/harness/sandbox.h"
#include <errno.h>
#include <sys/syscall.h>
#include <ucontext.h>

/* ---- Stall warnings ---- */

enum { STALLS = 6, STALL_US = 100000 };

static size_t barrier_warnings(void)
{
    size_t count = 0;
    for (const char *at = warnings(); (at = strstr(at, "lmngr: barrier: ")); at++)
        count++;
    return count;
}

static void stall_again_and_again(struct rank *self)
{
    set_option("LMNGR_STALL_WARNING", "0.05");
    lmcoll_team *team = rank_join(self);
    for (int i = 0; i < STALLS; i++) {
        while (self->rank == 0 && barrier_warnings() == 0)
            usleep(1000);
        if (self->rank == 0)
            usleep(STALL_US);
        MUST(i % 2 ? wait_and_free(post_barrier(team)) : lmcoll_barrier(team));
    }
    MUST(lmcoll_team_destroy(team));
}

/* A line from each waiting rank each time would make 66. A node's third takes a stall of 0.8 s, as under heavy load. */
static void a_job_with_a_slow_rank_prints_a_few_lines(void)
{
    capture_warnings();
    job_run(&(struct job){.ranks = 12, .layout.nodes = "6", .limit_s = LIMIT_S}, stall_again_and_again);
    REQUIRE(barrier_warnings() <= 6, "the warnings were:\n%s", warnings());
}

/* ---- The stack ---- */

enum { MOST_STACK = 8 << 10, ROOM = 64 << 10, PAINT = 0xa5 };

static struct {
    lmcoll_team *team;
    const lmcoll_args *args;
    lmngr_status status;
    size_t most;
} fibre;

static void run_fibre(void)
{
    fibre.status = lmcoll_run(fibre.team, fibre.args);
}

static lmngr_status run_on_small_stack(lmcoll_team *team, const lmcoll_args *args)
{
    static unsigned char stack[ROOM];
    static ucontext_t caller, callee;
    fibre.team = team;
    fibre.args = args;
    getcontext(&callee);
    callee.uc_stack = (stack_t){.ss_sp = memset(stack, PAINT, sizeof stack), .ss_size = sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, run_fibre, 0);
    swapcontext(&caller, &callee);
    size_t used = sizeof stack;
    while (stack[sizeof stack - used] == PAINT)
        used--;
    REQUIRE(used <= MOST_STACK, "collective %d of %zu elements used %zu bytes of stack, and gave %s",
            (int)args->collective, args->count, used, lmngr_status_name(fibre.status));
    fibre.most = used > fibre.most ? used : fibre.most;
    return fibre.status;
}

/* Each is the first of its kind, which builds its schedule. Some are behind a request. */
static void call_from_fibre(struct rank *self)
{
    static const size_t lens[] = {8, 3000, 200000};
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < COLLECTIVES * COUNT(lens); i++) {
        const struct shape shape = shape_of_bytes((lmcoll_collective)(i / COUNT(lens)), self->size, lens[i % 3]);
        struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
        trial_fill(trial);
        lmcoll_request *ahead = i % 4 == 3 ? post_barrier(team) : NULL;
        trial_check(trial, run_on_small_stack(team, &trial->args));
        trial_destroy(trial);
        if (ahead)
            MUST(wait_and_free(ahead));
    }
    if (self->rank == 0)
        printf("at most %zu bytes of stack\n", fibre.most);
    MUST(lmcoll_team_destroy(team));
}

static void warn_and_fail_on_fibre(struct rank *self)
{
    set_option("LMNGR_STALL_WARNING", "0.001");
    self->params.timeout_ms = 50;
    lmcoll_team *team = rank_join(self);
    if (self->rank == 1)
        rank_meet(self);
    const lmcoll_args args = {.struct_size = sizeof args, .collective = LMCOLL_BARRIER};
    lmngr_status status = run_on_small_stack(team, &args);
    MUST_FAIL(status == LMNGR_OK ? run_on_small_stack(team, &args) : status, LMNGR_ERR_TIMEOUT, "timeout");
    if (self->rank == 0)
        rank_meet(self);
    printf("at most %zu bytes of stack in a failure\n", fibre.most);
    MUST(lmcoll_team_destroy(team));
}

static void a_blocking_call_fits_a_small_stack(void)
{
    run_on_layouts((struct job){.ranks = 3}, call_from_fibre);
    capture_warnings();
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, warn_and_fail_on_fibre);
}

/* ---- The tuner ---- */

/* Enough for two sets of trials, and the interval between them. */
enum { TUNED_CALLS = 120, TUNED_LEN = 6000, VOTING_CALL = 30 };

static atomic_int *finished;

/* Rank 2 enters each call only when a rank that does not need it has left that call. */
static void come_after_another_has_left(struct rank *self)
{
    const struct shape *shape = self->job->arg;
    int early = shape->collective == LMCOLL_BCAST ? 1 : 0;
    lmcoll_team *team = rank_join(self);
    struct trial *trial = trial_create(shape, self->rank, self->seed, NULL);
    for (int i = 0; i < TUNED_CALLS; i++) {
        if (i == VOTING_CALL)
            MUST(lmcoll_barrier(team));
        if (self->rank == 2)
            await_count(finished, i + 1);
        trial_fill(trial);
        trial_check(trial, lmcoll_run(team, &trial->args));
        *finished += self->rank == early;
    }
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(team));
}

static void the_tuner_adds_no_barrier(void)
{
    const struct shape shapes[] = {shape_of_bytes(LMCOLL_BCAST, 3, TUNED_LEN),
                                   shape_of_bytes(LMCOLL_SCAN, 3, TUNED_LEN)};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        finished = job_share(sizeof *finished);
        job_run(&(struct job){.ranks = 3, .arg = &shapes[i], .limit_s = LIMIT_S}, come_after_another_has_left);
    }
}

/* How a call was run. Among two ranks, algorithms differ in their number of rounds. */
struct variant {
    struct bcol_copying copying;
    int rounds;
};

static bool is_same(const struct variant *a, const struct variant *b)
{
    bool stages = a->copying.single_copy_from == SIZE_MAX;
    return a->rounds == b->rounds && a->copying.streaming == b->copying.streaming &&
           a->copying.single_copy_from == b->copying.single_copy_from &&
           (stages ? a->copying.via_memory == b->copying.via_memory : a->copying.pushed == b->copying.pushed);
}

struct tried {
    size_t variants, single_copies, pushes;
};

/* Looks at what each call was run with. A variant's trials come in a row, so a repeat would make one row longer. */
static struct tried watch_trials(struct rank *self, lmcoll_team *team, lmcoll_collective collective, size_t len)
{
    enum { CALLS = 50 };
    const struct shape shape = shape_of_bytes(collective, self->size, len);
    struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
    struct variant seen[CALLS];
    size_t times[CALLS] = {0};
    struct tried tried = {0};
    for (int call = 0; call < CALLS; call++) {
        MUST(lmcoll_run(team, &trial->args));
        if (!team->engine->trial)
            continue;
        const struct bcol_executor *executor = &team->engine->pipeline.lanes[COLL_NODE_LANE].executor;
        const struct variant *variant = &(struct variant){executor->copying, executor->next_round};
        size_t i = 0;
        while (i < tried.variants && !is_same(&seen[i], variant))
            i++;
        if (times[i]++ > 0)
            continue;
        seen[tried.variants++] = *variant;
        tried.single_copies += variant->copying.single_copy_from != SIZE_MAX;
        tried.pushes += variant->copying.pushed;
    }
    for (size_t i = 0; i < tried.variants; i++)
        REQUIRE(times[i] == times[0] && tried.variants > 1, "%s tries a variant twice, or has only one",
                collective_names[collective]);
    trial_destroy(trial);
    return tried;
}

static void list_variants(struct rank *self)
{
    static const int copying_calls[] = {SYS_process_vm_readv, SYS_process_vm_writev};
    bool denies = self->job->seed == 1, tunes = !getenv("LMNGR_SHM_COPY") && !self->job->layout.nodes;
    if (denies)
        REQUIRE(sandbox_filter(copying_calls, COUNT(copying_calls), SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW, 0) ==
                    0,
                "cannot deny single copy");
    lmcoll_team *team = rank_join(self);
    REQUIRE(watch_trials(self, team, LMCOLL_ALLGATHER, 4096).variants == 0, "a short call had trials");
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_EXSCAN; collective++) {
        struct tried tried = watch_trials(self, team, collective, TUNED_LEN);
        REQUIRE(tunes || tried.variants == 0, "%s had trials with no choice", collective_names[collective]);
        REQUIRE(!denies || tried.single_copies == 0, "%s tried a denied single copy", collective_names[collective]);
        REQUIRE(collective != LMCOLL_SCAN || tried.pushes == 0, "operands were to be pushed");
        REQUIRE(collective != LMCOLL_ALLREDUCE || !tunes || tried.variants > 1, "an allreduce had no trials");
    }
    MUST(lmcoll_team_destroy(team));
}

static void the_tuner_tries_only_variants_that_differ(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, list_variants);
    job_run(&(struct job){.ranks = 2, .seed = 1, .limit_s = LIMIT_S}, list_variants);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .limit_s = LIMIT_S}, list_variants);
    set_option("LMNGR_SHM_COPY", "staged");
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, list_variants);
}

/* ---- Links that tune themselves ---- */

/* The root offers more room than is sent, in another class of length, so the team's tuner could not count these calls.
 */
static void gather_with_room(struct rank *self)
{
    enum { LEN = 100000, ROOM = 3 * LEN, CALLS = 40 };
    static uint8_t in[ROOM], out[2][ROOM];
    lmcoll_team *team = rank_join(self);
    const lmcoll_args args = {sizeof args, LMCOLL_GATHER, 0, in, out, .count = self->rank == 0 ? ROOM : LEN};
    unsigned wished = 0;
    uint64_t wishes = 0;
    for (uint64_t call = 0; call < CALLS; call++) {
        bytes_fill(call, in, LEN);
        MUST(lmcoll_run(team, &args));
        REQUIRE(self->rank == 1 || memcmp(in, out[1], LEN) == 0, "call %d brought wrong bytes", (int)call);
        MUST(lmcoll_barrier(team));
        const struct shm_link *link = (struct shm_link *)team->routes.to[!self->rank].link;
        wishes = self->rank == 0 ? link->in.ack->wishes : 0;
        wished |= 1U << (wishes ? wishes >> __builtin_ctzll(wishes) / 4 * 4 & 7 : 0);
    }
    unsigned all = (1U << SHM_TRANSFERS) - 1 - (BCOL_HAS_STREAMING ? 0 : 1U << SHM_BY_MEMORY);
    bool tunes = self->rank == 0 && !getenv("LMNGR_SHM_COPY");
    REQUIRE(wished == (tunes ? all : 1U << SHM_AS_HINTED) && (wishes != 0) == tunes, "the ways %#x were asked for",
            wished);
    MUST(lmcoll_team_destroy(team));
}

static void a_link_tries_every_way_and_keeps_one(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, gather_with_room);
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, gather_with_room);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(a_link_tries_every_way_and_keeps_one),
                                             CASE(a_job_with_a_slow_rank_prints_a_few_lines),
                                             CASE(a_blocking_call_fits_a_small_stack), CASE(the_tuner_adds_no_barrier),
                                             CASE(the_tuner_tries_only_variants_that_differ)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
