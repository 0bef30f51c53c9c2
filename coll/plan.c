#include "coll/plan.h"

#include "coll/choose.h"

struct planner {
    struct coll_plan *plan;
    const lmcoll_team *team;
    const struct coll_hierarchy *hierarchy;
    const struct coll_call *call;
};

static struct coll_stage *add_stage(const struct planner *planner, lmcoll_collective collective,
                                    const struct bcol_group *group, enum bcol_method method, enum coll_lane lane)
{
    struct coll_stage *stage = &planner->plan->stages[planner->plan->count++];
    *stage = (struct coll_stage){.collective = collective,
                                 .algorithm = &bcol_algorithms[collective][method],
                                 .group = group,
                                 .from = COLL_SEND,
                                 .to = COLL_RECV,
                                 .lane = lane};
    return stage;
}

/* On the way up a level's position is its number, and on the way down it goes on from the top. */
static struct coll_stage *add_level(const struct planner *planner, lmcoll_collective collective, int level,
                                    bool downward, size_t len)
{
    const struct coll_hierarchy *hierarchy = planner->hierarchy;
    bool on_network = level == hierarchy->levels - 1 && hierarchy->nodes > 1;
    const struct coll_shape shape = {hierarchy->groups[level].size, !on_network, false, len};
    struct coll_stage *stage = add_stage(planner, collective, &hierarchy->groups[level],
                                         coll_choose(&planner->team->context->settings, collective, &shape),
                                         on_network ? COLL_NETWORK_LANE : COLL_NODE_LANE);
    stage->position = (size_t)(downward ? 2 * hierarchy->levels - 1 - level : level);
    return stage;
}

static void add_way_down(const struct planner *planner, size_t len)
{
    for (int level = planner->hierarchy->levels - 2; level >= 0; level--)
        if (planner->hierarchy->groups[level].size > 0)
            add_level(planner, LMCOLL_BCAST, level, true, len);
}

/* Groups between the root and the top pass data through the member on the root's side; the rest, through their
 * leaders. A broadcast goes up the former and down the latter, and a reduction the other way round. */
static void add_rooted_levels(const struct planner *planner)
{
    const struct coll_call *call = planner->call;
    int levels = planner->hierarchy->levels;
    for (int step = 0; step < 2 * levels; step++) {
        bool downward = step >= levels;
        int level = downward ? 2 * levels - 1 - step : step;
        if (planner->hierarchy->groups[level].size == 0)
            continue;
        int towards_root = coll_member_towards(planner->hierarchy, level, call->task.root);
        if ((towards_root >= 0) == (downward == (call->collective == LMCOLL_REDUCE)))
            add_level(planner, call->collective, level, downward, call->task.len)->root =
                towards_root >= 0 ? towards_root : 0;
    }
}

/* Feeds each of the first `count` stages from the one before, through `between`. */
static void chain_stages(struct coll_plan *plan, int count, enum coll_buffer between)
{
    for (int i = 1; i < count; i++)
        plan->stages[i - 1].to = plan->stages[i].from = between;
    if (between == COLL_SUM && count > 1)
        plan->sum_slots = plan->stages[count - 1].position - plan->stages[0].position + 1;
}

static void plan_allreduce(const struct planner *planner)
{
    const struct coll_hierarchy *hierarchy = planner->hierarchy;
    size_t len = planner->call->task.len;
    int top = hierarchy->levels - 1;
    for (int level = 0; level <= top; level++)
        if (hierarchy->groups[level].size > 0)
            add_level(planner, level == top ? planner->call->collective : LMCOLL_REDUCE, level, false, len);
    /* What fits in a block is reduced into one, from which the network sends. */
    bool in_block = hierarchy->nodes > 1 && hierarchy->groups[top].size > 0 &&
                    len <= lmi_min(planner->team->context->block_size, planner->plan->segment_len);
    chain_stages(planner->plan, planner->plan->count, in_block ? COLL_SUM : COLL_RECV);
    add_way_down(planner, len);
}

/* Leaders collect their nodes' blocks, exchange them, and hand the whole result down. */
static void plan_allgather(const struct planner *planner)
{
    const struct coll_hierarchy *hierarchy = planner->hierarchy;
    size_t total = planner->call->task.len * (size_t)hierarchy->all.size;
    add_stage(planner, LMCOLL_GATHER, &hierarchy->node, BCOL_DIRECT, COLL_NODE_LANE);
    if (hierarchy->node.me == 0)
        add_level(planner, LMCOLL_ALLGATHER, hierarchy->levels - 1, false, total / (size_t)hierarchy->nodes);
    add_way_down(planner, total);
}

static bool is_ordered(const lmcoll_team *team, const struct coll_call *call)
{
    return coll_is_one_of(call->collective, COLL_REDUCTIONS) &&
           (!call->commutative || team->context->settings.reproducible);
}

static size_t whole_elements(const struct coll_call *call, size_t len)
{
    bool reduces = coll_is_one_of(call->collective, COLL_REDUCTIONS);
    return reduces && len < call->largest ? lmi_max(len / call->task.unit, 1) * call->task.unit : len;
}

static struct coll_shape flat_shape(const lmcoll_team *team, const struct coll_call *call)
{
    return (struct coll_shape){team->size, team->hierarchy.nodes == 1, is_ordered(team, call), call->largest};
}

static void plan_flat(const struct planner *planner, uint8_t tuned)
{
    const lmcoll_team *team = planner->team;
    const struct coll_call *call = planner->call;
    const struct coll_shape shape = flat_shape(team, call);
    enum bcol_method method = coll_choose(&team->context->settings, call->collective, &shape);
    if (tuned != COLL_NOT_FORCED && (method == BCOL_DIRECT || method == BCOL_SPLIT))
        method = (enum bcol_method)tuned;
    add_stage(planner, call->collective, &planner->hierarchy->all, method, COLL_NODE_LANE)->root = call->task.root;
    planner->plan->segment_len = whole_elements(call, coll_flat_segment(call, method, &shape));
}

static bool uses_levels(const lmcoll_team *team, const struct coll_call *call)
{
    const struct coll_hierarchy *hierarchy = &team->hierarchy;
    if (hierarchy->levels < 2 || is_ordered(team, call) || (hierarchy->nodes == 1 && coll_wants_every_core(call)))
        return false;
    return call->collective <= LMCOLL_ALLREDUCE || (call->collective == LMCOLL_ALLGATHER && hierarchy->node_sizes);
}

static void plan_levels(const struct planner *planner)
{
    const struct coll_call *call = planner->call;
    struct coll_plan *plan = planner->plan;
    plan->segment_len = whole_elements(call, coll_pipeline_segment(planner->hierarchy->nodes));
    if (call->collective == LMCOLL_ALLGATHER) {
        plan->segment_len = SIZE_MAX;
        plan_allgather(planner);
    } else if (!coll_is_one_of(call->collective, COLL_ROOTED)) {
        plan_allreduce(planner);
    } else {
        add_rooted_levels(planner);
        if (call->collective == LMCOLL_REDUCE)
            chain_stages(plan, plan->count, call->task.me == call->task.root ? COLL_RECV : COLL_SUM);
    }
}

void coll_make_plan(struct coll_plan *plan, const lmcoll_team *team, const struct coll_call *call, uint8_t tuned)
{
    const struct planner planner = {plan, team, &team->hierarchy, call};
    plan->count = 0;
    plan->sum_slots = 0;
    if (uses_levels(team, call))
        plan_levels(&planner);
    else
        plan_flat(&planner, tuned);
    plan->segment_len = lmi_min(plan->segment_len, call->largest);
    plan->segments =
        plan->segment_len == call->largest ? call->largest > 0 : (call->largest - 1) / plan->segment_len + 1;
    plan->sum_slots = lmi_min(plan->sum_slots, plan->segments);
}

const struct bcol_algorithm *coll_plan_at_a_glance(const lmcoll_team *team, const struct coll_call *call)
{
    bool needs_windows = coll_is_one_of(call->collective, COLL_ALLTOALLS) && call->task.in_place;
    if (call->largest > BCOL_SHM_SHORT_BYTES || needs_windows || call->collective == LMCOLL_REDUCE_SCATTER ||
        uses_levels(team, call))
        return NULL;
    const struct coll_shape shape = flat_shape(team, call);
    return &bcol_algorithms[call->collective][coll_choose(&team->context->settings, call->collective, &shape)];
}

static void cut_allgather(struct bcol_task *task, const lmcoll_team *team, const struct coll_stage *stage)
{
    const struct coll_hierarchy *hierarchy = &team->hierarchy;
    char *node_blocks = task->recv + (size_t)coll_member(&hierarchy->node, 0) * task->len;
    if (stage->collective == LMCOLL_GATHER) {
        task->out.base = node_blocks;
    } else if (stage->collective == LMCOLL_ALLGATHER) {
        task->out = (struct bcol_blocks){task->recv, 0, hierarchy->node_sizes, hierarchy->node_starts};
        task->unit = task->len;
        task->send = node_blocks;
        task->len *= (size_t)hierarchy->node.size;
    } else {
        task->len *= (size_t)team->size;
    }
}

static char *advanced(const char *buffer, size_t offset)
{
    return buffer ? (char *)buffer + offset : NULL;
}

void coll_make_task(struct bcol_task *task, const lmcoll_team *team, const struct coll_call *call,
                    const struct coll_plan *plan, const struct coll_stage *stage, size_t segment, char *sums)
{
    *task = call->task;
    task->size = stage->group->size;
    task->me = stage->group->me;
    task->root = stage->root;
    /* A broadcast cuts anywhere, whichever collective it serves. */
    if (stage->collective == LMCOLL_BCAST)
        task->unit = 1;
    if (call->collective == LMCOLL_ALLGATHER && plan->count > 1) {
        cut_allgather(task, team, stage);
        return;
    }
    size_t start = segment * plan->segment_len;
    if (coll_is_one_of(call->collective, COLL_ALLTOALLS | COLL_REDUCE_SCATTERS)) {
        task->window_start = start;
        task->window_len = plan->segment_len;
    }
    start = lmi_min(start, task->len);
    task->len = lmi_min(task->len - start, plan->segment_len);
    char *const buffers[] = {[COLL_SEND] = advanced(task->send, start),
                             [COLL_RECV] = advanced(task->recv, start),
                             [COLL_SUM] = sums ? sums + segment % plan->sum_slots * plan->segment_len : NULL};
    task->send = buffers[stage->from];
    task->recv = buffers[stage->to];
}
