/* A team's ports and groups. All that can fail comes before the ranks talk, so one allgather settles the outcome.
 * Only the port_join() of a module from outside takes a second. A team that has its number already, and only built-in
 * modules, needs none. */
#include "coll/create/creation.h"

#include "coll/progress/tagged.h"
#include "coll/progress/wait.h"
#include "coll/schedule/choose.h"
#include "coll/schedule/run.h"
#include "coll/team/failure.h"
#include "coll/team/hash.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An offer as others see it: 0 for none, or else these bits and a hash. */
enum { OFFERED = 1, OUTSIDE_BCAST = 2, LONG_ALLREDUCE = 4, HASH_SHIFT = 3 };

/* Ranks' lengths may differ in these, so a limit on the length would give some members a task and not others. */
enum { UNEVEN = COLL_TOLERANT & ~COLL_BIT(BCAST) };

/* What each rank tells the others of a new team. */
struct port_info {
    uint64_t serial; /* with `rank`, it is no other exchange's; rank 0's makes the team's number */
    int32_t status;
    int32_t rank;  /* in the first team */
    uint32_t list; /* a hash of all the team's ranks */
    struct {
        uint32_t offers[COLL_LEVELS];
        uint32_t id;
    } ports[];
};

static bool has_tagged(const struct coll_context *context)
{
    return context->setup.team_flags & LMCOLL_TEAM_TAGGED;
}

static int port_count(const struct coll_context *context)
{
    return context->endpoint_count + (has_tagged(context) ? !!context->within_node + !!context->network : 0);
}

size_t coll_port_info_len(const struct coll_context *context)
{
    size_t ports_len = (size_t)port_count(context) * sizeof((struct port_info *)NULL)->ports[0];
    return lmi_align_up(offsetof(struct port_info, ports) + ports_len, _Alignof(struct port_info));
}

static const struct port_info *info_of(const struct coll_creation *creation, int rank)
{
    return (const void *)(creation->bootstrap.records + (size_t)rank * coll_port_info_len(creation->context));
}

static bool carries_messages(const lmcoll_team *team, const struct coll_endpoint *endpoint)
{
    return (endpoint == team->context->within_node && team->hierarchy.node.size > 1) ||
           (endpoint == team->context->network && team->hierarchy.layout.nodes > 1);
}

/* NULL if this rank is in none at that level. */
static const struct bcol_group *group_at(const lmcoll_team *team, lmcoll_level level)
{
    const struct coll_hierarchy *hierarchy = &team->hierarchy;
    if (level == LMCOLL_LEVEL_NODE)
        return hierarchy->node.size > 1 ? &hierarchy->node : NULL;
    return hierarchy->leaders.size > 1 && hierarchy->node.me == 0 ? &hierarchy->leaders : NULL;
}

static lmngr_status take_port_id(struct coll_context *context, struct coll_endpoint *endpoint, uint32_t *id)
{
    pthread_mutex_lock(&context->lock);
    size_t word = 0;
    while (word < LMI_COUNT(endpoint->taken_indices) && endpoint->taken_indices[word] == UINT64_MAX)
        word++;
    bool found = word < LMI_COUNT(endpoint->taken_indices);
    if (found) {
        unsigned bit = (unsigned)__builtin_ctzll(~endpoint->taken_indices[word]);
        endpoint->taken_indices[word] |= UINT64_C(1) << bit;
        *id = ++context->generation << LMCOLL_PORT_INDEX_BITS | (uint32_t)(word * 64 + bit);
    }
    pthread_mutex_unlock(&context->lock);
    return found ? LMNGR_OK
                 : LMI_FAIL(LMNGR_ERR_LIMIT, "a rank can use %s in %d teams at once; destroy some",
                            coll_module_of(endpoint)->name, COLL_PORT_INDICES);
}

static void return_port_id(struct coll_context *context, struct coll_endpoint *endpoint, uint32_t id)
{
    uint32_t index = id % COLL_PORT_INDICES;
    pthread_mutex_lock(&context->lock);
    endpoint->taken_indices[index / 64] &= ~(UINT64_C(1) << index % 64);
    pthread_mutex_unlock(&context->lock);
}

static lmngr_status open_port_with_id(lmcoll_team *team, struct coll_port *port, uint32_t *id)
{
    const lmcoll_module *module = coll_module_of(port->endpoint);
    if (!(port->ids = calloc((size_t)team->size, sizeof *port->ids)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks; free some", team->size);
    BCOL_TRY(take_port_id(team->context, port->endpoint, &port->own_id));
    lmcoll_port *opened = NULL;
    *id = port->own_id;
    bcol_expect_reason(module);
    lmcoll_endpoint *endpoint = port->endpoint->endpoint;
    lmngr_status status =
        bcol_judge(module, "port_open", module->port_open(endpoint, id, team->size, team->ranks, port->ids, &opened));
    if (status != LMNGR_OK || !opened) {
        return_port_id(team->context, port->endpoint, port->own_id);
        return status != LMNGR_OK ? status : BCOL_FAULTY(module, "port_open gave no port");
    }
    port->port = opened;
    port->ids[team->rank] = *id;
    if (opened->endpoint == endpoint)
        return LMNGR_OK;
    /* So that it can be closed. */
    opened->endpoint = endpoint;
    return BCOL_FAULTY(module, "port_open gave no port that names its endpoint");
}

static lmngr_status open_port(lmcoll_team *team, struct coll_port *port, uint32_t *id)
{
    const struct bcol_built_in *built_in = bcol_built_in(coll_module_of(port->endpoint));
    if (!built_in)
        return open_port_with_id(team, port, id);
    const struct bcol_port_setup setup = {team->size, team->rank, team->ranks, &team->timeout_ms};
    lmcoll_port *opened = NULL;
    BCOL_TRY(built_in->port_open(port->endpoint->endpoint, &setup, &opened));
    port->port = opened;
    return LMNGR_OK;
}

/* Built-in modules send what lmngr's own algorithms would, so their members need not agree on who gets a task. */
static void refuse_unsafe_offers(const lmcoll_module *module, lmcoll_operation *operations)
{
    for (lmcoll_collective i = LMCOLL_ALLREDUCE + 1; !bcol_built_in(module) && i <= LMCOLL_NEIGHBOR_ALLTOALLV; i++)
        if (!(module->flags & LMCOLL_MODULE_ENVELOPES) || coll_is_one_of(i, UNEVEN))
            operations[i].run = NULL;
}

static uint32_t summarise(const lmcoll_team *team, const lmcoll_module *module, const lmcoll_operation *operations)
{
    uint64_t hash = 0;
    uint32_t bits = 0;
    for (size_t i = 0; i < BCOL_COLLECTIVE_COUNT; i++) {
        const lmcoll_operation *operation = &operations[i];
        if (!operation->run)
            continue;
        const uint64_t terms[] = {i, operation->max_len, operation->types, operation->ops, operation->flags};
        for (size_t term = 0; term < LMI_COUNT(terms); term++)
            hash = coll_mix(hash, terms[term]);
        bits |= OFFERED;
        if (i == LMCOLL_BCAST && !(module->flags & LMCOLL_MODULE_ENVELOPES))
            bits |= OUTSIDE_BCAST;
        if (i == LMCOLL_ALLREDUCE && operation->max_len >= coll_pipeline_segment(team->hierarchy.layout.nodes))
            bits |= LONG_ALLREDUCE;
    }
    return (uint32_t)(hash >> (32 + HASH_SHIFT)) << HASH_SHIFT | bits;
}

static lmngr_status ask_for_offer(lmcoll_team *team, struct coll_port *port, lmcoll_level level)
{
    const lmcoll_module *module = coll_module_of(port->endpoint);
    const struct bcol_group *group = group_at(team, level);
    if (!group || !module->group_open)
        return LMNGR_OK;
    /* The members follow the operations. */
    lmcoll_operation *operations =
        bcol_zeroed(BCOL_COLLECTIVE_COUNT * sizeof *operations + (size_t)group->size * sizeof(int));
    if (!operations)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a group of %d ranks; free some", group->size);
    int *members = (int *)(operations + BCOL_COLLECTIVE_COUNT);
    for (int i = 0; i < group->size; i++)
        members[i] = coll_member(group, i);
    const lmcoll_group_setup setup = {level, group->size, group->me, members, operations};
    bcol_expect_reason(module);
    lmngr_status status = module->group_open(port->port, &setup, &port->offers[level].group);
    if (status != LMNGR_OK) {
        free(operations);
        return status == LMNGR_ERR_UNSUPPORTED ? LMNGR_OK : bcol_blame(module, "group_open", status);
    }
    port->offers[level].operations = operations;
    refuse_unsafe_offers(module, operations);
    return LMNGR_OK;
}

/* `info` is NULL if there is to be no exchange. */
static lmngr_status open_all(lmcoll_team *team, struct port_info *info)
{
    struct coll_context *context = team->context;
    BCOL_TRY(coll_hierarchy_build(&team->hierarchy, &context->setup, team->ranks, team->size, team->rank));
    team->routes.node_of = team->hierarchy.layout.node_of;
    if (has_tagged(context))
        BCOL_TRY(coll_tagged_create(team));
    for (int i = 0; i < port_count(context); i++) {
        struct coll_port *port = &team->ports[team->port_count++];
        bool is_tagged = i >= context->endpoint_count;
        port->endpoint = !is_tagged                                             ? context->endpoints[i]
                         : i == context->endpoint_count && context->within_node ? context->within_node
                                                                                : context->network;
        bool has_messages = carries_messages(team, port->endpoint);
        if (!has_messages && (is_tagged || port->endpoint == context->within_node || team->size == 1 ||
                              !coll_module_of(port->endpoint)->group_open))
            continue;
        BCOL_TRY(open_port(team, port, info ? &info->ports[i].id : &(uint32_t){0}));
        struct bcol_routes *routes = is_tagged ? coll_tagged_routes(team) : &team->routes;
        if (has_messages)
            *(port->endpoint == context->network ? &routes->network : &routes->within_node) = port->port;
        for (lmcoll_level level = 0; level <= LMCOLL_LEVEL_NETWORK && !is_tagged; level++) {
            BCOL_TRY(ask_for_offer(team, port, level));
            if (info && port->offers[level].operations)
                info->ports[i].offers[level] =
                    summarise(team, coll_module_of(port->endpoint), port->offers[level].operations);
        }
    }
    return LMNGR_OK;
}

/* An offer is taken only if all of the group make the same. What any rank offers also shapes everyone's schedules. */
static void settle_offers(const struct coll_creation *creation, int index)
{
    lmcoll_team *team = creation->team;
    struct coll_port *port = &team->ports[index];
    for (lmcoll_level level = 0; level <= LMCOLL_LEVEL_NETWORK; level++) {
        const struct bcol_group *group = level == LMCOLL_LEVEL_NODE ? &team->hierarchy.node : &team->hierarchy.leaders;
        uint32_t first = info_of(creation, coll_member(group, 0))->ports[index].offers[level];
        int same = 1;
        while (same < group->size && info_of(creation, coll_member(group, same))->ports[index].offers[level] == first)
            same++;
        /* Only a first team may write to the notes. */
        if (same < group->size && creation->is_first) {
            lmi_set_error("ranks %d and %d make different offers, or one of them declines", coll_member(group, 0),
                          coll_member(group, same));
            coll_note_loss(team->context, coll_module_of(port->endpoint)->name);
        }
        bool is_taken = first != 0 && same == group->size;
        if (!is_taken)
            coll_close_group(port, level);
        port->is_taken |= is_taken;
        team->has_long_network_allreduce |= is_taken && level == LMCOLL_LEVEL_NETWORK && first & LONG_ALLREDUCE;
        for (int rank = 0; rank < team->size; rank++)
            team->has_outside_bcast |= (info_of(creation, rank)->ports[index].offers[level] & OUTSIDE_BCAST) != 0;
    }
}

static lmngr_status compare_lists(const struct coll_creation *creation)
{
    const lmcoll_team *team = creation->team;
    for (int rank = 1; rank < team->size; rank++)
        if (info_of(creation, rank)->list != info_of(creation, 0)->list)
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "the bootstrap's ranks 0 and %d pass different `ranks`; give all one list, in one order",
                            rank);
    for (int rank = 0; rank < team->size; rank++)
        if (info_of(creation, rank)->rank != team->ranks[rank])
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "the bootstrap's rank %d is not the one that `ranks` names; give both in one order", rank);
    return LMNGR_OK;
}

static lmngr_status make_ready(lmcoll_team *team, lmngr_status outcome)
{
    team->spin_polls = coll_spin_polls(team->context);
    coll_set_slow_paths(team);
    return coll_team_joined(team, outcome);
}

static lmngr_status end_joining(struct coll_creation *creation, lmngr_status outcome)
{
    return make_ready(creation->team, outcome);
}

/* Gives a built-in module's port its number. A port that fails to start is closed, since nothing else may be asked of
 * it. */
static lmngr_status start_port(lmcoll_team *team, struct coll_port *port)
{
    const struct bcol_built_in *built_in = bcol_built_in(coll_module_of(port->endpoint));
    bool is_tagged = port >= team->ports + team->context->endpoint_count;
    lmngr_status status =
        built_in->port_start(port->port, is_tagged ? coll_finish_hash(coll_mix(team->number, 0)) : team->number);
    if (status != LMNGR_OK) {
        for (lmcoll_level level = 0; level <= LMCOLL_LEVEL_NETWORK; level++)
            coll_close_group(port, level);
        built_in->module.port_close(port->port);
        port->port = NULL;
    }
    return status;
}

static lmngr_status join_port(const struct coll_creation *creation, int index)
{
    lmcoll_team *team = creation->team;
    struct coll_port *port = &team->ports[index];
    const lmcoll_module *module = coll_module_of(port->endpoint);
    if (bcol_built_in(module))
        return start_port(team, port);
    for (int rank = 0; rank < team->size; rank++)
        port->ids[rank] = info_of(creation, rank)->ports[index].id;
    bcol_expect_reason(module);
    return module->port_join ? bcol_judge(module, "port_join", module->port_join(port->port)) : LMNGR_OK;
}

/* Peers know of every port, so each is joined even after one has failed. */
static lmngr_status join_ports(struct coll_creation *creation)
{
    lmcoll_team *team = creation->team;
    lmngr_status status = LMNGR_OK;
    bool may_differ = false;
    for (int i = 0; i < team->port_count; i++) {
        struct coll_port *port = &team->ports[i];
        const lmcoll_module *module = coll_module_of(port->endpoint);
        may_differ |= module->port_join != NULL;
        settle_offers(creation, i);
        lmngr_status joined = port->port ? join_port(creation, i) : LMNGR_OK;
        if (joined != LMNGR_OK && status == LMNGR_OK) {
            status = joined;
            snprintf(creation->bootstrap.reason, COLL_REASON_BYTES, "%s", lmngr_last_error());
        }
    }
    if (status != LMNGR_OK)
        lmi_set_error("%s", creation->bootstrap.reason);
    return may_differ ? coll_then_agree(creation, status, end_joining) : end_joining(creation, status);
}

static lmngr_status give_outcome(struct coll_creation *creation, lmngr_status outcome)
{
    (void)creation;
    return outcome;
}

static lmngr_status read_port_info(struct coll_creation *creation, lmngr_status outcome)
{
    BCOL_TRY(outcome);
    struct coll_bootstrap *bootstrap = &creation->bootstrap;
    lmngr_status own = ((const struct port_info *)coll_bootstrap_record(bootstrap))->status;
    for (int rank = 0; rank < bootstrap->size; rank++)
        if (info_of(creation, rank)->status != LMNGR_OK)
            return coll_then_agree(creation, LMI_FAIL(own, "%s", bootstrap->reason), give_outcome);
    BCOL_TRY(compare_lists(creation));
    const struct port_info *first = info_of(creation, 0);
    creation->team->number =
        coll_finish_hash(coll_mix(coll_mix(COLL_HASH_START, (uint64_t)first->rank), first->serial));
    return join_ports(creation);
}

lmngr_status coll_open_ports(struct coll_creation *creation, lmngr_status own)
{
    size_t len = coll_port_info_len(creation->context);
    struct port_info *info = memset(coll_bootstrap_record(&creation->bootstrap), 0, len);
    info->serial = creation->context->exchanges++;
    info->rank = creation->context->setup.rank;
    uint64_t list = 0;
    for (int rank = 0; own == LMNGR_OK && rank < creation->team->size; rank++)
        list = coll_mix(list, (uint64_t)creation->team->ranks[rank]);
    info->list = (uint32_t)(list >> 32);
    info->status = own == LMNGR_OK ? open_all(creation->team, info) : own;
    if (info->status != LMNGR_OK)
        snprintf(creation->bootstrap.reason, COLL_REASON_BYTES, "%s", lmngr_last_error());
    return coll_then_gather(creation, len, read_port_info);
}

/* Built-in modules make the same offers on all ranks, and only within a node. */
lmngr_status coll_open_numbered_ports(lmcoll_team *team)
{
    BCOL_TRY(open_all(team, NULL));
    for (struct coll_port *port = team->ports; port < team->ports + team->port_count; port++)
        if (port->port)
            BCOL_TRY(start_port(team, port));
    return make_ready(team, LMNGR_OK);
}

void coll_close_ports(lmcoll_team *team)
{
    coll_close_groups(team);
    bcol_routes_close(&team->routes);
    for (struct coll_port *port = team->ports; port < team->ports + team->port_count; port++) {
        if (port->port)
            coll_module_of(port->endpoint)->port_close(port->port);
        /* Messages for a failed team may still come, and must never meet another under the same id. */
        if (port->port && port->ids && !(team->joined && team->failure && port->endpoint != team->context->within_node))
            return_port_id(team->context, port->endpoint, port->own_id);
        free(port->ids);
    }
}
