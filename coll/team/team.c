/* Allocates and describes teams. */
#include "coll/team/team.h"

#include "coll/team/failure.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The tables by rank follow the team in one allocation. */
lmcoll_team *coll_team_allocate(struct coll_context *context, int size, int rank)
{
    lmcoll_team *team = calloc(1, sizeof *team + (size_t)size * (sizeof *team->routes.to + sizeof *team->ranks));
    if (!team)
        return NULL;
    team->routes = (struct bcol_routes){.to = (struct bcol_route *)(team + 1), .size = size, .me = rank};
    team->ranks = (int *)(team->routes.to + size);
    team->rank = rank;
    team->size = size;
    team->context = context;
    team->kernels = context->kernels;
    atomic_fetch_add_explicit(&context->teams, 1, memory_order_relaxed);
    return team;
}

lmngr_status coll_check_made(const lmcoll_team *team)
{
    lmngr_status made = team->made;
    if (made == LMNGR_PENDING)
        return LMI_FAIL(LMNGR_ERR_STATE, "the team is still being made; call lmcoll_team_test() until it is");
    return made == LMNGR_OK ? LMNGR_OK : coll_repeat_failure(team);
}

void coll_close_group(struct coll_port *port, lmcoll_level level)
{
    if (!port->offers[level].operations)
        return;
    coll_module_of(port->endpoint)->group_close(port->offers[level].group);
    free(port->offers[level].operations);
    port->offers[level] = (struct coll_offer){0};
}

void coll_close_groups(lmcoll_team *team)
{
    for (struct coll_port *port = team->ports; port < team->ports + team->port_count; port++)
        for (lmcoll_level level = 0; level <= LMCOLL_LEVEL_NETWORK; level++)
            coll_close_group(port, level);
}

lmngr_status lmcoll_team_set_timeout(lmcoll_team *team, size_t timeout_ms)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to give a timeout is NULL");
    atomic_store_explicit(&team->timeout_ms, timeout_ms, memory_order_relaxed);
    return LMNGR_OK;
}

static bool is_used(const lmcoll_team *team, const struct coll_port *port)
{
    const struct coll_context *context = team->context;
    int nodes = team->hierarchy.layout.nodes;
    return (port->endpoint == context->within_node && nodes < team->size) ||
           (port->endpoint == context->network && nodes > 1) || port->is_taken;
}

static void describe_modules(const lmcoll_team *team, char *names, char *notes, size_t notes_room)
{
    *names = '\0';
    for (const struct coll_port *port = team->ports; port < team->ports + team->context->endpoint_count; port++) {
        const lmcoll_module *module = coll_module_of(port->endpoint);
        size_t used = strlen(notes);
        if (is_used(team, port))
            sprintf(names + strlen(names), "%s%.15s", *names ? "," : "", module->name);
        if (module->describe && (port->port || port->endpoint == team->context->within_node))
            module->describe(port->endpoint->endpoint, notes + used, notes_room - used);
    }
}

lmngr_status lmcoll_team_query(lmcoll_team *team, lmcoll_team_info *info)
{
    enum { NAMES_BYTES = 16 * COLL_MOST_ENDPOINTS + 1, NOTES_BYTES = 2 * COLL_NOTES_BYTES };
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to query is NULL");
    BCOL_TRY(coll_check_made(team));
    if (!team->description && !(team->description = malloc(NAMES_BYTES + NOTES_BYTES)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe a team; free some");
    int levels = 0;
    BCOL_TRY(coll_hierarchy_levels(&team->hierarchy, &team->context->setup, team->ranks, &levels));
    char *names = team->description, *notes = names + NAMES_BYTES;
    snprintf(notes, COLL_NOTES_BYTES, "%s", team->context->notes);
    describe_modules(team, names, notes, NOTES_BYTES);
    lmcoll_team_info ours = {.rank = team->rank,
                             .size = team->size,
                             .nodes = team->hierarchy.layout.nodes,
                             .levels = levels,
                             .transports = names,
                             .notes = notes};
    ours.gone_count = coll_list_gone(team, &ours.gone);
    return lmi_write_struct(info, &ours, sizeof ours, "lmcoll_team_info");
}
