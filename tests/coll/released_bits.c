/* The bits under LMNGR_REPRODUCIBLE=1 are released. These checksums are 0.1.0's, and must never change. */
#include "harness/cases.h"

static const lmcoll_collective reductions[] = {LMCOLL_ALLREDUCE,      LMCOLL_REDUCE, LMCOLL_REDUCE_SCATTER_BLOCK,
                                               LMCOLL_REDUCE_SCATTER, LMCOLL_SCAN,   LMCOLL_EXSCAN};
static const size_t counts[] = {1, 60, 700, 9000, 70000};

static const struct {
    int ranks;
    uint64_t checksums[COUNT(reductions)];
} released[] = {
    {3,
     {0x6336f00a0251d65b, 0x2a30862ddad7ac76, 0x9966076816f057e4, 0xacac71f8bcbb5bd8, 0xe868f86f6218fb7d,
      0xa32495c89e3ad098}},
    {8,
     {0x5d06a68481e35ce8, 0x62eda2121b0d50c2, 0x5b4b9e9eafd52775, 0x66f9f01bcb0b0344, 0x93dddbbcb8e8fe9d,
      0x9fb227b4baa1caba}},
    {16,
     {0xf5c7f07cf3cc1b12, 0xc363096dba348594, 0x262bc7b6a3913bcf, 0x6a858a158e621b66, 0x1d1db6f707422e2,
      0xb86cd8e34898dfdc}},
    {17,
     {0x23504686e34bd054, 0x1a94c50c14a1078e, 0xdfb0aa0ee20dc863, 0x519d90f523e38bd8, 0xf03636c4757f96bd,
      0x8929d096783e934a}},
    {33,
     {0x7d36814f6b6f73af, 0x8f4715195a2e2c40, 0xb9d6bc787ad6aabe, 0xd7f57afc87be2cd8, 0x74da155b77768f2d,
      0x1458ce63b2a69bec}},
};

/* Values of many magnitudes, so that nearly every sum rounds. */
static float input(int rank, size_t index)
{
    uint64_t bits = scramble((uint64_t)rank, index);
    return (float)((int)(bits % 2000001) - 1000000) * (float)(1U << (bits >> 40) % 16) / 3;
}

static uint64_t reduce_once(struct rank *self, lmcoll_team *team, lmcoll_collective collective, size_t total,
                            const float *in, float *out)
{
    bool scatters = collective == LMCOLL_REDUCE_SCATTER || collective == LMCOLL_REDUCE_SCATTER_BLOCK;
    size_t count = scatters ? total / (size_t)self->size + 1 : total, shares[MOST_RANKS];
    for (int rank = 0; rank < self->size; rank++)
        shares[rank] = count - (size_t)rank % 2;
    const lmcoll_args args = {sizeof args, collective, 2, in, out, count, LMCOLL_FLOAT, .recv_counts = shares};
    MUST(lmcoll_run(team, &args));
    if ((collective == LMCOLL_REDUCE && self->rank != 2) || (collective == LMCOLL_EXSCAN && self->rank == 0))
        return 0;
    uint64_t hash = (uint64_t)self->rank;
    for (size_t i = 0; i < (collective == LMCOLL_REDUCE_SCATTER ? shares[self->rank] : count); i++) {
        uint32_t bits;
        memcpy(&bits, &out[i], sizeof bits);
        hash = scramble(hash, bits);
    }
    return hash;
}

static void sum_checksums(struct rank *self)
{
    _Atomic uint64_t *checksums = (_Atomic uint64_t *)self->job->arg;
    size_t room = counts[COUNT(counts) - 1] + MOST_RANKS;
    float *in = allocate(2 * room, sizeof *in);
    for (size_t i = 0; i < room; i++)
        in[i] = input(self->rank, i);
    lmcoll_team *team = rank_join(self);
    for (size_t reduction = 0; reduction < COUNT(reductions); reduction++)
        for (size_t length = 0; length < COUNT(counts); length++)
            checksums[reduction] += reduce_once(self, team, reductions[reduction], counts[length], in, in + room);
    MUST(lmcoll_team_destroy(team));
    free(in);
}

static void require_released_bits(struct layout layout)
{
    set_option("LMNGR_REPRODUCIBLE", "1");
    for (size_t i = 0; i < COUNT(released); i++) {
        const uint64_t *checksums = job_share(sizeof released->checksums);
        job_run(&(struct job){.ranks = released[i].ranks, .layout = layout, .arg = checksums}, sum_checksums);
        for (size_t reduction = 0; reduction < COUNT(reductions); reduction++)
            REQUIRE(checksums[reduction] == released[i].checksums[reduction], "%s on %d ranks has the checksum %#llx",
                    collective_names[reductions[reduction]], released[i].ranks,
                    (unsigned long long)checksums[reduction]);
    }
}

static void one_node_gives_the_released_bits(void)
{
    require_released_bits((struct layout){.binding = BIND_SCATTERED});
}

static void several_nodes_give_the_released_bits(void)
{
    require_released_bits((struct layout){"5,2", ORDER_SHUFFLED, BIND_NONE});
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(one_node_gives_the_released_bits),
                                             CASE(several_nodes_give_the_released_bits)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
