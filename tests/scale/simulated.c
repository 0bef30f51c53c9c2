/* The real algorithms on a simulated network: right at any size, and cheap at large ones. */
#include "tests/coll/harness/algorithms.h"
#include "tests/coll/harness/cases.h"

#include "bench/scale/measure.h"

static size_t log_ceiling(size_t base, size_t value)
{
    size_t exponent = 0;
    for (size_t power = 1; power < value; power *= base)
        exponent++;
    return exponent;
}

static void check_barrier(const struct sim_rank *self)
{
    static int entered;
    entered++;
    MUST(lmcoll_barrier(self->team));
    REQUIRE(entered == self->size, "a barrier ended when %d of %d ranks had entered it", entered, self->size);
    sim_count();
    entered = 0;
    sim_count();
}

static void run_random(const struct sim_rank *self)
{
    check_barrier(self);
    uint64_t seed = scramble(*(const uint64_t *)self->arg, (uint64_t)self->size);
    for (int i = 0; i < 2 * COLLECTIVES; i++) {
        size_t most_bytes = i < COLLECTIVES ? 2 * KIB : 150 * KIB;
        const struct shape shape = shape_draw((lmcoll_collective)(i % COLLECTIVES), self->size, most_bytes, &seed);
        trial_run(self->team, &shape, self->rank, 1);
    }
}

static void every_size_from_1_to_33_is_right(void)
{
    uint64_t seed = 0;
    for (int size = 1; size <= 33; size++)
        sim_run(size, 1, run_random, &seed);
}

static void every_algorithm_is_right_at_every_size_from_1_to_33(void)
{
    static const char *const radices[] = {"2", "3", "4", "7", "64"};
    for (uint64_t turn = 0, turns = learn_algorithms(); turn < turns; turn++) {
        force_algorithms(turn, NULL);
        for (int size = 1; size <= 33; size++) {
            set_option("LMNGR_RADIX", radices[(turn + (size_t)size) % COUNT(radices)]);
            sim_run(size, 1, run_random, &turn);
        }
    }
}

/* With the default radix of 4, a tree's root has 3 children for each 2 doublings. A long vector's parts travel
 * between members at plus and minus each power of two, and then along a tree. */
static void require_bounds(const struct sim_rank *self, size_t nodes, size_t long_len)
{
    size_t doublings = log_ceiling(2, nodes);
    for (lmcoll_collective collective = LMCOLL_BARRIER; collective <= LMCOLL_ALLREDUCE; collective++) {
        struct sim_counts counts = measure(self, collective, collective == LMCOLL_BARRIER ? 0 : 8);
        REQUIRE(counts.steps >= 1 && counts.steps <= doublings + 1 && counts.connections <= 2 * doublings &&
                    counts.messages <= 2 * doublings,
                "a short %s on %zu nodes takes %zu steps, %zu messages and %zu connections",
                collective_names[collective], nodes, counts.steps, counts.messages, counts.connections);
    }
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_ALLREDUCE; collective++) {
        struct sim_counts counts = measure(self, collective, long_len);
        REQUIRE(counts.connections <= 4 * doublings, "a long %s on %zu nodes takes %zu connections",
                collective_names[collective], nodes, counts.connections);
        REQUIRE(collective != LMCOLL_ALLREDUCE || (counts.bytes >= long_len && counts.bytes * 10 <= long_len * 21),
                "in an allreduce of %zu bytes one of %zu nodes sends %zu", long_len, nodes, counts.bytes);
    }
}

struct extent {
    int nodes, per_node;
    size_t long_len;
};

static void run_bounds(const struct sim_rank *self)
{
    const struct extent *extent = self->arg;
    require_bounds(self, (size_t)extent->nodes, extent->long_len);
}

static void costs_grow_with_the_logarithm_of_the_nodes(void)
{
    static const struct extent extents[] = {{64, 1, 256 * KIB}, {100, 1, 256 * KIB}, {257, 1, 128 * KIB},
                                            {5, 1, 5 * MIB},    {4, 4, 2 * MIB},     {11, 3, 600 * KIB}};
    for (int nodes = 2; nodes <= 33; nodes++)
        sim_run(nodes, 1, run_bounds, &(struct extent){nodes, 1, 200000});
    for (size_t i = 0; i < COUNT(extents); i++)
        sim_run(extents[i].nodes, extents[i].per_node, run_bounds, &extents[i]);
}

/* In these every rank has a message for every other, which 4,096 ranks in one process cannot hold. */
static bool joins_all_pairs(lmcoll_collective collective)
{
    return collective == LMCOLL_ALLTOALLV || collective == LMCOLL_REDUCE_SCATTER ||
           collective == LMCOLL_REDUCE_SCATTER_BLOCK;
}

static void run_large(const struct sim_rank *self)
{
    check_barrier(self);
    require_bounds(self, (size_t)self->size, self->size > 1024 ? 32 * KIB : 128 * KIB);
    for (lmcoll_collective collective = LMCOLL_BCAST; collective <= LMCOLL_EXSCAN; collective++) {
        struct shape shape = shape_of_bytes(collective, self->size, 1);
        shape.root = self->size - 1 - (int)collective;
        if (collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE || collective >= LMCOLL_REDUCE_SCATTER)
            shape.element = (struct element){.size = 6, .kind = USER_ORDERED};
        if (self->size <= 1024 || !joins_all_pairs(collective))
            trial_run(self->team, &shape, self->rank, 1);
    }
}

static void a_team_of_1024_is_right_and_within_the_bounds(void)
{
    sim_run(1024, 1, run_large, NULL);
}

static void a_team_of_4096_is_right_and_within_the_bounds(void)
{
    sim_run(4096, 1, run_large, NULL);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(every_size_from_1_to_33_is_right), CASE(every_algorithm_is_right_at_every_size_from_1_to_33),
        CASE(costs_grow_with_the_logarithm_of_the_nodes), CASE(a_team_of_1024_is_right_and_within_the_bounds),
        CASE(a_team_of_4096_is_right_and_within_the_bounds)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
