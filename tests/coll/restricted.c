/* In really restricted processes, results are right and the notes say what was lost. */
#include "harness/cases.h"
#include "harness/sandbox.h"
#include "harness/usage.h"

#include <errno.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

static const char no_single_copy[] = "no single copy";

/* Long enough for every way of copying, and often enough for the library to try them all. */
static void exercise(struct rank *self, lmcoll_team *team)
{
    run_each(team, self->rank, self->size, 300001, 1);
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_GATHER; collective++) {
        const struct shape shape = shape_of_bytes(collective, self->size, 70001);
        trial_run(team, &shape, self->rank, 15);
    }
    struct mix mix;
    mix_open(&mix, self, team, 500000, true);
    for (int round = 0; round < 8; round++)
        mix_round(&mix);
    mix_close(&mix);
}

static void exercise_noting(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    require_note(team, self->job->arg ? self->job->arg : "no ", self->job->arg != NULL);
    exercise(self, team);
}

static void deny(const int *calls, size_t count, int error)
{
    sandbox_filter(calls, count, SECCOMP_RET_ERRNO | (unsigned)error, SECCOMP_RET_ALLOW, SECCOMP_FILTER_FLAG_TSYNC);
}

static void drop_privileges(void)
{
    enum { UNPRIVILEGED = 54321 };
    if (geteuid() == 0)
        REQUIRE(setgroups(0, NULL) == 0 && setgid(UNPRIVILEGED) == 0 && setuid(UNPRIVILEGED) == 0, "setuid: %m");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_DUMPABLE, 1);
}

static void no_privileges_lock_limit_userfaultfd_or_io_uring_are_needed(void)
{
    drop_privileges();
    sandbox_limit(RLIMIT_MEMLOCK, 0);
    deny((int[]){SYS_userfaultfd, SYS_io_uring_setup, SYS_mbind, SYS_get_mempolicy}, 4, EPERM);
    job_run(&(struct job){.ranks = 3}, exercise_noting);
    job_run(&(struct job){.ranks = 4, .layout.nodes = "2"}, exercise_noting);
    prctl(PR_SET_DUMPABLE, 0);
    job_run(&(struct job){.ranks = 3, .arg = no_single_copy}, exercise_noting);
}

static void mount_small(const char *folder)
{
    REQUIRE(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 && mount("none", folder, "tmpfs", 0, "size=1m") == 0,
            "cannot mount %s: %m", folder);
}

static void a_small_dev_shm_is_left_empty(void)
{
    sandbox_unshare(CLONE_NEWNS);
    mount_small("/dev/shm");
    job_run(&(struct job){.ranks = 4}, exercise_noting);
    REQUIRE(count_entries("/dev/shm") == 0, "files remain in /dev/shm");
}

static void leave_descriptors(size_t spare)
{
    int first_free = dup(STDERR_FILENO);
    close(first_free);
    sandbox_limit(RLIMIT_NOFILE, (size_t)first_free + spare);
}

/* With too few descriptors for shared memory, ranks fall back on the host's messages. A pool needs one. */
static void run_short_of_descriptors(struct rank *self)
{
    enum { PLENTY = 8 };
    size_t spare = self->job->seed / 2;
    if (self->rank == 1 || self->job->seed % 2 == 1)
        leave_descriptors(spare);
    lmcoll_team *team;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), spare ? LMNGR_OK : LMNGR_ERR_SYSTEM, spare ? "" : "ulimit -n");
    if (spare == 0)
        return;
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE(strcmp(info.transports, "shm") == 0 || (spare < PLENTY && strstr(info.notes, "no shm: rank")),
            "with %zu descriptors the team has %s, and says: %s", spare, info.transports, info.notes);
    run_each(team, self->rank, self->size, 70001, 1);
    MUST(lmcoll_team_destroy(team));
}

/* Peers' shared buffers can then no longer be mapped. */
static void run_out_of_descriptors_midway(struct rank *self)
{
    struct mix mix;
    mix_open(&mix, self, rank_join(self), 500000, self->rank != 1);
    if (self->rank == 1)
        leave_descriptors(0);
    for (int round = 0; round < 60; round++)
        mix_round(&mix);
    mix_close(&mix);
}

static void a_low_descriptor_limit_costs_only_speed(void)
{
    job_run(&(struct job){.ranks = 3}, run_out_of_descriptors_midway);
    for (uint64_t seed = 18; seed-- > 0;)
        job_run(&(struct job){.ranks = 3, .seed = seed}, run_short_of_descriptors);
}

struct denial {
    int calls[2], error; /* with error 0, a call copies nothing and says so */
    bool all_ranks, midway;
};

static void run_denied(struct rank *self)
{
    const struct denial *denial = self->job->arg;
    bool denied = denial->all_ranks || self->rank == 1;
    if (denied && !denial->midway)
        deny(denial->calls, 2, denial->error);
    lmcoll_team *team = rank_join(self);
    require_note(team, no_single_copy, !denial->midway && denial->calls[0] == SYS_process_vm_readv);
    if (denial->midway)
        run_each(team, self->rank, self->size, 70001, 1);
    if (denied && denial->midway)
        deny(denial->calls, 2, denial->error);
    exercise(self, team);
}

static void single_copy_may_be_denied_on_any_rank_at_any_time(void)
{
    enum { READ = SYS_process_vm_readv, WRITE = SYS_process_vm_writev };
    static const struct denial denials[] = {{{READ, WRITE}, EPERM, true, false},
                                            {{READ, WRITE}, ENOSYS, false, false},
                                            {{WRITE, WRITE}, EPERM, true, false},
                                            {{READ, WRITE}, EPERM, true, true},
                                            {{READ, READ}, EPERM, false, true},
                                            {{WRITE, WRITE}, EPERM, false, true},
                                            {{READ, WRITE}, 0, false, false},
                                            {{READ, WRITE}, 0, false, true},
                                            {{SYS_userfaultfd, SYS_io_uring_setup}, EPERM, false, false}};
    for (size_t i = 0; i < COUNT(denials); i++) {
        set_option("LMNGR_SHM_COPY", i % 2 ? "single" : "auto");
        job_run(&(struct job){.ranks = 3, .seed = i, .arg = &denials[i]}, run_denied);
    }
}

static long long_copies_until_short = -1;

/* The kernel stops short only at a fault, so this stands in for it, and really copies half. */
static ssize_t copy_across(long call, pid_t pid, const struct iovec *local, unsigned long local_count,
                           const struct iovec *remote, unsigned long remote_count)
{
    struct iovec parts[8];
    REQUIRE(local_count >= 1 && local_count <= COUNT(parts), "%lu parts", local_count);
    memcpy(parts, local, local_count * sizeof *parts);
    if (parts[local_count - 1].iov_len > KIB && long_copies_until_short-- == 0)
        parts[local_count - 1].iov_len /= 2;
    return syscall(call, pid, parts, local_count, remote, remote_count, 0);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                         unsigned long riovcnt, unsigned long flags)
{
    (void)flags;
    return copy_across(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                          unsigned long riovcnt, unsigned long flags)
{
    (void)flags;
    return copy_across(SYS_process_vm_writev, pid, lvec, liovcnt, rvec, riovcnt);
}

static void copy_short_once(struct rank *self)
{
    static const lmcoll_collective collectives[] = {LMCOLL_BCAST, LMCOLL_REDUCE, LMCOLL_GATHER, LMCOLL_ALLTOALL};
    lmcoll_team *team = rank_join(self);
    long_copies_until_short = (long)draw(&self->seed, 4);
    for (size_t i = 0; i < COUNT(collectives); i++) {
        const struct shape shape = shape_of_bytes(collectives[(i + self->job->seed) % COUNT(collectives)], 2, 1200001);
        trial_run(team, &shape, self->rank, 1);
    }
    bool was_short = long_copies_until_short < 0, all[2];
    circle_allgather(&self->world, &was_short, all, sizeof was_short);
    REQUIRE(all[0] || all[1], "single copy was not used");
    MUST(lmcoll_team_destroy(team));
}

static void a_short_copy_is_completed_by_another_path(void)
{
    set_option("LMNGR_SHM_COPY", "single");
    for (uint64_t seed = 0; seed < 12; seed++)
        job_run(&(struct job){.ranks = 2, .seed = seed}, copy_short_once);
}

/* Returns only in the child; the parent leaves with the child's status. */
static void continue_in_child(void)
{
    int status = 1;
    pid_t child = fork();
    if (child != 0)
        _exit(child < 0 || waitpid(child, &status, 0) != child || status != 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* Every rank is process 1 with the same addresses, so a peer's pid and pointers lead to one's own memory. */
static void run_as_process_1(struct rank *self)
{
    sandbox_unshare(CLONE_NEWPID);
    continue_in_child();
    REQUIRE(getpid() == 1, "this is process %d", getpid());
    exercise_noting(self);
}

static void colliding_pids_do_not_pass_the_probe(void)
{
    sandbox_unshare(CLONE_NEWNS);
    job_run(&(struct job){.ranks = 3, .arg = no_single_copy}, run_as_process_1);
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2, .arg = no_single_copy}, run_as_process_1);
}

static void run_with_one_rank_apart(struct rank *self)
{
    if (self->rank == 1)
        sandbox_unshare(CLONE_NEWNET);
    self->places[1].node = 1;
    exercise_noting(self);
}

static void another_network_namespace_counts_as_another_node(void)
{
    sandbox_unshare(CLONE_NEWNS);
    job_run(&(struct job){.ranks = 3}, run_with_one_rank_apart);
}

static char cgroup[1024];

static bool write_in_cgroup(const char *name, const char *text)
{
    char path[sizeof cgroup + 32];
    snprintf(path, sizeof path, "%s/%s", cgroup, name);
    return access(path, W_OK) == 0 && write_file(path, "%s", text);
}

/* A group below this process's own, with a quota of one CPU, in either version of cgroups. */
static bool make_cgroup(void)
{
    FILE *groups = fopen("/proc/self/cgroup", "r");
    bool made = false;
    for (char line[512]; groups && !made && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        bool old = strstr(line, ":cpu:") || strstr(line, ":cpu,");
        if (!old && (line[0] != '0' || access("/sys/fs/cgroup/cgroup.procs", F_OK) != 0))
            continue;
        snprintf(cgroup, sizeof cgroup, "/sys/fs/cgroup%s%s/lmngr-test-%d", old ? "/cpu" : "", strrchr(line, ':') + 1,
                 getpid());
        if (mkdir(cgroup, 0700) == 0 && !(made = write_in_cgroup(old ? "cpu.cfs_quota_us" : "cpu.max", "100000")))
            rmdir(cgroup);
    }
    if (groups)
        fclose(groups);
    return made;
}

/* Under a host a rank spins for as long as it waits, unless it knows that ranks outnumber the CPUs it may use. */
static void wait_under_quota(struct rank *self)
{
    self->params.progress = wire_progress;
    self->params.progress_arg = self->world.wire;
    lmcoll_team *team = rank_join(self);
    if (self->rank == 1)
        usleep(500000);
    double before = cpu_seconds();
    MUST(lmcoll_barrier(team));
    REQUIRE(cpu_seconds() - before < 0.05, "a wait of 0.5 s took %.3f s of the quota", cpu_seconds() - before);
    exercise(self, team);
}

static void a_cpu_quota_makes_waiting_ranks_sleep(void)
{
    if (!make_cgroup()) {
        printf("no cgroup can be made, so the quota is only declared\n");
        sandbox_unshare(CLONE_NEWNS);
        mount_small("/sys/fs/cgroup");
        REQUIRE(write_file("/sys/fs/cgroup/cpu.max", "100000 100000\n"), "cannot declare a quota");
        job_run(&(struct job){.ranks = 2}, wait_under_quota);
        return;
    }
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        REQUIRE(write_in_cgroup("cgroup.procs", "0"), "cannot join %s", cgroup);
        job_run(&(struct job){.ranks = 2}, wait_under_quota);
        _exit(0);
    }
    int status = 1;
    waitpid(child, &status, 0);
    for (int tries = 0; tries < 1000 && rmdir(cgroup) != 0; tries++)
        usleep(10000);
    REQUIRE(status == 0, "the job failed");
}

static int tracers_allowed;

int prctl(int option, ...)
{
    va_list args;
    va_start(args, option);
    unsigned long value = va_arg(args, unsigned long);
    va_end(args);
    tracers_allowed += option == PR_SET_PTRACER;
    return (int)syscall(SYS_prctl, option, value, 0UL, 0UL, 0UL);
}

static void watch_ptrace_rules(struct rank *self)
{
    for (int asked = 0; asked <= 1; asked++) {
        set_option("LMNGR_ALLOW_PTRACE", asked ? "1" : NULL);
        run_mix(self, rank_join(self), 5, 500000);
        REQUIRE(tracers_allowed == asked, "ptrace rules were loosened %d times, not %d", tracers_allowed, asked);
    }
}

static void ptrace_rules_are_loosened_only_when_asked(void)
{
    job_run(&(struct job){.ranks = 2}, watch_ptrace_rules);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(no_privileges_lock_limit_userfaultfd_or_io_uring_are_needed),
                                             CASE(a_small_dev_shm_is_left_empty),
                                             CASE(a_low_descriptor_limit_costs_only_speed),
                                             CASE(single_copy_may_be_denied_on_any_rank_at_any_time),
                                             CASE(a_short_copy_is_completed_by_another_path),
                                             CASE(colliding_pids_do_not_pass_the_probe),
                                             CASE(another_network_namespace_counts_as_another_node),
                                             CASE(a_cpu_quota_makes_waiting_ranks_sleep),
                                             CASE(ptrace_rules_are_loosened_only_when_asked)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
