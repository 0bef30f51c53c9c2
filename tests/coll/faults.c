/* Each allocation, system call and host callback fails in turn on one rank. Ranks agree, and nothing leaks. */
#include "harness/cases.h"
#include "harness/sandbox.h"
#include "harness/usage.h"

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

enum fault { ALLOCATION, SYSTEM_CALL, CALLBACK };
enum { VICTIM = 1 };

static enum fault kind;
static atomic_long countdown, live_allocations;

static bool strikes(enum fault fault)
{
    return fault == kind && !inside_wire && countdown > 0 && --countdown == 0;
}

/* ---- Allocations: these replace the C library's, for the whole process ---- */

void *__libc_memalign(size_t alignment, size_t size);
void *__libc_realloc(void *ptr, size_t size);
void __libc_free(void *ptr);

void *aligned_alloc(size_t alignment, size_t size)
{
    if (strikes(ALLOCATION)) {
        errno = ENOMEM;
        return NULL;
    }
    live_allocations += !inside_wire;
    return __libc_memalign(alignment, size);
}

void *malloc(size_t size)
{
    return aligned_alloc(_Alignof(max_align_t), size);
}

void *calloc(size_t nmemb, size_t size)
{
    void *memory = aligned_alloc(_Alignof(max_align_t), nmemb * size);
    return memory ? memset(memory, 0, nmemb * size) : NULL;
}

int posix_memalign(void **memptr, size_t alignment, size_t size)
{
    return (*memptr = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}

void *realloc(void *ptr, size_t size)
{
    return !ptr ? malloc(size) : strikes(ALLOCATION) ? NULL : __libc_realloc(ptr, size);
}

void free(void *ptr)
{
    live_allocations -= ptr && !inside_wire;
    __libc_free(ptr);
}

/* ---- System calls: the kernel asks a thread that the filter does not bind about each one ---- */

static atomic_int listener = -1;

static void *judge_calls(void *unused)
{
    while (listener < 0)
        usleep(100);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0)
            continue;
        bool fails = strikes(SYSTEM_CALL);
        struct seccomp_notif_resp verdict = {
            .id = call.id, .error = fails ? -ENOMEM : 0, .flags = fails ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &verdict);
    }
    return unused;
}

static void intercept_system_calls(void)
{
    /* brk() gives an address even if it fails, so the C library would take an error number for one. */
    static const int cannot_fail[] = {
        SYS_brk,           SYS_close,  SYS_munmap,   SYS_futex,      SYS_sched_yield,    SYS_clock_nanosleep,
        SYS_clock_gettime, SYS_exit,   SYS_getpid,   SYS_exit_group, SYS_rt_sigprocmask, SYS_rt_sigaction,
        SYS_geteuid,       SYS_gettid, SYS_shutdown, SYS_rseq,       SYS_set_robust_list};
    pthread_t judge;
    REQUIRE(pthread_create(&judge, NULL, judge_calls, NULL) == 0, "cannot start a thread");
    listener = sandbox_filter(cannot_fail, COUNT(cannot_fail), SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF,
                              SECCOMP_FILTER_FLAG_NEW_LISTENER);
}

/* ---- The host's callbacks ---- */

static lmcoll_bootstrap real_bootstrap;
static lmcoll_p2p real_p2p;

static lmngr_status gather_or_fail(void *arg, const void *send, void *recv, size_t len, void **request)
{
    return strikes(CALLBACK) ? LMNGR_ERR_SYSTEM : real_bootstrap.allgather_start(arg, send, recv, len, request);
}

static lmngr_status send_or_fail(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags,
                                 void **request)
{
    return strikes(CALLBACK) ? LMNGR_ERR_SYSTEM : real_p2p.send(arg, peer, tag, data, len, flags, request);
}

/* ---- The sweeps ---- */

struct outcome {
    bool struck;
    lmngr_status status;
    char text[128]; /* the transports, or the start of the error */
};

/* Returns whether the fault struck, and is over when it returns. */
typedef bool attempt(struct rank *self, long number);

static bool agree(struct rank *self, lmngr_status status, lmcoll_team *team)
{
    struct outcome own = {atomic_exchange(&countdown, 0) == 0, status, ""}, all[MOST_RANKS];
    lmcoll_team_info info = {.struct_size = sizeof info, .transports = lmngr_last_error()};
    if (status == LMNGR_OK)
        MUST(lmcoll_team_query(team, &info));
    snprintf(own.text, sizeof own.text, "%s", info.transports);
    circle_allgather(&self->world, &own, all, sizeof own);
    REQUIRE(status == all[VICTIM].status && strcmp(own.text, all[VICTIM].text) == 0,
            "this rank has %s \"%s\", and rank %d has %s \"%s\"", lmngr_status_name(status), own.text, VICTIM,
            lmngr_status_name(all[VICTIM].status), all[VICTIM].text);
    REQUIRE(status == LMNGR_OK || (all[VICTIM].struck && status != LMNGR_ERR_ARG && own.text[0]),
            "%s \"%s\" is not the fault's doing", lmngr_status_name(status), own.text);
    return all[VICTIM].struck;
}

static void arm(struct rank *self, long number)
{
    rank_meet(self);
    countdown = self->rank == VICTIM ? number : 0;
}

static void use_and_destroy(struct rank *self, lmcoll_team *team)
{
    const struct shape shapes[] = {shape_of_bytes(LMCOLL_ALLREDUCE, self->size, 8),
                                   shape_of_bytes(LMCOLL_ALLTOALL, self->size, 70000),
                                   shape_of_bytes(LMCOLL_BCAST, self->size, 20000)};
    for (size_t i = 0; team && i < COUNT(shapes); i++)
        trial_run(team, &shapes[i], self->rank, 1);
    if (team)
        MUST(lmcoll_team_destroy(team));
}

static bool create_team(struct rank *self, long number)
{
    lmcoll_team *team = NULL;
    arm(self, number);
    lmngr_status status = lmcoll_team_create(&self->params, &team);
    bool struck = agree(self, status, team);
    use_and_destroy(self, team);
    return struck;
}

static bool create_subteam(struct rank *self, long number)
{
    lmcoll_team *world = rank_join(self), *team = NULL;
    arm(self, number);
    lmngr_status status = lmcoll_team_create_subset(world, self->world.ranks, self->size, &self->bootstrap, &team);
    bool struck = agree(self, status, team);
    use_and_destroy(self, team);
    use_and_destroy(self, world);
    return struck;
}

/* A host whose allgather fails must tell all ranks, since they have no other way to agree. */
static bool lose_bootstrap(struct rank *self, long number)
{
    lmcoll_team *team = NULL;
    self->bootstrap.allgather_start = gather_or_fail;
    countdown = number;
    lmngr_status status = lmcoll_team_create(&self->params, &team);
    bool struck = agree(self, status, team);
    MUST_FAIL(status, struck ? LMNGR_ERR_SYSTEM : LMNGR_OK, struck ? "allgather" : "");
    use_and_destroy(self, team);
    return struck;
}

/* A rank's part either is right or fails, and once one has failed no other waits for ever. */
static bool run_collective(struct rank *self, long number)
{
    lmcoll_team *team = rank_join(self);
    const struct shape shape = shape_of_bytes(LMCOLL_REDUCE_SCATTER, self->size, 40000);
    struct trial *trial = trial_create(&shape, self->rank, 0, NULL);
    trial_fill(trial);
    arm(self, number);
    lmngr_status status = lmcoll_run(team, &trial->args);
    bool own = atomic_exchange(&countdown, 0) == 0, struck[MOST_RANKS];
    if (status == LMNGR_OK)
        trial_check(trial, status);
    else if (self->rank == VICTIM)
        MUST_FAIL(status, LMNGR_ERR_NOMEM, "reduce_scatter");
    else
        MUST_FAIL(status, LMNGR_ERR_PEER, "rank 1 gave up");
    circle_allgather(&self->world, &own, struck, sizeof own);
    trial_destroy(trial);
    MUST(lmcoll_team_destroy(team));
    return struck[VICTIM];
}

static void sweep(struct rank *self)
{
    attempt *action = *(attempt *const *)self->job->arg;
    real_bootstrap = self->bootstrap;
    if (!self->job->layout.nodes)
        self->params.p2p = NULL;
    if (kind == SYSTEM_CALL && self->rank == VICTIM)
        intercept_system_calls();
    /* hwloc, which does not survive a failed allocation, reads the machine once for the process. */
    use_and_destroy(self, rank_join(self));
    struct usage before = usage_now();
    before.threads = 1 + (listener >= 0);
    long allocations = live_allocations, number = 1;
    for (; action(self, number); number++) {
        usage_require_released(&before);
        REQUIRE(live_allocations <= allocations, "fault %ld leaked %ld allocations", number,
                live_allocations - allocations);
    }
    REQUIRE(number > 1, "no fault struck");
    if (self->rank == 0)
        dprintf(STDOUT_FILENO, "%ld faults\n", number - 1);
}

static void sweep_layouts(enum fault fault, attempt *action)
{
    kind = fault;
    job_run(&(struct job){.ranks = 3, .arg = &action}, sweep);
    job_run(&(struct job){.ranks = 3, .layout = {"2,1", ORDER_BLOCK, BIND_PACKED}, .arg = &action}, sweep);
}

static void each_allocation_of_set_up_fails(void)
{
    sweep_layouts(ALLOCATION, create_team);
    sweep_layouts(ALLOCATION, create_subteam);
}

static void each_system_call_of_set_up_fails(void)
{
    sweep_layouts(SYSTEM_CALL, create_team);
}

static void each_allgather_of_set_up_fails(void)
{
    sweep_layouts(CALLBACK, lose_bootstrap);
}

static void each_allocation_of_a_collective_fails(void)
{
    kind = ALLOCATION;
    job_run(&(struct job){.ranks = 3, .arg = &(attempt *){run_collective}}, sweep);
}

static void fail_a_send(struct rank *self)
{
    real_p2p = self->p2p;
    self->p2p.send = send_or_fail;
    lmcoll_team *team = rank_join(self);
    countdown = 1;
    static char in[2][50000], out[2][50000];
    MUST_FAIL(lmcoll_alltoall(team, in, out, sizeof *in), LMNGR_ERR_SYSTEM, "alltoall: the host's send to rank");
    MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_SYSTEM, "the host's send");
    MUST(lmcoll_team_destroy(team));
}

static void a_hosts_failed_send_fails_the_team(void)
{
    kind = CALLBACK;
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, fail_a_send);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(each_allocation_of_set_up_fails), CASE(each_system_call_of_set_up_fails),
        CASE(each_allgather_of_set_up_fails), CASE(each_allocation_of_a_collective_fails),
        CASE(a_hosts_failed_send_fails_the_team)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
