/* Sums and averages of the 16-bit floating types are rounded once, whatever the collective, length and layout. */
#include "bcol/reduce/half.h"
#include "tests/coll/harness/cases.h"

struct sum {
    lmcoll_collective collective;
    lmcoll_type type;
    lmcoll_op op;
    size_t count; /* of the vector, or of the longest block */
    uint64_t seed;
    bool is_huge; /* every operand is the largest finite value */
};

static uint16_t narrow(const struct sum *sum, double value)
{
    return sum->type == LMCOLL_FLOAT16 ? narrow_float16((float)value) : narrow_bfloat16((float)value);
}

static double widen(const struct sum *sum, uint16_t value)
{
    return sum->type == LMCOLL_FLOAT16 ? widen_float16(value) : widen_bfloat16(value);
}

/* A multiple of 1/16 below 16, so that a sum in floats is exact in any order, and a sum in 16 bits seldom is. */
static uint16_t operand(const struct sum *sum, int rank, size_t index)
{
    if (sum->is_huge)
        return (sum->type == LMCOLL_FLOAT16 ? FLOAT16_INFINITY : BFLOAT16_INFINITY) - 1;
    uint64_t bits = scramble(sum->seed + index % 1009, (uint64_t)rank);
    return narrow(sum, (double)(bits % 255 + 1) / 16 * (sum->type == LMCOLL_FLOAT16 && bits >> 63 ? 8 : 1));
}

static void check_results(const struct sum *sum, const uint16_t *results, size_t first, size_t count, int ranks)
{
    for (size_t i = 0; i < count; i++) {
        /* The operands repeat, and so do the results. */
        uint16_t wanted = results[i % 1009];
        if (i < 1009) {
            double total = 0;
            for (int rank = 0; rank < ranks; rank++)
                total += widen(sum, operand(sum, rank, first + i));
            wanted = narrow(sum, sum->op == LMCOLL_AVG ? total / ranks : total);
        }
        REQUIRE(results[i] == wanted, "collective %d, type %d, op %d, count %zu: element %zu is %g instead of %g",
                sum->collective, sum->type, sum->op, sum->count, i, widen(sum, results[i]), widen(sum, wanted));
    }
}

static void run_sum(lmcoll_team *team, const struct rank *self, const struct sum *sum)
{
    bool is_uneven = sum->collective == LMCOLL_REDUCE_SCATTER;
    bool scatters = is_uneven || sum->collective == LMCOLL_REDUCE_SCATTER_BLOCK;
    size_t *counts = allocate((size_t)self->size, sizeof *counts), total = scatters ? 0 : sum->count, first = 0;
    uint64_t seed = sum->seed;
    for (int rank = 0; scatters && rank < self->size; rank++) {
        counts[rank] = !is_uneven || one_in(&seed, 3) ? sum->count : one_in(&seed, 2) ? draw(&seed, sum->count) : 0;
        first += rank < self->rank ? counts[rank] : 0;
        total += counts[rank];
    }
    int root = (int)draw(&seed, (size_t)self->size), operands = self->size;
    if (sum->collective == LMCOLL_SCAN || sum->collective == LMCOLL_EXSCAN)
        operands = self->rank + (sum->collective == LMCOLL_SCAN);
    bool receives = operands > 0 && (sum->collective != LMCOLL_REDUCE || self->rank == root);
    bool in_place = one_in(&seed, 2) && (receives || sum->collective == LMCOLL_EXSCAN);
    size_t count = !receives ? 0 : scatters ? counts[self->rank] : total;

    uint16_t *send = allocate(total + 1, sizeof *send), *recv = in_place ? send : allocate(count + 1, sizeof *recv);
    for (size_t i = 0; i < total; i++)
        send[i] = i < 1009 ? operand(sum, self->rank, i) : send[i - 1009];
    const lmcoll_args args = {
        sizeof args, sum->collective,      root, in_place ? LMCOLL_IN_PLACE : send, recv, sum->count, sum->type,
        sum->op,     .recv_counts = counts};
    MUST(lmcoll_run(team, &args));
    check_results(sum, recv, first, count, operands);
    REQUIRE(recv[in_place ? total : count] == 0, "collective %d wrote past its result", sum->collective);
    free(in_place ? NULL : recv);
    free(send);
    free(counts);
}

static void add_up(struct rank *self)
{
    static const lmcoll_collective collectives[] = {LMCOLL_ALLREDUCE,      LMCOLL_REDUCE, LMCOLL_REDUCE_SCATTER_BLOCK,
                                                    LMCOLL_REDUCE_SCATTER, LMCOLL_SCAN,   LMCOLL_EXSCAN};
    static const size_t counts[] = {0, 1, 29, 2048, 2049, 9001, 600001};
    lmcoll_team *team = rank_join(self);
    uint64_t seed = self->job->seed;
    for (size_t i = 0; i < COUNT(collectives) * COUNT(counts); i++) {
        size_t kind = i / COUNT(counts), count = counts[i % COUNT(counts)];
        if (self->size > 8 && kind > 0 && i % 3 != 0)
            continue;
        struct sum sum = {.collective = collectives[kind],
                          .type = one_in(&seed, 2) ? LMCOLL_FLOAT16 : LMCOLL_BFLOAT16,
                          .op = kind < 4 && one_in(&seed, 2) ? LMCOLL_AVG : LMCOLL_SUM,
                          .count = (kind == 2 || kind == 3) && count > 9001 ? count / (size_t)self->size : count,
                          .seed = seed};
        run_sum(team, self, &sum);
        sum.op = LMCOLL_AVG;
        sum.is_huge = true;
        if (kind < 4 && count <= 9001)
            run_sum(team, self, &sum);
    }
    MUST(lmcoll_team_destroy(team));
}

static void few_ranks(void)
{
    job_run(&(struct job){.ranks = 1}, add_up);
    job_run(&(struct job){.ranks = 2, .seed = 1}, add_up);
    run_on_layouts((struct job){.ranks = 3, .seed = 2, .limit_s = JOB_LIMIT_S}, add_up);
    run_on_layouts((struct job){.ranks = 8, .seed = 5, .limit_s = JOB_LIMIT_S}, add_up);
}

/* The tuner tries every way of moving a long vector, in which folds come in other pieces. */
static void add_up_often(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    for (uint64_t seed = 0; seed < 120; seed++)
        run_sum(team, self,
                &(struct sum){seed < 60 ? LMCOLL_ALLREDUCE : LMCOLL_REDUCE, LMCOLL_BFLOAT16, LMCOLL_SUM, 150001, seed,
                              false});
    MUST(lmcoll_team_destroy(team));
}

static void under_every_variant(void)
{
    job_run(&(struct job){.ranks = 4}, add_up_often);
}

static void under_a_forced_algorithm(void)
{
    set_option("LMNGR_ALGORITHM", "allreduce:doubling");
    job_run(&(struct job){.ranks = 5, .seed = 10}, add_up);
}

static void many_ranks(void)
{
    job_run(&(struct job){.ranks = 16, .seed = 11, .layout.binding = BIND_PACKED}, add_up);
    job_run(&(struct job){.ranks = 64, .seed = 8, .machine = MACHINE_CHIPLETS, .layout.binding = BIND_PACKED}, add_up);
}

static void reproducibly(void)
{
    set_option("LMNGR_REPRODUCIBLE", "1");
    set_option("LMNGR_CHECK", "1");
    job_run(&(struct job){.ranks = 5, .seed = 9}, add_up);
}

static void differ_in_count(struct rank *self)
{
    static uint16_t send[3 * 6000], recv[6000];
    lmcoll_team *team = rank_join(self);
    const lmcoll_args args = {sizeof args,
                              LMCOLL_REDUCE_SCATTER_BLOCK,
                              .send = send,
                              .recv = recv,
                              .count = self->rank == 1 ? 5000 : 6000,
                              .type = LMCOLL_BFLOAT16};
    REQUIRE(lmcoll_run(team, &args) < 0, "rank %d got a sum", self->rank);
    MUST(lmcoll_team_destroy(team));
}

static void counts_that_differ_give_no_sum(void)
{
    job_run(&(struct job){.ranks = 3}, differ_in_count);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(few_ranks),  CASE(under_every_variant), CASE(under_a_forced_algorithm),
        CASE(many_ranks), CASE(reproducibly),        CASE(counts_that_differ_give_no_sum)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
