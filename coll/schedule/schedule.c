#include "coll/schedule/schedule.h"

#include "bcol/algorithms/tiling.h"
#include "coll/schedule/choose.h"
#include "coll/schedule/run.h"
#include "coll/schedule/stages.h"
#include <stdlib.h>

/* So few ranks share work best as equals, wherever they are. */
enum { FLAT_RANKS = 4 };

struct coll_tiling {
    const struct bcol_group *group;
    bool is_flat;
    struct bcol_tiling tiling;
    struct coll_tiling *next;
};

struct builder {
    lmcoll_team *team;
    struct coll_schedule *schedule;
    lmcoll_collective collective;
    size_t len; /* the longest of the class */
    bool ordered;
    lmngr_status status;
};

static size_t times(size_t len, int count)
{
    size_t product;
    return __builtin_mul_overflow(len, (size_t)count, &product) ? SIZE_MAX : product;
}

static lmngr_status find_tiling(lmcoll_team *team, const struct bcol_group *group, bool is_flat,
                                const struct bcol_tiling **found)
{
    struct coll_tiling *kept = team->engine->tilings;
    while (kept && (kept->group != group || kept->is_flat != is_flat))
        kept = kept->next;
    if (!kept) {
        if (!(kept = calloc(1, sizeof *kept)))
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a schedule; free some");
        *kept = (struct coll_tiling){.group = group, .is_flat = is_flat, .next = team->engine->tilings};
        team->engine->tilings = kept;
        BCOL_TRY(bcol_tree_build(&kept->tiling.tree, group->size, is_flat ? NULL : team->context->places, team->ranks,
                                 group->members));
        BCOL_TRY(bcol_tiling_build(&kept->tiling, group->me));
    }
    *found = &kept->tiling;
    return LMNGR_OK;
}

static struct coll_shape shape_of(const struct builder *builder, const struct bcol_group *group, size_t len)
{
    const struct coll_hierarchy *hierarchy = &builder->team->hierarchy;
    bool within_node = group == &hierarchy->node || hierarchy->layout.nodes == 1;
    bool spans_nodes = group == &hierarchy->all && !within_node;
    return (struct coll_shape){.size = group->size,
                               .within_node = within_node,
                               .ordered = builder->ordered,
                               .nodes = spans_nodes ? hierarchy->layout.nodes : 0,
                               .smallest_node = spans_nodes ? hierarchy->layout.smallest_node : 0,
                               .largest_node = spans_nodes ? hierarchy->layout.largest_node : 0,
                               .len = len};
}

/* A forced algorithm gives way only to an operation that sends the same messages: one to or from each member. */
static bool allows_operation(const struct builder *builder, const struct coll_stage *stage,
                             const struct coll_shape *shape)
{
    if (!coll_is_forced(&builder->team->context->settings, stage->collective, shape))
        return true;
    bool is_one_level =
        stage->method == BCOL_KNOMIAL && coll_is_one_of(stage->collective, COLL_ROOTED) && shape->size <= stage->radix;
    return shape->within_node && shape->size <= BCOL_DIRECT_RANKS && (stage->method == BCOL_DIRECT || is_one_level);
}

/* That of the module with the highest priority, among those that offer one for the group. */
static void find_operation(const struct builder *builder, struct coll_stage *stage, const struct coll_shape *shape)
{
    const lmcoll_team *team = builder->team;
    const struct coll_hierarchy *hierarchy = &team->hierarchy;
    bool is_leaders = stage->group == &hierarchy->leaders ||
                      (stage->group == &hierarchy->all && hierarchy->layout.nodes == team->size);
    if ((!shape->within_node && !is_leaders) || !allows_operation(builder, stage, shape))
        return;
    for (const struct coll_port *port = team->ports; port < team->ports + team->context->endpoint_count; port++) {
        const struct coll_offer *offer = &port->offers[shape->within_node ? LMCOLL_LEVEL_NODE : LMCOLL_LEVEL_NETWORK];
        const lmcoll_operation *operation = offer->operations ? &offer->operations[stage->collective] : NULL;
        if (!operation || !operation->run || shape->len > operation->max_len ||
            (builder->ordered && (!(operation->flags & LMCOLL_OPERATION_ORDERED) || shape->size > BCOL_DIRECT_RANKS)) ||
            (stage->port &&
             coll_module_of(stage->port->endpoint)->priority >= coll_module_of(port->endpoint)->priority))
            continue;
        stage->operation = *operation;
        stage->port = port;
        stage->state = offer->group;
        stage->has_envelopes = coll_module_of(port->endpoint)->flags & LMCOLL_MODULE_ENVELOPES;
    }
}

static lmngr_status equip(const struct builder *builder, struct coll_stage *stage, const struct coll_shape *shape)
{
    lmcoll_team *team = builder->team;
    struct coll_hierarchy *hierarchy = &team->hierarchy;
    if (stage->method == BCOL_SPLIT || (shape->size > 1 && shape->size <= FLAT_RANKS && shape->len > BCOL_SHORT_BYTES))
        BCOL_TRY(find_tiling(team, stage->group, !shape->within_node || shape->ordered || shape->size <= FLAT_RANKS,
                             &stage->tiling));
    if (stage->group != &hierarchy->all ||
        (stage->method != BCOL_RELAY && stage->method != BCOL_RING && stage->method != BCOL_NODE_RING))
        return LMNGR_OK;
    stage->layout = &hierarchy->layout;
    return coll_hierarchy_order(hierarchy, &team->context->setup, team->ranks);
}

static struct coll_stage *add_local(struct builder *builder, coll_bind_fn *bind, size_t position)
{
    struct coll_stage *stage = &builder->schedule->stages[builder->schedule->count++];
    *stage = (struct coll_stage){.bind = bind, .position = position};
    return stage;
}

/* `len` is the most that one of its tasks covers. */
static struct coll_stage *add_stage(struct builder *builder, coll_bind_fn *bind, lmcoll_collective collective,
                                    const struct bcol_group *group, size_t position, size_t len)
{
    const struct coll_settings *settings = &builder->team->context->settings;
    const struct coll_shape shape = shape_of(builder, group, len);
    struct coll_stage *stage = add_local(builder, bind, position);
    stage->collective = collective;
    stage->group = group;
    stage->lane = shape.within_node || group == &builder->team->hierarchy.all ? COLL_NODE_LANE : COLL_NETWORK_LANE;
    stage->method = coll_choose(settings, collective, &shape);
    stage->radix = coll_choose_radix(settings, stage->method, &shape);
    find_operation(builder, stage, &shape);
    if (builder->status == LMNGR_OK)
        builder->status = equip(builder, stage, &shape);
    return stage;
}

/* The barrier and the allreduce, and a reduce-scatter as an allreduce of which each rank keeps its block. */
static void build_allreduce(struct builder *builder)
{
    lmcoll_team *team = builder->team;
    struct coll_hierarchy *hierarchy = &team->hierarchy;
    struct coll_schedule *schedule = builder->schedule;
    bool scatters = coll_is_one_of(builder->collective, COLL_REDUCE_SCATTERS);
    lmcoll_collective top = scatters ? LMCOLL_ALLREDUCE : builder->collective;
    size_t total = scatters ? times(builder->len, team->size) : builder->len,
           len = lmi_min(total, schedule->segment_len);
    if (hierarchy->layout.nodes > 1 && total > len && !team->has_long_network_allreduce &&
        (builder->status = coll_hierarchy_order(hierarchy, &team->context->setup, team->ranks)) == LMNGR_OK &&
        (builder->status = coll_hierarchy_rail_leaders(hierarchy, team->context, team->ranks)) == LMNGR_OK)
        schedule->rail_leaders = hierarchy->rail_leader_count;
    size_t last = (size_t)schedule->rail_leaders + 1;
    schedule->prepare = coll_prepare_allreduce;
    if (hierarchy->layout.nodes == 1) {
        add_stage(builder, coll_bind_top, top, &hierarchy->all, last, len);
    } else {
        add_stage(builder, coll_bind_to_rail_leader, LMCOLL_REDUCE, &hierarchy->node, 0, len);
        add_stage(builder, coll_bind_top, top,
                  schedule->rail_leaders > 1 ? &hierarchy->rail_group : &hierarchy->leaders, 1, len);
        add_stage(builder, coll_bind_from_rail_leader, LMCOLL_BCAST, &hierarchy->node, last, len);
    }
    if (scatters)
        add_local(builder, coll_keep_own_block, last);
}

static void build_rooted(struct builder *builder)
{
    const struct coll_hierarchy *hierarchy = &builder->team->hierarchy;
    bool is_bcast = builder->collective == LMCOLL_BCAST;
    size_t len = lmi_min(builder->len, builder->schedule->segment_len);
    builder->schedule->prepare = is_bcast ? coll_prepare_bcast : coll_prepare_reduce;
    add_stage(builder, is_bcast ? coll_bind_bcast_in_roots_node : coll_bind_reduce_in_other_node, builder->collective,
              &hierarchy->node, 0, len);
    add_stage(builder, is_bcast ? coll_bind_bcast_across : coll_bind_reduce_across, builder->collective,
              &hierarchy->leaders, 1, len);
    add_stage(builder, is_bcast ? coll_bind_bcast_in_other_node : coll_bind_reduce_in_roots_node, builder->collective,
              &hierarchy->node, 2, len);
    if (is_bcast)
        add_local(builder, coll_deliver_bcast, 2);
}

static void build_allgather(struct builder *builder)
{
    const struct coll_hierarchy *hierarchy = &builder->team->hierarchy;
    builder->status =
        coll_hierarchy_order(&builder->team->hierarchy, &builder->team->context->setup, builder->team->ranks);
    builder->schedule->segment_len = SIZE_MAX;
    builder->schedule->prepare = coll_prepare_allgather;
    add_stage(builder, coll_bind_gather_in_node, LMCOLL_GATHERV, &hierarchy->node, 0, builder->len);
    add_stage(builder, coll_bind_allgather_across, builder->collective, &hierarchy->leaders, 1,
              times(builder->len, hierarchy->layout.largest_node));
    add_stage(builder, coll_bind_bcast_blocks, LMCOLL_BCAST, &hierarchy->node, 2,
              times(builder->len, hierarchy->all.size));
    add_local(builder, coll_unpack_blocks, 2);
}

/* A k-nomial allreduce of one level is a reduce to rank 0 and a broadcast, both of which a module may offer. */
static bool is_fan_in_and_out(const struct builder *builder, const struct coll_shape *shape)
{
    const struct coll_settings *settings = &builder->team->context->settings;
    return (builder->collective == LMCOLL_ALLREDUCE || builder->collective == LMCOLL_BARRIER) && shape->within_node &&
           shape->len <= BCOL_SHORT_BYTES && (size_t)shape->size <= lmi_min(settings->radix, BCOL_DIRECT_RANKS) &&
           coll_choose(settings, builder->collective, shape) == BCOL_KNOMIAL;
}

static void build_flat(struct builder *builder)
{
    struct coll_schedule *schedule = builder->schedule;
    const struct bcol_group *all = &builder->team->hierarchy.all;
    const struct coll_shape shape = shape_of(builder, all, builder->len);
    if (is_fan_in_and_out(builder, &shape)) {
        add_stage(builder, coll_bind_whole, LMCOLL_REDUCE, all, 0, builder->len);
        add_stage(builder, coll_bind_whole, LMCOLL_BCAST, all, 0, builder->len);
        return;
    }
    const struct coll_stage *stage = add_stage(builder, coll_bind_whole, builder->collective, all, 0, builder->len);
    const lmcoll_operation *operation = &stage->operation;
    schedule->segment_len = operation->run ? SIZE_MAX : coll_flat_segment(builder->collective, stage->method, &shape);
    if (stage->has_envelopes && (operation->types & operation->ops) == UINT64_MAX) {
        schedule->run = operation->run;
        schedule->state = stage->state;
    } else if (builder->collective == LMCOLL_BCAST && builder->len <= BCOL_SHORT_BYTES) {
        schedule->prepare = coll_prepare_bcast;
        schedule->stages[0].bind = coll_bind_bcast_to_all;
        add_local(builder, coll_deliver_bcast, 0);
    }
}

/* Whether a reduce-scatter runs as an allreduce. That moves twice the bytes, but in few steps while they are few. */
static bool scatters_by_allreduce(const struct builder *builder)
{
    const lmcoll_team *team = builder->team;
    const struct coll_settings *settings = &team->context->settings;
    const struct coll_shape shape = shape_of(builder, &team->hierarchy.all, builder->len);
    if (team->size <= BCOL_DIRECT_RANKS || builder->ordered ||
        settings->forced[builder->collective] != COLL_NOT_FORCED ||
        coll_choose(settings, builder->collective, &shape) == BCOL_NODE_RING)
        return false;
    return (shape.nodes > 1 && team->size > 2 * shape.nodes) || times(builder->len, team->size) <= BCOL_SHORT_BYTES;
}

/* The leaders are one to a node, so a forced node ring takes all ranks. */
static bool gathers_through_leaders(const struct builder *builder)
{
    return builder->team->context->settings.forced[builder->collective] != BCOL_NODE_RING &&
           coll_relays_allgather(times(builder->len, builder->team->size));
}

static void build(struct builder *builder)
{
    const lmcoll_team *team = builder->team;
    const struct bcol_layout *layout = &team->hierarchy.layout;
    lmcoll_collective collective = builder->collective;
    bool has_levels = layout->nodes > 1 && layout->nodes < team->size && !builder->ordered;
    builder->schedule->segment_len = coll_pipeline_segment(layout->nodes);
    if (builder->len == 0)
        return;
    if ((has_levels && (collective == LMCOLL_BARRIER || collective == LMCOLL_ALLREDUCE)) ||
        (coll_is_one_of(collective, COLL_REDUCE_SCATTERS) && scatters_by_allreduce(builder)))
        build_allreduce(builder);
    else if (has_levels && (collective == LMCOLL_BCAST || collective == LMCOLL_REDUCE))
        build_rooted(builder);
    else if (has_levels && coll_is_one_of(collective, COLL_ALLGATHERS) && gathers_through_leaders(builder))
        build_allgather(builder);
    else
        build_flat(builder);
}

static lmngr_status run_nothing(void *state, lmcoll_task *task)
{
    (void)state, (void)task;
    return LMNGR_OK;
}

lmngr_status coll_find_schedule(lmcoll_team *team, const struct coll_call *call, struct coll_schedule **found)
{
    if ((*found = coll_kept_schedule(team, call)))
        return LMNGR_OK;
    lmcoll_collective collective = call->task.collective;
    struct coll_schedule ***row = &team->schedules[collective], *schedule;
    if ((!*row && !(*row = calloc(2 * (size_t)COLL_CLASSES, sizeof(void *)))) ||
        !(schedule = malloc(sizeof *schedule + COLL_MOST_STAGES * sizeof schedule->stages[0])))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a schedule; free some");
    unsigned class = coll_class_of(call->largest);
    *schedule = (struct coll_schedule){
        .run = class == 0 ? run_nothing : coll_run_pipeline, .state = schedule, .team = team, .rail_leaders = 1};
    schedule->next = team->engine->schedules;
    team->engine->schedules = schedule;
    struct builder builder = {.team = team,
                              .schedule = schedule,
                              .collective = collective,
                              .len = class == 0 ? 0 : (size_t)1 << (class - 1),
                              .ordered = coll_is_one_of(collective, COLL_REDUCTIONS) &&
                                         (!call->commutative || team->context->settings.reproducible)};
    /* Ranks that offer different room must take the same way. */
    if (collective == LMCOLL_BCAST && class > 0 && coll_has_tolerant_bcast(team))
        builder.len = lmi_max(builder.len, BCOL_SHORT_BYTES);
    build(&builder);
    *found = (*row)[coll_schedule_index(call)] = schedule;
    return builder.status;
}

bool coll_has_tolerant_bcast(const lmcoll_team *team)
{
    uint8_t forced = team->context->settings.forced[LMCOLL_BCAST];
    return !team->has_outside_bcast && (forced == COLL_NOT_FORCED || forced == BCOL_DIRECT || forced == BCOL_KNOMIAL);
}

void coll_free_schedules(lmcoll_team *team)
{
    for (struct coll_schedule *schedule; (schedule = team->engine->schedules); free(schedule))
        team->engine->schedules = schedule->next;
    for (size_t collective = 0; collective < BCOL_COLLECTIVE_COUNT; collective++)
        if (team->schedules[collective])
            free(team->schedules[collective]);
    for (struct coll_tiling *tiling; (tiling = team->engine->tilings); free(tiling)) {
        team->engine->tilings = tiling->next;
        bcol_tiling_free(&tiling->tiling);
    }
}
