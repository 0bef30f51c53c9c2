#include "coll/tuner.h"

#include <stdlib.h>

enum {
    SHORTEST_TUNED_LOG = 13,
    LENGTH_CLASSES = 12, /* a power of two each, and the last for all that is longer */
    /* Without measurements, as between nodes or where lengths differ from pair to pair. */
    DEFAULT_SINGLE_COPY_FROM = 64 * 1024,

    SINGLE_COPY = 1,
    SHARES_OUT = 2,
    MOST_WAYS = 4,
    /* A way's first trial warms the caches for the others, and does not count. */
    TRIALS_PER_WAY = 3,
    /* Contests get rarer, but never stop: the machine's load and the buffers' pages change. */
    FIRST_CONTEST_AFTER = 2,
    SHORTEST_TRUCE = 64,
    LONGEST_TRUCE = 1024
};

struct coll_contest {
    unsigned ways, winner;
    unsigned calls_left; /* before the next trials */
    unsigned truce, trials_run;
    uint32_t costs[MOST_WAYS * TRIALS_PER_WAY]; /* in nanoseconds for a MiB */
};

struct coll_tuner {
    struct coll_contest *contests[BCOL_COLLECTIVE_COUNT]; /* each for all classes of length */
};

static struct coll_way way_numbered(unsigned number)
{
    return (struct coll_way){number & SINGLE_COPY ? 0 : SIZE_MAX, number & SHARES_OUT};
}

static bool is_tuned(const lmcoll_team *team, const struct coll_call *call)
{
    const struct coll_settings *settings = &team->context->settings;
    return call->largest >> SHORTEST_TUNED_LOG != 0 && team->shm && team->hierarchy.nodes == 1 &&
           settings->shm_copy == COLL_COPY_AUTO && !coll_is_one_of(call->collective, COLL_PAIRWISE);
}

static struct coll_contest *find_contest(struct coll_tuner **tuner, const struct coll_call *call)
{
    if (!*tuner && !(*tuner = calloc(1, sizeof **tuner)))
        return NULL;
    struct coll_contest **contests = &(*tuner)->contests[call->collective];
    if (!*contests && !(*contests = calloc(LENGTH_CLASSES, sizeof **contests)))
        return NULL;
    size_t log = (size_t)(63 - __builtin_clzll(call->largest));
    return &(*contests)[lmi_min(log - SHORTEST_TUNED_LOG, LENGTH_CLASSES - 1)];
}

static void enter(struct coll_contest *contest, const lmcoll_team *team, const struct coll_call *call)
{
    bool may_share_out = call->collective == LMCOLL_REDUCE && !team->context->settings.any_forced;
    contest->ways = may_share_out ? MOST_WAYS : SHARES_OUT;
    contest->winner = call->largest >= DEFAULT_SINGLE_COPY_FROM ? SINGLE_COPY : 0;
    contest->calls_left = FIRST_CONTEST_AFTER;
    contest->truce = SHORTEST_TRUCE;
}

lmngr_status coll_tuner_choose(struct coll_tuner **tuner, const lmcoll_team *team, const struct coll_call *call,
                               struct coll_way *way, struct coll_contest **trial)
{
    *trial = NULL;
    if (!is_tuned(team, call)) {
        size_t asked = team->context->settings.shm_copy;
        *way = asked == COLL_COPY_AUTO ? (struct coll_way){DEFAULT_SINGLE_COPY_FROM, false}
                                       : way_numbered(asked == COLL_COPY_SINGLE ? SINGLE_COPY : 0);
        return LMNGR_OK;
    }
    struct coll_contest *contest = find_contest(tuner, call);
    if (!contest)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of timings; free some");
    if (contest->ways == 0)
        enter(contest, team, call);
    if (contest->calls_left > 0) {
        contest->calls_left--;
        *way = way_numbered(contest->winner);
    } else {
        *way = way_numbered(contest->trials_run / TRIALS_PER_WAY);
        *trial = contest;
    }
    return LMNGR_OK;
}

bool coll_tuner_record(struct coll_contest *contest, uint64_t ns, size_t len, lmcoll_args *vote)
{
    contest->costs[contest->trials_run++] = (uint32_t)lmi_min(ns * 1024 / (len / 1024), UINT32_MAX);
    if (contest->trials_run < contest->ways * TRIALS_PER_WAY)
        return false;
    /* A call takes as long as its slowest rank. */
    *vote = (lmcoll_args){.collective = LMCOLL_ALLREDUCE,
                          .send = LMCOLL_IN_PLACE,
                          .recv = contest->costs,
                          .count = contest->trials_run,
                          .type = LMCOLL_UINT32,
                          .op = LMCOLL_MAX};
    return true;
}

void coll_tuner_decide(struct coll_contest *contest)
{
    /* Noise only ever adds time, so the fastest trial says most. */
    uint32_t least = UINT32_MAX;
    for (unsigned trial = 0; trial < contest->trials_run; trial++) {
        if (trial % TRIALS_PER_WAY != 0 && contest->costs[trial] < least) {
            least = contest->costs[trial];
            contest->winner = trial / TRIALS_PER_WAY;
        }
    }
    contest->trials_run = 0;
    contest->calls_left = contest->truce;
    contest->truce = (unsigned)lmi_min(2 * contest->truce, LONGEST_TRUCE);
}

void coll_tuner_free(struct coll_tuner *tuner)
{
    for (size_t i = 0; tuner && i < BCOL_COLLECTIVE_COUNT; i++)
        free(tuner->contests[i]);
    free(tuner);
}
