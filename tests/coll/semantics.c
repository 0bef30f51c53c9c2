/* What the random suite cannot show, or shows only by chance. */
#include "harness/algorithms.h"
#include "harness/cases.h"

#include "tests/reduce/reference.h"
#include <stdatomic.h>

static atomic_int *entered;

/* Each rank in turn is the last to enter. */
static void enter_late(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const lmcoll_args args = {.struct_size = sizeof args, .collective = LMCOLL_BARRIER};
    lmcoll_request *request;
    MUST(lmcoll_request_create(team, &args, &request));
    for (int turn = 0; turn < self->size; turn++) {
        if (turn == self->rank)
            usleep(2000);
        ++*entered;
        if (one_in(&self->seed, 2)) {
            MUST(lmcoll_barrier(team));
        } else {
            MUST(lmcoll_request_start(request));
            MUST(lmcoll_request_wait(request));
        }
        REQUIRE(*entered >= (turn + 1) * self->size, "barrier %d ended before all ranks had entered it", turn);
    }
    MUST(lmcoll_request_free(request));
    MUST(lmcoll_team_destroy(team));
}

static void run_barriers(void)
{
    static const struct job jobs[] = {{.ranks = 2},
                                      {.ranks = 7},
                                      {.ranks = 7, .layout.nodes = "1"},
                                      {.ranks = 9, .layout = {"5,1,3", ORDER_SHUFFLED, BIND_PACKED}}};
    for (size_t i = 0; i < COUNT(jobs); i++) {
        *entered = 0;
        job_run(&jobs[i], enter_late);
    }
}

static void no_rank_leaves_a_barrier_before_all_have_entered(void)
{
    entered = job_share(sizeof *entered);
    job_run(&(struct job){.ranks = 17}, enter_late);
    run_barriers();
    for (size_t turn = 0, turns = learn_algorithms(); turn < least(turns, 3); turn++) {
        force_algorithms(turn, NULL);
        run_barriers();
    }
}

static void reduce_every_type(struct rank *self)
{
    static const lmcoll_collective reductions[] = {LMCOLL_REDUCE, LMCOLL_SCAN, LMCOLL_EXSCAN, LMCOLL_REDUCE_SCATTER};
    lmcoll_team *team = rank_join(self);
    uint64_t seed = self->job->seed;
    for (lmcoll_type type = 0; type <= LMCOLL_DOUBLE_DOUBLE; type++) {
        for (lmcoll_op op = 0; op <= LMCOLL_MAXLOC; op++) {
            if (!reference_applies(type, op)) {
                MUST_FAIL(lmcoll_allreduce(team, NULL, NULL, 0, type, op), LMNGR_ERR_ARG, "does not apply");
                continue;
            }
            struct shape shape = shape_of_bytes(LMCOLL_ALLREDUCE, self->size, 1 + draw(&seed, 130));
            shape.element = (struct element){type, op, reference_size(type), BUILT_IN};
            trial_run(team, &shape, self->rank, 1);
            shape.collective = PICK(&seed, reductions);
            shape.count = 1 + draw(&seed, 40000) / shape.element.size;
            trial_run(team, &shape, self->rank, 1);
        }
    }
    MUST(lmcoll_team_destroy(team));
}

static void every_type_reduces_with_every_operation_that_applies(void)
{
    job_run(&(struct job){.ranks = 3}, reduce_every_type);
}

static void run_at_edges(struct rank *self)
{
    static const size_t edges[] = {1,        56,       256,       4 * KIB,   8 * KIB,  16 * KIB,
                                   32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB};
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < COUNT(edges); i++)
        for (size_t len = edges[i] - 1; len <= edges[i] + 1; len++)
            run_each(team, self->rank, self->size, len, 1);
    MUST(lmcoll_team_destroy(team));
}

static void every_collective_is_right_on_both_sides_of_every_threshold(void)
{
    job_run(&(struct job){.ranks = 2}, run_at_edges);
    job_run(&(struct job){.ranks = 3}, run_at_edges);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1"}, run_at_edges);
}

static void run_at_every_root(struct rank *self)
{
    static const lmcoll_collective rooted[] = {LMCOLL_BCAST,   LMCOLL_REDUCE,  LMCOLL_GATHER,
                                               LMCOLL_GATHERV, LMCOLL_SCATTER, LMCOLL_SCATTERV};
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < 2 * COUNT(rooted); i++) {
        struct shape shape = shape_of_bytes(rooted[i / 2], self->size, i % 2 ? 70000 : 7);
        shape.in_place = true;
        for (shape.root = 0; shape.root < self->size; shape.root++, shape.seed++)
            trial_run(team, &shape, self->rank, 1);
    }
    MUST(lmcoll_team_destroy(team));
}

static void in_place_works_at_every_root(void)
{
    job_run(&(struct job){.ranks = 5}, run_at_every_root);
    job_run(&(struct job){.ranks = 9, .layout = {"5,1,3", ORDER_SHUFFLED, BIND_PACKED}}, run_at_every_root);
}

static void reduce_in_order(struct rank *self)
{
    static const lmcoll_collective reductions[] = {LMCOLL_REDUCE,         LMCOLL_ALLREDUCE,
                                                   LMCOLL_REDUCE_SCATTER, LMCOLL_REDUCE_SCATTER_BLOCK,
                                                   LMCOLL_SCAN,           LMCOLL_EXSCAN};
    static const size_t elements[][2] = {{7, 3}, {24, 1000}, {300001, 2}};
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < COUNT(reductions) * COUNT(elements); i++) {
        struct shape shape =
            shape_of_bytes(reductions[i / COUNT(elements)], self->size, elements[i % COUNT(elements)][1]);
        shape.element = (struct element){.size = elements[i % COUNT(elements)][0], .kind = USER_ORDERED};
        shape.root = (int)i % self->size;
        shape.in_place = (i + self->job->layout.order) % 2;
        trial_run(team, &shape, self->rank, 1);
    }
    MUST(lmcoll_team_destroy(team));
}

static void rank_order_is_kept_on_nodes_of_3_1_and_2(void)
{
    for (enum order order = ORDER_BLOCK; order <= ORDER_SHUFFLED; order++)
        job_run(&(struct job){.ranks = 6, .layout = {"3,1,2", order, BIND_NONE}}, reduce_in_order);
}

static void join_with_caches_above_numa_nodes(struct rank *self)
{
    set_option("HWLOC_SYNTHETIC", "package:2 l3:2 numa:2 core:2 pu:1");
    run_mix(self, rank_join(self), 20, 300000);
}

static void levels_nest_when_a_cache_spans_numa_nodes(void)
{
    job_run(&(struct job){.ranks = 10, .layout.binding = BIND_PACKED}, join_with_caches_above_numa_nodes);
}

/* Rank 0 sends the same bytes to ranks 1 and 2. Rank 2 has room for them while rank 1's ring is still full. */
static void scan_ahead_of_late_rank(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const struct shape shape = shape_of_bytes(LMCOLL_SCAN, self->size, 128);
    for (int turn = 0; turn < 4; turn++) {
        if (self->rank == 1)
            usleep(20000);
        trial_run(team, &shape, self->rank, 100);
    }
    MUST(lmcoll_team_destroy(team));
}

static void bytes_for_several_peers_reach_each_once(void)
{
    set_option("LMNGR_ALGORITHM", "scan:direct");
    job_run(&(struct job){.ranks = 4, .layout.nodes = "3,1"}, scan_ahead_of_late_rank);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(no_rank_leaves_a_barrier_before_all_have_entered),
                                             CASE(every_type_reduces_with_every_operation_that_applies),
                                             CASE(every_collective_is_right_on_both_sides_of_every_threshold),
                                             CASE(levels_nest_when_a_cache_spans_numa_nodes),
                                             CASE(in_place_works_at_every_root),
                                             CASE(bytes_for_several_peers_reach_each_once),
                                             CASE(rank_order_is_kept_on_nodes_of_3_1_and_2)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
