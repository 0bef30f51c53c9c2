/* Allocating, describing and destroying teams. */
#include "coll/team/team.h"

#include "coll/progress/failure.h"
#include "coll/progress/queue.h"
#include "coll/progress/tagged.h"
#include "coll/schedule/run.h"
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
    coll_context_hold(context);
    return team;
}

static void dispose(lmcoll_team *team)
{
    coll_engine_free(team);
    coll_tagged_free(team);
    coll_close_ports(team);
    coll_hierarchy_free(&team->hierarchy);
    coll_failure_free(team);
    free(team->description);
    free(team);
}

void coll_team_free(lmcoll_team *team)
{
    struct coll_context *context = team->context;
    if (team->is_given_up)
        team->next_listed = atomic_exchange(&context->given_up, team);
    else
        dispose(team);
    coll_context_drop(context);
}

void coll_free_given_up_teams(struct coll_context *context)
{
    for (lmcoll_team *team = context->given_up, *next; team; team = next) {
        next = team->next_listed;
        dispose(team);
    }
}

static lmngr_status still_being_made(void)
{
    return LMI_FAIL(LMNGR_ERR_STATE, "the team is still being made; call lmcoll_team_test() until it is");
}

lmngr_status lmcoll_team_destroy(lmcoll_team *team)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to destroy is NULL");
    if (team->requests > 0)
        return LMI_FAIL(LMNGR_ERR_STATE, "the team still has %zu requests; wait for them and free them first",
                        (size_t)team->requests);
    if (team->made == LMNGR_PENDING && !team->failure)
        return still_being_made();
    coll_withdraw_team(team);
    coll_team_free(team);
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
    if (team->made != LMNGR_OK)
        return team->made == LMNGR_PENDING ? still_being_made() : coll_repeat_failure(team);
    if (!team->description && !(team->description = malloc(NAMES_BYTES + NOTES_BYTES)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe a team; free some");
    int levels = 0;
    BCOL_TRY(coll_hierarchy_levels(&team->hierarchy, &team->context->setup, team->ranks, &levels));
    char *names = team->description, *notes = names + NAMES_BYTES;
    snprintf(notes, COLL_NOTES_BYTES, "%s", team->context->notes);
    describe_modules(team, names, notes, NOTES_BYTES);
    const lmcoll_team_info ours = {.rank = team->rank,
                                   .size = team->size,
                                   .nodes = team->hierarchy.layout.nodes,
                                   .levels = levels,
                                   .transports = names,
                                   .notes = notes};
    return lmi_write_struct(info, &ours, sizeof ours, "lmcoll_team_info");
}
