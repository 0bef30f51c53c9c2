/* lmcoll_team_split() against a plain model of MPI_Comm_split(). */
#include "tests/coll/harness/cases.h"

#include <lmngr/pmix.h>
#include <signal.h>

/* `members` has each rank of `team` in the job. It splits the result again, down to single ranks. */
static void split_at_random(struct rank *self, lmcoll_team *team, const int *members, int size, uint64_t seed)
{
    int colors[MOST_RANKS] = {0}, keys[MOST_RANKS] = {0}, expected[MOST_RANKS], got[MOST_RANKS];
    int me = 0, count = 0, new_me = 0;
    for (int i = 0; i < size; i++) {
        colors[i] = one_in(&seed, 6) ? LMCOLL_NO_COLOR : (int)draw(&seed, 2) * INT32_MAX;
        keys[i] = ((int)draw(&seed, 3) - 1) * INT32_MAX;
        me = members[i] == self->rank ? i : me;
    }
    lmcoll_team *part = team;
    MUST(lmcoll_team_split(team, colors[me], keys[me], &part));
    REQUIRE(!part == (colors[me] == LMCOLL_NO_COLOR), "color %d gave the team %p", colors[me], (void *)part);
    if (!part)
        return;
    for (int key = -1; key <= 1; key++) {
        for (int i = 0; i < size; i++) {
            new_me = i == me && keys[i] == key * INT32_MAX ? count : new_me;
            if (colors[i] == colors[me] && keys[i] == key * INT32_MAX)
                expected[count++] = members[i];
        }
    }
    layout_check(part, self->places, expected, count);
    MUST(lmcoll_allgather(part, &self->rank, got, sizeof *got));
    REQUIRE(memcmp(got, expected, (size_t)count * sizeof *got) == 0, "the members are in another order");
    run_each(part, new_me, count, 100, 1);
    if (count > 1)
        split_at_random(self, part, expected, count, seed);
    MUST(lmcoll_team_destroy(part));
}

static void split_many_times(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    for (uint64_t round = 0; round < 4; round++)
        split_at_random(self, world, self->world.ranks, self->size, scramble(self->job->seed, round));
    MUST(lmcoll_team_destroy(world));
}

static void subteams_have_their_colors_ranks_in_the_order_of_keys(void)
{
    job_run(&(struct job){.ranks = 1, .seed = 1}, split_many_times);
    job_run(&(struct job){.ranks = 7, .layout.nodes = "4,3", .seed = 2}, split_many_times);
    set_option("LMNGR_CHECK", "1");
    job_run(&(struct job){.ranks = 5, .seed = 3}, split_many_times);
    set_option("LMNGR_CHECK", NULL);
    set_option("LMNGR_PROGRESS_THREAD", "1");
    job_run(&(struct job){.ranks = 4, .seed = 4}, split_many_times);
}

static void split_wrongly(struct rank *self)
{
    lmcoll_team *world = rank_join(self), *part = NULL;
    MUST_FAIL(lmcoll_team_split(NULL, 0, 0, &part), LMNGR_ERR_ARG, "NULL");
    MUST_FAIL(lmcoll_team_split(world, self->rank == 2 ? -5 : 0, 0, &part), LMNGR_ERR_ARG, "rank 2 gave");
    MUST_FAIL(lmcoll_team_split(world, 0, 0, self->rank == 1 ? NULL : &part), LMNGR_ERR_ARG, "rank 1 gave");
    run_each(world, self->rank, self->size, 100, 1);
    rank_meet(self);
    if (self->rank == 1)
        raise(SIGKILL);
    MUST_FAIL(lmcoll_team_split(world, 0, 0, &part), LMNGR_ERR_PEER, "rank 1 died");
    REQUIRE(!part, "a team was made");
    MUST(lmcoll_team_destroy(world));
}

static void one_ranks_mistake_or_death_is_an_error_on_all(void)
{
    job_run(&(struct job){.ranks = 3, .may_die = 1 << 1}, split_wrongly);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(subteams_have_their_colors_ranks_in_the_order_of_keys),
                                             CASE(one_ranks_mistake_or_death_is_an_error_on_all)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
