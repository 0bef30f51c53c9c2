#include "listing.h"

#include "coll/create/context.h"
#include "coll/schedule/run.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A network with one rail and no whole operations. */
static const lmcoll_module module = {.flags = LMCOLL_MODULE_ENVELOPES};
static lmcoll_endpoint endpoint = {&module};
static struct coll_endpoint network = {.endpoint = &endpoint};
static const struct coll_port port = {.endpoint = &network};

/* The call in hand. */
static struct {
    const struct sim_rank *self;
    struct listed listed;
    bool *is_peer; /* by rank */
    struct bcol_round round;
    struct coll_scratch scratch;
} listing;

static void *present(void *memory)
{
    if (!memory) {
        fputs("no memory for a rank's tables; ask for fewer ranks\n", stderr);
        exit(1);
    }
    return memory;
}

struct sim_rank listing_open(int nodes, int per_node, int rank)
{
    int size = nodes * per_node;
    struct coll_context *context = present(coll_context_create());
    sim_require(coll_read_settings(&context->settings));
    context->places = present(calloc((size_t)size, sizeof *context->places));
    context->setup = (lmcoll_setup){.rank = rank, .size = size, .nodes = nodes, .places = context->places};
    context->network = context->within_node = &network;
    lmcoll_team *team = present(coll_team_allocate(context, size, rank));
    coll_context_drop(context, 0);
    for (int i = 0; i < size; i++) {
        team->ranks[i] = i;
        team->context->places[i] =
            (lmcoll_place){i / per_node, i % per_node, {LMCOLL_NO_DOMAIN, LMCOLL_NO_DOMAIN, LMCOLL_NO_DOMAIN}, 0};
    }
    sim_require(coll_hierarchy_build(&team->hierarchy, &team->context->setup, team->ranks, size, rank));
    team->engine = present(calloc(1, sizeof *team->engine));
    coll_pipeline_init(&team->engine->pipeline, team);
    return (struct sim_rank){rank, size, per_node, team, NULL};
}

void listing_close(const struct sim_rank *self)
{
    coll_team_free(self->team);
}

/* Only a relay reads what it receives: records, each of which starts with its block's length. */
static void imagine_records(const struct bcol_step *step, uint64_t block_len)
{
    for (size_t at = 0; at + sizeof block_len <= step->message.len; at += sizeof block_len)
        memcpy(step->message.data + at, &block_len, sizeof block_len);
    *step->arrived = step->message.len;
}

static void count_round(const struct bcol_round *round, const struct bcol_group *group, size_t block_len)
{
    struct sim_traffic *traffic = &listing.listed.traffic;
    const int *node_of = listing.self->team->hierarchy.layout.node_of;
    bool crosses = false;
    for (size_t i = 0; i < round->count; i++) {
        const struct bcol_step *step = &round->steps[i];
        if (step->kind == BCOL_COPY || step->kind == BCOL_LOCAL_FOLD)
            continue;
        if (step->arrived)
            imagine_records(step, block_len);
        int peer = coll_member(group, step->peer);
        if (!node_of || node_of[peer] == node_of[listing.self->rank])
            continue;
        crosses = true;
        traffic->peers += !listing.is_peer[peer];
        listing.is_peer[peer] = true;
        traffic->messages += step->kind == BCOL_SEND;
        traffic->bytes += step->kind == BCOL_SEND ? step->message.len : 0;
    }
    listing.listed.steps += crosses;
}

/* Every stage gets this as its whole operation, so that the pipeline hands it the tasks that the executor would get. */
static lmngr_status list_task(void *state, lmcoll_task *task)
{
    const struct coll_stage *stage = state;
    lmcoll_team *team = listing.self->team;
    if (stage->group == &team->hierarchy.node)
        return LMNGR_OK;
    const struct coll_pipeline *pipeline = &team->engine->pipeline;
    const struct bcol_algorithm *algorithm = &bcol_algorithms[stage->collective][stage->method];
    struct bcol_round *round = &listing.round;
    round->window_start = pipeline->done[stage - pipeline->schedule->stages] * pipeline->segment_len;
    round->window_len = pipeline->segment_len;
    round->radix = stage->radix;
    round->layout = stage->layout;
    round->tiling = stage->tiling;
    BCOL_TRY(coll_take_scratch(team->context, &listing.scratch, algorithm->scratch_len(task, round), &round->scratch));
    for (int number = 0; round->count = 0, algorithm->list_round(task, number, round); number++)
        count_round(round, stage->group, task->len);
    return round->status;
}

static void list_schedule(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    struct measured_call measured = measure_describe(self, collective, len);
    measure_equip(&measured, self->size);
    struct coll_call call = {0};
    sim_require(coll_read_args(&call, self->team, &measured.args));
    call.task.receipts = &self->team->receipts;
    call.task.exact = true;
    if (collective == LMCOLL_REDUCE_SCATTER)
        call.task.in.displs = measured.args.recv_displs;
    struct coll_schedule *schedule;
    sim_require(coll_find_schedule(self->team, &call, &schedule));
    for (struct coll_stage *stage = schedule->stages; stage < schedule->stages + schedule->count; stage++) {
        stage->operation = (lmcoll_operation){list_task, SIZE_MAX, UINT64_MAX, UINT64_MAX, 0};
        stage->port = &port;
        stage->state = stage;
    }
    sim_require(schedule->run(schedule->state, &call.task));
    coll_return_scratch(self->team->context, &listing.scratch);
    measure_free(&measured);
}

struct listed list_call(const struct sim_rank *self, lmcoll_collective collective, size_t len)
{
    listing.self = self;
    listing.listed = (struct listed){0};
    listing.is_peer = present(calloc((size_t)self->size, sizeof *listing.is_peer));
    /* A long broadcast starts with a short one, of its length. */
    if (collective == LMCOLL_BCAST && len > BCOL_SHORT_BYTES && coll_has_tolerant_bcast(self->team))
        list_schedule(self, collective, sizeof(uint64_t));
    list_schedule(self, collective, len);
    free(listing.is_peer);
    return listing.listed;
}
