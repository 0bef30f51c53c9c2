/* Memory, descriptors and processor time stay bounded, however long or large the run. */
#include "harness/cases.h"
#include "harness/usage.h"

#include <sys/mman.h>

static void broadcast_to_slow_receiver(struct rank *self)
{
    enum { BROADCASTS = 1000000, WARM_UP = 20000, BETWEEN_NAPS = 100000 };
    lmcoll_team *team = rank_join(self);
    struct usage warm = {0};
    for (uint64_t i = 1; i <= BROADCASTS; i++) {
        uint64_t data[16] = {self->rank == 0 ? i : 0};
        MUST(lmcoll_bcast(team, data, i % 16 == 0 ? sizeof data : sizeof *data, 0));
        REQUIRE(data[0] == i, "broadcast %llu brought %llu", (unsigned long long)i, (unsigned long long)data[0]);
        if (i == WARM_UP)
            warm = usage_now();
        /* The host goes on taking messages in, as an MPI would. */
        for (int nap = 0; self->rank == 1 && i % BETWEEN_NAPS == 0 && nap < 30; nap++) {
            wire_progress(self->world.wire);
            usleep(1000);
        }
        if (i % BETWEEN_NAPS == 0)
            usage_require_flat(&warm, MIB);
    }
    MUST(lmcoll_team_destroy(team));
}

static void a_million_broadcasts_wait_for_a_slow_receiver(void)
{
    job_run(&(struct job){.ranks = 2}, broadcast_to_slow_receiver);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, broadcast_to_slow_receiver);
}

enum { TILE = 251 * 64 * 1024 };

static const size_t huge_len = ((size_t)1 << 31) + 4099;

/* One small file mapped again and again, so that a huge input costs no memory. */
static uint8_t *map_huge_input(void)
{
    int fd = memfd_create("tile", 0);
    size_t tiles = huge_len / TILE + 1;
    uint8_t *input = mmap(NULL, tiles * TILE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(fd >= 0 && ftruncate(fd, TILE) == 0 && input != MAP_FAILED, "cannot make a huge input");
    for (size_t i = 0; i < tiles; i++)
        REQUIRE(mmap(input + i * TILE, TILE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED,
                "cannot map a tile");
    close(fd);
    bytes_fill(1, input, TILE);
    return input;
}

static void check_and_clear(uint8_t *output, const uint8_t *input)
{
    for (size_t at = 0; at < huge_len; at += TILE) {
        REQUIRE(memcmp(output + at, input, least(huge_len - at, TILE)) == 0, "wrong from byte %zu on", at);
        memset(output + at, 0, least(huge_len - at, TILE));
    }
    REQUIRE(output[huge_len] == 0, "the byte after the last was written");
}

/* Rank 1 has rank 0's vector broadcast to it, or adds it to zeros in place. */
static void move_huge_vectors(struct rank *self)
{
    static const struct {
        const char *transports, *copy;
        bool reduces;
    } ways[] = {{"shm", "staged", true}, {"shm", "single", false}, {"p2p", "auto", false}};
    uint8_t *input = map_huge_input();
    uint8_t *output =
        mmap(NULL, huge_len + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(output != MAP_FAILED, "cannot map a huge output");
    madvise(output, huge_len, MADV_HUGEPAGE);
    for (size_t i = 0; i < COUNT(ways); i++) {
        set_option("LMNGR_TRANSPORTS", ways[i].transports);
        set_option("LMNGR_SHM_COPY", ways[i].copy);
        lmcoll_team *team = rank_join(self);
        size_t heap = usage_now().heap;
        if (ways[i].reduces)
            MUST(lmcoll_reduce(team, self->rank ? LMCOLL_IN_PLACE : input, output, huge_len, LMCOLL_BYTE, LMCOLL_SUM,
                               1));
        else
            MUST(lmcoll_bcast(team, self->rank ? output : input, huge_len, 0));
        REQUIRE(usage_now().heap <= heap + 16 * MIB, "scratch grew with the vector");
        if (self->rank == 1)
            check_and_clear(output, input);
        MUST(lmcoll_team_destroy(team));
    }
}

static void more_than_2_gib_arrive_to_the_last_byte(void)
{
    job_run(&(struct job){.ranks = 2}, move_huge_vectors);
}

/* The tuner tries staging that bypasses the cache, and results of 32 MiB always bypass it. */
static void stream_large_results(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const struct shape tried[] = {shape_of_bytes(LMCOLL_BCAST, 2, 4 * MIB + 3),
                                  shape_of_bytes(LMCOLL_ALLTOALL, 2, 2 * MIB + 5),
                                  shape_of_bytes(LMCOLL_GATHER, 2, 2 * MIB + 7)};
    for (size_t i = 0; i < COUNT(tried); i++)
        trial_run(team, &tried[i], self->rank, 17);
    const struct shape usual = shape_of_bytes(LMCOLL_ALLGATHER, 2, 16 * MIB + 1);
    trial_run(team, &usual, self->rank, 1);
    MUST(lmcoll_team_destroy(team));
}

static void large_results_are_right_when_they_bypass_the_cache(void)
{
    job_run(&(struct job){.ranks = 2}, stream_large_results);
}

static void sum_ranks(struct rank *self, lmcoll_team *team, int base)
{
    int own = base + self->rank, sum = 0;
    MUST(lmcoll_allreduce(team, &own, &sum, 1, LMCOLL_INT32, LMCOLL_SUM));
    REQUIRE(sum == self->size * base + self->size * (self->size - 1) / 2, "the sum in team %d is %d", base, sum);
}

static lmcoll_team *duplicate(struct rank *self, lmcoll_team *world)
{
    lmcoll_team *team = NULL;
    MUST(lmcoll_team_create_subset(world, self->world.ranks, self->size, &self->bootstrap, &team));
    return team;
}

static void cycle_subteams(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    struct usage warm = {0};
    for (int cycle = 0, cycles = *(const int *)self->job->arg; cycle < cycles; cycle++) {
        lmcoll_team *team = duplicate(self, world);
        if (cycle % 8 == 0)
            sum_ranks(self, team, cycle);
        MUST(lmcoll_team_destroy(team));
        if (cycle == cycles / 10)
            warm = usage_now();
    }
    usage_require_flat(&warm, 2 * MIB);
    MUST(lmcoll_team_destroy(world));
}

static void subteams_come_and_go_100000_times(void)
{
    job_run(&(struct job){.ranks = 2, .arg = &(int){100000}}, cycle_subteams);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .arg = &(int){40000}}, cycle_subteams);
}

static void keep_subteams(struct rank *self)
{
    enum { TEAMS = 2000 };
    static lmcoll_team *teams[TEAMS];
    lmcoll_team *world = rank_join(self);
    struct usage before = usage_now();
    for (int i = 0; i < TEAMS; i++)
        sum_ranks(self, teams[i] = duplicate(self, world), i);
    const struct shape staged = shape_of_bytes(LMCOLL_BCAST, self->size, 20000);
    for (int i = 0; i < TEAMS; i++)
        trial_run(teams[i], &staged, self->rank, 1);
    usage_require_flat(&before, 64 * MIB);
    if (self->rank == 0)
        printf("%d live teams add %zu KiB\n", TEAMS, (usage_now().resident - before.resident) / KIB);
    MUST(lmcoll_team_destroy(world));
    for (int i = 0; i < TEAMS; i++)
        MUST(lmcoll_team_destroy(teams[self->rank % 2 ? i : TEAMS - 1 - i]));
}

static void two_thousand_live_subteams_fit_in_64_mib(void)
{
    job_run(&(struct job){.ranks = 2}, keep_subteams);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1"}, keep_subteams);
}

static void watch_wait(void *unused)
{
    (void)unused;
}

static void wait_long(struct rank *self)
{
    enum { NAP_US = 600000 };
    /* On one node, a callback that only watches must not keep the rank awake. */
    if (!self->job->layout.nodes) {
        self->params.progress = watch_wait;
        self->params.flags = LMCOLL_TEAM_SLEEPS;
    }
    lmcoll_team *team = rank_join(self);
    const struct shape shapes[] = {shape_of_bytes(LMCOLL_BARRIER, 2, 0), shape_of_bytes(LMCOLL_BCAST, 2, 300000)};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        rank_meet(self);
        if (self->rank == 1)
            usleep(NAP_US);
        double before = cpu_seconds();
        trial_run(team, &shapes[i], self->rank, 1);
        double used = cpu_seconds() - before;
        REQUIRE(used < 0.1 * NAP_US / 1e6, "a wait of %.1f s took %.3f s of a core", NAP_US / 1e6, used);
        if (self->rank == 0)
            printf("a wait took %.1f%% of a core\n", 100 * used / (NAP_US / 1e6));
    }
    MUST(lmcoll_team_destroy(team));
}

static void a_long_wait_leaves_the_core_alone(void)
{
    job_run(&(struct job){.ranks = 2}, wait_long);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, wait_long);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(a_million_broadcasts_wait_for_a_slow_receiver),      CASE(more_than_2_gib_arrive_to_the_last_byte),
        CASE(large_results_are_right_when_they_bypass_the_cache), CASE(subteams_come_and_go_100000_times),
        CASE(two_thousand_live_subteams_fit_in_64_mib),           CASE(a_long_wait_leaves_the_core_alone)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
