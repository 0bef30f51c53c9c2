#include "ladder.h"

#include "trial.h"

enum { INLINE_BYTES = 56, LARGEST_ELEMENT = 16 };

/* Operations that commute, of which some average, and those that do not, each have thresholds of their own. */
static struct shape draw_rung(lmcoll_collective collective, int ranks, bool ordered, uint64_t *seed)
{
    struct shape shape;
    do
        shape = shape_draw(collective, ranks, (size_t)ranks * 2 * LARGEST_ELEMENT, seed);
    while (shape.element.size > LARGEST_ELEMENT || (shape.element.kind == USER_ORDERED) != ordered ||
           (ordered && shape.element.size == 1));
    if (collective_reduces(collective) && collective < LMCOLL_SCAN && !ordered && one_in(seed, 6))
        shape.element = (struct element){LMCOLL_FLOAT, LMCOLL_AVG, sizeof(float), BUILT_IN};
    return shape;
}

/* A schedule serves all lengths up to a power of two, so the edges are those, and what fits in a cache line. */
static void climb(struct rank *self, lmcoll_team *team, lmcoll_collective collective, bool ordered, size_t most_bytes,
                  uint64_t *seed)
{
    size_t longest = collective == LMCOLL_BARRIER ? INLINE_BYTES : longest_block(collective, self->size, most_bytes);
    for (size_t edge = INLINE_BYTES; edge <= longest; edge = edge == INLINE_BYTES ? 128 : 2 * edge) {
        for (size_t beyond = 0; beyond <= 1; beyond++) {
            struct shape shape = draw_rung(collective, self->size, ordered, seed);
            shape.count = edge / shape.element.size + beyond;
            trial_run(team, &shape, self->rank, 1);
        }
    }
}

void ladder_run(struct rank *self, lmcoll_team *team, size_t most_bytes)
{
    uint64_t seed = ~self->job->seed;
    for (int number = 0; number < COLLECTIVES; number++) {
        lmcoll_collective collective = (lmcoll_collective)number;
        climb(self, team, collective, false, most_bytes, &seed);
        if (collective_reduces(collective))
            climb(self, team, collective, true, most_bytes, &seed);
    }
}
