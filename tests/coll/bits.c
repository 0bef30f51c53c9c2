/* Sums that round differently in every order still give the same bits. */
#include "harness/cases.h"

#include <lmngr/mpool.h>

/* Element i has the inputs of element i % PERIOD, so one table holds the results for any length. */
enum { PERIOD = 127, PASSES = 14 };

static const lmcoll_collective reductions[] = {LMCOLL_ALLREDUCE, LMCOLL_REDUCE, LMCOLL_REDUCE_SCATTER_BLOCK,
                                               LMCOLL_SCAN, LMCOLL_EXSCAN};
static const size_t counts[] = {1, 7, 300, 1500, 5000, 40000};

/* Hashes of each rank's results. The first job to get here sets them, and every later one must match. */
struct record {
    bool any_length;
    uint64_t hashes[COUNT(reductions)][COUNT(counts)][MOST_RANKS];
    uint64_t elements[COUNT(reductions)][MOST_RANKS][PERIOD];
    bool known[COUNT(reductions)][MOST_RANKS][PERIOD];
};

struct run {
    struct record *record;
    bool shared_buffers;
    int passes;
};

static double input(int rank, size_t index)
{
    static const double values[] = {1e16, 1, -1e16, 1, 0.1, 3};
    uint64_t seed = scramble((uint64_t)rank, index % PERIOD);
    return PICK(&seed, values);
}

static void compare_elements(struct record *record, size_t reduction, int rank, const double *out, size_t count)
{
    size_t first = reductions[reduction] == LMCOLL_REDUCE_SCATTER_BLOCK ? (size_t)rank * count : 0;
    for (size_t i = 0; i < count; i++) {
        size_t index = (first + i) % PERIOD;
        uint64_t bits, *recorded = &record->elements[reduction][rank][index];
        memcpy(&bits, &out[i], sizeof bits);
        REQUIRE(!record->known[reduction][rank][index] || *recorded == bits, "%s of %zu: element %zu is now %.17g",
                collective_names[reductions[reduction]], count, i, out[i]);
        record->known[reduction][rank][index] = true;
        *recorded = bits;
    }
}

static uint64_t hash_of(const double *out, size_t count)
{
    uint64_t hash = 0, bits;
    for (size_t i = 0; i < count; i++) {
        memcpy(&bits, &out[i], sizeof bits);
        hash = scramble(hash, bits);
    }
    return hash | 1;
}

static void reduce_once(struct rank *self, lmcoll_team *team, const lmcoll_args *args)
{
    if (one_in(&self->seed, 4))
        usleep((useconds_t)draw(&self->seed, 300));
    lmcoll_request *request;
    if (one_in(&self->seed, 2)) {
        MUST(lmcoll_run(team, args));
        return;
    }
    MUST(lmcoll_post(team, args, &request));
    MUST(lmcoll_request_wait(request));
    MUST(lmcoll_request_free(request));
}

static void reduce_and_compare(struct rank *self, lmcoll_team *team, size_t reduction, size_t length, double *in,
                               double *out)
{
    const struct run *run = self->job->arg;
    lmcoll_collective collective = reductions[reduction];
    size_t count = counts[length], last = (size_t)self->size - 1;
    if (collective == LMCOLL_REDUCE_SCATTER_BLOCK)
        count = (count + last) / (last + 1);
    const lmcoll_args args = {sizeof args, collective, 1, in, out, count, .type = LMCOLL_DOUBLE};
    reduce_once(self, team, &args);
    if ((collective == LMCOLL_REDUCE && self->rank != 1) || (collective == LMCOLL_EXSCAN && self->rank == 0))
        return;
    uint64_t hash = hash_of(out, count), *recorded = &run->record->hashes[reduction][length][self->rank];
    REQUIRE(!*recorded || *recorded == hash, "%s of %zu gave other bits than before", collective_names[collective],
            count);
    *recorded = hash;
    if (run->record->any_length)
        compare_elements(run->record, reduction, self->rank, out, count);
}

static void reduce_all_ways(struct rank *self)
{
    const struct run *run = self->job->arg;
    size_t room = counts[COUNT(counts) - 1] + MOST_RANKS;
    struct mix mix;
    mix_open(&mix, self, rank_join(self), 0, run->shared_buffers && self->rank != 1);
    void *memory = NULL;
    if (mix.allocator)
        MUST(lmngr_mem_alloc(mix.allocator, 2 * room * sizeof(double), 0, &memory));
    double *in = memory ? memory : allocate(2 * room, sizeof *in);
    for (size_t i = 0; i < room; i++)
        in[i] = input(self->rank, i);
    for (size_t reduction = 0; reduction < COUNT(reductions); reduction++)
        for (size_t length = 0; length < COUNT(counts); length++)
            for (int pass = 0; pass < (reduction < 2 ? run->passes : 1); pass++)
                reduce_and_compare(self, mix.teams[0].team, reduction, length, in, in + room);
    if (memory)
        MUST(lmngr_mem_free(mix.allocator, memory));
    else
        free(in);
    mix_close(&mix);
}

static void run_with(struct job job, struct run run, const char *option, const char *value)
{
    static uint64_t seed;
    job.arg = &run;
    job.delays = true;
    /* The seed decides a shuffled layout too. */
    job.seed = run.record->any_length ? ++seed : job.seed;
    set_option(option, value);
    job_run(&job, reduce_all_ways);
    set_option(option, NULL);
    for (size_t length = 0; length < COUNT(counts); length++)
        for (int rank = 1; rank < job.ranks; rank++)
            REQUIRE(run.record->hashes[0][length][rank] == run.record->hashes[0][length][0],
                    "ranks 0 and %d got different bits from an allreduce of %zu", rank, counts[length]);
}

static void the_inputs_show_the_order(void)
{
    size_t differing = 0;
    for (size_t i = 0; i < PERIOD; i++)
        differing += (input(0, i) + input(1, i)) + input(2, i) != input(0, i) + (input(1, i) + input(2, i));
    REQUIRE(differing >= PERIOD / 10, "only %zu sums of three depend on their order", differing);
}

static void one_layout_gives_the_same_bits_however_they_are_copied(void)
{
    static const struct job jobs[] = {{.ranks = 3},
                                      {.ranks = 4},
                                      {.ranks = 7, .layout.binding = BIND_PACKED},
                                      {.ranks = 6, .layout = {"3,1,2", ORDER_SHUFFLED, BIND_NONE}},
                                      {.ranks = 5, .layout.nodes = "1"}};
    for (size_t i = 0; i < COUNT(jobs); i++) {
        struct record *record = job_share(sizeof *record);
        run_with(jobs[i], (struct run){record, false, PASSES}, "LMNGR_SHM_COPY", "auto");
        run_with(jobs[i], (struct run){record, true, 1}, "LMNGR_SHM_COPY", "staged");
        run_with(jobs[i], (struct run){record, false, 1}, "LMNGR_SHM_COPY", "single");
        run_with(jobs[i], (struct run){record, true, 1}, "LMNGR_LIST_SIZE", "1");
    }
}

static void reproduce_on(int ranks, int passes)
{
    struct record *record = job_share(sizeof *record);
    record->any_length = true;
    set_option("LMNGR_REPRODUCIBLE", "1");
    const struct run run = {record, false, 1};
    run_with((struct job){.ranks = ranks}, (struct run){record, true, passes}, "LMNGR_SIMD", "auto");
    run_with((struct job){.ranks = ranks}, run, "LMNGR_TRANSPORTS", "p2p");
    run_with((struct job){.ranks = ranks, .layout = {"3,1,2", ORDER_SHUFFLED, BIND_NONE}}, run, "LMNGR_SIMD", "none");
    run_with((struct job){.ranks = ranks, .layout.binding = BIND_MIXED}, run, "LMNGR_SIMD", "avx2");
    run_with((struct job){.ranks = ranks, .layout = {"2", ORDER_CYCLIC, BIND_NONE}}, run, "LMNGR_RADIX", "3");
    run_with((struct job){.ranks = ranks}, run, "LMNGR_ALGORITHM", "allreduce:ring,reduce:halving,scan:doubling");
}

static void reproducible_bits_ignore_placement_transport_length_and_simd(void)
{
    reproduce_on(4, PASSES);
    reproduce_on(7, 1);
}

static void reproducible_bits_hold_above_16_ranks(void)
{
    reproduce_on(19, 1);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(the_inputs_show_the_order),
                                             CASE(one_layout_gives_the_same_bits_however_they_are_copied),
                                             CASE(reproducible_bits_ignore_placement_transport_length_and_simd),
                                             CASE(reproducible_bits_hold_above_16_ranks)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
