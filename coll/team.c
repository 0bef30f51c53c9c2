/* Making, describing and destroying teams. */
#include "coll/team.h"

#include "coll/engine.h"
#include "coll/wait.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What each rank tells the others of a new team. */
struct ticket {
    int32_t status;
    int32_t rank; /* in the first team */
    uint32_t id, area;
};

static lmngr_status no_memory(int size)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team of %d ranks; free some", size);
}

static void close_network(lmcoll_team *team)
{
    lmcoll_port *port = team->routes.network;
    if (!port)
        return;
    const lmcoll_module *transport = port->endpoint->module;
    for (int rank = 0; rank < team->size; rank++)
        if (team->routes.links[rank] && team->routes.links[rank]->module == transport)
            transport->link_close(team->routes.links[rank]);
    transport->port_close(port);
    /* Messages for a failed team may still come, and must never meet another under the same id. */
    if (team->failure == LMNGR_OK)
        coll_return_port_id(team->context, team->ids[team->rank]);
}

static void free_team(lmcoll_team *team, bool announced)
{
    coll_engine_free(team);
    close_network(team);
    if (team->shm)
        bcol_shm_port_close(team->shm, announced);
    coll_hierarchy_free(&team->hierarchy);
    pthread_mutex_destroy(&team->lock);
    free(team->failure_text);
    free(team->description);
    coll_context_drop(team->context);
    free(team);
}

/* The tables by rank follow the team in one allocation. */
static lmcoll_team *allocate_team(struct coll_context *context, int size, int rank)
{
    lmcoll_team *team = calloc(1, sizeof *team + (size_t)size * (sizeof(void *) + sizeof(int) + sizeof(uint32_t)));
    if (!team)
        return NULL;
    team->routes.links = (lmcoll_link **)(team + 1);
    team->ranks = (int *)(team->routes.links + size);
    team->ids = (uint32_t *)(team->ranks + size);
    team->rank = rank;
    team->size = size;
    team->context = context;
    team->radix = (int)context->settings.radix;
    team->kernels = context->kernels;
    team->wait.spin_polls = coll_spin_polls(context);
    pthread_mutex_init(&team->lock, NULL);
    coll_context_hold(context);
    return team;
}

static lmngr_status open_ports(lmcoll_team *team, struct ticket *ticket)
{
    struct coll_context *context = team->context;
    const struct bcol_group *node = &team->hierarchy.node;
    lmngr_status status =
        node->size > 1 ? bcol_shm_port_open(context->shm, node->size, node->me, &ticket->area, &team->shm) : LMNGR_OK;
    if (status != LMNGR_OK || team->hierarchy.nodes == 1)
        return status;
    status = coll_take_port_id(context, &ticket->id);
    if (status != LMNGR_OK)
        return status;
    team->ids[team->rank] = ticket->id;
    status = context->network->module->port_open(context->network, &ticket->id, team->size, team->ranks, team->ids,
                                                 &team->routes.network);
    if (status != LMNGR_OK)
        coll_return_port_id(context, ticket->id);
    return status;
}

/* All that can fail comes before the ranks talk, so that one allgather settles the outcome. */
static lmngr_status prepare(lmcoll_team *team, const lmcoll_team *parent, const int *ranks, struct ticket *ticket)
{
    for (int rank = 0; rank < team->size; rank++)
        team->ranks[rank] = parent ? parent->ranks[ranks[rank]] : rank;
    lmngr_status status =
        coll_hierarchy_build(&team->hierarchy, team->context->locations, team->ranks, team->size, team->rank);
    return status == LMNGR_OK ? open_ports(team, ticket) : status;
}

static lmngr_status link_ranks(lmcoll_team *team, const struct ticket *tickets)
{
    for (int rank = 0; rank < team->size; rank++) {
        if (tickets[rank].rank != team->ranks[rank])
            return LMI_FAIL(LMNGR_ERR_MISMATCH,
                            "the bootstrap's rank %d is not the one that `ranks` names; give both in one order", rank);
        team->ids[rank] = tickets[rank].id;
    }
    const struct bcol_group *node = &team->hierarchy.node;
    lmngr_status status = LMNGR_OK;
    for (int index = 0; index < node->size && status == LMNGR_OK; index++) {
        int rank = coll_member(node, index);
        if (index != node->me)
            status =
                bcol_shm_port_link(team->shm, index, team->ranks[rank], tickets[rank].area, &team->routes.links[rank]);
    }
    const struct coll_settings *settings = &team->context->settings;
    team->takes_short_path = team->hierarchy.levels <= 1 && team->hierarchy.nodes == 1 &&
                             team->size <= COLL_DIRECT_RANKS && !settings->check && !settings->any_forced;
    return status;
}

static lmngr_status swap_tickets(struct coll_exchange *exchange, struct ticket *ticket, lmngr_status own)
{
    if (sizeof exchange->small / (size_t)exchange->size < sizeof *ticket) {
        own = coll_agree(exchange, own == LMNGR_OK ? coll_exchange_reserve(exchange, sizeof *ticket) : own);
        if (own != LMNGR_OK)
            return own;
    }
    ticket->status = own;
    lmngr_status status = coll_gather(exchange, ticket, sizeof *ticket);
    const struct ticket *tickets = (const struct ticket *)(const void *)exchange->records;
    for (int rank = 0; rank < exchange->size && status == LMNGR_OK; rank++)
        if (tickets[rank].status != LMNGR_OK)
            return coll_agree(exchange, own);
    return status;
}

static lmngr_status create(struct coll_context *context, const lmcoll_team *parent, const int *ranks,
                           struct coll_exchange *exchange, lmcoll_team **created)
{
    struct ticket ticket = {.rank = context->rank};
    lmcoll_team *team = allocate_team(context, exchange->size, exchange->rank);
    lmngr_status status = team ? prepare(team, parent, ranks, &ticket) : no_memory(exchange->size);
    status = swap_tickets(exchange, &ticket, status);
    if (!team)
        return status;
    bool announced = status == LMNGR_OK;
    if (status == LMNGR_OK)
        status = link_ranks(team, (const struct ticket *)(const void *)exchange->records);
    if (status == LMNGR_OK)
        *created = team;
    else
        free_team(team, announced);
    return status;
}

lmngr_status lmcoll_team_create(const lmcoll_team_params *given, lmcoll_team **team)
{
    if (!given || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_team_create needs its params and a place for the team");
    lmcoll_team_params params;
    struct coll_exchange exchange;
    lmngr_status status = lmi_read_struct(&params, sizeof params, given, "lmcoll_team_params");
    if (status == LMNGR_OK)
        status = coll_exchange_open(&exchange, params.bootstrap, params.rank, params.size);
    if (status != LMNGR_OK)
        return status;
    struct coll_context *context = NULL;
    status = coll_context_create(&params, &exchange, &context);
    if (context) {
        status = create(context, NULL, NULL, &exchange, team);
        coll_context_drop(context);
    }
    coll_exchange_close(&exchange);
    return status;
}

static lmngr_status find_self(const lmcoll_team *parent, const int *ranks, int size, int *me)
{
    *me = -1;
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0 || ranks[i] >= parent->size)
            return LMI_FAIL(LMNGR_ERR_ARG, "ranks[%d] is %d; the parent's ranks are 0 to %d", i, ranks[i],
                            parent->size - 1);
        if (ranks[i] == parent->rank && *me >= 0)
            return LMI_FAIL(LMNGR_ERR_ARG, "`ranks` names rank %d twice; name each once", parent->rank);
        if (ranks[i] == parent->rank)
            *me = i;
    }
    return *me >= 0
               ? LMNGR_OK
               : LMI_FAIL(LMNGR_ERR_ARG, "`ranks` lacks rank %d; only a subteam's members create it", parent->rank);
}

lmngr_status lmcoll_team_create_subset(lmcoll_team *parent, const int *ranks, int size,
                                       const lmcoll_bootstrap *bootstrap, lmcoll_team **team)
{
    if (!parent || !ranks || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_team_create_subset needs a parent, its ranks and a place for the team");
    int me;
    struct coll_exchange exchange;
    lmngr_status status = find_self(parent, ranks, size, &me);
    if (status == LMNGR_OK)
        status = coll_exchange_open(&exchange, bootstrap, me, size);
    if (status != LMNGR_OK)
        return status;
    status = create(parent->context, parent, ranks, &exchange, team);
    coll_exchange_close(&exchange);
    return status;
}

lmngr_status lmcoll_team_destroy(lmcoll_team *team)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to destroy is NULL");
    if (team->requests > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "the team still has %zu requests; wait for them and free them first",
                        team->requests);
    free_team(team, true);
    return LMNGR_OK;
}

lmngr_status lmcoll_team_query(lmcoll_team *team, lmcoll_team_info *info)
{
    enum { TRANSPORTS_BYTES = 32, ROOM = TRANSPORTS_BYTES + 2 * COLL_NOTES_BYTES };
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to query is NULL");
    if (!team->description && !(team->description = malloc(ROOM)))
        return no_memory(team->size);
    char *transports = team->description, *notes = transports + TRANSPORTS_BYTES;
    lmcoll_endpoint *network = team->routes.network ? team->context->network : NULL;
    bool has_shm = team->hierarchy.nodes < team->size;
    snprintf(transports, TRANSPORTS_BYTES, "%s%s%s", has_shm ? "shm" : "", has_shm && network ? "," : "",
             network ? network->module->name : "");
    size_t used = (size_t)snprintf(notes, COLL_NOTES_BYTES, "%s", team->context->notes);
    if (network && network->module->describe)
        network->module->describe(network, notes + used, COLL_NOTES_BYTES);
    const lmcoll_team_info ours = {.rank = team->rank,
                                   .size = team->size,
                                   .nodes = team->hierarchy.nodes,
                                   .levels = team->hierarchy.levels,
                                   .transports = transports,
                                   .notes = notes};
    return lmi_write_struct(info, &ours, sizeof ours, "lmcoll_team_info");
}
