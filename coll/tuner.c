#include "coll/tuner.h"

#include <stdlib.h>

enum {
    SHORTEST_TUNED_LOG = 13,
    LENGTH_CLASSES = 12, /* a power of two each, and the last for all that is longer */
    USUAL_SINGLE_COPY_FROM = 64 * 1024,
    /* Bypassing the cache slows the caller's next read, which no trial sees, so results must be large to try it. */
    TRY_STREAMING_FROM = 4 << 20,
    USUAL_STREAMING_FROM = 32 << 20,

    MOST_WAYS = 6,
    /* Shorter calls are noisier, and cheaper to try. */
    FEW_TRIALS = 2,
    MOST_TRIALS = 5,
    FEW_TRIALS_FROM = 512 * 1024,
    /* Contests get rarer, but never stop: the machine's load and the buffers' pages change. */
    FIRST_CONTEST_AFTER = 3,
    SHORTEST_TRUCE = 64,
    LONGEST_TRUCE = 4096
};

#define STAGED                                                                                                         \
    {                                                                                                                  \
        SIZE_MAX, false                                                                                                \
    }
#define PULLED                                                                                                         \
    {                                                                                                                  \
        0, false                                                                                                       \
    }
#define PUSHED                                                                                                         \
    {                                                                                                                  \
        0, true                                                                                                        \
    }

/* Those that stream come last. */
static const struct coll_way moving_ways[MOST_WAYS] = {
    {STAGED, false, COLL_NOT_FORCED}, {PULLED, false, COLL_NOT_FORCED}, {PUSHED, false, COLL_NOT_FORCED},
    {STAGED, true, COLL_NOT_FORCED},  {PULLED, true, COLL_NOT_FORCED},  {PUSHED, true, COLL_NOT_FORCED}};

/* Those in which one rank folds whole vectors come last. */
static const struct coll_way reducing_ways[] = {{STAGED, false, BCOL_SPLIT},
                                                {PULLED, false, BCOL_SPLIT},
                                                {PUSHED, false, BCOL_SPLIT},
                                                {STAGED, false, BCOL_DIRECT},
                                                {PULLED, false, BCOL_DIRECT}};

enum { COPY_WAYS = 3, FEW_RANKS = 4 };

struct coll_contest {
    const struct coll_way *ways;
    unsigned way_count, trials_per_way;
    struct coll_way winner;
    unsigned calls_left; /* before the next trials */
    unsigned truce, trials_run;
    uint64_t costs[MOST_WAYS * MOST_TRIALS]; /* in nanoseconds for a MiB */
};

struct coll_tuner {
    struct coll_contest *contests[BCOL_COLLECTIVE_COUNT]; /* each for all classes of length */
};

static size_t result_len(const lmcoll_team *team, const struct coll_call *call)
{
    if (coll_is_one_of(call->collective, COLL_REDUCTIONS))
        return 0;
    bool has_all_blocks = coll_is_one_of(call->collective, COLL_GATHERS | COLL_ALLGATHERS | COLL_ALLTOALLS);
    return call->largest * (has_all_blocks ? (size_t)team->size : 1);
}

struct coll_way coll_usual_way(const lmcoll_team *team, const struct coll_call *call)
{
    size_t asked = team->context->settings.shm_copy;
    size_t single_copy_from = asked == COLL_COPY_AUTO     ? USUAL_SINGLE_COPY_FROM
                              : asked == COLL_COPY_SINGLE ? 0
                                                          : SIZE_MAX;
    return (struct coll_way){
        {single_copy_from, false}, result_len(team, call) >= USUAL_STREAMING_FROM, COLL_NOT_FORCED};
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
    if (coll_is_one_of(call->collective, COLL_BIT(REDUCE) | COLL_BIT(ALLREDUCE)) &&
        !team->context->settings.any_forced) {
        contest->ways = reducing_ways;
        contest->way_count = team->size <= FEW_RANKS ? LMI_COUNT(reducing_ways) : COPY_WAYS;
    } else {
        contest->ways = moving_ways;
        contest->way_count = result_len(team, call) >= TRY_STREAMING_FROM ? MOST_WAYS : COPY_WAYS;
    }
    contest->trials_per_way = call->largest < FEW_TRIALS_FROM ? MOST_TRIALS : FEW_TRIALS;
    contest->winner = coll_usual_way(team, call);
    contest->calls_left = FIRST_CONTEST_AFTER;
    contest->truce = SHORTEST_TRUCE;
}

lmngr_status coll_tuner_choose(struct coll_tuner **tuner, const lmcoll_team *team, const struct coll_call *call,
                               struct coll_way *way, struct coll_contest **trial)
{
    *trial = NULL;
    if (!is_tuned(team, call)) {
        *way = coll_usual_way(team, call);
        return LMNGR_OK;
    }
    struct coll_contest *contest = find_contest(tuner, call);
    if (!contest)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of timings; free some");
    if (!contest->ways)
        enter(contest, team, call);
    if (contest->calls_left > 0) {
        contest->calls_left--;
        *way = contest->winner;
    } else {
        *way = contest->ways[contest->trials_run / contest->trials_per_way];
        *trial = contest;
    }
    return LMNGR_OK;
}

bool coll_tuner_record(struct coll_contest *contest, uint64_t ns, size_t len, lmcoll_args *vote)
{
    contest->costs[contest->trials_run++] = ns * 1024 / (len / 1024);
    if (contest->trials_run < contest->way_count * contest->trials_per_way)
        return false;
    /* Summed, since a rank that can leave early gets on with its work. */
    *vote = (lmcoll_args){.collective = LMCOLL_ALLREDUCE,
                          .send = LMCOLL_IN_PLACE,
                          .recv = contest->costs,
                          .count = contest->trials_run,
                          .type = LMCOLL_UINT64,
                          .op = LMCOLL_SUM};
    return true;
}

static int by_cost(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void coll_tuner_decide(struct coll_contest *contest)
{
    uint64_t least = UINT64_MAX;
    for (size_t way = 0; way < contest->way_count; way++) {
        uint64_t *costs = contest->costs + way * contest->trials_per_way;
        qsort(costs, contest->trials_per_way, sizeof *costs, by_cost);
        /* The lower median, since noise only ever adds time. */
        uint64_t cost = costs[(contest->trials_per_way - 1) / 2];
        if (cost < least) {
            least = cost;
            contest->winner = contest->ways[way];
        }
    }
    contest->trials_run = 0;
    contest->calls_left = contest->truce;
    contest->truce = (unsigned)lmi_min(4 * contest->truce, LONGEST_TRUCE);
}

void coll_tuner_free(struct coll_tuner *tuner)
{
    for (size_t i = 0; tuner && i < BCOL_COLLECTIVE_COUNT; i++)
        free(tuner->contests[i]);
    free(tuner);
}
