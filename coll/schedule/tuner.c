#include "coll/schedule/tuner.h"

#include "bcol/copy.h"
#include <stdlib.h>

enum {
    USUAL_SINGLE_COPY_FROM = 32 * 1024,
    /* A gather's senders would write by system call, which costs more than reading. */
    GATHER_SINGLE_COPY_FROM = 128 * 1024,
    /* Bypassing the cache slows the caller's next read, which no trial sees, so results must be large to try it. */
    TRY_STREAMING_FROM = 4 << 20,
    USUAL_STREAMING_FROM = 32 << 20,

    MOST_VARIANTS = 8,
    FEW_RANKS = 4,
    /* Shorter calls are noisier, and cheaper to try. */
    FEW_TRIALS = 2,
    MOST_TRIALS = 5,
    FEW_TRIALS_FROM = 512 * 1024,
    /* Trials get rarer, but never stop: the machine's load and the buffers' pages change. */
    FIRST_TRIAL_AFTER = 3,
    /* Staging's pages fault at their first use, on each rank that sends. That would decide its first trials. */
    WARMING_CALLS = 2,
    SHORTEST_INTERVAL = 64,
    LONGEST_INTERVAL = 4096
};

/* Where receivers may offer any room, ranks would not count calls alike. Each link tunes itself instead. */
enum { UNTUNED = COLL_PAIRWISE | COLL_GATHERS | COLL_SCATTERS };

struct coll_trials {
    struct coll_variant variants[MOST_VARIANTS];
    unsigned count, trials_each;
    int winner;          /* -1 before the first vote */
    unsigned calls_left; /* before the next trials */
    unsigned interval, trials_run;
    bool synchronises;
    struct coll_trials *next_vote;
    uint64_t costs[MOST_VARIANTS * MOST_TRIALS]; /* in nanoseconds for a MiB */
};

static size_t result_len(lmcoll_collective collective, size_t len, int size)
{
    if (coll_is_one_of(collective, COLL_REDUCTIONS))
        return 0;
    return lmi_min(len, USUAL_STREAMING_FROM) *
           (coll_is_one_of(collective, COLL_GATHERS | COLL_ALLGATHERS | COLL_ALLTOALLS) ? (size_t)size : 1);
}

/* Only what is kept as it comes can be pushed. */
static void add_variants(struct coll_trials *trials, const lmcoll_team *team, lmcoll_collective collective,
                         enum bcol_method method, const struct coll_shape *shape, bool streaming)
{
    const struct coll_endpoint *endpoint = team->context->within_node;
    const struct bcol_built_in *module = bcol_built_in(coll_module_of(endpoint));
    struct coll_variant variant = {
        {.single_copy_from = SIZE_MAX, .streaming = streaming}, coll_flat_segment(collective, method, shape), method};
    trials->variants[trials->count++] = variant;
    variant.copying.via_memory = true;
    if (BCOL_HAS_STREAMING)
        trials->variants[trials->count++] = variant;
    variant.copying.via_memory = false;
    if (!module || !module->has_single_copy || !module->has_single_copy(endpoint->endpoint))
        return;
    variant.copying.single_copy_from = 0;
    trials->variants[trials->count++] = variant;
    variant.copying.pushed = true;
    if (method == BCOL_SPLIT || collective == LMCOLL_EXSCAN || !coll_is_one_of(collective, COLL_REDUCTIONS))
        trials->variants[trials->count++] = variant;
}

lmngr_status coll_plan_trials(struct coll_schedule *schedule, lmcoll_collective collective,
                              const struct coll_shape *shape)
{
    const lmcoll_team *team = schedule->team;
    const struct coll_settings *settings = &team->context->settings;
    if (!shape->within_node || shape->size == 1 || shape->len <= BCOL_SHORT_BYTES ||
        settings->shm_copy != BCOL_COPY_AUTO || coll_is_one_of(collective, UNTUNED))
        return LMNGR_OK;
    struct coll_trials *trials = calloc(1, sizeof *trials);
    if (!trials)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of timings; free some");
    enum bcol_method method = schedule->stages[0].method;
    add_variants(trials, team, collective, method, shape, false);
    /* Among a few ranks, both of these fold from left to right. */
    if ((collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE) && shape->size <= FEW_RANKS &&
        !coll_is_forced(settings, collective, shape))
        add_variants(trials, team, collective, method == BCOL_SPLIT ? BCOL_DIRECT : BCOL_SPLIT, shape, false);
    else if (result_len(collective, shape->len, shape->size) >= TRY_STREAMING_FROM)
        add_variants(trials, team, collective, method, shape, true);
    trials->trials_each = shape->len < FEW_TRIALS_FROM ? MOST_TRIALS : FEW_TRIALS;
    trials->winner = -1;
    trials->calls_left = FIRST_TRIAL_AFTER;
    trials->interval = SHORTEST_INTERVAL;
    trials->synchronises = coll_is_one_of(collective, COLL_SYNCHRONISING);
    if (trials->count > 1)
        schedule->trials = trials;
    else
        free(trials);
    return LMNGR_OK;
}

static struct coll_variant usual_variant(const lmcoll_team *team, const struct coll_call *call)
{
    size_t asked = team->context->settings.shm_copy;
    bool is_gather = coll_is_one_of(call->task.collective, COLL_GATHERS);
    size_t usual_from = is_gather ? GATHER_SINGLE_COPY_FROM : USUAL_SINGLE_COPY_FROM;
    return (struct coll_variant){
        .copying = {.single_copy_from = asked == BCOL_COPY_AUTO     ? usual_from
                                        : asked == BCOL_COPY_SINGLE ? 0
                                                                    : SIZE_MAX,
                    .is_untuned = coll_is_one_of(call->task.collective, UNTUNED),
                    .is_gather = is_gather,
                    .streaming = result_len(call->task.collective, call->largest, team->size) >= USUAL_STREAMING_FROM}};
}

static bool has_run_all(const struct coll_trials *trials)
{
    return trials->trials_run == trials->count * trials->trials_each;
}

bool coll_choose_variant(const struct coll_schedule *schedule, const struct coll_call *call,
                         struct coll_variant *variant)
{
    struct coll_trials *trials = schedule->trials;
    if (trials && trials->calls_left == 0 && !has_run_all(trials)) {
        *variant = trials->variants[trials->trials_run / trials->trials_each];
        return true;
    }
    *variant = trials && trials->winner >= 0 ? trials->variants[trials->winner] : usual_variant(schedule->team, call);
    if (trials && trials->calls_left > 0 && --trials->calls_left < WARMING_CALLS && trials->winner < 0)
        *variant = trials->variants[0];
    return false;
}

bool coll_record_trial(struct coll_trials *trials, uint64_t ns, size_t len)
{
    trials->costs[trials->trials_run++] = ns * 1024 / (len / 1024);
    return has_run_all(trials);
}

void coll_queue_vote(struct coll_trials **queue, struct coll_trials *trials)
{
    trials->next_vote = *queue;
    *queue = trials;
}

/* The rank that came last to a synchronising call waited for nobody, so the least time is the call's own. Other times
 * are summed, since a rank that can leave early gets on with its work. */
lmcoll_args coll_next_vote(struct coll_trials *queue)
{
    return (lmcoll_args){.collective = LMCOLL_ALLREDUCE,
                         .send = LMCOLL_IN_PLACE,
                         .recv = queue->costs,
                         .count = queue->trials_run,
                         .type = LMCOLL_UINT64,
                         .op = queue->synchronises ? LMCOLL_MIN : LMCOLL_SUM};
}

static int by_cost(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void coll_count_vote(struct coll_trials **queue)
{
    struct coll_trials *trials = *queue;
    *queue = trials->next_vote;
    uint64_t least = UINT64_MAX;
    for (size_t variant = 0; variant < trials->count; variant++) {
        uint64_t *costs = trials->costs + variant * trials->trials_each;
        qsort(costs, trials->trials_each, sizeof *costs, by_cost);
        /* The lower median, since noise only ever adds time. */
        uint64_t cost = costs[(trials->trials_each - 1) / 2];
        if (cost < least) {
            least = cost;
            trials->winner = (int)variant;
        }
    }
    trials->trials_run = 0;
    trials->calls_left = trials->interval;
    trials->interval = (unsigned)lmi_min(4 * trials->interval, LONGEST_INTERVAL);
}
