/* LMCOLL_AVG divides once, by the size of the team that it runs on. */
#include "common.h"

static void average_everything(struct rank *self)
{
    static const lmcoll_collective reductions[] = {LMCOLL_REDUCE, LMCOLL_ALLREDUCE, LMCOLL_REDUCE_SCATTER,
                                                   LMCOLL_REDUCE_SCATTER_BLOCK};
    static const struct element elements[] = {{LMCOLL_FLOAT16, LMCOLL_AVG, 2, BUILT_IN},
                                              {LMCOLL_BFLOAT16, LMCOLL_AVG, 2, BUILT_IN},
                                              {LMCOLL_FLOAT, LMCOLL_AVG, sizeof(float), BUILT_IN},
                                              {LMCOLL_DOUBLE, LMCOLL_AVG, sizeof(double), BUILT_IN},
                                              {LMCOLL_COMPLEX_DOUBLE, LMCOLL_AVG, 2 * sizeof(double), BUILT_IN}};
    static const size_t counts[] = {0, 1, 33, 3000};
    lmcoll_team *team = rank_join(self);
    for (size_t i = 0; i < COUNT(reductions) * COUNT(counts) * COUNT(elements); i++) {
        const struct shape shape = {.collective = reductions[i % COUNT(reductions)],
                                    .ranks = self->size,
                                    .root = (int)i % self->size,
                                    .element = elements[i % COUNT(elements)],
                                    .count = counts[i / COUNT(reductions) / COUNT(elements)],
                                    .in_place = scramble(i, 0) & 1,
                                    .seed = i};
        trial_run(team, &shape, self->rank, 2);
    }
    MUST(lmcoll_team_destroy(team));
}

static void every_reduction_averages(void)
{
    job_run(&(struct job){.ranks = 1, .limit_s = LIMIT_S}, average_everything);
    run_on_layouts((struct job){.ranks = 3}, average_everything);
}

static void average_beside_sums(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    double own = self->rank + 1, result = 0;
    const lmcoll_args args = {sizeof args, LMCOLL_ALLREDUCE, 0, &own, &result, 1, LMCOLL_DOUBLE, .op = LMCOLL_AVG};
    lmcoll_request *request;
    MUST(lmcoll_request_create(world, &args, &request));
    for (int i = 0; i < 3; i++) {
        MUST(lmcoll_allreduce(world, &own, &result, 1, LMCOLL_DOUBLE, LMCOLL_SUM));
        REQUIRE(result == 6, "the sum is %g", result);
        MUST(lmcoll_request_start(request));
        MUST(lmcoll_request_wait(request));
        MUST(lmcoll_request_test(request));
        REQUIRE(result == 2, "the average is %g", result);
    }
    MUST(lmcoll_request_free(request));
    result = -1;
    MUST(lmcoll_reduce(world, &own, &result, 1, LMCOLL_DOUBLE, LMCOLL_AVG, 1));
    REQUIRE(result == (self->rank == 1 ? 2 : -1), "the reduction left %g", result);
    if (self->rank > 0) {
        lmcoll_team *pair = rank_subteam(self, world, (int[]){2, 1}, 2);
        MUST(lmcoll_run(pair, &args));
        REQUIRE(result == 2.5, "the pair's average is %g", result);
        MUST(lmcoll_team_destroy(pair));
    }
    MUST_FAIL(lmcoll_allreduce(world, &own, &result, 1, LMCOLL_INT64, LMCOLL_AVG), LMNGR_ERR_ARG, "use SUM");
    lmcoll_args scan = args;
    scan.collective = LMCOLL_SCAN;
    MUST_FAIL(lmcoll_run(world, &scan), LMNGR_ERR_ARG, "a scan");
    MUST(lmcoll_team_destroy(world));
}

static void averages_and_sums_do_not_mix(void)
{
    job_run(&(struct job){.ranks = 3, .limit_s = LIMIT_S}, average_beside_sums);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(every_reduction_averages), CASE(averages_and_sums_do_not_mix)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
