/* The survivors' agreement, among simulated ranks whose votes are delayed and skipped, and who die, split apart and
 * give up on each other at seeded moments. */
#include "harness/cases.h"

#include "coll/create/agreement.h"

enum { MOST = 70, WORDS = 1 + COLL_SETS * ((MOST + 63) / 64), QUEUED = 3 };

struct channel {
    uint64_t votes[QUEUED][WORDS];
    int count;
    uint64_t version;
    bool has_notice;
};

static struct world {
    int size;
    uint64_t seed;
    struct coll_agreement ranks[MOST];
    bool is_dead[MOST], is_cut_off[MOST];
    int node[MOST];
    struct channel from[MOST][MOST];
} world;

/* As in coll/create/shrink.c, the notices go before any vote. */
static void speak(int rank, int to)
{
    struct coll_agreement *own = &world.ranks[rank];
    struct channel *channel = &world.from[rank][to];
    for (int other = 0; other < world.size; other++)
        world.from[rank][other].has_notice |= coll_is_in(own, COLL_EXCLUDED, other);
    coll_count_votes(own);
    if (channel->has_notice || channel->version == own->version || channel->count == QUEUED)
        return;
    memcpy(channel->votes[channel->count++], own->own, coll_vote_len(world.size));
    channel->version = own->version;
}

static void listen_to(int rank, int from)
{
    struct channel *channel = &world.from[from][rank];
    bool is_near = world.node[rank] == world.node[from];
    if (world.is_cut_off[rank] != world.is_cut_off[from] && !is_near) {
        coll_exclude(&world.ranks[rank], from, false);
    } else if (channel->count > 0) {
        coll_take_vote(&world.ranks[rank], from, (void *)channel->votes[0]);
        memmove(channel->votes[0], channel->votes[1], (size_t)--channel->count * sizeof channel->votes[0]);
    } else if (world.is_dead[from] || channel->has_notice) {
        coll_exclude(&world.ranks[rank], from, is_near && !channel->has_notice);
    }
}

static void act(int rank, int other, bool speaks)
{
    if (rank != other && !world.is_dead[rank])
        (speaks ? speak : listen_to)(rank, other);
}

enum mishap { DEATH, SUSPICION, SPLIT, MISHAPS };

static void suffer(enum mishap mishap, int rank, int other)
{
    if (mishap == DEATH)
        world.is_dead[rank] = true;
    else if (mishap == SUSPICION && rank != other && !world.is_dead[rank])
        coll_exclude(&world.ranks[rank], other, false);
    for (int each = 0; mishap == SPLIT && each < world.size; each++)
        world.is_cut_off[each] |= world.node[each] == world.node[rank];
}

static uint64_t activity(void)
{
    uint64_t sum = 0;
    for (int rank = 0; rank < world.size; rank++)
        for (int other = 0; other < world.size; other++)
            sum = scramble(sum, world.ranks[rank].version * 8 + (uint64_t)world.from[rank][other].count);
    return sum;
}

static void settle(void)
{
    for (uint64_t before = 0, calm = 0; calm < 3; calm = activity() == before ? calm + 1 : 0) {
        before = activity();
        for (int step = 0; step < 2 * world.size * world.size; step++)
            act(step / world.size % world.size, step % world.size, step < world.size * world.size);
    }
}

/* Gives the number of ranks that have decided, the dead included. */
static int check_outcome(uint64_t number, bool all_must_decide)
{
    const struct coll_agreement *first = NULL;
    int decided = 0;
    for (const struct coll_agreement *own = world.ranks; own < world.ranks + world.size; own++) {
        if (own->own->stage != COLL_DECIDED) {
            REQUIRE(world.is_dead[own->me] || (own->lacks_quorum && !all_must_decide), "rank %d is stuck in run %ju",
                    own->me, (uintmax_t)number);
            continue;
        }
        first = first ? first : own;
        decided++;
        REQUIRE(coll_is_in(own, COLL_MEMBERS, own->me), "rank %d is not among its members", own->me);
        for (int rank = 0; rank < world.size; rank++)
            REQUIRE(coll_is_in(own, COLL_MEMBERS, rank) == coll_is_in(first, COLL_MEMBERS, rank),
                    "ranks %d and %d differ about rank %d in run %ju", first->me, own->me, rank, (uintmax_t)number);
    }
    return decided;
}

static int run_once(uint64_t number, int size)
{
    uint64_t *seed = &world.seed;
    *seed = ~number;
    world.size = size;
    size_t nodes = 1 + draw(seed, 3), kinds = 1 + draw(seed, MISHAPS), pairs = (size_t)size * (size_t)size;
    size_t rarity = 1 + draw(seed, 8 * pairs);
    for (int rank = 0; rank < size; rank++) {
        MUST(coll_agreement_open(&world.ranks[rank], size, rank));
        world.node[rank] = (int)draw(seed, nodes);
        world.is_dead[rank] = world.is_cut_off[rank] = false;
        memset(world.from[rank], 0, (size_t)size * sizeof(struct channel));
    }
    for (size_t steps = draw(seed, 30 * pairs), mishaps = draw(seed, 6); steps > 0; steps--) {
        int rank = (int)draw(seed, (size_t)size), other = (int)draw(seed, (size_t)size);
        if (mishaps > 0 && one_in(seed, rarity)) {
            suffer((enum mishap)draw(seed, kinds), rank, other);
            mishaps--;
        }
        act(rank, other, one_in(seed, 2));
    }
    settle();
    /* On one node every death is seen, so any survivors go on. */
    int decided = check_outcome(number, nodes == 1 && kinds == 1);
    for (int rank = 0; rank < size; rank++)
        coll_agreement_close(&world.ranks[rank]);
    return decided;
}

static void all_that_decide_have_the_same_members(void)
{
    enum { RUNS = 30000 };
    int divided = 0;
    for (uint64_t number = 0; number < RUNS; number++) {
        int size = number % 5000 == 0 ? MOST : 2 + (int)(number % 6), decided = run_once(number, size);
        divided += decided > 0 && decided < size;
    }
    REQUIRE(divided > RUNS / 10, "only %d runs left a rank out", divided);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(all_that_decide_have_the_same_members)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
