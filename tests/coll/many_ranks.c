/* What went wrong, or grew too fast, among many ranks. */
#include "harness/cases.h"
#include "harness/sandbox.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

/* Each share is too long for a cache line and too short for a block, so all of them compete for the spare pieces. */
static void scatter_many_shares(struct rank *self)
{
    enum { SHARE = 547 };
    lmcoll_team *team = rank_join(self);
    size_t total = (size_t)self->size * SHARE;
    int32_t *in = allocate(total, sizeof *in), out[SHARE];
    for (size_t i = 0; i < total; i++)
        in[i] = (int32_t)i;
    const lmcoll_args args = {.struct_size = sizeof args,
                              .collective = LMCOLL_REDUCE_SCATTER_BLOCK,
                              .send = in,
                              .recv = out,
                              .count = SHARE,
                              .type = LMCOLL_INT32};
    for (int call = 0; call < 25; call++) {
        memset(out, 0, sizeof out);
        MUST(lmcoll_run(team, &args));
        for (int i = 0; i < SHARE; i++)
            REQUIRE(out[i] == self->size * (self->rank * SHARE + i), "element %d of call %d is %d", i, call, out[i]);
    }
    free(in);
    MUST(lmcoll_team_destroy(team));
}

static void a_reduce_scatter_among_128_does_not_starve(void)
{
    job_run(&(struct job){.ranks = 128}, scatter_many_shares);
    /* Receivers then fold in rank order. */
    set_option("LMNGR_REPRODUCIBLE", "1");
    set_option("LMNGR_LIST_SIZE", "1");
    job_run(&(struct job){.ranks = 128}, scatter_many_shares);
}

static size_t status_bytes(const char *field)
{
    FILE *file = fopen("/proc/self/status", "r");
    REQUIRE(file, "cannot read this process's status");
    size_t kib = 0;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strncmp(line, field, strlen(field)) == 0)
            kib = strtoull(line + strlen(field), NULL, 10);
    fclose(file);
    return kib * KIB;
}

static void measure_address_space(struct rank *self)
{
    size_t before = status_bytes("VmSize:"), growth, most;
    lmcoll_team *team = rank_join(self);
    run_each(team, self->rank, self->size, 8, 1);
    run_each(team, self->rank, self->size, 5000, 1);
    struct mix mix;
    mix_open(&mix, self, team, 600000, true);
    for (int round = 0; round < 16; round++)
        mix_round(&mix);
    growth = status_bytes("VmPeak:") - before;
    MUST(lmcoll_allreduce(team, &growth, &most, 1, LMCOLL_UINT64, LMCOLL_MAX));
    if (self->rank == 0)
        printf("a rank among %d maps at most %zu MiB more\n", self->size, most / MIB);
    REQUIRE(growth <= 384 * MIB, "the address space grew by %zu MiB", growth / MIB);
    mix_close(&mix);
}

static void a_rank_among_64_maps_at_most_384_mib(void)
{
    job_run(&(struct job){.ranks = 64, .layout.binding = BIND_PACKED, .machine = MACHINE_CHIPLETS},
            measure_address_space);
}

/* Each page counts once over all the ranks that have touched it. */
static size_t shared_bytes(struct rank *self)
{
    rank_meet(self);
    FILE *file = fopen("/proc/self/smaps", "r");
    REQUIRE(file, "cannot read this process's mappings");
    size_t own = 0, all[MOST_RANKS], total = 0;
    bool is_shared = false;
    for (char line[512]; fgets(line, sizeof line, file);) {
        is_shared |= strstr(line, "/memfd:") != NULL;
        if (strncmp(line, "Pss:", 4) != 0)
            continue;
        own += is_shared ? strtoull(line + 4, NULL, 10) * KIB : 0;
        is_shared = false;
    }
    fclose(file);
    circle_allgather(&self->world, &own, all, sizeof own);
    for (int rank = 0; rank < self->size; rank++)
        total += all[rank];
    return total;
}

static void measure_shared_memory(struct rank *self)
{
    enum { TEAMS = 24 };
    lmcoll_team *world = rank_join(self), *teams[TEAMS];
    MUST(lmcoll_barrier(world));
    size_t before = shared_bytes(self);
    for (int i = 0; i < TEAMS; i++) {
        teams[i] = rank_subteam(self, world, self->world.ranks, self->size);
        for (lmcoll_collective collective = LMCOLL_BARRIER; collective <= LMCOLL_ALLREDUCE; collective++) {
            const struct shape shape = shape_of_bytes(collective, self->size, 8);
            trial_run(teams[i], &shape, self->rank, 1);
        }
    }
    size_t each = (shared_bytes(self) - before) / TEAMS / (size_t)self->size;
    if (self->rank == 0)
        *(size_t *)self->job->arg = each;
    for (int i = 0; i < TEAMS; i++)
        MUST(lmcoll_team_destroy(teams[i]));
    MUST(lmcoll_team_destroy(world));
}

static void a_teams_shared_memory_grows_as_its_ranks(void)
{
    size_t *each = job_share(2 * sizeof *each);
    struct job job = {.ranks = 20, .layout.binding = BIND_PACKED, .machine = MACHINE_CHIPLETS, .arg = &each[0]};
    job_run(&job, measure_shared_memory);
    job.ranks = 80;
    job.arg = &each[1];
    job_run(&job, measure_shared_memory);
    printf("a team takes %zu bytes for each of 20 ranks, and %zu for each of 80\n", each[0], each[1]);
    REQUIRE(each[0] > 0 && each[1] <= each[0] * 3 / 2, "a rank's part grows with the team");
}

static void pass_another_list(struct rank *self)
{
    static const int agreed[] = {0, 1, 2, 3}, others[][4] = {{0, 1, 3, 2}, {0, 1, 2, 4}, {1, 0, 2, 3}};
    lmcoll_team *world = rank_join(self), *team = NULL;
    struct circle circle = {.wire = self->world.wire, .size = 4, .channel = 1, .ranks = {0, 1, 2, 3}};
    const lmcoll_bootstrap bootstrap = circle_bootstrap(&circle);
    for (size_t i = 0; i < COUNT(others) && self->rank < 4; i++)
        MUST_FAIL(lmcoll_team_create_subset(world, self->rank == 1 ? others[i] : agreed, 4, &bootstrap, &team),
                  LMNGR_ERR_MISMATCH, "pass different `ranks`");
    REQUIRE(!team, "a failure gave a team");
    run_mix(self, world, 20, 20000);
}

static void all_fail_if_one_rank_passes_another_list(void)
{
    run_on_layouts((struct job){.ranks = 5}, pass_another_list);
}

static bool has_many_cpus;

/* On a small machine, ranks would be crowded whatever their quotas. */
int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t *cpuset)
{
    memset(cpuset, 0, cpusetsize);
    if (has_many_cpus)
        memset(cpuset, 0xff, sizeof(uint64_t));
    return has_many_cpus || syscall(SYS_sched_getaffinity, pid, cpusetsize, cpuset) > 0 ? 0 : -1;
}

enum { FEW_SLEEPS = 20 };

struct containers {
    int count;
    atomic_int polls;
    long sleeps;
};

static void count_poll(void *arg)
{
    ((struct containers *)arg)->polls++;
}

static long sleeps_so_far(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/* Counts rank 1's sleeps while it waits for rank 0 under a host. */
static void wait_under_a_host(struct rank *self)
{
    struct containers *containers = (struct containers *)self->job->arg;
    self->params.progress = count_poll;
    self->params.progress_arg = containers;
    lmcoll_team *world = rank_join(self);
    if (self->rank < 2) {
        lmcoll_team *pair = rank_subteam(self, world, self->world.ranks, 2);
        MUST(lmcoll_barrier(pair));
        for (int turn = 0; turn < 2 && self->rank == 0; turn++) {
            usleep(50000);
            await_count(&containers->polls, containers->polls + 100);
        }
        long before = sleeps_so_far();
        MUST(lmcoll_barrier(pair));
        if (self->rank == 1)
            containers->sleeps = sleeps_so_far() - before;
        MUST(lmcoll_team_destroy(pair));
    }
    rank_meet(self);
    MUST(lmcoll_team_destroy(world));
}

static void wait_on_one_core(struct rank *self)
{
    cpu_set_t cpus;
    REQUIRE(sched_getaffinity(0, sizeof cpus, &cpus) == 0, "sched_getaffinity: %m");
    size_t first = 0;
    while (!CPU_ISSET(first, &cpus))
        first++;
    CPU_ZERO(&cpus);
    CPU_SET(first, &cpus);
    REQUIRE(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "sched_setaffinity: %m");
    wait_under_a_host(self);
}

/* Each sleep would hold up the host's one-sided calls to this rank. */
static void a_crowded_rank_stays_awake_for_its_host(void)
{
    struct containers *containers = job_share(sizeof *containers);
    job_run(&(struct job){.ranks = 2, .arg = containers}, wait_on_one_core);
    REQUIRE(containers->sleeps <= FEW_SLEEPS, "it slept %ld times", containers->sleeps);
}

/* As a container's runtime does, it shows a rank its own group as the root. */
static void wait_in_container(struct rank *self)
{
    char group[64];
    snprintf(group, sizeof group, "/sys/fs/cgroup/%d", self->rank % ((struct containers *)self->job->arg)->count);
    REQUIRE(unshare(CLONE_NEWNS) == 0 && mount(group, "/sys/fs/cgroup", NULL, MS_BIND, NULL) == 0, "mount: %m");
    wait_under_a_host(self);
}

static void declare_quota(int container, const char *file, const char *text)
{
    char path[96];
    snprintf(path, sizeof path, "/sys/fs/cgroup/%d", container);
    mkdir(path, 0700);
    snprintf(path, sizeof path, "/sys/fs/cgroup/%d/cpu", container);
    mkdir(path, 0700);
    snprintf(path, sizeof path, "/sys/fs/cgroup/%d/%s", container, file);
    REQUIRE(write_file(path, "%s\n", text), "cannot write %s", path);
}

static void quotas_of_separate_containers_do_not_crowd(void)
{
    enum { RANKS = 8 };
    sandbox_unshare(CLONE_NEWNS);
    REQUIRE(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                mount("none", "/sys/fs/cgroup", "tmpfs", 0, "size=1m") == 0,
            "mount: %m");
    for (int container = 0; container < RANKS; container++) {
        declare_quota(container, "cpu.max", "400000 100000");
        declare_quota(container, "cpu/cpu.cfs_quota_us", "400000");
        declare_quota(container, "cpu/cpu.cfs_period_us", "100000");
    }
    has_many_cpus = true;
    struct containers *containers = job_share(sizeof *containers);
    for (containers->count = 1; containers->count <= RANKS; containers->count *= RANKS) {
        job_run(&(struct job){.ranks = RANKS, .arg = containers}, wait_in_container);
        REQUIRE((containers->sleeps > FEW_SLEEPS) == (containers->count == 1),
                "with %d ranks in %d containers of 4 CPUs, a waiting rank slept %ld times", RANKS, containers->count,
                containers->sleeps);
    }
}

static size_t bytes_read, reads_refused;

ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                         unsigned long riovcnt, unsigned long flags)
{
    ssize_t len = syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
    size_t wanted = 0;
    for (size_t i = 0; i < liovcnt; i++)
        wanted += lvec[i].iov_len;
    if (len == (ssize_t)wanted)
        bytes_read += wanted;
    else
        reads_refused++;
    return len;
}

/* The processor reads pages that may only be written, and the kernel's copy refuses them. */
static void send_unreadable(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    uint8_t *data = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
            *wanted = allocate(MIB, 1);
    REQUIRE(data != MAP_FAILED, "mmap: %m");
    for (uint64_t turn = 0; turn < 5; turn++) {
        bool is_unreadable = turn % 2 == 1;
        bytes_fill(turn, wanted, MIB);
        if (self->rank == 0) {
            mprotect(data, MIB, is_unreadable ? PROT_WRITE : PROT_READ | PROT_WRITE);
            memcpy(data, wanted, MIB);
        }
        bytes_read = reads_refused = 0;
        MUST(lmcoll_bcast(team, data, MIB, 0));
        REQUIRE(memcmp(data, wanted, MIB) == 0, "message %d is wrong", (int)turn);
        REQUIRE(self->rank == 0 || (is_unreadable ? reads_refused > 0 : bytes_read >= MIB / 4),
                "of message %d, single copy read %zu bytes and was refused %zu times", (int)turn, bytes_read,
                reads_refused);
    }
    free(wanted);
    MUST(lmcoll_team_destroy(team));
}

static void only_an_unreadable_buffer_is_staged(void)
{
    set_option("LMNGR_SHM_COPY", "single");
    job_run(&(struct job){.ranks = 2}, send_unreadable);
    job_run(&(struct job){.ranks = 3}, send_unreadable);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(a_reduce_scatter_among_128_does_not_starve), CASE(a_rank_among_64_maps_at_most_384_mib),
        CASE(a_teams_shared_memory_grows_as_its_ranks),   CASE(all_fail_if_one_rank_passes_another_list),
        CASE(a_crowded_rank_stays_awake_for_its_host),    CASE(quotas_of_separate_containers_do_not_crowd),
        CASE(only_an_unreadable_buffer_is_staged)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
