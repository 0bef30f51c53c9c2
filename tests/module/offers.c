/* A module gets the tasks that it offered to run, and no others. The probe itself checks each that it gets. */
#include "probe.h"

static const struct element bytes = {LMCOLL_BYTE, LMCOLL_SUM, 1, BUILT_IN};

/* Whether this rank's probe had a part in the call, whose result is checked. */
static bool gets(const struct probe *probe, struct rank *self, lmcoll_team *team, lmcoll_collective collective,
                 struct element element, size_t count)
{
    size_t before = probe_tasks(probe);
    const struct shape shape = {
        .collective = collective, .ranks = self->size, .root = 1, .element = element, .count = count};
    trial_run(team, &shape, self->rank, 1);
    return probe_tasks(probe) > before;
}

#define GETS(wanted, collective, ...)                                                                                  \
    REQUIRE(gets(probe, self, team, LMCOLL_##collective, __VA_ARGS__) == (wanted), "the probe %s it",                  \
            (wanted) ? "lacked" : "had")

/* On these every rank is a member of one group. */
static void on_each_level(rank_body *body)
{
    probe_job((struct job){.ranks = 3}, body);
    probe_job((struct job){.ranks = 3, .layout.nodes = "1"}, body);
}

static void with_a_narrow_offer(struct rank *self)
{
    struct probe *probe = probe_register("probe", 110, OPERATIONS);
    probe->offer = (lmcoll_operation){.max_len = 1000, .types = BIT(DOUBLE) | BIT(INT32), .ops = BIT(SUM) | BIT(MIN)};
    lmcoll_team *team = rank_join(self);
    const struct element sum = {LMCOLL_DOUBLE, LMCOLL_SUM, 8, BUILT_IN};
    GETS(true, ALLREDUCE, sum, 64);
    GETS(false, ALLREDUCE, sum, 65);
    GETS(false, ALLREDUCE, sum, 0);
    GETS(true, REDUCE, (struct element){LMCOLL_INT32, LMCOLL_MIN, 4, BUILT_IN}, 128);
    GETS(true, ALLREDUCE, (struct element){LMCOLL_DOUBLE, LMCOLL_AVG, 8, BUILT_IN}, 64);
    GETS(false, ALLREDUCE, (struct element){LMCOLL_DOUBLE, LMCOLL_MAX, 8, BUILT_IN}, 64);
    GETS(false, ALLREDUCE, (struct element){LMCOLL_INT64, LMCOLL_SUM, 8, BUILT_IN}, 64);
    GETS(false, ALLREDUCE, (struct element){.size = 8, .kind = USER_COMMUTATIVE}, 64);
    GETS(true, BCAST, bytes, 512);
    GETS(false, BCAST, bytes, 513);
    GETS(true, BARRIER, bytes, 0);
    GETS(false, ALLGATHER, bytes, 8);
    MUST(lmcoll_team_destroy(team));
}

static void lengths_types_and_operations_are_honoured(void)
{
    on_each_level(with_a_narrow_offer);
}

static void with_huge_elements(struct rank *self)
{
    struct probe *probe = probe_register("probe", 110, OPERATIONS);
    probe->offer.max_len = 256 * KIB;
    lmcoll_team *team = rank_join(self);
    GETS(true, ALLREDUCE, bytes, 600000);
    for (lmcoll_collective collective = LMCOLL_REDUCE; collective <= LMCOLL_ALLREDUCE; collective++)
        REQUIRE(!gets(probe, self, team, collective, (struct element){.size = 300001, .kind = USER_COMMUTATIVE}, 2),
                "the probe had it");
    MUST(lmcoll_team_destroy(team));
}

static void an_element_longer_than_a_segment_honours_max_len(void)
{
    probe_job((struct job){.ranks = 3, .layout.nodes = "2,1"}, with_huge_elements);
}

static void with_and_without_order(struct rank *self)
{
    struct probe *probe = probe_register("probe", 110, OPERATIONS);
    for (int turn = 0; turn < 4; turn++) {
        bool is_ordered = turn & 1, is_reproducible = turn & 2;
        probe->offer.flags = is_ordered ? LMCOLL_OPERATION_ORDERED : 0;
        set_option("LMNGR_REPRODUCIBLE", is_reproducible ? "1" : "0");
        lmcoll_team *team = rank_join(self);
        GETS(is_ordered, ALLREDUCE, (struct element){.size = 6, .kind = USER_ORDERED}, 100);
        GETS(is_ordered, REDUCE, (struct element){.size = 6, .kind = USER_ORDERED}, 100);
        GETS(is_ordered || !is_reproducible, ALLREDUCE, (struct element){.size = 6, .kind = USER_COMMUTATIVE}, 100);
        GETS(true, BCAST, bytes, 100);
        /* From the left this gives 1, and from the right 0. */
        double value = self->rank == 0 ? 1e100 : self->rank == 1 ? -1e100 : 1;
        MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &value, 1, LMCOLL_DOUBLE, LMCOLL_SUM));
        REQUIRE(value == (is_ordered || is_reproducible), "the sum is %g", value);
        MUST(lmcoll_team_destroy(team));
    }
}

static void only_ordered_offers_get_ordered_reductions(void)
{
    on_each_level(with_and_without_order);
}

enum { DIFFERENCES = 7 };

static void differ(struct probe *probe, int difference)
{
    probe->offer.max_len >>= difference == 0;
    probe->offer.types >>= difference == 1;
    probe->offer.ops >>= difference == 2;
    probe->offer.flags = difference == 3 ? LMCOLL_OPERATION_ORDERED : 0;
    probe->collectives = difference == 4 ? BIT(ALLREDUCE) : difference == 5 ? 0 : UINT64_MAX;
    probe->levels = difference == 6 ? 0 : UINT64_MAX;
}

static void with_differing_offers(struct rank *self)
{
    struct probe *probe = probe_register("probe", 110, OPERATIONS);
    const lmcoll_operation usual = probe->offer;
    for (int difference = 0; difference < DIFFERENCES; difference++) {
        probe->offer = usual;
        if (self->rank == 2)
            differ(probe, difference);
        lmcoll_team *team = rank_join(self);
        require_transports(team, self->job->layout.nodes ? "p2p" : "shm");
        require_note(team, "ranks 0 and 2 make different offers", true);
        GETS(false, ALLREDUCE, bytes, 8);
        GETS(false, BCAST, bytes, 8);
        /* Those that agree still use it among themselves. */
        if (self->rank < 2) {
            lmcoll_team *pair = rank_subteam(self, team, (const int[]){1, 0}, 2);
            size_t before = probe_tasks(probe);
            MUST(lmcoll_barrier(pair));
            REQUIRE(probe_tasks(probe) == before + 1, "the pair did not use it");
            MUST(lmcoll_team_destroy(pair));
        }
        MUST(lmcoll_team_destroy(team));
    }
}

static void offers_that_differ_are_not_taken(void)
{
    on_each_level(with_differing_offers);
}

/* The seed's low bits choose what is offered, and whether rank 0, and with it some groups, declines. */
static void with_the_mix(struct rank *self)
{
    uint64_t seed = self->job->seed;
    struct probe *probe = probe_register("probe", seed & 1 ? 110 : 90, OPERATIONS);
    if (seed & 2)
        probe->offer = (lmcoll_operation){.max_len = 8 * KIB,
                                          .types = UINT64_C(0x5555555555555555),
                                          .ops = ~BIT(MAX),
                                          .flags = LMCOLL_OPERATION_ORDERED};
    if (seed & 4 && self->rank == 0)
        probe->levels = 0;
    run_mix(self, rank_join(self), 40, 300000);
    REQUIRE(self->rank != 3 || probe_tasks(probe) > 0, "the probe was never used");
}

static void the_mix_runs_over_operations(void)
{
    for (uint64_t seed = 0; seed < 4; seed++)
        probe_job((struct job){.ranks = 4, .layout.nodes = seed & 1 ? NULL : "1", .seed = seed}, with_the_mix);
    for (uint64_t seed = 8; seed < 16; seed += 2)
        probe_job((struct job){.ranks = 6, .layout.nodes = "3,2,1", .seed = seed | 1}, with_the_mix);
}

static void with_two_rails(struct rank *self)
{
    struct probe *probe = probe_register("probe", 50, MESSAGES | OPERATIONS);
    probe->carriers = 2;
    probe->levels = BIT(LEVEL_NETWORK);
    probe->offer.max_len = KIB;
    lmcoll_team *team = rank_join(self);
    GETS(self->rank % 2 == 0, ALLREDUCE, bytes, KIB);
    GETS(false, ALLREDUCE, bytes, MIB);
    REQUIRE(probe->carried > 0, "this rank carried nothing");
    MUST(lmcoll_team_destroy(team));
}

static void a_short_offer_leaves_long_vectors_all_their_rails(void)
{
    probe_job((struct job){.ranks = 4, .layout.nodes = "2"}, with_two_rails);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(lengths_types_and_operations_are_honoured),
                                             CASE(an_element_longer_than_a_segment_honours_max_len),
                                             CASE(only_ordered_offers_get_ordered_reductions),
                                             CASE(offers_that_differ_are_not_taken),
                                             CASE(the_mix_runs_over_operations),
                                             CASE(a_short_offer_leaves_long_vectors_all_their_rails)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
