/* Survivors get a new team, and agree on its members. */
#include "harness/cases.h"
#include "harness/usage.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>

enum { LIMIT_S = 100, MOST = 8, GENERATIONS = 2 * MOST };

static struct shared {
    atomic_int ready, killed, ended;
    _Atomic double ready_at;
    int victims[MOST], victim_count;
    double kill_after[MOST];
    _Atomic double killed_at, recovered_at;
    _Atomic uint64_t members[GENERATIONS]; /* of each team in turn, as bits of the first team's ranks */
} * shared;

/* The rank's place in a chain of teams. */
struct survivor {
    lmcoll_team *team;
    int generation, size;
    int ranks[MOST];
};

static struct survivor join(struct rank *self)
{
    struct survivor survivor = {rank_join(self), .size = self->size};
    memcpy(survivor.ranks, self->world.ranks, (size_t)self->size * sizeof(int));
    return survivor;
}

static uint64_t members_of(const struct survivor *survivor)
{
    uint64_t members = 0;
    for (int i = 0; i < survivor->size; i++)
        members |= UINT64_C(1) << survivor->ranks[i];
    return members;
}

static lmcoll_team_info info_of(lmcoll_team *team)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    return info;
}

static void shrink(struct rank *self, struct survivor *survivor)
{
    lmcoll_team *shrunk = NULL;
    MUST(lmcoll_team_shrink(survivor->team, &shrunk));
    lmcoll_team_info old = info_of(survivor->team), new = info_of(shrunk);
    int count = 0;
    for (int rank = 0, gone = 0; rank < survivor->size; rank++) {
        if (gone < old.gone_count && old.gone[gone] == rank)
            gone++;
        else
            survivor->ranks[count++] = survivor->ranks[rank];
    }
    REQUIRE(new.size == count && survivor->ranks[new.rank] == self->rank &&new.gone_count == 0,
            "this is rank %d of %d, and %d ranks were left", new.rank, new.size, count);
    MUST(lmcoll_team_destroy(survivor->team));
    survivor->team = shrunk;
    survivor->size = count;
    REQUIRE(++survivor->generation < GENERATIONS, "the team keeps failing");
    uint64_t first = 0, own = members_of(survivor);
    REQUIRE(atomic_compare_exchange_strong(&shared->members[survivor->generation], &first, own) || first == own,
            "team %d has the members %#jx here, and %#jx elsewhere", survivor->generation, (uintmax_t)own,
            (uintmax_t)first);
}

/* Whatever succeeds must be right. */
static lmngr_status sum_members(struct rank *self, const struct survivor *survivor, size_t count)
{
    static uint64_t sums[20000];
    for (size_t i = 0; i < count; i++)
        sums[i] = UINT64_C(1) << self->rank;
    lmngr_status status = lmcoll_allreduce(survivor->team, LMCOLL_IN_PLACE, sums, count, LMCOLL_UINT64, LMCOLL_SUM);
    for (size_t i = 0; status == LMNGR_OK && i < count; i++)
        REQUIRE(sums[i] == members_of(survivor), "the sum is %#jx", (uintmax_t)sums[i]);
    return status;
}

/* ---- Deaths at seeded moments ---- */

static void die_after_some_polls(void *polls)
{
    if (*(int *)polls > 0 && --*(int *)polls == 0)
        raise(SIGKILL);
}

static void kill_when_due(const struct job *job, const pid_t *pids)
{
    int next = shared->killed;
    if (shared->ready < job->ranks || next == shared->victim_count ||
        seconds_now() < shared->ready_at + shared->kill_after[next])
        return;
    shared->killed_at = seconds_now();
    if (pids[shared->victims[next]] > 0)
        kill(pids[shared->victims[next]], SIGKILL);
    shared->killed++;
}

static void outlive_the_victims(struct rank *self)
{
    struct usage before = usage_now();
    int polls = 0;
    self->params.progress = die_after_some_polls;
    self->params.progress_arg = &polls;
    self->params.flags = LMCOLL_TEAM_SLEEPS;
    struct survivor survivor = join(self);
    uint64_t wanted = members_of(&survivor) & ~self->job->may_die;
    shared->ready_at = seconds_now();
    shared->ready++;
    for (size_t call = 0;; call++) {
        lmngr_status status = sum_members(self, &survivor, call % 4 == 3 ? 20000 : 1);
        if (status == LMNGR_OK && members_of(&survivor) == wanted)
            break;
        if (status == LMNGR_OK)
            continue;
        MUST_FAIL(status, LMNGR_ERR_PEER, "");
        if (self->job->may_die >> self->rank & 1 && one_in(&self->seed, 2))
            polls = 1 + (int)draw(&self->seed, 100);
        shrink(self, &survivor);
        call = SIZE_MAX;
        REQUIRE((members_of(&survivor) & wanted) == wanted, "a living rank was left out of %#jx",
                (uintmax_t)members_of(&survivor));
    }
    shared->recovered_at = seconds_now();
    MUST(lmcoll_team_destroy(survivor.team));
    usage_require_released(&before);
}

/* Gives the seconds from the last kill to the survivors' first sum. Later victims die at about the time of the shrink,
 * or inside it. */
static double kill_some(uint64_t number, struct job job, int victims)
{
    uint64_t seed = ~number;
    int order[MOST];
    shuffle(order, job.ranks, &seed);
    *shared = (struct shared){.victim_count = victims};
    for (int i = 0; i < victims; i++) {
        shared->victims[i] = order[i];
        shared->kill_after[i] =
            i == 0 ? (double)draw(&seed, 20) / 1e3
                   : shared->kill_after[i - 1] + (one_in(&seed, 4) ? 0 : (double)(95 + draw(&seed, 15)) / 1e3);
        job.may_die |= UINT64_C(1) << order[i];
    }
    job.seed = number;
    job.limit_s = LIMIT_S;
    job.watch = kill_when_due;
    job_run(&job, outlive_the_victims);
    return shared->recovered_at - shared->killed_at;
}

/* DEATHS asks for a longer run. */
static void survivors_agree_whenever_ranks_are_killed(void)
{
    static const char *const nodes[] = {"1", "2", "3,1"};
    const char *more = getenv("DEATHS");
    shared = job_share(sizeof *shared);
    for (uint64_t number = 0, deaths = 0; deaths < (more ? strtoull(more, NULL, 10) : 30); number++) {
        uint64_t seed = number;
        struct job job = {.ranks = 2 + (int)draw(&seed, MOST - 1)};
        int victims = 1 + (int)draw(&seed, least((size_t)job.ranks - 1, 3));
        /* On several nodes, fewer than half may die. */
        job.layout.nodes = number % 2 && job.ranks > 2 * victims ? PICK(&seed, nodes) : NULL;
        kill_some(number, job, victims);
        deaths += (uint64_t)victims;
    }
}

static int by_value(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void seven_survivors_go_on(void)
{
    double seconds[5];
    shared = job_share(sizeof *shared);
    for (size_t i = 0; i < COUNT(seconds); i++)
        seconds[i] = kill_some(i, (struct job){.ranks = 8}, 1);
    qsort(seconds, COUNT(seconds), sizeof *seconds, by_value);
    printf("the median time from a kill to the next sum was %.0f ms\n", 1e3 * seconds[COUNT(seconds) / 2]);
}

/* ---- Deaths inside the shrink ---- */

/* Rank 0 has voted when it dies, since it waits for rank 3, which comes only then. */
static void lose_a_voter(struct rank *self)
{
    int polls = 0;
    self->params.progress = die_after_some_polls;
    self->params.progress_arg = &polls;
    struct survivor survivor = join(self);
    if (self->rank == 3)
        await_count(&shared->killed, 1);
    polls = self->rank == 0 ? 20 : 0;
    do
        shrink(self, &survivor);
    while (sum_members(self, &survivor, 1) != LMNGR_OK);
    REQUIRE(members_of(&survivor) == 0xe, "the members are %#jx", (uintmax_t)members_of(&survivor));
    MUST(lmcoll_team_destroy(survivor.team));
}

static void note_death(const struct job *job, const pid_t *pids)
{
    (void)job;
    shared->killed = pids[0] == 0;
}

static void the_first_rank_may_die_after_its_vote(void)
{
    shared = job_share(sizeof *shared);
    job_run(&(struct job){.ranks = 4, .may_die = 1, .limit_s = LIMIT_S, .watch = note_death}, lose_a_voter);
}

/* ---- Ranks that are given up, and come back ---- */

/* The late ranks come only once all the others have gone on or been refused, and have destroyed their teams. */
struct split {
    uint64_t late, winners;
};

struct waiter {
    lmcoll_team *team; /* while it is being shrunk */
    int early_ranks, turn;
    time_t timed_at;
    bool has_voted, gives_up;
};

/* One early rank has a timeout, for a single poll, when it has all the other early ranks' votes. So it gives up exactly
 * the late ranks, however busy the machine is. If a message moves in just that poll, the timeout does not strike, and
 * is set again some seconds later. */
static void time_out_once(void *arg)
{
    struct waiter *waiter = arg;
    if (!waiter->team)
        return;
    shared->ready += !waiter->has_voted;
    waiter->has_voted = true;
    if (!waiter->gives_up || shared->ready < waiter->early_ranks)
        return;
    if (waiter->turn > 2 && time(NULL) > waiter->timed_at + 5)
        waiter->turn = 0;
    if (++waiter->turn <= 2) {
        usleep(2000);
        waiter->timed_at = time(NULL);
    }
    MUST(lmcoll_team_set_timeout(waiter->team, waiter->turn == 2));
}

static void split_in_time(struct rank *self)
{
    const struct split *split = self->job->arg;
    struct waiter waiter = {.early_ranks = self->size - __builtin_popcountll(split->late),
                            .gives_up = self->rank == __builtin_ctzll(~split->late)};
    self->params.progress = time_out_once;
    self->params.progress_arg = &waiter;
    self->params.flags = LMCOLL_TEAM_SLEEPS;
    lmcoll_team *team = rank_join(self), *shrunk = NULL;
    rank_meet(self);
    if (split->late >> self->rank & 1)
        await_count(&shared->ended, waiter.early_ranks);
    else
        waiter.team = team;
    lmngr_status status = lmcoll_team_shrink(team, &shrunk);
    waiter.team = NULL;
    if (split->winners >> self->rank & 1) {
        MUST(status);
        uint64_t members = UINT64_C(1) << self->rank;
        MUST(lmcoll_team_set_timeout(shrunk, 0));
        MUST(lmcoll_allreduce(shrunk, LMCOLL_IN_PLACE, &members, 1, LMCOLL_UINT64, LMCOLL_SUM));
        REQUIRE(members == split->winners, "the members are %#jx", (uintmax_t)members);
    } else {
        MUST_FAIL(status, LMNGR_ERR_PEER, "lmcoll_team_derive");
        MUST(lmcoll_team_derive(team, &self->rank, 1, 0, &shrunk));
        MUST(lmcoll_barrier(shrunk));
    }
    MUST_FAIL(lmcoll_team_shrink(team, &shrunk), LMNGR_ERR_STATE, "destroyed");
    MUST(lmcoll_team_destroy(shrunk));
    MUST(lmcoll_team_destroy(team));
    shared->ended++;
}

static void run_split(int ranks, const char *nodes, struct split split)
{
    shared = job_share(sizeof *shared);
    job_run(&(struct job){.ranks = ranks, .layout.nodes = nodes, .limit_s = LIMIT_S, .arg = &split}, split_in_time);
}

/* The late ranks see that the others have ended, and must still not take them for dead and go on. */
static void at_most_one_side_goes_on(void)
{
    run_split(3, NULL, (struct split){.late = 1, .winners = 6});
    run_split(2, NULL, (struct split){.late = 2, .winners = 1});
    run_split(3, NULL, (struct split){.late = 6, .winners = 6});
    run_split(4, "2", (struct split){.late = 12, .winners = 3});
}

/* ---- A whole node ---- */

static void lose_a_node(struct rank *self)
{
    struct survivor survivor = join(self);
    lmcoll_team *shrunk = NULL;
    rank_meet(self);
    if (self->job->may_die >> self->rank & 1)
        raise(SIGKILL);
    MUST_FAIL(sum_members(self, &survivor, 1), LMNGR_ERR_PEER, "");
    if (self->rank < 2) {
        shrink(self, &survivor);
    } else {
        MUST_FAIL(lmcoll_team_shrink(survivor.team, &shrunk), LMNGR_ERR_PEER, "of 4 ranks");
        MUST(lmcoll_team_derive(survivor.team, (const int[]){2, 3}, 2, 0, &shrunk));
        MUST(lmcoll_team_destroy(survivor.team));
        survivor = (struct survivor){shrunk, .size = 2, .ranks = {2, 3}};
    }
    MUST(sum_members(self, &survivor, 1));
    REQUIRE(members_of(&survivor) == (0xf & ~self->job->may_die), "the wrong ranks are left");
    MUST(lmcoll_team_destroy(survivor.team));
}

static void of_two_halves_the_first_goes_on_and_the_second_if_it_is_named(void)
{
    shared = job_share(sizeof *shared);
    job_run(&(struct job){.ranks = 4, .layout.nodes = "2", .may_die = 0xc, .limit_s = LIMIT_S}, lose_a_node);
    job_run(&(struct job){.ranks = 4, .layout.nodes = "2", .may_die = 0x3, .limit_s = LIMIT_S}, lose_a_node);
}

/* ---- A new process ---- */

/* This process's connected TCP sockets. */
struct connections {
    int count;
    ino_t sockets[64];
};

static struct connections connections_now(void)
{
    struct connections found = {0};
    for (int fd = 0; fd < 256 && found.count < (int)COUNT(found.sockets); fd++) {
        struct sockaddr_storage peer = {0};
        struct stat status;
        if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) != 0 || peer.ss_family == AF_UNIX ||
            fstat(fd, &status) != 0)
            continue;
        found.sockets[found.count++] = status.st_ino;
    }
    return found;
}

static int count_new(const struct connections *before)
{
    struct connections now = connections_now();
    int count = now.count;
    for (int i = 0; i < now.count; i++)
        for (int j = 0; j < before->count; j++)
            count -= now.sockets[i] == before->sockets[j];
    return count;
}

/* Every pair talks, in messages that are long enough to be registered. */
static void exchange_all(struct rank *self, const struct survivor *survivor)
{
    enum { BLOCK = 20000 };
    static uint64_t sent[MOST][BLOCK], received[MOST][BLOCK];
    for (int i = 0; i < survivor->size * BLOCK; i++)
        sent[i / BLOCK][i % BLOCK] = (uint64_t)self->rank * MOST + (uint64_t)survivor->ranks[i / BLOCK];
    MUST(lmcoll_alltoall(survivor->team, sent, received, sizeof sent[0]));
    for (int i = 0; i < survivor->size * BLOCK; i++)
        REQUIRE(received[i / BLOCK][i % BLOCK] == (uint64_t)survivor->ranks[i / BLOCK] * MOST + (uint64_t)self->rank,
                "a wrong word came from member %d", i / BLOCK);
    MUST(sum_members(self, survivor, 1));
}

static struct survivor join_with(struct rank *self, const int *ranks, int size, int channel, lmcoll_team *predecessor)
{
    struct survivor survivor = {.size = size};
    struct circle circle = {.wire = self->world.wire, .size = size, .channel = channel};
    lmcoll_bootstrap bootstrap = circle_bootstrap(&circle);
    lmcoll_team_params params = self->params;
    for (int i = 0; i < size; i++) {
        circle.ranks[i] = survivor.ranks[i] = ranks[i];
        params.rank = ranks[i] == self->rank ? i : params.rank;
    }
    params.size = size;
    params.bootstrap = &bootstrap;
    params.p2p = NULL;
    params.predecessor = predecessor;
    MUST(lmcoll_team_create(&params, &survivor.team));
    return survivor;
}

/* Rank 4 takes the number that the dead rank 0 had, and the survivors change theirs. Then rank 2 dies too. */
static void take_in_a_newcomer(struct rank *self)
{
    struct usage before = usage_now();
    struct survivor old = {0};
    if (self->rank < 4) {
        old = join_with(self, (const int[]){0, 1, 2, 3}, 4, 1, NULL);
        exchange_all(self, &old);
        shared->ready++;
        await_count(&shared->ready, 4);
        if (self->rank == 0)
            raise(SIGKILL);
        MUST_FAIL(sum_members(self, &old, 1), LMNGR_ERR_PEER, "");
        shrink(self, &old);
        exchange_all(self, &old);
    }
    struct connections kept = connections_now();
    struct survivor grown = join_with(self, (const int[]){4, 3, 1, 2}, 4, 2, old.team);
    exchange_all(self, &grown);
    if (old.team) {
        /* With a node for each rank, a survivor has one new peer, and both may have called at once. */
        for (double end = seconds_now() + 10; count_new(&kept) > 1 && seconds_now() < end;)
            usleep(1000);
        REQUIRE(count_new(&kept) <= 1, "%d connections are new", count_new(&kept));
        exchange_all(self, &old);
        MUST(lmcoll_team_destroy(old.team));
    }
    exchange_all(self, &grown);
    shared->ended++;
    await_count(&shared->ended, 4);
    if (self->rank == 2)
        raise(SIGKILL);
    MUST_FAIL(sum_members(self, &grown, 1), LMNGR_ERR_PEER, "rank 3");
    grown.generation = 1;
    shrink(self, &grown);
    REQUIRE(members_of(&grown) == 0x1a, "the members are %#jx", (uintmax_t)members_of(&grown));
    exchange_all(self, &grown);
    MUST(lmcoll_team_destroy(grown.team));
    usage_require_released(&before);
}

static void a_new_process_joins_on_the_survivors_connections(void)
{
    static const char *const nodes[] = {"1", "2", NULL};
    for (size_t i = 0; i < COUNT(nodes); i++) {
        shared = job_share(sizeof *shared);
        job_run(&(struct job){.ranks = 5, .layout.nodes = nodes[i], .may_die = 0x5, .limit_s = LIMIT_S},
                take_in_a_newcomer);
    }
}

/* ---- The rest of the contract ---- */

static void name_the_dead(struct rank *self)
{
    struct survivor survivor = join(self);
    REQUIRE(info_of(survivor.team).gone_count == 0, "a healthy team has lost a rank");
    MUST_FAIL(lmcoll_team_shrink(NULL, &survivor.team), LMNGR_ERR_ARG, "team");
    MUST_FAIL(lmcoll_team_shrink(survivor.team, NULL), LMNGR_ERR_ARG, "place");
    /* The shrink fails the team for the ranks that are waiting on it, and keeps them all. */
    if (self->rank != 0)
        MUST_FAIL(sum_members(self, &survivor, 1), LMNGR_ERR_PEER, "rank 0 aborted");
    shrink(self, &survivor);
    REQUIRE(survivor.size == 3, "a healthy team lost a rank");
    if (self->rank == 1)
        raise(SIGKILL);
    MUST_FAIL(sum_members(self, &survivor, 1), LMNGR_ERR_PEER, "rank 1 died");
    lmcoll_team_info info = info_of(survivor.team);
    REQUIRE(info.gone_count == 1 && info.gone[0] == 1, "%d ranks are gone", info.gone_count);
    MUST(lmcoll_team_destroy(survivor.team));
}

static void a_failed_team_names_the_dead(void)
{
    shared = job_share(sizeof *shared);
    job_run(&(struct job){.ranks = 3, .may_die = 1 << 1, .limit_s = LIMIT_S}, name_the_dead);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(survivors_agree_whenever_ranks_are_killed),
                                             CASE(seven_survivors_go_on),
                                             CASE(the_first_rank_may_die_after_its_vote),
                                             CASE(at_most_one_side_goes_on),
                                             CASE(of_two_halves_the_first_goes_on_and_the_second_if_it_is_named),
                                             CASE(a_new_process_joins_on_the_survivors_connections),
                                             CASE(a_failed_team_names_the_dead)};
    setenv("LMNGR_TRANSPORTS", "shm,tcp", 0);
    return run_cases(argc, argv, cases, COUNT(cases));
}
