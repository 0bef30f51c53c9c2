/* What calls must not cost a program: its terminal, its stack, or waits that it did not ask for. */
#include "common.h"

#include "bcol/copy.h"
#include "bcol/shm/tuner.h"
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
enum { TUNED_CALLS = 120, TUNED_LEN = 6000 };

static atomic_int *finished;

/* Rank 2 enters each call only when a rank that does not need it has left that call. */
static void come_after_another_has_left(struct rank *self)
{
    const struct shape *shape = self->job->arg;
    int early = shape->collective == LMCOLL_BCAST ? 1 : 0;
    lmcoll_team *team = rank_join(self);
    struct trial *trial = trial_create(shape, self->rank, self->seed, NULL);
    for (int i = 0; i < TUNED_CALLS; i++) {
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

/* What rank 0 asks rank 1 for. A test uses one class of length, so at most one wish is set. */
static unsigned present_wish(const lmcoll_team *team)
{
    const struct shm_link *link = (struct shm_link *)team->routes.to[1].link;
    const struct shm_wishes *wishes = (void *)(link->in.ack + 1);
    uint32_t word = 0;
    for (size_t i = 0; i < SHM_WISH_WORDS; i++)
        word |= wishes->words[i];
    return word ? word >> __builtin_ctz(word) / 4 * 4 & 15 : 0;
}

enum { IS_TRIAL = 8, WAYS_LEN = 12000, CALLS_UNTIL_CHOSEN = 200 };

/* Rank 0 receives in every collective. The job's seed says whether single copy is denied. */
static void try_ways(struct rank *self)
{
    static const int copying_calls[] = {SYS_process_vm_readv, SYS_process_vm_writev};
    bool denies = self->job->seed == 1, tunes = !getenv("LMNGR_SHM_COPY");
    if (denies)
        REQUIRE(sandbox_filter(copying_calls, COUNT(copying_calls), SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW, 0) ==
                    0,
                "cannot deny single copy");
    lmcoll_team *world = rank_join(self);
    struct shape shape = *(const struct shape *)self->job->arg;
    struct trial *trial = trial_create(&shape, self->rank, self->seed, NULL);
    unsigned tried = 0, chosen = SHM_UNTUNED;
    for (int call = 0; call < CALLS_UNTIL_CHOSEN; call++) {
        trial_fill(trial);
        trial_check(trial, lmcoll_run(world, &trial->args));
        unsigned wish = self->rank == 0 ? present_wish(world) : 0;
        tried |= wish & IS_TRIAL ? 1U << wish % IS_TRIAL : 0;
        chosen = wish & IS_TRIAL || wish == SHM_UNTUNED ? chosen : wish;
        REQUIRE(!denies || chosen < SHM_BY_PULL, "a denied single copy was chosen");
        MUST(lmcoll_barrier(world));
    }
    /* Whether pushing is worth a trial depends on the times. */
    unsigned always =
        1U << SHM_BY_STAGING | 1U << SHM_BY_HALVES | BCOL_HAS_STREAMING << SHM_BY_MEMORY | 1U << SHM_BY_PULL;
    unsigned maybe = shape.collective == LMCOLL_REDUCE ? 0 : 1U << SHM_BY_PUSH;
    REQUIRE(self->rank == 1 || (tunes ? (tried & ~maybe) == always && chosen != SHM_UNTUNED : tried + chosen == 0),
            "%s tried the ways %#x and chose %u", collective_names[shape.collective], tried, chosen);
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(world));
}

static void a_link_tries_every_way_and_keeps_one(void)
{
    const lmcoll_collective collectives[] = {LMCOLL_BCAST,   LMCOLL_REDUCE,    LMCOLL_ALLREDUCE, LMCOLL_GATHER,
                                             LMCOLL_SCATTER, LMCOLL_ALLGATHER, LMCOLL_ALLTOALL};
    struct shape shape;
    for (size_t i = 0; i < COUNT(collectives); i++) {
        shape = shape_of_bytes(collectives[i], 2, WAYS_LEN);
        shape.root = collectives[i] == LMCOLL_BCAST || collectives[i] == LMCOLL_SCATTER;
        job_run(&(struct job){.ranks = 2, .arg = &shape, .limit_s = LIMIT_S}, try_ways);
    }
    job_run(&(struct job){.ranks = 2, .arg = &shape, .seed = 1, .limit_s = LIMIT_S}, try_ways);
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2, .arg = &shape, .limit_s = LIMIT_S}, try_ways);
}

/* The root offers more room than is sent, in another class of length. */
static void gather_with_room(struct rank *self)
{
    enum { LEN = 100000, ROOM = 3 * LEN, CALLS = 40 };
    static uint8_t in[ROOM], out[2][ROOM];
    lmcoll_team *team = rank_join(self);
    const lmcoll_args args = {sizeof args, LMCOLL_GATHER, 0, in, out, .count = self->rank == 0 ? ROOM : LEN};
    for (uint64_t call = 0; call < CALLS; call++) {
        bytes_fill(call, in, LEN);
        MUST(lmcoll_run(team, &args));
        REQUIRE(self->rank == 1 || memcmp(in, out[1], LEN) == 0, "call %d brought wrong bytes", (int)call);
        MUST(lmcoll_barrier(team));
    }
    REQUIRE(self->rank == 1 || (present_wish(team) != SHM_UNTUNED && present_wish(team) < IS_TRIAL),
            "no way was chosen");
    MUST(lmcoll_team_destroy(team));
}

static void the_length_that_is_sent_gives_the_class(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, gather_with_room);
}

/* ---- Swapped buffers ---- */

static const struct shm_swapping *swapping_with(const lmcoll_team *team, int peer)
{
    return &((const struct shm_link *)team->routes.to[peer].link)->swapping;
}

/* Broadcasts of seeded lengths from seeded roots, in runs that drain one end's buffers. */
static void swap_buffers(struct rank *self)
{
    enum { CALLS = 600, LONGEST = 5 * SHM_SWAP_BYTES };
    static uint8_t data[LONGEST], right[LONGEST];
    lmcoll_team *team = rank_join(self);
    uint64_t state = 12345;
    int root = 0;
    for (uint64_t call = 0; call < CALLS; call++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        size_t len = 1 + (state >> 20) % (LONGEST >> (state >> 60) % 11);
        root ^= call >= 20 && (state >> 50) % 3 == 0;
        bytes_fill(call, right, len);
        bytes_fill(self->rank == root ? call : ~call, data, len);
        MUST(lmcoll_run(team, &(lmcoll_args){sizeof(lmcoll_args), LMCOLL_BCAST, root, NULL, data, .count = len}));
        REQUIRE(memcmp(data, right, len) == 0, "call %d of %zu bytes brought wrong ones", (int)call, len);
        REQUIRE(call != 19 || swapping_with(team, !self->rank)->made == 0, "traffic one way made buffers to swap");
    }
    MUST(lmcoll_barrier(team));
    const struct shm_swapping *swapping = swapping_with(team, !self->rank);
    uint64_t counts[] = {swapping->made, swapping->held};
    MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, counts, 2, LMCOLL_UINT64, LMCOLL_SUM));
    REQUIRE(counts[0] > 0 && counts[0] == counts[1], "%d buffers were made, and %d are held", (int)counts[0],
            (int)counts[1]);
    MUST(lmcoll_team_destroy(team));
}

static void swapped_buffers_are_neither_lost_nor_shared(void)
{
    job_run(&(struct job){.ranks = 2, .limit_s = LIMIT_S}, swap_buffers);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(a_link_tries_every_way_and_keeps_one),    CASE(a_job_with_a_slow_rank_prints_a_few_lines),
        CASE(a_blocking_call_fits_a_small_stack),      CASE(the_tuner_adds_no_barrier),
        CASE(the_length_that_is_sent_gives_the_class), CASE(swapped_buffers_are_neither_lost_nor_shared)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
