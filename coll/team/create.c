/* Making teams, in one call or as a request. */
#include "coll/team/creation.h"

#include "coll/progress/failure.h"
#include "coll/progress/queue.h"
#include "coll/progress/wait.h"
#include <stdlib.h>

static lmngr_status no_memory(int size)
{
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a team of %d ranks; free some", size);
}

static lmngr_status advance(struct coll_creation *creation, bool *moved)
{
    lmngr_status status = LMNGR_PENDING;
    for (creation->pauses = false; creation->next && !creation->pauses;) {
        if ((status = coll_bootstrap_test(&creation->bootstrap)) == LMNGR_PENDING)
            break;
        coll_step_fn *step = creation->next;
        creation->next = NULL;
        status = step(creation, status);
        *moved |= !creation->pauses;
    }
    return status;
}

static void end(struct coll_creation *creation)
{
    if (creation->spare_records)
        creation->context->spare_records = creation->spare_records;
    coll_introduction_free(creation->introduction);
    coll_bootstrap_close(&creation->bootstrap);
    if (creation->is_first && creation->context)
        coll_context_drop(creation->context);
}

lmngr_status coll_advance_creation(lmcoll_team *team, bool *moved)
{
    lmngr_status status = advance(team->creation, moved);
    if (status == LMNGR_PENDING)
        return status;
    if (status != LMNGR_OK)
        coll_record_failure(team, status);
    end(team->creation);
    free(team->creation);
    team->creation = NULL;
    return status;
}

/* `status` is what the first step gave. */
static lmngr_status finish_here(struct coll_creation *creation, lmngr_status status, lmcoll_team **team)
{
    struct coll_meeting meeting = {0};
    while (status == LMNGR_PENDING) {
        bool moved = false;
        status = advance(creation, &moved);
        if (status != LMNGR_PENDING)
            break;
        /* Records that the host may yet write to cannot be left on the stack. */
        bool is_watched = creation->is_first && creation->bootstrap.owns_records && creation->introduction;
        lmngr_status waited = coll_await_meeting(is_watched ? creation->context : NULL, &meeting, moved);
        status = waited == LMNGR_OK ? status : waited;
    }
    lmcoll_team *made = creation->team;
    end(creation);
    if (status == LMNGR_OK)
        *team = made;
    else if (made)
        coll_team_free(made);
    return status;
}

/* Without memory for the team, a rank tells the others so at once, and waits for that. */
static lmngr_status finish_later(struct coll_creation *creation, lmngr_status status, lmcoll_team **team)
{
    if (!creation->team || status != LMNGR_PENDING) {
        status = finish_here(creation, status, team);
        free(creation);
        return status;
    }
    *team = creation->team;
    (*team)->creation = creation;
    coll_post_creation(*team);
    return LMNGR_OK;
}

/* `own` is a failure that the other ranks must hear of. */
static lmngr_status begin_first(struct coll_creation *creation, const lmcoll_team_params *given, lmcoll_team **team,
                                lmngr_status own)
{
    if (!given || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "a new team needs its params and a place for the team");
    lmcoll_team_params params;
    BCOL_TRY(lmi_read_struct(&params, sizeof params, given, "lmcoll_team_params"));
    BCOL_TRY(coll_bootstrap_open(&creation->bootstrap, params.bootstrap, params.rank, params.size));
    creation->is_first = true;
    if (own == LMNGR_OK && (creation->context = coll_context_create()))
        creation->team = coll_team_allocate(creation->context, params.size, params.rank);
    for (int rank = 0; creation->team && rank < params.size; rank++)
        creation->team->ranks[rank] = rank;
    lmngr_status status = coll_connect(creation, &params, creation->team ? LMNGR_OK : no_memory(params.size));
    if (creation->team)
        creation->team->kernels = creation->context->kernels;
    return status;
}

/* `seen` has a zero for each of the parent's ranks, or is NULL. */
static lmngr_status check_list(const lmcoll_team *parent, const int *ranks, int size, bool *seen, int *me)
{
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0 || ranks[i] >= parent->size)
            return LMI_FAIL(LMNGR_ERR_ARG, "ranks[%d] is %d; the parent's ranks are 0 to %d", i, ranks[i],
                            parent->size - 1);
        if (seen && seen[ranks[i]])
            return LMI_FAIL(LMNGR_ERR_ARG, "`ranks` names rank %d twice; name each once", ranks[i]);
        if (seen)
            seen[ranks[i]] = true;
        if (ranks[i] == parent->rank)
            *me = i;
    }
    return *me >= 0
               ? LMNGR_OK
               : LMI_FAIL(LMNGR_ERR_ARG, "`ranks` lacks rank %d; only a subteam's members create it", parent->rank);
}

/* Without memory to look for repeats, the ranks still find them when they compare their lists. */
static lmngr_status check_ranks(const lmcoll_team *parent, const int *ranks, int size, int *me)
{
    bool *seen = calloc((size_t)parent->size, sizeof *seen);
    lmngr_status status = check_list(parent, ranks, size, seen, me);
    free(seen);
    return status;
}

static lmngr_status make_room_for_tickets(struct coll_creation *creation)
{
    struct coll_bootstrap *bootstrap = &creation->bootstrap;
    size_t len = lmi_max(coll_ticket_len(creation->context), COLL_REASON_PIECE);
    lmngr_status status = coll_bootstrap_reserve(bootstrap, len);
    if (status == LMNGR_OK || bootstrap->size > creation->context->setup.size ||
        !(creation->spare_records = atomic_exchange(&creation->context->spare_records, NULL)))
        return status;
    bootstrap->records = creation->spare_records;
    bootstrap->room = len;
    return LMNGR_OK;
}

static lmngr_status begin_subset(struct coll_creation *creation, lmcoll_team *parent, const int *ranks, int size,
                                 const lmcoll_bootstrap *bootstrap, lmcoll_team **team, lmngr_status own)
{
    if (!parent || !ranks || !team)
        return LMI_FAIL(LMNGR_ERR_ARG, "a subteam needs a parent, its ranks and a place for the team");
    if (parent->made != LMNGR_OK)
        return LMI_FAIL(LMNGR_ERR_STATE, "the parent has not been made; call lmcoll_team_test() until it is");
    int me = -1;
    BCOL_TRY(check_ranks(parent, ranks, size, &me));
    BCOL_TRY(coll_bootstrap_open(&creation->bootstrap, bootstrap, me, size));
    creation->context = parent->context;
    BCOL_TRY(make_room_for_tickets(creation));
    if (own == LMNGR_OK)
        creation->team = coll_team_allocate(parent->context, size, me);
    for (int rank = 0; creation->team && rank < size; rank++)
        creation->team->ranks[rank] = parent->ranks[ranks[rank]];
    return coll_open_ports(creation, creation->team ? LMNGR_OK : no_memory(size));
}

static lmngr_status create_first(const lmcoll_team_params *params, lmcoll_team **team, lmngr_status own)
{
    struct coll_creation creation = {0};
    return finish_here(&creation, begin_first(&creation, params, team, own), team);
}

static lmngr_status create_subset(lmcoll_team *parent, const int *ranks, int size, const lmcoll_bootstrap *bootstrap,
                                  lmcoll_team **team, lmngr_status own)
{
    struct coll_creation creation = {0};
    return finish_here(&creation, begin_subset(&creation, parent, ranks, size, bootstrap, team, own), team);
}

lmngr_status lmcoll_team_create(const lmcoll_team_params *params, lmcoll_team **team)
{
    return create_first(params, team, LMNGR_OK);
}

lmngr_status lmcoll_team_create_subset(lmcoll_team *parent, const int *ranks, int size,
                                       const lmcoll_bootstrap *bootstrap, lmcoll_team **team)
{
    return create_subset(parent, ranks, size, bootstrap, team, LMNGR_OK);
}

lmngr_status lmcoll_team_post(const lmcoll_team_params *params, lmcoll_team **team)
{
    struct coll_creation *creation = calloc(1, sizeof *creation);
    return creation ? finish_later(creation, begin_first(creation, params, team, LMNGR_OK), team)
                    : create_first(params, team, LMNGR_ERR_NOMEM);
}

lmngr_status lmcoll_team_post_subset(lmcoll_team *parent, const int *ranks, int size, const lmcoll_bootstrap *bootstrap,
                                     lmcoll_team **team)
{
    struct coll_creation *creation = calloc(1, sizeof *creation);
    return creation
               ? finish_later(creation, begin_subset(creation, parent, ranks, size, bootstrap, team, LMNGR_OK), team)
               : create_subset(parent, ranks, size, bootstrap, team, LMNGR_ERR_NOMEM);
}

lmngr_status lmcoll_team_test(lmcoll_team *team)
{
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "the team to test is NULL");
    if (team->made == LMNGR_PENDING)
        coll_advance_teams(COLL_ALL_TEAMS, NULL);
    lmngr_status status = team->made;
    return status < 0 ? coll_repeat_failure(team) : status;
}
